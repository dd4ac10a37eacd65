// The overview's table of a cluster's nodes, as the node that serves the page sees them.

import { badge, el } from "./dom.js";
import { clock, count, duration } from "./format.js";
import { Table } from "./table.js";

/** Nodes write a heartbeat every two seconds. */
const SILENT_SECONDS = 5;

/** @typedef {{name: string, of: (metric: string) => number, goneAt?: number}} ClusterNode */

/** @param {ClusterNode} node */
function state({ of, goneAt }) {
  if (goneAt) return badge(`gone since ${clock(goneAt)}`, "bad");
  const silence = of("silence_seconds");
  return silence < SILENT_SECONDS ? badge("up", "good") : badge(`silent for ${duration(silence)}`, "warn");
}

/** @type {(metric: string) => (node: ClusterNode) => string} */
const figure = (metric) => (node) => (node.goneAt ? "–" : count(node.of(metric)));

export class Nodes {
  /** @type {Table<ClusterNode>} */
  #table = new Table("Nodes", ({ name }) => name, [
    { title: "Node", cell: ({ name, of }) => (of("self") ? `${name} (this node)` : name) },
    { title: "State", cell: state },
    { title: "Connections", className: "number", cell: figure("connections") },
    { title: "Entries behind", className: "number", cell: figure("lag_entries") },
  ]);
  element = el("div", { className: "card", hidden: true }, this.#table.element);
  /** @type {Map<string, ClusterNode>} The cluster forgets a dead node, and a table of the rest would look healthy. */
  #seen = new Map();

  /** @param {Map<string, number>} values the samples of /metrics */
  show(values) {
    this.element.hidden = !values.has("caddis_cluster_member");
    if (!values.get("caddis_cluster_member")) {
      const why = "This node is not in touch with the cluster, and turns clients away. Its log says why.";
      return this.#table.show([], el("p", "notice", why));
    }
    for (const node of this.#seen.values()) node.goneAt ??= Date.now();
    for (const key of values.keys()) {
      const name = key.match(/^caddis_cluster_node_self\{node="(.*)"\}$/)?.[1];
      if (name === undefined) continue;
      this.#seen.set(name, { name, of: (metric) => values.get(`caddis_cluster_node_${metric}{node="${name}"}`) ?? 0 });
    }
    const nodes = [...this.#seen.values()].sort((a, b) => a.name.localeCompare(b.name, "en", { numeric: true }));
    this.#table.show(nodes, el("p"));
  }
}
