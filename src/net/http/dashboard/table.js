// Tables that refresh in place, and lists that are paged by the address.

import { button, el, muted, refusal, replace } from "./dom.js";
import { Age, poll } from "./freshness.js";

/**
 * @template Item
 * @typedef {{title: string, className?: string, cell: (item: Item) => import("./dom.js").Child}} Column
 */

/** Browsers open six connections to a host, and the rest of the page needs some. */
const PARALLEL_LOOKUPS = 3;

/** @type {WeakMap<Element, any>} the item that each row shows now */
const itemOfRow = new WeakMap();

/**
 * A button in a table. It outlasts refreshes, so it acts on its row's item as that is when it is pressed.
 * @template Item
 * @param {Item} item
 * @param {string} label
 * @param {(item: Item) => unknown} act
 * @param {string} [className]
 */
export function rowButton(item, label, act, className) {
  const element = button(label, () => act(itemOfRow.get(element.closest("tr") ?? element) ?? item), className);
  return element;
}

/**
 * @template Item
 * @param {(item: Item) => import("./dom.js").Child[]} controls
 * @returns {Column<Item>}
 */
export function actions(controls) {
  return { title: "Actions", className: "actions", cell: (item) => el("div", {}, ...controls(item)) };
}

/** @template Item */
export class Table {
  #body = el("tbody");
  /** @type {Map<unknown, HTMLTableRowElement>} */
  #rows = new Map();
  #table;
  #columns;
  #identify;
  element = el("div", "table", el("p", "loading", "Loading…"));

  /**
   * @param {string} label
   * @param {(item: Item) => unknown} identify
   * @param {Column<Item>[]} columns
   */
  constructor(label, identify, columns) {
    const titles = columns.map(({ title, className = "" }) =>
      el("th", { scope: "col", className: className.replace("mono", "") }, title),
    );
    this.#table = el("table", { ariaLabel: label }, el("thead", {}, el("tr", {}, ...titles)), this.#body);
    this.#columns = columns;
    this.#identify = identify;
  }

  /**
   * Replaces only the cells that changed, so a refresh keeps the focus, the selection and a click in progress.
   * @param {Item[]} items
   * @param {HTMLElement} empty shown when there are no items
   */
  show(items, empty) {
    const content = items.length > 0 ? this.#table : empty;
    if (content !== this.element.firstChild && !content.isEqualNode(this.element.firstChild)) {
      this.element.replaceChildren(content);
    }
    const rows = new Map(items.map((item) => [this.#identify(item), this.#row(item)]));
    for (const [identity, row] of this.#rows) if (!rows.has(identity)) row.remove();
    let place = this.#body.firstChild;
    for (const row of rows.values()) {
      if (row === place) place = row.nextSibling;
      else this.#body.insertBefore(row, place);
    }
    this.#rows = rows;
  }

  /** @param {unknown} error */
  refused = (error) => this.show([], refusal(error));

  /** @param {Item} item */
  #row(item) {
    const row = this.#rows.get(this.#identify(item)) ?? el("tr");
    this.#columns.forEach(({ title, className, cell }, at) => {
      const [old, fresh] = [row.cells[at], el("td", className, cell(item))];
      // On a narrow screen each cell carries its own title.
      fresh.dataset.title = title;
      if (old) replace(old, fresh);
      else row.append(fresh);
    });
    itemOfRow.set(row, item);
    return row;
  }
}

/**
 * Keeps a table on the page of a list that the address names, and returns the controls that turn it. The address has
 * an `after` for each page past the first.
 * @template Item
 * @param {import("./view.js").View} view
 * @param {Table<Item>} table
 * @param {object} list
 * @param {(after: string | undefined, signal: AbortSignal) => Promise<{items: NoInfer<Item>[], more: boolean}>} list.load
 * @param {(item: Item) => string} list.name what `after` is, for the page that follows an item
 * @param {() => HTMLElement} list.empty
 * @param {(item: Item, signal: AbortSignal) => Promise<void>} [list.lookUp] adds what takes a request for each item
 * @param {string[]} [list.settings] the others that it depends on
 * @param {number} [list.everyMs]
 * @param {AbortSignal} [until]
 */
export function pager(view, table, { load, name, empty, lookUp, settings = [], everyMs }, until) {
  let nextAfter = "";
  const previous = button("Previous", () => view.go({ after: view.getAll("after").slice(0, -1) }));
  const next = button("Next", () => nextAfter && view.go({ after: [...view.getAll("after"), nextAfter] }));
  const [position, age] = [muted(""), new Age()];
  const controls = el("div", { className: "tools", hidden: true }, position, previous, next);

  const show = (/** @type {AbortSignal} */ signal) => {
    const afters = view.getAll("after");
    let isFirst = true;
    // Next leads nowhere until this page has come. Disabling it outright would take the keyboard's focus away.
    [nextAfter, next.ariaDisabled] = ["", "true"];
    const step = async () => {
      const { items, more } = await load(afters.at(-1), signal);
      // A page that has been emptied gives way to the one before.
      if (items.length === 0 && afters.length > 0) return view.amend({ after: afters.slice(0, -1) });
      nextAfter = more ? name(items[items.length - 1]) : "";
      [previous.disabled, next.disabled, next.ariaDisabled] = [afters.length === 0, !more, null];
      position.textContent = `Page ${afters.length + 1}`;
      controls.hidden = previous.disabled && next.disabled;
      if (lookUp) {
        if (isFirst) table.show(items, empty());
        const queue = items.values();
        const work = async () => {
          for (const item of queue) await lookUp(item, signal);
        };
        await Promise.all(Array.from({ length: PARALLEL_LOOKUPS }, work));
      }
      isFirst = false;
      table.show(items, empty());
    };
    void poll(signal, step, { everyMs, age, refused: table.refused });
  };
  view.follow([...settings, "after"], show, until);
  return el("nav", { className: "pager", ariaLabel: "Pages" }, age.element, controls);
}
