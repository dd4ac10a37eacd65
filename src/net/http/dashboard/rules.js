// The rules of a user or a role, shown and edited.

import { button, el, input, muted, select } from "./dom.js";
import { count, full } from "./format.js";

/** @import {Rule} from "./replies.js" */

const LISTED_RULES = 4;

/** @param {Rule[]} rules */
export function rulesSummary(rules) {
  if (rules.length === 0) return muted("none");
  const listed = rules
    .slice(0, LISTED_RULES)
    .map(({ permission, action, topic }) =>
      el("div", {}, el("span", permission, `${permission} ${action} `), el("code", {}, full(topic))),
    );
  const rest = rules.length - listed.length;
  return el("div", {}, ...listed, rest > 0 ? muted(`and ${count(rest)} more`) : "");
}

export class RulesEditor {
  #list = el("ol", "rules");
  #add = button("Add a rule", () => this.#append({ permission: "allow", action: "all", topic: "" }).focus());
  element = el(
    "fieldset",
    {},
    el("legend", {}, "Rules"),
    this.#list,
    el(
      "div",
      "tools",
      this.#add,
      el("small", {}, "The first that matches decides. A topic may hold ${username} or ${clientid}."),
    ),
  );

  /** @param {Rule[]} rules */
  constructor(rules) {
    for (const rule of rules) this.#append(rule);
  }

  /** @returns {Rule[]} */
  get value() {
    return [...this.#list.children].map((row) => {
      const [permission, action] = [...row.querySelectorAll("select")].map(({ value }) => value);
      return { permission, action, topic: row.querySelector("input")?.value ?? "" };
    });
  }

  /** @param {Rule} rule */
  #append(rule) {
    const permission = Object.assign(select(["allow", "deny"], rule.permission), { ariaLabel: "Permission" });
    const action = Object.assign(select(["all", "publish", "subscribe"], rule.action), { ariaLabel: "Action" });
    const topic = input({
      value: rule.topic,
      required: true,
      ariaLabel: "Topic",
      placeholder: "Topic",
      className: "mono",
    });
    // Moving the row itself would lose the focus.
    const up = button("↑", () => row.previousElementSibling && row.after(row.previousElementSibling));
    const remove = button("✕", () => {
      row.remove();
      this.#add.focus();
    });
    [up.ariaLabel, remove.ariaLabel] = ["Move up", "Remove"];
    const row = el("li", {}, permission, action, topic, up, remove);
    this.#list.append(row);
    return topic;
  }
}
