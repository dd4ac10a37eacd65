// A live trace of one client's packets.

import { badge, button, card, el, emptyState, muted, update } from "./dom.js";
import { watch } from "./feed.js";
import { count, line, plural, time } from "./format.js";
import { Table } from "./table.js";
import { repeat } from "./tasks.js";

/** @typedef {{time: string, seq?: number, direction?: string, packet?: string, event?: string} & Record<string, unknown>} TraceLine */

const KEPT_LINES = 500;
const REDRAW_MS = 250;
const IN_OTHER_COLUMNS = ["time", "seq", "address", "direction", "packet", "event"];

/** @param {TraceLine} each */
function details(each) {
  const members = Object.entries(each).filter(([name]) => !IN_OTHER_COLUMNS.includes(name));
  return line(
    members.map(([name, value]) => `${name}=${name === "payload" ? value : JSON.stringify(value)}`).join(" "),
    2000,
  );
}

/**
 * @param {import("./view.js").View} view
 * @param {string} clientId
 * @param {AbortSignal} signal
 */
export function traceCard(view, clientId, signal) {
  /** @type {Record<string, string>} */
  const directions = { in: "from it", out: "to it" };
  /** @type {Table<TraceLine>} */
  const table = new Table("Trace", (each) => each, [
    { title: "Time", className: "muted tight", cell: (each) => time(each.time) },
    { title: "Direction", className: "muted tight", cell: ({ direction = "" }) => directions[direction] ?? "" },
    { title: "Packet", className: "tight mono", cell: ({ packet, event = "" }) => packet ?? badge(event, "warn") },
    { title: "Details", className: "long mono", cell: details },
  ]);
  const toggle = button("Trace", () => view.amend({ trace: view.get("trace") ? "" : "on" }), "toggle");
  const extent = muted("");
  /** @type {TraceLine[]} the newest first */
  const lines = [];
  let [seen, dropped, isSubscribed, isChanged] = [0, 0, false, true];

  /** @param {TraceLine} each */
  const add = (each) => {
    // Each node numbers its own lines, and another address may mean another node.
    const before = lines[0]?.address === each.address ? lines[0]?.seq : undefined;
    if (before !== undefined && each.seq !== undefined) dropped += Math.max(each.seq - before - 1, 0);
    lines.unshift(each);
    lines.splice(KEPT_LINES);
    [seen, isChanged] = [seen + 1, true];
  };
  /** @type {import("./feed.js").Watcher} */
  const watcher = {
    message: (_topic, payload) => add(JSON.parse(new TextDecoder().decode(payload))),
    changed(isNow) {
      if (isNow && seen > 0) add({ time: new Date().toISOString(), event: "the trace was interrupted" });
      [isSubscribed, isChanged] = [isNow, true];
    },
  };
  const follow = (/** @type {AbortSignal} */ each) => {
    toggle.ariaPressed = String(view.get("trace") !== "");
    if (view.get("trace")) void watch(`$SYS/trace/${clientId.replace(/[%/+#]/g, encodeURIComponent)}`, watcher, each);
  };
  view.follow(["trace"], follow, signal);

  repeat(REDRAW_MS, signal, () => {
    if (!isChanged) return;
    isChanged = false;
    const kept = seen > KEPT_LINES ? `The newest ${KEPT_LINES} of ${count(seen)}` : "";
    update(extent, kept, dropped > 0 ? badge(`${plural(dropped, "line")} dropped`, "warn") : "");
    const empty = isSubscribed
      ? emptyState("Waiting for packets", "The trace follows the client across its reconnects.")
      : emptyState("Not tracing", "A trace shows each packet to and from this client. It is never stored.");
    table.show(lines, empty);
  });
  return card("Live trace", [extent, toggle], el("div", "scrolls", table.element));
}
