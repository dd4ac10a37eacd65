// A line chart over time that follows its container's size and the colour scheme.

import { el, update } from "./dom.js";
import { timeToSecond } from "./format.js";

/** As many as the style sheet has. With more lines than that, only pointing tells them apart. */
const COLOURS = 12;
const LABEL_CHARACTER_PX = 6.8;
const POINTING_PX = 40;

/**
 * @typedef {{time: number, value: number, min?: number, max?: number}} Point at a time in unix seconds
 *
 * @typedef {object} Line
 * @property {string} label
 * @property {Point[]} points
 * @property {number} maxGap no line is drawn between points that are more seconds apart
 * @property {string} latest for the legend
 * @property {(index: number) => string} describe a point
 *
 * @typedef {{start: number, end: number, step: number, lines: Line[]}} Picture
 *
 * @typedef {object} Scales
 * @property {(value: number) => string} format
 * @property {number[]} [steps] the distances that the value axis may put between its labels, ascending
 * @property {boolean} [fromZero]
 * @property {(start: number, end: number) => void} [zoom] takes the times that have been dragged over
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

/**
 * A line's times and values, with a null wherever it breaks.
 * @param {Pick<Line, "points" | "maxGap">} line
 * @returns {[number[], (number | null)[]]}
 */
export function broken({ points, maxGap }) {
  const all = points.flatMap(({ time, value }, at) => {
    const isLast = (points[at + 1]?.time ?? time) - time > maxGap;
    return [{ time, value }, ...(isLast ? [{ time: time + maxGap, value: null }] : [])];
  });
  return [all.map(({ time }) => time), all.map(({ value }) => value)];
}

export class Chart {
  #canvas = el("div", "canvas");
  #legend = el("div", "legend");
  #tip = el("div", { className: "tip", hidden: true });
  #dot = el("i", { className: "dot", hidden: true });
  /** @type {uPlot | undefined} */
  #plot;
  /** @type {Picture} */
  #picture = { start: 0, end: 1, step: 1, lines: [] };
  #scales;

  /**
   * @param {string} title
   * @param {Scales} scales
   * @param {AbortSignal} signal ends the chart
   */
  constructor(title, scales, signal) {
    const caption = el("figcaption", {}, el("h3", {}, title), this.#legend);
    this.element = el("figure", "chart", caption, this.#canvas, this.#tip);
    this.#scales = scales;
    const resizes = new ResizeObserver(() => this.#plot?.setSize(this.#size()));
    resizes.observe(this.#canvas);
    window.addEventListener("themechange", () => this.#rebuild(), { signal });
    signal.addEventListener("abort", () => {
      resizes.disconnect();
      this.#plot?.destroy();
    });
  }

  /** @param {Picture} picture */
  show(picture) {
    const { lines } = picture;
    const isAlike = lines.length === this.#picture.lines.length;
    this.#picture = picture;
    if (isAlike && this.#plot) this.#plot.setData(this.#data());
    else this.#rebuild();
    const entries = lines.map(({ label, latest }, at) =>
      el("span", `series-${at}`, label && `${label} `, el("b", {}, latest)),
    );
    update(
      this.#legend,
      ...(lines.length > COLOURS ? [`${lines.length} topics. Point at a line to name it`] : entries),
    );
    this.#canvas.role = "img";
    this.#canvas.ariaLabel = `From ${this.#extent().map(this.#scales.format).join(" to ")}`;
  }

  /** @returns {uPlot.AlignedData} */
  #data() {
    return this.#picture.lines.length > 0 ? uPlot.join(this.#picture.lines.map(broken)) : [[]];
  }

  /** The lowest and the highest value, those within a point's range included. */
  #extent() {
    let [least, most] = [Infinity, -Infinity];
    for (const { points } of this.#picture.lines) {
      for (const { value, min = value, max = value } of points)
        [least, most] = [Math.min(least, min), Math.max(most, max)];
    }
    return least > most ? [0, 0] : [least, most];
  }

  #size() {
    return { width: this.#canvas.clientWidth, height: this.#canvas.clientHeight };
  }

  /**
   * Names the point that is nearest to the pointer.
   * @param {uPlot} plot
   */
  #point(plot) {
    const { left = -1, top = -1 } = plot.cursor;
    let [nearest, least] = [/** @type {number[]} */ ([]), left < 0 ? 0 : POINTING_PX];
    this.#picture.lines.forEach(({ points }, which) =>
      points.forEach(({ time, value, min = value, max = value }, index) => {
        const x = plot.valToPos(time, "x");
        if (Math.abs(x - left) >= least) return;
        const above = Math.max(plot.valToPos(max, "y") - top, top - plot.valToPos(min, "y"), 0);
        const distance = Math.hypot(x - left, above);
        if (distance < least) [nearest, least] = [[which, index, x, plot.valToPos(value, "y")], distance];
      }),
    );
    this.#tip.hidden = this.#dot.hidden = nearest.length === 0;
    if (nearest.length === 0) return;
    const [which, index, x, y] = nearest;
    const { label, points, describe } = this.#picture.lines[which];
    const when = el("span", "muted", timeToSecond(points[index].time * 1000));
    this.#tip.replaceChildren(el("b", {}, label), el("span", {}, describe(index)), when);
    this.#tip.classList.toggle("left", x > plot.over.clientWidth / 2);
    this.#dot.className = `dot series-${which % COLOURS}`;
    this.#dot.style.translate = `${x}px ${y}px`;
  }

  /**
   * Shades the range of each point, and marks the points that no line reaches.
   * @param {uPlot} plot
   * @param {string[]} colours
   */
  #shade({ ctx, bbox, valToPos }, colours) {
    const { start, step, lines } = this.#picture;
    const width = Math.max(valToPos(start + step, "x", true) - valToPos(start, "x", true), 1);
    const bounds = new Path2D();
    bounds.rect(bbox.left, 0, bbox.width + 4 * devicePixelRatio, ctx.canvas.height);
    ctx.save();
    ctx.clip(bounds);
    lines.forEach(({ points, maxGap }, which) => {
      const [ranges, dots] = [new Path2D(), new Path2D()];
      points.forEach(({ time, value, min = value, max = value }, at) => {
        const [x, high, low] = [valToPos(time, "x", true), valToPos(max, "y", true), valToPos(min, "y", true)];
        ranges.rect(x - width / 2, high, width, low - high);
        if ([at - 1, at + 1].some((other) => Math.abs(points[other]?.time - time) <= maxGap)) return;
        dots.moveTo(x, valToPos(value, "y", true));
        dots.arc(x, valToPos(value, "y", true), 2.5 * devicePixelRatio, 0, 2 * Math.PI);
      });
      Object.assign(ctx, { fillStyle: colours[which % COLOURS], globalAlpha: 0.24 });
      ctx.fill(ranges);
      ctx.globalAlpha = 1;
      ctx.fill(dots);
    });
    ctx.restore();
  }

  /** @param {uPlot} plot */
  #dragged(plot) {
    const { left, width } = plot.select;
    plot.setSelect({ left: 0, top: 0, width: 0, height: 0 }, false);
    if (width > 0) this.#scales.zoom?.(plot.posToVal(left, "x"), plot.posToVal(left + width, "x"));
  }

