// Building blocks for pages. Strings only ever become text nodes: nothing in the dashboard parses HTML.

import { hasCode } from "./api.js";

/** @typedef {Node | string} Child */

/**
 * Makes an element.
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Partial<HTMLElementTagNameMap[Tag]> | string} [properties] properties, or just the class
 * @param {Child[]} children
 */
export function el(tag, properties = {}, ...children) {
  const element = document.createElement(tag);
  Object.assign(element, typeof properties === "string" ? { className: properties } : properties);
  element.append(...children);
  return element;
}

/**
 * @param {string} label
 * @param {() => void} onclick
 * @param {string} [className]
 */
export function button(label, onclick, className = "") {
  return el("button", { type: "button", className, onclick }, label);
}

/**
 * @param {string} label
 * @param {HTMLElement} control
 * @param {string} [hint]
 */
export function field(label, control, hint) {
  return el("div", "field", el("label", {}, el("span", {}, label), control), hint ? el("small", {}, hint) : "");
}

/** @param {Partial<HTMLInputElement>} properties */
export function input(properties) {
  return el("input", { spellcheck: false, autocomplete: "off", autocapitalize: "off", ...properties });
}

/**
 * @param {string[]} choices
 * @param {string} chosen
 */
export function select(choices, chosen) {
  return el("select", {}, ...choices.map((choice) => el("option", { selected: choice === chosen }, choice)));
}

/**
 * @param {string} label
 * @param {"good" | "warn" | "plain"} tone
 */
export function badge(label, tone) {
  return el("span", `badge ${tone}`, label);
}

/**
 * A link to the history of a topic or filter.
 * @param {string} label
 * @param {string} filter
 */
export function historyLink(label, filter) {
  return el("a", { href: `#topics?${new URLSearchParams({ filter })}` }, label);
}

/**
 * @param {string} title
 * @param {Child[]} tools
 */
export function heading(title, ...tools) {
  return el("header", "heading", el("h1", {}, title), el("div", "tools", ...tools));
}

/**
 * What a page says when it has nothing to show.
 * @param {string} title
 * @param {string} explanation
 * @param {string} [command] something to try
 */
export function emptyState(title, explanation, command) {
  return el("div", "empty", el("h3", {}, title), el("p", {}, explanation), command ? el("code", {}, command) : "");
}

/** A place for the latest failure, read out by screen readers. */
export class Notice {
  element = el("p", { className: "notice", role: "alert", hidden: true });

  /** @param {unknown} error */
  fail(error) {
    let message = error instanceof Error ? error.message : String(error);
    if (hasCode(error, "forbidden")) message = `Not allowed: ${message}`;
    if (hasCode(error, "unauthenticated")) message = "The user name or password is not accepted.";
    if (this.element.textContent !== message) this.element.textContent = message;
    this.element.hidden = false;
  }

  clear() {
    this.element.hidden = true;
  }
}

/** @param {string} message */
export function toast(message) {
  const element = el("div", { className: "toast", role: "status" }, message);
  document.querySelector(".toast")?.remove();
  document.body.append(element);
  setTimeout(() => element.remove(), 4000);
}

/**
 * A form that runs `action` once at a time, and shows why it failed.
 * @param {Child[]} content
 * @param {HTMLButtonElement[]} buttons the last one submits
 * @param {() => Promise<void>} action
 */
export function form(content, buttons, action) {
  const notice = new Notice();
  const element = el("form", {}, ...content, notice.element, el("footer", {}, ...buttons));
  buttons[buttons.length - 1].type = "submit";
  element.onsubmit = async (event) => {
    event.preventDefault();
    if (element.ariaBusy === "true") return;
    element.ariaBusy = "true";
    notice.clear();
    await action().catch((error) => notice.fail(error));
    element.ariaBusy = "false";
  };
  return element;
}

/**
 * Opens a modal dialog. With an action it stays open, keeping what was typed, until the action succeeds.
 * @param {string} title
 * @param {Child[]} content
 * @param {{label: string, run: () => Promise<void>, danger?: boolean}} [action]
 */
export function dialog(title, content, action) {
  const element = el("dialog", { ariaLabel: title, onclose: () => element.remove() }, el("h2", {}, title));
  const close = () => element.close();
  const buttons = action
    ? [button("Cancel", close), el("button", action.danger ? "primary danger" : "primary", action.label)]
    : [el("button", {}, "Close")];
  element.append(
    form(content, buttons, async () => {
      await action?.run();
      close();
    }),
  );
  document.body.append(element);
  element.showModal();
}
