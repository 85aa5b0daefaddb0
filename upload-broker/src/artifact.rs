//! An artifact is an `upload.end` event and the file that it names. There is no other index, so the
//! list can't differ from the evidence.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};

use outgate_trace::{Event, Outcome, SandboxId};
use serde::Serialize;

pub(crate) const END_EVENT: &str = "upload.end";
pub(crate) const STORED: &str = "stored";

#[derive(Debug, Clone, Serialize)]
pub struct Artifact {
    /// Chosen by the sandbox, so never a path and never to be printed raw.
    pub name: String,
    pub size: u64,
    pub sha256: String,
    pub verdict: &'static str,
    pub time: String,
}

impl Artifact {
    pub fn from_event(event: &Event) -> Option<Self> {
        let is_stored = event.event == END_EVENT && event.outcome == Outcome::Allow && event.reason == STORED;
        let is_digest = |text: &&str| text.len() == 64 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
        let sha256 = event.text("sha256").filter(|text| is_stored && is_digest(text))?.to_owned();
        Some(Self {
            name: event.target.clone(),
            size: event.bytes_out,
            sha256,
            verdict: "uninspected",
            time: event.time.clone(),
        })
    }

    /// Where a sandbox's files lie, each named by its SHA-256.
    pub fn folder(quarantine: &Path, sandbox: &SandboxId) -> PathBuf {
        quarantine.join("files").join(sandbox.as_str())
    }
}

/// A crash between storing a file and recording it leaves one that was never acknowledged.
pub(crate) fn remove_unlisted(folder: &Path, artifacts: &[Artifact]) {
    let listed: HashSet<_> = artifacts.iter().map(|artifact| OsStr::new(&artifact.sha256)).collect();
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        if !listed.contains(entry.file_name().as_os_str()) {
            // One that stays only takes up room, since no command lists it.
            _ = fs::remove_file(entry.path());
        }
    }
}
