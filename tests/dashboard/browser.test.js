// The dashboard as a user meets it: in each browser, against the real broker. BROWSER names just one.

import assert from "node:assert/strict";
import { after, before, describe, test } from "node:test";
import { Broker } from "./broker.js";
import { BROWSERS, Tab } from "./browser.js";
import { FROM_SOURCE, Proxy } from "./proxy.js";
import { scenarios } from "./scenario.js";
import "./scenarios/admin.js";
import "./scenarios/cluster.js";
import "./scenarios/keys.js";
import "./scenarios/pages.js";
import "./scenarios/topics.js";

describe("the dashboard", { concurrency: true }, () => {
  for (const [name, launch] of Object.entries(BROWSERS)) {
    if (name !== (process.env.BROWSER ?? name)) continue;
    describe(`in ${name}`, { concurrency: 1 }, () => {
      /** @type {import("puppeteer-core").Browser} */
      let browser;
      before(async () => void (browser = await launch()));
      after(() => browser.close());

      for (const { name: title, setup, body } of scenarios) {
        test(title, async (context) => {
          const broker = new Broker(setup);
          context.after(() => broker.remove());
          const proxy = await new Proxy(await broker.start()).start();
          context.after(() => proxy.stop());
          const tab = new Tab(await browser.newPage(), () =>
            setup.isProxied || FROM_SOURCE ? proxy.url : broker.urls.http,
          );
          try {
            await tab.page.setViewport({ width: 1280, height: 800 });
            await tab.watch();
            await body(tab, broker, proxy, context);
          } catch (cause) {
            const screen = await tab.screen().catch(String);
            const report = [cause, "The screen shows:", screen, ...tab.faults].join("\n");
            throw new Error(report, { cause });
          } finally {
            await tab.page.close();
          }
          assert.deepEqual(tab.faults, []);
        });
      }
    });
  }
});
