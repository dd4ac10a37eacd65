// The services page, and the rooms page, which groups rooms by their server.

import { request } from "./api.js";
import { badge, el, emptyState, heading, historyLink, input } from "./dom.js";
import { line, plural, time } from "./format.js";
import { Pager, Table } from "./table.js";

const PAGE_SIZE = 500;

/**
 * A card with a table for each group of items.
 * @template Item
 */
class Groups {
  element = el("div", "groups", el("p", "loading", "Loading…"));
  /** @type {Map<string, {card: HTMLElement, size: HTMLElement, table: Table<Item>}>} */
  #cards = new Map();
  #noun;
  #makeTable;

  /**
   * @param {string} noun what an item is called
   * @param {(name: string) => Table<Item>} makeTable
   */
  constructor(noun, makeTable) {
    this.#noun = noun;
    this.#makeTable = makeTable;
  }

  /**
   * @param {Map<string, Item[]>} groups
   * @param {HTMLElement} empty
   */
  show(groups, empty) {
    const names = [...groups.keys()].sort(new Intl.Collator("en", { numeric: true }).compare);
    this.#cards = new Map(names.map((name) => [name, this.#cards.get(name) ?? this.#card(name)]));
    for (const [name, { size, table }] of this.#cards) {
      const items = groups.get(name) ?? [];
      size.textContent = plural(items.length, this.#noun);
      table.show(items, empty);
    }
    const cards = names.length > 0 ? [...this.#cards.values()].map(({ card }) => card) : [el("div", "card", empty)];
    const { children } = this.element;
    if (cards.length !== children.length || cards.some((card, at) => !card.isEqualNode(children[at]))) {
      this.element.replaceChildren(...cards);
    }
  }

  /** @param {string} name */
  #card(name) {
    const size = el("span", "muted");
    const table = this.#makeTable(name);
    return {
      card: el("section", "card", el("header", {}, el("h2", {}, line(name)), size), table.element),
      size,
      table,
    };
  }
}

/** @param {AbortSignal} signal */
export function servicesPage(signal) {
  const search = input({ type: "search", ariaLabel: "Service name", placeholder: "Only this service" });
  /** @type {import("./table.js").Column<import("./api.js").Instance>[]} */
  const columns = [
    { title: "Instance", className: "name", cell: ({ instance }) => line(instance) },
    { title: "Metadata", className: "wide", cell: ({ meta }) => el("code", {}, line(JSON.stringify(meta ?? null))) },
    {
      title: "Actions",
      className: "actions",
      cell: (each) => historyLink("History", `$services/${each.service}/${each.instance}`),
    },
  ];
  const groups = new Groups(
    "instance",
    (name) => new Table(`Instances of ${name}`, ({ instance }) => instance, columns),
  );
  const pager = new Pager(signal, async (after, pageSignal) => {
    const service = search.value || undefined;
    const { instances, more } = await request("service/list", { service, after, limit: PAGE_SIZE }, pageSignal);
    const none = service
      ? emptyState("No instances", "No service of exactly that name has a live instance.")
      : emptyState("No services", "An instance is listed for as long as it is alive.", "caddis service register chat");
    groups.show(
      Map.groupBy(instances, (each) => each.service),
      none,
    );
    const last = instances.at(-1);
    return more && last ? `${last.service}/${last.instance}` : undefined;
  });
  search.oninput = () => pager.rewind();
  return [heading("Services", search), pager.notice.element, groups.element, pager.element];
}

/** @param {AbortSignal} signal */
export function roomsPage(signal) {
  /** @type {import("./table.js").Column<import("./api.js").Room>[]} */
  const columns = [
    { title: "Room", className: "name", cell: ({ id }) => line(id) },
    { title: "State", cell: ({ state }) => badge(state, state === "active" ? "good" : "warn") },
    { title: "Serial", className: "wide", cell: ({ serial }) => el("code", {}, line(serial)) },
    { title: "Created", className: "muted tight optional", cell: ({ createdAt }) => time(createdAt) },
    { title: "Accessed", className: "muted tight optional", cell: ({ accessedAt }) => time(accessedAt) },
    { title: "Actions", className: "actions", cell: ({ id }) => historyLink("History", `$rooms/${id}`) },
  ];
  const groups = new Groups("room", (name) => new Table(`Rooms on ${name}`, ({ id }) => id, columns));
  const pager = new Pager(signal, async (after, pageSignal) => {
    const { rooms, more } = await request("room/list", { after, limit: PAGE_SIZE }, pageSignal);
    const example = `caddis request room/create '{"id":"1004","serial":"a1","server":"chat-1"}'`;
    const byServer = Map.groupBy(rooms, ({ service, server }) => (service ? `${service} / ${server}` : server));
    groups.show(
      byServer,
      emptyState("No rooms", "A room is created once, however many race to, and lives on one server.", example),
    );
    return more ? rooms.at(-1)?.id : undefined;
  });
  return [heading("Rooms by server"), pager.notice.element, groups.element, pager.element];
}
