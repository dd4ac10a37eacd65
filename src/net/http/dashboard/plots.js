// Plots of a filter's numbers over a range of time: one chart for each JSON member, with a line for each topic.

import { brokerNow, request } from "./api.js";
import { Chart } from "./chart.js";
import { button, download, el, explain, muted, update } from "./dom.js";
import { duration, exact, line, timeToSecond } from "./format.js";
import { Age, poll } from "./freshness.js";
import { iso } from "./position.js";
import { csv, fieldsOf, linesOf, WHOLE_PAYLOAD, worthPlotting } from "./series.js";
import { successive } from "./tasks.js";

const RANGES = [
  { name: "5m", label: "5 min", ms: 300_000 },
  { name: "1h", label: "Hour", ms: 3_600_000 },
  { name: "1d", label: "Day", ms: 86_400_000 },
  { name: "1w", label: "Week", ms: 604_800_000 },
];
const POINTS = 300;
const DEFAULT_CHARTS = 4;
const MAX_MEMBERS = 100;
const SHORTEST_MS = 5000;
const REFRESH_MS = 2000;

/** @param {string} field */
const titleOf = (field) => (field === WHOLE_PAYLOAD ? "value" : line(field, 60));

export class Plots {
  #charts = el("div", "charts");
  #notes = el("p", "notes");
  #age = new Age();
  #members = el("select", { ariaLabel: "Member to plot" });
  #ranges = RANGES.map(({ name, label }) => button(label, () => this.#view.go({ range: name, start: "", end: "" })));
  /** @type {string[]} */
  #fields = [];
  /** The shortest range that has the first messages that were seen, for when the address names none. */
  #fitting = RANGES[0];
  /** @type {Map<string, import("./replies.js").Reply["history/series"]>} */
  #replies = new Map();
  #view;
  #filter;
  #nextSignal;

