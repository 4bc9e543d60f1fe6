// Numbers, sizes and durations as text, and back. The units are those of the flint command.

const SIZE_UNITS = ["B", "kB", "MB", "GB", "TB"];
const UNIT_SECONDS = { d: 86_400, h: 3600, m: 60, s: 1 };
const SMALL = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const LARGE = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });

export const TIME_ZONE = Intl.DateTimeFormat().resolvedOptions().timeZone;

/**
 * @param {number} value
 * @returns {string} Three digits, or all of a larger whole number
 */
export function number(value) {
  return (value < 100 ? SMALL : LARGE).format(value);
}

/**
 * @param {number} count
 * @param {string} one
 * @param {string} [many]
 * @returns {string}
 */
export function counted(count, one, many = `${one}s`) {
  return `${number(count)} ${count === 1 ? one : many}`;
}

/**
 * @param {number} bytes
 * @returns {string}
 */
export function size(bytes) {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), SIZE_UNITS.length - 1);
  return `${number(bytes / 1024 ** power).replaceAll(",", "")} ${SIZE_UNITS[power]}`;
}

/**
 * @param {string} text Such as "512MB" or "0.5 G"
 * @returns {number} Bytes
 */
export function parseSize(text) {
  const [, amount, prefix] = text.match(/^(\d+(?:\.\d+)?) *(?=[a-z])([kmgt]?)b?$/i) ?? [];
  if (!amount) throw new Error(`"${text}" is not a size; write it like 512MB or 2GB`);
  return Math.round(amount * 1024 ** ["", "k", "m", "g", "t"].indexOf(prefix.toLowerCase()));
}

/**
 * @param {number} seconds
 * @returns {string} Its two largest units, such as "1d 12h"
 */
export function duration(seconds) {
  if (seconds > 0 && seconds < 1) return `${number(seconds * 1000)}ms`;
  if (seconds < 60) return `${number(seconds)}s`;
  let rest = Math.round(seconds);
  const parts = Object.entries(UNIT_SECONDS).map(([unit, length]) => {
    const count = Math.floor(rest / length);
    rest %= length;
    return count && `${count}${unit}`;
  });
  return parts.slice(parts.findIndex(Boolean)).slice(0, 2).filter(Boolean).join(" ");
}

/**
 * @param {string} text Such as "90s" or "1d 12h"
 * @returns {number} Seconds
 */
export function parseDuration(text) {
  if (!/^(\d+ *[dhms] *)+$/.test(text)) {
    throw new Error(`"${text}" is not a duration; write it like 90s, 10m, 24h or 7d`);
  }
  const parts = [...text.matchAll(/(\d+) *(\w)/g)];
  return parts.reduce((sum, [, count, unit]) => sum + count * UNIT_SECONDS[unit], 0);
}

/**
 * @param {string} text
 * @returns {number}
 */
export function parseNumber(text) {
  if (!/^\d+(\.\d+)?$/.test(text)) throw new Error(`"${text}" is not a number`);
  return Number(text);
}

/**
 * @param {Date | string | number} moment
 * @returns {string} "2026-01-31 14:30:00", in the browser's time zone
 */
export function localTime(moment) {
  const date = new Date(moment);
  const shifted = new Date(date - date.getTimezoneOffset() * 60_000);
  return shifted.toISOString().slice(0, 19).replace("T", " ");
}

/**
 * @param {string} message One of the API's, which begin in lower case
 * @returns {string}
 */
export function sentence(message) {
  // A message can begin with a name, such as agent-1, whose case matters.
  return message.replace(/^[a-z](?=[a-z]* )/, (letter) => letter.toUpperCase());
}
