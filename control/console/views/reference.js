// The API's reference pages, which are made from /openapi.json and need no token.

import { path } from "../api.js";
import { h } from "../dom.js";
import { sentence } from "../format.js";
import { watch } from "../live.js";
import { badge, card, heading, loaded, table, tabs } from "../widgets.js";

/** @typedef {import("../dom.js").Content} Content */
/** @typedef {Record<string, any>} Schemas The document's named schemas */

const METHOD_LEVELS = { get: "info", put: "good", post: "good", patch: "warn", delete: "bad" };
/** No body nests deeper. The bound is for a schema that refers to itself. */
const DEPTH_MAX = 4;

/**
 * @param {string} [tag] Without one, the page is the introduction
 * @param {string} [id] Shows only this operation
 * @returns {Content}
 */
export function referenceView(tag, id) {
  const view = (api) => {
    const operations = Object.entries(api.paths).flatMap(([route, methods]) =>
      Object.entries(methods).map(([method, operation]) => ({ ...operation, route, method })),
    );
    const groups = Map.groupBy(operations, (it) => it.tags[0]);
    const links = [...groups.keys()]
      .sort()
      .map((it) => [sentence(`${it} `).trim(), path`#/api/${it}`]);
    const shown = groups.get(tag)?.filter((it) => !id || it.operationId === id);
    const page = shown?.map((it) => operationCard(it, api.components.schemas));
    return [
      tabs("API", [["Introduction", "#/api"], ...links]),
      h("div.stack", { key: tag }, page ?? introduction(api, operations)),
    ];
  };
  const note = [
    "These pages are made from ",
    h("a", { href: "openapi.json" }, "openapi.json"),
    ".",
  ];
  return [heading({ title: "API reference", note }), loaded(watch("openapi.json", Infinity), view)];
}

/**
 * @param {any} api
 * @param {any[]} operations
 * @returns {Content}
 */
function introduction(api, operations) {
  const errors = Object.entries(operations[0].responses).filter(([status]) => status >= "400");
  const errorColumns = [
    ["Status", ([status]) => h("code", status)],
    ["Cause", ([, it]) => prose(it.description), "prose"],
  ];
  const routeColumns = [
    ["Method", methodOf],
    [
      "Path",
      (it) => h("a", { href: path`#/api/${it.tags[0]}/${it.operationId}` }, h("code", it.route)),
    ],
    ["What it does", (it) => prose(it.summary), "prose"],
  ];
  return [
    card(
      "Calling the API",
      null,
      h(
        "p",
        prose(
          `A request needs the header \`Authorization: Bearer TOKEN\`. ${api.info.description}`,
        ),
      ),
      h(
        "p",
        prose("A list comes in pages. Give the value of `next` as `after` to get the next one."),
      ),
      example({ method: "get", route: "/v1/caller" }),
    ),
    card(
      "Routes",
      null,
      table(operations, routeColumns, "", (it) => it.method + it.route),
    ),
    card(
      "Errors",
      null,
      h(
        "p",
        prose(
          "Any route can answer with one of these. The body has a `code` for programs and a `message` for people.",
        ),
      ),
      table(errors, errorColumns, "", ([status]) => status),
    ),
  ];
}

/**
 * @param {any} operation
 * @param {Schemas} schemas
 * @returns {Content}
 */
function operationCard(operation, schemas) {
  const {
    route,
    method,
    summary,
    description,
    parameters = [],
    requestBody,
    responses,
  } = operation;
  const body = (content = {}, isAnswer = false) =>
    Object.entries(content).map(([type, { schema }]) =>
      type === "application/json"
        ? fieldList(fieldsOf(schema, schemas), schemas, { isAnswer })
        : h("p", h("code", type)),
    );
  const answers = Object.entries(responses).filter(([status]) => status < "400");
  const fields = parameters.map((it) => ({ ...it, place: `in the ${it.in}` }));
  return h(
    "article.card.operation",
    { key: method + route },
    h("header", h("h2", prose(summary)), h("div", methodOf(operation), " ", h("code", route))),
    description?.split("\n\n").map((it) => h("p", prose(it))),
    h(
      "div.halves",
      h(
        "div",
        fields.length > 0 && [h("h3", "Parameters"), fieldList(fields, schemas)],
        requestBody && [h("h3", "Body"), body(requestBody.content)],
        h("h3", "Example"),
        example(operation),
      ),
      h(
        "div",
        answers.map(([status, it]) => [
          h("h3", `Answer ${status}`),
          h("p", prose(it.description)),
          body(it.content, true),
        ]),
      ),
    ),
  );
}

