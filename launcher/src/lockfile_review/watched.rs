//! Notes the files that decide what a later sandbox may do, before and after one that can write them.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::Result;
use outgate_control::{Database, State, identity};
use outgate_pkg_broker::Listing;
use outgate_trace::{SandboxId, sha256_hex};

use super::changes::is_still_frozen;
use super::names::{has_gated_name, is_gated_by_content, is_policy};
use super::{Current, digest, is_gated_by_name, real};
use crate::config::launch_builder::LaunchBuilder;
use crate::console;
use crate::folder::is_within;
use crate::settings::{PINS_FILE, Settings, projects};
use crate::workspace::is_generated;

/// How many written files of other names are read to see what they are, and how many new files are watched.
/// The rest are known by their times.
const MAX_SNIFFED: usize = 5000;

pub(crate) struct Watched<'a> {
    database: Database,
    builder: &'a LaunchBuilder<'a>,
    paths: BTreeSet<PathBuf>,
}

impl<'a> Watched<'a> {
    /// For `up` and `attach`, whose sandbox may share any lockfile's folder. Keeping the policy out of its
    /// reach is the operator's job.
    pub(crate) fn begin(state: &State, builder: &'a LaunchBuilder<'a>) -> Result<Self> {
        let watched = Self { database: Database::open(state)?, builder, paths: lockfiles_of(builder) };
        watched.database.together(|| watched.watch_all()).map(|()| watched)
    }

    /// For `run`, which [`end_run`] ends. `found` are the other files of such names in the `writable` folders.
    pub(crate) fn begin_run(
        state: &State,
        builder: &'a LaunchBuilder<'a>,
        writable: &[PathBuf],
        found: &[PathBuf],
        is_policy_frozen: bool,
        started: i64,
    ) -> Result<()> {
        let file = builder.file;
        let mut paths = lockfiles_of(builder);
        paths.extend([file.path.clone(), file.folder().join(PINS_FILE)]);
        paths.retain(|path| can_change(path, writable));
        let named: BTreeSet<_> = paths.iter().map(|path| real(path)).collect();
        paths.extend(found.iter().filter(|path| !named.contains(*path)).cloned());

        let watched = Self { database: Database::open(state)?, builder, paths };
        let database = &watched.database;
        database.together(|| {
            watched.watch_all()?;
            if is_policy_frozen {
                database.mark_frozen(&builder.id, &file.path, &identity(&file.path.metadata()?))?;
            }
            writable.iter().try_for_each(|folder| database.open_folder(&builder.id, folder, started))
        })
    }

    fn watch_all(&self) -> Result<()> {
        let LaunchBuilder { id, file, contents, .. } = self.builder;
        for path in &self.paths {
            match contents.lockfiles.get(path).or((*path == file.path).then_some(&file.bytes)) {
                Some(bytes) => self.database.watch(id, path, &sha256_hex(bytes), Some(bytes))?,
                None => {
                    let Current { contents, digest } = Current::of(path);
                    self.database.watch(id, path, &digest, contents.as_deref())?;
                }
            }
        }
        Ok(())
    }

    pub(crate) fn end(self, settings: &Settings) -> Result<()> {
        let mut changed = Vec::new();
        for path in self.paths {
            if self.database.settle(self.builder.id.as_str(), &path, Some(&digest(&path)))? {
                changed.push(path);
            }
        }
        note_waiting(settings, &changed);
        Ok(())
    }
}

/// Every profile's lockfiles and their includes.
fn lockfiles_of(builder: &LaunchBuilder<'_>) -> BTreeSet<PathBuf> {
    let read = &builder.contents.lockfiles;
    let mut paths: BTreeSet<_> = read.keys().cloned().collect();
    for path in builder.file.lockfiles_of_every_profile().filter(|path| !read.contains_key(path)) {
        paths.extend(Listing::files_behind(&path, &projects(Some(builder.file.folder()))));
    }
    paths
}

