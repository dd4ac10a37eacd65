// What the pages of clients, groups and bridges share: how far behind one is, its dead letters, and seeking.

import { absentOn } from "./api.js";
import { danger, dialog } from "./dialog.js";
import { badge, el, field, input, muted } from "./dom.js";
import { count, duration, pendingCount } from "./format.js";
import { countMessages } from "./history.js";
import { POSITIONS, readPosition } from "./position.js";
import { link } from "./view.js";

/** A lag of this many seconds stands out. */
const LONG_LAG = 60;
const COUNTED_DEAD_LETTERS = 1000;

/** What stands for a figure that has yet to be read. */
export const unknown = () => muted("…");

/** What stands for a figure that only another node has. */
export const notKnownHere = () => Object.assign(muted("not known here"), { title: "The client's own node shows it." });

/**
 * @template Item
 * @param {(item: Item) => {pending?: number, lag?: number, partial?: boolean}} of
 * @returns {import("./table.js").Column<Item>[]}
 */
export function behindColumns(of) {
  /** @type {(item: Item) => import("./dom.js").Child} */
  const pendingCell = (item) => {
    const { pending, partial } = of(item);
    if (partial) return notKnownHere();
    return pending === undefined ? unknown() : pendingCount(pending);
  };
  /** @type {(item: Item) => import("./dom.js").Child} */
  const lagCell = (item) => {
    const { lag, partial } = of(item);
    if (partial) return notKnownHere();
    if (!lag) return lag === undefined ? unknown() : muted("none");
    return lag < LONG_LAG ? duration(lag) : badge(duration(lag), "warn");
  };
  return [
    { title: "Pending", className: "number", cell: pendingCell },
    { title: "Lag", className: "number", cell: lagCell },
  ];
}

/**
 * How many dead letters history holds, as text.
 * @param {string} filter
 * @param {AbortSignal} signal
 */
export async function countDeadLetters(filter, signal) {
  const found = await countMessages(filter, COUNTED_DEAD_LETTERS + 1, signal).catch(absentOn("bad-request"));
  if (found === undefined) return "not kept";
  return found > COUNTED_DEAD_LETTERS ? `over ${count(COUNTED_DEAD_LETTERS)}` : count(found);
}

/**
 * @param {string | undefined} counted
 * @param {string} filter
 */
export function deadLetters(counted, filter) {
  if (counted === undefined) return unknown();
  return counted === "0" ? counted : link(badge(counted, "bad"), "topics", { filter });
}

/**
 * @param {string} title
 * @param {string} consequence
 * @param {(from: string, write: import("./dialog.js").Write, signal: AbortSignal) => Promise<unknown>} move
 */
export function seekDialog(title, consequence, move) {
  const from = input({ value: "15m", required: true, className: "mono" });
  const warning = `${consequence} What lies before the position is let go, even if it has not been acknowledged.`;
  dialog(title, [el("p", "callout", warning), field("From", from, POSITIONS)], {
    submit: danger("Seek"),
    async run(write, signal) {
      await move(readPosition(from.value), write, signal);
      return "The position has moved.";
    },
  });
}
