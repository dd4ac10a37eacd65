// The overview: the broker's figures now, and charts of the last few minutes, all from /metrics.

import { metrics } from "./api.js";
import { Chart } from "./chart.js";
import { el, heading, Notice } from "./dom.js";
import { bytes, compact, count, duration, plural } from "./format.js";
import { Nodes } from "./nodes.js";
import { poll } from "./tasks.js";

const SAMPLE_MS = 1000;
const WINDOW_SECONDS = 300;

/**
 * @typedef {{time: number, values: Map<string, number>}} Sample
 * @typedef {(now: Sample, before: Sample) => number | null} Measure
 */

/**
 * Kept across visits to the page.
 * @type {Sample[]}
 */
let samples = [];

/**
 * A metric summed over its labels.
 * @param {Sample} sample
 * @param {string} name
 */
function total({ values }, name) {
  const labelled = () => [...values].filter(([key]) => key.startsWith(`${name}{`));
  return values.get(name) ?? labelled().reduce((sum, [, value]) => sum + value, 0);
}

/** @type {(name: string) => Measure} */
const level = (name) => (now) => total(now, name);

/** @type {(name: string) => Measure} */
const rate = (name) => (now, before) => {
  const increase = total(now, name) - total(before, name);
  // A counter falls only when the broker restarts.
  return now === before || increase < 0 ? null : increase / (now.time - before.time);
};

/** @type {Measure} */
function syncLatency(now, before) {
  const seconds = rate("caddis_sync_duration_seconds_sum")(now, before);
  const syncs = rate("caddis_sync_duration_seconds_count")(now, before);
  return seconds !== null && syncs ? seconds / syncs : null;
}

const COUNT = {
  format: compact,
  steps: Array.from({ length: 36 }, (_, at) => [1, 2, 5][at % 3] * 10 ** Math.floor(at / 3)),
};
const BYTES = { format: bytes, steps: Array.from({ length: 50 }, (_, at) => 2 ** at) };

/** @type {{title: string, unit: {format: (value: number) => string, steps?: number[]}, series: Record<string, Measure>}[]} */
const CHARTS = [
  {
    title: "Messages a second",
    unit: COUNT,
    series: { in: rate("caddis_messages_received_total"), out: rate("caddis_messages_sent_total") },
  },
  {
    title: "Bytes a second",
    unit: BYTES,
    series: { in: rate("caddis_received_bytes_total"), out: rate("caddis_sent_bytes_total") },
  },
  { title: "Connections", unit: COUNT, series: { "": level("caddis_connections") } },
  { title: "Sync latency", unit: { format: duration }, series: { mean: syncLatency } },
  {
    title: "Disk use",
    unit: BYTES,
    series: { history: level("caddis_history_bytes"), total: level("caddis_storage_bytes") },
  },
  { title: "Backlog", unit: COUNT, series: { owed: level("caddis_backlog_messages") } },
];

/** @type {[title: string, describe: (metric: (name: string) => number) => [figure: string, detail: string]][]} */
const TILES = [
  ["Connections", (of) => [count(of("caddis_connections")), plural(of("caddis_sessions"), "session")]],
  [
    "Subscriptions",
    (of) => [count(of("caddis_subscriptions")), `${count(of("caddis_backlog_messages"))} messages owed`],
  ],
  [
    "Received",
    (of) => [compact(of("caddis_messages_received_total")), `${compact(of("caddis_messages_sent_total"))} sent`],
  ],
  ["Dropped", (of) => [compact(of("caddis_messages_dropped_total")), "since the start"]],
  ["Retained", (of) => [count(of("caddis_retained_messages")), `${count(of("caddis_keys"))} in the key store`]],
  ["History", (of) => [bytes(of("caddis_history_bytes")), `${bytes(of("caddis_storage_bytes"))} on disk`]],
];

/** @param {Sample} sample */
function describeBroker(sample) {
  const version = [...sample.values.keys()].join().match(/caddis_build_info\{version="([^"]*)"/)?.[1];
  return `Caddis ${version} · up ${duration(Math.max(1, total(sample, "caddis_uptime_seconds")))}`;
}

/** @param {AbortSignal} signal */
export function overviewPage(signal) {
  const notice = new Notice();
  const full = el(
    "p",
    { className: "notice", hidden: true },
    "Storage is full. Writes are refused until there is room.",
  );
  const broker = el("span", "muted");
  const tiles = el("dl", "tiles");
  const nodes = new Nodes();
  const charts = CHARTS.map(({ title, unit }) => new Chart(title, { ...unit, fromZero: true, minSeconds: 60 }, signal));
  const grid = el(
    "div",
    { className: "charts", hidden: true },
    ...charts.map(({ element }) => el("div", "card", element)),
  );

  void poll(SAMPLE_MS, signal, notice, async () => {
    const now = { values: await metrics(signal), time: Date.now() / 1000 };
    samples = [...samples.filter(({ time }) => time < now.time && time > now.time - WINDOW_SECONDS), now];
    broker.textContent = describeBroker(now);
    full.hidden = total(now, "caddis_storage_full") === 0;
    grid.hidden = false;
    nodes.show(now.values);
    tiles.replaceChildren(
      ...TILES.map(([title, describe]) => {
        const [figure, detail] = describe((name) => total(now, name));
        return el("div", "card", el("dt", {}, title), el("dd", "figure", figure), el("dd", "muted", detail));
      }),
    );
    const times = samples.map(({ time }) => time);
    CHARTS.forEach(({ series }, at) => {
      const lines = Object.entries(series).map(([label, measure]) => ({
        label,
        values: samples.map((sample, index) => measure(sample, samples[index - 1] ?? sample)),
      }));
      charts[at].show(times, lines);
    });
  });
  return [heading("Overview", broker), notice.element, full, tiles, nodes.element, grid];
}
