// The bridges page: each bridge's link, how far behind it is, and its dead letters.

import { request } from "./api.js";
import { confirmation } from "./dialog.js";
import { badge, el, emptyState, heading, muted } from "./dom.js";
import { count, full, pendingCount } from "./format.js";
import { behindColumns, countDeadLetters, deadLetters, seekDialog } from "./owed.js";
import { actions, pager, rowButton, Table } from "./table.js";

/** @typedef {import("./replies.js").Bridge & {kept?: string}} Bridge */

/** @param {Bridge} bridge */
const deadFilter = ({ name }) => `$dead/bridge/${name}/#`;

/** @param {import("./view.js").View} view */
export function bridgesPage(view) {
  /** @type {Table<Bridge>} */
  const table = new Table("Bridges", ({ name }) => name, [
    { title: "Bridge", className: "name", cell: ({ name }) => full(name) },
    { title: "State", className: "long", cell: state },
    ...behindColumns((/** @type {Bridge} */ bridge) => bridge),
    { title: "Sent", className: "number", cell: ({ sent }) => count(sent) },
    { title: "Received", className: "number", cell: ({ received }) => count(received) },
    { title: "Dead letters", className: "number", cell: (bridge) => deadLetters(bridge.kept, deadFilter(bridge)) },
    actions((bridge) => [
      rowButton(bridge, "Seek", seek),
      bridge.connected ? "" : rowButton(bridge, "Delete", remove, "danger"),
    ]),
  ]);
  const age = pager(view, table, {
    load: async (_after, signal) => ({ items: (await request("bridge/list", {}, signal)).bridges, more: false }),
    lookUp: async (bridge, signal) => void (bridge.kept = await countDeadLetters(deadFilter(bridge), signal)),
    name: ({ name }) => name,
    empty: () =>
      emptyState(
        "No bridges",
        "A bridge carries messages to another broker, PostgreSQL or a web service. Add one to the configuration file.",
        "[[bridge]]",
      ),
  });
  const legend =
    "Pending is what the other side has yet to acknowledge, and lag the age of the oldest. Dead letters stay until they are erased.";
  return [heading("Bridges"), el("div", "card", table.element), muted(legend), age];
}

/** @param {Bridge} bridge */
function state({ connected, error }) {
  return el("div", "badges", connected ? badge("connected", "good") : badge("down", "bad"), muted(full(error ?? "")));
}

/** @param {Bridge} bridge */
function seek({ name }) {
  const consequence = "The bridge sends everything from there on, and the other side takes it as new.";
  seekDialog(`Seek the bridge ${full(name)}`, consequence, (from, write) => write("bridge/seek", { name, from }));
}

/** @param {Bridge} bridge */
function remove({ name, pending }) {
  const consequence = `Its position and what it is owed are discarded: ${pendingCount(pending)} pending now. It must have left the configuration.`;
  confirmation(`Delete the bridge ${full(name)}?`, consequence, "Delete", async (write) => {
    const { deleted } = await write("bridge/delete", { name });
    return deleted ? "The bridge is deleted." : "The bridge had already gone.";
  });
}
