// The page of one client: its connection, its subscriptions, its recent events and a live trace.

import { absentOn, request } from "./api.js";
import { presence } from "./clients.js";
import { confirmation } from "./dialog.js";
import { badge, button, card, el, emptyState, muted, update } from "./dom.js";
import { plainFilter } from "./feed.js";
import { count, full, plural, time, timeToSecond } from "./format.js";
import { Age, poll } from "./freshness.js";
import { seekGroup } from "./groups.js";
import { behindColumns, notKnownHere, seekDialog } from "./owed.js";
import { actions, rowButton, Table } from "./table.js";
import { traceCard } from "./trace.js";
import { link } from "./view.js";

/** @import {ClientEvent, Session, Subscription} from "./replies.js" */

const SHOWN_SUBSCRIPTIONS = 500;

/** @param {import("./view.js").View} view */
export function clientPage(view) {
  const content = el("div", "stack");
  view.follow(["id"], (signal) => {
    const clientId = view.get("id");
    if (!clientId) return location.replace("#clients");
    content.replaceChildren(
      ...sessionParts(clientId, signal),
      eventsCard(clientId, signal),
      traceCard(view, clientId, signal),
    );
  });
  return [content];
}

/**
 * @param {string} clientId
 * @param {AbortSignal} signal
 */
function sessionParts(clientId, signal) {
  const [state, tools, facts, extent, age] = [
    el("span"),
    el("div", "tools"),
    el("dl", "facts card"),
    muted(""),
    new Age(),
  ];
  /** @type {Table<Subscription & {partial?: boolean}>} */
  const table = new Table("Subscriptions", ({ filter }) => filter, [
    {
      title: "Filter",
      className: "long mono",
      cell: ({ filter }) => link(full(filter), "topics", { filter: plainFilter(filter) }),
    },
    { title: "QoS", className: "number", cell: ({ qos }) => String(qos) },
    { title: "Cursor", className: "number", cell: ({ cursor }) => (cursor === null ? muted("–") : String(cursor)) },
    ...behindColumns((/** @type {Subscription} */ subscription) => subscription),
    actions((each) => [rowButton(each, "Seek", ({ filter }) => seek(clientId, filter))]),
  ]);

  const step = async () => {
    const session = (await request("session/get", { clientId }, signal).catch(absentOn("not-found")))?.session;
    const all = session?.subscriptions ?? [];
    update(state, session ? presence(session) : badge("no session", "plain"));
    update(
      tools,
      session?.online ? button("Disconnect", () => disconnect(clientId)) : "",
      session ? button("Delete session", () => remove(clientId), "danger") : "",
    );
    facts.hidden = !session;
    update(facts, ...(session ? factsOf(session) : []));
    const isCut = all.length > SHOWN_SUBSCRIPTIONS;
    update(extent, isCut ? `The ${SHOWN_SUBSCRIPTIONS} furthest behind, of ${count(all.length)}` : "");
    const shown = isCut ? all.toSorted((a, b) => (b.lag ?? 0) - (a.lag ?? 0)).slice(0, SHOWN_SUBSCRIPTIONS) : all;
    const why = session ? "It has subscribed to nothing." : "No session has this client id now.";
    table.show(
      shown.map((each) => ({ ...each, partial: session?.partial })),
      emptyState("No subscriptions", why),
    );
  };
  void poll(signal, step, { age, refused: table.refused });
  const title = el("div", "title", link("Clients", "clients"), el("h1", {}, full(clientId)), state, age.element);
  return [el("header", "heading", title, tools), facts, card("Subscriptions", [extent], table.element)];
}

/** @param {Session} session */
function factsOf(session) {
  const { online, user, address, protocol, keepalive, connectedAt, disconnectedAt, received, sent } = session;
  const since = connectedAt ?? disconnectedAt;
  const facts = {
    User: user === null ? "anonymous" : full(user),
    Address: address,
    Protocol: protocol && `MQTT ${protocol}`,
    Keepalive: keepalive === 0 ? "off" : keepalive && `${keepalive} s`,
    [online ? "Connected" : "Disconnected"]: since && timeToSecond(since),
    "Received from it": typeof received === "number" && plural(received, "message"),
    "Sent to it": typeof sent === "number" && plural(sent, "message"),
    Dropped: session.partial ? notKnownHere() : plural(session.dropped, "message"),
  };
  return Object.entries(facts).map(([name, value]) =>
    el("div", {}, el("dt", "muted", name), el("dd", {}, value || muted("not known"))),
  );
}

/**
 * @param {string} clientId
 * @param {AbortSignal} signal
 */
function eventsCard(clientId, signal) {
  /** @type {Record<string, "good" | "bad">} */
  const tones = { connected: "good", refused: "bad" };
  /** @type {Table<ClientEvent & {number: number}>} */
  const table = new Table("Events", ({ number }) => number, [
    { title: "Time", className: "muted tight", cell: (each) => time(each.time) },
    { title: "Event", className: "tight", cell: ({ event }) => badge(event, tones[event] ?? "plain") },
    { title: "Address", className: "tight", cell: ({ address }) => address ?? "" },
    { title: "User", className: "user", cell: ({ user }) => full(user ?? "") },
    {
      title: "Reason",
      className: "long",
      cell: ({ topic, reason }) =>
        topic ? el("span", {}, el("code", {}, full(topic)), ` ${reason ?? ""}`) : full(reason ?? ""),
    },
  ]);
  const [extent, age] = [muted(""), new Age()];
  const step = async () => {
    const { events, partial } = await request("client/events", { clientId }, signal);
    update(extent, partial ? badge("a node has not answered", "warn") : "");
    const none = partial
      ? emptyState("No events so far", "The node that has not answered may have some.")
      : emptyState("No events", "No CONNECT with this client id has arrived lately.");
    table.show(
      events.map((event, at) => ({ ...event, number: events.length - at })),
      none,
    );
  };
  void poll(signal, step, { age, refused: table.refused });
  return card("Recent events", [age.element, extent], el("div", "scrolls", table.element));
}

/**
 * @param {string} clientId
 * @param {string} filter
 */
function seek(clientId, filter) {
  if (filter.startsWith("$share/")) return seekGroup(filter);
  seekDialog(
    `Seek ${full(filter)}`,
    `${full(clientId)} gets everything from there on.`,
    async (from, write, signal) => {
      // A seek would make the subscription anew.
      const { session } = await request("session/get", { clientId }, signal);
      if (!session.subscriptions.some((each) => each.filter === filter)) {
        throw new Error("The client no longer has this subscription, so nothing was changed.");
      }
      await write("session/seek", { clientId, filter, from });
    },
  );
}

/** @param {string} clientId */
function disconnect(clientId) {
  const consequence = "Its will is published, and it may connect again. A durable session stays.";
  confirmation(`Disconnect ${full(clientId)}?`, consequence, "Disconnect", async (write) => {
    const { disconnected } = await write("session/disconnect", { clientId });
    return disconnected ? "The client is disconnected." : "The client had already left.";
  });
}

/** @param {string} clientId */
function remove(clientId) {
  const consequence = "The client is disconnected. Its subscriptions and the messages owed to it are discarded.";
  confirmation(`Delete the session of ${full(clientId)}?`, consequence, "Delete", async (write) => {
    const { deleted } = await write("session/delete", { clientId });
    return deleted ? "The session is deleted." : "The session had already ended.";
  });
}
