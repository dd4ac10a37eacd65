// A line chart over time that follows its container's size and the colour scheme.

import { el } from "./dom.js";

/** As many series as the style sheet has colours for. */
export const MAX_SERIES = 8;

/** @typedef {{label: string, values: (number | null)[]}} Series */

/**
 * @typedef {object} Scales
 * @property {(value: number) => string} format
 * @property {number[]} [steps] the distances that the value axis may put between its labels, ascending
 * @property {boolean} [fromZero]
 * @property {number} minSeconds the least time to show
 */

/** @param {string} name */
function colour(name) {
  // The probe resolves light-dark(), which a canvas cannot.
  const probe = el("span", { hidden: true });
  probe.style.color = `var(--${name})`;
  document.body.append(probe);
  const { color } = getComputedStyle(probe);
  probe.remove();
  return color;
}

export class Chart {
  #canvas = el("div", "canvas");
  #legend = el("div", "legend");
  /** @type {uPlot | undefined} */
  #plot;
  /** @type {number[]} */
  #times = [];
  /** @type {Series[]} */
  #series = [];
  #scales;

  /**
   * @param {string} title
   * @param {Scales} scales
   * @param {AbortSignal} signal ends the chart
   */
  constructor(title, scales, signal) {
    this.element = el("figure", "chart", el("figcaption", {}, el("h3", {}, title), this.#legend), this.#canvas);
    this.#scales = scales;
    const resizes = new ResizeObserver(() => this.#plot?.setSize(this.#size()));
    resizes.observe(this.#canvas);
    window.addEventListener("themechange", () => this.#rebuild(), { signal });
    signal.addEventListener("abort", () => {
      resizes.disconnect();
      this.#plot?.destroy();
    });
  }

  /**
   * @param {number[]} times unix seconds, ascending
   * @param {Series[]} series
   */
  show(times, series) {
    const same =
      series.length === this.#series.length && series.every(({ label }, at) => label === this.#series[at].label);
    this.#times = times;
    this.#series = series;
    if (same && this.#plot) this.#plot.setData(this.#data());
    else this.#rebuild();
    this.#describe(this.#plot?.cursor.idx);
  }

  /** @returns {uPlot.AlignedData} */
  #data() {
    return [this.#times, ...this.#series.map(({ values }) => values)];
  }

  /**
   * @param {number} minSeconds
   * @returns {[number, number]}
   */
  #timeRange(minSeconds) {
    const last = this.#times.at(-1) ?? 0;
    return [Math.min(this.#times[0] ?? 0, last - minSeconds), last];
  }

  #size() {
    return { width: this.#canvas.clientWidth, height: this.#canvas.clientHeight };
  }

  /**
   * Shows each series' value under the pointer, or else its latest.
   * @param {number | null | undefined} pointed
   */
  #describe(pointed) {
    const entries = this.#series.map(({ label, values }, at) => {
      const value = values.findLast((candidate, index) => candidate !== null && index <= (pointed ?? Infinity));
      const shown = typeof value === "number" ? this.#scales.format(value) : "–";
      return el("span", `series-${at}`, label && `${label} `, el("b", {}, shown));
    });
    this.#legend.replaceChildren(...entries);
  }

  #rebuild() {
    const { format, steps, fromZero, minSeconds } = this.#scales;
    const axis = {
      stroke: colour("muted"),
      font: `11px ${getComputedStyle(document.body).fontFamily}`,
      ticks: { show: false },
      grid: { stroke: colour("line"), width: 1 },
    };
    const lines = this.#series.map((_, at) => {
      const stroke = colour(`series-${at}`);
      const fill = fromZero ? stroke.replace(")", ", 0.08)") : undefined;
      return { stroke, fill, width: 1.75, spanGaps: true, points: { size: 4, space: 14, fill: stroke } };
    });
    /** @type {uPlot.Scale} */
    const y = fromZero ? { range: (_plot, _least, most) => [0, most * 1.1 || 1] } : {};
    /** @type {uPlot.Options} */
    const options = {
      ...this.#size(),
      padding: [8, 26, 0, 0],
      legend: { show: false },
      cursor: { y: false, drag: { x: false } },
      scales: { x: { range: () => this.#timeRange(minSeconds) }, y },
      series: [{}, ...lines],
      axes: [
        { ...axis, size: 26, space: 90, grid: { show: false }, values: timeLabels },
        { ...axis, size: 62, space: 28, incrs: steps, values: (_plot, ticks) => ticks.map(format) },
      ],
      hooks: { setCursor: [(plot) => this.#describe(plot.cursor.idx)] },
    };
    this.#plot?.destroy();
    this.#plot = new uPlot(options, this.#data(), this.#canvas);
  }
}

/** @type {uPlot.Axis.DynamicValues} */
function timeLabels(_plot, ticks, _axis, _space, step) {
  let template = "{MMM} {D}";
  if (step < 86400) template = "{MMM} {D} {HH}:{mm}";
  if (step < 3600) template = "{HH}:{mm}";
  if (step < 60) template = "{HH}:{mm}:{ss}";
  if (step < 1) template = "{mm}:{ss}.{fff}";
  const label = uPlot.fmtDate(template);
  return ticks.map((tick) => label(new Date(tick * 1000)));
}
