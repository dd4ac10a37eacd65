// A real broker on loopback, and a real browser pointed at it.

import assert from "node:assert/strict";
import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { chromium } from "playwright-core";

const BINARY = process.env.CADDIS_BINARY ?? join(import.meta.dirname, "../../target/debug/caddis");
const ANY_PORT = "127.0.0.1:0";
const TXN_STEPS = 128;

export class Broker {
  #folder = mkdtempSync(join(tmpdir(), "caddis-dashboard-"));
  /** @type {import("node:child_process").ChildProcess[]} */
  #processes = [];
  /** @type {Record<string, string>} by scheme */
  urls = {};
  /** @type {Record<string, string>} sent with every request */
  headers = {};

  /**
   * @param {Record<string, string>} [files] by name, such as caddis.toml
   * @param {Record<string, string>} [passwords] by user
   */
  constructor(files = {}, passwords = {}) {
    for (const [name, text] of Object.entries({ "caddis.toml": "", ...files })) {
      writeFileSync(join(this.#folder, name), text);
    }
    for (const [user, input] of Object.entries(passwords)) {
      execFileSync(BINARY, ["passwd", "passwd", user, "--iterations", "1"], {
        cwd: this.#folder,
        input,
        stdio: "pipe",
      });
    }
  }

  /** Starts the broker. A later start has the same data and HTTP port. */
  async start() {
    const http = this.urls.http?.replace("http://", "") ?? ANY_PORT;
    for await (const line of this.#spawn(["--config", "caddis.toml", "--mqtt", ANY_PORT, "--http", http])) {
      if (line.startsWith("try:")) return this;
      const [, url, scheme] = line.match(/^listening on ((\w+):\S+)/) ?? [];
      if (url) this.urls[scheme] = url;
    }
    throw new Error("the broker did not start");
  }

  /**
   * Starts a client command, which ends with the broker.
   * @param {string[]} args
   * @returns its lines of output
   */
  command(...args) {
    return this.#spawn([...args, "--url", this.urls.mqtt])[Symbol.asyncIterator]();
  }

  /**
   * @param {string} op
   * @param {object | string} fields an object, or its JSON
   */
  async request(op, fields) {
    const body = typeof fields === "string" ? fields : JSON.stringify(fields);
    const response = await fetch(`${this.urls.http}/v1/${op}`, { method: "POST", body, headers: this.headers });
    const text = await response.text();
    assert.ok(response.ok, text);
    return { ...JSON.parse(text), text };
  }

  /** @param {{topic: string, payload?: string, payloadBase64?: string, retain?: boolean}[]} messages */
  async publish(messages) {
    for (let at = 0; at < messages.length; at += TXN_STEPS) {
      const then = messages.slice(at, at + TXN_STEPS).map((message) => ({ op: "publish", ...message }));
      await this.request("txn", { then });
    }
  }

  async stop() {
    for (const child of this.#processes.splice(0).reverse()) {
      if (child.kill("SIGKILL")) await once(child, "exit");
    }
  }

  async remove() {
    await this.stop();
    rmSync(this.#folder, { recursive: true });
  }

  /** @param {string[]} args */
  #spawn(args) {
    const env = { CADDIS_LOG__LEVEL: "error" };
    const child = spawn(BINARY, args, { cwd: this.#folder, env, stdio: ["ignore", "pipe", "inherit"] });
    this.#processes.push(child);
    return createInterface(child.stdout);
  }
}

export function launchBrowser() {
  const executablePath = process.env.CHROMIUM ?? execFileSync("which", ["chromium"], { encoding: "utf8" }).trim();
  return chromium.launch({ executablePath, args: ["--disable-gpu", "--disable-quic"] });
}
