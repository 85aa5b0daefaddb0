//! Recordings as commands use them: to replay, to read as HAR, and to remove.

mod har;
mod replay;
mod source;

use std::time::{Duration, SystemTime};

use anyhow::{Result, bail};
use outgate_trace::recording::{RECORDING_ROLES, Replay};
use outgate_trace::{Evidence, LogError, SandboxId, paths_in};

pub use self::replay::PreparedReplay;
pub use self::source::{Recording, RecordingSource};
use crate::{Conflict, Database, SandboxStatus, State};

/// The part of a folder's name that marks it as a replay's. The sandbox's ID comes before it.
const REPLAY_MARK: &str = ".replay-";
/// A replay's sandbox is opened well within this of its folder being made.
const OPENING_TIME: Duration = Duration::from_secs(3600);

/// Removes the recording of a sandbox that has ended. Returns whether it had one.
pub fn remove_recording(state: &State, id: &SandboxId) -> Result<bool> {
    if matches!(Database::require(state, id)?.status, SandboxStatus::Open | SandboxStatus::Paused) {
        bail!(Conflict(format!("{id} is still being recorded; close it first")));
    }
    let folders = RECORDING_ROLES.map(|role| state.evidence().recording(role, id));
    let had_one = folders.iter().any(|folder| folder.path().exists());
    for folder in folders.iter().filter(|folder| folder.path().exists()) {
        // Renamed first, so that what a crash leaves of it is not taken for an edited recording.
        let removed = folder.path().with_file_name(format!("{id}{REPLAY_MARK}removed"));
        outgate_trace::ignore_missing(std::fs::remove_dir_all(&removed))?;
        std::fs::rename(folder.path(), &removed)?;
        std::fs::remove_dir_all(removed)?;
    }
    Ok(had_one)
}

/// Removes the recordings whose retention has passed, and the files of replays that never ended properly.
pub fn purge_recordings(state: &State) -> Result<Vec<SandboxId>> {
    let Some(database) = Database::existing(state)? else { return Ok(Vec::new()) };
    let mut purged = Vec::new();
    // A stopped sandbox's evidence is kept for whoever looks into it.
    for id in database.recordings_due()?.into_iter().filter(|id| !state.is_stopped(id)) {
        if remove_recording(state, &id)? {
            purged.push(id.clone());
        }
        database.keep_recording(&id, None)?;
    }
    for folder in RECORDING_ROLES.into_iter().flat_map(|role| paths_in(&state.evidence().folder(role))) {
        let name = folder.file_name().and_then(|name| name.to_str()).unwrap_or_default();
        let Some(id) = name
            .rsplit_once(REPLAY_MARK)
            .filter(|(_, end)| !end.contains('.'))
            .and_then(|(id, _)| id.parse().ok())
        else {
            continue;
        };
        let is_old = folder
            .metadata()
            .and_then(|found| found.modified())
            .is_ok_and(|made| made + OPENING_TIME < SystemTime::now());
        if is_old && database.find(&id)?.is_none_or(|record| record.has_ended()) {
            std::fs::remove_dir_all(&folder).or_log("an old replay's files were not removed");
        }
    }
    Ok(purged)
}

/// Removes the files that a sandbox replayed.
pub(crate) fn remove_replayed_files(evidence: &Evidence, replay: &Replay) {
    for role in RECORDING_ROLES {
        evidence.replayed_files(role, replay).remove().or_log("a replay's files were not removed");
    }
}
