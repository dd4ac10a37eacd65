// The keys page. Every change names the version that was on screen, so nobody's write is overwritten unseen.

import { hasCode, request, requestText } from "./api.js";
import { badge, button, dialog, el, emptyState, field, heading, historyLink, input, toast } from "./dom.js";
import { line, time } from "./format.js";
import { children, indent, member } from "./json.js";
import { Pager, Table } from "./table.js";

/** @typedef {import("./api.js").Entry & {source: string}} Entry with its value as JSON text */

const PAGE_SIZE = 100;

/**
 * @param {string} json
 * @returns {Entry}
 */
function readEntry(json) {
  return { ...JSON.parse(json), source: member(json, "value") ?? "" };
}

/** @param {string} key */
async function fetchEntry(key) {
  return readEntry(await requestText("kv/get", JSON.stringify({ key })));
}

/** @param {AbortSignal} signal */
export function keysPage(signal) {
  const search = input({ type: "search", ariaLabel: "Key prefix", placeholder: "Key starts with…" });
  /** @type {Map<string, Entry>} */
  let shown = new Map();

  /** @param {Entry} entry */
  const actions = ({ key }) => {
    // A row's buttons outlast its refreshes, so they look the entry up when pressed.
    const act = (/** @type {typeof remove} */ action) => () => {
      const entry = shown.get(key);
      if (entry) action(entry, pager);
    };
    return el(
      "span",
      {},
      historyLink("History", `$kv/${key}`),
      button("Edit", act(edit)),
      button("Delete", act(remove), "danger"),
    );
  };

  /** @type {Table<Entry>} */
  const table = new Table("Keys", ({ key }) => key, [
    { title: "Key", className: "name", cell: ({ key }) => line(key) },
    { title: "Value", className: "wide", cell: ({ source }) => el("code", {}, line(source)) },
    { title: "Version", className: "number", cell: ({ version }) => String(version) },
    { title: "Lifetime", className: "tight optional", cell: lifetime },
    { title: "Actions", className: "actions", cell: actions },
  ]);

  const pager = new Pager(signal, async (after, pageSignal) => {
    const prefix = search.value;
    const reply = await requestText("kv/list", JSON.stringify({ prefix, after, limit: PAGE_SIZE }), pageSignal);
    const entries = children(member(reply, "entries") ?? "[]").map(readEntry);
    shown = new Map(entries.map((entry) => [entry.key, entry]));
    const none = prefix
      ? emptyState("No key matches", "No key that you may read starts with that.")
      : emptyState(
          "No keys",
          "Keys hold versioned JSON that clients can watch and wait on.",
          "caddis kv set config/mode '\"eco\"'",
        );
    table.show(entries, none);
    return member(reply, "more") === "true" ? entries.at(-1)?.key : undefined;
  });
  search.oninput = () => pager.rewind();
  const create = button(
    "New key",
    () => edit({ key: search.value, exists: false, version: 0, source: "" }, pager),
    "primary",
  );
  return [heading("Keys", search, create), pager.notice.element, el("div", "card", table.element), pager.element];
}

/** @param {Entry} entry */
function lifetime({ owner, expiresAt }) {
  if (owner !== undefined) return badge(`held by ${line(owner, 40)}`, "plain");
  return expiresAt ? badge(`until ${time(expiresAt).slice(0, -4)}`, "warn") : el("span", "muted", "permanent");
}

/**
 * @param {Entry} entry
 * @param {Pager} pager
 */
function edit(entry, pager) {
  const key = input({ value: entry.key, required: true, readOnly: entry.exists, className: "mono" });
  const value = el("textarea", {
    value: indent(entry.source),
    rows: 10,
    spellcheck: false,
    required: true,
    autofocus: entry.exists,
  });
  const theirs = el("div");
  let expected = entry;
  const hint =
    (entry.owner ?? entry.expiresAt) ? "Saving makes this key permanent." : 'Any JSON. Text needs quotes: "like this".';
  dialog(
    entry.exists ? `Edit version ${entry.version}` : "New key",
    [field("Key", key), field("Value", value, hint), theirs],
    {
      label: "Save",
      async run() {
        // Only one whole JSON value may be spliced into the request.
        JSON.parse(value.value);
        const ifVersion = expected.key === key.value ? expected.version : 0;
        const body = `{"key":${JSON.stringify(key.value)},"ifVersion":${ifVersion},"value":${value.value}}`;
        try {
          toast(`Saved as version ${readEntry(await requestText("kv/set", body)).version}.`);
          pager.refresh();
        } catch (error) {
          if (!hasCode(error, "conflict")) throw error;
          expected = await fetchEntry(key.value);
          const current = el("pre", { tabIndex: 0 }, expected.exists ? indent(expected.source) : "(deleted)");
          theirs.replaceChildren(el("p", {}, `Version ${expected.version}, as it is now:`), current);
          throw new Error(
            "Someone else has written this key, so nothing was saved. Save again to replace their value.",
          );
        }
      },
    },
  );
}

/**
 * @param {Entry} entry
 * @param {Pager} pager
 */
function remove({ key, version }, pager) {
  dialog(`Delete ${line(key)}?`, [el("p", {}, `It is deleted only if it is still at version ${version}.`)], {
    label: "Delete",
    danger: true,
    async run() {
      await request("kv/delete", { key, ifVersion: version });
      pager.refresh();
    },
  });
}
