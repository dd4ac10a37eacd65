// Pages of history, in both directions, on top of `history/read`, which only reads forwards.

import { request } from "./api.js";

/** @import {Stored} from "./replies.js" */
/** @typedef {{messages: Stored[], next: number, more: boolean, gap: boolean}} Page */

/** A page has this much of each payload. The rest is fetched when the message is opened. */
export const KEPT_BYTES = 16 * 1024;

/**
 * Up to `size` messages from a position. A reply may hold fewer than were asked for and still have more to come.
 * @param {string} filter
 * @param {{from: string | number, to?: number, maxPayload?: number}} range
 * @param {number} size
 * @param {AbortSignal} signal
 * @returns {Promise<Page>}
 */
export async function pageFrom(filter, { from, to, maxPayload = KEPT_BYTES }, size, signal) {
  /** @type {Page} */
  const page = { messages: [], next: 0, more: true, gap: false };
  for (let position = from; page.more && page.messages.length < size; position = page.next) {
    const limit = size - page.messages.length;
    const reply = await request("history/read", { filter, from: position, to, limit, maxPayload }, signal);
    page.messages.push(...reply.messages);
    page.next = reply.next;
    page.more = reply.more;
    page.gap ||= reply.gap;
  }
  return page;
}

/**
 * The offset of a filter's first message at or after a position, or else the next one.
 * @param {string} filter
 * @param {string} from
 * @param {AbortSignal} signal
 */
export async function offsetOf(filter, from, signal) {
  const { messages, next } = await pageFrom(filter, { from, maxPayload: 0 }, 1, signal);
  return messages[0]?.offset ?? next;
}

/**
 * The `size` messages just below an offset. Looks back over a span of offsets that doubles until it has enough.
 * @param {string} filter
 * @param {number} below
 * @param {number} size
 * @param {AbortSignal} signal
 */
export async function pageBefore(filter, below, size, signal) {
  const earliest = await offsetOf(filter, "earliest", signal);
  /** @type {Stored[]} */
  let messages = [];
  for (let end = below, reach = size; end > earliest && messages.length < size; reach *= 2) {
    const start = Math.max(earliest, end - reach);
    messages = [...(await lastBetween(filter, start, end, size - messages.length, signal)), ...messages];
    end = start;
  }
  return messages;
}

/**
 * The last `size` messages of a span, found by halving: one that reaches over a crash's gap may hold all of history.
 * @param {string} filter
 * @param {number} from
 * @param {number} to exclusive
 * @param {number} size
 * @param {AbortSignal} signal
 * @returns {Promise<Stored[]>}
 */
async function lastBetween(filter, from, to, size, signal) {
  if (from >= to || size === 0) return [];
  const { messages: first, next, more } = await pageFrom(filter, { from, to }, size, signal);
  if (!more) return first;
  const middle = Math.floor((next + to) / 2);
  const last = await lastBetween(filter, middle, to, size, signal);
  const between = await lastBetween(filter, next, middle, size - last.length, signal);
  return [...first, ...between, ...last].slice(-size);
}

/**
 * How many messages history holds for a filter, up to a limit.
 * @param {string} filter
 * @param {number} limit
 * @param {AbortSignal} signal
 */
export async function countMessages(filter, limit, signal) {
  return (await pageFrom(filter, { from: "earliest", maxPayload: 0 }, limit, signal)).messages.length;
}
