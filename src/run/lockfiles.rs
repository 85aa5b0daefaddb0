//! A sandbox may edit its lockfiles. That changes nothing for it, and must not pass unnoticed into
//! the pins of the next.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::Result;
use outgate_control::{Registry, State};
use outgate_trace::{SandboxId, sha256_hex};

use crate::output;

type Digests = BTreeMap<PathBuf, String>;

pub(super) fn warn_of_earlier_changes(state: &State, lockfiles: &Digests) -> Result<()> {
    if lockfiles.is_empty() {
        return Ok(());
    }
    let Some(registry) = Registry::existing(state)? else { return Ok(()) };
    for (path, sha256) in lockfiles {
        if let Some(sandbox) = registry.changed_by(path, sha256)? {
            output::note(format_args!(
                "warning: {} was changed inside sandbox {sandbox}, and this run trusts its pins",
                path.display()
            ));
        }
    }
    Ok(())
}

/// The same files as they are now.
pub(super) fn digests(lockfiles: &Digests) -> Digests {
    let digest = |path: &PathBuf| {
        outgate_pkg_broker::read_lockfile(path).map_or("unreadable".to_owned(), |bytes| sha256_hex(&bytes))
    };
    lockfiles.keys().map(|path| (path.clone(), digest(path))).collect()
}

pub(super) fn record_changes(state: &State, id: &SandboxId, before: &Digests, after: &Digests) -> Result<()> {
    for (path, sha256) in after.iter().filter(|(path, sha256)| before.get(*path) != Some(sha256)) {
        output::note(format_args!(
            "warning: {} was changed while the sandbox ran; review it, since the next run takes its pins from it",
            path.display()
        ));
        Registry::open(state)?.record_change(path, id, sha256)?;
    }
    Ok(())
}
