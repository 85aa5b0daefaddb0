//! The API's routes that read, verify and export a sandbox's evidence.

use std::io::{BufWriter, Seek, Write};

use anyhow::{Context, Error, Result, bail};
use axum::extract::State;
use outgate_control::{Conflict, Database, DecisionLog, Depth, Record, SandboxStatus, Summary};
use outgate_trace::{PublicKey, SandboxId};
use serde_json::json;

use super::Shared;
use super::reply::{ApiResult, Id, JSON, aside, json, typed};
use crate::config::reloader::ConfigReloader;

fn with_trace(reloader: &ConfigReloader, id: &SandboxId) -> Result<(Record, PublicKey)> {
    let record = Database::require(&reloader.state, id)?;
    record.check_not_purged(&reloader.state)?;
    let key = record.public_key.parse().map_err(Error::msg)?;
    Ok((record, key))
}

pub(super) async fn receipt(State(reloader): Shared, Id(id): Id) -> ApiResult {
    aside(move || {
        let record = Database::require(&reloader.state, &id)?;
        match std::fs::read(reloader.state.evidence().receipt_file(&id)) {
            Ok(receipt) if record.status != SandboxStatus::Open => Ok(typed(JSON, receipt)),
            _ => bail!(Conflict(format!("{id} has no receipt; it gets one when it is closed"))),
        }
    })
    .await
}

pub(super) async fn why(State(reloader): Shared, Id(id): Id) -> ApiResult {
    aside(move || {
        with_trace(&reloader, &id)?;
        let Summary { refusals, unlisted, break_glass, .. } = Summary::read(&reloader.state, &id)?;
        json(&json!({ "refusals": refusals, "unlisted": unlisted, "break_glass": break_glass }))
    })
    .await
}

pub(super) async fn verify(State(reloader): Shared, Id(id): Id) -> ApiResult {
    aside(move || {
        let (record, key) = with_trace(&reloader, &id)?;
        let found = outgate_control::verify(&reloader.state, &id, Some(&record), &key, Depth::Everything)?;
        json(&outgate_control::verification_json(Some(&id), &found, &key))
    })
    .await
}

pub(super) async fn export(State(reloader): Shared, Id(id): Id) -> ApiResult {
    aside(move || {
        let (record, public) = with_trace(&reloader, &id)?;
        let mut decisions = DecisionLog::open(&Database::open(&reloader.state)?, &id)?;
        decisions.offer_key_file(reloader.held.lock().launch.signing_key.clone());
        let key = decisions.key().ok().with_context(|| format!("the key that signed {id} is not here"))?;
        let found = outgate_control::verify(&reloader.state, &id, Some(&record), &public, Depth::Everything)?;
        // Whole before any of it is sent, so that a failure is an error and not a short bundle.
        let mut file = tempfile::tempfile_in(reloader.state.scratch()?.path())?;
        let mut out = BufWriter::new(&file);
        reloader.state.evidence().export(&id, &found, &key, &mut out).and_then(|()| out.flush())?;
        drop(out);
        file.rewind()?;
        let stream = tokio_util::io::ReaderStream::with_capacity(tokio::fs::File::from_std(file), 256 << 10);
        Ok(typed("application/octet-stream", axum::body::Body::from_stream(stream)))
    })
    .await
}
