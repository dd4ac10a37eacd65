// The overview: the broker's figures now, and charts of the last few minutes.

import { metrics, request, status } from "./api.js";
import { Chart } from "./chart.js";
import { card, el, emptyState, heading, muted, update } from "./dom.js";
import { bytes, compact, count, duration, full, plural, timeToSecond } from "./format.js";
import { Age, poll } from "./freshness.js";
import { Nodes } from "./nodes.js";
import { link } from "./view.js";

const SAMPLE_MS = 1000;
const WINDOW_SECONDS = 300;
const LEAST_WINDOW_SECONDS = 60;
/** Nothing is drawn across a longer time without a sample, as nothing is known of it. */
const MAX_GAP_SECONDS = 3.5;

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
  const seconds = now.time - before.time;
  const increase = total(now, name) - total(before, name);
  // Counters start again when the broker does.
  const hasRestarted = increase < 0 || total(now, "caddis_uptime_seconds") < total(before, "caddis_uptime_seconds");
  return seconds === 0 || seconds > MAX_GAP_SECONDS || hasRestarted ? null : increase / seconds;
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
const LAG = {
  format: (/** @type {number} */ seconds) => (seconds < 1 ? "0 s" : duration(seconds)),
  steps: [1, 2, 5, 10, 30, 60, 300, 600, 1800, 3600, 7200, 21_600, 43_200, ...COUNT.steps.map((days) => days * 86_400)],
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
  { title: "Largest lag", unit: LAG, series: { "": level("caddis_max_lag_seconds") } },
];

/** @type {[title: string, describe: (metric: (name: string) => number) => [figure: string, detail: string]][]} */
const TILES = [
  ["Connections", (of) => [count(of("caddis_connections")), plural(of("caddis_sessions"), "session")]],
  [
    "Subscriptions",
    (of) => {
      // What a replay or a standing group has yet to read of history shows only as lag.
      const bound = of("caddis_max_lag_seconds") > 0 ? "at least " : "";
      return [count(of("caddis_subscriptions")), `${bound}${count(of("caddis_backlog_messages"))} pending`];
    },
  ],
  [
    "Received",
    (of) => [
      compact(of("caddis_messages_received_total")),
      `${compact(of("caddis_messages_sent_total"))} sent since the start`,
    ],
  ],
  ["Dropped", (of) => [compact(of("caddis_messages_dropped_total")), "since the start"]],
  ["Retained", (of) => [count(of("caddis_retained_messages")), `${count(of("caddis_keys"))} in the key store`]],
  ["History", (of) => [bytes(of("caddis_history_bytes")), `${bytes(of("caddis_storage_bytes"))} on disk`]],
];

/** What to say while a metric is above zero. */
const TROUBLES = {
  caddis_storage_full: "Storage is full. Writes are refused until there is room.",
  caddis_throttled_subscribers: "Room is short. Messages for those who hold the most are refused. The log names them.",
  'caddis_cluster_stream_fault{cause="unreachable"}': "This node cannot reach the cluster's stream in NATS.",
  'caddis_cluster_stream_fault{cause="full"}': "NATS is full. Give it more disk, or raise its limit.",
  'caddis_cluster_stream_fault{cause="damaged"}': "The cluster's stream or snapshot in NATS is damaged. See the log.",
  caddis_cluster_settings_differ: "This node's files differ from the cluster's settings, which are the ones in force.",
};

/** @param {Sample} sample */
function describeBroker(sample) {
  const version = [...sample.values.keys()].join().match(/caddis_build_info\{version="([^"]*)"/)?.[1];
  const scope = sample.values.has("caddis_cluster_member") ? " · connections, counters and queues are this node's" : "";
  return `Caddis ${version} · up ${duration(Math.max(1, total(sample, "caddis_uptime_seconds")))}${scope}`;
}

/**
 * @param {string} label
 * @param {Measure} measure
 * @param {(value: number) => string} format
 * @returns {import("./chart.js").Line}
 */
function lineOf(label, measure, format) {
  const values = samples.map((sample, at) => ({
    time: sample.time,
    value: measure(sample, samples[at - 1] ?? sample),
  }));
  const points = values.flatMap(({ time, value }) => (value === null ? [] : [{ time, value }]));
  const latest = values.at(-1)?.value ?? null;
  const describe = (/** @type {number} */ index) => format(points[index].value);
  return { label, points, maxGap: MAX_GAP_SECONDS, latest: latest === null ? "–" : format(latest), describe };
}

