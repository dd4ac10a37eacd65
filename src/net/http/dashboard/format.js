// Numbers, times and users' bytes as text for people.

const whole = new Intl.NumberFormat("en");
const short = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const rounded = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const digits = new Intl.NumberFormat("en", { maximumSignificantDigits: 15 });

/** Above this, the broker's count of pending messages is an estimate. */
const EXACT_PENDING = 100_000;

/** @param {number} value */
export const count = (value) => whole.format(value);

/** @param {number} value */
export const compact = (value) => short.format(value);

/**
 * A user's number with all of its digits, but for those that only binary arithmetic adds.
 * @param {number} value
 */
export function exact(value) {
  const size = Math.abs(value);
  return size >= 1e15 || (size > 0 && size < 1e-6) ? String(Number(value.toPrecision(15))) : digits.format(value + 0);
}

/** @param {number} value */
export const pendingCount = (value) => (value > EXACT_PENDING ? `about ${compact(value)}` : count(value));

/**
 * @param {number} value
 * @param {string} noun
 */
export const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

/** @param {number} value */
export function bytes(value) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  const power = Math.min(Math.floor(Math.log2(Math.max(value, 1)) / 10), units.length - 1);
  return `${rounded.format(value / 1024 ** power)} ${units[power]}`;
}

/** @param {number} seconds */
export function duration(seconds) {
  if (seconds < 1) return `${rounded.format(seconds * 1000)} ms`;
  if (seconds < 120) return `${Math.round(seconds)} s`;
  if (seconds < 7200) return `${Math.round(seconds / 60)} min`;
  if (seconds < 172800) return `${Math.round(seconds / 3600)} h`;
  return `${Math.round(seconds / 86400)} days`;
}

/**
 * Local time, with milliseconds, in an order that sorts.
 * @param {string | number} instant
 */
export function time(instant) {
  const date = new Date(instant);
  const local = new Date(date.getTime() - date.getTimezoneOffset() * 60_000);
  return local.toISOString().slice(0, -1).replace("T", " ");
}

/** @param {string | number} instant */
export const timeToSecond = (instant) => time(instant).slice(0, -4);

/** @param {string | number} instant */
export const clock = (instant) => time(instant).slice(-12, -4);

/**
 * The start of a text on one line, with characters that would hide or reorder their neighbours spelled out.
 * @param {string} text
 * @param {number} [limit]
 */
export function line(text, limit = 200) {
  const start = text.length > limit ? `${text.slice(0, limit)}…` : text;
  return start
    .replace(/\s*[\n\r\t]\s*/g, " ")
    .replace(/[\p{Cc}\p{Bidi_Control}]/gu, (hidden) => `\\u{${hidden.charCodeAt(0).toString(16)}}`);
}

/**
 * A name, topic or filter in full, for places where it can wrap.
 * @param {string} text
 */
export const full = (text) => line(text, Infinity);

/**
 * @param {Uint8Array} data
 * @returns {string} sixteen bytes to a line
 */
export function hex(data) {
  const pairs = Array.from(
    data,
    (byte, index) => byte.toString(16).padStart(2, "0") + (index % 16 === 15 ? "\n" : " "),
  );
  return pairs.join("").trimEnd();
}
