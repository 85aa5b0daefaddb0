//! Health, metrics, reloading, and what describes the instance.

use std::time::Duration;

use anyhow::Result;
use axum::Extension;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use serde_json::json;

use super::Shared;
use super::reply::{Answer, Body, JSON, Note, Operator, aside, json, typed};
use crate::orders::{Errand, Order, Task};
use crate::supervisor::Status;
use crate::telemetry::{self, METRICS_TYPE};
use crate::{Desk, Registry};

/// A probe wants to hear that `control` is away, not to wait for it.
const TO_REACH: Duration = Duration::from_millis(500);
const PATIENCE: Duration = Duration::from_secs(2);
/// With less, events are about to fail.
const MIN_FREE_BYTES: u64 = 1 << 20;

fn status(desk: &Desk) -> Result<Status> {
    let order = Order::anonymous(Task::Status);
    let errand = Errand { to_reach: TO_REACH, patience: PATIENCE, ..order.errand() };
    errand.to_one(&desk.state, &desk.instance)
}

/// The same, with what is found out here so that `control` needn't wait for the disk.
fn full_status(desk: &Desk) -> Result<Status> {
    let mut status = status(desk)?;
    let is_full = rustix::fs::statvfs(desk.state.root()).is_ok_and(|disk| {
        disk.f_bavail.saturating_mul(disk.f_frsize) < MIN_FREE_BYTES
            || (disk.f_files > 0 && disk.f_favail == 0)
    });
    status.troubles.extend(is_full.then(|| "the disk that holds the state folder is full".to_owned()));
    Ok(status)
}

/// Red only for what a restart could mend.
pub(super) async fn health(State(desk): Shared) -> Answer {
    aside(move || status(&desk).and_then(|_| json(&json!({ "ok": true })))).await
}

/// For the liveness probe of a broker that has a container of its own.
pub(super) async fn broker_health(
    State(desk): Shared,
    axum::extract::Path(name): axum::extract::Path<String>,
) -> Answer {
    aside(move || match status(&desk)?.brokers.iter().find(|(role, _)| role.name() == name) {
        Some((_, broker)) if broker.is_up => json(&json!({ "ok": true })),
        Some((role, _)) => anyhow::bail!("{role} is not running"),
        None => Err(crate::error::NotFound("there is no such broker".to_owned()).into()),
    })
    .await
}

pub(super) async fn readiness(State(desk): Shared) -> Answer {
    aside(move || {
        let (troubles, lag) = match full_status(&desk) {
            Ok(status) => (status.troubles, Some(status.collector.waiting)),
            Err(error) => (vec![format!("{error:#}")], None),
        };
        let code = if troubles.is_empty() { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
        Ok((code, json(&json!({ "ok": troubles.is_empty(), "troubles": troubles, "otlp_lag": lag }))?)
            .into_response())
    })
    .await
}

pub(super) async fn metrics(State(desk): Shared) -> Answer {
    aside(move || {
        let pending = Registry::existing(&desk.state)
            .and_then(|registry| registry.map_or(Ok(0), |registry| registry.count_pending(&desk.instance)));
        let status = Status { pending_approvals: pending.unwrap_or_default(), ..full_status(&desk)? };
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
