// Remakes docs/dashboard.png from a broker that is fed made-up readings for five minutes.

import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { Broker } from "./broker.js";
import { BROWSERS, Tab } from "./browser.js";
import { Proxy } from "./proxy.js";

const STEPS = 600;
const STEP_MS = 500;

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
const proxy = await new Proxy(broker.urls.http).start();
const browser = await BROWSERS.chromium();
try {
  for (let step = 0; step < STEPS; step += 1) {
    await Promise.all([broker.publish(readings(step)), sleep(STEP_MS)]);
  }
  const tab = new Tab(await browser.newPage(), proxy.url);
  await tab.page.setViewport({ width: 1360, height: 800, deviceScaleFactor: 1.5 });
  await tab.visit("topics");
  for (const name of ["plant", "energy", "lines", "line-1", "ovens"]) await tab.press(name);
  await tab.see("Drag to zoom");
  await tab.see("oven-3", ".chart:last-child .legend");
  await tab.page.screenshot({ path: `${join(import.meta.dirname, "../../docs/dashboard")}.png` });
} finally {
  await browser.close();
  proxy.stop();
  await broker.remove();
}
