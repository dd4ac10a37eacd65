// The parts of the dashboard that need no browser.

import assert from "node:assert/strict";
import { test } from "node:test";
import { broken } from "../../src/net/http/dashboard/chart.js";
import { Packets, plainFilter } from "../../src/net/http/dashboard/feed.js";
import { bytes, exact, line } from "../../src/net/http/dashboard/format.js";
import { pageBefore } from "../../src/net/http/dashboard/history.js";
import { children, indent, member, mergePatch } from "../../src/net/http/dashboard/json.js";
import { payloadOf, summary } from "../../src/net/http/dashboard/payload.js";
import { readPosition, readTime } from "../../src/net/http/dashboard/position.js";
import { csv, fieldsOf, linesOf, worthPlotting } from "../../src/net/http/dashboard/series.js";
import { MAX_NODES, TopicTree } from "../../src/net/http/dashboard/tree.js";

process.env.TZ = "Europe/Berlin";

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

test("a merge patch has just the changes, as they were written, and cannot set a null", () => {
  const from = '{"a":1,"b":{"c":2,"d":null},"e":[1],"f":3}';
  const to = '{"a": 1, "b": {"c": 18446744073709551615, "d": null}, "e": [null], "g": {}}';
  assert.equal(mergePatch(from, to), '{"f":null,"b":{"c":18446744073709551615},"e":[null],"g":{}}');
  assert.deepEqual([mergePatch("1", '{"a":1}'), mergePatch(from, "null")], ['{"a":1}', "null"]);
  assert.equal(mergePatch(from, '{"b":{"c":null}}'), undefined);
});

test("no filter joins a group or starts a replay", () => {
  const filters = ["$share/g/a/#", "$share/g/$replay/15m/a/#", "$replay/1/$share/g/a/#", "$share/g", "$shared/a"];
  assert.deepEqual(filters.map(plainFilter), ["a/#", "a/#", "a/#", "", "$shared/a"]);
});

test("times are local, and must exist", () => {
  const now = Date.parse("2026-12-29T16:00:00Z");
  for (const [typed, expected] of Object.entries({
    "16:57": "2026-12-29T15:57:00Z",
    "17:01": "2026-12-28T16:01:00Z",
    "2026-12-29": "2026-12-28T23:00:00Z",
    " 2026-07-01 3:04:05.6 ": "2026-07-01T01:04:05.600Z",
    "2026-07-01T03:04:05-02:00": "2026-07-01T05:04:05Z",
    "1h30m": "2026-12-29T14:30:00Z",
  })) {
    assert.equal(readTime(typed, now), Date.parse(expected), typed);
  }
  for (const typed of ["2026-02-31 10:00", "2026-13-01", "24:00", "10:60", "2026-03-29 02:30", "", "noon", "30m1h"]) {
    assert.throws(() => readTime(typed, now), /time/, typed);
  }
  assert.deepEqual([" last-5", "1337", "earliest"].map(readPosition), ["last-5", "1337", "earliest"]);
});

test("numbers are found in plain payloads and in members", () => {
  const payloads = ["+21.5", '{"a":{"b":2},"ts":9,"on":true,"s":"7","list":[1],"":1}', "", "1.2.3", '{"c":1e999}'];
  const fields = fieldsOf(payloads.map((payload) => ({ payload })));
  assert.deepEqual(fields, [".", "a.b", "ts", "s"]);
  assert.deepEqual(worthPlotting(fields), [".", "a.b", "s"]);
});

/** @type {(topic: string, seconds: number[]) => Parameters<typeof linesOf>[0]} */
const seriesAt = (topic, seconds) => {
  const numbers = { count: 3, min: -1, max: 2, mean: 1 / 3, last: 0 };
  const points = seconds.map((second) => ({ time: new Date(second * 1000).toISOString(), ...numbers }));
  return { series: [{ topic, points }], step: 1, more: false, gap: false };
};

