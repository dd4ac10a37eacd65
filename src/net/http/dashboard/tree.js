// Topics with their last values, as a tree. It knows nothing of the page.

/**
 * @typedef {"stored" | "heard" | "retained"} Origin history, a subscription, or the retained messages
 * @typedef {import("./replies.js").Payload & {topic: string, offset?: number, round?: number}} Value
 */

/** Past this many levels in all, new topics are left out, so that a tab's memory is bounded. */
export const MAX_NODES = 500_000;

export class TopicNode {
  /** @type {Map<string, TopicNode> | null} */
  children = null;
  /** @type {TopicNode[] | null} the children in order, except for the newest when `unsorted`. A removal drops it */
  order = null;
  unsorted = false;
  expanded = false;
  /** How many topics at or below this level have had a message. */
  topics = 0;
  /** @type {Value | null} */
  stored = null;
  /** @type {Value | null} */
  heard = null;
  /** @type {Value | null} */
  retained = null;

  /**
   * @param {string} name
   * @param {TopicNode | null} parent
   */
  constructor(name, parent) {
    this.name = name;
    this.parent = parent;
    /** @type {number} */
    this.depth = parent ? parent.depth + 1 : 0;
    /** @type {string} */
    this.topic = parent?.parent ? `${parent.topic}/${name}` : name;
    // Puts 9 before 10 and `$` topics last, many times faster than a collator would.
    this.sortKey = name.replace(/^\$/, "\uffff").replace(/\d+/g, (digits) => digits.padStart(20, "0"));
  }

  /**
   * The newest message, or null if this is only a level of other topics. History has all of a topic's messages or none,
   * so a retained one is never newer.
   */
  get value() {
    return this.stored ?? this.heard ?? this.retained;
  }

  /** The filter for this topic, with everything below it. */
  get filter() {
    return this.children ? `${this.topic}/#` : this.topic;
  }

  sortedChildren() {
    this.order ??= this.children && [...this.children.values()];
    if (this.unsorted) this.order?.sort((a, b) => (a.sortKey < b.sortKey ? -1 : Number(a.sortKey > b.sortKey)));
    this.unsorted = false;
    return this.order ?? [];
  }
}

export class TopicTree {
  root = new TopicNode("", null);
  /** Goes up whenever a topic is added or removed. */
  generation = 0;
  #overflowedIn = -Infinity;
  #nodes = 0;
  #round = 0;

  /** Whether topics have been left out, in this round or the last. */
  get overflowed() {
    return this.#overflowedIn >= this.#round - 1;
  }

  /** Starts a round of reading every topic, and returns its number. */
  beginRound() {
    return (this.#round += 1);
  }

  /**
   * @param {Origin} origin
   * @param {Value} value
   * @returns {boolean} whether there was room for it
   */
  record(origin, value) {
    const node = this.#reach(value.topic);
    if (!node) return false;
    // A round takes time, in which newer messages come. An earlier round may be of other data.
    const known = node[origin];
    if (known?.round === this.#round && (known.offset ?? 0) > (value.offset ?? 0)) return true;
    if (!node.value) this.#count(node, 1);
    value.round = this.#round;
    node[origin] = value;
    return true;
  }

  /**
   * Drops the values of one origin that have not been recorded since a round began, and the levels that this empties.
   * @param {Origin} origin
   * @param {number} round
   */
  forget(origin, round) {
    const nodes = [this.root];
    for (const node of nodes) node.children?.forEach((child) => nodes.push(child));
    for (const node of nodes.reverse()) {
      if (node[origin] && (node[origin].round ?? 0) < round) {
        node[origin] = null;
        if (!node.value) this.#count(node, -1);
      }
      if (node.topics === 0 && node.parent) this.#remove(node, node.parent);
    }
  }

  /**
   * Expands the levels above a topic, as far as they exist.
   * @param {string} topic
   */
  reveal(topic) {
    let node = this.root;
    for (const name of topic.split("/")) {
      node.expanded = true;
      const child = node.children?.get(name);
      if (!child) return null;
      node = child;
    }
    return node;
  }

  /**
   * The rows to show: the expanded part of the tree, or every topic that contains the search text.
   * @param {string} search
   */
  rows(search) {
    const needle = search.toLowerCase();
    const rows = [];
    const pending = this.root.sortedChildren().toReversed();
    for (let node = pending.pop(); node; node = pending.pop()) {
      if (!needle || (node.value && node.topic.toLowerCase().includes(needle))) rows.push(node);
      if (!needle && !node.expanded) continue;
      const children = node.sortedChildren();
      for (let at = children.length - 1; at >= 0; at -= 1) pending.push(children[at]);
    }
    return rows;
  }

  /**
   * @param {TopicNode} node
   * @param {number} change
   */
  #count(node, change) {
    for (let level = /** @type {TopicNode | null} */ (node); level; level = level.parent) level.topics += change;
    this.generation += 1;
  }

  /**
   * @param {TopicNode} node
   * @param {TopicNode} parent
   */
  #remove(node, parent) {
    parent.children?.delete(node.name);
    if (parent.children?.size === 0) parent.children = null;
    [parent.order, parent.unsorted] = [null, true];
    this.#nodes -= 1;
    this.generation += 1;
  }

  /** @param {string} topic */
  #reach(topic) {
    let node = this.root;
    for (const name of topic.split("/")) {
      let child = node.children?.get(name);
      if (!child) {
        if (this.#nodes === MAX_NODES) {
          this.#overflowedIn = this.#round;
          return null;
        }
        this.#nodes += 1;
        child = new TopicNode(name, node);
        (node.children ??= new Map()).set(name, child);
        node.order?.push(child);
        node.unsorted = true;
      }
      node = child;
    }
    return node;
  }
}