/** @param {import("./replies.js").Holder | undefined} holder */
function furthestBehind(holder) {
  const hasOtherNodes = (samples.at(-1)?.values.get("caddis_cluster_nodes") ?? 0) > 1;
  const unseen = hasOtherNodes ? "Clean sessions on other nodes are not counted." : "";
  if (!holder && unseen) return emptyState("Nobody is known to be behind", unseen);
  if (!holder) return emptyState("Nobody is behind", "Every message that is owed has been acknowledged.");
  const { kind, name, lag } = holder;
  const named = link(full(name), kind === "client" ? kind : `${kind}s`, kind === "client" ? { id: name } : {});
  const why = el("p", "muted", `The oldest message that this ${kind} has yet to acknowledge is that old. ${unseen}`);
  return el("div", "behind", el("p", "figure", duration(lag)), el("h3", {}, named), why);
}

/** @param {import("./replies.js").Reply["history/info"]} info */
function largestTrees({ trees = [], earliestAt }) {
  if (!earliestAt) return [emptyState("History is empty", "The first levels that take the most room appear here.")];
  const rows = trees.map(({ prefix, bytes: size }) => {
    const bar = el("i");
    bar.style.width = `${((100 * size) / trees[0].bytes).toFixed(1)}%`;
    const named = link(`${full(prefix)}/#`, "topics", { filter: `${prefix}/#` });
    return el("li", {}, named, el("span", "meter", bar), muted(bytes(size)));
  });
  const note = `History reaches back to ${timeToSecond(earliestAt)}. These are its largest trees, without their indexes.`;
  return [el("ol", "trees", ...rows), el("p", "notes muted", note)];
}

/**
 * What only admins are told.
 * @param {AbortSignal} signal
 */
function adminCards(signal) {
  const [behind, room, age] = [el("div", "body"), el("div", "body", el("p", "loading", "Loading…")), new Age()];
  const showRoom = async () => update(room, ...largestTrees(await request("history/info", {}, signal)));
  void poll(signal, showRoom, { age });
  // The frame keeps the status current.
  void poll(signal, async () => update(behind, furthestBehind(status.furthestBehind)), { everyMs: SAMPLE_MS });
  return el("div", "pair", card("Furthest behind", [], behind), card("What takes the room", [age.element], room));
}

/** @param {import("./view.js").View} view */
export function overviewPage({ signal }) {
  const [broker, troubles, tiles, nodes] = [muted(""), el("div", "stack"), el("dl", "tiles"), new Nodes()];
  const charts = CHARTS.map(({ title, unit }) => new Chart(title, { ...unit, fromZero: true }, signal));
  const grid = el("div", "charts", ...charts.map(({ element }) => el("div", "card", element)));

  const parts = [troubles, tiles, nodes.element, ...(status.admin ? [adminCards(signal)] : []), grid];
  const content = el("div", { className: "stack", hidden: true }, ...parts);

  const sample = async () => {
    const now = { values: await metrics(signal), time: Date.now() / 1000 };
    samples = [...samples.filter(({ time }) => time < now.time && time > now.time - WINDOW_SECONDS), now];
    update(broker, describeBroker(now));
    content.hidden = false;
    const present = Object.entries(TROUBLES).filter(([metric]) => total(now, metric) > 0);
    update(troubles, ...present.map(([, text]) => el("p", "notice", text)));
    troubles.hidden = present.length === 0;
    nodes.show(now.values);
    const figures = TILES.map(([title, describe]) => {
      const [figure, detail] = describe((name) => total(now, name));
      return el("div", "card", el("dt", {}, title), el("dd", "figure", figure), el("dd", "muted", detail));
    });
    update(tiles, ...figures);
    const start = Math.min(samples[0].time, now.time - LEAST_WINDOW_SECONDS);
    CHARTS.forEach(({ series, unit }, at) => {
      const lines = Object.entries(series).map(([label, measure]) => lineOf(label, measure, unit.format));
      charts[at].show({ start, end: now.time, step: SAMPLE_MS / 1000, lines });
    });
  };
  void poll(signal, sample, { everyMs: SAMPLE_MS });
  return [heading("Overview", broker), content];
}
