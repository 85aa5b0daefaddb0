//! Puts a recording's files where the brokers of a new sandbox can read them.

use std::fs;
use std::io;

use anyhow::{Context, Result};
use outgate_trace::recording::{IndexEntry, RECORDING_ROLES, Replay};
use outgate_trace::{Evidence, SandboxId, create_folder_durably, random_hex};

use super::{REPLAY_MARK, Recording, remove_replayed_files};
use crate::State;

/// The files for one replay. Dropping this removes them, unless a sandbox has taken them over.
pub struct PreparedReplay {
    pub replay: Replay,
    evidence: Option<Evidence>,
}

impl PreparedReplay {
    /// The replay has links of its own to the files, so it outlasts the removal of the recording.
    pub fn new(state: &State, id: &SandboxId, recording: &Recording) -> Result<Self> {
        let replay = Replay {
            sandbox: recording.sandbox.clone(),
            signed_by: recording.signed_by.to_string(),
            folder: format!("{id}{REPLAY_MARK}{}", random_hex(4)?),
            indexes: Vec::new(),
        };
        let mut prepared = Self { replay, evidence: Some(state.evidence()) };
        for role in RECORDING_ROLES {
            let from = recording.folder(role);
            let to = state.evidence().replayed_files(role, &prepared.replay);
            create_folder_durably(to.path())?;
            let mut index = Vec::new();
            for stored in recording.exchanges.iter().filter(|stored| stored.role == role) {
                for name in stored.exchange.blobs().map(|blob| &blob.sha256).chain([&stored.sha256]) {
                    link(&from.path().join(name), &to.path().join(name))
                        .context("the recording could not be prepared")?;
                }
                let request = &stored.exchange.request;
                index.push(IndexEntry {
                    method: request.method.clone(),
                    url: request.url.clone(),
                    exchange: stored.sha256.clone(),
                });
            }
            prepared.replay.indexes.push((role, to.put(&serde_json::to_vec(&index)?)?.sha256));
        }
        Ok(prepared)
    }

    /// Call it once the sandbox is open. `control` then removes the files when that closes.
    pub fn hand_over(mut self) {
        self.evidence = None;
    }
}

fn link(from: &std::path::Path, to: &std::path::Path) -> io::Result<()> {
    match fs::hard_link(from, to) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        // A broker's folder can be a volume of its own, and its files another user's.
        Err(_) => fs::copy(from, to).map(drop),
        linked => linked,
    }
}

impl Drop for PreparedReplay {
    fn drop(&mut self) {
        if let Some(evidence) = &self.evidence {
            remove_replayed_files(evidence, &self.replay);
        }
    }
}
