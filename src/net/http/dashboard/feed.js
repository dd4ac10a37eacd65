// Just enough MQTT 5 over WebSocket to watch topics at QoS 0.

import { login } from "./api.js";
import { track } from "./freshness.js";
import { repeat, sleep } from "./tasks.js";

const [CONNECT, CONNACK, PUBLISH, SUBSCRIBE, SUBACK, PINGREQ, PINGRESP, DISCONNECT] = [1, 2, 3, 8, 9, 12, 13, 14];
const [CLEAN_START, HAS_PASSWORD, HAS_USER] = [0x02, 0x40, 0x80];
const NO_RETAINED_MESSAGES = 0x20;
const FIRST_FAILURE_CODE = 0x80;
const NO_PROPERTIES = 0;
// Browsers run a hidden tab's timers only once a minute.
const KEEPALIVE_SECONDS = 120;
const PING_MS = 1000;
const MAX_SILENT_ROUNDS = 10;
const RETRY_MS = 2000;

const utf8 = new TextDecoder();

/**
 * @typedef {object} Watcher
 * @property {(topic: string, payload: Uint8Array) => void} message the payload is only lent
 * @property {(isSubscribed: boolean) => void} changed messages are missed while it is not subscribed
 */

/**
 * A filter without the prefixes that would make a subscription to it join a group or start a replay.
 * @param {string} filter
 */
export function plainFilter(filter) {
  return filter.replace(/^(\$(share|replay)(\/[^/]*)?(\/|$))+/, "");
}

/**
 * Subscribes to new messages until aborted, reconnecting when the connection is lost.
 * @param {string} filter
 * @param {Watcher} watcher
 * @param {AbortSignal} signal
 */
export async function watch(filter, watcher, signal) {
  const source = track(signal);
  while (!signal.aborted) {
    source.error = await connect(plainFilter(filter), watcher, source, signal);
    watcher.changed(false);
    await sleep(RETRY_MS, signal);
  }
}

/**
 * @param {string} filter
 * @param {Watcher} watcher
 * @param {import("./freshness.js").Source} source
 * @param {AbortSignal} signal
 * @returns {Promise<string>} why the connection ended
 */
function connect(filter, watcher, source, signal) {
  const socket = new WebSocket(new URL("mqtt", location.href).href.replace(/^http/, "ws"), "mqtt");
  socket.binaryType = "arraybuffer";
  const [packets, connection] = [new Packets(), new AbortController()];
  /** @type {number[]} when each ping was sent that has yet to be answered */
  const pings = [];
  let silentRounds = 0;

  /** @param {Uint8Array<ArrayBuffer>} bytes */
  const send = (bytes) => socket.readyState === WebSocket.OPEN && socket.send(bytes);
  const lose = () => connection.abort("The connection for live messages was lost.");

  signal.addEventListener("abort", lose, { signal: connection.signal });
  repeat(PING_MS, connection.signal, () => {
    if ((silentRounds += 1) > MAX_SILENT_ROUNDS) return lose();
    if (socket.readyState === WebSocket.OPEN) pings.push(Date.now());
    send(packet(PINGREQ << 4, []));
  });
  socket.onopen = () => send(connectPacket());
  socket.onclose = lose;
  socket.onmessage = ({ data }) => {
    silentRounds = 0;
    for (const { header, body } of packets.add(new Uint8Array(data))) {
      const type = header >> 4;
      if (type === PUBLISH) {
        const topicEnd = 2 + body[0] * 256 + body[1];
        watcher.message(utf8.decode(body.subarray(2, topicEnd)), afterProperties(body, topicEnd));
      } else if (type === PINGRESP) {
        // A message may have queued for any length of time. Only the answer to a ping tells how long the queue is.
        source.currentAt = pings.shift() ?? source.currentAt;
      } else if (type === CONNACK && body[1] < FIRST_FAILURE_CODE) {
        send(packet((SUBSCRIBE << 4) | 2, [0, 1, NO_PROPERTIES, ...string(filter), NO_RETAINED_MESSAGES]));
      } else if (type === CONNACK) {
        connection.abort(`The broker refused the connection for live messages (reason 0x${body[1].toString(16)}).`);
      } else if (type === SUBACK && afterProperties(body, 2)[0] < FIRST_FAILURE_CODE) {
        [source.error, source.currentAt] = [undefined, Date.now()];
        watcher.changed(true);
      } else if (type === SUBACK) {
        connection.abort(`The broker refused a subscription to ${filter}.`);
      }
    }
  };
  return new Promise((resolve) => {
    connection.signal.onabort = () => {
      send(packet(DISCONNECT << 4, []));
      socket.close();
      resolve(connection.signal.reason);
    };
  });
}

/** Cuts a byte stream into packets. WebSocket frames need not end where packets do. */
export class Packets {
  /** @type {Uint8Array} */
  #buffer = new Uint8Array(0);
  #length = 0;

  /** @param {Uint8Array} chunk */
  *add(chunk) {
    if (this.#length + chunk.length > this.#buffer.length) {
      const larger = new Uint8Array(2 * (this.#length + chunk.length));
      larger.set(this.#buffer.subarray(0, this.#length));
      this.#buffer = larger;
    }
    this.#buffer.set(chunk, this.#length);
    const stream = this.#buffer.subarray(0, this.#length + chunk.length);
    let start = 0;
    for (let body = sized(stream, 1); body.end <= stream.length; body = sized(stream, start + 1)) {
      yield { header: stream[start], body: stream.subarray(body.start, body.end) };
      start = body.end;
    }
    if (start > 0) stream.copyWithin(0, start);
    this.#length = stream.length - start;
  }
}

/**
 * The extent of a field that begins with a variable-length size. It ends at infinity if the size is incomplete.
 * @param {Uint8Array} bytes
 * @param {number} at
 */
function sized(bytes, at) {
  for (let size = 0, shift = 0, start = at + 1; start <= bytes.length; start += 1, shift += 7) {
    size |= (bytes[start - 1] & 0x7f) << shift;
    if (bytes[start - 1] < 0x80) return { start, end: start + size };
  }
  return { start: at, end: Infinity };
}

/**
 * @param {Uint8Array} body
 * @param {number} at where the properties start
 */
function afterProperties(body, at) {
  return body.subarray(sized(body, at).end);
}

function connectPacket() {
  const credentials = login ? ("token" in login ? [login.token] : [login.user, login.password]) : [];
  const flags = CLEAN_START | [0, HAS_PASSWORD, HAS_USER | HAS_PASSWORD][credentials.length];
  const clientId = `dashboard-${crypto.getRandomValues(new Uint32Array(1))[0].toString(16)}`;
  return packet(CONNECT << 4, [
    ...string("MQTT"),
    5,
    flags,
    0,
    KEEPALIVE_SECONDS,
    NO_PROPERTIES,
    ...[clientId, ...credentials].flatMap(string),
  ]);
}

/** @param {string} value */
function string(value) {
  const bytes = new TextEncoder().encode(value);
  return [bytes.length >> 8, bytes.length & 0xff, ...bytes];
}

/**
 * @param {number} header
 * @param {number[]} body
 */
function packet(header, body) {
  const size = [];
  let rest = body.length;
  for (; rest >= 0x80; rest >>= 7) size.push((rest & 0x7f) | 0x80);
  return Uint8Array.from([header, ...size, rest, ...body]);
}
