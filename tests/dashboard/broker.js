// A real broker on loopback.

import assert from "node:assert/strict";
import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { setTimeout as sleep } from "node:timers/promises";

const BINARY = process.env.CADDIS_BINARY ?? join(import.meta.dirname, "../../target/debug/caddis");
const ANY_PORT = "127.0.0.1:0";
const TXN_STEPS = 128;
/** Only a failure waits this long. After a read that a busy machine has slowed, a page rests ten times as long. */
export const PATIENCE_MS = 60_000;

/** @typedef {{topic: string, payload?: string, payloadBase64?: string, retain?: boolean}} Message */
/** @typedef {{files?: Record<string, string>, passwords?: Record<string, string>}} Setup the first user is the tests' own */

export class Broker {
  #folder = mkdtempSync(join(tmpdir(), "caddis-dashboard-"));
  /** @type {import("node:child_process").ChildProcess[]} the broker, and then its clients */
  #processes = [];
  /** @type {string[]} */
  #login;
  /** @type {Record<string, string>} by scheme, while it runs */
  urls = {};

  /** @param {Setup} setup */
  constructor({ files = {}, passwords = {} } = {}) {
    for (const [name, text] of Object.entries({ "caddis.toml": "", ...files })) {
      writeFileSync(join(this.#folder, name), text);
    }
    for (const [user, input] of Object.entries(passwords)) {
      const options = { cwd: this.#folder, input, stdio: /** @type {const} */ ("pipe") };
      execFileSync(BINARY, ["passwd", "passwd", user, "--iterations", "1"], options);
    }
    this.#login = Object.entries(passwords)[0] ?? [];
  }

  /**
   * Starts the broker. Each start has new ports, as another process may have taken the old ones.
   * @param {string} [data] the name of its data folder
   */
  async start(data = "data") {
    const args = ["--config", "caddis.toml", "--data-dir", data, "--mqtt", ANY_PORT, "--http", ANY_PORT];
    for await (const line of createInterface(this.#spawn(args).stdout)) {
      if (line.startsWith("try:")) return this;
      const [, url, scheme] = line.match(/^listening on ((\w+):\S+)/) ?? [];
      if (url) this.urls[scheme] = url;
    }
    throw new Error("the broker did not start");
  }

  /**
   * Starts the broker again, with other settings.
   * @param {string} settings
   * @param {string} [data] the name of its data folder
   */
  async restart(settings, data) {
    await this.kill();
    writeFileSync(join(this.#folder, "caddis.toml"), settings);
    return this.start(data);
  }

  /**
   * Starts a client command, which ends with the broker.
   * @param {string[]} args
   */
  command(...args) {
    const child = this.#spawn([...args, "--url", this.urls.mqtt]);
    const lines = createInterface(child.stdout)[Symbol.asyncIterator]();
    return {
      /** @returns {Promise<string | undefined>} undefined once it has ended */
      line: async () => (await inTime(lines.next(), `a line from caddis ${args.join(" ")}`)).value,
      end: () => end(child),
    };
  }

  /**
   * Starts `caddis sub`, and waits until it has subscribed.
   * @param {string} clientId
   * @param {string} filter
   * @param {string[]} args
   */
  async subscriber(clientId, filter, ...args) {
    const command = this.command("sub", filter, "--raw", "-i", clientId, ...args);
    await eventually(async () => {
      const { session } = await this.request("session/get", { clientId });
      assert.ok(session.online && session.subscriptions.length > 0);
    });
    return command;
  }

  /**
   * @param {string} op
   * @param {object | string} fields an object, or its JSON
   */
  async request(op, fields = {}) {
    const body = typeof fields === "string" ? fields : JSON.stringify(fields);
    const headers = new Headers(
      this.#login.length > 0 ? { Authorization: `Basic ${btoa(this.#login.join(":"))}` } : {},
    );
    const response = await fetch(`${this.urls.http}/v1/${op}`, { method: "POST", body, headers });
    const text = await response.text();
    assert.ok(response.ok, text);
    return { ...JSON.parse(text), text };
  }

  /** @param {object[]} steps of transactions */
  async run(steps) {
    const batches = series(Math.ceil(steps.length / TXN_STEPS), (at) =>
      steps.slice(at * TXN_STEPS, (at + 1) * TXN_STEPS),
    );
    for (const then of batches) await this.request("txn", { then });
  }

  /** @param {Message[]} messages */
  publish(messages) {
    return this.run(messages.map((message) => ({ op: "publish", ...message })));
  }

  /** @param {NodeJS.Signals} name */
  signal(name) {
    this.#processes[0].kill(name);
  }

  async kill() {
    this.urls = {};
    for (const child of this.#processes.splice(0).reverse()) await end(child);
  }

  async remove() {
    await this.kill();
    rmSync(this.#folder, { recursive: true });
  }

  /** @param {string[]} args */
  #spawn(args) {
    const [CADDIS_USER, CADDIS_PASSWORD] = this.#processes.length > 0 ? this.#login : [];
    const env = { CADDIS_LOG__LEVEL: "error", CADDIS_USER, CADDIS_PASSWORD };
    const child = spawn(BINARY, args, { cwd: this.#folder, env, stdio: ["ignore", "pipe", "inherit"] });
    this.#processes.push(child);
    return child;
  }
}

/** @param {import("node:child_process").ChildProcess} child */
export async function end(child) {
  if (child.kill("SIGKILL")) await once(child, "exit");
}

/** @type {<Item>(length: number, make: (number: number) => Item) => Item[]} */
export const series = (length, make) => Array.from({ length }, (_, number) => make(number));

/**
 * Fails if a promise does not settle, which would otherwise hang the suite.
 * @template Result
 * @param {Promise<Result>} promise
 * @param {string} what
 * @returns {Promise<Result>}
 */
export function inTime(promise, what) {
  return new Promise((resolve, reject) => {
    const timer = setTimeout(() => reject(new Error(`${what} did not come`)), PATIENCE_MS);
    promise.then(resolve, reject).finally(() => clearTimeout(timer));
  });
}

/**
 * Tries something until it no longer throws.
 * @template Result
 * @param {() => Promise<Result>} attempt
 * @param {number} [patienceMs]
 */
export async function eventually(attempt, patienceMs = PATIENCE_MS) {
  const start = performance.now();
  for (;;) {
    try {
      return await attempt();
    } catch (error) {
      const waitedMs = performance.now() - start;
      if (waitedMs > patienceMs) throw error;
      // Each try costs the browser some work, so a long wait makes fewer.
      await sleep(Math.min(50 + waitedMs / 4, 300));
    }
  }
}
