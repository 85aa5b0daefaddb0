//! Asks an instance's `control` whether it can serve.

use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::State;
use crate::rpc::{ControlCommand, ControlRequest, RpcCall};
use crate::supervisor::Status;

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

pub(crate) fn status(state: &State, instance: &str) -> Result<Status> {
    let order = ControlRequest::anonymous(ControlCommand::Status);
    RpcCall { to_reach: CONNECT_TIMEOUT, timeout: ANSWER_TIMEOUT, ..order.rpc_call() }.to_one(state, instance)
}

/// The same, with what is found out here so that `control` needn't wait for the disk.
pub(crate) fn full_status(state: &State, instance: &str) -> Result<Status> {
    let mut status = status(state, instance)?;
    let is_full = rustix::fs::statvfs(state.root()).is_ok_and(|disk| {
        disk.f_bavail.saturating_mul(disk.f_frsize) < MIN_FREE_BYTES
            || (disk.f_files > 0 && disk.f_favail == 0)
    });
    status.troubles.extend(is_full.then(|| "the disk that holds the state folder is full".to_owned()));
    Ok(status)
}
