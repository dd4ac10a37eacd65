// The dashboard as a user meets it: in Chromium, against the real broker.

import assert from "node:assert/strict";
import { after, test } from "node:test";
import { Broker, launchBrowser } from "./harness.js";

/** @typedef {import("playwright-core").Page} Page */

const MARKUP = "<img src=x onerror=alert(1)>";

const browser = await launchBrowser();
after(() => browser.close());

/**
 * A test with its own broker and page. It fails on any script error, policy violation or request to another origin.
 * @param {string} name
 * @param {(broker: Broker, page: Page, visit: (fragment: string) => Promise<unknown>) => Promise<void>} body
 * @param {ConstructorParameters<typeof Broker>} setup
 */
function scenario(name, body, ...setup) {
  test(name, async (context) => {
    const broker = new Broker(...setup);
    context.after(() => broker.remove());
    await broker.start();
    const page = await browser.newPage({ viewport: { width: 1280, height: 800 } });
    /** @type {string[]} */
    const faults = [];
    page.on("pageerror", (error) => faults.push(String(error.stack)));
    page.on("console", (message) => /Security Policy|Trusted/.test(message.text()) && faults.push(message.text()));
    page.on("request", (request) => request.url().startsWith(broker.urls.http) || faults.push(request.url()));
    try {
      await body(broker, page, (fragment) => page.goto(`${broker.urls.http}/#${fragment}`));
    } finally {
      await page.close();
      assert.deepEqual(faults, []);
    }
  });
}

/** @type {(scope: Page | import("playwright-core").Locator, name: string) => Promise<void>} */
const press = (scope, name) => scope.getByRole("button", { name, exact: true }).click();

/** @type {(page: Page, text: string | RegExp) => Promise<void>} */
const see = (page, text) => page.getByText(text).first().waitFor();

/** @type {(count: number, make: (number: number) => Parameters<Broker["publish"]>[0][0]) => ReturnType<typeof make>[]} */
const series = (count, make) => Array.from({ length: count }, (_, number) => make(number));

/**
 * Waits until the messages on show are those numbered from `newest` down to `oldest`.
 * @param {Page} page
 * @param {number} newest
 * @param {number} oldest
 */
async function seeMessages(page, newest, oldest) {
  const payloads = page.locator("td.wide");
  await payloads.first().getByText(`{"n":${newest}}`).waitFor();
  await payloads.last().getByText(`{"n":${oldest}}`).waitFor();
  assert.equal(await payloads.count(), newest - oldest + 1);
}

scenario("the overview counts messages, and recovers from a restart", async (broker, page, visit) => {
  const response = await fetch(broker.urls.http);
  assert.match(response.headers.get("content-security-policy") ?? "", /^default-src 'none'; script-src 'self';/);
  await broker.publish(series(3, (number) => ({ topic: `t/${number}`, payload: "x", retain: true })));
  await visit("overview");
  await page.locator(".tiles .card", { hasText: "Retained" }).getByText("3", { exact: true }).waitFor();
  assert.equal(await page.locator(".chart canvas").count(), 6);
  await broker.stop();
  await see(page, "is not answering");
  await broker.start();
  await page.getByRole("alert").waitFor({ state: "hidden" });
});

scenario("history from before the page opened is paged, plotted and followed", async (broker, page, visit) => {
  const wanted = (/** @type {number} */ n) => ({ topic: "plant/a", payload: `{"n":${n}}` });
  // Noise between them makes offsets uneven, which paging backwards must cope with.
  const noise = series(900, () => ({ topic: "noise", payload: "" }));
  await broker.publish(series(250, wanted).toSpliced(100, 0, ...noise));
  await visit("topics");
  await page.getByRole("treeitem", { name: "plant" }).click();
  await page.getByRole("treeitem", { name: /^a/ }).click();
  await seeMessages(page, 249, 150);
  assert.equal(await page.locator(".legend").innerText(), "249");
  await press(page, "Older");
  await seeMessages(page, 149, 50);
  await press(page, "Older");
  await seeMessages(page, 49, 0);
  await press(page, "Newer");
  await seeMessages(page, 149, 50);
  await page.getByLabel("Go to").fill("last-7");
  await page.keyboard.press("Enter");
  await seeMessages(page, 249, 243);

  await press(page.getByRole("region", { name: "Messages" }), "Live");
  await press(page, "Publish");
  await page.getByLabel("Payload").fill('{"n":250}');
  await press(page.getByRole("dialog"), "Publish");
  await seeMessages(page, 250, 151);
  await page.getByRole("treeitem", { name: '{"n":250}' }).waitFor();
});

