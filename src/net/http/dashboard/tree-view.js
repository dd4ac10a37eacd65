// Shows a topic tree. Only the rows in view exist as elements, so its cost does not grow with the tree.

import { el } from "./dom.js";
import { count, line } from "./format.js";
import { summary } from "./payload.js";

/** @typedef {import("./tree.js").TopicNode} TopicNode */

const ROW_HEIGHT = 28;
const INDENT = 16;
const MAX_INDENTS = 12;

export class TreeView {
  #spacer = el("div", { role: "none" });
  element = el("div", { className: "tree", role: "tree", ariaLabel: "Topics", tabIndex: 0 }, this.#spacer);
  /** @type {TopicNode[]} */
  #rows = [];
  /** @type {HTMLElement[]} reused, so that a refresh does not swallow a click */
  #slots = [];
  /** @type {TopicNode | null} */
  #current = null;
  #generation = -1;
  #search = "";
  #tree;
  #choose;

  /**
   * @param {import("./tree.js").TopicTree} tree
   * @param {(filter: string) => void} choose
   */
  constructor(tree, choose) {
    this.#tree = tree;
    this.#choose = choose;
    this.element.onscroll = () => this.#draw();
    this.element.onkeydown = (event) => this.#press(event);
  }

  get isEmpty() {
    return this.#rows.length === 0;
  }

  /** Catches up with the tree. */
  refresh() {
    if (this.#generation !== this.#tree.generation) this.#list();
    this.#draw();
  }

  /** @param {string} text */
  search(text) {
    this.#search = text;
    this.element.scrollTop = 0;
    this.#list();
    this.#draw();
  }

  /**
   * Goes to a topic, and says whether the tree has it.
   * @param {string} topic
   */
  reveal(topic) {
    const node = this.#tree.reveal(topic);
    if (node && node !== this.#current) {
      node.expanded = true;
      this.#moveTo(node);
    }
    return node !== null;
  }

  /**
   * Goes to a node, after levels have been expanded or folded.
   * @param {TopicNode} node
   */
  #moveTo(node) {
    this.#list();
    this.#scrollTo(node);
  }

  /** @param {TopicNode} node */
  #scrollTo(node) {
    this.#current = node;
    const top = Math.max(this.#rows.indexOf(node), 0) * ROW_HEIGHT;
    const lowest = top + ROW_HEIGHT - this.element.clientHeight;
    this.element.scrollTop = Math.min(top, Math.max(this.element.scrollTop, lowest));
    this.#draw();
  }

  #list() {
    this.#generation = this.#tree.generation;
    this.#rows = this.#tree.rows(this.#search);
    this.#spacer.style.height = `${this.#rows.length * ROW_HEIGHT}px`;
  }

  /** @param {TopicNode} node */
  #opens(node) {
    return node.children !== null && !this.#search;
  }

  #draw() {
    const first = Math.floor(this.element.scrollTop / ROW_HEIGHT);
    const visible = this.#rows.slice(first, first + Math.ceil(this.element.clientHeight / ROW_HEIGHT) + 1);
    for (const spare of this.#slots.splice(visible.length)) spare.remove();
    this.element.removeAttribute("aria-activedescendant");
    visible.forEach((node, at) => {
      this.#slots[at] ??= this.#spacer.appendChild(
        el(
          "div",
          { role: "treeitem" },
          el("i"),
          el("span", "name"),
          el("span", "preview"),
          el("span", "mark"),
          el("span", "count"),
        ),
      );
      this.#fill(this.#slots[at], node, first + at);
    });
  }

  /**
   * @param {HTMLElement} slot
   * @param {TopicNode} node
   * @param {number} row
   */
  #fill(slot, node, row) {
    const opens = this.#opens(node);
    const depth = this.#search ? 1 : node.depth;
    const [arrow, ...labels] = slot.children;
    const texts = [
      line(this.#search ? node.topic : node.name) || "(empty)",
      node.value ? summary(node.value) : "",
      node.retained ? "retained" : "",
      opens ? count(node.topics) : "",
    ];
    labels.forEach((label, at) => label.textContent === texts[at] || (label.textContent = texts[at]));
    slot.id = `topic-${row}`;
    slot.title = line(node.topic, 1000);
    slot.ariaLevel = String(depth);
    slot.ariaExpanded = opens ? String(node.expanded) : null;
    slot.ariaSelected = String(node === this.#current);
    slot.style.top = `${row * ROW_HEIGHT}px`;
    slot.style.paddingLeft = `${Math.min(depth - 1, MAX_INDENTS) * INDENT}px`;
    slot.onclick = ({ target }) => {
      const folds = opens && (target === arrow || node === this.#current);
      node.expanded = folds ? !node.expanded : opens;
      if (target !== arrow || !opens) this.#pick(node);
      this.#moveTo(node);
    };
    if (node === this.#current) this.element.setAttribute("aria-activedescendant", slot.id);
  }

  /** @param {TopicNode} node */
  #pick(node) {
    this.#choose(this.#search ? node.topic : node.filter);
  }

  /**
   * The keys of the WAI-ARIA tree pattern.
   * @param {KeyboardEvent} event
   */
  #press(event) {
    if (this.isEmpty || event.altKey || event.ctrlKey || event.metaKey) return;
    const row = this.#current ? this.#rows.indexOf(this.#current) : -1;
    const node = this.#rows[Math.max(row, 0)];
    const page = Math.floor(this.element.clientHeight / ROW_HEIGHT);
    /** @type {Record<string, number | undefined>} */
    const steps = { ArrowDown: 1, ArrowUp: -1, PageDown: page, PageUp: -page, Home: -Infinity, End: Infinity };
    const wasExpanded = node.expanded;
    let target = row;
    if (event.key === "ArrowRight") {
      if (this.#opens(node) && node.expanded) target += 1;
      else node.expanded = this.#opens(node);
    } else if (event.key === "ArrowLeft") {
      if (this.#opens(node) && node.expanded) node.expanded = false;
      else if (!this.#search && node.parent?.parent) target = this.#rows.indexOf(node.parent);
    } else if (event.key === "Enter" || event.key === " ") {
      this.#pick(node);
    } else if (event.key in steps) {
      target += steps[event.key] ?? 0;
    } else {
      return;
    }
    event.preventDefault();
    if (node.expanded !== wasExpanded) this.#list();
    this.#scrollTo(this.#rows[Math.max(0, Math.min(target, this.#rows.length - 1))]);
  }
}
