//! The operator API. It runs in the launcher, so that it answers through a restart of `control`, and
//! calls the same functions as the commands do.

mod approvals;
mod batches;
mod evidence;
mod listeners;
mod operations;
pub mod pod;
pub(crate) mod reply;
mod sandboxes;

use std::sync::Arc;

use axum::Router;
use axum::extract::DefaultBodyLimit;
use axum::http::StatusCode;
use axum::routing::{get, post};

pub use self::listeners::Api;
pub(crate) use self::listeners::{ApiAddresses, serve_plain_port};
use self::reply::Problem;
use crate::config::reloader::ConfigReloader;

/// A request to open a sandbox carries its lockfiles.
const MAX_BODY_BYTES: usize = 256 << 20;

type Shared = axum::extract::State<Arc<ConfigReloader>>;

/// What needs no operator.
fn for_monitors() -> Router<Arc<ConfigReloader>> {
    Router::new()
        .route("/healthz", get(operations::health))
        .route("/healthz/{broker}", get(operations::broker_health))
        .route("/readyz", get(operations::readiness))
        .route("/metrics", get(operations::metrics))
        .fallback(async || Problem::new(StatusCode::NOT_FOUND, "there is no such route; see /openapi.json"))
}

fn for_operators() -> Router<Arc<ConfigReloader>> {
    for_monitors()
        .route("/openapi.json", get(operations::description))
        .route("/v1/authority", get(operations::authority))
        .route("/v1/policy/reload", post(operations::reload))
        .route("/v1/summary", get(batches::summary))
        .route("/v1/events", get(batches::events))
        .route("/v1/stop", post(sandboxes::stop))
        .route("/v1/resume", post(sandboxes::resume))
        .route("/v1/sandboxes", get(sandboxes::list).post(sandboxes::open))
        .route("/v1/sandboxes/{id}", get(sandboxes::show))
        .route("/v1/sandboxes/{id}/switch", post(sandboxes::switch))
        .route("/v1/sandboxes/{id}/processes", get(sandboxes::processes))
        .route("/v1/sandboxes/{id}/mark", post(sandboxes::mark))
        .route("/v1/sandboxes/{id}/close", post(sandboxes::close))
        .route("/v1/sandboxes/{id}/receipt", get(evidence::receipt))
        .route("/v1/sandboxes/{id}/why", get(evidence::why))
        .route("/v1/sandboxes/{id}/verify", get(evidence::verify))
        .route("/v1/sandboxes/{id}/export", get(evidence::export))
        .route("/v1/sandboxes/{id}/break-glass", post(approvals::break_glass))
        .route("/v1/approvals", get(approvals::list))
        .route("/v1/approvals/{id}/approve", post(approvals::approve))
        .route("/v1/approvals/{id}/deny", post(approvals::deny))
        .route("/v1/approvals/{id}/revoke", post(approvals::revoke))
        .method_not_allowed_fallback(async || {
            Problem::new(StatusCode::METHOD_NOT_ALLOWED, "this route takes another method; see /openapi.json")
        })
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
}
