// The clients page: every session, how far behind it is, and the means to rewind or end it.

import { hasCode, request } from "./api.js";
import { badge, button, dialog, el, emptyState, field, heading, input, toast } from "./dom.js";
import { count, line } from "./format.js";
import { readPosition } from "./messages.js";
import { Pager, Table } from "./table.js";

/** @typedef {import("./api.js").Session} Session */

const PAGE_SIZE = 100;
const LISTED_SUBSCRIPTIONS = 3;

/** @param {AbortSignal} signal */
export function clientsPage(signal) {
  const search = input({ type: "search", ariaLabel: "Client id prefix", placeholder: "Client id starts with…" });
  let head = 0;

  /** @type {Table<Session>} */
  const table = new Table("Clients", ({ clientId }) => clientId, [
    { title: "Client id", className: "name", cell: ({ clientId }) => line(clientId) },
    { title: "State", cell: ({ online }) => (online ? badge("online", "good") : badge("offline", "plain")) },
    { title: "Subscriptions", className: "wide", cell: subscriptions },
    { title: "Backlog", className: "number", cell: ({ backlog }) => count(backlog) },
    { title: "Lag", className: "number", cell: (session) => lag(session, head) },
    { title: "Dropped", className: "number", cell: ({ dropped }) => (dropped ? badge(count(dropped), "warn") : "0") },
    {
      title: "Actions",
      className: "actions",
      cell: ({ clientId }) =>
        el(
          "span",
          {},
          button("Seek", () => void seek(clientId, pager)),
          button("Delete", () => remove(clientId, pager), "danger"),
        ),
    },
  ]);

  const pager = new Pager(signal, async (after, pageSignal) => {
    const prefix = search.value;
    try {
      // In this order, messages that come in between do not show as lag.
      head = (await request("history/info", {}, pageSignal)).next;
      const { sessions, more } = await list(prefix, after, pageSignal);
      const none = prefix
        ? emptyState("No client matches", "No session's client id starts with that.")
        : emptyState(
            "No clients",
            "Connected clients, and durable sessions that are away, appear here.",
            "caddis sub '#'",
          );
      table.show(sessions, none);
      return more ? sessions.at(-1)?.clientId : undefined;
    } catch (error) {
      if (!hasCode(error, "forbidden")) throw error;
      table.show(
        [],
        emptyState("For admins only", "Sign in as a user who is listed under admins in the [auth] table."),
      );
      return undefined;
    }
  });
  search.oninput = () => pager.rewind();
  const legend =
    "Backlog is the QoS 1 and 2 messages owed. Lag is how many offsets the slowest replay cursor is behind the log.";
  return [
    heading("Clients", search),
    pager.notice.element,
    el("div", "card", table.element),
    pager.element,
    el("p", "muted", legend),
  ];
}

/**
 * A page of the sessions whose ids start with a prefix. They follow the prefix itself in id order.
 * @param {string} prefix
 * @param {string | undefined} after
 * @param {AbortSignal} signal
 */
async function list(prefix, after, signal) {
  const page = await request("session/list", { after: after ?? (prefix || undefined), limit: PAGE_SIZE }, signal);
  const sessions = page.sessions.filter(({ clientId }) => clientId.startsWith(prefix));
  const more = page.more && sessions.length === page.sessions.length;
  if (prefix && after === undefined) {
    try {
      sessions.unshift((await request("session/get", { clientId: prefix }, signal)).session);
    } catch (error) {
      if (!hasCode(error, "not-found")) throw error;
    }
  }
  return { sessions, more };
}

/** @param {import("./api.js").Subscription} subscription */
function describe({ filter, qos, cursor }) {
  const position = typeof cursor === "number" ? ` · at ${cursor}` : "";
  return el("div", "subscription", el("code", {}, line(filter)), el("span", "muted", ` QoS ${qos}${position}`));
}

/** @param {Session} session */
function subscriptions({ clientId, subscriptions: all }) {
  if (all.length === 0) return el("span", "muted", "none");
  const listed = el("div", {}, ...all.slice(0, LISTED_SUBSCRIPTIONS).map(describe));
  const showAll = () => dialog(`Subscriptions of ${line(clientId)}`, [el("div", "scrolls", ...all.map(describe))]);
  if (all.length > LISTED_SUBSCRIPTIONS) listed.append(button(`All ${count(all.length)}`, showAll, "text link"));
  return listed;
}

/**
 * @param {Session} session
 * @param {number} head the log's next offset
 */
function lag(session, head) {
  const slowest = session.subscriptions.reduce((least, { cursor }) => Math.min(least, cursor ?? Infinity), Infinity);
  return slowest === Infinity ? "–" : count(Math.max(0, head - slowest));
}

/**
 * @param {string} clientId
 * @param {Pager} pager
 */
async function seek(clientId, pager) {
  const found = await request("session/get", { clientId }).catch((error) => pager.notice.fail(error));
  if (!found) return;
  const known = found.session.subscriptions;
  const filter = input({ value: known[0]?.filter ?? "", required: true, className: "mono" });
  filter.setAttribute("list", "filters");
  const filters = el("datalist", { id: "filters" }, ...known.map((each) => el("option", { value: each.filter })));
  const from = input({ value: "15m", required: true, className: "mono" });
  const positions =
    "earliest, latest, an offset, a time, 15m or last-50. The client receives everything from there on.";
  dialog(`Seek ${line(clientId)}`, [field("Filter", filter), filters, field("From", from, positions)], {
    label: "Seek",
    async run() {
      const qos = known.find((each) => each.filter === filter.value)?.qos;
      await request("session/seek", { clientId, filter: filter.value, from: readPosition(from.value), qos });
      toast("The cursor has moved.");
      pager.refresh();
    },
  });
}

/**
 * @param {string} clientId
 * @param {Pager} pager
 */
function remove(clientId, pager) {
  const warning = el(
    "p",
    {},
    "The client is disconnected. Its subscriptions and the messages owed to it are discarded.",
  );
  dialog(`Delete the session of ${line(clientId)}?`, [warning], {
    label: "Delete",
    danger: true,
    async run() {
      await request("session/delete", { clientId });
      pager.refresh();
    },
  });
}
