//! Opens a recording, from the state folder or from a bundle, once all of it has been verified.

use std::fs::File;
use std::io::BufReader;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use outgate_trace::recording::{BlobFolder, Exchange, RECORDING_ROLES};
use outgate_trace::{Evidence, Expected, PublicKey, Role, SandboxId, Status, Verification, field};

use crate::{BadInput, Database, State};

/// Where a recording is.
#[derive(Debug, Clone)]
pub enum RecordingSource {
    Sandbox(SandboxId),
    Bundle(PathBuf),
}

/// A recording whose trace is sealed, and whose every file has matched that trace.
pub struct Recording {
    pub sandbox: SandboxId,
    pub signed_by: PublicKey,
    /// In the order in which their requests were made.
    pub(super) exchanges: Vec<StoredExchange>,
    /// How many exchanges could not be recorded.
    pub gaps: u64,
    /// Whether the recorded sandbox had rules of its own.
    pub had_task_rules: bool,
    evidence: Evidence,
    /// Where a bundle is unpacked.
    _scratch: Option<tempfile::TempDir>,
}

pub(super) struct StoredExchange {
    pub(super) role: Role,
    pub(super) sha256: String,
    pub(super) step: Option<String>,
    pub(super) exchange: Exchange,
}

impl Recording {
    /// With no `key`, a sandbox's is the one on record, and a bundle's is the one that it names.
    pub fn open(state: &State, source: &RecordingSource, key: Option<PublicKey>) -> Result<Self> {
        let (sandbox, signed_by, scratch) = match source {
            RecordingSource::Sandbox(id) => {
                let record = Database::require(state, id)?;
                record.check_not_purged(state)?;
                if !record.has_ended() {
                    bail!(crate::Conflict(format!("{id} is still running; close it first")));
                }
                (
                    id.clone(),
                    key.map_or_else(|| record.public_key.parse().map_err(anyhow::Error::msg), Ok)?,
                    None,
                )
            }
            RecordingSource::Bundle(path) => {
                let scratch = state.scratch()?;
                let (id, key) = unpack(path, key, scratch.path())?;
                (id, key, Some(scratch))
            }
        };
        let evidence = Evidence::new(scratch.as_ref().map_or(state.root(), |scratch| scratch.path()));
        let mut named = Vec::new();
        let mut gaps = 0;
        let mut is_recorded = false;
        let mut had_task_rules = false;
        let found = evidence.verify_reading(&sandbox, &signed_by, Expected::Sealed, |event| {
            is_recorded |= event.broker == Role::Control && event.get(field::RECORD) == Some(true);
            had_task_rules |= event.broker == Role::Control && event.has(field::ALLOW);
            gaps += u64::from(event.kind() == outgate_trace::EventKind::RecordingGap);
            let sha256 = event.get(field::EXCHANGE).filter(|_| RECORDING_ROLES.contains(&event.broker));
            named.extend(sha256.map(|sha256| (event.broker, sha256.to_owned(), event.step.clone())));
        });
        check_sealed(sandbox.as_str(), &found)?;
        if !is_recorded {
            bail!(BadInput(format!("{sandbox} was not recorded; run it again with --record")));
        }
        if found.removed_exchanges > 0 {
            bail!(BadInput(format!(
                "the recording of {sandbox} has been removed; use a bundle that was exported before, or record it again"
            )));
        }
        let mut exchanges = Vec::new();
        for (role, sha256, step) in named {
            let exchange = evidence.recording(role, &sandbox).exchange(&sha256)?;
            exchanges.push(StoredExchange { role, sha256, step, exchange });
        }
        exchanges.sort_by(|a, b| a.exchange.started.cmp(&b.exchange.started));
        Ok(Self { sandbox, signed_by, exchanges, gaps, had_task_rules, evidence, _scratch: scratch })
    }

    pub(super) fn folder(&self, role: Role) -> BlobFolder {
        self.evidence.recording(role, &self.sandbox)
    }
}

fn unpack(path: &Path, key: Option<PublicKey>, scratch: &Path) -> Result<(SandboxId, PublicKey)> {
    let shown = path.display().to_string();
    let open = || {
        let file = File::open(path).and_then(|file| {
            if path.is_dir() { Err(std::io::ErrorKind::IsADirectory.into()) } else { Ok(file) }
        });
        file.map(BufReader::new).map_err(|error| {
            BadInput(format!("{shown} can't be read: {error}; name a sandbox, or a file from `trace export`"))
        })
    };
    let Some(key) = key.or(outgate_trace::bundle_signer(open()?)) else {
        bail!(BadInput(format!(
            "{shown} is not a bundle with a recording; make one with --record and `outgate trace export`"
        )));
    };
    let (id, found) = outgate_trace::verify_bundle(open()?, &key, scratch)
        .with_context(|| format!("could not unpack {shown}"))?;
    check_sealed(&shown, &found)?;
    Ok((id.context("the bundle names no sandbox")?, key))
}

fn check_sealed(name: &str, found: &Verification) -> Result<()> {
    let problem = found.problems.first().map(|found| format!("{}: {}", found.file.display(), found.problem));
    match found.status {
        Status::Sealed => Ok(()),
        Status::Altered => {
            bail!(BadInput(format!("{name} was altered, and is not used: {}", problem.unwrap_or_default())))
        }
        Status::Open | Status::Torn => bail!(BadInput(format!(
            "the trace of {name} is not sealed; use one of a sandbox that was closed"
        ))),
    }
}
