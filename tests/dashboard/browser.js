// Real browsers, driven over WebDriver BiDi the way that people use them: by what is on the screen.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import puppeteer from "puppeteer-core";
import { eventually, PATIENCE_MS } from "./broker.js";

/** @param {string} program */
const find = (program) => execFileSync("which", [program], { encoding: "utf8" }).trim();

/** Both browsers start at once, each for the first time since the machine did. */
const LAUNCH_MS = 2 * PATIENCE_MS;

/** Neither browser can look a name up, so neither reaches anything but loopback. */
export const BROWSERS = {
  chromium: () =>
    puppeteer.launch({
      browser: "chrome",
      protocol: "webDriverBiDi",
      executablePath: process.env.CHROMIUM ?? find("chromium"),
      args: [
        "--disable-gpu",
        "--disable-quic",
        "--disable-background-networking",
        "--disable-component-update",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        ...(process.getuid?.() === 0 ? ["--no-sandbox"] : []),
      ],
      networkEnabled: false,
      timeout: LAUNCH_MS,
    }),
  firefox: () =>
    puppeteer.launch({
      browser: "firefox",
      executablePath: process.env.FIREFOX ?? find("firefox-esr"),
      extraPrefsFirefox: {
        "network.dns.disabled": true,
        "network.trr.mode": 5,
        // One process serves every tab, as starting one for each is costly.
        "fission.autostart": false,
        "dom.ipc.processCount": 1,
        "dom.ipc.keepProcessesAlive.web": 1,
        "dom.ipc.processPrelaunch.enabled": false,
      },
      networkEnabled: false,
      timeout: LAUNCH_MS,
    }),
};

/** One tab. Where a method takes a `scope`, that is a CSS selector, and an open dialog is the default. */
export class Tab {
  /** @type {string[]} script errors, and violations of the page's policy */
  faults = [];

  /**
   * @param {import("puppeteer-core").Page} page
   * @param {() => string} url where the dashboard is now
   */
  constructor(page, url) {
    this.page = page;
    this.url = url;
    page.setDefaultTimeout(PATIENCE_MS);
    page.on("pageerror", (error) => this.faults.push(String(error)));
  }

  /** From the next load on, has violations of the Content Security Policy count as faults, and remembers toasts. */
  async watch() {
    await this.page.evaluateOnNewDocument(() => {
      document.addEventListener("securitypolicyviolation", (event) =>
        reportError(new Error(`${event.violatedDirective} refused ${event.blockedURI}`)),
      );
      const remember = () => {
        const toast = document.querySelector(".toast");
        if (toast?.checkVisibility()) Object.assign(window, { lastToast: toast.textContent });
      };
      document.addEventListener("DOMContentLoaded", () =>
        new MutationObserver(remember).observe(document.body, { childList: true }),
      );
    });
  }

  /**
   * Goes to an address, and waits until the dashboard has heard of it.
   * @param {string} page
   * @param {Record<string, string>} [settings]
   */
  async visit(page, settings) {
    const hash = settings ? `#${page}?${new URLSearchParams(settings)}` : `#${page}`;
    const go = async (/** @type {string} */ to) => {
      if (location.hash === to) return;
      location.hash = to;
      await new Promise((resolve) => addEventListener("hashchange", resolve, { once: true }));
    };
    if (this.page.url().startsWith(`${this.url()}/`)) await this.page.evaluate(go, hash);
    else await this.page.goto(`${this.url()}/${hash}`);
  }

  /** All that the screen shows, for the report of a failure. */
  screen() {
    return this.page.evaluate(describeScreen);
  }

  /** The settings in the address. */
  async settings() {
    return Object.fromEntries(new URLSearchParams(await this.page.evaluate(() => location.hash.split("?")[1])));
  }

  /**
   * The text of each element that is shown, with white space as single spaces.
   * @param {string} selector
   */
  texts(selector) {
    return this.page.evaluate(
      (css) =>
        [.../** @type {NodeListOf<HTMLElement>} */ (document.querySelectorAll(css))]
          .filter((each) => each.checkVisibility())
          .map((each) => each.innerText.replace(/\s+/g, " ").trim()),
      selector,
    );
  }

  /**
   * Waits until an element shows a text.
   * @param {string | RegExp} text
   * @param {string} [selector]
   * @param {number} [patienceMs]
   */
  see(text, selector = "body", patienceMs = undefined) {
    return eventually(async () => {
      const texts = await this.texts(selector);
      const isThere = texts.some((each) => (typeof text === "string" ? each.includes(text) : text.test(each)));
      assert.ok(isThere, `${selector} does not show ${text}, but: ${texts.join(" | ").slice(0, 1500)}`);
    }, patienceMs);
  }

  /**
   * Waits until the latest toast has a text. It may have left the screen by the time that a busy machine looks.
   * @param {string} text
   */
  seeToast(text) {
    return eventually(async () => {
      const toast = await this.page.evaluate(() => Reflect.get(window, "lastToast"));
      assert.ok(toast?.includes(text), `the latest toast is not ${text}, but: ${toast}`);
    });
  }

  /**
   * Waits until the elements that are shown have exactly these texts.
   * @param {string} selector
   * @param {string[]} texts
   */
  seeAll(selector, texts) {
    return eventually(async () => assert.deepEqual(await this.texts(selector), texts));
  }

