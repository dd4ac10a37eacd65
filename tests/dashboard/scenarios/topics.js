// The topic tree, history, payloads, plots, retained messages and erasure.

import assert from "node:assert/strict";
import { eventually, series } from "../broker.js";
import { scenario } from "../scenario.js";

const VOLATILE = { files: { "caddis.toml": '[history]\nexclude = ["volatile/#"]' } };
const TOPICS = "[role=treeitem]:not([title^='$SYS'])";

/**
 * Waits until the messages on show are those numbered from `newest` down to `oldest`.
 * @param {import("../browser.js").Tab} tab
 * @param {number} newest
 * @param {number} oldest
 */
const seeMessages = (tab, newest, oldest) =>
  tab.seeAll(
    "td.wide",
    series(newest - oldest + 1, (at) => `{"n":${newest - at}}`),
  );

scenario("looking at a group's filter takes none of its messages", VOLATILE, async (tab, broker) => {
  const worker = await broker.subscriber("worker", "$share/g/volatile/#");
  await tab.visit("topics", { filter: "$share/g/volatile/#" });
  await tab.see("Not in history");
  const payloads = series(10, String);
  await broker.publish(payloads.map((payload) => ({ topic: "volatile/job", payload })));
  for (const payload of payloads) assert.equal(await worker.line(), payload);
  await tab.seeAll("td.wide", payloads.toReversed());

  await tab.press("Listen for others");
  await eventually(async () => {
    await broker.publish([{ topic: "volatile/other", payload: "heard" }]);
    await tab.see("other heard", TOPICS, 200);
  });
});

scenario("live messages that queue up for a slow browser do not pass for current", VOLATILE, async (tab, broker) => {
  await tab.visit("keys");
  await tab.page.evaluate(() => {
    Object.defineProperty(WebSocket.prototype, "onmessage", {
      set(/** @type {(event: MessageEvent) => void} */ handle) {
        /** @type {MessageEvent[]} */
        const queue = [];
        let arrivals = 0;
        // Taking one in four falls behind however slowly they arrive.
        this.addEventListener("message", (/** @type {MessageEvent} */ event) => {
          queue.push(event);
          arrivals += 1;
          if (!Reflect.get(window, "isSlow") || arrivals % 4 === 0) queue.splice(0, 1).forEach(handle);
        });
      },
    });
  });
  await tab.visit("topics", { filter: "volatile/#" });
  await tab.see("Not in history");
  await tab.page.evaluate(() => void Object.assign(window, { isSlow: true }));
  await eventually(async () => {
    await broker.publish([{ topic: "volatile/a", payload: "late" }]);
    assert.deepEqual(await tab.texts(".light"), ["Not current"]);
  });
});

scenario(
  "the tree has each topic's newest value, after a restart and at a past time",
  { isProxied: true },
  async (tab, broker) => {
    await broker.publish([
      { topic: "a", payload: "retained", retain: true },
      { topic: "a", payload: "newer" },
    ]);
    await tab.visit("topics");
    await tab.seeAll(TOPICS, ["a newer retained"]);
    const then = (await broker.request("broker/status")).time;
    await broker.kill();
    await broker.start();
    await broker.publish([
      { topic: "a", payload: "newest" },
      { topic: "b", payload: "new" },
    ]);
    await tab.seeAll(TOPICS, ["a newest retained", "b new"]);

    await tab.enter("As it was at", then);
    await tab.seeAll(TOPICS, ["a newer"]);
    await tab.press("a");
    await tab.seeAll("td.wide", ["newer", "retained"]);
    await tab.press("Now");
    await broker.kill();
    await broker.start("other-data");
    await broker.publish([{ topic: "c", payload: "alone" }]);
    await tab.seeAll(TOPICS, ["c alone"]);
  },
);

scenario("a quiet topic is found behind 15,000 others, which are browsed by keyboard", {}, async (tab, broker) => {
  await broker.publish([{ topic: "quiet", payload: "still" }]);
  await broker.publish(series(15_000, (number) => ({ topic: `fleet/${number}`, payload: `v${number}` })));
  await tab.visit("topics");
  await tab.seeAll(TOPICS, ["fleet 15,000", "quiet still"]);
  await tab.fill("Search topics", "");
  await tab.keys("ArrowDown", "Home", "ArrowRight", "ArrowRight", "Enter");
  await tab.seeAll("td.wide", ["v0"]);
  assert.ok((await tab.texts(TOPICS)).length < 40);
  await tab.fill("Search topics", "QUIET");
  await tab.seeAll(TOPICS, ["quiet still"]);
});

scenario("history is paged both ways and followed, and takes times as people type them", {}, async (tab, broker) => {
  // Noise between them makes offsets uneven, which paging backwards must cope with.
  const noise = series(900, () => ({ topic: "noise", payload: "" }));
  await broker.publish(series(250, (n) => ({ topic: "plant/a", payload: `{"n":${n}}` })).toSpliced(100, 0, ...noise));
  await tab.visit("topics", { filter: "plant/a" });
  await seeMessages(tab, 249, 150);
  await tab.press("Older");
  await seeMessages(tab, 149, 50);
  await tab.press("Older");
  await seeMessages(tab, 49, 0);
  await tab.press("Newer");
  await seeMessages(tab, 149, 50);
  await tab.enter("Go to", "last-7");
  await seeMessages(tab, 249, 243);
  await tab.enter("Go to", "2026-02-31 10:00");
  await tab.see("There is no such time", ".problem");
  await tab.enter("Go to", "2020-02-29");
  await seeMessages(tab, 99, 0);

  await tab.press("Live");
  await tab.press("Publish");
  await tab.fill("Payload", '{"n":250}');
  await tab.press("Publish");
  await seeMessages(tab, 250, 151);
});

