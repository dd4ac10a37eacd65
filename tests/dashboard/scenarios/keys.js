// Keys, services and rooms.

import assert from "node:assert/strict";
import { series } from "../broker.js";
import { scenario } from "../scenario.js";

scenario(
  "a key is edited by compare-and-set, with its numbers intact and a conflict in view",
  {},
  async (tab, broker) => {
    await tab.page.setViewport({ width: 700, height: 480 });
    await tab.visit("keys");
    await tab.press("New key");
    await tab.fill("Key", "k");
    await tab.fill("Value", '1,"expire":1');
    await tab.press("Save");
    await tab.see("not JSON", "dialog .notice");
    const value = '{"2":18446744073709551615,"1":1.10}';
    await tab.fill("Value", value);
    await tab.press("Save");

    await tab.press("Edit");
    const theirs = Object.fromEntries(series(15, (number) => [`member${number}`, number]));
    await broker.request("kv/set", { key: "k", value: theirs });
    await tab.press("Save");
    await tab.see("Nothing was saved: someone else", "dialog .notice");
    const isInView = () => {
      const notice = /** @type {Element} */ (document.querySelector("dialog[open] .notice"));
      const { x, bottom } = notice.getBoundingClientRect();
      return document.elementFromPoint(x + 20, bottom - 2) === notice;
    };
    assert.ok(await tab.page.evaluate(isInView));
    assert.deepEqual((await broker.request("kv/get", { key: "k" })).value, theirs);
    await broker.request("kv/set", { key: "k", value: "and again" });
    await tab.press("Replace theirs");
    await tab.seeToast("Saved as version 4");
    assert.ok((await broker.request("kv/get", { key: "k" })).text.includes(value));

    await tab.press("Delete");
    await broker.request("kv/set", { key: "k", value: 1 });
    await tab.press("Delete");
    await tab.see("Nothing was deleted", "dialog .notice");
    await broker.request("kv/set", { key: "k", value: 2 });
    await tab.press("Delete any version");
    await tab.see("No keys");
  },
);

scenario("an edit never makes a lock permanent unasked", {}, async (tab, broker) => {
  await broker.request("kv/set", { key: "lock", value: { by: "nobody", old: 1 } });
  await tab.visit("keys");
  await tab.press("Edit");
  await tab.fill("Value", '{"by":"me"}');
  const { expiresAt } = await broker.request("kv/set", { key: "lock", value: { by: "them", old: 2 }, expire: 600 });
  await tab.press("Save");
  await tab.press("Replace theirs");
  await tab.seeToast("Saved as version 3");
  const saved = await broker.request("kv/get", { key: "lock" });
  assert.deepEqual([saved.value, saved.expiresAt], [{ by: "me" }, expiresAt]);

  await tab.see('{"by":"me"}', "td");
  await tab.press("Edit");
  await broker.request("kv/delete", { key: "lock" });
  await tab.press("Save");
  await tab.press("Replace theirs");
  await tab.see("only as a permanent key", "dialog .notice");
  await tab.press("Make it permanent");
  await tab.press("Replace theirs");
  await tab.see("permanent", "td");
});

scenario("metadata keeps its digits, and a server's rooms are all counted", {}, async (tab, broker) => {
  await broker.request(
    "service/register",
    '{"service":"chat","instance":"1","expire":600,"meta":{"n":9007199254740993}}',
  );
  const create = (/** @type {number} */ id) =>
    broker.request("room/create", { id, serial: "s", server: id < 601 ? "big" : "small", activateWithin: 600 });
  await Promise.all(
    series(10, async (first) => {
      for (let id = first; id < 610; id += 10) await create(id);
    }),
  );
  await tab.visit("services");
  await tab.see('{"n":9007199254740993}', "td");
  await tab.visit("rooms");
  await tab.seeAll(".chips button", ["All 610 rooms", "big 601 rooms", "small 9 rooms"]);
  await tab.press("small 9 rooms");
  await tab.seeAll(
    "td.name",
    series(9, (number) => String(601 + number)),
  );
});
