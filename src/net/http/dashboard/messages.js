// The messages of one topic or filter: a page of history with its plots, following the end of the log or not.

import { request } from "./api.js";
import { button, dialog, el, emptyState, input, Notice, select, toast } from "./dom.js";
import { watch } from "./feed.js";
import { bytes, hex, line, plural, text, time } from "./format.js";
import { keep, pageBefore, pageFrom, payloadOf, Tail } from "./history.js";
import { indent, parse } from "./json.js";
import { Plots } from "./plots.js";
import { Table } from "./table.js";
import { poll, successive } from "./tasks.js";

/** @typedef {import("./history.js").Message} Message */

const FOLLOW_MS = 1000;
const HEX_BYTES = 64 * 1024;

export class MessagesView {
  #notice = new Notice();
  #summary = el("span", "muted summary");
  #size = select(["100", "250", "1000"], "100");
  #older = button("Older", () => this.#showOlder());
  #newer = button("Newer", () => this.#showFrom(this.#next));
  #live = button("Live", () => (this.#following ? this.#begin(false) : this.#follow()), "toggle");
  /** @type {Message[]} */
  #messages = [];
  /** Where the page after this one starts. */
  #next = 0;
  #following = false;
  #filter;
  #nextSignal;
  #plots;
  #table;

  /**
   * @param {string} filter
   * @param {AbortSignal} signal
   */
  constructor(filter, signal) {
    this.#filter = filter;
    this.#nextSignal = successive(signal);
    this.#plots = new Plots(signal);
    this.#table = messageTable(/[+#]/.test(filter));
    this.#size.ariaLabel = "Messages a page";
    this.#size.onchange = () =>
      this.#following ? this.#follow() : this.#showFrom(this.#messages[0]?.offset ?? "earliest");
    const position = input({ ariaLabel: "Go to", placeholder: "Go to: offset, 15m or a time", required: true });
    const goTo = el("form", {}, position);
    goTo.onsubmit = (event) => {
      event.preventDefault();
      this.#showFrom(readPosition(position.value));
    };
    const paging = el(
      "div",
      "joined",
      button("Oldest", () => this.#showFrom("earliest")),
      this.#older,
      this.#newer,
      this.#live,
    );
    const toolbar = el("div", "toolbar", paging, goTo, this.#summary, this.#size);
    this.element = el("div", "messages", toolbar, this.#notice.element, this.#plots.element, this.#table.element);
    this.#follow();
  }

  get #pageSize() {
    return Number(this.#size.value);
  }

  /**
   * Stops whatever the view was loading.
   * @param {boolean} following
   */
  #begin(following) {
    this.#following = following;
    this.#live.ariaPressed = String(following);
    this.#newer.disabled = following;
    this.#notice.clear();
    return this.#nextSignal();
  }

  /** Shows the newest messages as they come. While history has none, shows what a subscription brings instead. */
  #follow() {
    const signal = this.#begin(true);
    const tail = new Tail(this.#filter, this.#pageSize);
    /** @type {Message[] | undefined} */
    let heard;
    const nextWatchSignal = successive(signal);
    void poll(FOLLOW_MS, signal, this.#notice, async () => {
      await tail.refresh(signal);
      this.#next = tail.next ?? 0;
      if (tail.messages.length > 0) nextWatchSignal();
      else heard ??= listen(this.#filter, this.#pageSize, nextWatchSignal());
      this.#show(tail.messages.length > 0 ? tail.messages : [...(heard ?? [])]);
    });
  }

  /** @param {string | number} from */
  #showFrom(from) {
    this.#load(async (signal) => {
      const page = await pageFrom(this.#filter, from, this.#pageSize, signal);
      if (page.messages.length === 0) {
        toast("There is nothing newer, so these are the latest messages.");
        return this.#follow();
      }
      if (page.gap) toast("History no longer holds everything from there.");
      this.#next = page.next;
      this.#show(page.messages);
    });
  }

