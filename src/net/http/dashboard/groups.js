// The groups page: consumer groups, how far behind each is, and its dead letters.

import { request } from "./api.js";
import { confirmation, dialog, primary } from "./dialog.js";
import { badge, button, el, emptyState, field, heading, input, muted } from "./dom.js";
import { count, full, pendingCount, plural } from "./format.js";
import { behindColumns, countDeadLetters, deadLetters, seekDialog } from "./owed.js";
import { POSITIONS, readPosition } from "./position.js";
import { actions, pager, rowButton, Table } from "./table.js";
import { link } from "./view.js";

/** @typedef {import("./replies.js").Group & {dead?: string}} Group */

const PAGE_SIZE = 50;

/** @param {Group} group */
const nameOf = ({ group, filter }) => `${group}/${filter}`;

/** @param {Group} group */
const deadFilter = (group) => `$dead/group/${nameOf(group)}`;

/** @param {import("./view.js").View} view */
export function groupsPage(view) {
  /** @type {Table<Group>} */
  const table = new Table("Groups", nameOf, [
    { title: "Group", className: "name", cell: ({ group }) => full(group) },
    { title: "Filter", className: "long mono", cell: ({ filter }) => link(full(filter), "topics", { filter }) },
    { title: "Settings", className: "muted long", cell: settingsOf },
    {
      title: "Members",
      className: "number",
      cell: ({ members }) => (members ? count(members) : badge("none", "warn")),
    },
    ...behindColumns((/** @type {Group} */ group) => group),
    { title: "Dead letters", className: "number", cell: (group) => deadLetters(group.dead, deadFilter(group)) },
    actions((group) => [
      rowButton(group, "Edit", edit),
      rowButton(group, "Seek", () => seekGroup(`$share/${nameOf(group)}`)),
      rowButton(group, "Delete", remove, "danger"),
    ]),
  ]);
  const pages = pager(view, table, {
    async load(after, signal) {
      const { groups, more } = await request("group/list", { after, limit: PAGE_SIZE }, signal);
      return { items: groups, more };
    },
    lookUp: async (group, signal) => void (group.dead = await countDeadLetters(deadFilter(group), signal)),
    name: nameOf,
    empty: () =>
      emptyState(
        "No groups",
        "A group's members share its messages, each going to one.",
        "caddis sub '$share/billing/orders/#'",
      ),
  });
  const legend =
    "Pending is what a group has yet to acknowledge, and lag the age of the oldest. Dead letters stay until they are erased.";
  return [
    heading(
      "Groups",
      button("New group", () => edit(), "primary"),
    ),
    el("div", "card", table.element),
    muted(legend),
    pages,
  ];
}

/** @param {Group} group */
function settingsOf({ orderBy, maxDeliveries }) {
  const order =
    typeof orderBy === "number" ? `in order by ${plural(orderBy, "level")}` : orderBy && "in order by topic";
  return [order, maxDeliveries && `${maxDeliveries} deliveries at most`].filter(Boolean).join(", ");
}

/** @param {string} filter with `$share/` and the group's name */
export function seekGroup(filter) {
  const consequence = "This moves the whole group, for every one of its members.";
  seekDialog(`Seek the group ${full(filter)}`, consequence, (from, write) => write("session/seek", { filter, from }));
}

/** @param {Group} [old] */
function edit(old) {
  const fixed = { required: true, readOnly: old !== undefined, className: "mono" };
  const [name, filter] = [input({ ...fixed, value: old?.group ?? "" }), input({ ...fixed, value: old?.filter ?? "" })];
  const from = input({ value: "latest", required: true, className: "mono" });
  const orderBy = input({ value: String(old?.orderBy ?? ""), pattern: "topic|[1-9][0-9]*", placeholder: "any order" });
  const most = input({ value: String(old?.maxDeliveries ?? ""), type: "number", min: "2", placeholder: "no limit" });
  const content = [
    el("div", "pair", field("Name", name), field("Filter", filter)),
    old ? "" : field("From", from, POSITIONS),
    field("Order by", orderBy, "topic, or a number of leading levels. Such messages go to one member at a time."),
    field("Deliveries at most", most, "A message that is sent this often unacknowledged becomes a dead letter."),
    el("small", {}, "Once saved here, a group lasts with no members, and is owed its messages until it is deleted."),
  ];
  dialog(old ? `Edit the group ${full(old.group)}` : "New group", content, {
    submit: primary("Save"),
    async run(write) {
      const { created } = await write("group/set", {
        group: name.value,
        filter: filter.value,
        from: readPosition(from.value),
        orderBy: Number(orderBy.value) || orderBy.value || undefined,
        maxDeliveries: Number(most.value) || undefined,
      });
      if (created) return "The group is created.";
      return old ? "The group is saved." : "That group existed. It has these settings now, and keeps its position.";
    },
  });
}

/** @param {Group} group */
function remove({ group, filter, pending }) {
  const consequence = `What it is owed on ${full(filter)} is discarded: ${pendingCount(pending)} pending now. Its members' subscriptions end, and they are not told.`;
  confirmation(`Delete the group ${full(group)}?`, consequence, "Delete", async (write) => {
    const { deleted } = await write("group/delete", { group, filter });
    return deleted ? "The group is deleted." : "The group had already gone.";
  });
}
