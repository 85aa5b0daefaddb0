//! Questions, grants and `break-glass`.

use axum::Extension;
use axum::extract::State;
use outgate_trace::SandboxId;
use serde::Deserialize;

use super::Shared;
use super::reply::{Answer, Body, Id, Lifetime, Note, Operator, Parameters, aside, at_once, json};
use crate::{BadInput, Registry, Ruling, rule_on};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Filter {
    sandbox: Option<SandboxId>,
    #[serde(default)]
    all: bool,
}

pub(super) async fn list(
    State(desk): Shared,
    Parameters(Filter { sandbox, all }): Parameters<Filter>,
) -> Answer {
    aside(move || json(&Registry::open(&desk.state)?.approvals(sandbox.as_ref(), all)?)).await
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Terms {
    ttl: Option<Lifetime>,
    uses: Option<u32>,
    note: Option<String>,
}

pub(super) async fn approve(
    State(desk): Shared,
    Extension(operator): Extension<Operator>,
    Id(id): Id<String>,
    Body(terms): Body<Terms>,
) -> Answer {
    let ruling = Ruling::Approve { ttl: terms.ttl.map(|ttl| ttl.0), uses: terms.uses };
    aside(move || json(&rule_on(&desk.state, &id, ruling, &operator.says(terms.note))?)).await
}

pub(super) async fn deny(
    State(desk): Shared,
    Extension(operator): Extension<Operator>,
    Id(id): Id<String>,
    Body(Note { note }): Body<Note>,
) -> Answer {
    aside(move || json(&rule_on(&desk.state, &id, Ruling::Deny, &operator.says(note))?)).await
}

pub(super) async fn revoke(
    State(desk): Shared,
    Extension(operator): Extension<Operator>,
    Id(id): Id<String>,
    Body(Note { note }): Body<Note>,
) -> Answer {
    at_once(move || json(&rule_on(&desk.state, &id, Ruling::Revoke, &operator.says(note))?)).await
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Glass {
    reason: String,
    ttl: Lifetime,
    host: Option<String>,
}

pub(super) async fn break_glass(
    State(desk): Shared,
    Extension(operator): Extension<Operator>,
    Id(id): Id,
    Body(glass): Body<Glass>,
) -> Answer {
    aside(move || {
        let scope = glass.host.map(|host| host.parse()).transpose().map_err(BadInput)?.unwrap_or_default();
        json(&crate::break_glass(&desk.state, &id, &scope, glass.ttl.0, &operator.says(Some(glass.reason)))?)
    })
    .await
}
