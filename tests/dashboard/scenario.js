// The list of browser tests, each of which runs in every browser with a broker of its own.

/**
 * @typedef {import("./broker.js").Setup & {isProxied?: boolean}} Setup
 * @typedef {(tab: import("./browser.js").Tab, broker: import("./broker.js").Broker, proxy: import("./proxy.js").Proxy, context: import("node:test").TestContext) => Promise<void>} Body
 */

/** @type {{name: string, setup: Setup, body: Body}[]} */
export const scenarios = [];

/**
 * @param {string} name
 * @param {Setup} setup
 * @param {Body} body
 */
export function scenario(name, setup, body) {
  scenarios.push({ name, setup, body });
}

export const WITH_USERS = {
  files: {
    "caddis.toml": '[auth]\npassword_file = "passwd"\nacl_file = "acl"\nadmins = ["ops"]\n',
    acl: "user ann\ntopic read hers",
  },
  passwords: { ops: "secret", ann: "sésame" },
};