  #rebuild() {
    const { format, steps, fromZero, zoom } = this.#scales;
    const axis = {
      stroke: colour("muted"),
      font: `11px ${getComputedStyle(document.body).fontFamily}`,
      ticks: { show: false },
      grid: { stroke: colour("line"), width: 1 },
    };
    const colours = Array.from({ length: Math.min(this.#picture.lines.length, COLOURS) }, (_, at) =>
      colour(`series-${at}`),
    );
    const series = this.#picture.lines.map((_, at) => {
      const stroke = colours[at % COLOURS];
      const fill = fromZero ? stroke.replace(")", ", 0.08)") : undefined;
      return { stroke, fill, width: this.#picture.lines.length > COLOURS ? 1 : 1.75, points: { show: false } };
    });
    /** @type {uPlot.Range.Function} */
    const range = () => {
      const [least, most] = this.#extent();
      return fromZero ? [0, most * 1.1 || 1] : uPlot.rangeNum(least, most, 0.1, true);
    };
    /** @type {uPlot.Axis.Size} */
    const size = (_plot, labels) =>
      22 + LABEL_CHARACTER_PX * Math.max(5, ...(labels ?? []).map(({ length }) => length));
    /** @type {uPlot.Options} */
    const options = {
      ...this.#size(),
      padding: [8, 26, 0, 0],
      legend: { show: false },
      cursor: { y: false, points: { show: false }, drag: { x: zoom !== undefined, setScale: false, dist: 4 } },
      scales: { x: { range: () => [this.#picture.start, this.#picture.end] }, y: { range } },
      series: [{}, ...series],
      axes: [
        { ...axis, size: 26, space: 60, grid: { show: false }, values: timeLabels },
        { ...axis, size, space: 28, incrs: steps, values: (_plot, ticks) => ticks.map(format) },
      ],
      hooks: {
        drawAxes: [(plot) => this.#shade(plot, colours)],
        setCursor: [(plot) => this.#point(plot)],
        setSelect: [(plot) => this.#dragged(plot)],
      },
    };
    this.#plot?.destroy();
    this.#plot = new uPlot(options, this.#data(), this.#canvas);
    this.#plot.over.append(this.#dot);
  }
}

/** @type {uPlot.Axis.DynamicValues} */
function timeLabels(_plot, ticks, _axis, _space, step) {
  const [day, time] = ["{MMM} {D}", step < 60 ? "{HH}:{mm}:{ss}" : "{HH}:{mm}"].map((it) => uPlot.fmtDate(it));
  const dates = ticks.map((tick) => new Date(tick * 1000));
  return dates.map((date) => (date.getMilliseconds() > 0 ? "" : /^[0:]+$/.test(time(date)) ? day(date) : time(date)));
}
