//! The console's routes for approvals.

use axum::extract::State;
use outgate_control::{Approval, ApprovalDecision, ApprovalStatus, Database, rule_on};
use serde::Deserialize;
use serde_json::json;

use super::{Shared, shown};
use crate::api::reply::{ApiResult, Body, Id, Note, aside, at_once};
use crate::asking::answer::{self, Answer};
use crate::asking::is_answerable;

const MAX_LISTED: usize = 200;

/// The oldest questions, so that a new one never moves another under the pointer, and the newest answers.
pub(super) async fn list(State(console): Shared) -> ApiResult {
    aside(move || {
        let database = Database::open(&console.state)?;
        let (mut pending, answered): (Vec<_>, Vec<_>) =
            database.approvals(None, false)?.into_iter().partition(|approval| approval.status == ApprovalStatus::Pending);
        pending.retain(|question| is_answerable(&database, question));
        let with_answers = |question: &Approval| {
            json!({ "approval": question, "answers": Vec::from_iter(Answer::all_for(question).into_iter().map(Answer::name)) })
        };
        shown(json!({
            "waiting": pending.len(),
            "pending": Vec::from_iter(pending.iter().take(MAX_LISTED).map(with_answers)),
            "answered": Vec::from_iter(answered.iter().rev().take(MAX_LISTED)),
        }))
    })
    .await
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Given {
    answer: Answer,
    note: Option<String>,
}

pub(super) async fn answer(
    State(console): Shared,
    Id(id): Id<String>,
    Body(given): Body<Given>,
) -> ApiResult {
    aside(move || {
        let done =
            answer::give(&console.settings, &console.state, &id, given.answer, &console.actor(given.note))?;
        shown(json!({ "done": done }))
    })
    .await
}

pub(super) async fn revoke(
    State(console): Shared,
    Id(id): Id<String>,
    Body(Note { note }): Body<Note>,
) -> ApiResult {
    at_once(move || {
        let revoked = rule_on(&console.state, &id, ApprovalDecision::Revoke, &console.actor(note))?;
        shown(json!({ "done": format!("revoked the grant for {}", revoked.target) }))
    })
    .await
}
