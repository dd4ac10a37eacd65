// Just enough MQTT 5 over WebSocket to watch topics at QoS 0.

import { login } from "./api.js";
import { text } from "./format.js";
import { sleep } from "./tasks.js";

const [CONNECT, CONNACK, PUBLISH, SUBSCRIBE, SUBACK, PINGREQ, DISCONNECT] = [1, 2, 3, 8, 9, 12, 14];
const [CLEAN_START, HAS_PASSWORD, HAS_USER] = [0x02, 0x40, 0x80];
const FIRST_FAILURE_CODE = 0x80;
const NO_PROPERTIES = 0;
// Browsers run a hidden tab's timers only once a minute.
const KEEPALIVE_SECONDS = 120;
const PING_MS = 30_000;
const RETRY_MS = 2000;

/**
 * @typedef {object} Watcher
 * @property {(topic: string, payload: Uint8Array, retained: boolean) => void} message the payload is only lent
 * @property {(problem: string | null) => void} status null once subscribed
 */

/**
 * Subscribes to the filters until aborted, reconnecting when the connection is lost.
 * @param {string[]} filters
 * @param {Watcher} watcher
 * @param {AbortSignal} signal
 */
export async function watch(filters, watcher, signal) {
  while (!signal.aborted) {
    const problem = await connect(filters, watcher, signal);
    if (signal.aborted) return;
    watcher.status(problem);
    await sleep(RETRY_MS, signal);
  }
}

/**
 * @param {string[]} filters
 * @param {Watcher} watcher
 * @param {AbortSignal} signal
 * @returns {Promise<string>} why the connection ended
 */
function connect(filters, watcher, signal) {
  const socket = new WebSocket(new URL("mqtt", location.href).href.replace(/^http/, "ws"), "mqtt");
  socket.binaryType = "arraybuffer";
  const packets = new Packets();
  let problem = "Live messages have stopped: the connection was lost. Reconnecting…";

  /** @param {Uint8Array<ArrayBuffer>} bytes */
  const send = (bytes) => socket.readyState === WebSocket.OPEN && socket.send(bytes);
  const leave = () => {
    send(packet(DISCONNECT << 4, []));
    socket.close();
  };
  const pings = setInterval(() => send(packet(PINGREQ << 4, [])), PING_MS);
  signal.addEventListener("abort", leave);

  socket.onopen = () => send(connectPacket());
  socket.onmessage = ({ data }) => {
    for (const { header, body } of packets.add(new Uint8Array(data))) {
      const type = header >> 4;
      if (type === PUBLISH) {
        const topicEnd = 2 + body[0] * 256 + body[1];
        watcher.message(text(body.subarray(2, topicEnd)), afterProperties(body, topicEnd), (header & 1) === 1);
      } else if (type === CONNACK && body[1] < FIRST_FAILURE_CODE) {
        send(
          packet((SUBSCRIBE << 4) | 2, [0, 1, NO_PROPERTIES, ...filters.flatMap((filter) => [...string(filter), 0])]),
        );
      } else if (type === CONNACK) {
        problem = `The broker refused the connection for live messages (reason 0x${body[1].toString(16)}).`;
      } else if (type === SUBACK) {
        const granted = afterProperties(body, 2).some((reason) => reason < FIRST_FAILURE_CODE);
        watcher.status(granted ? null : `The broker refused a subscription to ${filters.join(" and ")}.`);
      }
    }
  };
  return new Promise((resolve) => {
    socket.onclose = () => {
      clearInterval(pings);
      signal.removeEventListener("abort", leave);
      resolve(problem);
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
  const flags = login ? CLEAN_START | HAS_USER | HAS_PASSWORD : CLEAN_START;
  const clientId = `dashboard-${crypto.getRandomValues(new Uint32Array(1))[0].toString(16)}`;
  const names = login ? [clientId, login.user, login.password] : [clientId];
  return packet(CONNECT << 4, [
    ...string("MQTT"),
    5,
    flags,
    0,
    KEEPALIVE_SECONDS,
    NO_PROPERTIES,
    ...names.flatMap(string),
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
