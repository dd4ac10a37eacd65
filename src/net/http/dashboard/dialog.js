// Dialogs, and the one way in which the dashboard writes. A dialog stays open, with what was typed, until its write is
// known to have succeeded. Its outcome stands beside its buttons, which never scroll away.

import { hasCode, readStatus, request } from "./api.js";
import { button, el, explain, Notice, toast } from "./dom.js";
import { refresh } from "./freshness.js";

/** @import {Reply} from "./replies.js" */
/**
 * @typedef {<Op extends keyof Reply>(op: Op, fields: object | string) => Promise<Reply[Op]>} Write
 * @typedef {object} Action
 * @property {HTMLButtonElement} submit
 * @property {(write: Write, signal: AbortSignal) => Promise<string>} run returns what to tell the user
 */

/** @param {string} label */
export const primary = (label) => el("button", "primary", label);

/** @param {string} label */
export const danger = (label) => el("button", "primary danger", label);

/**
 * Opens a modal dialog.
 * @param {string} title
 * @param {import("./dom.js").Child[]} content
 * @param {Action} [action]
 * @returns {AbortSignal} ends when it closes
 */
export function dialog(title, content, action) {
  const [notice, open] = [new Notice(), new AbortController()];
  const cancel = button(action ? "Cancel" : "Close", () => close());
  const footer = el("footer", {}, notice.element, el("div", "tools", cancel, action?.submit ?? ""));
  const form = el("form", {}, el("div", "content", el("h2", {}, title), ...content), footer);
  const element = el("dialog", { ariaLabel: title }, form);

  const close = () => {
    open.abort();
    element.close();
    element.remove();
  };
  // The close event may come long after the dialog has gone from the screen, so a write cannot wait to be told.
  const catchUp = () => {
    if (element.open || open.signal.aborted) return;
    // Escape does not hide a write that is under way.
    if (cancel.disabled) element.showModal();
    else close();
  };

  /** @type {Write} */
  const write = async (op, fields) => {
    // What has been sent cannot be taken back, so nothing goes to a broker that is not answering.
    await readStatus(open.signal);
    catchUp();
    open.signal.throwIfAborted();
    cancel.disabled = true;
    try {
      return await request(op, fields);
    } catch (error) {
      if (!hasCode(error, "unavailable")) throw error;
      throw new Error(`This may or may not have happened, so check before you try again. ${explain(error)}`);
    } finally {
      catchUp();
      cancel.disabled = false;
      refresh();
    }
  };

  form.oninput = () => action && keepOpen(form);
  form.onsubmit = async (event) => {
    event.preventDefault();
    if (!action || form.ariaBusy === "true") return;
    form.ariaBusy = "true";
    keepOpen(form);
    notice.clear();
    try {
      const outcome = await action.run(write, open.signal);
      close();
      toast(outcome);
    } catch (error) {
      notice.fail(hasCode(error, "unavailable") ? `Nothing was changed. ${explain(error)}` : error);
    }
    form.ariaBusy = "false";
  };
  element.onclose = catchUp;
  document.body.append(element);
  element.showModal();
  return open.signal;
}

/**
 * Asks before something that cannot be undone.
 * @param {string} title
 * @param {string} consequence
 * @param {string} label
 * @param {Action["run"]} run
 */
export function confirmation(title, consequence, label, run) {
  dialog(title, [el("p", {}, consequence)], { submit: danger(label), run });
}

/**
 * Leaves the closing of a dialog to the user, whatever becomes of the page under it.
 * @param {HTMLElement} part any of its elements
 */
export function keepOpen(part) {
  part.closest("dialog")?.classList.add("in-use");
}

/** Closes the dialogs that hold neither the user's text nor the outcome of a write. */
export function closeIdleDialogs() {
  for (const element of document.querySelectorAll("dialog")) if (!element.matches(".in-use")) element.close();
}
