// The broker's HTTP API. URLs are relative, so the dashboard also works behind a proxy's path prefix.

/**
 * @typedef {{user: string, password: string}} Login
 * @typedef {{offset: number, time: string, topic: string, qos: number, payload?: string, payloadBase64?: string}} Stored
 * @typedef {{filter: string, qos: number, cursor?: number | null}} Subscription
 * @typedef {{clientId: string, online: boolean, subscriptions: Subscription[], backlog: number, dropped: number}} Session
 * @typedef {{key: string, exists: boolean, version: number, expiresAt?: string, owner?: string}} Entry
 * @typedef {{service: string, instance: string, meta: unknown}} Instance
 * @typedef {{id: string, serial: string, server: string, service?: string, state: string, createdAt: string, accessedAt: string}} Room
 *
 * @typedef {{
 *   "history/info": {earliest: number, next: number, bytes: number},
 *   "history/read": {messages: Stored[], next: number, more: boolean, gap: boolean},
 *   "publish": {offset?: number},
 *   "kv/delete": Entry,
 *   "room/list": {rooms: Room[], more: boolean},
 *   "service/list": {instances: Instance[], more: boolean},
 *   "session/delete": {deleted: boolean},
 *   "session/get": {session: Session},
 *   "session/list": {sessions: Session[], more: boolean},
 *   "session/seek": object,
 * }} Reply
 */

/** A refusal by the broker, or `unreachable` when it did not answer. */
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
 * @param {string} code
 */
export function hasCode(error, code) {
  return error instanceof ApiError && error.code === code;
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
 * @template {keyof Reply} Op
 * @param {Op} op
 * @param {object} fields
 * @param {AbortSignal} [signal]
 * @returns {Promise<Reply[Op]>}
 */
export async function request(op, fields, signal) {
  return JSON.parse(await requestText(op, JSON.stringify(fields), signal));
}

/**
 * A request as JSON text both ways, for values that JSON.parse would round or reorder.
 * @param {string} op
 * @param {string} body
 * @param {AbortSignal} [signal]
 */
export function requestText(op, body, signal) {
  return send(`v1/${op}`, { method: "POST", body, signal });
}

/**
 * Every sample of /metrics, by its name with labels, such as `caddis_messages_dropped_total{cause="expired"}`.
 * @param {AbortSignal} signal
 * @returns {Promise<Map<string, number>>}
 */
export async function metrics(signal) {
  const samples = (await send("metrics", { signal })).matchAll(/^([^#\n].*) (\S+)$/gm);
  return new Map([...samples].map(([, name, value]) => [name, Number(value)]));
}

/**
 * @param {string} path
 * @param {RequestInit} init
 */
async function send(path, init) {
  const headers = new Headers();
  if (login) {
    const bytes = new TextEncoder().encode(`${login.user}:${login.password}`);
    headers.set("Authorization", `Basic ${btoa(String.fromCharCode(...bytes))}`);
  }
  let response, text;
  try {
    // Without "omit", a 401 would raise the browser's own password prompt over ours.
    response = await fetch(path, { ...init, headers, credentials: "omit", cache: "no-store" });
    text = await response.text();
  } catch {
    init.signal?.throwIfAborted();
    throw new ApiError("unreachable", `The broker at ${location.host} is not answering.`);
  }
  if (response.ok) return text;
  if (response.headers.get("Content-Type")?.startsWith("application/json")) {
    const { error } = JSON.parse(text);
    throw new ApiError(error.code, error.message);
  }
  throw new ApiError("unavailable", `The server answered with status ${response.status}.`);
}
