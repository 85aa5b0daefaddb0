//! Health, metrics, reloading, and what describes the instance.

use axum::Extension;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use serde_json::json;

use super::Shared;
use super::reply::{Answer, Body, JSON, Note, Operator, aside, json, typed};
use crate::readiness::{full_status, status};
use crate::supervisor::Status;
use crate::telemetry::{self, METRICS_TYPE};
use crate::{Readiness, Registry};

/// Red only for what a restart could mend.
pub(super) async fn health(State(desk): Shared) -> Answer {
    aside(move || status(&desk.state, &desk.instance).and_then(|_| json(&json!({ "ok": true })))).await
}

/// For the liveness probe of a broker that has a container of its own.
pub(super) async fn broker_health(
    State(desk): Shared,
    axum::extract::Path(name): axum::extract::Path<String>,
) -> Answer {
    aside(move || {
        match status(&desk.state, &desk.instance)?.brokers.iter().find(|(role, _)| role.name() == name) {
            Some((_, broker)) if broker.is_up => json(&json!({ "ok": true })),
            Some((role, _)) => anyhow::bail!("{role} is not running"),
            None => Err(crate::error::NotFound("there is no such broker".to_owned()).into()),
        }
    })
    .await
}

pub(super) async fn readiness(State(desk): Shared) -> Answer {
    aside(move || {
        let readiness = Readiness::of(&desk.state, &desk.instance);
        let code = if readiness.ok { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
        Ok((code, json(&readiness)?).into_response())
    })
    .await
}

pub(super) async fn metrics(State(desk): Shared) -> Answer {
    aside(move || {
        let pending = Registry::existing(&desk.state)
            .and_then(|registry| registry.map_or(Ok(0), |registry| registry.count_pending(&desk.instance)));
        let status = Status {
            pending_approvals: pending.unwrap_or_default(),
            ..full_status(&desk.state, &desk.instance)?
        };
        Ok(typed(METRICS_TYPE, telemetry::metrics(&status)))
    })
    .await
}

pub(super) async fn reload(
    State(desk): Shared,
    Extension(operator): Extension<Operator>,
    Body(Note { note }): Body<Note>,
) -> Answer {
    aside(move || json(&desk.reload(&operator.says(note))?)).await
}

pub(super) async fn authority(State(desk): Shared) -> Answer {
    let pem = move || Ok(crate::lasting_authority(&desk.state)?.certificate_pem().to_owned());
    aside(move || pem().map(|pem| typed("application/x-pem-file", pem))).await
}

pub(super) async fn description() -> impl IntoResponse {
    typed(JSON, include_str!("../../../docs/openapi.json"))
}
