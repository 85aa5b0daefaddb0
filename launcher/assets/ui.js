// @ts-check
// What every page uses: elements, requests and polling. Text is only ever set as text.

/** @typedef {Node | string | number | null | undefined | false} Child */
/** What the server sent. @typedef {any} Json */
/** A page adds its elements to `root`, and stops when `signal` aborts. @typedef {{root: HTMLElement, signal: AbortSignal, query: URLSearchParams}} Page */

const MIN_PAUSE_MS = 1000;
const OUTCOME_MS = 6000;
let outcomeTimer = 0;

/** @type {(id: string) => HTMLElement} */
export const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/**
 * An element. `name` may have classes after it, as in "span.badge.warn".
 * @param {string} name
 * @param {Record<string, string | boolean | ((event: Event) => unknown)>} attributes
 * @param {...(Child | Child[])} children
 * @returns {HTMLElement}
 */
export function h(name, attributes = {}, ...children) {
  const [tag, ...classes] = name.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes.filter(Boolean));
  for (const [key, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(key, value);
    else if (value !== false) element.setAttribute(key, value === true ? "" : value);
  }
  element.append(...nodes(children.flat()));
  return element;
}

/** @type {(children: Child[]) => (Node | string)[]} */
const nodes = (children) => children.flatMap((child) => (child instanceof Node ? child : child || child === 0 ? String(child) : []));

/** @type {(attributes: Parameters<typeof h>[1]) => HTMLInputElement} */
export const input = (attributes) => /** @type {HTMLInputElement} */ (h(attributes?.type === "checkbox" ? "input" : "input.grow", attributes));

/** @type {(label: string, options: string[][]) => HTMLSelectElement} */
export const select = (label, options) =>
  /** @type {HTMLSelectElement} */ (h("select", { "aria-label": label }, options.map(([value, text]) => h("option", { value }, text))));

