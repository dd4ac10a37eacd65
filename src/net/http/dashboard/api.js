// The broker's HTTP API. URLs are relative, so the dashboard also works behind a proxy's path prefix.

/** @import {Reply, Status} from "./replies.js" */
/** @typedef {{user: string, password: string} | {token: string}} Login */

const TIMEOUT_MS = 10_000;
/** These ops may read all of history. */
const DISK_OPS = /^(history|retained)\/|^session\/(get|seek)$|^(group|bridge)\/(list|seek)$/;
const DISK_TIMEOUT_MS = 120_000;

/** An error of the broker's, or `unavailable` when there was no answer from it. */
export class ApiError extends Error {
  /**
   * @param {string} code
   * @param {string} message
   */
  constructor(code, message) {
    super(message);
    this.code = code;
  }
}

/**
 * @param {unknown} error
 * @param {string[]} codes
 */
export function hasCode(error, ...codes) {
  return error instanceof ApiError && codes.includes(error.code);
}

/**
 * Makes a handler for `catch` that turns errors with these codes into undefined.
 * @param {string[]} codes
 * @returns {(error: unknown) => undefined}
 */
export function absentOn(...codes) {
  return (error) => {
    if (!hasCode(error, ...codes)) throw error;
  };
}

/**
 * Held in memory only, so a password never reaches the browser's storage.
 * @type {Login | null}
 */
export let login = null;

/** @param {Login | null} next */
export function setLogin(next) {
  login = next;
}

/**
 * What the broker last said of itself and of the login.
 * @type {Status}
 */
export let status = { time: "", user: null, admin: false };
let clockAheadMs = 0;

/**
 * @param {AbortSignal} [signal]
 * @param {number} [timeoutMs]
 */
export async function readStatus(signal, timeoutMs = TIMEOUT_MS) {
  const asked = Date.now();
  status = JSON.parse(await send("v1/broker/status", "{}", timeoutMs, signal));
  // A slow answer says little about the clock, unless it is off by more than the wait.
  const time = Date.parse(status.time);
  clockAheadMs = Math.min(Math.max(clockAheadMs, time - Date.now()), time - asked);
}

/** The time by the broker's clock, which stamps the messages and need not agree with the browser's. */
export const brokerNow = () => Date.now() + clockAheadMs;

/**
 * @template {keyof Reply} Op
 * @param {Op} op
 * @param {object | string} fields an object, or its JSON
 * @param {AbortSignal} [signal]
 * @returns {Promise<Reply[Op]>}
 */
export async function request(op, fields, signal) {
  return JSON.parse(await requestText(op, fields, signal));
}

/**
 * Gives the reply as JSON text, for values that JSON.parse would round or reorder.
 * @param {string} op
 * @param {object | string} fields
 * @param {AbortSignal} [signal]
 */
export function requestText(op, fields, signal) {
  const body = typeof fields === "string" ? fields : JSON.stringify(fields);
  return send(`v1/${op}`, body, DISK_OPS.test(op) ? DISK_TIMEOUT_MS : TIMEOUT_MS, signal);
}

/**
 * Every sample of /metrics, by its name with labels, such as `caddis_messages_dropped_total{cause="expired"}`.
 * @param {AbortSignal} signal
 * @returns {Promise<Map<string, number>>}
 */
export async function metrics(signal) {
  const samples = (await send("metrics", undefined, TIMEOUT_MS, signal)).matchAll(/^([^#\n].*) (\S+)$/gm);
  return new Map([...samples].map(([, name, value]) => [name, Number(value)]));
}

/** @param {Login} by */
function authorization(by) {
  if ("token" in by) return `Bearer ${by.token}`;
  return `Basic ${btoa(String.fromCharCode(...new TextEncoder().encode(`${by.user}:${by.password}`)))}`;
}

/**
 * @param {string} path
 * @param {string | undefined} body
 * @param {number} timeoutMs
 * @param {AbortSignal} [cancel]
 */
async function send(path, body, timeoutMs, cancel) {
  const headers = new Headers(login ? { Authorization: authorization(login) } : {});
  const signal = AbortSignal.any([AbortSignal.timeout(timeoutMs), ...(cancel ? [cancel] : [])]);
  const method = body === undefined ? "GET" : "POST";
  let response, text;
  try {
    // Without "omit", a 401 would raise the browser's own password prompt over ours.
    response = await fetch(path, { method, body, headers, signal, credentials: "omit", cache: "no-store" });
    text = await response.text();
  } catch {
    cancel?.throwIfAborted();
    throw new ApiError("unavailable", `The broker at ${location.host} is not answering.`);
  }
  cancel?.throwIfAborted();
  // A proxy may answer in the broker's place, with any status and any body.
  const isBrokers = text.startsWith(body === undefined && response.ok ? "# " : '{"ok":');
  if (!isBrokers) throw new ApiError("unavailable", `Something other than the broker answered (${response.status}).`);
  if (response.ok) return text;
  const { error } = JSON.parse(text);
  throw new ApiError(error.code, error.message);
}