  /**
   * @param {import("./view.js").View} view
   * @param {string} filter
   * @param {AbortSignal} signal
   */
  constructor(view, filter, signal) {
    this.#view = view;
    this.#filter = filter;
    this.#nextSignal = successive(signal);
    this.#members.onchange = () => view.go({ field: this.#members.value });
    /** @type {(sign: string, label: string, from: number, to: number) => HTMLElement} */
    const move = (sign, label, from, to) => {
      const onclick = () => {
        const { start, end } = this.#window();
        this.#zoom(start + (end - start) * from, start + (end - start) * to);
      };
      return el("button", { type: "button", ariaLabel: label, title: label, onclick }, sign);
    };
    const toolbar = el(
      "div",
      "toolbar",
      el("div", { className: "joined", role: "group", ariaLabel: "Range" }, ...this.#ranges),
      el(
        "div",
        "joined",
        move("‹", "Earlier", -0.5, 0.5),
        move("−", "Zoom out", -0.5, 1.5),
        move("+", "Zoom in", 0.25, 0.75),
        move("›", "Later", 0.5, 1.5),
      ),
      this.#members,
      el("span", "spacer", this.#age.element),
      button("CSV", () => download("series.csv", csv(this.#replies))),
    );
    const properties = { className: "plots", ariaLabel: "Plots", hidden: true };
    this.element = el("section", properties, toolbar, this.#charts, this.#notes);
  }

  /**
   * Learns from messages which members there are to plot.
   * @param {import("./replies.js").Stored[]} messages in order
   */
  learn(messages) {
    const unknown = fieldsOf(messages).filter((name) => !this.#fields.includes(name));
    if (unknown.length === 0 || this.#fields.length >= MAX_MEMBERS) return;
    if (this.#fields.length === 0) {
      const reach = this.#now() - Date.parse(messages[0].time);
      this.#fitting = RANGES.find(({ ms }) => ms > reach) ?? RANGES[RANGES.length - 1];
    }
    this.#fields = [...this.#fields, ...unknown].slice(0, MAX_MEMBERS);
    this.#view.follow(["range", "start", "end", "field", "at"], (each) => this.#show(each), this.#nextSignal());
  }

  #now() {
    return Date.parse(this.#view.get("at")) || brokerNow();
  }

  /** The times to plot, in unix milliseconds, and the range that they are if they have not been zoomed. */
  #window() {
    const [start, end] = ["start", "end"].map((name) => Date.parse(this.#view.get(name)));
    if (start < end) return { start, end };
    const range = RANGES.find(({ name }) => name === this.#view.get("range")) ?? this.#fitting;
    const now = this.#now();
    return { start: now - range.ms, end: now, range };
  }

  /**
   * @param {number} start
   * @param {number} end
   */
  #zoom(start, end) {
    const span = Math.max(end - start, SHORTEST_MS);
    const last = Math.min((start + end + span) / 2, this.#now());
    this.#view.go({ start: iso(Math.max(last - span, 0)), end: iso(last) });
  }

  /** @param {AbortSignal} signal */
  #show(signal) {
    const chosen = this.#view.get("field");
    const usual = worthPlotting(this.#fields).slice(0, DEFAULT_CHARTS);
    const fields = chosen ? [chosen] : usual;
    const all =
      usual.length < this.#fields.length ? `${usual.length} of ${this.#fields.length} members` : "All members";
    const names = new Set([...this.#fields, ...fields]);
    const options = [...names].map((value) => el("option", { value }, titleOf(value)));
    this.#members.replaceChildren(el("option", { value: "" }, all), ...options);
    this.#members.value = chosen;
    this.#members.hidden = names.size < 2 && fields.length > 0;
    this.#ranges.forEach((each, at) => (each.ariaPressed = String(RANGES[at] === this.#window().range)));

    /** @type {import("./chart.js").Scales} */
    const scales = { format: exact, zoom: (start, end) => this.#zoom(start * 1000, end * 1000) };
    const charts = fields.map((field) => new Chart(titleOf(field), scales, signal));
    this.#charts.replaceChildren(...charts.map(({ element }) => element));
    this.#replies = new Map();
    this.#notes.replaceChildren(fields.length > 0 ? "Loading…" : "Choose a member to plot.");
    this.element.hidden = false;
    if (fields.length === 0) return;
    const refused = (/** @type {unknown} */ error) => update(this.#notes, el("strong", {}, explain(error)));
    void poll(signal, () => this.#draw(fields, charts, signal), { everyMs: REFRESH_MS, age: this.#age, refused });
  }

  /**
   * @param {string[]} fields
   * @param {Chart[]} charts
   * @param {AbortSignal} signal
   */
  async #draw(fields, charts, signal) {
    const { start, end } = this.#window();
    // Steps start at round times, so that points stay as they are while the range moves on.
    const stepMs = Math.ceil((end - start) / POINTS / 1000) * 1000;
    const from = Math.max(0, Math.floor(start / stepMs) * stepMs);
    const range = { from: iso(from), to: iso(end), points: Math.ceil((end - from) / stepMs) };
    for (const [at, name] of fields.entries()) {
      const field = name === WHOLE_PAYLOAD ? undefined : name;
      const reply = await request("history/series", { filter: this.#filter, field, ...range }, signal);
      this.#replies.set(name, reply);
      charts[at].show({ start: from / 1000, end: end / 1000, step: reply.step, lines: linesOf(reply) });
    }
    const replies = [...this.#replies.values()];
    const cut = replies.find(({ more }) => more);
    const warnings = [
      cut && `Only the first ${cut.series.length} topics are plotted. Narrow the filter for the rest.`,
      replies.some(({ gap }) => gap) && "History no longer holds all of this range.",
      replies.every(({ series }) => series.length === 0) && "There are no numbers in this range.",
    ];
    const legend = `${timeToSecond(start)} to ${timeToSecond(end)}. A line is the mean of each ${duration(replies[0].step)}, and its shade the range. Drag to zoom.`;
    update(this.#notes, ...warnings.flatMap((text) => (text ? el("strong", {}, text) : [])), muted(legend));
  }
}
