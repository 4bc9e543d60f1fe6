// Describing elements, and changing the page to match a description.
//
// A string always becomes a text node, so no name or log line can become markup. An element that
// stays in the description stays in the page, and so keeps its focus, typed text and scroll position.

/** @typedef {{tag: string, props: Record<string, any>, children: Content[]}} Description */
/** @typedef {Description | string | number | false | null | undefined | Content[]} Content */

const DESCRIPTION = Symbol("description");
/** The key and the props with which each node was last patched. */
const patched = new WeakMap();

/**
 * Describes an element, as in `h("a.quiet", { href }, "text")`. The props are optional.
 *
 * A prop is an attribute, unless it is a handler such as `onclick`, a `key` that identifies the
 * element among its siblings, or a `patched` function, which gets the element after each patch.
 * @param {string} selector A tag, and any classes after dots
 * @param {...(Content | Record<string, any>)} children
 * @returns {Description}
 */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const hasProps = children[0]?.constructor === Object && !children[0][DESCRIPTION];
  const props = { ...(hasProps && children.shift()) };
  props.class = [...classes, props.class].filter(Boolean).join(" ") || null;
  return { [DESCRIPTION]: true, tag, props, children };
}

/**
 * Makes the children of `root` match `content`.
 * @param {Element} root
 * @param {Content} content
 * @param {boolean} keepsSelection Leaves alone the text in which the selection begins or ends
 */
export function show(root, content, keepsSelection) {
  const [focused, selection] = [document.activeElement, getSelection()];
  const isKept = keepsSelection && !selection.isCollapsed;
  const kept = isKept ? [selection.anchorNode, selection.focusNode] : [];
  const hooks = [];
  patchChildren(root, [content], { kept, hooks });
  // An element loses the focus when it moves among its siblings.
  if (focused?.isConnected && focused !== document.activeElement) {
    focused.focus({ preventScroll: true });
  }
  for (const hook of hooks) hook();
}

/**
 * A child without a key is known by its place among the nested arrays, so a list that grows does
 * not disturb what follows it.
 * @param {Content[]} children
 * @param {string} place
 * @returns {[string, Description | string][]} Each child with its key
 */
function flatten(children, place) {
  return children.flatMap((child, index) => {
    if (Array.isArray(child)) return flatten(child, `${place}${index}.`);
    if (child === null || child === undefined || child === false || child === "") return [];
    if (!child[DESCRIPTION]) return [[`${place}${index}`, String(child)]];
    const { key } = child.props;
    return [[`${child.tag} ${place}${key === undefined ? index : `=${key}`}`, child]];
  });
}

/**
 * @param {Element} parent
 * @param {Content[]} children
 * @param {{kept: Node[], hooks: (() => void)[]}} pass
 */
function patchChildren(parent, children, pass) {
  const wanted = new Map(flatten(children, ""));
  const existing = new Map();
  for (const node of [...parent.childNodes]) {
    const key = patched.get(node)?.key;
    if (wanted.has(key)) existing.set(key, node);
    else node.remove();
  }
  let next = parent.firstChild;
  for (const [key, child] of wanted) {
    const isText = typeof child === "string";
    const node =
      existing.get(key) ?? (isText ? new Text(child) : document.createElement(child.tag));
    if (isText) {
      if (node.data !== child && !pass.kept.includes(node)) node.data = child;
    } else {
      patchProps(node, patched.get(node)?.props ?? {}, child.props);
      patchChildren(node, child.children, pass);
      if (child.props.patched) pass.hooks.push(() => child.props.patched(node));
    }
    patched.set(node, { key, props: child.props });
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

/**
 * @param {HTMLElement} element
 * @param {Record<string, any>} old
 * @param {Record<string, any>} props
 */
function patchProps(element, old, props) {
  for (const name of Object.keys({ ...old, ...props })) {
    const value = props[name];
    if (value === old[name] || name === "key" || name === "patched") continue;
    if (name.startsWith("on")) element[name] = value;
    else if (value === null || value === undefined || value === false)
      element.removeAttribute(name);
    else element.setAttribute(name, value === true ? "" : value);
    // Once the user has changed a control, its attributes no longer decide what it shows.
    if (name === "checked" || name === "selected") element[name] = Boolean(value);
    if (name === "value" && element !== document.activeElement) element.value = value ?? "";
  }
}
