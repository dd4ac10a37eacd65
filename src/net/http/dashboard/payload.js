// Payloads of any size and any encoding, on one line and in full.

import { dialog } from "./dialog.js";
import { button, download, el, muted, Notice, select } from "./dom.js";
import { bytes, full, hex, line } from "./format.js";
import { indent, parse } from "./json.js";

/** @import {Payload} from "./replies.js" */

/** A long payload is shown this many bytes or characters at a time. */
const PART = 32_768;

/** @param {Payload} message */
export function bytesOf({ payload, payloadBase64 = "" }) {
  if (payload !== undefined) return new TextEncoder().encode(payload);
  const binary = atob(payloadBase64);
  return new Uint8Array(binary.length).map((_, at) => binary.charCodeAt(at));
}

/**
 * Puts the start of a live message's payload as the API would.
 * @param {Uint8Array} whole
 * @param {number} limit
 * @returns {Payload}
 */
export function payloadOf(whole, limit) {
  const [start, size] = [whole.subarray(0, limit), whole.length > limit ? whole.length : undefined];
  try {
    const decoder = new TextDecoder("utf-8", { fatal: true, ignoreBOM: true });
    return { payload: decoder.decode(start, { stream: size !== undefined }), size };
  } catch {
    return { payloadBase64: btoa(String.fromCharCode(...start)), size };
  }
}

/**
 * @param {Payload} message
 * @returns {"UTF-8" | "Latin-1" | "Hex"}
 */
function encodingOf({ payload, payloadBase64 = "" }) {
  if (payload !== undefined) return payload.includes("\0") ? "Hex" : "UTF-8";
  const sample = atob(payloadBase64.slice(0, 1024));
  const isMostlyAscii = sample.replace(/[^ -~]/g, "").length * 2 >= sample.length;
  return isMostlyAscii && /^[\t\n\r -~\xa0-\xff]*$/.test(sample) ? "Latin-1" : "Hex";
}

/**
 * A payload on one line, which is never blank.
 * @param {Payload} message
 */
export function summary(message) {
  if (encodingOf(message) === "Hex") {
    const data = bytesOf(message);
    return `${bytes(message.size ?? data.length)}: ${hex(data.subarray(0, 16))}`;
  }
  const text = message.payload ?? atob(message.payloadBase64 ?? "");
  if (text === "") return "(empty)";
  const shown = line(text + (message.size ? "…" : ""));
  return /[^\s\p{Cf}]/u.test(shown) ? shown : `(white space, ${bytes(bytesOf(message).length)})`;
}

/**
 * Shows a payload in a dialog.
 * @param {string} topic
 * @param {string[]} facts
 * @param {Payload} message
 * @param {(signal: AbortSignal) => Promise<Payload | undefined>} [fetchWhole] for one that is cut
 */
export async function openPayload(topic, facts, message, fetchWhole) {
  let data = bytesOf(message);
  let length = PART;
  const size = message.size ?? data.length;
  const encoding = select(["UTF-8", "Latin-1", "Hex"], encodingOf(message));
  const [view, extent, notice] = [el("pre", { tabIndex: 0, ariaLabel: "Payload" }), muted(""), new Notice()];
  const more = button("Show more", () => show((length += PART)));
  const save = button("Download", () => download("payload", data));

  const show = (/** @type {number} */ upTo) => {
    const part = data.subarray(0, upTo);
    const isWhole = part.length === size;
    const decoder = new TextDecoder(encoding.value === "UTF-8" ? "utf-8" : "latin1");
    const text = encoding.value === "Hex" ? hex(part) : decoder.decode(part, { stream: !isWhole });
    view.textContent = encoding.value !== "Hex" && isWhole && parse(text) !== undefined ? indent(text) : text;
    extent.textContent = isWhole ? "" : `The first ${bytes(part.length)} of ${bytes(size)}`;
    more.hidden = part.length === data.length;
    save.hidden = data.length < size;
  };
  encoding.ariaLabel = "Show as";
  encoding.onchange = () => show(length);
  show(length);

  const tools = el("div", "tools", encoding, save, more, extent);
  const signal = dialog(full(topic), [muted([...facts, bytes(size)].join(" · ")), tools, notice.element, view]);
  if (data.length === size || !fetchWhole) return;
  try {
    const whole = await fetchWhole(signal);
    if (!whole) throw new Error("The broker no longer has this message, so only its start is shown.");
    data = bytesOf(whole);
    show(length);
  } catch (error) {
    notice.fail(error);
  }
}
