//! The API's routes for health, metrics, reloading, the CA and the API's own description.

use axum::Extension;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use outgate_control::{METRICS_TYPE, Readiness, brokers_serving};
use serde_json::json;

use super::Shared;
use super::reply::{ApiResult, Body, JSON, Note, Operator, aside, json, typed};

/// Red only for what a restart could mend.
pub(super) async fn health(State(reloader): Shared) -> ApiResult {
    aside(move || {
        brokers_serving(&reloader.state, &reloader.instance).and_then(|_| json(&json!({ "ok": true })))
    })
    .await
}

/// For the liveness probe of a broker that has a container of its own.
pub(super) async fn broker_health(
    State(reloader): Shared,
    axum::extract::Path(name): axum::extract::Path<String>,
) -> ApiResult {
    aside(move || {
        match outgate_control::brokers_serving(&reloader.state, &reloader.instance)?
            .into_iter()
            .find(|(role, _)| role.name() == name)
        {
            Some((_, true)) => json(&json!({ "ok": true })),
            Some((role, _)) => anyhow::bail!("{role} is not running"),
            None => Err(outgate_control::NotFound("there is no such broker".to_owned()).into()),
        }
    })
    .await
}

pub(super) async fn readiness(State(reloader): Shared) -> ApiResult {
    aside(move || {
        let readiness = Readiness::of(&reloader.state, &reloader.instance);
        let code = if readiness.ok { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
        Ok((code, json(&readiness)?).into_response())
    })
    .await
}

pub(super) async fn metrics(State(reloader): Shared) -> ApiResult {
    aside(move || Ok(typed(METRICS_TYPE, outgate_control::metrics(&reloader.state, &reloader.instance)?)))
        .await
}

pub(super) async fn reload(
    State(reloader): Shared,
    Extension(operator): Extension<Operator>,
    Body(Note { note }): Body<Note>,
) -> ApiResult {
    aside(move || json(&reloader.reload(&operator.says(note))?)).await
}

pub(super) async fn authority(State(reloader): Shared) -> ApiResult {
    let pem = move || Ok(outgate_control::lasting_authority(&reloader.state)?.certificate_pem().to_owned());
    aside(move || pem().map(|pem| typed("application/x-pem-file", pem))).await
}

pub(super) async fn description() -> impl IntoResponse {
    typed(JSON, include_str!("../../../docs/openapi.json"))
}
