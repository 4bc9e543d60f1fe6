// Keeping the page current. A view is a function that describes the page, and calls `watch` for each
// answer that it needs. Only what the last render watched is asked for, and nothing in a hidden tab.

import { call, list } from "./api.js";
import { show } from "./dom.js";
import { session, setSession } from "./session.js";

/** @typedef {{data?: any, error?: Error & {status?: number}}} Watched */

const TICK_MS = 250;
const RETRY_MS = 2000;
/** A slow answer is asked for less often, so that a tab keeps the controller busy this share at most. */
const BUSY_SHARE_MAX = 0.1;
const SLOWED_MS_MAX = 60_000;
/** Back shows an answer at once for this long after its view was left. */
const UNWATCHED_MS_MAX = 300_000;

/** @type {Map<string, Watched & Record<string, any>>} */
const answers = new Map();
let watched = new Set();
let draw;
let lastAnswerAt = null;

/**
 * @param {string} url
 * @param {number} [seconds] How often to ask again
 * @param {(url: string) => Promise<any>} [load]
 * @returns {Watched} The last good answer, and the error of the last attempt
 */
export function watch(url, seconds = 3, load = (it) => call("GET", it)) {
  if (!answers.has(url)) answers.set(url, { url, askedAt: -Infinity, slowedMs: 0 });
  const answer = Object.assign(answers.get(url), { seconds, load, watchedAt: performance.now() });
  watched.add(answer);
  return answer;
}

/**
 * @param {string} url
 * @param {number} [seconds]
 * @returns {Watched} The items of all the list's pages
 */
export function watchList(url, seconds) {
  return watch(url, seconds, list);
}

/** @returns {?{lastAnswerAt: ?Date}} Null while the controller answers */
export function outage() {
  return [...watched].some((it) => it.error?.status === 0) ? { lastAnswerAt } : null;
}

/** Asks again for all that is shown, and forgets the rest, which a change may have outdated. */
export function refresh() {
  for (const answer of answers.values()) {
    if (watched.has(answer)) answer.isOutdated = true;
    else answers.delete(answer.url);
  }
  render();
}

/**
 * Nothing that one token has read is shown to the next.
 * @param {typeof session} next
 */
export function switchSession(next) {
  setSession(next);
  answers.clear();
  render();
}

/** @param {boolean} [isInBackground] Whether the user did nothing to cause it */
export function render(isInBackground = false) {
  const before = watched;
  watched = new Set();
  draw(isInBackground);
  for (const answer of watched) answer.isOutdated ||= !before.has(answer);
  askForWhatIsDue();
}

/**
 * @param {Element} root
 * @param {() => import("./dom.js").Content} view
 */
export function start(root, view) {
  draw = (isInBackground) => show(root, view(), isInBackground);
  setInterval(askForWhatIsDue, TICK_MS);
  render();
}

function askForWhatIsDue() {
  if (document.hidden) return;
  const now = performance.now();
  for (const answer of answers.values()) {
    if (!watched.has(answer)) {
      if (now - answer.watchedAt > UNWATCHED_MS_MAX) answers.delete(answer.url);
    } else if (
      !answer.isLoading &&
      (answer.isOutdated || now - answer.askedAt >= pauseMs(answer))
    ) {
      ask(answer);
    }
  }
}

/**
 * @param {Watched & Record<string, any>} answer
 * @returns {number}
 */
function pauseMs({ error, seconds, slowedMs }) {
  const mayPass = error?.status === 0 || error?.status === 503;
  return mayPass ? RETRY_MS : Math.max(seconds * 1000, slowedMs);
}

/** @param {Watched & Record<string, any>} answer */
async function ask(answer) {
  const [{ token }, startedAt] = [session, performance.now()];
  Object.assign(answer, { isLoading: true, isOutdated: false });
  try {
    answer.data = await answer.load(answer.url);
    answer.error = undefined;
    answer.slowedMs = Math.min((performance.now() - startedAt) / BUSY_SHARE_MAX, SLOWED_MS_MAX);
    lastAnswerAt = new Date();
  } catch (error) {
    answer.error = error;
    if (error.status === 404) answer.data = undefined;
    if (error.status === 401 && token === session.token) {
      switchSession({ endedBecause: error.message });
    }
  }
  Object.assign(answer, { isLoading: false, askedAt: performance.now() });
  if (watched.has(answer)) render(true);
}