scenario(
  "a topic outside history shows its retained message, and a large one opens whole",
  async (broker, page, visit) => {
    await broker.publish([
      { topic: "volatile", payload: "kept", retain: true },
      { topic: "big/text", payload: `${"x".repeat(100_000)} the end` },
      { topic: "big/binary", payloadBase64: "/wAB" },
    ]);
    await visit("topics?filter=volatile");
    await see(page, "1 message, not in history");
    await page.getByRole("button", { name: "kept" }).waitFor();
    await page.getByLabel("Search topics").fill("big+");
    await page.keyboard.press("Enter");
    await see(page, "That is not a filter");
    await page.getByLabel("Search topics").fill("big/+");
    await page.keyboard.press("Enter");
    await see(page, "3 B: ff 00 01");
    await page.getByRole("button", { name: "xxxx" }).click();
    await page.getByRole("dialog").getByText("the end").waitFor();
  },
  { "caddis.toml": '[history]\nexclude = ["volatile"]' },
);

scenario(
  "with history turned off, topics are still shown live",
  async (broker, page, visit) => {
    await visit("topics?filter=t");
    await see(page, "No topics yet");
    await broker.publish([{ topic: "t", payload: "now", retain: true }]);
    await page.getByRole("button", { name: "now" }).waitFor();
    assert.equal(await page.getByRole("alert").count(), 0);
  },
  { "caddis.toml": "[history]\ntopics = []" },
);

scenario("100,000 topics are browsed by keyboard, with few elements", async (broker, page, visit) => {
  await broker.publish(series(100_000, (number) => ({ topic: `fleet/${number}`, payload: `v${number}` })));
  await visit("topics");
  await press(page, "Scan all history");
  await page.getByRole("treeitem", { name: "100,000" }).waitFor();
  await page.getByRole("tree").focus();
  for (const key of ["Home", "ArrowRight", "End", "ArrowUp", "Enter"]) await page.keyboard.press(key);
  await page.getByRole("button", { name: "v99999" }).waitFor();
  assert.ok((await page.getByRole("treeitem").count()) < 40);
  await page.getByLabel("Search topics").fill("t/54321");
  await page.getByRole("treeitem", { name: "fleet/54321" }).click();
  await page.getByRole("button", { name: "v54321" }).waitFor();
});

scenario("a key is edited by compare-and-set, with its numbers intact", async (broker, page, visit) => {
  await visit("keys");
  await see(page, "No keys");
  await press(page, "New key");
  await page.getByLabel("Key", { exact: true }).fill("k");
  await page.getByLabel("Value").fill('1,"expire":1');
  await press(page, "Save");
  await page.getByRole("dialog").getByRole("alert").waitFor();
  const value = '{"2":18446744073709551615,"1":1.10}';
  await page.getByLabel("Value").fill(value);
  await press(page, "Save");

  await press(page, "Edit");
  await broker.request("kv/set", { key: "k", value: "theirs" });
  await press(page, "Save");
  await see(page, "Someone else has written this key");
  assert.equal((await broker.request("kv/get", { key: "k" })).value, "theirs");
  await press(page, "Save");
  await page.getByRole("cell", { name: "3", exact: true }).waitFor();
  assert.ok((await broker.request("kv/get", { key: "k" })).text.includes(value));
  await press(page, "Delete");
  await press(page.getByRole("dialog"), "Delete");
  await see(page, "No keys");
});