/**
 * @param {{method: string}} operation
 * @returns {Content}
 */
function methodOf({ method }) {
  return badge(`${METHOD_LEVELS[method]} method`, method.toUpperCase());
}

/**
 * @param {{method: string, route: string, requestBody?: any}} operation
 * @returns {Content}
 */
function example({ method, route, requestBody }) {
  const url = new URL(
    `.${route.replace(/{(\w+)}/g, (_, name) => `$${name.toUpperCase()}`)}`,
    location.href,
  );
  const file = requestBody?.content["application/json"] ? "body.json" : "body";
  const flags = [
    method !== "get" && `-X ${method.toUpperCase()}`,
    requestBody && `--data-binary @${file}`,
  ];
  const command = ["curl", ...flags.filter(Boolean), '-H "Authorization: Bearer $FLINT_TOKEN"'];
  return h("pre", `${command.join(" ")} \\\n  "${url}"`);
}

/**
 * @param {string} [text] With code between backticks
 * @returns {Content}
 */
function prose(text = "") {
  return text.split("`").map((part, index) => (index % 2 ? h("code", part) : part));
}

/**
 * Follows references, and turns "this or null" into a flag.
 * @param {any} schema
 * @param {Schemas} schemas
 * @returns {any}
 */
function resolve({ $ref, oneOf, ...own }, schemas) {
  if ($ref) return { ...resolve(schemas[$ref.split("/").at(-1)], schemas), ...own };
  const types = [own.type ?? []].flat();
  if (!oneOf)
    return { ...own, type: types.find((it) => it !== "null"), isNullable: types.includes("null") };
  const inner = resolve(
    oneOf.find((it) => it.type !== "null"),
    schemas,
  );
  return { ...inner, ...own, isNullable: oneOf.some((it) => it.type === "null") };
}

/**
 * @param {any} schema
 * @param {Schemas} schemas
 * @returns {{name: string, schema: any, required: boolean}[]} An object's, or those of a list's items
 */
function fieldsOf(schema, schemas) {
  const { items, allOf, properties = {}, required = [] } = resolve(schema, schemas);
  if (items) return fieldsOf(items, schemas);
  if (allOf) return allOf.flatMap((part) => fieldsOf(part, schemas));
  return Object.entries(properties).map(([name, it]) => ({
    name,
    schema: it,
    required: required.includes(name),
  }));
}

/**
 * @param {any} schema
 * @param {Schemas} schemas
 * @returns {string}
 */
function typeOf(schema, schemas) {
  const {
    type = "object",
    items,
    additionalProperties: values,
    enum: choices,
    format,
    isNullable,
  } = resolve(schema, schemas);
  let name = format === "date-time" ? "time" : type;
  if (items) name = `list of ${typeOf(items, schemas)}`;
  if (values?.type) name = `map of ${typeOf(values, schemas)}`;
  if (choices) name = choices.map((it) => JSON.stringify(it)).join(" | ");
  return isNullable ? `${name} or null` : name;
}

/**
 * @param {{name: string, schema: any, required?: boolean, description?: string, place?: string}[]} fields
 * @param {Schemas} schemas
 * @param {{isAnswer?: boolean, depth?: number}} [options]
 * @returns {Content}
 */
function fieldList(fields, schemas, { isAnswer = false, depth = 0 } = {}) {
  const item = ({ name, schema, required, description, place }) => {
    const { maximum, pattern, description: ofType } = resolve(schema, schemas);
    const notes = [
      typeOf(schema, schemas),
      maximum && `up to ${maximum}`,
      place,
      required && !isAnswer && "required",
    ];
    const inner = depth < DEPTH_MAX ? fieldsOf(schema, schemas) : [];
    return h(
      "li",
      h("code", name),
      " ",
      h("small", notes.filter(Boolean).join(", ")),
      // What a name may consist of would be repeated under half of all fields.
      h(
        "p",
        prose(
          description ??
            schema.description ??
            schema.oneOf?.find((it) => it.$ref)?.description ??
            (pattern ? "" : ofType),
        ),
      ),
      inner.length > 0 &&
        h(
          "details",
          h("summary", `Fields of ${name}`),
          fieldList(inner, schemas, { isAnswer, depth: depth + 1 }),
        ),
    );
  };
  return h("ul.fields", fields.map(item));
}
