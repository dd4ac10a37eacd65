// What holds for every page: it says when it is not current, the address holds it, and all of it can be reached.

import assert from "node:assert/strict";
import { EventEmitter, once } from "node:events";
import { eventually, inTime, series } from "../broker.js";
import { scenario, WITH_USERS } from "../scenario.js";

const MARKUP = `<img src=x onerror=alert(1)>${"long".repeat(30)}`;
/** A little more than the longest time that the overview draws a line across. */
const GAP_SECONDS = 3.6;

scenario(
  "a frozen broker is said to be so, its outage is not drawn, and a cancelled save is never written",
  {},
  async (tab, broker) => {
    const policy = (await fetch(broker.urls.http)).headers.get("content-security-policy");
    assert.match(policy ?? "", /^default-src 'none'; script-src 'self';/);
    await broker.publish(series(3, (number) => ({ topic: `t/${number}`, payload: "x", retain: true })));
    await tab.visit("overview");
    await tab.see(/^Retained 3 /, ".tiles .card");
    await tab.see("in 0 out 0", ".legend");
    await tab.page.evaluate(() => {
      const { join } = window.uPlot;
      window.uPlot.join = (lines) => Object.assign(window, { drawn: join(lines) }).drawn;
    });
    const drawn = () => tab.page.evaluate(() => /** @type {(number | null)[][]} */ (Reflect.get(window, "drawn")));
    await eventually(async () => assert.ok(await drawn()));

    broker.signal("SIGSTOP");
    await tab.see(/^Not current since .* is not answering/, ".banner");
    await tab.visit("keys");
    await tab.press("New key");
    await tab.fill("Key", "k");
    await tab.fill("Value", "1");
    await tab.press("Save");
    await tab.press("Cancel");
    // The banner may be of an older read than the last sample.
    const lastSample = Number((await drawn())[0].at(-1));
    await eventually(async () => assert.ok(Date.now() / 1000 - lastSample > GAP_SECONDS));
    await tab.visit("overview");
    broker.signal("SIGCONT");

    await tab.seeAll(".light, .banner", ["Connected"]);
    await eventually(async () => assert.ok((await drawn())[1].includes(null)));
    assert.equal((await broker.request("kv/get", { key: "k" })).version, 0);
  },
);

scenario(
  "a write says whether it was not sent or may have happened, and keeps its text",
  { isProxied: true },
  async (tab, broker, proxy) => {
    await tab.visit("topics", { filter: "door" });
    await tab.press("Publish");
    await tab.fill("Payload", "open");
    proxy.treat = () => "refuse";
    await tab.press("Publish");
    await tab.see(/^Nothing was changed.*502/, "dialog footer .notice");
    proxy.treat = (path) => (path === "/v1/publish" ? "lose the reply" : "pass");
    await tab.press("Publish");
    await tab.see("may or may not have happened", "dialog footer .notice");
    await tab.visit("keys");
    await tab.see("No keys");
    assert.equal(await tab.value("dialog textarea"), "open");
    assert.equal((await broker.request("history/read", { filter: "door" })).messages.length, 1);
  },
);

scenario(
  "however late a dialog's close event is, a cancelled save is not sent and a sent one is not hidden",
  { isProxied: true },
  async (tab, broker, proxy) => {
    await tab.visit("keys");
    await tab.page.evaluate(() => addEventListener("close", (event) => event.stopPropagation(), { capture: true }));
    /**
     * Saves a key, and leaves the dialog while the proxy holds back one of the save's requests.
     * @param {string} op
     * @param {() => Promise<void>} leave
     * @param {import("../proxy.js").Treatment} treatment
     */
    const interrupt = async (op, leave, treatment) => {
      await tab.press("New key");
      await tab.fill("Key", "k");
      await tab.fill("Value", "1");
      const form = await tab.page.$("dialog[open] form");
      const hasLeft = new EventEmitter();
      const released = once(hasLeft, "left").then(() => treatment);
      const held = new Promise((resolve) => {
        proxy.treat = (path) => (path === `/v1/${op}` ? (resolve(path), released) : "pass");
      });
      await tab.press("Save");
      await inTime(held, op);
      await leave();
      hasLeft.emit("left");
      await eventually(async () => assert.equal(await form?.evaluate((each) => each.ariaBusy), "false"));
    };
    for (const leave of [() => tab.press("Cancel"), () => tab.keys("Escape")]) {
      await interrupt("broker/status", leave, "pass");
      assert.equal((await broker.request("kv/get", { key: "k" })).version, 0);
    }
    await interrupt("kv/set", () => tab.keys("Escape"), "lose the reply");
    await tab.see("may or may not have happened", "dialog footer .notice");
  },
);

