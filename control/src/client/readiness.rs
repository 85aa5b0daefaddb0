//! Asks an instance's `control` whether it can serve.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use outgate_trace::{LogError, Role};
use serde::{Deserialize, Serialize};

use super::rpc::{ControlCommand, ControlRequest, RpcCall};
use crate::supervisor::Status;
use crate::{Database, State};

/// A probe wants to hear that `control` is away, not to wait for it.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(500);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);
/// With less, events are about to fail.
const MIN_FREE_BYTES: u64 = 1 << 20;

/// The answer of `/readyz` and `outgate ready`. The numbers are `None` if `control` is away.
#[derive(Serialize, Deserialize)]
pub struct Readiness {
    pub ok: bool,
    pub troubles: Vec<String>,
    pub otlp_lag: Option<u64>,
    pub sandboxes_open: Option<u64>,
}

impl Readiness {
    pub fn of(state: &State, instance: &str) -> Self {
        match full_status(state, instance) {
            Ok(Status { troubles, collector, open, .. }) => Self {
                ok: troubles.is_empty(),
                troubles,
                otlp_lag: Some(collector.waiting),
                sandboxes_open: Some(open),
            },
            Err(error) => {
                Self { ok: false, troubles: vec![format!("{error:#}")], otlp_lag: None, sandboxes_open: None }
            }
        }
    }
}

fn status(state: &State, instance: &str) -> Result<Status> {
    let order = ControlRequest::anonymous(ControlCommand::Status);
    RpcCall { to_reach: CONNECT_TIMEOUT, timeout: ANSWER_TIMEOUT, ..order.rpc_call() }.to_one(state, instance)
}

/// The same, with what is found out here so that `control` needn't wait for the disk.
fn full_status(state: &State, instance: &str) -> Result<Status> {
    let mut status = status(state, instance)?;
    let is_full = rustix::fs::statvfs(state.root()).is_ok_and(|disk| {
        disk.f_bavail.saturating_mul(disk.f_frsize) < MIN_FREE_BYTES
            || (disk.f_files > 0 && disk.f_favail == 0)
    });
    status.troubles.extend(is_full.then(|| "the disk that holds the state folder is full".to_owned()));
    Ok(status)
}

/// Whether each broker of an instance is serving. It fails if `control` doesn't answer.
pub fn brokers_serving(state: &State, instance: &str) -> Result<BTreeMap<Role, bool>> {
    Ok(status(state, instance)?.brokers.into_iter().map(|(role, broker)| (role, broker.is_up)).collect())
}

/// An instance's metrics, in Prometheus's text format.
pub fn metrics(state: &State, instance: &str) -> Result<String> {
    let pending = Database::existing(state)
        .and_then(|database| database.map_or(Ok(0), |database| database.count_pending(instance)));
    let pending_approvals = pending.or_log("could not count the pending approvals").unwrap_or_default();
    Ok(crate::telemetry::metrics(&Status { pending_approvals, ..full_status(state, instance)? }))
}
