// @ts-check
// The artifacts that wait for a decision, and one artifact with its findings and preview.

import { action, badge, empty, facts, fill, h, input, poll, sandboxLink, select, size, table, time } from "./ui.js";

/** @typedef {import("./ui.js").Json} Json */
/** @typedef {import("./ui.js").Page} Page */

/** @type {Record<string, string>} */
const TONES = { clean: "pass", findings: "fail", uninspected: "warn", released: "pass", rejected: "fail" };

/** @type {(word: string | null) => HTMLElement} */
const mark = (word) => badge(TONES[word ?? ""] ?? "", word ?? "not scanned yet");

/** @param {Json} listed @param {string} ifNone @returns {import("./ui.js").Child[]} */
export function artifactTable({ rows, has_more: hasMore, unreadable }, ifNone) {
  const row = (/** @type {Json} */ { sandbox, id, sha256, name, verdict, status, size: bytes, time: uploaded }) => [
    h("a", { href: `#/artifacts/${sandbox}?${new URLSearchParams({ artifact: id, sha256 })}` }, name),
    mark(verdict), mark(status), sandboxLink(sandbox), time(uploaded), size(bytes),
  ];
  return [
    rows.length ? table(["Name", "Verdict", "Status", "Sandbox", "Uploaded", "#Size"], rows.map(row)) : empty(ifNone),
    hasMore && h("p.dim", {}, "These are the newest. outgate artifacts list prints them all."),
    unreadable.length > 0 && h("p.toned.fail", {}, `The artifacts of ${unreadable.join(", ")} can't be read.`),
  ];
}

/** @param {Page} page @returns {void} */
export function artifactsPage({ root, signal }) {
  const list = h("section.card", {}, empty("Loading…"));
  root.append(h("div.bar", {}, h("h1", {}, "Artifacts")), list);
  poll(signal, () => "artifacts", (listed) => fill(list, artifactTable(listed, "No artifact is waiting for a decision.")));
}

/** @param {Page} page @param {string} sandbox @returns {void} */
export function artifactPage({ root, signal, query }, sandbox) {
  const about = h("div", {}, empty("Loading…"));
  const form = h("div");
  root.append(about, form);
  poll(signal, () => `sandboxes/${sandbox}/artifact?${query}`, (shown) => {
    fill(about, description(shown));
    if (!form.firstChild) form.append(decisionForm(shown));
  });
}

/** @param {Json} shown @returns {import("./ui.js").Child[]} */
function description({ artifact, report, preview, decisions }) {
  const card = (/** @type {string} */ title, /** @type {import("./ui.js").Child[]} */ ...body) => h("section.card", { id: title.toLowerCase() }, h("h2", {}, title), body);
  const findings = [
    ...(report?.findings ?? []).map((/** @type {Json} */ found) => [badge("fail", found.rule), h("code", {}, found.value), found.place]),
    ...(report?.gaps ?? []).map((/** @type {Json} */ gap) => [badge("warn", "unread"), gap.why, gap.place]),
  ];
  const lines = preview?.lines ?? report?.members ?? [];
  const caption = preview ? `${preview.is_cut ? "Its start" : "All of it"}, with secrets taken out.` : `It holds ${report?.member_count} files.`;
  const decided = decisions.map((/** @type {Json} */ made) => [made.action, made.operator, time(made.time), [made.location, made.error, made.note].filter(Boolean).join("; ")]);
  return [
    h("div.bar", {}, h("h1", {}, artifact.name), mark(artifact.verdict), mark(artifact.status)),
    facts([["Sandbox", sandboxLink(artifact.sandbox)], ["Kind", artifact.kind], ["Step", artifact.step], ["Size", size(artifact.size)], ["Type", report?.type], ["SHA-256", h("code", {}, artifact.sha256)]]),
    card("Findings", findings.length ? table(["Rule", "What", "Where"], findings) : empty("The scan found nothing."), report?.more_findings && h("p.dim", {}, "And more.")),
    lines.length ? card("Preview", h("pre", { tabindex: "0" }, lines.join("\n")), h("p.dim", {}, caption)) : card("Preview", empty("Only text and archives have one.")),
    decided.length > 0 && card("Decisions", table(["Action", "By", "When", "Details"], decided)),
  ];
}

/** @param {Json} shown @returns {HTMLElement} */
function decisionForm({ artifact, destinations, folder: usualFolder }) {
  const destination = select("Destination", [...destinations.map((/** @type {string} */ name) => [name, name]), ["", "A folder"]]);
  const folder = input({ value: usualFolder, "aria-label": "Folder", hidden: destinations.length > 0 });
  destination.addEventListener("input", () => (folder.hidden = destination.value !== ""));
  const note = input({ placeholder: "Note, for the record", "aria-label": "Note" });
  const force = input({ type: "checkbox" });
  const chosen = () => ({ artifact: artifact.id, sha256: artifact.sha256, note: note.value });
  const release = () => ({ ...chosen(), destination: destination.value, folder: folder.value, force: force.checked });
  return h("section.card", {}, h("h2", {}, "Decide"),
    h("div.bar", {}, "Release to", destination, folder),
    h("label.bar", {}, force, "Release it even if it isn't clean, or was rejected"),
    h("div.bar", {}, action("Release", "pass", `sandboxes/${artifact.sandbox}/release`, release), action("Reject", "fail", `sandboxes/${artifact.sandbox}/reject`, chosen), note));
}