scenario(
  "only the broker signs a user in, and a user who is removed is signed out",
  { ...WITH_USERS, isProxied: true },
  async (tab, broker, proxy) => {
    const acl = [{ permission: "allow", action: "subscribe", topic: "hers" }];
    await broker.request("user/set", { name: "eve", password: "pässword", acl });
    await broker.request("group/set", { group: "secret", filter: "private" });
    await broker.publish(["hers", "private"].map((topic) => ({ topic, payload: "old" })));
    await tab.visit("topics");
    await tab.signIn("eve", "wrong");
    await tab.see("not accepted", ".notice");
    proxy.treat = () => "refuse";
    await tab.signIn("eve", "wrong");
    await tab.see("502", ".sign-in .notice");
    proxy.treat = () => "pass";
    await tab.signIn("eve", "pässword");
    await tab.seeAll("[role=treeitem]", ["hers old"]);
    await tab.seeAll(".bar nav a", ["Overview", "Topics", "Keys", "Services", "Rooms"]);
    await tab.press("Publish");
    await tab.enter("Topic", "private");
    await tab.see("Not allowed", "dialog .notice");
    await tab.press("Cancel");
    await tab.visit("clients");
    await tab.see("For admins only");
    await eventually(async () => assert.ok((await broker.request("broker/status")).furthestBehind));
    const headers = { Authorization: `Basic ${Buffer.from("eve:pässword").toString("base64")}` };
    const hers = await (await fetch(`${broker.urls.http}/v1/broker/status`, { method: "POST", headers })).json();
    assert.deepEqual([hers.user, hers.admin, hers.furthestBehind], ["eve", false, undefined]);

    await broker.request("user/delete", { name: "eve" });
    await tab.see("You were signed out", ".sign-in");
    assert.deepEqual(await tab.texts(".bar"), []);
  },
);

scenario("the address holds the view, and an emptied page gives way to the one before", {}, async (tab, broker) => {
  const keys = [...series(101, (number) => `a/${1000 + number}`), "b"];
  await broker.run(keys.map((key) => ({ op: "kv/set", key, value: 1 })));
  await tab.visit("keys");
  await tab.fill("Key prefix", "a/");
  await eventually(async () => assert.equal((await tab.settings()).search, "a/"));
  await tab.press("Next");
  await tab.seeAll("td.name", ["a/1100"]);
  await tab.page.reload();
  await tab.seeAll("td.name", ["a/1100"]);
  assert.equal(await tab.value("input[type=search]"), "a/");
  await tab.page.evaluate(() => history.back());
  await tab.see("Page 1");
  await tab.page.evaluate(() => history.forward());
  await tab.seeAll("td.name", ["a/1100"]);
  await tab.press("Delete");
  await tab.press("Delete");
  await tab.seeAll("td.name", keys.slice(0, 100));
});

scenario(
  "users' text stays text on every page, and nothing is off a phone's screen",
  WITH_USERS,
  async (tab, broker) => {
    const acl = [{ permission: "deny", action: "all", topic: MARKUP }];
    await broker.publish([{ topic: MARKUP, payload: MARKUP, retain: true }]);
    await broker.request("kv/set", { key: MARKUP, value: MARKUP });
    await broker.request("service/register", { service: MARKUP, instance: MARKUP, meta: MARKUP, expire: 600 });
    await broker.request("room/create", { id: MARKUP, serial: MARKUP, service: MARKUP, activateWithin: 600 });
    await broker.request("group/set", { group: "g", filter: MARKUP });
    await broker.request("user/set", { name: MARKUP, acl });
    await broker.subscriber(MARKUP, MARKUP);
    await tab.page.setViewport({ width: 360, height: 720 });
    await tab.visit("overview");
    await tab.signIn("ops", "secret");
    /** @type {[string, Record<string, string>?][]} */
    const views = [
      ["overview"],
      ["clients"],
      ["topics", { filter: MARKUP }],
      ["client", { id: MARKUP }],
      ["topics", { filter: MARKUP, show: "retained" }],
      ["groups"],
      ["keys"],
      ["services"],
      ["rooms"],
      ["users"],
    ];
    for (const [page, settings] of views) {
      await tab.visit(page, settings);
      await tab.see(MARKUP, `main.${page} :is(td, li)`);
      await tab.seeAll(".loading", []);
      const lost = await tab.page.evaluate(() =>
        [...document.querySelectorAll("main img, a, button, input, select, td, h1, h2")]
          .filter((each) => {
            // An inline element has no width of its own to be cut at, so its cell answers for it.
            const isBox = getComputedStyle(each).display !== "inline" && each.matches("td, td > *, h1, h2");
            const isCut = isBox && each.scrollWidth > each.clientWidth + 1;
            return each.matches("img") || isCut || each.getBoundingClientRect().right > innerWidth;
          })
          .map((each) => each.outerHTML),
      );
      assert.deepEqual(lost, [], page);
    }
  },
);

scenario("a chosen theme outlasts a reload", {}, async (tab) => {
  const background = () => tab.page.evaluate(() => getComputedStyle(document.body).backgroundColor);
  await tab.visit("keys");
  await tab.fill("Theme", "Light");
  const light = await background();
  await tab.fill("Theme", "Dark");
  await tab.page.reload();
  await tab.see("No keys");
  assert.notEqual(await background(), light);
});
