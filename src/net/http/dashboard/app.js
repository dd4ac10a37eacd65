// The frame around the pages, and routing by the address.

import { hasCode, login, readStatus, status } from "./api.js";
import { bridgesPage } from "./bridges.js";
import { clientPage } from "./client.js";
import { clientsPage } from "./clients.js";
import { closeIdleDialogs } from "./dialog.js";
import { roomsPage, servicesPage } from "./discovery.js";
import { button, el, emptyState, explain, select } from "./dom.js";
import { line } from "./format.js";
import { freshnessSigns, poll } from "./freshness.js";
import { groupsPage } from "./groups.js";
import { keysPage } from "./keys.js";
import { overviewPage } from "./overview.js";
import { brand, signInPage } from "./sign-in.js";
import { sleep, successive } from "./tasks.js";
import { topicsPage } from "./topics.js";
import { usersPage } from "./users.js";
import { link, readAddress, View } from "./view.js";

const STATUS_MS = 1000;

/** @type {{id: string, title: string, render: (view: View) => Node[], isForAdmins?: boolean, under?: string}[]} */
const PAGES = [
  { id: "overview", title: "Overview", render: overviewPage },
  { id: "topics", title: "Topics", render: topicsPage },
  { id: "clients", title: "Clients", render: clientsPage, isForAdmins: true },
  { id: "client", title: "Client", render: clientPage, isForAdmins: true, under: "clients" },
  { id: "groups", title: "Groups", render: groupsPage, isForAdmins: true },
  { id: "bridges", title: "Bridges", render: bridgesPage, isForAdmins: true },
  { id: "keys", title: "Keys", render: keysPage },
  { id: "services", title: "Services", render: servicesPage },
  { id: "rooms", title: "Rooms", render: roomsPage },
  { id: "users", title: "Users", render: usersPage, isForAdmins: true },
];

const screen = el("div", "screen");
const nextScreenSignal = successive();

/** @param {string} [why] */
function showSignIn(why) {
  nextScreenSignal();
  closeIdleDialogs();
  document.title = "Sign in · Caddis";
  screen.replaceChildren(signInPage(showPages, why));
  screen.querySelector("input")?.focus();
}

function showPages() {
  const signal = nextScreenSignal();
  const { admin } = status;
  const listed = PAGES.filter(({ isForAdmins, under }) => !under && (admin || !isForAdmins));
  const links = listed.map(({ id, title }) => link(title, id));
  const main = el("main");
  const frame = el("div", {}, main);
  const { light, banner } = freshnessSigns(frame, signal);
  const bar = el("header", "bar", brand(), el("nav", { ariaLabel: "Main" }, ...links), account(light));
  screen.replaceChildren(bar, frame, banner);

  const checkLogin = async () => {
    try {
      await readStatus(signal);
      if (status.admin !== admin) showPages();
    } catch (error) {
      if (!hasCode(error, "unauthenticated")) throw error;
      showSignIn("You were signed out, as the broker no longer accepts your login.");
    }
  };
  void poll(signal, checkLogin, { everyMs: STATUS_MS });

  const nextPageSignal = successive(signal);
  /** @type {View | undefined} */
  let view;
  const route = () => {
    const page = PAGES.find(({ id }) => id === readAddress().page) ?? PAGES[0];
    closeIdleDialogs();
    if (view?.page === page.id) return view.sync();
    view = new View(page.id, nextPageSignal());
    links.forEach((each, at) => (each.ariaCurrent = listed[at].id === (page.under ?? page.id) ? "page" : null));
    document.title = `${page.title} · Caddis`;
    main.className = page.id;
    main.replaceChildren(...(page.isForAdmins && !admin ? [forAdminsOnly()] : page.render(view)));
  };
  window.addEventListener("hashchange", route, { signal });
  route();
}

function forAdminsOnly() {
  return el("div", "card", emptyState("For admins only", "Sign in as an admin to see this page."));
}

/** @param {HTMLElement} light */
function account(light) {
  const theme = select(["Auto", "Light", "Dark"], localStorage.getItem("theme") ?? "Auto");
  theme.ariaLabel = "Theme";
  theme.onchange = () => {
    localStorage.setItem("theme", theme.value);
    applyTheme();
  };
  const element = el("div", "account", light, theme);
  if (status.user !== null) element.append(el("span", "user", line(status.user, 40)));
  // Reloading forgets the password, and with it everything that was read under it.
  if (login) element.append(button("Sign out", () => location.reload()));
  else if (!status.admin) element.append(button("Sign in", () => showSignIn()));
  return element;
}

function applyTheme() {
  document.documentElement.dataset.theme = localStorage.getItem("theme") ?? "Auto";
  window.dispatchEvent(new Event("themechange"));
}

/** Shows no page before the broker has said whom it takes us for. */
async function start() {
  for (const signal = nextScreenSignal(); ; await sleep(STATUS_MS, signal)) {
    try {
      await readStatus();
      break;
    } catch (error) {
      if (hasCode(error, "unauthenticated")) return showSignIn();
      screen.replaceChildren(el("main", "sign-in card", brand(), el("p", "notice", `${explain(error)} Trying again…`)));
    }
  }
  showPages();
}

applyTheme();
matchMedia("(prefers-color-scheme: dark)").onchange = applyTheme;
document.body.replaceChildren(screen);
void start();
