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
    const timer = setTimeout(wake, signal.aborted ? 0 : ms);
    signal.addEventListener("abort", wake);
  });
}

/**
 * @param {number} ms
 * @param {AbortSignal} signal
 * @param {() => void} step
 */
export function repeat(ms, signal, step) {
  const timer = setInterval(step, ms);
  signal.addEventListener("abort", () => clearInterval(timer));
}

/**
 * Gives a source of signals where taking one aborts the one before, so a slow reply never overwrites a newer one.
 * @param {AbortSignal} [parent]
 */
export function successive(parent) {
  let current = new AbortController();
  parent?.addEventListener("abort", () => current.abort());
  return () => {
    current.abort();
    current = new AbortController();
    if (parent?.aborted) current.abort();
    return current.signal;
  };
}
