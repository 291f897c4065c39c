// The frame: who is signed in, the sections, and which page the address names.

import { choosePrivatePath, get, request, send } from "./api.js";
import { h, update } from "./dom.js";
import { Page, showAlert } from "./page.js";
import { comparePage } from "./pages/compare.js";
import { datasetPage, datasetsPage } from "./pages/datasets.js";
import { jobPage } from "./pages/job.js";
import { jobsPage } from "./pages/jobs.js";
import { modelPage, modelsPage } from "./pages/models.js";
import { poolsPage } from "./pages/pools.js";
import { usagePage } from "./pages/usage.js";
import { userPage, usersPage } from "./pages/users.js";
import { card, empty } from "./widgets.js";

const SECTIONS = new Map([
  ["jobs", { title: "Jobs", list: jobsPage, one: jobPage }],
  ["pools", { title: "Pools", list: poolsPage }],
  ["datasets", { title: "Datasets", list: datasetsPage, one: datasetPage }],
  ["models", { title: "Models", list: modelsPage, one: modelPage }],
  ["usage", { title: "Usage", list: usagePage }],
  ["users", { title: "Users", list: usersPage, one: userPage, forAdmins: true }],
  ["compare", { list: comparePage }],
]);

const main = document.querySelector("main");
let user = null;
let page = null;

function show() {
  page?.leave();
  showAlert(null);
  const [path, search] = location.hash.slice(2).split("?");
  const [name, id] = (path || "jobs").split("/");
  showFrame(name);
  if (!user) return showSignIn();

  const section = SECTIONS.get(name);
  page = new Page({ user, id, query: new URLSearchParams(search), onSignedOut: () => become(null) });
  page.setTitle(section?.title ?? "Dashboard");
  main.replaceChildren(page.element);
  ((id ? section?.one : section?.list) ?? missingPage)(page);
  main.focus({ preventScroll: true });
  scrollTo(0, 0);
}

function become(someone) {
  user = someone;
  show();
}

function missingPage(page) {
  page.element.append(card(null, empty("There is no such page", h("a", { href: "#/" }, "Back to the jobs"))));
}

function showFrame(current) {
  const listed = [...SECTIONS].filter(([, section]) => user && section.title && (user.admin || !section.forAdmins));
  const item = ([name, { title }]) => h("a", { href: `#/${name}`, "aria-current": name === current && "page" }, title);
  update(document.querySelector("nav"), listed.map(item), h("a", { href: "swagger/" }, "API"));
  const signOut = () =>
    send("DELETE", "session").then(
      () => become(null),
      (error) => showAlert(error.message),
    );
  update(
    document.getElementById("account"),
    user && h("a", { href: `#/users/${user.id}`, title: "Your keys" }, user.name),
    h("button", { onclick: switchTheme, "aria-label": "Switch between light and dark" }, "◐"),
    user && h("button", { onclick: signOut }, "Sign out"),
  );
}

function showSignIn() {
  document.title = "Sign in · taod";
  const key = h("input", { id: "key", type: "password", required: true, autocomplete: "current-password" });
  const signIn = async (event) => {
    event.preventDefault();
    const headers = { Authorization: `Bearer ${key.value.trim()}` };
    choosePrivatePath();
    try {
      become(await (await request("POST", "session", { headers })).json());
    } catch (error) {
      showAlert(error.status === 401 ? "That key is unknown or revoked, or its user is disabled." : error.message);
    }
  };
  const advice = [
    "Ask an admin for one. A new server saves its admin’s key as ",
    h("code", {}, "taod-data/admin.key"),
    ".",
  ];
  main.replaceChildren(
    h(
      "form",
      { class: "card sign-in", onsubmit: signIn },
      h("h1", {}, "Sign in"),
      h("label", { for: "key" }, "Your key"),
      key,
      h("button", { class: "primary" }, "Sign in"),
      h("p", { class: "muted" }, advice),
    ),
  );
  key.focus();
}

function switchTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const theme = (document.documentElement.dataset.theme || system) === "dark" ? "light" : "dark";
  // Choosing the system's own theme goes back to following it.
  localStorage.theme = document.documentElement.dataset.theme = theme === system ? "" : theme;
}

document.documentElement.dataset.theme = localStorage.theme ?? "";
addEventListener("hashchange", show);
become(await get("me").catch(() => null));
