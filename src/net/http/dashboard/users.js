// The users page: the users and roles that the broker stores. Those of the password file are not among them.

import { absentOn, request } from "./api.js";
import { confirmation, dialog, keepOpen, primary } from "./dialog.js";
import { badge, button, checkField, el, emptyState, field, heading, input, muted, select } from "./dom.js";
import { full } from "./format.js";
import { RulesEditor, rulesSummary } from "./rules.js";
import { actions, pager, rowButton, Table } from "./table.js";

/** @import {Role, User} from "./replies.js" */

const PAGE_SIZE = 100;

/** @param {import("./view.js").View} view */
export function usersPage(view) {
  const [content, create] = [el("div", "stack"), button("", () => {}, "primary")];
  view.follow(["show"], (signal) => {
    const show = view.get("show");
    const isRoles = show === "roles";
    create.textContent = isRoles ? "New role" : "New user";
    create.onclick = () => (isRoles ? editRole() : editUser());
    content.replaceChildren(...(isRoles ? roles : show === "tombstones" ? tombstones : users)(view, signal));
  });
  const tabs = view.choice("Show", "show", { Users: "", Roles: "roles", Tombstones: "tombstones" });
  return [heading("Users and roles", tabs, view.searchBox("Search names", "Any part of a name"), create), content];
}

/**
 * @param {import("./view.js").View} view
 * @param {string | undefined} after
 */
const query = (view, after) => ({ search: view.get("search") || undefined, after, limit: PAGE_SIZE });

/**
 * @param {import("./view.js").View} view
 * @param {AbortSignal} until
 */
function users(view, until) {
  /** @type {Table<User>} */
  const table = new Table("Users", ({ name }) => name, [
    { title: "User", className: "name", cell: ({ name }) => full(name) },
    { title: "State", className: "tight", cell: state },
    { title: "Roles", className: "user", cell: (user) => full(user.roles.join(", ")) || muted("none") },
    { title: "Rules", className: "long", cell: ({ acl }) => rulesSummary(acl) },
    actions((user) => [rowButton(user, "Edit", editUser), rowButton(user, "Delete", removeUser, "danger")]),
  ]);
  /** @type {Parameters<typeof pager<User>>[2]} */
  const list = {
    settings: ["search"],
    async load(after, signal) {
      const { users: items, more } = await request("user/list", query(view, after), signal);
      return { items, more };
    },
    name: ({ name }) => name,
    empty: () =>
      view.get("search")
        ? emptyState("No user matches", "No stored user's name contains that.")
        : emptyState("No stored users", "A user that is added here can connect at once, on every node."),
  };
  const legend = "Users of the password file are not listed. A user's own rules come before its roles'.";
  return [el("div", "card", table.element), muted(legend), pager(view, table, list, until)];
}

/**
 * @param {import("./view.js").View} view
 * @param {AbortSignal} until
 */
function tombstones(view, until) {
  /** @type {Table<User>} */
  const table = new Table("Tombstones", ({ name }) => name, [
    { title: "Deleted user", className: "name", cell: ({ name }) => full(name) },
  ]);
  /** @type {Parameters<typeof pager<User>>[2]} */
  const list = {
    settings: ["search"],
    async load(after, signal) {
      const { users: items, more } = await request("user/list", { ...query(view, after), deleted: true }, signal);
      return { items, more };
    },
    name: ({ name }) => name,
    empty: () =>
      view.get("search")
        ? emptyState("No tombstone matches", "No tombstone's name contains that.")
        : emptyState("No tombstones", "No deleted user's name is shut out."),
  };
  const legend = "Nobody can log in under these names, by any means, until a new user is given the name.";
  return [el("div", "card", table.element), muted(legend), pager(view, table, list, until)];
}

/**
 * @param {import("./view.js").View} view
 * @param {AbortSignal} until
 */
function roles(view, until) {
  /** @type {Table<Role>} */
  const table = new Table("Roles", ({ name }) => name, [
    { title: "Role", className: "name", cell: ({ name }) => full(name) },
    { title: "Rules", className: "long", cell: ({ acl }) => rulesSummary(acl) },
    actions((role) => [rowButton(role, "Edit", editRole), rowButton(role, "Delete", removeRole, "danger")]),
  ]);
  /** @type {Parameters<typeof pager<Role>>[2]} */
  const list = {
    settings: ["search"],
    async load(after, signal) {
      const { roles: items, more } = await request("role/list", query(view, after), signal);
      return { items, more };
    },
    name: ({ name }) => name,
    empty: () =>
      view.get("search")
        ? emptyState("No role matches", "No role's name contains that.")
        : emptyState("No roles", "A role is a list of rules that many users can share."),
  };
  return [el("div", "card", table.element), pager(view, table, list, until)];
}

/** @param {User} user */
function state({ disabled, admin, hasPassword }) {
  const marks = [admin ? badge("admin", "warn") : "", hasPassword ? "" : badge("no password", "plain")];
  return el("div", "badges", disabled ? badge("disabled", "bad") : badge("enabled", "good"), ...marks);
}

