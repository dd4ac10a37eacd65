// A real NATS server on loopback, which makes a cluster of the brokers that are given its settings.

import { spawn } from "node:child_process";
import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { end } from "./broker.js";

export class Nats {
  #folder = mkdtempSync(join(tmpdir(), "caddis-dashboard-nats-"));
  #address = "";
  process = spawn("nats-server", ["--jetstream", "--store_dir", this.#folder, "--addr", "127.0.0.1", "--port", "-1"], {
    stdio: ["ignore", "ignore", "pipe"],
  });

  async start() {
    for await (const line of createInterface(this.process.stderr)) {
      this.#address = line.match(/Listening for client connections on (\S+)/)?.[1] ?? "";
      if (this.#address) break;
    }
    if (!this.#address) throw new Error("nats-server did not start");
    // A full pipe would stop the server.
    this.process.stderr.resume();
    return this;
  }

  /** @param {string} node */
  settings(node) {
    return `[cluster]\nnode = "${node}"\nservers = ["nats://${this.#address}"]\nreplicas = 1\ntrust_sync = true\n`;
  }

  async remove() {
    await end(this.process);
    rmSync(this.#folder, { recursive: true });
  }
}
