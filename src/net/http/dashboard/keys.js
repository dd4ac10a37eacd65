// The keys page. Every change names a version that has been on screen, so nobody's write is overwritten unseen, and a key
// keeps its owner or its expiry unless the user says otherwise.

import { hasCode, requestText } from "./api.js";
import { danger, dialog, primary } from "./dialog.js";
import { badge, button, checkField, el, emptyState, explain, field, heading, input, muted } from "./dom.js";
import { full, line, timeToSecond } from "./format.js";
import { children, indent, member, mergePatch } from "./json.js";
import { actions, pager, rowButton, Table } from "./table.js";
import { link } from "./view.js";

/** @typedef {import("./replies.js").Entry & {source: string}} Entry with its value as JSON text */

const PAGE_SIZE = 100;
/** How often a save that is to replace others' writes races them. */
const MAX_RACES = 10;
const SHOWN_CHARACTERS = 32_768;

/**
 * @param {string} json
 * @returns {Entry}
 */
function readEntry(json) {
  return { ...JSON.parse(json), source: member(json, "value") ?? "" };
}

/**
 * @param {string} key
 * @param {AbortSignal} signal
 */
async function fetchEntry(key, signal) {
  return readEntry(await requestText("kv/get", { key }, signal));
}

/** @param {import("./view.js").View} view */
export function keysPage(view) {
  /** @type {Table<Entry>} */
  const table = new Table("Keys", ({ key }) => key, [
    { title: "Key", className: "name", cell: ({ key }) => full(key) },
    { title: "Value", className: "wide", cell: ({ source }) => el("code", {}, line(source)) },
    { title: "Version", className: "number", cell: ({ version }) => String(version) },
    { title: "Lifetime", className: "tight", cell: lifetime },
    actions((entry) => [
      link("History", "topics", { filter: `$kv/${entry.key}` }),
      rowButton(entry, "Edit", edit),
      rowButton(entry, "Delete", remove, "danger"),
    ]),
  ]);
  const pages = pager(view, table, {
    settings: ["search"],
    async load(after, signal) {
      const reply = await requestText("kv/list", { prefix: view.get("search"), after, limit: PAGE_SIZE }, signal);
      return { items: children(member(reply, "entries") ?? "[]").map(readEntry), more: JSON.parse(reply).more };
    },
    name: ({ key }) => key,
    empty: () =>
      view.get("search")
        ? emptyState("No key matches", "No key that you may read starts with that.")
        : emptyState(
            "No keys",
            "Keys hold versioned JSON that clients can watch and wait on.",
            "caddis kv set config/mode '\"eco\"'",
          ),
  });
  const create = button(
    "New key",
    () => edit({ key: view.get("search"), exists: false, version: 0, source: "" }),
    "primary",
  );
  return [
    heading("Keys", view.searchBox("Key prefix", "Key starts with…"), create),
    el("div", "card", table.element),
    pages,
  ];
}

/** @param {Entry} entry */
function lifetime({ owner, expiresAt }) {
  if (owner !== undefined) return badge(`held by ${line(owner, 40)}`, "plain");
  return expiresAt ? badge(`until ${timeToSecond(expiresAt)}`, "warn") : muted("permanent");
}

/** @param {Entry} entry */
const isPermanent = ({ owner, expiresAt }) => owner === undefined && expiresAt === undefined;

/**
 * Whether a key has gone, come, or changed the kind of its lifetime or its owner.
 * @param {Entry} a
 * @param {Entry} b
 */
const differInLife = (a, b) => a.exists !== b.exists || a.owner !== b.owner || isPermanent(a) !== isPermanent(b);

/**
 * What someone else has made of a key.
 * @param {HTMLElement} place
 * @param {Entry} entry
 */
function showTheirs(place, entry) {
  const source = indent(entry.source);
  const value = el(
    "pre",
    { tabIndex: 0 },
    source.slice(0, SHOWN_CHARACTERS),
    source.length > SHOWN_CHARACTERS ? "…" : "",
  );
  const title = entry.exists
    ? [`Their value, version ${entry.version} `, lifetime(entry)]
    : ["The key has been deleted."];
  place.replaceChildren(el("p", {}, ...title), entry.exists ? value : "");
  place.scrollIntoView({ block: "nearest" });
}

