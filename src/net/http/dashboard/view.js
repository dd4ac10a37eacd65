// The address is the state of the view: controls only write to it, and pages only follow it. So reloading, going back
// and sharing a link all show the same.

import { el, input } from "./dom.js";
import { successive } from "./tasks.js";

/** @typedef {Record<string, string | number | string[]>} Settings an empty one is left out of the address */

/** Browsers limit how often the address may change. */
const TYPING_MS = 200;

export function readAddress() {
  const [page, ...query] = location.hash.slice(1).split("?");
  return { page, query: new URLSearchParams(query.join("?")) };
}

/**
 * @param {string} page
 * @param {Settings} settings
 * @param {URLSearchParams} [query] the settings to start from
 */
function address(page, settings, query = new URLSearchParams()) {
  for (const [name, value] of Object.entries(settings)) {
    query.delete(name);
    for (const each of [value].flat()) if (each !== "") query.append(name, String(each));
  }
  return query.size > 0 ? `#${page}?${query}` : `#${page}`;
}

/**
 * @param {import("./dom.js").Child} label
 * @param {string} page
 * @param {Settings} [settings]
 */
export function link(label, page, settings = {}) {
  return el("a", { href: address(page, settings) }, label);
}

/** One visit to a page. */
export class View {
  /** @type {(() => void)[]} */
  #followers = [];

  /**
   * @param {string} page
   * @param {AbortSignal} signal ends when the page is left
   */
  constructor(page, signal) {
    this.page = page;
    this.signal = signal;
  }

  /** @param {string} name */
  get(name) {
    return readAddress().query.get(name) ?? "";
  }

  /** @param {string} name */
  getAll(name) {
    return readAddress().query.getAll(name);
  }

  /**
   * Changes the view, in a step that Back undoes.
   * @param {Settings} settings
   */
  go(settings) {
    this.#change(settings, "pushState");
  }

  /**
   * Changes the view, with no step for Back.
   * @param {Settings} settings
   */
  amend(settings) {
    this.#change(settings, "replaceState");
  }

  /**
   * Runs `show` now, and again whenever one of these settings changes. Each run's signal ends at the next.
   * @param {string[]} names
   * @param {(signal: AbortSignal) => void} show
   * @param {AbortSignal} [until]
   */
  follow(names, show, until = this.signal) {
    const nextSignal = successive(until);
    let shown = "";
    const follower = () => {
      const wanted = JSON.stringify(names.map((name) => this.getAll(name)));
      if (wanted === shown || until.aborted) return;
      shown = wanted;
      show(nextSignal());
    };
    this.#followers.push(follower);
    until.addEventListener("abort", () => (this.#followers = this.#followers.filter((each) => each !== follower)));
    follower();
  }

  /** Catches up with the address. Outer parts go first, as they may replace inner ones. */
  sync() {
    for (const follower of [...this.#followers]) follower();
  }

  /**
   * A box for the setting `search`. Typing goes back to a list's first page.
   * @param {string} label
   * @param {string} placeholder
   */
  searchBox(label, placeholder) {
    const box = input({ type: "search", ariaLabel: label, placeholder });
    let timer = 0;
    box.oninput = () => {
      clearTimeout(timer);
      timer = window.setTimeout(() => this.amend({ search: box.value, after: "" }), TYPING_MS);
    };
    this.follow(["search"], () => (box.value = this.get("search")));
    return box;
  }

  /**
   * Buttons that choose a setting's value, of which the present one is pressed.
   * @param {string} label
   * @param {string} name
   * @param {Record<string, string>} values by their labels
   */
  choice(label, name, values) {
    const buttons = Object.entries(values).map(([text, value]) =>
      el("button", { type: "button", value, onclick: () => this.go({ [name]: value, after: "" }) }, text),
    );
    this.follow([name], () => buttons.forEach((each) => (each.ariaPressed = String(each.value === this.get(name)))));
    return el("div", { className: "joined", role: "group", ariaLabel: label }, ...buttons);
  }

  /**
   * @param {Settings} settings
   * @param {"pushState" | "replaceState"} method
   */
  #change(settings, method) {
    const next = address(this.page, settings, readAddress().query);
    if (this.signal.aborted || next === location.hash) return;
    history[method](null, "", next);
    this.sync();
  }
}
