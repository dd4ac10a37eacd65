// The retained messages of a filter, and clearing them.

import { request, status } from "./api.js";
import { confirmation } from "./dialog.js";
import { button, el, emptyState, muted } from "./dom.js";
import { count, full, plural, time } from "./format.js";
import { KEPT_BYTES } from "./history.js";
import { openPayload, summary } from "./payload.js";
import { actions, pager, rowButton, Table } from "./table.js";

/** @import {Message} from "./replies.js" */

const PAGE_SIZE = 100;

/**
 * Whether only the broker publishes on these topics.
 * @param {string} filter
 */
export const isBrokers = (filter) => /^\$(SYS|kv|services|rooms|dead)(\/|$)/.test(filter);

/**
 * @param {import("./view.js").View} view
 * @param {string} filter
 * @param {AbortSignal} signal
 */
export function retainedView(view, filter, signal) {
  /** @type {Table<Message>} */
  const table = new Table("Retained messages", ({ topic }) => topic, [
    { title: "Topic", className: "topic", cell: ({ topic }) => full(topic) },
    { title: "Time", className: "muted tight", cell: (message) => (message.time ? time(message.time) : "–") },
    { title: "Payload", className: "wide", cell: (message) => rowButton(message, summary(message), open, "text mono") },
    ...(isBrokers(filter) ? [] : [actions((/** @type {Message} */ it) => [rowButton(it, "Clear", clear, "danger")])]),
  ]);
  let listed = "";
  const clearAll = button("Clear all", () => clearFilter(filter, listed), "danger");
  clearAll.hidden = true;
  /** @type {Parameters<typeof pager<Message>>[2]} */
  const list = {
    async load(after, each) {
      const fields = { filter, after, limit: PAGE_SIZE, maxPayload: KEPT_BYTES };
      const { messages, more } = await request("retained/list", fields, each);
      listed =
        more || after ? `over ${count(PAGE_SIZE)} retained messages` : plural(messages.length, "retained message");
      clearAll.hidden = !status.admin || isBrokers(filter) || (messages.length < 2 && !after);
      return { items: messages, more };
    },
    name: ({ topic }) => topic,
    empty: () => emptyState("Nothing is retained", "A new subscriber to this would get no message at once."),
  };
  const toolbar = el("div", "toolbar", muted("What a new subscriber gets at once."), el("span", "spacer"), clearAll);
  return el("div", "messages", toolbar, table.element, pager(view, table, list, signal));
}

/** @param {Message} message */
function open(message) {
  const facts = ["Retained", ...(message.time ? [time(message.time)] : []), `QoS ${message.qos}`];
  return openPayload(message.topic, facts, message, async (signal) => {
    const { messages } = await request("retained/list", { filter: message.topic }, signal);
    return messages.find(
      (now) => now.time === message.time && now.payload?.startsWith(message.payload ?? "") !== false,
    );
  });
}

/** @param {Message} message */
function clear({ topic }) {
  const consequence = "Subscribers get an empty message. Earlier messages stay in history.";
  confirmation(`Clear the retained message of ${full(topic)}?`, consequence, "Clear", async (write) => {
    await write("publish", { topic, payload: "", retain: true });
    return "The retained message is cleared.";
  });
}

/**
 * @param {string} filter
 * @param {string} listed
 */
function clearFilter(filter, listed) {
  const consequence = `It matches ${listed}. Subscribers get an empty message for each.`;
  confirmation(`Clear all that is retained on ${full(filter)}?`, consequence, "Clear all", async (write) => {
    const { deleted } = await write("retained/delete", { filter });
    return `Cleared ${plural(deleted, "retained message")}.`;
  });
}
