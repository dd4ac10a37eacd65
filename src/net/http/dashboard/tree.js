// The topics seen so far, as a tree. It knows nothing of the page.

/** Past this many levels in all, new topics are left out, so that a tab's memory is bounded. */
export const MAX_NODES = 500_000;

export class TopicNode {
  /** @type {Map<string, TopicNode> | null} */
  children = null;
  /** @type {TopicNode[] | null} the children in order, except for the newest when `unsorted` */
  order = null;
  unsorted = false;
  expanded = false;
  /** How many topics at or below this level have had a message. */
  topics = 0;
  /** @type {string | null} the start of the latest payload, or null if this is only a level of other topics */
  preview = null;
  /** Whether the preview came from a live message, which history must not replace. */
  live = false;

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

  /** The filter for this topic, with everything below it. */
  get filter() {
    return this.children ? `${this.topic}/#` : this.topic;
  }

  sortedChildren() {
    if (this.unsorted) this.order?.sort((a, b) => (a.sortKey < b.sortKey ? -1 : Number(a.sortKey > b.sortKey)));
    this.unsorted = false;
    return this.order ?? [];
  }
}

export class TopicTree {
  root = new TopicNode("", null);
  /** Goes up whenever a topic is added. */
  generation = 0;
  overflowed = false;
  #nodes = 0;

  /**
   * @param {string} topic
   * @param {string} preview
   * @param {boolean} live false for a message from history
   */
  record(topic, preview, live) {
    const node = this.#reach(topic);
    if (!node || (node.live && !live)) return;
    if (node.preview === null) {
      for (let level = /** @type {TopicNode | null} */ (node); level; level = level.parent) level.topics += 1;
      this.generation += 1;
    }
    node.preview = preview;
    node.live = live;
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
      if (!needle || (node.preview !== null && node.topic.toLowerCase().includes(needle))) rows.push(node);
      if (!needle && !node.expanded) continue;
      const children = node.sortedChildren();
      for (let at = children.length - 1; at >= 0; at -= 1) pending.push(children[at]);
    }
    return rows;
  }

  /** @param {string} topic */
  #reach(topic) {
    let node = this.root;
    for (const name of topic.split("/")) {
      let child = node.children?.get(name);
      if (!child) {
        this.overflowed = this.#nodes === MAX_NODES;
        if (this.overflowed) return null;
        this.#nodes += 1;
        child = new TopicNode(name, node);
        (node.children ??= new Map()).set(name, child);
        (node.order ??= []).push(child);
        node.unsorted = true;
      }
      node = child;
    }
    return node;
  }
}
