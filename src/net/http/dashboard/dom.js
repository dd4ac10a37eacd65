// Building blocks for pages. Strings only ever become text nodes: nothing in the dashboard parses HTML.

import { ApiError, hasCode } from "./api.js";

/** @typedef {Node | string} Child */

const TOAST_MS = 5000;
const DOWNLOAD_MS = 60_000;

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
 * @param {string} label
 * @param {HTMLInputElement} box
 */
export const checkField = (label, box) => el("label", "check", box, el("span", {}, label));

/**
 * @param {string[]} choices
 * @param {string} chosen
 */
export function select(choices, chosen) {
  return el(
    "select",
    {},
    ...choices.map((choice) => el("option", { value: choice, selected: choice === chosen }, choice)),
  );
}

/**
 * @param {string} label
 * @param {"good" | "warn" | "bad" | "plain"} tone
 */
export function badge(label, tone) {
  return el("span", `badge ${tone}`, label);
}

/** @param {string} text */
export const muted = (text) => el("span", "muted", text);

/**
 * A card with a title, and perhaps tools beside it.
 * @param {string} title
 * @param {Child[]} tools
 * @param {Child[]} content
 */
export function card(title, tools, ...content) {
  const header = el("header", {}, el("h2", {}, title), el("div", "tools", ...tools));
  return el("section", { className: "card", ariaLabel: title }, header, ...content);
}

/**
 * Replaces an element's content only if it differs, which keeps the focus, the selection and a click in progress.
 * @param {HTMLElement} parent
 * @param {Child[]} children
 */
export function update(parent, ...children) {
  const [old, fresh] = [[...parent.childNodes], [...el("div", {}, ...children).childNodes]];
  if (old.length !== fresh.length) return parent.replaceChildren(...fresh);
  fresh.forEach((node, at) => replace(old[at], node));
}

/**
 * Whether two elements differ only in what their children hold. A control's content may decide what it does.
 * @param {Node} a
 * @param {Node} b
 */
function isSameFrame(a, b) {
  const isFrame = a instanceof HTMLElement && !a.matches("a, button");
  return isFrame && a.childNodes.length === b.childNodes.length && a.cloneNode().isEqualNode(b.cloneNode());
}

/**
 * Replaces the parts of a node that differ from the new one, and hands the focus on to the control in the same place.
 * @param {ChildNode} old
 * @param {ChildNode} fresh
 * @returns {void}
 */
export function replace(old, fresh) {
  if (fresh.isEqualNode(old)) return;
  if (isSameFrame(old, fresh)) return [...fresh.childNodes].forEach((node, at) => replace(old.childNodes[at], node));
  /** @type {(node: Node) => HTMLElement[]} */
  const controls = (node) =>
    node instanceof HTMLElement ? [node, ...node.querySelectorAll("a"), ...node.querySelectorAll("button")] : [];
  const focused = old.contains(document.activeElement) ? controls(old).findIndex((each) => each.matches(":focus")) : -1;
  old.replaceWith(fresh);
  if (focused >= 0) controls(fresh)[focused]?.focus({ preventScroll: true });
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

/**
 * An error as a sentence.
 * @param {unknown} error
 */
export function explain(error) {
  if (hasCode(error, "unauthenticated")) return "The login is not accepted.";
  const message = error instanceof Error ? error.message : String(error);
  if (!(error instanceof ApiError) || message.endsWith(".")) return message;
  return `${hasCode(error, "forbidden") ? "Not allowed" : "The broker says"}: ${message}.`;
}

/**
 * What stands in place of something that the broker will not show.
 * @param {unknown} error
 */
export const refusal = (error) => emptyState("This cannot be shown", explain(error));

/** A place for the latest failure, read out by screen readers. */
export class Notice {
  element = el("p", { className: "notice", role: "alert", hidden: true });

  /** @param {unknown} error */
  fail(error) {
    update(this.element, explain(error));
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
  setTimeout(() => element.remove(), TOAST_MS);
}

/**
 * Has the browser save a file.
 * @param {string} name
 * @param {BlobPart} content
 */
export function download(name, content) {
  const href = URL.createObjectURL(new Blob([content], { type: "application/octet-stream" }));
  el("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), DOWNLOAD_MS);
}
