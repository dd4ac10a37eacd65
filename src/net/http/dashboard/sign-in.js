// Signing in, with a password or a token.

import { readStatus, setLogin } from "./api.js";
import { primary } from "./dialog.js";
import { button, el, field, input, Notice } from "./dom.js";

/** A first login may wait for a password hash, or for a login service. */
const LOGIN_TIMEOUT_MS = 60_000;

export function brand() {
  return el("div", "brand", el("img", { src: "assets/icon.svg", alt: "", width: 26, height: 26 }), "Caddis");
}

/**
 * @param {() => void} signedIn runs only once the broker itself has accepted the login
 * @param {string} [why]
 */
export function signInPage(signedIn, why) {
  const user = input({ name: "username", autocomplete: "username", required: true });
  const password = input({ name: "password", autocomplete: "current-password", type: "password" });
  const token = input({ type: "password", required: true, pattern: String.raw`\s*[!-~]+\s*` });
  const [notice, fields] = [new Notice(), el("div", "fields")];
  const other = button("", () => offer(!token.isConnected), "text link");
  const form = el("form", {}, fields, notice.element, primary("Sign in"), other);

  const offer = (/** @type {boolean} */ isToken) => {
    fields.replaceChildren(
      ...(isToken ? [field("Token", token)] : [field("User name", user), field("Password", password)]),
    );
    other.textContent = isToken ? "Use a password" : "Use a token";
    fields.querySelector("input")?.focus();
  };
  form.onsubmit = async (event) => {
    event.preventDefault();
    if (form.ariaBusy === "true") return;
    form.ariaBusy = "true";
    notice.clear();
    setLogin(token.isConnected ? { token: token.value.trim() } : { user: user.value, password: password.value });
    await readStatus(undefined, LOGIN_TIMEOUT_MS).then(signedIn, (error) => {
      setLogin(null);
      notice.fail(error);
    });
    form.ariaBusy = "false";
  };

  setLogin(null);
  offer(false);
  if (why) notice.fail(why);
  return el("main", "sign-in card", brand(), el("p", "muted", `Sign in to the broker at ${location.host}.`), form);
}
