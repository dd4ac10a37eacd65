// The services page and the rooms page. Each reads its whole list, so that the count of a service or a server is the
// true one, and not that of a page.

import { requestText } from "./api.js";
import { badge, button, el, emptyState, heading, muted, update } from "./dom.js";
import { count, full, line, plural, timeToSecond } from "./format.js";
import { Age, poll } from "./freshness.js";
import { children, member } from "./json.js";
import { openPayload } from "./payload.js";
import { actions, pager, rowButton, Table } from "./table.js";
import { link } from "./view.js";

/** @import {Instance, Room} from "./replies.js" */

const PAGE_SIZE = 100;
const MAX_ITEMS = 200_000;
const LISTED_GROUPS = 40;
const REDRAW_MS = 250;

/**
 * @template Item
 * @typedef {object} Directory
 * @property {string} title
 * @property {string} noun what an item is called
 * @property {string} op
 * @property {string} list the member of its reply
 * @property {string} by what the items are grouped by, which is also a setting of the address
 * @property {(item: Item) => string} groupOf
 * @property {(item: Item) => string} nameOf its `after`
 * @property {(item: Item) => string} topicOf
 * @property {import("./table.js").Column<Item>[]} columns
 * @property {HTMLElement} empty
 */

/** @param {import("./view.js").View} view */
export function servicesPage(view) {
  /** @type {Directory<Instance>} */
  const services = {
    title: "Services",
    noun: "instance",
    op: "service/list",
    list: "instances",
    by: "service",
    groupOf: ({ service }) => service,
    nameOf: ({ service, instance }) => `${service}/${instance}`,
    topicOf: ({ service, instance }) => `$services/${service}/${instance}`,
    columns: [
      { title: "Instance", className: "name", cell: ({ instance }) => full(instance) },
      { title: "Service", className: "user", cell: ({ service }) => full(service) },
    ],
    empty: emptyState(
      "No services",
      "An instance is listed for as long as it is alive.",
      "caddis service register chat",
    ),
  };
  return directoryPage(view, services);
}

/** @param {import("./view.js").View} view */
export function roomsPage(view) {
  const example = `caddis request room/create '{"id":"1004","serial":"a1","server":"chat-1"}'`;
  const serverOf = (/** @type {Room} */ { service, server }) => (service ? `${service}/${server}` : server);
  /** @type {Directory<Room>} */
  const rooms = {
    title: "Rooms",
    noun: "room",
    op: "room/list",
    list: "rooms",
    by: "server",
    groupOf: serverOf,
    nameOf: ({ id }) => id,
    topicOf: ({ id }) => `$rooms/${id}`,
    columns: [
      { title: "Room", className: "user name", cell: ({ id }) => full(id) },
      { title: "State", className: "tight", cell: ({ state }) => badge(state, state === "active" ? "good" : "warn") },
      { title: "Server", className: "user", cell: (room) => full(serverOf(room)) },
      { title: "Serial", className: "user mono", cell: ({ serial }) => full(serial) },
      { title: "Created", className: "muted tight", cell: ({ createdAt }) => timeToSecond(createdAt) },
      { title: "Accessed", className: "muted tight", cell: ({ accessedAt }) => timeToSecond(accessedAt) },
    ],
    empty: emptyState("No rooms", "A room is created once, however many race to, and lives on one server.", example),
  };
  return directoryPage(view, rooms);
}

/**
 * @template Item
 * @param {Directory<Item>} directory
 * @param {AbortSignal} signal
 */
async function readAll({ op, list, nameOf }, signal) {
  /** @type {(Item & {source: string})[]} each with its JSON, in which numbers are as they were written */
  const items = [];
  let more = true;
  while (more && items.length < MAX_ITEMS) {
    const after = items.length > 0 ? nameOf(items[items.length - 1]) : undefined;
    const reply = await requestText(op, { after, limit: 10_000 }, signal);
    for (const source of children(member(reply, list) ?? "[]")) items.push({ ...JSON.parse(source), source });
    more = JSON.parse(reply).more;
  }
  // Paging compares names as JavaScript does, which is not quite the broker's order.
  return { items: items.sort((a, b) => (nameOf(a) < nameOf(b) ? -1 : 1)), more };
}

