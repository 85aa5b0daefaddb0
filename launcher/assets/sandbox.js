// @ts-check
// One sandbox: its budgets, refusals, artifacts and live timeline.

import { artifactTable } from "./artifacts.js";
import { labels, refusalGroups, standing } from "./sandboxes.js";
import { action, badge, empty, facts, fill, h, input, number, poll, size, table, time } from "./ui.js";

/** @typedef {import("./ui.js").Json} Json */

const MAX_EVENTS = 1000;
/** @type {Record<string, string>} */
const TONES = { deny: "fail", error: "unknown", hold: "warn", allow: "pass" };
/** @type {Record<string, string>} */
const BROKERS = { "dns-resolver": "Names", "pkg-broker": "Packages", "fetch-broker": "Fetch", "upload-broker": "Uploads" };

/** @param {import("./ui.js").Page} page @param {string} id @returns {void} */
export function sandboxPage({ root, signal }, id) {
  const head = h("div", {}, h("h1", {}, id));
  const [budgets, refusals, artifacts] = ["budgets", "refusals", "artifacts"].map((name) => h("div", { id: name }, empty("Loading…")));
  const card = (/** @type {string} */ title, /** @type {HTMLElement} */ body) => h("section.card", {}, h("h2", {}, title), body);
  root.append(head, h("div.columns", {}, card("Budgets and tokens", budgets), card("Refusals", refusals)), timeline(signal, id), card("Artifacts", artifacts));

  poll(signal, () => `sandboxes/${id}`, (sandbox) => {
    const { record, account } = sandbox;
    const toggle = record.stopped ? action("Resume", "pass", `sandboxes/${id}/resume`) : action("Stop", "fail", `sandboxes/${id}/stop`);
    toggle.dataset.key = "stop or resume";
    fill(head,
      h("div.bar", {}, h("h1", {}, record.id), h("span.grow", {}, standing(record), account.learn && " ", account.learn && badge("warn", "learning")), toggle),
      h("div", {}, labels(record)),
      facts([["Command", sandbox.command && h("code", {}, sandbox.command)], ["Profile", record.profile], ["Opened", time(record.opened)], ["Exit code", account.exit_code]]));
    fill(budgets, budgetTable(account, sandbox.token_limits));
    fill(refusals, refusalGroups(sandbox.refusals, false));
  });
  poll(signal, () => `artifacts?sandbox=${id}`, (listed) => fill(artifacts, artifactTable(listed, "It has uploaded nothing.")));
}

/** @param {Json} account @param {Record<string, number>} tokenLimits @returns {HTMLElement} */
function budgetTable(account, tokenLimits) {
  /** @type {(name: string, used: number, limit: number | undefined, unit: (amount: number) => string) => import("./ui.js").Child[]} */
  const row = (name, used, limit, unit) => [
    name,
    limit ? h("meter", { value: String(used), max: String(limit), high: String(limit * 0.8), optimum: "0", "aria-label": name }) : null,
    limit ? `${unit(used)} of ${unit(limit)}` : unit(used),
  ];
  const channels = account.channels.filter((/** @type {Json} */ channel) => channel.limit || channel.bytes_out);
  const bytes = channels.map((/** @type {Json} */ { broker, budget, bytes_out: used, limit }) =>
    row(budget.includes("#") ? `${BROKERS[broker]}, ${budget}` : BROKERS[broker], used, limit, size));
  const metered = Object.entries(account.rules ?? {}).filter(([rule, usage]) => usage.charged || tokenLimits[rule]);
  const tokens = metered.map(([rule, usage]) => row(`Tokens, ${rule.split(" ").pop()}`, usage.charged, tokenLimits[rule], number));
  return bytes.length + tokens.length ? table(["Budget", "", "#Used"], [...tokens, ...bytes]) : empty("Nothing has been charged.");
}

/** The newest events, the latest on top. @param {AbortSignal} signal @param {string} id @returns {HTMLElement} */
function timeline(signal, id) {
  const list = h("div", { id: "events" });
  const note = h("p.dim", { hidden: true }, `Not every event is here. outgate trace show ${id} prints them all.`);
  const search = input({ type: "search", placeholder: "Filter, as in deny or docs.test", "aria-label": "Filter events" });
  const hideUnlessWanted = (/** @type {Element} */ row) => row.toggleAttribute("hidden", !row.textContent?.toLowerCase().includes(search.value.trim().toLowerCase()));
  search.addEventListener("input", () => [...list.children].forEach(hideUnlessWanted));
  let after = "";
  poll(signal, () => `sandboxes/${id}/events?after=${after}`, (answer) => {
    after = answer.after;
    const rows = answer.events.reverse().map(eventRow);
    rows.forEach(hideUnlessWanted);
    list.prepend(...rows);
    if (answer.has_gap || list.children.length > MAX_EVENTS) note.hidden = false;
    while (list.children.length > MAX_EVENTS) list.lastChild?.remove();
  });
  return h("section.card", {}, h("div.bar", {}, h("h2.grow", {}, "Timeline"), search), list, note);
}

/** @param {Json} event @returns {HTMLElement} */
function eventRow(event) {
  const clock = new Date(event.time).toLocaleTimeString("en-GB", { hour: "2-digit", minute: "2-digit", second: "2-digit", fractionalSecondDigits: 3 });
  const target = [event.detail.method, event.target].filter(Boolean).join(" ");
  const cells = [h("span.dim", {}, clock), h(`span.toned.${TONES[event.outcome]}`, {}, event.outcome), ...[event.event, target, event.reason].map((text) => h("span", {}, text))];
  const row = h("details.event", {}, h("summary", {}, cells));
  const describe = () => row.append(facts([["target", event.target], ["rule", event.rule], ["step", event.step], ...Object.entries(event.detail)]));
  row.addEventListener("toggle", describe, { once: true });
  return row;
}
