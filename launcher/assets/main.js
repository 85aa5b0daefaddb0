// @ts-check
// Takes the token from the address, chooses the page, and handles the keys.

import { approvalsPage } from "./approvals.js";
import { artifactPage, artifactsPage } from "./artifacts.js";
import { sandboxPage } from "./sandbox.js";
import { refusalsPage, sandboxesPage } from "./sandboxes.js";
import { byId, empty, poll } from "./ui.js";

const tabs = [...document.querySelectorAll("nav a")].map((tab) => /** @type {HTMLAnchorElement} */ (tab));
let current = new AbortController();

/** @returns {void} */
function route() {
  if (location.hash.startsWith("#token=")) {
    sessionStorage.setItem("token", location.hash.slice("#token=".length));
    history.replaceState(null, "", "#/sandboxes");
    dispatchEvent(new Event("changed"));
  }
  current.abort();
  current = new AbortController();
  const [path, query] = location.hash.slice(2).split("?");
  const [section, id] = (path || "sandboxes").split("/");
  const page = { root: byId("page"), signal: current.signal, query: new URLSearchParams(query) };
  page.root.replaceChildren();
  for (const tab of tabs) tab.ariaCurrent = tab.hash === `#/${section}` ? "page" : null;
  if (section === "sandboxes") id ? sandboxPage(page, encodeURIComponent(id)) : sandboxesPage(page);
  else if (section === "artifacts") id ? artifactPage(page, encodeURIComponent(id)) : artifactsPage(page);
  else if (section === "approvals") approvalsPage(page);
  else if (section === "refusals") refusalsPage(page);
  else page.root.append(empty("There is no such page."));
  page.root.focus({ preventScroll: true });
}

/** Moves the focus to the next or the previous row. @param {number} step @returns {void} */
function moveFocus(step) {
  const rows = [...byId("page").querySelectorAll("tbody tr, .question, .group, .event")];
  const position = rows.findIndex((row) => row.contains(document.activeElement));
  const later = step > 0 ? rows.slice(position + 1) : rows.slice(0, Math.max(position, 0)).reverse();
  const control = later.map((row) => row.querySelector("a, button, summary")).find(Boolean);
  if (control instanceof HTMLElement) control.focus();
}

addEventListener("keydown", (event) => {
  const isTyping = event.target instanceof HTMLInputElement || event.target instanceof HTMLSelectElement;
  if (event.key === "Escape") return byId("page").focus({ preventScroll: true });
  if (isTyping || event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.key === "/") byId("page").querySelector("input")?.focus();
  else if (event.key === "j" || event.key === "k") moveFocus(event.key === "j" ? 1 : -1);
  else if (tabs[Number(event.key) - 1]) tabs[Number(event.key) - 1].click();
  else return;
  event.preventDefault();
});
addEventListener("hashchange", route);
route();
poll(new AbortController().signal, () => "approvals", ({ waiting }) => {
  Object.assign(byId("waiting"), { textContent: String(waiting), hidden: !waiting });
  document.title = waiting ? `(${waiting}) Outgate` : "Outgate";
});