test("a line breaks where its topic fell silent, and a point tells its range", () => {
  const [drawn] = linesOf(seriesAt("t", [0, 10, 20, 500, 510]));
  assert.deepEqual(broken(drawn)[1].map(Boolean), [true, true, true, false, true, true]);
  assert.equal(drawn.describe(0), "-1 to 2, mean 0.333 (3 messages)");
});

test("no text in a CSV file becomes a formula", () => {
  const [, row] = csv(new Map([["@a", seriesAt('=1,"x";+2', [0])]])).split("\n");
  assert.equal(row, `1970-01-01T00:00:00.000Z,"'=1,""x"";'+2","'@a",3,-1,2,${1 / 3},0`);
});

test("an older page costs few reads, however much history lies before a gap", async (context) => {
  const [END, AFTER_GAP] = [5_000_000, 105_000_000];
  const { mock } = context.mock.method(globalThis, "fetch", async (/** @type {string} */ _path, { body = "" }) => {
    const { from, to = END, limit } = JSON.parse(body);
    const [start, end] = [Number(from) || 1, Math.min(to, END)];
    const messages = Array.from({ length: Math.min(limit, end - start) }, (_, at) => ({ offset: start + at }));
    const more = start + limit < end;
    return Response.json({ ok: true, messages, next: more ? start + limit : to, more });
  });
  const page = await pageBefore("#", AFTER_GAP, 100, new AbortController().signal);
  assert.deepEqual(
    page.map(({ offset }) => END - offset),
    Array.from({ length: 100 }, (_, at) => 100 - at),
  );
  assert.ok(mock.callCount() < 80, `${mock.callCount()} reads`);
});

test("the tree orders numbers by value, and keeps empty levels", () => {
  const tree = new TopicTree();
  for (const topic of ["$SYS/x", "a/10", "a/9", "/b", "a"]) tree.record("stored", { topic });
  tree.reveal("a/9");
  const topics = (/** @type {string} */ search) => tree.rows(search).map(({ topic }) => topic);
  assert.deepEqual(topics(""), ["", "a", "a/9", "a/10", "$SYS"]);
  assert.deepEqual(topics("B"), ["/b"]);
  assert.equal(tree.root.topics, 5);
});

test("a round keeps what is newer than it, and drops what it has not found", () => {
  const tree = new TopicTree();
  for (const topic of ["a", "b", "gone/x", "kept"]) tree.record("stored", { topic, offset: 50 });
  tree.record("retained", { topic: "kept", offset: 1 });
  const round = tree.beginRound();
  for (const [topic, offset] of Object.entries({ a: 9, b: 4 })) tree.record("stored", { topic, offset });
  tree.record("stored", { topic: "a", offset: 3 });
  tree.forget("stored", round);
  const rows = tree.rows("").map(({ topic, value }) => `${topic} ${value?.offset}`);
  assert.deepEqual([rows, tree.root.topics], [["a 9", "b 4", "kept 1"], 3]);
});

test("the tree stops growing at its bound, and says so", () => {
  const tree = new TopicTree();
  for (let number = 0; number <= MAX_NODES; number += 1) tree.record("stored", { topic: String(number) });
  assert.deepEqual([tree.root.topics, tree.overflowed], [MAX_NODES, true]);
});

test("text is shown on one line, with nothing hidden", () => {
  assert.equal(line("a\r\n  b\u202e\x1b"), "a b\\u{202e}\\u{1b}");
  assert.equal(summary(payloadOf(new TextEncoder().encode("café"), 4)), "caf…");
  assert.deepEqual([0, 0.5, 1536].map(bytes), ["0 B", "0.5 B", "1.5 KiB"]);
  assert.deepEqual([0.1 + 0.2, -0, 12345671, 1e21, 2e-9].map(exact), ["0.3", "0", "12,345,671", "1e+21", "2e-9"]);
});
