// The clients page: every session, and how far behind it is.

import { absentOn, request } from "./api.js";
import { badge, el, emptyState, heading, muted } from "./dom.js";
import { count, line } from "./format.js";
import { behindColumns, notKnownHere } from "./owed.js";
import { pager, Table } from "./table.js";
import { link } from "./view.js";

/** @import {Session} from "./replies.js" */

const PAGE_SIZE = 50;
const LISTED_SUBSCRIPTIONS = 3;

/** @param {Session} session */
export const presence = ({ online }) => (online ? badge("online", "good") : badge("offline", "plain"));

/** @param {import("./view.js").View} view */
export function clientsPage(view) {
  /** @type {Table<Session>} */
  const table = new Table("Clients", ({ clientId }) => clientId, [
    { title: "Client id", className: "name", cell: ({ clientId: id }) => link(line(id), "client", { id }) },
    { title: "State", className: "tight", cell: presence },
    { title: "User", className: "user", cell: ({ user }) => (user === null ? muted("–") : line(user)) },
    { title: "Subscriptions", className: "long", cell: subscriptions },
    ...behindColumns(behind),
    { title: "Dropped", className: "number", cell: droppedBy },
  ]);
  const pages = pager(view, table, {
    settings: ["search", "state"],
    async load(after, signal) {
      const online = { online: true, offline: false }[view.get("state")];
      const fields = { search: view.get("search") || undefined, online, after, limit: PAGE_SIZE };
      const { sessions, more } = await request("session/list", fields, signal);
      return { items: sessions, more };
    },
    async lookUp(session, signal) {
      if (session.partial || isUpToDate(session)) return;
      const found = await request("session/get", { clientId: session.clientId }, signal).catch(absentOn("not-found"));
      Object.assign(session, found?.session);
    },
    name: ({ clientId }) => clientId,
    empty: () => whyEmpty(view),
  });
  const states = view.choice("State", "state", { All: "", Online: "online", Offline: "offline" });
  const legend =
    "Pending is what a client's subscriptions have yet to acknowledge, its groups' messages included. Lag is the age of the oldest.";
  return [
    heading("Clients", states, view.searchBox("Search clients", "Any part of an id or a user")),
    el("div", "card", table.element),
    muted(legend),
    pages,
  ];
}

/** @param {import("./view.js").View} view */
function whyEmpty(view) {
  const id = view.get("search");
  if (!id && !view.get("state")) {
    return emptyState(
      "No clients",
      "Connected clients, and durable sessions that are away, appear here.",
      "caddis sub '#'",
    );
  }
  const empty = emptyState(
    "No client matches",
    "A client that was refused, or has left no session, still has its events.",
  );
  if (id) empty.append(link(`Events of ${line(id)}`, "client", { id }));
  return empty;
}

/**
 * Whether it is plain from the list alone that nothing is pending.
 * @param {Session} session
 */
function isUpToDate({ backlog, subscriptions: all }) {
  return backlog === 0 && all.every(({ filter, cursor }) => cursor === null && !filter.startsWith("$share/"));
}

/** @param {Session} session */
function behind(session) {
  const all = session.subscriptions;
  if (session.partial) return { partial: true };
  if (!isUpToDate(session) && all.some(({ pending }) => pending === undefined)) return {};
  return {
    pending: all.reduce((sum, { pending = 0 }) => sum + pending, 0),
    lag: all.reduce((most, { lag = 0 }) => Math.max(most, lag), 0),
  };
}

/** @param {Session} session */
function droppedBy({ dropped, partial }) {
  if (partial) return notKnownHere();
  return dropped ? badge(count(dropped), "bad") : "0";
}

/** @param {Session} session */
function subscriptions({ clientId: id, subscriptions: all }) {
  if (all.length === 0) return muted("none");
  const listed = all.slice(0, LISTED_SUBSCRIPTIONS).map(({ filter }) => el("div", {}, el("code", {}, line(filter))));
  const rest = all.length - listed.length;
  return el("div", {}, ...listed, rest > 0 ? link(`and ${count(rest)} more`, "client", { id }) : "");
}
