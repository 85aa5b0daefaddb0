// @ts-check
// The list of sandboxes, and the refusals of many.

import { announce, badge, empty, fill, h, input, number, poll, sandboxLink, select, size, table, time } from "./ui.js";

/** @typedef {import("./ui.js").Json} Json */
/** @typedef {import("./ui.js").Page} Page */

const STATES = ["open", "closed", "stopped", "paused", "abandoned"];
/** @type {Record<string, string>} */
const TONES = { open: "pass", paused: "warn", abandoned: "fail" };

/** @type {(record: Json) => import("./ui.js").Child[]} */
export const standing = (record) => [
  badge(TONES[record.status] ?? "", record.status),
  record.stopped && " ", record.stopped && badge("fail", "stopped"),
  record.break_glass && " ", record.break_glass && badge("fail", "break-glass"),
];
/** @type {(record: Json) => HTMLElement[]} */
export const labels = (record) => Object.entries(record.labels).map(([key, value]) => h("span.label", {}, `${key}=${value}`));

/** Changes the page's query, which the address keeps. @param {URLSearchParams} query @param {Record<string, string>} changes @returns {void} */
function refine(query, changes) {
  for (const [key, value] of Object.entries(changes)) value ? query.set(key, value) : query.delete(key);
  history.replaceState(null, "", `${location.hash.split("?")[0]}?${query}`);
  dispatchEvent(new Event("changed"));
}

/** @param {string} title @param {URLSearchParams} query @returns {HTMLElement} */
function filterBar(title, query) {
  const search = input({ type: "search", placeholder: "Filter by ID, or by label as in run=nightly", "aria-label": "Filter", value: query.get("search") ?? "" });
  const state = select("State", [["", "Any state"], ...STATES.map((name) => [name, name])]);
  state.value = query.get("state") ?? "";
  const change = () => refine(query, { search: search.value, state: state.value, page: "" });
  return h("div.bar", { input: change }, h("h1.grow", {}, title), search, state);
}

/** @param {Page} page @returns {void} */
export function sandboxesPage({ root, signal, query }) {
  const list = h("section.card", {}, empty("Loading…"));
  root.append(filterBar("Sandboxes", query), list);
  const row = (/** @type {Json} */ { record, counts }) => {
    const figure = (/** @type {string} */ key, tone = "") => (counts ? h(counts[key] && tone ? `span.toned.${tone}` : "span", {}, number(counts[key])) : "?");
    return [
      [sandboxLink(record.id), h("div", {}, labels(record))], [...standing(record), counts?.tripwires > 0 && " ", counts?.tripwires > 0 && badge("fail", "tripwire")],
      time(record.opened), figure("allowed"), figure("refused", "fail"), figure("failed", "unknown"), figure("tokens"), counts ? size(counts.bytes_out) : "?",
    ];
  };
  poll(signal, () => `sandboxes?${query}`, ({ total, page_size: pageSize, rows }) => {
    const page = Number(query.get("page"));
    const turn = (/** @type {string} */ label, /** @type {number} */ to) =>
      h("button", { "data-key": label, disabled: to < 0 || to * pageSize >= total, click: () => refine(query, { page: String(to) }) }, label);
    if (total === 0) {
      const isFiltered = query.has("search") || query.has("state");
      return fill(list, isFiltered ? empty("No sandbox matches this filter.") : empty("No sandbox yet. Start one with ", h("code", {}, "outgate run -- COMMAND"), "."));
    }
    fill(list,
      table(["Sandbox", "State", "Opened", "#Allowed", "#Refused", "#Failed", "#Tokens", "#Bytes out"], rows.map(row)),
      h("div.bar", {}, h("span.dim.grow", { id: "range" }, `${number(page * pageSize + 1)} to ${number(page * pageSize + rows.length)} of ${number(total)}`),
        total > pageSize && [turn("Newer", page - 1), turn("Older", page + 1)]));
  });
}

/** Text whose parts between backticks are shown as code. @param {string} text @returns {(string | HTMLElement)[]} */
function withCode(text) {
  return text.split("`").map((part, place) => (place % 2 ? h("code", {}, part) : part));
}

/** @param {Json} refusals @param {boolean} namesSandboxes @returns {HTMLElement[]} */
export function refusalGroups({ total, rows }, namesSandboxes) {
  const one = (/** @type {Json} */ { reason, fix, group }) => {
    const isCommand = fix.startsWith("outgate ");
    const copy = () => navigator.clipboard.writeText(fix).then(() => announce("pass", "copied"), (error) => announce("fail", error));
    return h("div.group", {},
      h("div", {}, badge(group.is_failure ? "unknown" : "fail", reason), ` ${number(group.count)} × `, group.message),
      group.targets.map((/** @type {string} */ target) => h("div", {}, h("code.dim", {}, target))),
      fix && h("div.bar", {}, (isCommand ? h("code.remedy", {}, fix) : h("span.remedy", {}, withCode(fix))), isCommand && h("button", { "data-key": fix, click: copy }, "Copy")),
      namesSandboxes && h("div.dim", {}, "In ", group.sandboxes.slice(0, 5).flatMap((/** @type {string} */ id) => [sandboxLink(id), " "]),
        group.sandboxes.length > 5 && `and ${group.sandboxes.length - 5} more`));
  };
  if (total === 0) return [empty("Nothing was refused.")];
  return [...rows.map(one), ...(total > rows.length ? [h("p.dim", {}, `And ${number(total - rows.length)} rarer ones, which outgate trace why lists.`)] : [])];
}

/** @param {Page} page @returns {void} */
export function refusalsPage({ root, signal, query }) {
  const list = h("section.card", {}, empty("Loading…"));
  root.append(filterBar("Refusals", query), list);
  poll(signal, () => `refusals?${query}`, ({ matching, read, unreadable, refusals }) =>
    fill(list, refusalGroups(refusals, true),
      matching > read && h("p.dim", {}, `These are of the newest ${read} of ${number(matching)} sandboxes. outgate trace summary covers them all.`),
      unreadable > 0 && h("p.toned.fail", {}, `The traces of ${unreadable} can't be read.`)));
}