/**
 * The fields that the user has changed. Users and roles have no versions, so this is what keeps a save from undoing
 * someone else's: it leaves out all other fields, and throws once if one of these has been changed meanwhile.
 * @template {object} Item
 * @param {Item | undefined} opened undefined for a new one
 * @param {HTMLButtonElement} submit
 */
function changesTo(opened, submit) {
  let known = opened;
  /** @type {(a: Partial<Item> | undefined, b: Partial<Item> | undefined, name: string) => boolean} */
  const differ = (a, b, name) =>
    JSON.stringify(Reflect.get(a ?? {}, name)) !== JSON.stringify(Reflect.get(b ?? {}, name));
  return (/** @type {Partial<Item>} */ edited, /** @type {Item | undefined} */ now) => {
    const names = Object.keys(edited).filter((name) => !now || differ(opened, edited, name));
    const [before, clashes] = [known, names.filter((name) => differ(known, now, name))];
    known = now;
    if (!before !== !now || clashes.length > 0) {
      submit.textContent = "Save anyway";
      const words = clashes.map((name) => ({ acl: "rules", admin: "admin right", disabled: "state" })[name] ?? name);
      const what = !now ? "deleted this" : before ? `changed its ${words.join(" and ")}` : "taken this name";
      throw new Error(`Nothing was saved: someone else has ${what}. Saving again overrules them.`);
    }
    return Object.fromEntries(names.map((name) => [name, Reflect.get(edited, name)]));
  };
}

/** @param {User} [old] */
function editUser(old) {
  const name = input({ value: old?.name ?? "", required: true, readOnly: old !== undefined });
  const [keep, generate, type] = [old?.hasPassword ? "Keep it" : "None", "Generate one", "Type one"];
  const kind = select([keep, generate, type], old ? keep : generate);
  const password = input({ type: "password", autocomplete: "new-password" });
  const typed = Object.assign(field("New password", password), { hidden: true });
  kind.onchange = () => (typed.hidden = !(password.required = kind.value === type));
  const roleNames = el("textarea", { value: old?.roles.join("\n") ?? "", rows: 2, spellcheck: false });
  const [admin, disabled] = [old?.admin, old?.disabled].map((checked = false) => input({ type: "checkbox", checked }));
  const [rules, submit] = [new RulesEditor(old?.acl ?? []), primary("Save")];
  const changes = changesTo(old, submit);
  const content = [
    el("div", "pair", field("Name", name), field("Password", kind)),
    typed,
    field("Roles", roleNames, "One on each line."),
    rules.element,
    el("div", "options", checkField("Admin", admin), checkField("Disabled", disabled)),
  ];
  dialog(old ? `Edit ${full(old.name)}` : "New user", content, {
    submit,
    async run(write, signal) {
      const now = await request("user/get", { name: name.value }, signal).catch(absentOn("not-found"));
      const listed = roleNames.value.split("\n").flatMap((role) => role.trim() || []);
      const reply = await write("user/set", {
        name: name.value,
        ...changes({ acl: rules.value, roles: listed, admin: admin.checked, disabled: disabled.checked }, now?.user),
        password: kind.value === type ? password.value : undefined,
        generatePassword: kind.value === generate || undefined,
      });
      if (reply.password) showPassword(name.value, reply.password);
      return "The user is saved.";
    },
  });
}

/**
 * @param {string} name
 * @param {string} password
 */
function showPassword(name, password) {
  const box = input({ value: password, readOnly: true, className: "mono", onfocus: () => box.select() });
  dialog(`The password of ${full(name)}`, [field("Password", box, "Copy it now. It is never shown again.")]);
  // Admins who change their own password are signed out at once, and this is its only copy.
  keepOpen(box);
}

/** @param {Role} [old] */
function editRole(old) {
  const name = input({ value: old?.name ?? "", required: true, readOnly: old !== undefined });
  const [rules, submit] = [new RulesEditor(old?.acl ?? []), primary("Save")];
  const changes = changesTo(old, submit);
  dialog(old ? `Edit the role ${full(old.name)}` : "New role", [field("Name", name), rules.element], {
    submit,
    async run(write, signal) {
      const { roles: alike } = await request("role/list", { search: name.value, limit: 10_000 }, signal);
      const changed = changes(
        { acl: rules.value },
        alike.find((role) => role.name === name.value),
      );
      if (!changed.acl) return "Nothing was changed.";
      await write("role/set", { name: name.value, ...changed });
      return "The role is saved.";
    },
  });
}

/** @param {User} user */
function removeUser({ name }) {
  const consequence = "Its connections are closed, and its sessions end with all that they are owed.";
  confirmation(`Delete ${full(name)}?`, consequence, "Delete", async (write) => {
    const { deleted } = await write("user/delete", { name });
    return deleted ? "The user is deleted." : "The user had already gone.";
  });
}

/** @param {Role} role */
function removeRole({ name, acl }) {
  const consequence = acl.some(({ permission }) => permission === "deny")
    ? "It has deny rules, so it is deleted only if no user has it."
    : "Its users lose what it allows.";
  confirmation(`Delete the role ${full(name)}?`, consequence, "Delete", async (write) => {
    const { deleted } = await write("role/delete", { name });
    return deleted ? "The role is deleted." : "The role had already gone.";
  });
}
