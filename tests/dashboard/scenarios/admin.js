// Clients, groups, bridges, users and tokens.

import assert from "node:assert/strict";
import { createHmac } from "node:crypto";
import { once } from "node:events";
import { createServer } from "node:net";
import { eventually, series } from "../broker.js";
import { scenario, WITH_USERS } from "../scenario.js";

const jobs = (/** @type {number} */ length) =>
  series(length, (number) => ({ topic: "jobs/1", payload: String(number) }));

scenario("what is pending is counted in messages, after a crash and in a group", {}, async (tab, broker) => {
  await broker.subscriber("Sensor-1337", "jobs/#", "--durable", "--from", "latest");
  await broker.subscriber("member", "$share/g/work", "--durable");
  await broker.kill();
  await broker.start();
  await broker.publish(jobs(25));
  await broker.publish(series(60, () => ({ topic: "work", payload: "" })));
  await tab.visit("overview");
  await tab.see(/^Subscriptions 2 at least \d+ pending/, ".tiles .card");
  await tab.press("Sensor-1337", ".behind");
  await tab.seeAll("main.client td[data-title=Pending]", ["25"]);
  await tab.press("Clients");
  await tab.seeAll("td:is(.name, [data-title=Pending])", ["Sensor-1337", "25", "member", "60"]);
  await tab.fill("Search clients", "sOR-13");
  await tab.seeAll("td.name", ["Sensor-1337"]);

  await tab.visit("client", { id: "member" });
  await tab.press("Seek");
  await tab.see("This moves the whole group", "dialog");
  await tab.enter("From", "latest");
  await tab.seeAll("td[data-title=Pending]", ["0"]);
});

scenario("one client is traced, rewound, disconnected and deleted", {}, async (tab, broker) => {
  await broker.publish(jobs(1));
  const worker = await broker.subscriber("site/1#a", "jobs/#", "--durable");
  await tab.visit("client", { id: "site/1#a" });
  await tab.see(/Address 127\.0\.0\.1:\d+ Protocol MQTT 5/, ".facts");
  await tab.press("Trace");
  await tab.see("Waiting for packets");
  await tab.press("Seek");
  await tab.enter("From", "earliest");
  assert.equal(await worker.line(), "0");
  await tab.see(/to it PUBLISH .*topic="jobs\/1"/, "tr");
  await tab.press("Disconnect");
  await tab.press("Disconnect");
  await tab.see(/disconnected .*kicked/, "[aria-label='Recent events'] tr");

  await worker.end();
  await tab.press("Seek");
  await broker.request("session/delete", { clientId: "site/1#a" });
  await (await broker.subscriber("site/1#a", "other", "--durable")).end();
  await tab.press("Seek");
  await tab.see("no longer has this subscription", "dialog .notice");
  await tab.press("Cancel");
  await tab.press("Delete session");
  await tab.press("Delete");
  await tab.see("no session", ".title");
});

