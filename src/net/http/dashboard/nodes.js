// The overview's table of a cluster's nodes, as the node that serves the page sees them.

import { badge, el } from "./dom.js";
import { count, duration } from "./format.js";
import { Table } from "./table.js";

/** Nodes write a heartbeat every two seconds. */
const SILENT_SECONDS = 5;

/** @typedef {{name: string, of: (metric: string) => number}} ClusterNode */

export class Nodes {
  /** @type {Table<ClusterNode>} */
  #table = new Table("Nodes", ({ name }) => name, [
    { title: "Node", cell: ({ name, of }) => (of("self") ? `${name} (this node)` : name) },
    {
      title: "State",
      cell: ({ of }) =>
        of("silence_seconds") < SILENT_SECONDS
          ? badge("up", "good")
          : badge(`silent for ${duration(of("silence_seconds"))}`, "warn"),
    },
    { title: "Connections", className: "number", cell: ({ of }) => count(of("connections")) },
    { title: "Entries behind", className: "number", cell: ({ of }) => count(of("lag_entries")) },
  ]);
  element = el("div", { className: "card", hidden: true }, this.#table.element);

  /** @param {Map<string, number>} values the samples of /metrics */
  show(values) {
    this.element.hidden = !values.has("caddis_cluster_member");
    const names = [...values.keys()].flatMap(
      (key) => key.match(/^caddis_cluster_node_self\{node="(.*)"\}$/)?.[1] ?? [],
    );
    /** @type {ClusterNode[]} */
    const nodes = names.sort().map((name) => ({
      name,
      of: (metric) => values.get(`caddis_cluster_node_${metric}{node="${name}"}`) ?? 0,
    }));
    this.#table.show(
      values.get("caddis_cluster_member") ? nodes : [],
      el("p", "notice", "This node is not in touch with the cluster, and turns clients away. Its log says why."),
    );
  }
}
