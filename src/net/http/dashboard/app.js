// Signing in, the frame around the pages, and routing by the URL's fragment.

import { hasCode, login, request, setLogin } from "./api.js";
import { clientsPage } from "./clients.js";
import { roomsPage, servicesPage } from "./discovery.js";
import { button, el, field, form, input, select } from "./dom.js";
import { keysPage } from "./keys.js";
import { overviewPage } from "./overview.js";
import { successive } from "./tasks.js";
import { topicsPage } from "./topics.js";

/** @type {{id: string, title: string, render: (signal: AbortSignal, query: URLSearchParams) => HTMLElement[]}[]} */
const PAGES = [
  { id: "overview", title: "Overview", render: overviewPage },
  { id: "topics", title: "Topics", render: topicsPage },
  { id: "clients", title: "Clients", render: clientsPage },
  { id: "keys", title: "Keys", render: keysPage },
  { id: "services", title: "Services", render: servicesPage },
  { id: "rooms", title: "Rooms", render: roomsPage },
];

const nextPageSignal = successive(new AbortController().signal);

function brand() {
  return el("div", "brand", el("img", { src: "assets/icon.svg", alt: "", width: 26, height: 26 }), "Caddis");
}

/** Learns what the login may do by asking for something that only admins get. Throws if it is not let in. */
async function isAdmin() {
  try {
    await request("session/list", { limit: 1 });
    return true;
  } catch (error) {
    if (hasCode(error, "unauthenticated") || hasCode(error, "unreachable")) throw error;
    return !hasCode(error, "forbidden");
  }
}

function showSignIn() {
  nextPageSignal();
  window.onhashchange = null;
  const user = input({ name: "username", autocomplete: "username", required: true });
  const password = input({ name: "password", autocomplete: "current-password", type: "password" });
  const fields = [field("User name", user), field("Password", password)];
  const signIn = form(fields, [el("button", "primary", "Sign in")], async () => {
    setLogin({ user: user.value, password: password.value });
    showPages(await isAdmin());
  });
  const hint = el("p", {}, `Use a user name and password of the broker at ${location.host}.`);
  document.body.replaceChildren(el("main", "sign-in card", brand(), hint, signIn));
  user.focus();
}

/** @param {boolean} admin */
function showPages(admin) {
  const links = PAGES.map(({ id, title }) => el("a", { href: `#${id}` }, title));
  const account = el("div", "account", themeChoice());
  // Reloading forgets the password, and with it everything that was read under it.
  if (login)
    account.append(
      el("span", {}, login.user),
      button("Sign out", () => location.reload()),
    );
  else if (!admin) account.append(button("Sign in", showSignIn));
  const main = el("main");
  document.body.replaceChildren(
    el("header", "bar", brand(), el("nav", { ariaLabel: "Main" }, ...links), account),
    main,
  );

  const route = () => {
    const [id, ...query] = location.hash.slice(1).split("?");
    const page = PAGES.find((candidate) => candidate.id === id) ?? PAGES[0];
    links.forEach((link, at) => (link.ariaCurrent = PAGES[at] === page ? "page" : null));
    document.title = `${page.title} · Caddis`;
    document.querySelector("dialog")?.close();
    main.className = page.id;
    main.replaceChildren(...page.render(nextPageSignal(), new URLSearchParams(query.join("?"))));
  };
  window.onhashchange = route;
  route();
}

function themeChoice() {
  const choice = select(["Auto", "Light", "Dark"], localStorage.getItem("theme") ?? "Auto");
  choice.ariaLabel = "Theme";
  choice.onchange = () => {
    localStorage.setItem("theme", choice.value);
    applyTheme();
  };
  return choice;
}

function applyTheme() {
  document.documentElement.dataset.theme = localStorage.getItem("theme") ?? "Auto";
  window.dispatchEvent(new Event("themechange"));
}

applyTheme();
matchMedia("(prefers-color-scheme: dark)").onchange = applyTheme;
// If the broker is away, the pages say so and keep trying.
isAdmin().then(showPages, (error) => (hasCode(error, "unauthenticated") ? showSignIn() : showPages(false)));
