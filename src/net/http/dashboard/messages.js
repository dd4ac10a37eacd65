// The messages of one topic or filter: a page of history with its plots, following the end of the log or not.

import { hasCode, request } from "./api.js";
import { button, el, emptyState, explain, input, muted, select, toast, update } from "./dom.js";
import { watch } from "./feed.js";
import { full, plural, time } from "./format.js";
import { Age, poll } from "./freshness.js";
import { KEPT_BYTES, offsetOf, pageBefore, pageFrom } from "./history.js";
import { openPayload, payloadOf, summary } from "./payload.js";
import { Plots } from "./plots.js";
import { iso, readPosition } from "./position.js";
import { rowButton, Table } from "./table.js";
import { repeat } from "./tasks.js";

/** @import {Message} from "./replies.js" */

const FOLLOW_MS = 1000;
const REDRAW_MS = 250;
const SIZES = ["100", "250", "1000"];
const NO_POSITION = { from: "", before: "" };

/**
 * A box for a time or position, which says beside itself what is wrong with one.
 * @param {Partial<HTMLInputElement>} properties
 * @param {(typed: string) => void} enter
 */
export function positionBox(properties, enter) {
  const box = input({ ...properties, enterKeyHint: "go" });
  const problem = el("small", { className: "problem", role: "alert" });
  const form = el("form", "position", box, problem);
  box.oninput = () => problem.replaceChildren();
  form.onsubmit = (event) => {
    event.preventDefault();
    try {
      enter(box.value);
    } catch (error) {
      problem.textContent = explain(error);
    }
  };
  return { form, box };
}

/** The address has `from` or `before` for a page of the past, and neither for the newest messages. */
export class MessagesView {
  #summary = muted("");
  #age = new Age();
  #older = button("Older", () => this.#view.go({ from: "", before: this.#first || "" }));
  #newer = button("Newer", () => this.#view.go({ from: this.#next || "", before: "" }));
  #live = button("Live", () => this.#toggle(), "toggle");
  /** Where the page on show starts, and where the one after it does. */
  #first = 0;
  #next = 0;
  #view;
  #filter;
  #plots;
  #table;
  #toolbar;

