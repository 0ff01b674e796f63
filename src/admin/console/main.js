// Signing in, and the page that the address names.

import { callers, explain } from "./callers.js";
import { history as revisions } from "./history.js";
import { card, field, fill, h } from "./kit.js";
import { overview } from "./overview.js";
import { rules } from "./rules.js";

const PAGES = new Map(Object.entries({ overview, rules, callers, explain, history: revisions }));
const [main, nav, signOut] = ["main", "nav", "#sign-out"].map((selector) => document.querySelector(selector));

function show(problem) {
  // The link that the service prints holds the token. It must not stay in the browser's history.
  if (location.hash.startsWith("#token=")) {
    sessionStorage.token = decodeURIComponent(location.hash.slice("#token=".length));
    history.replaceState(null, "", "#overview");
  }
  document.querySelectorAll("dialog").forEach((box) => box.close());
  nav.hidden = signOut.hidden = !sessionStorage.token;
  if (!sessionStorage.token) return fill(main, signIn(problem)).querySelector("input").focus();

  const [wanted, query] = location.hash.slice(1).split("?");
  const name = PAGES.has(wanted) ? wanted : "overview";
  for (const anchor of nav.children) anchor.ariaCurrent = anchor.hash === `#${name}` ? "page" : null;
  document.title = `${nav.querySelector("[aria-current]").textContent} · rategate`;
  fill(main, PAGES.get(name)(Object.fromEntries(new URLSearchParams(query))));
  main.focus({ preventScroll: true });
}

function signIn(problem) {
  const onsubmit = (event) => {
    event.preventDefault();
    const { token, author } = event.target.elements;
    sessionStorage.token = token.value.trim();
    localStorage.author = author.value.trim();
    show();
  };
  const form = h(
    "form",
    { class: "stack", onsubmit },
    h("h1", {}, "Sign in"),
    field("Admin token", "token", { type: "password", required: true, pattern: "\\s*[!-~]+\\s*" }),
    field("Your name, for the history", "author", { value: localStorage.author }),
    problem && h("p", { class: "error", role: "alert" }, problem),
    h("button", { class: "primary" }, "Sign in"),
  );
  return h("div", { class: "narrow" }, card(null, form));
}

function leave(problem) {
  if (!sessionStorage.token) return;
  sessionStorage.removeItem("token");
  show(problem);
}

signOut.addEventListener("click", () => leave());
addEventListener("unauthorized", () => leave("That token is wrong."));
addEventListener("hashchange", () => show());
addEventListener("keydown", (event) => {
  const search = document.querySelector("input[type=search]");
  if (event.key !== "/" || !search || event.target.closest("input, textarea, dialog")) return;
  event.preventDefault();
  search.focus();
});
show();
