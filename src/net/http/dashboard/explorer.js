// The topic tree with its search box, its time and its status line.

import { button, el, emptyState, update } from "./dom.js";
import { plainFilter } from "./feed.js";
import { plural, timeToSecond } from "./format.js";
import { positionBox } from "./messages.js";
import { iso, readTime } from "./position.js";
import { repeat } from "./tasks.js";
import { TreeLoader } from "./tree-loader.js";
import { TreeView } from "./tree-view.js";
import { TopicTree } from "./tree.js";

const REDRAW_MS = 250;
/** The settings that belong to one filter. */
const NO_DETAILS = { from: "", before: "", after: "", field: "" };

/** @param {import("./view.js").View} view */
export function explorer(view) {
  const tree = new TopicTree();
  const loader = new TreeLoader(tree);
  const choose = (/** @type {string} */ filter) => view.go({ ...NO_DETAILS, filter });
  const rows = new TreeView(tree, choose);

  const search = view.searchBox("Search topics", "Search, or a filter and Enter");
  search.enterKeyHint = "go";
  search.onkeydown = ({ key }) => {
    if (key === "Enter" && search.value) choose(search.value);
    if (key === "ArrowDown") rows.element.focus();
  };
  view.follow(["search"], () => rows.search(view.get("search")));

  const goTo = (/** @type {string} */ at) => view.go({ at, from: "", before: "", start: "", end: "" });
  const time = positionBox({ ariaLabel: "As it was at", placeholder: "As it was at 03:00, or 2h ago" }, (typed) =>
    goTo(typed.trim() && iso(readTime(typed.replace(/\s+ago\s*$/, "")))),
  );
  const now = button("Now", () => goTo(view.get("at") ? "" : iso(readTime("0s"))), "toggle");
  const listen = button("Listen for others", () => view.go({ listen: view.get("listen") ? "" : "on" }), "text toggle");
  listen.title = "Also show topics that are neither in history nor retained. The browser then gets every message.";

  view.follow(["at"], (signal) => {
    const at = view.get("at");
    time.box.value = Date.parse(at) ? timeToSecond(at) : at;
    now.ariaPressed = String(!at);
    listen.hidden = at !== "";
    loader.load(at, signal);
  });
  view.follow(["at", "listen"], (signal) => {
    listen.ariaPressed = String(view.get("listen") !== "");
    if (view.get("listen") && !view.get("at")) loader.listen(signal);
  });

  /** @type {string | undefined} the topic to go to, once the tree has it */
  let awaited;
  view.follow(["filter"], () => (awaited = plainFilter(view.get("filter")).replace(/\/[+#].*/, "") || undefined));

  const [status, hint, notes] = [el("span", "muted"), el("div"), el("div", "muted")];
  repeat(REDRAW_MS, view.signal, () => {
    if (awaited !== undefined && rows.reveal(awaited)) awaited = undefined;
    rows.refresh();
    rows.element.ariaBusy = String(!loader.isComplete);
    const more = tree.overflowed ? ", and more than fit" : "";
    update(status, plural(tree.root.topics, "topic") + (loader.isComplete ? more : " so far…"));
    update(notes, loader.note);
    const onlyStatistics = tree.root.topics === (tree.root.children?.get("$SYS")?.topics ?? 0);
    const isEmpty = view.get("search") ? rows.isEmpty : onlyStatistics;
    update(hint, isEmpty && loader.isComplete ? whyEmpty(view, tree.overflowed) : "");
  });

  const ages = Object.values(loader.ages).map(({ element }) => element);
  return el(
    "section",
    { className: "card explorer", ariaLabel: "Topic tree" },
    el("header", {}, search),
    el("div", "toolbar", time.form, now),
    hint,
    rows.element,
    el("footer", {}, el("div", "tools", status, listen), notes, ...ages),
  );
}

/**
 * @param {import("./view.js").View} view
 * @param {boolean} overflowed
 */
function whyEmpty(view, overflowed) {
  if (view.get("search")) {
    const title = overflowed ? "None of the topics that fit matches" : "No topic matches";
    return emptyState(title, "Press Enter to read history with this as the filter.");
  }
  return view.get("at")
    ? emptyState("No topics then", "History holds no message from before that time.")
    : emptyState("No topics yet", "They appear here as messages arrive.", "caddis pub sensor/1/temp 21.5");
}
