// Pages of history, in both directions, on top of `history/read`, which only reads forwards.

import { hasCode, request } from "./api.js";
import { text } from "./format.js";

/** A page keeps this much of each payload. The rest is fetched when the message is opened. */
const KEPT_BYTES = 16 * 1024;

/**
 * @typedef {object} Message
 * @property {number | null} offset null for a message that is not in history
 * @property {number} time unix milliseconds
 * @property {string} topic
 * @property {string} delivery how it was published or came
 * @property {Uint8Array} payload perhaps only its start
 * @property {number} size of the whole payload
 * @property {boolean} binary
 *
 * @typedef {Message & {offset: number}} Logged
 * @typedef {{messages: Logged[], next: number, more: boolean, gap: boolean}} Page
 */

/** @param {import("./api.js").Stored} stored */
export function payloadOf({ payload, payloadBase64 = "" }) {
  if (payload !== undefined) return new TextEncoder().encode(payload);
  return Uint8Array.from(atob(payloadBase64), (byte) => byte.charCodeAt(0));
}

/**
 * The part of a message that describes its payload.
 * @param {Uint8Array} whole
 */
export function keep(whole) {
  const payload = whole.slice(0, KEPT_BYTES);
  // The last character of a cut payload may be incomplete.
  const sample = text(payload).slice(0, whole.length > KEPT_BYTES ? -1 : undefined);
  return { payload, size: whole.length, binary: /[\0\ufffd]/.test(sample) };
}

/**
 * Up to `size` messages from a position. A reply may hold fewer than were asked for and still have more to come.
 * @param {string} filter
 * @param {string | number} from
 * @param {number} size
 * @param {AbortSignal} signal
 * @returns {Promise<Page>}
 */
export async function pageFrom(filter, from, size, signal) {
  /** @type {Page} */
  const page = { messages: [], next: 0, more: true, gap: false };
  for (let position = from; page.more && page.messages.length < size; position = page.next) {
    const limit = size - page.messages.length;
    const reply = await request("history/read", { filter, from: String(position), limit }, signal);
    page.messages.push(...reply.messages.map(logged));
    page.next = reply.next;
    page.more = reply.more;
    page.gap ||= reply.gap;
  }
  return page;
}

/** The newest messages of a filter, kept up to date by reading on from where the last read ended. */
export class Tail {
  /** @type {Logged[]} */
  messages = [];
  /** @type {number | undefined} */
  next;
  #isKept = true;
  #filter;
  #size;

  /**
   * @param {string} filter a valid one
   * @param {number} size
   */
  constructor(filter, size) {
    this.#filter = filter;
    this.#size = size;
  }

  /** @param {AbortSignal} signal */
  async refresh(signal) {
    if (!this.#isKept) return;
    const from = this.next;
    // After a failure the broker may be back with other data, so start afresh.
    this.next = undefined;
    let page = from === undefined ? undefined : await pageFrom(this.#filter, from, this.#size, signal);
    const earlier = page && !page.more ? this.messages : [];
    try {
      // More than a page is new, so skip to the end.
      if (!page || page.more) page = await pageFrom(this.#filter, `last-${this.#size}`, this.#size, signal);
    } catch (error) {
      if (!isOutsideHistory(error)) throw error;
      this.#isKept = false;
      return;
    }
    this.messages = [...earlier, ...page.messages].slice(-this.#size);
    this.next = page.next;
  }
}

/**
 * Whether a read of a valid filter and position failed because history keeps none of its topics.
 * @param {unknown} error
 */
export function isOutsideHistory(error) {
  return hasCode(error, "bad-request");
}

/**
 * The `size` messages just below an offset. Looks back over a span of offsets that doubles until it has enough.
 * @param {string} filter
 * @param {number} below
 * @param {number} span a guess at how many offsets hold that many messages
 * @param {number} size
 * @param {AbortSignal} signal
 */
export async function pageBefore(filter, below, span, size, signal) {
  const { earliest } = await request("history/info", {}, signal);
  /** @type {Logged[]} */
  let messages = [];
  for (let end = below, reach = Math.max(span, size); end > earliest && messages.length < size; reach *= 2) {
    const start = Math.max(earliest, end - reach);
    messages = [...(await lastBetween(filter, start, end, size, signal)), ...messages];
    end = start;
  }
  return messages.slice(-size);
}

/**
 * The last `size` messages of a span, found by halving: one that reaches over a crash's gap may hold all of history.
 * @param {string} filter
 * @param {number} start
 * @param {number} end exclusive
 * @param {number} size
 * @param {AbortSignal} signal
 * @returns {Promise<Logged[]>}
 */
async function lastBetween(filter, start, end, size, signal) {
  if (start >= end || size === 0) return [];
  const limit = Math.min(size, end - start);
  const { messages, next, more } = await request("history/read", { filter, from: String(start), limit }, signal);
  const first = messages.filter(({ offset }) => offset < end).map(logged);
  if (!more || next >= end) return first;
  const middle = Math.floor((next + end) / 2);
  const last = await lastBetween(filter, middle, end, size, signal);
  const between = await lastBetween(filter, next, middle, size - last.length, signal);
  return [...first, ...between, ...last].slice(-size);
}

/**
 * @param {import("./api.js").Stored} stored
 * @returns {Logged}
 */
function logged(stored) {
  const { offset, time, topic, qos } = stored;
  return { offset, time: Date.parse(time), topic, delivery: `QoS ${qos}`, ...keep(payloadOf(stored)) };
}