  /**
   * @param {import("./view.js").View} view
   * @param {string} filter
   * @param {AbortSignal} signal
   */
  constructor(view, filter, signal) {
    this.#view = view;
    this.#filter = filter;
    this.#plots = new Plots(view, filter, signal);
    this.#table = messageTable(/[+#]/.test(filter));
    const size = select(SIZES, "");
    size.ariaLabel = "Messages a page";
    size.onchange = () => view.go({ size: size.value });
    const goTo = positionBox(
      { ariaLabel: "Go to", placeholder: "Go to 16:57, 15m or an offset", required: true },
      (typed) => view.go({ ...NO_POSITION, from: readPosition(typed) }),
    );
    const oldest = button("Oldest", () => view.go({ ...NO_POSITION, from: "earliest" }));
    const paging = el("div", "joined", oldest, this.#older, this.#newer, this.#live);
    this.#toolbar = el(
      "div",
      "toolbar",
      paging,
      goTo.form,
      el("span", "spacer", this.#age.element, this.#summary),
      size,
    );
    this.element = el("div", "messages", this.#plots.element, this.#toolbar, this.#table.element);
    const show = (/** @type {AbortSignal} */ each) => {
      size.value = String(this.#size);
      this.#load(each);
    };
    view.follow(["from", "before", "size", "at"], show, signal);
  }

  get #size() {
    return Number(SIZES.find((size) => size === this.#view.get("size")) ?? SIZES[0]);
  }

  get #isLive() {
    return ["from", "before", "at"].every((name) => this.#view.get(name) === "");
  }

  #toggle() {
    this.#view.go(this.#isLive ? { before: this.#next || "" } : { ...NO_POSITION, at: "" });
  }

  /** @param {AbortSignal} signal */
  #load(signal) {
    this.#live.ariaPressed = String(this.#isLive);

    this.#table.element.scrollTop = 0;
    /** @type {{from: string | number, to?: number} | undefined} */
    let range;
    let isListening = false;
    const step = async () => {
      if (isListening) return;
      range ??= await this.#locate(signal);
      const page = await pageFrom(this.#filter, range, this.#size, signal);
      if (page.messages.length === 0 && this.#turnBack()) return;
      // A count lies elsewhere at each request.
      if (this.#view.get("from").startsWith("last-")) return this.#view.amend({ from: page.messages[0].offset });
      this.#show(page, range.to ?? page.next);
    };
    const refused = (/** @type {unknown} */ error) => {
      isListening = hasCode(error, "bad-request") && explain(error).includes("no topic that history keeps");
      if (isListening) this.#listen(signal);
      else this.#table.refused(error);
    };
    void poll(signal, step, { everyMs: this.#isLive ? FOLLOW_MS : undefined, age: this.#age, refused });
  }

  /**
   * The part of history that the address stands for.
   * @param {AbortSignal} signal
   */
  async #locate(signal) {
    const [from, before, at] = ["from", "before", "at"].map((name) => this.#view.get(name));
    if (from || this.#isLive) return { from: from || `last-${this.#size}` };
    const to = Number(before) || (await offsetOf(this.#filter, before || at, signal));
    const messages = await pageBefore(this.#filter, to, this.#size, signal);
    return { from: messages[0]?.offset ?? "latest", to };
  }

  /** Leaves an empty page that lies past either end of history, and says whether it has. */
  #turnBack() {
    if (this.#view.get("from")) {
      toast("There is nothing newer, so these are the latest messages.");
      this.#view.amend({ ...NO_POSITION, at: "" });
    } else if (this.#view.get("before")) {
      toast("These are the oldest messages in history.");
      this.#view.amend({ ...NO_POSITION, from: "earliest" });
    } else {
      return false;
    }
    return true;
  }

  /**
   * @param {import("./history.js").Page} page
   * @param {number} next
   */
  #show({ messages, gap }, next) {
    [this.#first, this.#next] = [messages[0]?.offset ?? next, next];
    this.#older.disabled = messages.length === 0;
    this.#newer.disabled = this.#isLive;
    update(this.#summary, plural(messages.length, "message") + (gap ? ", after a gap in history" : ""));
    const why = this.#isLive ? "New messages appear as they arrive." : "There may be some after that time.";
    this.#table.show(
      messages.toReversed(),
      emptyState("No messages", `History holds nothing here that you may read. ${why}`),
    );
    this.#plots.learn(messages);
  }

  /**
   * Shows what a subscription brings, for topics that history does not keep.
   * @param {AbortSignal} signal
   */
  #listen(signal) {
    /** @type {Message[]} */
    let heard = [];
    let empty = el("p", "loading", "Subscribing…");
    const size = this.#size;
    /** @type {import("./feed.js").Watcher} */
    const watcher = {
      message(topic, payload) {
        heard.unshift({ time: iso(Date.now()), topic, qos: 0, ...payloadOf(payload, KEPT_BYTES) });
        heard.splice(size);
      },
      changed(isSubscribed) {
        if (!isSubscribed) return;
        heard = [];
        empty = emptyState(
          "Not in history",
          "Messages appear here as they arrive. Earlier ones may be under Retained.",
        );
      },
    };
    void watch(this.#filter, watcher, signal);
    this.#toolbar.replaceChildren(muted("History does not keep this. These have arrived since the page subscribed."));
    repeat(REDRAW_MS, signal, () => this.#table.show(heard, empty));
  }
}

/**
 * @param {boolean} withTopics
 * @returns {Table<Message>}
 */
function messageTable(withTopics) {
  /** @type {import("./table.js").Column<Message>[]} */
  const columns = [
    { title: "Offset", className: "number muted", cell: ({ offset }) => String(offset ?? "–") },
    { title: "Time", className: "muted tight", cell: (message) => time(message.time ?? 0) },
    { title: "Topic", className: "topic", cell: ({ topic }) => full(topic) },
    { title: "Payload", className: "wide", cell: (message) => rowButton(message, summary(message), open, "text mono") },
  ];
  const shown = columns.filter(({ title }) => withTopics || title !== "Topic");
  return new Table("Messages", (message) => message.offset ?? message, shown);
}

/** @param {Message} message */
function open(message) {
  const { offset, topic, qos } = message;
  const when = time(message.time ?? 0);
  if (offset === undefined) return openPayload(topic, ["Not in history", when], message);
  return openPayload(topic, [`Offset ${offset}`, when, `QoS ${qos}`], message, async (signal) => {
    return (await request("history/read", { filter: topic, from: offset, to: offset + 1 }, signal)).messages[0];
  });
}