scenario("large, Latin-1, binary and blank payloads can all be read", {}, async (tab, broker) => {
  const large = JSON.stringify(series(200_000, (n) => ({ n })));
  await broker.publish([
    { topic: "p/large", payload: large },
    { topic: "p/latin", payloadBase64: btoa("21 °C") },
    { topic: "p/binary", payloadBase64: "/wAB" },
    { topic: "p/blank", payload: "   " },
  ]);
  await tab.visit("topics", { filter: "p/#" });
  const start = `${large.slice(0, 200)}…`;
  await tab.seeAll("td.wide", ["(white space, 3 B)", "3 B: ff 00 01", "21 °C", start]);
  await tab.press("(white space, 3 B)");
  await tab.fill("Show as", "Hex");
  await tab.seeAll("pre", ["20 20 20"]);
  await tab.press("Close");
  await tab.press(start);
  await tab.press("Show more");
  await tab.see("The first 64 KiB of 2.37 MiB", "dialog");
  await tab.seeAll("pre", [large.slice(0, 65_536)]);
});

scenario(
  "a plot has every topic and tells close numbers apart, zooms, and says what it leaves out",
  {},
  async (tab, broker) => {
    await broker.publish(series(12, (n) => ({ topic: `meter/${n}`, payload: String(n === 10 ? 12345681 : 12345670) })));
    await broker.publish(series(101, (n) => ({ topic: `many/${n}`, payload: '{"t":1}' })));
    await tab.visit("topics");
    await tab.page.evaluate(() => {
      const [labels, fillText] = [new Set(), CanvasRenderingContext2D.prototype.fillText];
      /** @type {typeof fillText} */
      CanvasRenderingContext2D.prototype.fillText = function (text, ...place) {
        labels.add(text);
        fillText.call(this, text, ...place);
      };
      URL.createObjectURL = (file) => Object.assign(window, { file }) && "#";
      HTMLAnchorElement.prototype.click = () => {};
      Object.assign(window, { labels });
    });
    await tab.press("meter");
    await tab.seeAll(
      ".legend span",
      series(12, (n) => `${n} ${n === 10 ? "12,345,681" : "12,345,670"}`),
    );
    await eventually(async () => {
      const labels = await tab.page.evaluate(() => [...Reflect.get(window, "labels")]);
      assert.ok(labels.includes("12,345,670") && labels.includes("12,345,680"), labels.join(" "));
    });
    await tab.press("CSV");
    const file = await tab.page.evaluate(() => Reflect.get(window, "file").text());
    assert.match(file, /^time,topic,field,count,min,max,mean,last\n[^]*Z,"meter\/10",,1,12345681,/);

    await tab.press("Hour");
    await tab.see("Drag to zoom");
    // A chart takes its final size in the frame after its legend has come.
    await tab.page.evaluate(() => new Promise((drawn) => requestAnimationFrame(() => requestAnimationFrame(drawn))));
    const box = await tab.page.$eval(".u-over", (over) => over.getBoundingClientRect().toJSON());
    await tab.page.mouse.move(box.x + box.width / 4, box.y + 20);
    await tab.page.mouse.down();
    await tab.page.mouse.move(box.x + box.width / 2, box.y + 20, { steps: 3 });
    await tab.page.mouse.up();
    await tab.see("There are no numbers in this range");
    const { start, end } = await tab.settings();
    assert.equal(Math.round((Date.parse(end) - Date.parse(start)) / 60_000), 15);
    await tab.visit("topics", { filter: "many/#" });
    await tab.see("Only the first 100 topics are plotted");
  },
);

scenario("a retained message is marked and cleared, and erasure counts first", VOLATILE, async (tab, broker) => {
  await broker.publish(["a", "a/b", "volatile"].map((topic) => ({ topic, payload: "on", retain: true })));
  await tab.visit("topics", { filter: "a/#", show: "retained" });
  await tab.seeAll(TOPICS, ["a on retained 2", "b on retained", "volatile on retained"]);
  await tab.press("Clear");
  await tab.press("Clear");
  await tab.seeAll(TOPICS, ["a (empty) 2", "b on retained", "volatile on retained"]);
  await tab.press("Publish");
  await tab.press("Retain");
  await tab.press("Publish");
  await tab.see(/^a has no retained message/, "dialog .notice");
  await tab.press("Cancel");

  await tab.visit("topics", { filter: "#" });
  await tab.press("Erase");
  await tab.see("This erases 3 messages and 2 retained messages");
  await tab.fill("Up to", "last-1");
  await tab.see("This erases 2 messages");
  await broker.publish([{ topic: "later", payload: "stays" }]);
  await tab.press("Erase");
  await tab.seeToast("Erased 2 messages");
  await tab.see("later stays", TOPICS);
  await tab.press("Erase");
  await tab.press("Erase");
  await tab.see("No topics yet");
});
