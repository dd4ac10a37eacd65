// The parts of the dashboard that need no browser.

import assert from "node:assert/strict";
import { test } from "node:test";
import { Packets } from "../../src/net/http/dashboard/feed.js";
import { bytes, line } from "../../src/net/http/dashboard/format.js";
import { keep, pageBefore } from "../../src/net/http/dashboard/history.js";
import { children, indent, member } from "../../src/net/http/dashboard/json.js";
import { extract } from "../../src/net/http/dashboard/plots.js";
import { MAX_NODES, TopicTree } from "../../src/net/http/dashboard/tree.js";

test("packets are the same wherever the stream is cut", () => {
  const stream = Uint8Array.from([0xd0, 0, 0x30, 0x81, 1, ...Array(129).fill(7), 0x20, 1, 9]);
  const expected = [[0xd0], [0x30, ...Array(129).fill(7)], [0x20, 9]];
  for (let size = 1; size <= stream.length; size += 1) {
    const packets = new Packets();
    const found = [];
    for (let at = 0; at < stream.length; at += size) {
      for (const { header, body } of packets.add(stream.subarray(at, at + size))) found.push([header, ...body]);
    }
    assert.deepEqual(found, expected);
  }
});

test("JSON keeps its spelling through splitting and indenting", () => {
  const value = String.raw`{"2":18446744073709551615,"1":[1.10,{},[],"]\",\\"],"value":null}`;
  assert.equal(member(`{"key":"value","value":${value},"z":1}`, "value"), value);
  assert.equal(member(value, "absent"), undefined);
  assert.deepEqual(children(`[${value}, 1,"a"]`), [value, "1", '"a"']);
  assert.equal(indent(value).replace(/\s/g, ""), value);
  const plain = { a: [1, { b: [] }, {}], c: "x, y: {" };
  assert.equal(indent(JSON.stringify(plain)), JSON.stringify(plain, null, 2));
});

test("numbers are found in plain payloads and in members", () => {
  const payloads = ["+21.5", '{"a":{"b":2},"ts":9,"on":true}', "", "1.2.3", "text", "1e999"];
  const messages = payloads.map((text) => ({
    ...keep(new TextEncoder().encode(text)),
    ...{ offset: 1, time: 0, topic: "t", delivery: "" },
  }));
  const found = [...extract(messages)].map(([name, topics]) => [name, topics.get("t")]);
  assert.deepEqual(found, [
    ["value", [21.5, null, null, null, null, null]],
    ["a.b", [null, 2, null, null, null, null]],
  ]);
});

test("an older page costs few reads, however much history lies before a gap", async (context) => {
  const [END, AFTER_GAP] = [5_000_000, 105_000_000];
  const { mock } = context.mock.method(globalThis, "fetch", async (/** @type {string} */ path, { body = "" }) => {
    if (path === "v1/history/info") return Response.json({ earliest: 1 });
    const { from, limit } = JSON.parse(body);
    const offsets = Array.from({ length: limit }, (_, at) => Number(from) + at).filter((offset) => offset < END);
    const messages = (offsets.length > 0 ? offsets : [AFTER_GAP]).map((offset) => ({ offset }));
    return Response.json({ messages, next: messages[messages.length - 1].offset + 1, more: offsets.length > 0 });
  });
  const page = await pageBefore("#", AFTER_GAP, 100, 100, new AbortController().signal);
  assert.deepEqual(
    page.map(({ offset }) => END - offset),
    Array.from({ length: 100 }, (_, at) => 100 - at),
  );
  assert.ok(mock.callCount() < 80, `${mock.callCount()} reads`);
});

test("the tree orders numbers by value, keeps empty levels, and prefers live payloads", () => {
  const tree = new TopicTree();
  for (const topic of ["$SYS/x", "a/10", "a/9", "/b", "a"]) tree.record(topic, "live", true);
  tree.record("a/9", "older", false);
  assert.equal(tree.reveal("a/9")?.preview, "live");
  const topics = (/** @type {string} */ search) => tree.rows(search).map(({ topic }) => topic);
  assert.deepEqual(topics(""), ["", "a", "a/9", "a/10", "$SYS"]);
  assert.deepEqual(topics("B"), ["/b"]);
  assert.equal(tree.root.topics, 5);
});

test("the tree stops growing at its bound", () => {
  const tree = new TopicTree();
  for (let number = 0; number <= MAX_NODES; number += 1) tree.record(String(number), "", true);
  assert.deepEqual([tree.root.topics, tree.overflowed], [MAX_NODES, true]);
});

test("text is shown on one line, with nothing hidden", () => {
  assert.equal(line("a\r\n  b\u202e\x1b"), "a b\\u{202e}\\u{1b}");
  assert.deepEqual([0, 0.5, 1536].map(bytes), ["0 B", "0.5 B", "1.5 KiB"]);
});
