//! Finds the files that a sandbox may have changed, in three ways that cover one another's gaps:
//! by the paths that were watched, by contents that a sandbox left anywhere, and by when a file changed.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::Result;
use outgate_control::{Database, Record, SandboxStatus, Watch, identity};
use outgate_trace::timestamp;

use super::difference::Difference;
use super::{Current, is_gated_by_name, real};
use crate::folder::{changed_at, precise_clock};

/// For a change in a folder that is gone. Its contents stay untrusted.
const FORGOTTEN_AFTER: Duration = Duration::from_secs(30 * 24 * 3600);

/// A file that waits to be accepted.
pub struct Change {
    pub path: PathBuf,
    pub now: Current,
    /// The digest of what it held before, if that is known.
    pub before: Option<String>,
    /// The oldest first.
    pub sandboxes: Vec<String>,
    pub watches: Vec<Watch>,
    /// Whether it is known only by contents that a sandbox wrote, perhaps elsewhere.
    is_known_by_content: bool,
}

impl Change {
    pub fn title(&self) -> String {
        let sandboxes: Vec<_> = self.sandboxes.iter().take(3).map(String::as_str).collect();
        let path = self.path.display();
        let sandboxes = sandboxes.join(", ");
        match self.is_known_by_content && self.watches.is_empty() {
            true => format!("{path} has contents that were written while sandbox {sandboxes} ran"),
            false => format!("{path} was changed while sandbox {sandboxes} could write it"),
        }
    }

    pub fn difference(&self, database: &Database) -> Result<Difference> {
        let before = self.before.as_ref().map(|digest| database.version(digest)).transpose()?.flatten();
        Ok(Difference::between(&self.path, before.as_deref(), self.now.contents.as_deref()))
    }
}

/// The changes that have been found so far, by their files' real paths.
pub struct Changes<'a> {
    database: &'a Database,
    found: BTreeMap<PathBuf, Change>,
}

impl<'a> Changes<'a> {
    pub fn new(database: &'a Database) -> Self {
        Self { database, found: BTreeMap::new() }
    }

    pub fn into_list(self) -> Vec<Change> {
        self.found.into_values().collect()
    }

    fn add(&mut self, path: &Path, sandbox: &str, before: Option<String>) -> &mut Change {
        let new = |real: &PathBuf| Change {
            path: real.clone(),
            now: Current::of(path),
            before,
            sandboxes: Vec::new(),
            watches: Vec::new(),
            is_known_by_content: false,
        };
        let change = self.found.entry(real(path)).or_insert_with_key(new);
        if !change.sandboxes.iter().any(|known| known == sandbox) {
            change.sandboxes.push(sandbox.to_owned());
        }
        change
    }

    fn record_of(&self, sandbox: &str) -> Result<Option<Record>> {
        self.database.find(&sandbox.parse().map_err(anyhow::Error::msg)?)
    }

    /// `is_wanted` gets a watched path, and the file that it leads to.
    pub fn add_watched(
        &mut self,
        watches: Vec<Watch>,
        is_wanted: impl Fn(&Path, &Path) -> bool,
    ) -> Result<()> {
        let has_ended = |record: &Record| record.status != SandboxStatus::Open;
        // Not sooner, since a sandbox can make a folder vanish for a while.
        let is_old = |record: Record| {
            has_ended(&record) && record.opened < timestamp(SystemTime::now() - FORGOTTEN_AFTER)
        };
        for mut watch in watches {
            if watch.path.parent().is_some_and(|folder| !folder.exists())
                && self.record_of(&watch.sandbox)?.is_some_and(is_old)
            {
                self.database.settle(&watch.sandbox, &watch.path, None)?;
                continue;
            }
            if !is_wanted(&watch.path, &real(&watch.path)) {
                continue;
            }
            // With no `after`, its sandbox is still running, or was killed. That is asked before the file
            // is read, so that the sandbox can't have written it since.
            let was_killed =
                watch.after.is_none() && self.record_of(&watch.sandbox)?.as_ref().is_some_and(has_ended);
            if watch.after.is_none() && !was_killed && is_still_frozen(&watch) {
                continue;
            }
            let digest = super::digest(&watch.path);
            if was_killed && self.database.settle(&watch.sandbox, &watch.path, Some(&digest))? {
                watch.after = Some(digest.clone());
            }
            if digest == watch.before {
                if watch.after.is_some() && !watch.was_reverted {
                    self.database.mark_reverted(&watch)?;
                }
            // An edit on top of the sandbox's may keep its lines. After a revert, only its own version does.
            } else if !watch.was_reverted || watch.after.as_ref() == Some(&digest) {
                self.add(&watch.path, &watch.sandbox, Some(watch.before.clone())).watches.push(watch);
            }
        }
        Ok(())
    }

    /// Finds a sandbox's work again after its folder has been renamed or copied.
    pub fn add_by_content(&mut self, path: &Path, digest: &str) -> Result<()> {
        let Some(untrusted) = self.database.untrusted(digest)? else { return Ok(()) };
        // A sandbox may have copied the operator's own file, which makes only the copy suspect.
        if self.database.trusted(&real(path))?.is_none_or(|trusted| trusted.sha256 != digest) {
            self.add(path, &untrusted.sandbox, Some(untrusted.before)).is_known_by_content = true;
        }
        Ok(())
    }

    /// Finds a file, or a link on the way to it, that changed while a sandbox could write its folder.
    /// That covers a sandbox that is still running, and a file of any name.
    pub fn add_by_time(&mut self, path: &Path) -> Result<()> {
        let whole = std::path::absolute(path)?;
        let file = real(&whole);
        for step in outgate_fence::links_on_the_way(&whole).into_iter().chain([file.clone()]) {
            let Ok(time) = std::fs::symlink_metadata(&step).map(|found| changed_at(&found)) else { continue };
            for folder in step.ancestors() {
                for writer in self.database.writers_of(folder, time)? {
                    if !writer.has_end
                        && self
                            .record_of(&writer.sandbox)?
                            .is_none_or(|record| record.status != SandboxStatus::Open)
                    {
                        self.database.close_folders(&writer.sandbox, precise_clock(), false)?;
                    }
                    let trusted = self.database.trusted(&file)?;
                    let as_it_is = trusted.as_ref().filter(|trusted| trusted.sha256 == super::digest(&file));
                    let is_accepted = as_it_is
                        .is_some_and(|trusted| trusted.accepted.is_some_and(|accepted| accepted >= time));
                    let is_known_by_name =
                        step == file && is_gated_by_name(step.strip_prefix(folder).unwrap_or(&step));
                    let was_examined = writer.folder_is_examined && (is_known_by_name || as_it_is.is_some());
                    let is_watched = self.database.is_watched(&writer.sandbox, &whole)?
                        || self.database.is_watched(&writer.sandbox, &file)?;
                    if !is_accepted && !was_examined && !is_watched {
                        self.add(&whole, &writer.sandbox, trusted.map(|trusted| trusted.sha256));
                    }
                }
            }
        }
        Ok(())
    }
}

/// Whether the path still leads to the file that the fence made read-only. Only the host can have edited that.
pub(crate) fn is_still_frozen(watch: &Watch) -> bool {
    watch.frozen.is_some() && watch.path.metadata().ok().map(|found| identity(&found)) == watch.frozen
}
