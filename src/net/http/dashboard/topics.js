// The topics page: the tree, beside the history or the retained messages of the chosen topic or filter.

import { status } from "./api.js";
import { button, el, emptyState } from "./dom.js";
import { explorer } from "./explorer.js";
import { plainFilter } from "./feed.js";
import { full } from "./format.js";
import { MessagesView } from "./messages.js";
import { isBrokers, retainedView } from "./retained.js";
import { erase, publish } from "./topic-writes.js";

/** @param {import("./view.js").View} view */
export function topicsPage(view) {
  const tabs = view.choice("Show", "show", { History: "", Retained: "retained" });
  const [title, tools, content] = [el("h2", { tabIndex: -1 }), el("div", "tools"), el("div", "messages")];

  view.follow(["filter", "show"], (signal) => {
    const typed = view.get("filter");
    const filter = plainFilter(typed);
    const isValid = filter !== "" && !/[^/][+#]|\+[^/]|#.|\p{Cc}/u.test(filter);
    title.textContent = full(filter || typed) || "Messages";
    title.className = typed ? "mono" : "";
    tabs.hidden = !isValid;
    tools.replaceChildren(
      isValid && status.admin && !filter.startsWith("$SYS") ? button("Erase", () => erase(filter), "danger") : "",
      isBrokers(filter) ? "" : button("Publish", () => publish(isValid ? filter : ""), "primary"),
    );
    if (!isValid) return content.replaceChildren(typed ? notAFilter() : nothingChosen());
    const note = `These are the topics of ${full(typed)}. Looking at them joins no group, and takes no message from anyone.`;
    content.replaceChildren(
      typed === filter ? "" : el("p", "callout", note),
      view.get("show") === "retained"
        ? retainedView(view, filter, signal)
        : new MessagesView(view, filter, signal).element,
    );
  });
  const header = el("header", {}, title, el("div", "tools", tabs, tools));
  return [explorer(view), el("section", { className: "card detail", ariaLabel: "Messages" }, header, content)];
}

function nothingChosen() {
  const hint = "Pick a topic, or type a filter such as sensor/+/temp, to see what was published, even before you came.";
  return emptyState("Choose a topic", hint);
}

function notAFilter() {
  return emptyState("That is not a filter", "In a filter, + stands for one whole level, and # for all the last ones.");
}