  /**
   * Clicks a button, a link or a level of the tree, where it is on the screen.
   * @param {string} name
   * @param {string} [scope]
   */
  press(name, scope = "") {
    return eventually(async () => {
      const { x, y } = await this.page.evaluate(aimAt, name, scope);
      await this.page.mouse.click(x, y);
      // A click that reloads the page has hit.
      assert.ok(
        !(await this.page.evaluate(() => Reflect.get(window, "hasMissed")).catch(() => false)),
        `${name} moved`,
      );
    });
  }

  /**
   * Puts a value into the last field with a label that a user could type in, and leaves the focus there.
   * @param {string} label
   * @param {string} value
   */
  async fill(label, value) {
    const put = (/** @type {string} */ wanted, /** @type {string} */ text) => {
      const fields = /** @type {NodeListOf<HTMLInputElement>} */ (document.querySelectorAll("input, textarea, select"));
      const field = [...fields].findLast(
        (each) => (each.ariaLabel ?? each.labels?.[0]?.firstChild?.textContent) === wanted && each.checkVisibility(),
      );
      if (!field) throw new Error(`no field is called ${wanted}`);
      field.focus();
      if (document.activeElement !== field) throw new Error(`${wanted} is disabled, or behind a dialog`);
      field.value = text;
      for (const type of ["input", "change"]) field.dispatchEvent(new Event(type, { bubbles: true }));
    };
    await eventually(() => this.page.evaluate(put, label, value));
  }

  /**
   * @param {string} label
   * @param {string} value
   */
  async enter(label, value) {
    await this.fill(label, value);
    await this.keys("Enter");
  }

  /** @param {import("puppeteer-core").KeyInput[]} keys */
  async keys(...keys) {
    for (const key of keys) await this.page.keyboard.press(key);
  }

  /**
   * Waits until a field is shown, and gives its value.
   * @param {string} selector
   */
  value(selector) {
    const read = (/** @type {string} */ css) => {
      const fields = /** @type {NodeListOf<HTMLInputElement>} */ (document.querySelectorAll(css));
      const field = [...fields].find((each) => each.checkVisibility());
      if (!field) throw new Error(`${css} is not shown`);
      return field.value;
    };
    return eventually(() => this.page.evaluate(read, selector));
  }

  /**
   * @param {string} user
   * @param {string} password
   */
  async signIn(user, password) {
    await this.fill("User name", user);
    await this.enter("Password", password);
  }
}

/**
 * Runs in the page. Finds where to click, and stops that click if the page has moved something else there by then.
 * @param {string} name
 * @param {string} scope
 */
function aimAt(name, scope) {
  const root = [...document.querySelectorAll(scope || "body, dialog[open]")].at(-1);
  if (!root) throw new Error(`there is no ${scope}`);
  const controls = "button:enabled:not([aria-disabled]), a, label.check, .tree .name";
  const isIt = (/** @type {Element} */ each) =>
    each.matches(controls) && (each.ariaLabel ?? each.textContent) === name && each.checkVisibility();
  const target = [...root.querySelectorAll(controls)].find(isIt);
  if (!target) throw new Error(`nothing is called ${name}`);
  target.scrollIntoView({ block: "nearest" });
  const box = target.getClientRects()[0];
  const centre = { x: box.x + box.width / 2, y: box.y + box.height / 2 };
  if (!target.contains(document.elementFromPoint(centre.x, centre.y))) {
    target.scrollIntoView({ block: "center" });
    throw new Error(`${name} is covered, or off the screen`);
  }
  const check = (/** @type {Event} */ event) => {
    // The tree reuses its rows for other topics.
    if (event.composedPath().includes(target) && isIt(target)) return void Object.assign(window, { hasMissed: false });
    event.preventDefault();
    event.stopImmediatePropagation();
  };
  // An earlier try may have made no click at all.
  window.removeEventListener("click", Reflect.get(window, "checkClick"), { capture: true });
  Object.assign(window, { hasMissed: true, checkClick: check });
  window.addEventListener("click", check, { capture: true, once: true });
  return centre;
}

/** Runs in the page. */
function describeScreen() {
  const fields = /** @type {NodeListOf<HTMLInputElement>} */ (document.querySelectorAll("input, textarea, select"));
  const describeField = (/** @type {HTMLInputElement} */ each) => {
    const name = each.ariaLabel ?? each.labels?.[0]?.firstChild?.textContent;
    return `${name}=${JSON.stringify(each.value.slice(0, 200))}${each === document.activeElement ? " (focused)" : ""}`;
  };
  // The frame, each dialog and a toast are cut separately, so that a long table hides none of the others.
  const parts = [.../** @type {NodeListOf<HTMLElement>} */ (document.querySelectorAll("body > *, .banner"))]
    .filter((each) => each.checkVisibility())
    .map((each) => `${each.matches("dialog") ? "dialog" : each.className}: ${each.innerText}`);
  const shown = [...fields].filter((each) => each.checkVisibility());
  return [`address: ${location.href}`, ...parts, `fields: ${shown.map(describeField).join(", ")}`]
    .map((text) => text.replace(/\s+/g, " ").slice(0, 3000))
    .join("\n");
}
