// Remakes docs/dashboard.png from a broker that is fed made-up readings for five minutes.

import assert from "node:assert/strict";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { Broker, eventually } from "./broker.js";
import { BROWSERS, Tab } from "./browser.js";
import { Proxy } from "./proxy.js";

const STEPS = 600;
const STEP_MS = 500;
const PATIENCE_MS = 120_000;

/** @param {number} step */
function readings(step) {
  /** @type {(base: number, swing: number, period: number) => number} */
  const wave = (base, swing, period) => {
    const ripple = Math.sin(step * 1.7 + base) / 16;
    return Number((base + swing * (Math.sin(step / period / 5 + base) + ripple)).toFixed(1));
  };
  const payloads = {
    ...Object.fromEntries(
      [1, 2, 3].flatMap((number) => [
        [
          `plant/ovens/oven-${number}`,
          { temperature: wave(172 + number * 7, 8, 7 + number * 3), power: wave(9 + number * 4, 2, 14 - number * 2) },
        ],
        [`plant/lines/line-${number}/speed`, wave(40 + number, 3, 9)],
        [`plant/lines/line-${number}/state`, { running: number !== 2 }],
      ]),
    ),
    "plant/energy/grid": wave(312, 20, 11),
    "plant/energy/solar": wave(86, 9, 30),
    [`fleet/truck-${step % 48}/position`]: { lat: wave(52, 1, 40), lon: wave(13, 1, 50) },
    [`orders/${4100 + step}`]: { state: "paid" },
    [`warehouse/door-${step % 6}`]: { open: step % 4 === 0 },
  };
  return Object.entries(payloads).map(([topic, value]) => ({
    topic,
    payload: JSON.stringify(value),
    retain: topic.endsWith("/state"),
  }));
}

const broker = await new Broker().start();
const proxy = await new Proxy(broker).start();
let step = 0;
const feed = () => Promise.all([broker.publish(readings(step++)), sleep(STEP_MS)]);

/** @param {Tab} tab */
async function photograph(tab) {
  await tab.page.setViewport({ width: 1360, height: 800, deviceScaleFactor: 1.5 });
  await tab.visit("topics");
  for (const name of ["plant", "energy", "lines", "line-1", "ovens"]) await tab.press(name);
  await tab.see("Drag to zoom");
  await tab.see("oven-3", ".chart:last-child .legend");
  // On a busy machine, parts of the page are old for a while, and say so.
  const isCurrent = async () => assert.deepEqual(await tab.texts(".age, .banner"), []);
  await eventually(async () => {
    await isCurrent();
    await tab.page.screenshot({ path: `${join(import.meta.dirname, "../../docs/dashboard")}.png` });
    await isCurrent();
  }, PATIENCE_MS);
}

try {
  while (step < STEPS) await feed();
  let isDone = false;
  const photographed = BROWSERS.chromium()
    .then(async (browser) =>
      photograph(new Tab(await browser.newPage(), () => proxy.url)).finally(() => browser.close()),
    )
    .finally(() => (isDone = true));
  // The readings go on, so that the plots reach the present.
  const keepFeeding = async () => {
    while (!isDone) await feed();
  };
  await Promise.all([photographed, keepFeeding()]);
} finally {
  proxy.stop();
  await broker.remove();
}
