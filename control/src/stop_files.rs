//! Keeps each stop across a restart, as an empty file in `stops/`. That fits on a full disk, and every `control` reads
//! the folder before its brokers serve.

use std::fs::{self, File};
use std::io::{self, ErrorKind};

use anyhow::Result;
use outgate_trace::{Event, EventKind, SandboxId};

use crate::State;
use crate::state::private_folder;

impl State {
    /// If that can't be told, it is.
    pub fn is_stopped(&self, id: &SandboxId) -> bool {
        self.stops().join(id.as_str()).try_exists().unwrap_or(true)
    }

    pub(crate) fn stopped_sandboxes(&self) -> Vec<SandboxId> {
        let names = fs::read_dir(self.stops()).into_iter().flatten().flatten();
        names.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
    }

    pub(crate) fn set_stopped(&self, ids: &[SandboxId], is_stopped: bool) -> io::Result<()> {
        self.mark_stopped(ids, is_stopped).and(self.flush_stops())
    }

    pub(crate) fn flush_stops(&self) -> io::Result<()> {
        File::open(self.stops())?.sync_all()
    }

    /// Makes or removes their files. One that fails spares no other.
    pub(crate) fn mark_stopped(&self, ids: &[SandboxId], is_stopped: bool) -> io::Result<()> {
        private_folder(&self.stops())?;
        let set = |id: &SandboxId| {
            let path = self.stops().join(id.as_str());
            let done = if is_stopped { File::create(path).map(drop) } else { fs::remove_file(path) };
            done.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
        };
        ids.iter().map(set).fold(Ok(()), Result::and)
    }
}

/// Whether a trace says that its sandbox is stopped, once `event` is added to one that said `before`.
pub(crate) fn is_stopped_after(event: &Event, before: bool) -> bool {
    match event.kind() {
        EventKind::SandboxStop => true,
        EventKind::SandboxUnstop => false,
        _ => before,
    }
}
