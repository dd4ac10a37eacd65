// What to plot, and `history/series` as lines and as CSV. It knows nothing of the page.

import { exact, line, plural } from "./format.js";
import { parse } from "./json.js";

/** @import {Reply, Step} from "./replies.js" */

/** The name of a payload that is itself the number. A member's path never has an empty part. */
export const WHOLE_PAYLOAD = ".";
const MAX_DEPTH = 4;
/** Numbers that are clocks or counters of the message itself would only draw a diagonal. */
const BOOKKEEPING = /(^|\.)(time|timestamp|ts|seq|version|id)$/i;
const NUMBER = /^\s*[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?\s*$/i;
/** A line breaks where its topic was silent for this many times as long as usual. */
const SILENCE = 5;

/**
 * @param {unknown} value
 * @param {string[]} path
 * @returns {Generator<string>} the path of each number in a value
 */
function* numbers(value, path) {
  if (typeof value === "number" || (typeof value === "string" && NUMBER.test(value))) {
    if (Number.isFinite(Number(value))) yield path.join(".") || WHOLE_PAYLOAD;
  } else if (typeof value === "object" && value !== null && !Array.isArray(value) && path.length < MAX_DEPTH) {
    for (const [name, inner] of Object.entries(value)) {
      if (!name.split(".").includes("")) yield* numbers(inner, [...path, name]);
    }
  }
}

/**
 * The members that hold numbers.
 * @param {import("./replies.js").Payload[]} messages
 */
export function fieldsOf(messages) {
  // Devices also write numbers that are not JSON, such as +21.5 and 007.
  const found = new Set(messages.flatMap(({ payload = "" }) => [...numbers(parse(payload) ?? payload, [])]));
  return [...found];
}

/**
 * The fields to plot until the user chooses.
 * @param {string[]} fields
 */
export const worthPlotting = (fields) => fields.filter((name) => !BOOKKEEPING.test(name));

/**
 * Shortens topics to the levels that tell them apart.
 * @param {string[]} topics
 */
function distinguish(topics) {
  const split = topics.map((topic) => topic.split("/"));
  /** @type {(level: string, at: number) => boolean} */
  const varies = (level, at) => split.some((other) => other[at] !== level);
  return split.map((levels) => line(levels.filter(varies).join("/"), 60));
}

/** @param {Step} step */
function describe({ count, min, max, mean }) {
  if (min === max) return exact(min) + (count > 1 ? ` (${plural(count, "message")})` : "");
  const digits = 3 + Math.max(0, Math.ceil(Math.log10(Math.abs(mean) / (max - min))));
  const rounded = Number(mean.toPrecision(Math.min(digits, 15)));
  return `${exact(min)} to ${exact(max)}, mean ${exact(rounded)} (${plural(count, "message")})`;
}

/**
 * @param {Reply["history/series"]} reply
 * @returns {import("./chart.js").Line[]}
 */
export function linesOf({ series, step }) {
  const ordered = series.toSorted((a, b) => a.topic.localeCompare(b.topic, "en", { numeric: true }));
  const labels = distinguish(ordered.map(({ topic }) => topic));
  return ordered.map(({ points: steps }, at) => {
    const points = steps.map(({ time, mean, min, max }) => ({ time: Date.parse(time) / 1000, value: mean, min, max }));
    const gaps = points.slice(1).map(({ time }, before) => time - points[before].time);
    return {
      label: labels[at],
      points,
      maxGap: SILENCE * (gaps.sort((a, b) => a - b)[(gaps.length - 1) >> 1] ?? step),
      latest: exact(steps[steps.length - 1].last),
      describe: (index) => describe(steps[index]),
    };
  });
}

/**
 * Text as a cell that no spreadsheet runs. Some start a cell after a semicolon, a tab or a line break too.
 * @param {string} text
 */
function cell(text) {
  return `"${text.replace(/(^|[;\t\n\r])(?=[ "]*[-+=@])/g, "$1'").replaceAll('"', '""')}"`;
}

/** @param {Map<string, Reply["history/series"]>} replies by field */
export function csv(replies) {
  const rows = [...replies].flatMap(([field, { series }]) =>
    series.flatMap(({ topic, points }) =>
      points.map(({ time, count, min, max, mean, last }) =>
        [time, cell(topic), field === WHOLE_PAYLOAD ? "" : cell(field), count, min, max, mean, last].join(),
      ),
    ),
  );
  return ["time,topic,field,count,min,max,mean,last", ...rows, ""].join("\n");
}