/**
 * The op and the value that turn an entry's value into another.
 * @param {Entry} entry
 * @param {string} value
 * @param {boolean} keepsLifetime
 * @returns {["kv/set" | "kv/merge", string]}
 */
function change(entry, value, keepsLifetime) {
  if (!keepsLifetime) return ["kv/set", value];
  if (!entry.exists) throw new Error("Nothing was saved: the key has ended. It can come back only as a permanent key.");
  // Only a merge leaves the owner and the expiry as they are.
  const patch = mergePatch(entry.source, value);
  if (patch !== undefined) return ["kv/merge", patch];
  throw new Error("Nothing was saved: a member cannot be set to null unless the key is made permanent.");
}

/** @param {Entry} entry */
function edit(entry) {
  const key = input({ value: entry.key, required: true, readOnly: entry.exists, className: "mono" });
  const value = el("textarea", {
    value: indent(entry.source),
    rows: 8,
    spellcheck: false,
    required: true,
    autofocus: entry.exists,
  });
  const permanent = input({ type: "checkbox" });
  const life = el(
    "div",
    { className: "options", hidden: isPermanent(entry) },
    checkField("Make it permanent", permanent),
    lifetime(entry),
  );
  const [theirs, submit] = [el("div", "theirs"), primary("Save")];
  let [expected, isReplacing] = [entry, false];

  const content = [field("Key", key), field("Value", value, 'Any JSON. Text needs quotes: "like this".'), life, theirs];
  dialog(entry.exists ? `Edit version ${entry.version}` : "New key", content, {
    submit,
    async run(write, signal) {
      try {
        // Only one whole JSON value may be spliced into the request.
        JSON.parse(value.value);
      } catch (error) {
        throw new Error(`Nothing was saved: the value is not JSON. ${explain(error)}`);
      }
      if (expected.key !== key.value)
        [expected, isReplacing, life.hidden] = [{ ...entry, key: key.value }, false, true];
      for (let race = 1; ; race += 1) {
        const [op, json] = change(expected, value.value, !life.hidden && !permanent.checked);
        try {
          const saved = await write(
            op,
            `{"key":${JSON.stringify(key.value)},"ifVersion":${expected.version},"value":${json}}`,
          );
          return `Saved as version ${saved.version}.`;
        } catch (error) {
          if (!hasCode(error, "conflict")) throw error;
        }
        const [seen, now] = [expected, await fetchEntry(key.value, signal)];
        expected = now;
        if (isReplacing && !differInLife(seen, now) && race < MAX_RACES) continue;
        // A key that has ended may have been a lock, so it stays one that only the user can make permanent.
        if (now.exists) life.hidden = isPermanent(now);
        life.lastChild?.replaceWith(now.exists ? lifetime(now) : "");
        [isReplacing, permanent.checked, submit.textContent] = [true, false, "Replace theirs"];
        showTheirs(theirs, now);
        throw new Error(`Nothing was saved: someone else has ${now.exists ? "written" : "deleted"} this key.`);
      }
    },
  });
}

/** @param {Entry} entry */
function remove({ key, version }) {
  const [theirs, submit] = [
    el("div", "theirs", `It is deleted only if it is still at version ${version}.`),
    danger("Delete"),
  ];
  /** @type {number | undefined} */
  let ifVersion = version;
  dialog(`Delete ${full(key)}?`, [theirs], {
    submit,
    async run(write, signal) {
      try {
        await write("kv/delete", { key, ifVersion });
      } catch (error) {
        if (!hasCode(error, "conflict")) throw error;
        const now = await fetchEntry(key, signal);
        if (!now.exists) return "The key had already gone.";
        showTheirs(theirs, now);
        [ifVersion, submit.textContent] = [undefined, "Delete any version"];
        throw new Error("Nothing was deleted: someone else has written this key.");
      }
      return "The key is deleted.";
    },
  });
}