scenario("a client is rewound and deleted", async (broker, page, visit) => {
  await broker.publish([{ topic: "jobs/1", payload: "first" }]);
  const received = broker.command("sub", "jobs/#", "--raw", "-i", "worker");
  broker.command("sub", "other", "-i", "zebra");
  await visit("clients");
  await see(page, "zebra");
  await see(page, "jobs/#");
  await page.getByLabel("Client id prefix").fill("worker");
  await page.getByText("zebra").waitFor({ state: "hidden" });
  await press(page, "Seek");
  await page.getByLabel("From").fill("earliest");
  await press(page.getByRole("dialog"), "Seek");
  assert.equal((await received.next()).value, "first");
  await press(page, "Delete");
  await press(page.getByRole("dialog"), "Delete");
  await see(page, "No client matches");
  assert.ok((await received.next()).done);
});

scenario("users' text stays text on every page, and each fits a phone", async (broker, page, visit) => {
  await broker.publish([{ topic: MARKUP, payload: MARKUP }]);
  await broker.request("kv/set", { key: MARKUP, value: MARKUP });
  await broker.command("service", "register", MARKUP, MARKUP, "-i", MARKUP).next();
  await broker.request("room/create", { id: MARKUP, serial: MARKUP, service: MARKUP, activateWithin: 600 });
  await page.setViewportSize({ width: 360, height: 720 });
  for (const fragment of [
    `topics?${new URLSearchParams({ filter: MARKUP })}`,
    "clients",
    "keys",
    "services",
    "rooms",
  ]) {
    await visit(fragment);
    await page
      .locator(`main.${fragment.split("?")[0]} td`, { hasText: MARKUP })
      .first()
      .waitFor();
    assert.equal(await page.locator("main img").count(), 0);
    assert.equal(await page.evaluate(() => document.documentElement.scrollWidth), 360, fragment);
  }
});

scenario("the theme follows the system until one is chosen", async (_broker, page, visit) => {
  const background = () => page.evaluate(() => getComputedStyle(document.body).backgroundColor);
  await visit("overview");
  const light = await background();
  await page.emulateMedia({ colorScheme: "dark" });
  assert.notEqual(await background(), light);
  await page.getByLabel("Theme").selectOption("Light");
  await page.reload();
  assert.equal(await background(), light);
});

scenario(
  "a user signs in, and sees only what the ACL grants",
  async (broker, page, visit) => {
    broker.headers = { Authorization: `Basic ${btoa("ops:secret")}` };
    await broker.publish(["hers", "private"].map((topic) => ({ topic, payload: "old", retain: true })));
    await visit("topics");
    await page.getByLabel("User name").fill("ann");
    await page.getByLabel("Password").fill("wrong");
    await press(page, "Sign in");
    await see(page, "not accepted");
    await page.getByLabel("Password").fill("sésame");
    await press(page, "Sign in");
    await page.getByRole("treeitem", { name: "old" }).waitFor();
    await broker.publish([{ topic: "hers", payload: "new", retain: true }]);
    await page.getByRole("treeitem", { name: "new" }).waitFor();
    assert.equal(await page.getByRole("treeitem").count(), 1);

    await press(page, "Publish");
    await page.getByLabel("Topic", { exact: true }).fill("private");
    await press(page.getByRole("dialog"), "Publish");
    await see(page, "Not allowed");
    await visit("clients");
    await see(page, "For admins only");
    await press(page, "Sign out");
    await page.getByLabel("Password").waitFor();
  },
  {
    "caddis.toml": '[auth]\npassword_file = "passwd"\nacl_file = "acl"\nadmins = ["ops"]',
    acl: "user ann\ntopic read hers",
  },
  { ops: "secret", ann: "sésame" },
);