  #showOlder() {
    const first = this.#messages[0]?.offset ?? 0;
    this.#load(async (signal) => {
      const messages = await pageBefore(this.#filter, first, this.#next - first, this.#pageSize, signal);
      if (messages.length === 0) return toast("These are the oldest messages in history.");
      this.#next = first;
      this.#show(messages);
    });
  }

  /** @param {(signal: AbortSignal) => Promise<void>} step */
  #load(step) {
    const signal = this.#begin(false);
    this.#table.element.scrollTop = 0;
    step(signal).catch((error) => signal.aborted || this.#notice.fail(error));
  }

  /** @param {Message[]} messages */
  #show(messages) {
    const unchanged =
      messages.length > 0 && messages.length === this.#messages.length && messages.at(-1) === this.#messages.at(-1);
    if (unchanged) return;
    this.#messages = messages;
    const inHistory = typeof messages[0]?.offset === "number";
    this.#older.disabled = !inHistory;
    this.#summary.textContent =
      plural(messages.length, "message") + (inHistory || !messages.length ? "" : ", not in history");
    const empty = emptyState(
      "No messages",
      "History holds nothing here that you may read. New messages appear as they arrive.",
    );
    this.#table.show(messages.toReversed(), empty);
    this.#plots.show(messages);
  }
}

/**
 * Takes any position that replay does, and also a local time as the table shows it.
 * @param {string} typed
 */
export function readPosition(typed) {
  const position = typed.trim();
  const instant = /^\d{4}-\d\d-\d\d[T ]\d/.test(position) ? Date.parse(position.replace(" ", "T")) : NaN;
  return Number.isNaN(instant) ? position : new Date(instant).toISOString();
}

/**
 * @param {string} filter
 * @param {number} size
 * @param {AbortSignal} signal
 * @returns {Message[]} the newest messages of a live subscription, which go on arriving
 */
function listen(filter, size, signal) {
  /** @type {Message[]} */
  const heard = [];
  /** @type {import("./feed.js").Watcher["message"]} */
  const message = (topic, payload, retained) => {
    heard.push({ offset: null, time: Date.now(), topic, delivery: retained ? "retained" : "live", ...keep(payload) });
    if (heard.length > size) heard.shift();
  };
  // The topic tree has a connection too, and reports any trouble with it.
  void watch([filter], { message, status: () => {} }, signal);
  return heard;
}

/**
 * @param {boolean} withTopics
 * @returns {Table<Message>}
 */
function messageTable(withTopics) {
  /** @type {import("./table.js").Column<Message>[]} */
  const columns = [
    { title: "Offset", className: "number", cell: ({ offset }) => String(offset ?? "–") },
    { title: "Time", className: "muted tight", cell: (message) => time(message.time) },
    { title: "Topic", className: "topic", cell: ({ topic }) => line(topic) },
    {
      title: "Payload",
      className: "wide",
      cell: (message) => button(summarise(message), () => void open(message), "text mono"),
    },
    { title: "Delivery", className: "muted tight optional", cell: ({ delivery }) => delivery },
  ];
  const shown = columns.filter(({ title }) => withTopics || title !== "Topic");
  return new Table("Messages", (message) => message.offset ?? message, shown);
}

/** @param {Message} message */
function summarise({ payload, size, binary }) {
  if (size === 0) return "(empty)";
  return binary ? `${bytes(size)}: ${hex(payload.subarray(0, 16))}` : line(text(payload.subarray(0, 1024)));
}

/** @param {Message} message */
async function open({ offset, topic, delivery, size, binary, payload, time: instant }) {
  const view = el("pre", { tabIndex: 0 });
  const notice = new Notice();
  /** @param {Uint8Array} data */
  const show = (data) => {
    const source = binary ? hex(data.subarray(0, HEX_BYTES)) : text(data);
    const shown = binary ? Math.min(data.length, HEX_BYTES) : data.length;
    view.textContent = !binary && parse(source) !== undefined ? indent(source) : source;
    if (shown < size) view.append(`\n… and ${bytes(size - shown)} more`);
  };
  show(payload);
  const facts = [offset === null ? "Not in history" : `Offset ${offset}`, time(instant), delivery, bytes(size)];
  dialog(line(topic), [el("p", "muted", facts.join(" · ")), notice.element, view]);
  if (offset === null || payload.length === size) return;
  try {
    const { messages } = await request("history/read", { filter: topic, from: String(offset), limit: 1 });
    if (messages[0]?.offset === offset) show(payloadOf(messages[0]));
  } catch (error) {
    notice.fail(error);
  }
}