scenario("a group is made, shows its lag and its dead letters, and is deleted", {}, async (tab, broker) => {
  await tab.visit("groups");
  await tab.press("New group");
  await tab.fill("Name", "billing");
  await tab.fill("Filter", "jobs/#");
  await tab.enter("Deliveries at most", "2");
  await tab.seeToast("The group is created");
  await broker.publish(jobs(3));
  await tab.see(/^billing jobs\/# 2 deliveries at most none 3 \d+ s 0 /, "tr");
  for (const attempt of ["1", "2"]) {
    const failing = broker.command("sub", "$share/billing/jobs/#", "--exec", "exit 1", "-i", attempt);
    assert.equal(await failing.line(), undefined);
    // The message goes to the next member only once the broker knows that this one has left.
    await eventually(async () => assert.equal((await broker.request("group/list")).groups[0].members, 0));
  }
  await tab.press("1", "td[data-title='Dead letters']");
  await tab.seeAll("td:is(.topic, .wide)", ["$dead/group/billing/jobs/1", "0"]);
  await tab.visit("groups");
  await tab.press("Delete");
  await tab.press("Delete");
  await tab.see("No groups");
});

/** A peer that hangs up on everyone. */
const peer = createServer((socket) => socket.destroy()).unref();
await once(peer.listen(0, "127.0.0.1"), "listening");
const { port } = /** @type {import("node:net").AddressInfo} */ (peer.address());
const BRIDGE = `[[bridge]]\nname = "cloud"\nurl = "mqtt://127.0.0.1:${port}"\nout = [{ filter = "jobs/#" }]`;

scenario(
  "a bridge that is down shows why and what it is owed, and is named as furthest behind",
  { files: { "caddis.toml": BRIDGE } },
  async (tab, broker) => {
    await broker.publish(jobs(4));
    await tab.visit("overview");
    await tab.see("jobs/#", ".trees");
    // A link that was replaced whenever the lag beside it changed would lose a click in progress.
    await tab.see("cloud", ".behind a");
    const link = await tab.page.$(".behind a");
    const [lag] = await tab.texts(".behind .figure");
    await eventually(async () => assert.notDeepEqual(await tab.texts(".behind .figure"), [lag]));
    assert.ok(await link?.evaluate((each) => each.isConnected));
    await tab.press("cloud", ".behind");
    await tab.see(/^cloud down .+ 4 \d+ s 0 0 0 /, "tr");
    await tab.press("Delete");
    await tab.press("Delete");
    await tab.see("The broker says", "dialog .notice");
    await tab.press("Cancel");
    await tab.press("Seek");
    await tab.enter("From", "last-1");
    await tab.seeAll("td[data-title=Pending]", ["1"]);
  },
);

scenario(
  "roles and users are made and edited, without undoing someone else's change",
  WITH_USERS,
  async (tab, broker) => {
    await tab.visit("users", { show: "roles" });
    await tab.signIn("ops", "secret");
    await tab.press("New role");
    await tab.fill("Name", "device");
    await tab.press("Add a rule");
    await tab.enter("Topic", "devices/${username}/#");
    await tab.see("device allow all devices/${username}/#", "tr");

    await tab.press("Users", "main");
    await tab.press("New user");
    await tab.fill("Roles", "device\n");
    await tab.enter("Name", "d1");
    await tab.see("never shown again", "dialog");
    const headers = { Authorization: `Basic ${btoa(`d1:${await tab.value("dialog input")}`)}` };
    const body = '{"topic":"devices/d1/x","payload":""}';
    assert.equal((await fetch(`${broker.urls.http}/v1/publish`, { method: "POST", headers, body })).status, 200);
    await tab.press("Close");

    await tab.press("Edit");
    await tab.press("Add a rule");
    await tab.fill("Topic", "mine");
    const acl = [{ permission: "deny", action: "all", topic: "theirs" }];
    await broker.request("user/set", { name: "d1", acl, disabled: true });
    await tab.press("Save");
    await tab.see("Nothing was saved: someone else has changed its rules", "dialog .notice");
    await tab.press("Save anyway");
    await tab.see("d1 disabled device allow all mine", "tr");
  },
);

scenario("a deletion widens nobody's rights, and shows whom it shuts out", WITH_USERS, async (tab, broker) => {
  await broker.request("role/set", { name: "guest", acl: [{ permission: "deny", action: "all", topic: "hers" }] });
  await broker.request("user/set", { name: "ann", roles: ["guest"] });
  await tab.visit("users", { show: "roles" });
  await tab.signIn("ops", "secret");
  await tab.press("Delete");
  await tab.press("Delete", "dialog");
  await tab.see('1 user has the role "guest"', "dialog .notice");
  await tab.press("Cancel");

  await broker.request("user/delete", { name: "ann" });
  await tab.press("Tombstones", "main");
  await tab.seeAll("td[data-title='Deleted user']", ["ann"]);
});

scenario(
  "an admin who generates their own password can still read it once signed out",
  WITH_USERS,
  async (tab, broker) => {
    await broker.request("user/set", { name: "root", password: "the old one", admin: true });
    await tab.visit("users");
    await tab.signIn("root", "the old one");
    await tab.press("Edit");
    await tab.fill("Password", "Generate one");
    await tab.press("Save");
    await tab.see("You were signed out", ".sign-in");
    await tab.see("never shown again", "dialog");
    const password = await tab.value("dialog input");
    await tab.press("Close");
    await tab.seeAll("dialog", []);
    await tab.signIn("root", password);
    await tab.see("root", ".account");
  },
);

const SECRET = "a secret of at least thirty-two bytes";
const WITH_TOKENS = {
  passwords: WITH_USERS.passwords,
  files: {
    ...WITH_USERS.files,
    "caddis.toml": `${WITH_USERS.files["caddis.toml"]}[auth.jwt]\nsecret_file = "secret"\n[history]\ntopics = []`,
    secret: SECRET,
  },
};

scenario("a token signs in, for requests and for live messages", WITH_TOKENS, async (tab, broker) => {
  const acl = [{ permission: "allow", action: "subscribe", topic: "t" }];
  const parts = [{ alg: "HS256" }, { sub: "app", exp: Math.floor(Date.now() / 1000) + 600, acl }];
  const signed = parts.map((part) => Buffer.from(JSON.stringify(part)).toString("base64url")).join(".");
  await tab.visit("topics", { filter: "t" });
  await tab.press("Use a token");
  await tab.enter("Token", `${signed}.${createHmac("sha256", SECRET).update(signed).digest("base64url")}`);
  await tab.see("app", ".account");
  await tab.see("Not in history");
  await broker.publish([{ topic: "t", payload: "live" }]);
  await tab.seeAll("td.wide", ["live"]);
  await tab.press("Sign out");
  await tab.see("Sign in to the broker");
});