/**
 * A button for each of the largest groups, with its size.
 * @param {import("./view.js").View} view
 * @param {{by: string, noun: string}} directory
 * @param {{name: string, length: number}[]} sizes
 * @param {boolean} isPartial
 */
function chips(view, { by, noun }, sizes, isPartial) {
  /** @param {{name: string, length: number}} group */
  const chip = ({ name, length }) => {
    const element = button(line(name, 60) || "All", () => view.go({ [by]: name, after: "" }));
    element.append(" ", muted(`${isPartial ? "at least " : ""}${plural(length, noun)}`));
    return Object.assign(element, { value: name, ariaPressed: String(name === view.get(by)) });
  };
  const whole = { name: "", length: sizes.reduce((sum, { length }) => sum + length, 0) };
  const largest = sizes.toSorted((a, b) => b.length - a.length).slice(0, LISTED_GROUPS);
  largest.sort((a, b) => a.name.localeCompare(b.name, "en", { numeric: true }));
  const rest = sizes.length - largest.length;
  return [...[whole, ...largest].map(chip), rest > 0 ? muted(`and ${count(rest)} smaller, which a search finds`) : ""];
}

/**
 * @template Item
 * @param {import("./view.js").View} view
 * @param {Directory<Item>} directory
 */
function directoryPage(view, directory) {
  const { title, noun, by, groupOf, nameOf, topicOf } = directory;
  /** @param {Item & {source: string}} item */
  const metaOf = (item) => {
    const payload = member(item.source, "meta") ?? "null";
    const open = (/** @type {typeof item} */ now) =>
      openPayload(nameOf(now), [], { payload: member(now.source, "meta") });
    return payload === "null" ? "" : rowButton(item, line(payload), open, "text mono");
  };
  /** @type {Table<Item & {source: string}>} */
  const table = new Table(title, nameOf, [
    ...directory.columns,
    { title: "Metadata", className: "wide", cell: metaOf },
    actions((item) => [link("History", "topics", { filter: topicOf(item) })]),
  ]);
  const [groups, age] = [el("div", { className: "chips", role: "group", ariaLabel: `By ${by}` }), new Age()];
  /** @type {PromiseWithResolvers<void>} */
  const first = Promise.withResolvers();
  /** @type {Awaited<ReturnType<typeof readAll<Item>>>} */
  let all = { items: [], more: false };
  const read = async () => {
    all = await readAll(directory, view.signal);
    first.resolve();
  };
  void poll(view.signal, read, { age, refused: table.refused });

  const pages = pager(view, table, {
    settings: ["search", by],
    everyMs: REDRAW_MS,
    async load(after, signal) {
      await first.promise;
      signal.throwIfAborted();
      const [needle, chosen] = [view.get("search").toLowerCase(), view.get(by)];
      const found = all.items.filter((item) => `${nameOf(item)} ${groupOf(item)}`.toLowerCase().includes(needle));
      const sizes = [...Map.groupBy(found, groupOf)].map(([name, { length }]) => ({ name, length }));
      update(groups, ...(found.length > 0 ? chips(view, directory, sizes, all.more) : []));
      const items = found.filter((item) => (!chosen || groupOf(item) === chosen) && nameOf(item) > (after ?? ""));
      return { items: items.slice(0, PAGE_SIZE), more: items.length > PAGE_SIZE };
    },
    name: nameOf,
    empty: () => {
      const among = all.more ? `the first ${plural(all.items.length, noun)}` : `the ${plural(all.items.length, noun)}`;
      return all.items.length > 0 ? emptyState(`No ${noun} matches`, `It is not among ${among}.`) : directory.empty;
    },
  });
  const search = view.searchBox(`Search ${noun}s`, `Any part of a name or ${by}`);
  return [heading(title, age.element, search), groups, el("div", "card", table.element), pages];
}
