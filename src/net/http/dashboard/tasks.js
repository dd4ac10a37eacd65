// Background work that ends when its page is left.

/**
 * Resolves after `ms`, or at once when aborted.
 * @param {number} ms
 * @param {AbortSignal} signal
 * @returns {Promise<void>}
 */
export function sleep(ms, signal) {
  return new Promise((resolve) => {
    const wake = () => {
      clearTimeout(timer);
      signal.removeEventListener("abort", wake);
      resolve();
    };
    const timer = setTimeout(wake, ms);
    signal.addEventListener("abort", wake);
  });
}

/**
 * Runs `step` until aborted, `ms` apart. A failure stays in the notice until a step succeeds.
 * @param {number} ms
 * @param {AbortSignal} signal
 * @param {import("./dom.js").Notice} notice
 * @param {() => Promise<void>} step
 */
export async function poll(ms, signal, notice, step) {
  while (!signal.aborted) {
    try {
      await step();
      notice.clear();
    } catch (error) {
      if (!signal.aborted) notice.fail(error);
    }
    await sleep(ms, signal);
  }
}

/**
 * Gives a source of signals where taking one aborts the one before, so a slow reply never overwrites a newer one.
 * @param {AbortSignal} parent
 */
export function successive(parent) {
  let current = new AbortController();
  return () => {
    current.abort();
    current = new AbortController();
    return AbortSignal.any([parent, current.signal]);
  };
}
