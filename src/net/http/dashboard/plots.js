// Charts of the numbers in payloads: one chart for each JSON member, with a line for each topic.

import { Chart, MAX_SERIES } from "./chart.js";
import { el } from "./dom.js";
import { line, text } from "./format.js";
import { parse } from "./json.js";
import { successive } from "./tasks.js";

const MAX_CHARTS = 6;
const MAX_DEPTH = 4;
/** Numbers that are clocks or counters of the message itself would only draw a diagonal. */
const BOOKKEEPING = /^(time|timestamp|ts|seq|version)$/i;

const exact = new Intl.NumberFormat("en", { maximumSignificantDigits: 7 });
const huge = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 5 });

/** @param {number} value */
const format = (value) => (Math.abs(value) < 1e6 ? exact : huge).format(value);

/**
 * @param {unknown} value
 * @param {string[]} path
 * @returns {Generator<[string, number]>} each number in a value, under its dotted path
 */
function* numbers(value, path) {
  if (typeof value === "number" && Number.isFinite(value)) {
    yield [path.join(".") || "value", value];
  } else if (typeof value === "object" && value !== null && path.length < MAX_DEPTH) {
    for (const [name, inner] of Object.entries(value)) {
      if (!BOOKKEEPING.test(name)) yield* numbers(inner, [...path, name]);
    }
  }
}

/**
 * @param {import("./history.js").Message[]} messages
 * @returns {Map<string, Map<string, (number | null)[]>>} by member and then by topic, a value or null for each message
 */
export function extract(messages) {
  const members = new Map();
  messages.forEach(({ topic, payload }, at) => {
    const source = text(payload);
    // Devices also write numbers that are not JSON, such as +21.5 and 007.
    const value = /^\s*[-+]?[\d.]+\s*$/.test(source) ? Number(source) : parse(source);
    for (const [name, number] of numbers(value, [])) {
      if (!members.has(name) && members.size < MAX_CHARTS) members.set(name, new Map());
      const topics = members.get(name);
      if (topics && !topics.has(topic) && topics.size < MAX_SERIES)
        topics.set(
          topic,
          messages.map(() => null),
        );
      const values = topics?.get(topic);
      if (values) values[at] = number;
    }
  });
  return members;
}

/**
 * Shortens topics to the levels that tell them apart.
 * @param {string[]} topics
 */
function distinguish(topics) {
  const split = topics.map((topic) => topic.split("/"));
  /** @type {(level: string, at: number) => boolean} */
  const varies = (level, at) => split.some((other) => other[at] !== level);
  return split.map((levels) => line(levels.filter(varies).join("/"), 40));
}

export class Plots {
  element = el("div", "plots");
  /** @type {Map<string, Chart>} */
  #charts = new Map();
  #nextSignal;

  /** @param {AbortSignal} signal */
  constructor(signal) {
    this.#nextSignal = successive(signal);
  }

  /** @param {import("./history.js").Message[]} messages in time order */
  show(messages) {
    const members = extract(messages.length > 1 ? messages : []);
    const names = [...members.keys()];
    if (names.length !== this.#charts.size || names.some((name) => !this.#charts.has(name))) {
      const signal = this.#nextSignal();
      this.#charts = new Map(
        names.map((name) => [name, new Chart(line(name, 60), { format, minSeconds: 0.01 }, signal)]),
      );
      this.element.replaceChildren(...[...this.#charts.values()].map(({ element }) => element));
    }
    const times = messages.map(({ time }) => time / 1000);
    for (const [name, byTopic] of members) {
      const topics = [...byTopic.keys()].sort();
      const series = distinguish(topics).map((label, at) => ({ label, values: byTopic.get(topics[at]) ?? [] }));
      this.#charts.get(name)?.show(times, series);
    }
  }
}
