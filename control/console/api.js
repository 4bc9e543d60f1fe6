// Calls of the controller's API.

import { session } from "./session.js";

/** The controller can take ten seconds to measure usage. A change has no time limit. */
const READ_TIMEOUT_MS = 15_000;
const PAGE_ITEMS_MAX = 1000;

export class ApiError extends Error {
  /**
   * @param {string} message
   * @param {number} status The HTTP status, or 0 if the controller did not answer
   */
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

/**
 * A template tag that makes each value one segment of a path.
 * @param {TemplateStringsArray} parts
 * @param {...string} names
 * @returns {string}
 */
export function path(parts, ...names) {
  // A browser resolves these in a path even when they are encoded, and would call another route.
  const dots = names.find((name) => /^\.{0,2}$/.test(name));
  if (dots !== undefined) throw new Error(`"${dots}" is not a name`);
  return String.raw(parts, ...names.map(encodeURIComponent));
}

/**
 * @param {Record<string, any>} values Those that are empty or false are left out
 * @returns {string} A query with its question mark, or nothing
 */
export function query(values) {
  const text = String(new URLSearchParams(Object.entries(values).filter(([, value]) => value)));
  return text && `?${text}`;
}

/**
 * @param {string} method
 * @param {string} url It is relative to the page, so that a proxy can add a prefix
 * @param {object} [body]
 * @param {string} [token]
 * @returns {Promise<any>} The answer's JSON, or else its text
 */
export async function call(method, url, body, token = session.token) {
  let answer;
  let content;
  try {
    answer = await fetch(url, {
      method,
      headers: token ? { Authorization: `Bearer ${token}` } : {},
      body: body && JSON.stringify(body),
      cache: "no-store",
      signal: method === "GET" ? AbortSignal.timeout(READ_TIMEOUT_MS) : null,
    });
    const isJson = answer.headers.get("Content-Type")?.includes("json");
    content = await (isJson ? answer.json() : answer.text());
  } catch {
    const doubt = method === "GET" ? "" : ", so the change may or may not have been made";
    throw new ApiError(`the controller does not answer${doubt}`, 0);
  }
  if (answer.ok) return content;
  if (content.message) throw new ApiError(content.message, answer.status);
  // The controller's errors are JSON, so this one is a proxy's.
  throw new ApiError(`the controller does not answer (HTTP status ${answer.status})`, 0);
}

/**
 * @param {string} url
 * @returns {Promise<any[]>} The items of all the list's pages
 */
export async function list(url) {
  const items = [];
  let after = null;
  do {
    const page = await call("GET", url + query({ limit: PAGE_ITEMS_MAX, after }));
    items.push(...page.items);
    after = page.next;
  } while (after);
  return items;
}

/**
 * The API takes a request to make something that exists as a repeat, and changes or returns the old
 * one. Someone who fills in a form for a new one means neither.
 * @param {string} url The list
 * @param {string} kind
 * @param {string} name
 */
export async function refuseTakenName(url, kind, name) {
  const isTaken = (await list(url)).some((item) => item.name === name);
  if (isTaken) throw new Error(`${kind} "${name}" exists already; choose another name`);
}
