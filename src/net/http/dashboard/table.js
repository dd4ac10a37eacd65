// Tables that refresh in place, and paging for the API's lists.

import { button, el, Notice } from "./dom.js";
import { poll, successive } from "./tasks.js";

const REFRESH_MS = 2000;

/**
 * @template Item
 * @typedef {{title: string, className?: string, cell: (item: Item) => import("./dom.js").Child}} Column
 */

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
    const titles = columns.map(({ title, className = "" }) => el("th", { scope: "col", className }, title));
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

  /** @param {Item} item */
  #row(item) {
    const cells = this.#columns.map(({ className, cell }) => el("td", className, cell(item)));
    const row = this.#rows.get(this.#identify(item));
    if (!row) return el("tr", {}, ...cells);
    cells.forEach((cell, index) => cell.isEqualNode(row.cells[index]) || row.cells[index].replaceWith(cell));
    return row;
  }
}

/** Steps through a list by `after`, and keeps the current page fresh. */
export class Pager {
  /** @type {string[]} the `after` of each page past the first */
  #trail = [];
  /** @type {string | undefined} */
  #nextAfter;
  #previous = button("Previous", () => this.#turn(this.#trail.slice(0, -1)));
  #next = button("Next", () => this.#nextAfter && this.#turn([...this.#trail, this.#nextAfter]));
  #position = el("span");
  #nextSignal;
  #load;
  notice = new Notice();
  element = el(
    "nav",
    { className: "pager", ariaLabel: "Pages", hidden: true },
    this.#position,
    this.#previous,
    this.#next,
  );

  /**
   * @param {AbortSignal} signal
   * @param {(after: string | undefined, signal: AbortSignal) => Promise<string | undefined>} load shows a page, and
   *   returns the next page's `after` if there is one
   */
  constructor(signal, load) {
    this.#nextSignal = successive(signal);
    this.#load = load;
    this.refresh();
  }

  rewind() {
    this.#turn([]);
  }

  refresh() {
    const signal = this.#nextSignal();
    void poll(REFRESH_MS, signal, this.notice, async () => {
      this.#nextAfter = await this.#load(this.#trail.at(-1), signal);
      this.#previous.disabled = this.#trail.length === 0;
      this.#next.disabled = this.#nextAfter === undefined;
      this.#position.textContent = `Page ${this.#trail.length + 1}`;
      this.element.hidden = this.#previous.disabled && this.#next.disabled;
    });
  }

  /** @param {string[]} trail */
  #turn(trail) {
    this.#trail = trail;
    this.#nextAfter = undefined;
    this.refresh();
  }
}
