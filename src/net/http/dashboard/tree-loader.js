// Keeps a topic tree true. A sweep reads every topic, and drops those that have gone. Between sweeps only the topics
// that have changed are read, each once, however many messages it has had.

import { absentOn, request } from "./api.js";
import { explain } from "./dom.js";
import { watch } from "./feed.js";
import { Age, poll, refresh } from "./freshness.js";
import { offsetOf } from "./history.js";
import { payloadOf } from "./payload.js";

/** @import {Message} from "./replies.js" */

const STORED = ["#", "$dead/#"];
const RETAINED = ["#", "$SYS/#"];
const PAGE = { limit: 10_000, maxPayload: 80 };
const CHANGES_MS = 1000;
const SWEEP_REST = 10;

export class TreeLoader {
  /** Whether a sweep has been through all topics. */
  isComplete = false;
  /** What the tree may lack. */
  note = "";
  ages = {
    changes: new Age("Values as"),
    present: new Age("Retained messages and removals as"),
    past: new Age("Removals as"),
  };
  /** @type {string[]} the filters that history keeps something of, for this user */
  #kept = [];
  /** The tree has all changes below this offset. */
  #next = 0;
  #tree;

  /** @param {import("./tree.js").TopicTree} tree */
  constructor(tree) {
    this.#tree = tree;
  }

  /**
   * @param {string} at a past time, or nothing for the present
   * @param {AbortSignal} signal
   */
  load(at, signal) {
    [this.isComplete, this.note, this.#kept, this.#next] = [false, "", [], 0];
    const refused = (/** @type {unknown} */ error) => void (this.note = explain(error));
    void poll(signal, () => this.#sweep(at, signal), {
      age: this.ages[at ? "past" : "present"],
      rest: SWEEP_REST,
      refused,
    });
    if (at) return;
    // A refusal means that the settings have changed, which the next sweep finds.
    const options = { everyMs: CHANGES_MS, age: this.ages.changes, rest: 2, refused: () => void (this.#kept = []) };
    void poll(signal, () => this.#catchUp(signal), options);
  }

  /**
   * Adds the topics of live messages, for as long as none is missed.
   * @param {AbortSignal} signal
   */
  listen(signal) {
    /** @type {import("./feed.js").Watcher} */
    const watcher = {
      message: (topic, payload) => this.#tree.record("heard", { topic, ...payloadOf(payload, PAGE.maxPayload) }),
      changed: (isSubscribed) => isSubscribed || this.#tree.forget("heard", Infinity),
    };
    void watch("#", watcher, signal);
  }

  /**
   * @param {string} at
   * @param {AbortSignal} signal
   */
  async #sweep(at, signal) {
    const round = this.#tree.beginRound();
    const notAllowed = absentOn("bad-request", "forbidden");
    const [kept, notes] = [/** @type {string[]} */ ([]), new Set()];
    let head;
    for (const filter of STORED) {
      const next = await offsetOf(filter, "latest", signal).catch(notAllowed);
      if (next === undefined && filter === "#") notes.add("History keeps no topic that you may read.");
      if (next !== undefined) kept.push(filter);
      head ??= next;
    }
    [this.#kept, this.#next] = [kept, this.#next || (head ?? 0)];
    for (const filter of kept) {
      const gap = await this.#read("history/state", { filter, at: at || head }, signal);
      if (gap) notes.add("Topics that have been silent for longer than history reaches are missing.");
    }
    this.#tree.forget("stored", round);
    for (const filter of at ? [] : RETAINED) await this.#read("retained/list", { filter }, signal).catch(notAllowed);
    this.#tree.forget("retained", round);
    [this.isComplete, this.note] = [true, [...notes].join(" ")];
  }

  /** @param {AbortSignal} signal */
  async #catchUp(signal) {
    if (this.#kept.length === 0) return;
    const [from, at] = [this.#next, await offsetOf(this.#kept[0], "latest", signal)];
    // The broker has come back with other data.
    if (at < from) refresh();
    for (const filter of at > from ? this.#kept : []) await this.#read("history/state", { filter, from, at }, signal);
    this.#next = at;
  }

  /**
   * Records every page of a list.
   * @param {"history/state" | "retained/list"} op
   * @param {object} fields
   * @param {AbortSignal} signal
   * @returns {Promise<boolean>} whether it has a gap
   */
  async #read(op, fields, signal) {
    let gap = false;
    for (let after, more = true; more;) {
      /** @type {{messages: Message[], more: boolean, gap?: boolean}} */
      const page = await request(op, { ...fields, ...PAGE, after }, signal);
      let hasRoom = false;
      for (const message of page.messages) {
        hasRoom = this.#tree.record(op === "history/state" ? "stored" : "retained", message) || hasRoom;
      }
      [after, more, gap] = [page.messages.at(-1)?.topic, page.more && hasRoom, gap || page.gap === true];
    }
    return gap;
  }
}