/// Records what a run left in the watched files, and in the new ones among those that were `written`.
/// Each of those comes with its path within its writable folder. Returns the files that now wait to be accepted.
pub(crate) fn end_run<'a>(
    state: &State,
    id: &SandboxId,
    policy: &Path,
    ended: i64,
    written: impl Iterator<Item = (&'a Path, &'a Path)>,
) -> Result<Vec<PathBuf>> {
    let database = Database::open(state)?;
    let watches = database.watches_of(id)?;
    let watched: BTreeSet<_> =
        watches.iter().flat_map(|watch| [watch.path.clone(), real(&watch.path)]).collect();
    let (mut generated, written): (Vec<_>, Vec<_>) = written
        .filter(|(path, _)| !watched.contains(*path))
        .partition(|(_, relative)| is_generated(relative));
    // Installed packages bring many lockfiles, which nobody is asked about until one is used.
    generated.retain(|(path, _)| has_gated_name(path));
    let unwatched: Vec<_> = generated.iter().take(MAX_SNIFFED).map(|(path, _)| digest(path)).collect();
    let (by_name, others): (Vec<_>, Vec<_>) =
        written.into_iter().partition(|(_, relative)| is_gated_by_name(relative));
    let by_content = others.into_iter().take(MAX_SNIFFED).filter(|(path, _)| is_gated_by_content(path));
    let is_examined = by_name.len().max(generated.len()) <= MAX_SNIFFED;
    let new: Vec<_> = by_name
        .into_iter()
        .take(MAX_SNIFFED)
        .chain(by_content)
        .map(|(path, _)| (path, digest(path)))
        .collect();
    let known: Vec<_> = watches.into_iter().map(|watch| (digest(&watch.path), watch)).collect();

    database.together(|| {
        let mut changed = Vec::new();
        let mut in_force = BTreeSet::new();
        // The operator's own contents are noted first, in case the sandbox has copied them elsewhere.
        for (now, watch) in known {
            let is_the_operators = is_still_frozen(&watch) && watch.after.is_none();
            if now != watch.before && !is_the_operators {
                changed.push((watch.path, now));
                continue;
            }
            database.settle(id.as_str(), &watch.path, None)?;
            if now != Database::UNREADABLE && database.untrusted(&now)?.is_none() {
                database.trust(&real(&watch.path), &now)?;
                in_force.extend((watch.path.parent() == policy.parent()).then_some(now));
            }
        }
        // A new copy of what the run was itself under waits where it is, and says nothing against equal files elsewhere.
        in_force.retain(|digest| !changed.iter().any(|(_, now)| now == digest));
        for contents in unwatched.iter().filter(|digest| *digest != Database::UNREADABLE) {
            database.distrust_contents(id, contents)?;
        }
        for (path, now) in new {
            database.watch(id, path, Database::UNREADABLE, None)?;
            changed.push((path.to_owned(), now));
        }
        let mut waiting = Vec::new();
        for (path, now) in changed {
            if database.settle(id.as_str(), &path, Some(&now))? {
                waiting.push(path);
            }
        }
        in_force.iter().try_for_each(|digest| database.forget_distrust(digest))?;
        database.close_folders(id.as_str(), ended, is_examined)?;
        Ok(waiting)
    })
}

/// Records contents that a sandbox left in git's history. Committing the operator's own file as it is changes nothing.
pub(crate) fn distrust(state: &State, id: &SandboxId, files: &[(PathBuf, Vec<u8>)]) -> Result<()> {
    if files.is_empty() {
        return Ok(());
    }
    let database = Database::open(state)?;
    database.together(|| {
        for (path, contents) in files {
            let sha256 = sha256_hex(contents);
            if database.trusted(path)?.is_none_or(|trusted| trusted.sha256 != sha256) {
                database.distrust_contents(id, &sha256)?;
            }
        }
        Ok(())
    })
}

/// Tells the operator which files a later command will stop at.
pub(crate) fn note_waiting(settings: &Settings, paths: &[PathBuf]) {
    const SHOWN: usize = 5;
    for path in paths.iter().take(SHOWN) {
        let contents = Current::of(path).contents.unwrap_or_default();
        let accept = match is_policy(&outgate_policy::decode_text(&contents)) {
            true => format!("policy accept --policy {}", console::quoted(&path.to_string_lossy())),
            false => "pkg accept".to_owned(),
        };
        console::note(format_args!(
            "warning: {} was changed while the sandbox ran; nothing will use it until `{}`",
            path.display(),
            settings.command(&accept)
        ));
    }
    if paths.len() > SHOWN {
        console::note(format_args!(
            "warning: so were {}",
            console::count(paths.len() - SHOWN, "other such file")
        ));
    }
}

fn can_change(path: &Path, writable: &[PathBuf]) -> bool {
    let real = path.ancestors().find_map(|part| part.canonicalize().ok());
    real.into_iter().chain(outgate_fence::links_on_the_way(path)).any(|step| is_within(&step, writable))
}
