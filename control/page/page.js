// Everything from the API goes into the page as text, never as markup.
const REFRESH_MS = 1000;
const part = (id) => document.getElementById(id);
let pendingActions = 0;
let latestRefresh = 0;

async function call(method, path, body) {
  const headers = { Authorization: `Bearer ${sessionStorage.token}` };
  const answer = await fetch(`v1/${path}`, { method, headers, body: body && JSON.stringify(body) });
  const json = await answer.json();
  if (!answer.ok) throw Object.assign(new Error(json.message), { status: answer.status });
  return json;
}

async function list(path) {
  const items = [];
  for (let after = ""; after !== null; ) {
    const page = await call("GET", `${path}?limit=1000${after && `&after=${after}`}`);
    items.push(...page.items);
    after = page.next;
  }
  return items;
}

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

const cell = (content, className) => element("td", className, content ?? "");
const time = (text) => text && new Date(text).toLocaleString([], { dateStyle: "short", timeStyle: "medium" });

// What has not changed stays, and so keeps its focus and a click that is under way.
function show(parent, nodes) {
  nodes.forEach((node, index) => {
    const old = parent.children[index];
    if (!old) parent.append(node);
    else if (old.tagName === "TR") show(old, [...node.children]);
    else if (!old.isEqualNode(node)) old.replaceWith(node);
  });
  while (parent.children.length > nodes.length) parent.lastElementChild.remove();
}

function say(id, text) {
  Object.assign(part(id), { hidden: !text, textContent: text ?? "" });
}

function button(label, action, name) {
  const node = element("button", "", label);
  Object.assign(node.dataset, { action, name });
  node.disabled = pendingActions > 0;
  return node;
}

function lag({ lag, lag_is_stale }) {
  if (lag_is_stale) return "stale";
  return lag && (lag.bytes === 0 ? "0" : `${lag.seconds.toFixed(3)} s`);
}

function endpointRow(it) {
  const isWell = it.state === "running" && !it.error;
  const state = it.error ? `${it.state}: ${it.error}` : it.state;
  const canPromote = it.role === "replica" && ["running", "unready"].includes(it.state);
  return element("tr", "",
    cell(it.name),
    cell(it.branch),
    cell(it.at ? `reader at ${it.at}` : it.role),
    cell(state, isWell ? "good" : it.error ? "bad long" : ""),
    cell(it.address),
    cell(lag(it), it.lag_is_stale ? "number bad" : "number"),
    cell(time(it.started_at)),
    cell(it.start_seconds && `${Math.round(it.start_seconds * 1000)} ms`, "number"),
    cell(it.counters.index_hints_set?.toLocaleString(), "number"),
    cell(it.counters.index_entries_skipped?.toLocaleString(), "number"),
    cell(canPromote ? button("Promote", "promote", it.name) : ""));
}

function branchRows(children, parent = null, indent = "") {
  return (children.get(parent) ?? []).flatMap((it, index, all) => {
    const isLast = index === all.length - 1;
    const [twig, stem] = parent === null ? ["", ""] : isLast ? ["└─ ", "   "] : ["├─ ", "│  "];
    const row = element("tr", "",
      cell(indent + twig + it.name, "tree"),
      cell(it.origin.lsn),
      cell(time(it.history_start.time)),
      cell(it.held_by.map((hold) => `${hold.kind} ${hold.name}`).join(", "), "long"),
      cell(button("Add replica", "add", it.name)));
    return [row, ...branchRows(children, it.name, indent + stem)];
  });
}

const tenantPath = () => `tenants/${encodeURIComponent(part("tenant").value)}`;

async function refresh() {
  const turn = ++latestRefresh;
  const own = sessionStorage.tenant;
  const tenants = own ? [own] : (await list("tenants")).map((it) => it.name);
  show(part("tenant"), tenants.map((name) => element("option", "", name)));
  const inTenant = (kind) => (tenants.length ? list(`${tenantPath()}/${kind}`) : []);
  const [endpoints, branches, nodes] =
    await Promise.all([inTenant("endpoints"), inTenant("branches"), own ? [] : list("nodes")]);
  if (turn !== latestRefresh) return;

  show(part("endpoints"), endpoints.map(endpointRow));
  // A token for some branches does not see their parents.
  const names = new Set(branches.map((it) => it.name));
  show(part("branches"), branchRows(Map.groupBy(branches, (it) => (names.has(it.parent) ? it.parent : null))));
  show(part("services"), nodes.map(({ name, ready, error }) =>
    element("li", "", `${name} `, element("span", ready ? "good" : "bad", ready ? "ready" : error ?? "down"))));
  part("services-part").hidden = Boolean(own);
}

async function update() {
  try {
    if (sessionStorage.token) {
      await refresh();
      say("outage", null);
    }
  } catch (error) {
    say("outage", error.status ? error.message : "The controller does not answer.");
    if (error.status === 401 || error.status === 403) sessionStorage.clear();
  }
  const isOpen = Boolean(sessionStorage.token);
  part("login").hidden = isOpen;
  part("tenant-choice").hidden = document.querySelector("main").hidden = !isOpen;
}

const actions = {
  async add(branch) {
    const taken = new Set((await list(`${tenantPath()}/endpoints`)).map((it) => it.name));
    let number = 1;
    while (taken.has(`replica-${number}`)) number++;
    await call("POST", `${tenantPath()}/endpoints/replica-${number}/start`, { branch, role: "replica" });
  },
  async promote(name) {
    if (confirm(`Stop the branch's primary, and make ${name} the next?`)) {
      await call("POST", `${tenantPath()}/endpoints/${name}/promote`);
    }
  },
};

document.querySelector("main").addEventListener("click", async ({ target }) => {
  if (!target.dataset.action || pendingActions > 0) return;
  pendingActions++;
  target.disabled = true;
  say("failure", null);
  await actions[target.dataset.action](target.dataset.name).catch((error) => say("failure", error.message));
  pendingActions--;
  await update();
});

part("login").addEventListener("submit", (event) => {
  event.preventDefault();
  Object.assign(sessionStorage, { token: part("token").value.trim(), tenant: part("own-tenant").value.trim() });
  part("login").reset();
  update();
});
part("tenant").addEventListener("change", update);

for (;;) {
  if (!document.hidden) await update();
  await new Promise((wake) => setTimeout(wake, REFRESH_MS));
}
