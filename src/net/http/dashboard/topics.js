// The topics page: a tree fed by history and by live messages, beside the messages of the chosen topic.

import { request } from "./api.js";
import { button, dialog, el, emptyState, field, input, Notice, select, toast } from "./dom.js";
import { watch } from "./feed.js";
import { count, line, plural, text } from "./format.js";
import { isOutsideHistory, payloadOf } from "./history.js";
import { MessagesView } from "./messages.js";
import { successive } from "./tasks.js";
import { TreeView } from "./tree-view.js";
import { TopicTree } from "./tree.js";

const REDRAW_MS = 250;
const PREVIEW_BYTES = 80;
/** How far back the tree looks by itself. Reading all of history is left to a button, as it may be gigabytes. */
const RECENT_MESSAGES = 10_000;

/**
 * @param {AbortSignal} signal
 * @param {URLSearchParams} query
 */
export function topicsPage(signal, query) {
  const tree = new TopicTree();
  const detail = el("section", { className: "card detail", ariaLabel: "Messages" });
  const nextDetailSignal = successive(signal);

  /** @param {string | null} filter */
  const choose = (filter) => {
    const title = el("h2", {}, filter === null ? "History" : line(filter, 500));
    const publishing = button("Publish", () => publish(filter?.replace(/[+#].*/, "") ?? ""), "primary");
    const content = messagesOf(filter, nextDetailSignal());
    detail.replaceChildren(el("header", {}, title, publishing), content);
    if (filter !== null) history.replaceState(null, "", `#topics?${new URLSearchParams({ filter })}`);
  };
  const linked = query.get("filter") || null;
  choose(linked);
  return [explorer(tree, linked, choose, signal), detail];
}

/**
 * @param {string | null} filter
 * @param {AbortSignal} signal
 */
function messagesOf(filter, signal) {
  if (filter === null) {
    const hint =
      "Pick a topic, or type a filter such as sensor/+/temp, to see what was published, even before you came.";
    return emptyState("Choose a topic", hint);
  }
  if (!filter || /[^/][+#]|\+[^/]|#.|\p{Cc}/u.test(filter)) {
    return emptyState(
      "That is not a filter",
      "In a filter, + stands for one whole level, and # for all the last ones.",
    );
  }
  return new MessagesView(filter, signal).element;
}

/**
 * The tree with its search box and status line.
 * @param {TopicTree} tree
 * @param {string | null} linked a filter to reveal once its topic is seen
 * @param {(filter: string) => void} choose
 * @param {AbortSignal} signal
 */
function explorer(tree, linked, choose, signal) {
  let awaited = linked?.replace(/\/[+#].*/, "");
  const view = new TreeView(tree, (filter) => {
    awaited = undefined;
    choose(filter);
  });
  const [liveNotice, scanNotice] = [new Notice(), new Notice()];
  const status = el("span", "muted");
  const empty = el("div");
  const noTopics = emptyState("No topics yet", "They appear here as messages arrive.", "caddis pub sensor/1/temp 21.5");
  const noMatch = emptyState("No topic matches", "Press Enter to read history with this as the filter.");

  const search = input({ type: "search", ariaLabel: "Search topics", placeholder: "Search, or a filter and Enter" });
  search.oninput = () => view.search(search.value);
  search.onkeydown = ({ key }) => {
    if (key === "Enter" && search.value) choose(search.value);
    if (key === "ArrowDown") view.element.focus();
  };

  const nextLiveSignal = successive(signal);
  const setLive = (/** @type {boolean} */ on) => {
    live.ariaPressed = String(on);
    const liveSignal = nextLiveSignal();
    /** @type {import("./feed.js").Watcher} */
    const watcher = {
      message: (topic, payload) => tree.record(topic, preview(payload), true),
      status: (problem) => (problem ? liveNotice.fail(problem) : liveNotice.clear()),
    };
    if (on) void watch(["#", "$SYS/#"], watcher, liveSignal);
  };
  const live = button("Live", () => setLive(live.ariaPressed !== "true"), "toggle");
  setLive(true);

  const scan = async (/** @type {string} */ from) => {
    scanAll.disabled = true;
    scanNotice.clear();
    await learnTopics(tree, from, signal).catch(
      (error) => signal.aborted || isOutsideHistory(error) || scanNotice.fail(error),
    );
    scanAll.disabled = false;
  };
  const scanAll = button("Scan all history", () => void scan("earliest"), "text");
  scanAll.title = `The tree starts with retained messages and the newest ${count(RECENT_MESSAGES)} in history.`;
  void scan(`last-${RECENT_MESSAGES}`);

  const redraws = setInterval(() => {
    const found = awaited === undefined ? null : tree.reveal(awaited);
    if (found) {
      awaited = undefined;
      found.expanded = true;
      view.moveTo(found);
    }
    view.refresh();
    const limit = tree.overflowed ? ", and more than fit" : "";
    status.textContent = plural(tree.root.topics, "topic") + (scanAll.disabled ? ", scanning…" : limit);
    const onlyStatistics = tree.root.topics === (tree.root.children?.get("$SYS")?.topics ?? 0);
    const hint = search.value ? view.isEmpty && noMatch : onlyStatistics && !scanAll.disabled && noTopics;
    if (empty.firstChild !== hint) empty.replaceChildren(...(hint ? [hint] : []));
  }, REDRAW_MS);
  signal.addEventListener("abort", () => clearInterval(redraws));

  const parts = [liveNotice.element, scanNotice.element, empty, view.element, el("footer", {}, status, scanAll)];
  return el(
    "section",
    { className: "card explorer", ariaLabel: "Topic tree" },
    el("header", {}, search, live),
    ...parts,
  );
}

/** @param {Uint8Array} payload */
function preview(payload) {
  return text(payload.subarray(0, PREVIEW_BYTES));
}

/**
 * Adds the topics in history, from a position up to where the log ends now.
 * @param {TopicTree} tree
 * @param {string} from
 * @param {AbortSignal} signal
 */
async function learnTopics(tree, from, signal) {
  const { next: end } = await request("history/info", {}, signal);
  for (let position = from; ;) {
    const reply = await request("history/read", { filter: "#", from: position, limit: RECENT_MESSAGES }, signal);
    for (const stored of reply.messages) tree.record(stored.topic, preview(payloadOf(stored)), false);
    if (!reply.more || reply.next >= end) return;
    position = String(reply.next);
  }
}

/** @param {string} suggested */
function publish(suggested) {
  const topic = input({ value: suggested, required: true, className: "mono" });
  const payload = el("textarea", {
    rows: 6,
    spellcheck: false,
    autofocus: suggested !== "" && !suggested.endsWith("/"),
  });
  const qos = select(["0", "1", "2"], "1");
  const retain = input({ type: "checkbox" });
  const options = el("div", "options", field("QoS", qos), field("Retain", retain));
  dialog("Publish a message", [field("Topic", topic), field("Payload", payload), options], {
    label: "Publish",
    async run() {
      const message = { topic: topic.value, payload: payload.value, qos: Number(qos.value), retain: retain.checked };
      const { offset } = await request("publish", message);
      toast(typeof offset === "number" ? `Published at offset ${offset}.` : "Published.");
    },
  });
}