/** @type {(tone: string, text: string) => HTMLElement} */
export const badge = (tone, text) => h(`span.badge.${tone}`, {}, text);
/** @type {(...text: Child[]) => HTMLElement} */
export const empty = (...text) => h("p.empty", {}, text);
/** @type {(number: number) => string} */
export const number = (number) => number.toLocaleString("en");
/** @type {(id: string) => HTMLElement} */
export const sandboxLink = (id) => h("a", { href: `#/sandboxes/${id}` }, id);
/** @type {(stamp: string) => string} */
export const time = (stamp) => new Date(stamp).toLocaleString(undefined, { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", second: "2-digit" });

/** @param {number} bytes @returns {string} */
export function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(bytes || 1) / 10));
  return `${Number((bytes / 1024 ** power).toFixed(1))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** A list of names and values, without those that have none. @param {[string, Json][]} pairs @returns {HTMLElement} */
export function facts(pairs) {
  const known = pairs.filter(([, value]) => value !== null && value !== undefined && value !== "");
  const shown = (/** @type {Json} */ value) => (value instanceof Node || typeof value === "string" ? value : JSON.stringify(value));
  return h("dl.facts", {}, known.flatMap(([name, value]) => [h("dt", {}, name), h("dd", {}, shown(value))]));
}

/** A heading that begins with # is of a column of numbers. @param {string[]} headings @param {(Child | Child[])[][]} rows @returns {HTMLElement} */
export function table(headings, rows) {
  const kind = (/** @type {number} */ column) => (headings[column].startsWith("#") ? ".number" : "");
  const names = headings.map((heading) => heading.replace("#", ""));
  const cells = (/** @type {(Child | Child[])[]} */ row) => row.map((cell, column) => h(`td${kind(column)}`, { "data-heading": names[column] }, cell));
  return h("table", {},
    h("thead", {}, h("tr", {}, names.map((name, column) => h(`th${kind(column)}`, { scope: "col" }, name)))),
    h("tbody", {}, rows.map((row) => h("tr", {}, cells(row)))));
}

/** Replaces an element's contents, and gives the focus to what stands for the control that had it. @param {HTMLElement} place @param {...(Child | Child[])} children @returns {void} */
export function fill(place, ...children) {
  const identity = (/** @type {Element | null} */ control) => control?.getAttribute("data-key") ?? control?.getAttribute("href");
  const focused = place.contains(document.activeElement) && identity(document.activeElement);
  place.replaceChildren(...nodes(children.flat()));
  const same = focused && [...place.querySelectorAll("a, button")].find((control) => identity(control) === focused);
  if (same instanceof HTMLElement) same.focus({ preventScroll: true });
}

/** With a `body` it is a POST. @param {string} path @param {{body?: object, signal?: AbortSignal}} options @returns {Promise<Json>} */
export async function call(path, { body, signal } = {}) {
  const headers = { Authorization: `Bearer ${sessionStorage.getItem("token")}` };
  const response = await fetch(`/api/${path}`, { method: body ? "POST" : "GET", headers, body: JSON.stringify(body), signal }).catch(() => {
    throw new Error("the console doesn't answer; is outgate console still running?");
  });
  const answer = await response.json();
  if (!response.ok) throw new Error(answer.detail);
  return answer;
}

/** @type {(error: unknown) => string} */
const sentence = (error) => (error instanceof Error ? error.message : String(error)).replace(/^./, (first) => first.toUpperCase());

/** Shows what an action came to. @param {string} tone @param {unknown} text @returns {void} */
export function announce(tone, text) {
  Object.assign(byId("outcome"), { textContent: sentence(text), className: `banner ${tone}`, hidden: false });
  clearTimeout(outcomeTimer);
  outcomeTimer = setTimeout(() => (byId("outcome").hidden = true), tone === "fail" ? 3 * OUTCOME_MS : OUTCOME_MS);
}

/** A button that posts, says what came of it, and has every page read again. @param {string} label @param {string} tone @param {string} path @param {() => object} body @returns {HTMLElement} */
export function action(label, tone, path, body = () => ({})) {
  let isBusy = false;
  const click = async () => {
    if (isBusy) return;
    isBusy = true;
    await call(path, { body: body() }).then((answer) => announce("pass", answer.done), (error) => announce("fail", error));
    isBusy = false;
    dispatchEvent(new Event("changed"));
  };
  return h(`button.${tone}`, { type: "button", "data-key": `${path} ${label}`, click }, label);
}

/** The error of each poll that is failing. @type {Map<object, string>} */
const troubles = new Map();

/** @param {object} source @param {string | null} text @returns {void} */
function setTrouble(source, text) {
  if (text) troubles.set(source, text);
  else troubles.delete(source);
  const [first] = troubles.values();
  Object.assign(byId("trouble"), { textContent: first ?? "", hidden: !first });
}

/**
 * Reads `path` again and again, and calls `show` when the answer is new. A slow answer makes the pause longer, and a hidden tab reads nothing.
 * @param {AbortSignal} signal @param {() => string} path @param {(answer: Json) => void} show @returns {Promise<void>}
 */
export async function poll(signal, path, show) {
  let last = "";
  let isStale = false;
  let wake = () => {};
  for (const name of ["changed", "visibilitychange"]) addEventListener(name, () => { isStale = true; wake(); }, { signal });
  signal.addEventListener("abort", () => setTrouble(path, null));
  while (!signal.aborted) {
    const began = performance.now();
    isStale = false;
    try {
      const answer = document.hidden && last ? JSON.parse(last) : await call(path(), { signal });
      setTrouble(path, null);
      if (JSON.stringify(answer) !== last) show(answer);
      last = JSON.stringify(answer);
    } catch (error) {
      if (!signal.aborted) setTrouble(path, sentence(error));
    }
    const pause = isStale ? 0 : Math.max(MIN_PAUSE_MS, 4 * (performance.now() - began));
    await new Promise((resolve) => setTimeout((wake = () => resolve(null)), pause));
  }
}
