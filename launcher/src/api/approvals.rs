//! The API's routes for approvals and `break-glass`.

use axum::Extension;
use axum::extract::State;
use outgate_control::{ApprovalDecision, BadInput, Database, rule_on};
use outgate_trace::SandboxId;
use serde::Deserialize;

use super::Shared;
use super::reply::{ApiResult, Body, Id, Lifetime, Note, Operator, Parameters, aside, at_once, json};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Filter {
    sandbox: Option<SandboxId>,
    #[serde(default)]
    all: bool,
}

pub(super) async fn list(
    State(reloader): Shared,
    Parameters(Filter { sandbox, all }): Parameters<Filter>,
) -> ApiResult {
    aside(move || json(&Database::open(&reloader.state)?.approvals(sandbox.as_ref(), all)?)).await
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct ApprovalOptions {
    ttl: Option<Lifetime>,
    uses: Option<u32>,
    note: Option<String>,
}

pub(super) async fn approve(
    State(reloader): Shared,
    Extension(operator): Extension<Operator>,
    Id(id): Id<String>,
    Body(terms): Body<ApprovalOptions>,
) -> ApiResult {
    let approval_decision = ApprovalDecision::Approve { ttl: terms.ttl.map(|ttl| ttl.0), uses: terms.uses };
    aside(move || json(&rule_on(&reloader.state, &id, approval_decision, &operator.says(terms.note))?)).await
}

pub(super) async fn deny(
    State(reloader): Shared,
    Extension(operator): Extension<Operator>,
    Id(id): Id<String>,
    Body(Note { note }): Body<Note>,
) -> ApiResult {
    aside(move || json(&rule_on(&reloader.state, &id, ApprovalDecision::Deny, &operator.says(note))?)).await
}

pub(super) async fn revoke(
    State(reloader): Shared,
    Extension(operator): Extension<Operator>,
    Id(id): Id<String>,
    Body(Note { note }): Body<Note>,
) -> ApiResult {
    at_once(move || json(&rule_on(&reloader.state, &id, ApprovalDecision::Revoke, &operator.says(note))?))
        .await
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct BreakGlassRequest {
    reason: String,
    ttl: Lifetime,
    host: Option<String>,
}

pub(super) async fn break_glass(
    State(reloader): Shared,
    Extension(operator): Extension<Operator>,
    Id(id): Id,
    Body(glass): Body<BreakGlassRequest>,
) -> ApiResult {
    aside(move || {
        let scope = glass.host.map(|host| host.parse()).transpose().map_err(BadInput)?.unwrap_or_default();
        json(&outgate_control::break_glass(
            &reloader.state,
            &id,
            &scope,
            glass.ttl.0,
            &operator.says(Some(glass.reason)),
        )?)
    })
    .await
}
