// A reverse proxy on loopback, which a test can make fail as real ones do.

import { once } from "node:events";
import { readFile } from "node:fs/promises";
import { createServer, request } from "node:http";
import { connect } from "node:net";
import { join } from "node:path";

const SOURCE = join(import.meta.dirname, "../../src/net/http/dashboard");
/** @type {Record<string, string>} */
const TYPES = { js: "text/javascript", css: "text/css", svg: "image/svg+xml", html: "text/html" };

/** With this set, the dashboard's files come from the source, so that trying a change needs no build. */
export const FROM_SOURCE = process.env.FROM_SOURCE !== undefined;

/** @typedef {"pass" | "refuse" | "lose the reply"} Treatment */

/** It follows its broker across restarts, and hangs up on requests while the broker is not running. */
export class Proxy {
  /** @type {(path: string) => Treatment | Promise<Treatment>} a promise holds the request back */
  treat = () => "pass";
  url = "";
  #server = createServer((incoming, outgoing) => void this.#serve(incoming, outgoing));
  #broker;

  /** @param {import("./broker.js").Broker} broker */
  constructor(broker) {
    this.#broker = broker;
    this.#server.on("upgrade", ({ url, rawHeaders }, socket) => {
      if (!this.#port) return socket.destroy();
      const upstream = connect(this.#port, "127.0.0.1");
      const headers = rawHeaders.map((text, at) => text + (at % 2 === 0 ? ": " : "\r\n")).join("");
      upstream.write(`GET ${url} HTTP/1.1\r\n${headers}\r\n`);
      upstream.on("error", () => socket.destroy()).pipe(socket);
      socket.on("error", () => upstream.destroy()).pipe(upstream);
    });
  }

  get #port() {
    const { http } = this.#broker.urls;
    return http ? Number(new URL(http).port) : undefined;
  }

  async start() {
    await once(this.#server.listen(0, "127.0.0.1"), "listening");
    this.url = `http://127.0.0.1:${/** @type {import("node:net").AddressInfo} */ (this.#server.address()).port}`;
    return this;
  }

  stop() {
    this.#server.close().closeAllConnections();
  }

  /**
   * @param {import("node:http").IncomingMessage} incoming
   * @param {import("node:http").ServerResponse} outgoing
   */
  async #serve(incoming, outgoing) {
    const { url: path = "/", method, headers } = incoming;
    const file = path === "/" ? "index.html" : path.match(/^\/assets\/((?:vendor\/)?\w[\w.-]*)$/)?.[1];
    if (file && FROM_SOURCE) {
      const content = await readFile(join(SOURCE, file));
      return outgoing.writeHead(200, { "Content-Type": TYPES[file.replace(/.*\./, "")] }).end(content);
    }
    const fail = () =>
      outgoing.headersSent ? outgoing.destroy() : outgoing.writeHead(502).end("<h1>Bad Gateway</h1>");
    const treatment = file ? "pass" : await this.treat(path);
    if (treatment === "refuse") return fail();
    if (!this.#port) return outgoing.destroy();
    const upstream = request({ host: "127.0.0.1", port: this.#port, path, method, headers, agent: false }, (reply) => {
      if (treatment === "pass")
        reply.on("error", fail).pipe(outgoing.writeHead(reply.statusCode ?? 502, reply.headers));
      else reply.resume().on("end", fail);
    });
    incoming.pipe(upstream.on("error", fail));
  }
}
