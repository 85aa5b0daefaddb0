//! The lockfile review, which holds back a policy or a lockfile that a sandbox changed. A sandbox may edit the policies and lockfiles in its folder. That changes nothing for it,
//! and nothing trusts the result until an operator has accepted it, however the run ended.

pub mod accepting;
pub mod changes;
pub(crate) mod difference;
pub mod names;
pub mod reach;
mod watched;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use outgate_control::{BadInput, Database, State};
use outgate_fence::read_lockfile;
use outgate_pkg_broker::{Listing, Pins};
use outgate_trace::sha256_hex;

use self::changes::{Change, Changes};
pub(crate) use self::names::{is_gated_by_name, may_be_gated};
pub(crate) use self::reach::check_reach;
pub(crate) use self::watched::{Watched, distrust, end_run, note_waiting};
use crate::console::{self, quoted};
use crate::options::PinChoice;
use crate::settings::{PolicyFile, Settings, projects};

/// Files with the very bytes that were read from them.
pub type Files = BTreeMap<PathBuf, Vec<u8>>;

/// How many lines of a difference a blocked command shows.
const SHOWN: usize = 40;

/// A file as it is now.
pub struct Current {
    pub contents: Option<Vec<u8>>,
    pub digest: String,
}

impl Current {
    pub fn of(path: &Path) -> Self {
        let contents = read_lockfile(path).ok();
        Self { digest: contents.as_deref().map_or(Database::UNREADABLE.to_owned(), sha256_hex), contents }
    }
}

pub fn digest(path: &Path) -> String {
    Current::of(path).digest
}

/// Where two paths lead to one file, it is the same for both.
pub fn real(path: &Path) -> PathBuf {
    let in_real_folder = || Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?));
    path.canonicalize().ok().or_else(in_real_folder).unwrap_or_else(|| path.to_owned())
}

/// Fails, having shown the difference, if a sandbox may have written the policy or one of `files`.
pub fn check(settings: &Settings, state: &State, policy: &PolicyFile, files: &Files) -> Result<()> {
    let Some(database) = Database::existing(state)? else { return Ok(()) };
    let read = || files.iter().chain((!policy.is_kept).then_some((&policy.path, &policy.bytes)));
    // A sandbox that removes a subfolder's policy puts the one above it in force there.
    let mut changes = changes_among(&database, read(), settings.policies_passed_over())?;
    policy.rule_files().iter().try_for_each(|path| changes.add_by_time(path))?;
    let changes =
        accepting::those_without_effect(settings, &database, Some(policy), files, changes.into_list())?;
    refuse(settings, &database, changes, Some(&policy.path), read())
}

/// The changes to `files`, and to the watched files at `other_paths`.
fn changes_among<'a, 'f>(
    database: &'a Database,
    files: impl IntoIterator<Item = (&'f PathBuf, &'f Vec<u8>)>,
    other_paths: Vec<PathBuf>,
) -> Result<Changes<'a>> {
    let files = Vec::from_iter(files);
    let mut changes = Changes::new(database);
    let in_use: Vec<_> = files.iter().map(|(path, _)| real(path)).chain(other_paths).collect();
    changes.add_watched(database.watches()?, |_, path| in_use.iter().any(|used| used == path))?;
    for (path, bytes) in files {
        changes.add_by_content(path, &sha256_hex(bytes))?;
        changes.add_by_time(path)?;
    }
    Ok(changes)
}

/// The same for one of thousands of sandboxes, whose lockfiles are known only by the paths that they were given by.
pub(crate) fn check_own(settings: &Settings, database: &Database, files: &Files) -> Result<()> {
    let mut changes = Changes::new(database);
    for (path, bytes) in files {
        let digest = sha256_hex(bytes);
        for name in BTreeSet::from([path.clone(), real(path)]) {
            changes.add_watched(database.watches_that_differ(&name, &digest)?, |_, _| true)?;
        }
        changes.add_by_content(path, &digest)?;
        changes.add_by_time(path)?;
    }
    let changes = accepting::those_without_effect(settings, database, None, files, changes.into_list())?;
    refuse(settings, database, changes, None, files.iter())
}

fn refuse<'a>(
    settings: &Settings,
    database: &Database,
    changes: Vec<Change>,
    policy: Option<&Path>,
    mut read: impl Iterator<Item = (&'a PathBuf, &'a Vec<u8>)>,
) -> Result<()> {
    for change in &changes {
        console::note(format_args!("{}:", change.title()));
        let mut lines = change.difference(database)?.lines();
        if lines.len() > SHOWN {
            // What was added matters most.
            lines.sort_by_key(|line| line.starts_with('-'));
        }
        for line in lines.iter().take(SHOWN) {
            console::aside(format_args!("  {line}"));
        }
        if lines.len() > SHOWN {
            console::aside(format_args!(
                "  and {} more; `{}` shows all",
                lines.len() - SHOWN,
                settings.command(&format!("pkg accept --dry-run {}", quoted(&change.path.to_string_lossy())))
            ));
        }
    }
    if !changes.is_empty() {
        let (policies, others): (Vec<_>, Vec<_>) =
            changes.iter().partition(|change| policy.is_some_and(|policy| real(policy) == change.path));
        let paths: Vec<_> = others.iter().map(|change| quoted(&change.path.to_string_lossy())).collect();
        let mut commands = Vec::new();
        commands.extend((!policies.is_empty()).then(|| settings.policy_command("policy accept")));
        commands.extend(
            (!paths.is_empty()).then(|| settings.command(&format!("pkg accept {}", paths.join(" ")))),
        );
        bail!(BadInput(format!(
            "nothing starts on a change that has not been accepted; undo it, or run `{}`",
            commands.join("` and `")
        )));
    }
    // A sandbox could have changed one for just as long as it took to read it.
    match read.find(|(path, bytes)| path.is_file() && read_lockfile(path).ok().as_ref() != Some(bytes)) {
        Some((path, _)) => {
            bail!(BadInput(format!("{} changed while it was being read; try again", path.display())))
        }
        None => Ok(()),
    }
}

/// A profile's pins, once their files have passed the gate. If one can't be read because of what a
/// sandbox did to it, that is the error.
pub fn trusted_pins(
    settings: &Settings,
    state: &State,
    file: &PolicyFile,
    choice: &PinChoice,
) -> Result<(Listing, Pins)> {
    let read = file.pins(choice);
    match &read {
        Ok((listing, _)) => check(settings, state, file, &listing.files)?,
        Err(_) => {
            let named = file.lockfiles(file.profile(&choice.choice)?).into_iter();
            let paths = named.flat_map(|path| Listing::files_behind(&path, &projects(Some(file.folder()))));
            let files = paths.map(|path| (read_lockfile(&path).unwrap_or_default(), path));
            check(settings, state, file, &files.map(|(contents, path)| (path, contents)).collect())?;
        }
    }
    read
}
