// Whether what is on the page is current. All that pages show comes through `poll` or `track`, so none can forget to say.

import { hasCode } from "./api.js";
import { el, explain } from "./dom.js";
import { clock } from "./format.js";
import { repeat, sleep } from "./tasks.js";

/** Nothing older than this passes for current. */
const CURRENT_MS = 4500;
const CHECK_MS = 250;
const EVERY_MS = 2000;
/** Costly work rests this many times as long as it took, so that looking does not load the broker. */
const REST = 5;

/**
 * @typedef {object} Source something that feeds the page
 * @property {number} currentAt when what it shows was last known to be true
 * @property {unknown} [error] why it is failing
 * @property {Age} [age]
 */

/** @type {Set<Source>} */
const sources = new Set();
let wake = new AbortController();

/** The label of a part that may be too costly to keep current. It says how old that part is, once it is old. */
export class Age {
  element = el("span", "age");

  /** @param {string} [subject] */
  constructor(subject = "As") {
    this.subject = subject;
  }
}

/**
 * Has the page say so whenever the source that this returns fails or falls behind.
 * @param {AbortSignal} signal
 * @param {Age} [age]
 */
export function track(signal, age) {
  /** @type {Source} */
  const source = { currentAt: Date.now(), age };
  if (!signal.aborted) sources.add(source);
  signal.addEventListener("abort", () => {
    sources.delete(source);
    age?.element.replaceChildren();
  });
  return source;
}

/**
 * Runs `step` again and again until aborted.
 * @param {AbortSignal} signal
 * @param {() => Promise<void>} step
 * @param {object} [options]
 * @param {number} [options.everyMs]
 * @param {Age} [options.age] makes this costly work, which is slowed down as need be
 * @param {number} [options.rest]
 * @param {(error: unknown) => void} [options.refused] shows a refusal in place of the data
 */
export async function poll(signal, step, { everyMs = EVERY_MS, age, rest = REST, refused } = {}) {
  const source = track(signal, age);
  while (!signal.aborted) {
    const [start, woken] = [Date.now(), wake.signal];
    let pause = Math.min(everyMs, EVERY_MS);
    try {
      await step().catch((error) => {
        if (!refused || signal.aborted || !hasCode(error, "forbidden", "bad-request", "not-found")) throw error;
        refused(error);
      });
      Object.assign(source, { currentAt: age ? start : Date.now(), error: undefined });
      pause = Math.max(everyMs, age ? (Date.now() - start) * rest : 0);
    } catch (error) {
      source.error = error;
    }
    await sleep(pause, AbortSignal.any([signal, woken]));
  }
}

/** Has every poll run again now. */
export function refresh() {
  const sleepers = wake;
  wake = new AbortController();
  sleepers.abort();
}

/**
 * Makes the bar's light and the banner that tell how current the page is, and dims a page that is not.
 * @param {HTMLElement} page
 * @param {AbortSignal} signal
 */
export function freshnessSigns(page, signal) {
  const light = el("span", "light", "Connected");
  const banner = el("p", { className: "banner", role: "alert", hidden: true });
  let wasAway = false;

  /** @type {(element: HTMLElement, text: string) => void} */
  const say = (element, text) => void (element.textContent === text || (element.textContent = text));

  repeat(CHECK_MS, signal, () => {
    const isOld = (/** @type {Source} */ source) => Date.now() - source.currentAt > CURRENT_MS;
    for (const source of sources) {
      const { age, currentAt } = source;
      if (age) say(age.element, isOld(source) ? `${age.subject} of ${clock(currentAt)}` : "");
    }
    const stale = [...sources].filter((source) => source.error !== undefined || (!source.age && isOld(source)));
    const error = stale.find((source) => source.error !== undefined)?.error;
    const since = clock(Math.min(Date.now(), ...stale.map(({ currentAt }) => currentAt)));
    const why = error === undefined ? `The broker at ${location.host} is not answering in time.` : explain(error);
    banner.hidden = stale.length === 0;
    say(banner, banner.hidden ? "" : `Not current since ${since}. ${why}`);
    say(light, banner.hidden ? "Connected" : "Not current");
    for (const element of [page, light]) element.classList.toggle("stale", !banner.hidden);
    // The broker may be back with other data, which costly parts would be slow to find.
    const isAway = stale.some((source) => hasCode(source.error, "unavailable"));
    if (wasAway && !isAway) refresh();
    wasAway = isAway;
  });
  document.addEventListener("visibilitychange", () => document.hidden || refresh(), { signal });
  return { light, banner };
}
