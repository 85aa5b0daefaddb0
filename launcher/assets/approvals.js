// @ts-check
// The inbox of questions, and the answers that still hold.

import { action, badge, empty, facts, fill, h, input, poll, sandboxLink, table, time } from "./ui.js";

/** @typedef {import("./ui.js").Json} Json */

/** The label and the tone of each answer's button. @type {Record<string, [string, string]>} */
const ANSWERS = { once: ["Allow once", "pass"], sandbox: ["For this sandbox", ""], always: ["Always, in the policy", ""], no: ["Deny", "fail"] };
/** A question that has just moved into another's place takes no click for this long. */
const SETTLE_MS = 500;

/** @param {import("./ui.js").Page} page @returns {void} */
export function approvalsPage({ root, signal }) {
  const inbox = h("div", { id: "inbox" });
  const none = h("section.card", { hidden: true }, empty("No request is waiting. A rule with approval = true, or outgate run --ask, sends them here."));
  const more = h("p.dim");
  const answered = h("div", { id: "answered" });
  root.append(h("div.bar", {}, h("h1", {}, "Approvals")), none, inbox, more, h("section.card", {}, h("h2", {}, "Answers that still hold"), answered));

  // A question keeps its element, and so whatever has been typed in it.
  /** @type {Map<string, HTMLElement>} */
  const shown = new Map();
  poll(signal, () => "approvals", (listed) => {
    const waiting = new Set(listed.pending.map((/** @type {Json} */ question) => question.approval.id));
    for (const [id, card] of [...shown].filter(([id]) => !waiting.has(id))) {
      card.remove();
      shown.delete(id);
      inbox.inert = true;
      setTimeout(() => (inbox.inert = false), SETTLE_MS);
    }
    for (const question of listed.pending.filter((/** @type {Json} */ question) => !shown.has(question.approval.id))) {
      shown.set(question.approval.id, inbox.appendChild(questionCard(question)));
    }
    none.hidden = listed.waiting > 0;
    more.textContent = listed.waiting > shown.size ? `${listed.waiting - shown.size} more are waiting.` : "";
    fill(answered, listed.answered.length ? table(["Target", "Answer", "Sandbox", "By", "Until", ""], listed.answered.map(answerRow)) : empty("None."));
  });
}

/** @param {Json} question @returns {HTMLElement} */
function questionCard({ approval, answers }) {
  const note = input({ placeholder: "Note, for the record", "aria-label": "Note" });
  const button = (/** @type {string} */ answer) => action(...ANSWERS[answer], `approvals/${approval.id}/answer`, () => ({ answer, note: note.value }));
  const seen = Object.entries(approval.facts).map(([name, value]) => /** @type {[string, Json]} */ ([name, ["query", "body"].includes(name) ? h("pre", {}, value) : value]));
  return h("section.card.question.warn", {},
    h("h2", {}, badge("warn", approval.kind), " ", approval.target),
    facts([["sandbox", sandboxLink(approval.sandbox)], ["asked", time(approval.asked)], ["step", approval.step], ["rule", approval.rule], ["credential", approval.credential], ...seen]),
    h("div.bar", {}, answers.map(button), note));
}

/** @param {Json} approval @returns {(import("./ui.js").Child | import("./ui.js").Child[])[]} */
function answerRow(approval) {
  const isGrant = approval.status === "approved";
  return [
    approval.target, badge(isGrant ? "pass" : "fail", approval.status), sandboxLink(approval.sandbox),
    [approval.operator, h("div.dim", {}, approval.note)], time(approval.expires),
    isGrant && approval.kind !== "release" && action("Revoke", "fail", `approvals/${approval.id}/revoke`),
  ];
}
