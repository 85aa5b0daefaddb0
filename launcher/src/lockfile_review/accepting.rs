//! Accepts a change: on an operator's word, because an operator's command made it, or because no pin has changed.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::Result;
use outgate_control::{Database, DecisionLog, SignedDecision, State, is_bad_input};
use outgate_pkg_broker::Listing;
use outgate_trace::sha256_hex;

use super::changes::{Change, Changes};
use super::{Current, Files, real};
use crate::console;
use crate::folder::precise_clock;
use crate::settings::{PolicyFile, Settings, operator, projects};

/// Who is recorded as having accepted a change that left every pin as it was.
const NO_OPERATOR: &str = "outgate, since no pin changed";

/// Trusts a file as it is now, in the name of `operator`, and signs that into the decisions of the sandboxes that changed it.
pub fn record(settings: &Settings, database: &Database, change: &Change, operator: &str) -> Result<()> {
    let Current { contents, digest } = &change.now;
    let decision = SignedDecision::Accept {
        path: change.path.clone(),
        before: change.before.clone(),
        after: digest.clone(),
        operator: operator.to_owned(),
    };
    for id in change.sandboxes.iter().filter_map(|sandbox| sandbox.parse().ok()) {
        let mut decisions = DecisionLog::open(database, &id)?;
        decisions.offer_key_file(settings.signing_key_file());
        // A sandbox whose key or evidence has gone must not keep the project's files from being used for good.
        match decisions.record(database, &decision) {
            Err(error) if is_bad_input(&error) => {
                console::note(format_args!("warning: this is not in the signed decisions of {id}: {error}"));
            }
            recorded => recorded?,
        }
    }
    database.together(|| {
        for watch in &change.watches {
            database.accept(watch, digest, contents.as_deref(), operator)?;
        }
        for sandbox in change
            .sandboxes
            .iter()
            .filter(|sandbox| !change.watches.iter().any(|watch| watch.sandbox == **sandbox))
        {
            let before = change.before.as_deref().unwrap_or(Database::UNREADABLE);
            database.note_acceptance(sandbox, &change.path, before, digest, operator)?;
        }
        database.accept_contents(&change.path, digest, precise_clock())
    })
}

/// Accepts a file that the operator's own command has just written, if it still holds those `bytes`.
pub fn own_write(settings: &Settings, state: &State, path: &Path, bytes: &[u8]) -> Result<()> {
    let Some(database) = Database::existing(state)? else { return Ok(()) };
    let digest = sha256_hex(bytes);
    let mut changes = Changes::new(&database);
    changes.add_watched(database.watches()?, |_, watched| watched == real(path))?;
    changes.add_by_content(path, &digest)?;
    changes.add_by_time(path)?;
    let mut written = changes.into_list().into_iter().filter(|change| change.now.digest == digest);
    written.try_for_each(|change| record(settings, &database, &change, &operator()))
}

/// Accepts the changes that add and remove no pin, and returns the others. `files` are all the lockfiles in use.
///
/// A pin is no change if one of them that no sandbox touched has it too, as after `pkg add`.
pub(super) fn those_without_effect(
    settings: &Settings,
    database: &Database,
    policy: Option<&PolicyFile>,
    files: &Files,
    mut changes: Vec<Change>,
) -> Result<Vec<Change>> {
    if changes.is_empty() {
        return Ok(changes);
    }
    let profiles = policy.iter().flat_map(|file| file.policy.profiles.values());
    let mut registries = Vec::from_iter(profiles.flat_map(|profile| profile.packages.registries.clone()));
    registries.sort_by(|a, b| a.id.cmp(&b.id));
    registries.dedup_by(|a, b| a.id == b.id);
    let projects = projects(policy.map(PolicyFile::folder));
    let read = |path: &Path, bytes: &[u8]| Listing::read_as(path, bytes, &projects).ok();

    // What one profile trusts says nothing for another that uses the changed file without it.
    let used_by = |file: &PolicyFile, profile| {
        let named = file.lockfiles(profile).into_iter();
        BTreeSet::from_iter(
            named.flat_map(|path| Listing::files_behind(&path, &projects)).map(|path| real(&path)),
        )
    };
    let used =
        policy.iter().flat_map(|file| file.policy.profiles.values().map(|profile| used_by(file, profile)));
    let used = Vec::from_iter(used);
    let is_used_wherever = |other: &Path, changed: &Path| {
        used.iter().all(|paths| paths.contains(&real(other)) || !paths.contains(changed))
    };
    let mut changed: BTreeSet<PathBuf> = changes.iter().map(|change| change.path.clone()).collect();
    let untouched = files.iter().filter(|(path, _)| !changed.contains(&real(path)));
    let untouched = untouched.filter_map(|(path, bytes)| {
        Some((path, read(path, bytes).filter(|listing| !listing.has_includes())?))
    });
    let trusted =
        Vec::from_iter(untouched.map(|(path, listing)| (path, listing.effects(&registries), listing)));

    // A file's old text is read with its includes as they are now, so those are judged first.
    changes.sort_by_cached_key(|change| Listing::files_behind(&change.path, &projects).len());
    let mut waiting = Vec::new();
    for change in changes {
        let behind = Listing::files_behind(&change.path, &projects);
        if behind.iter().map(|path| real(path)).any(|path| path != change.path && changed.contains(&path)) {
            waiting.push(change);
            continue;
        }
        let in_use = files
            .iter()
            .find(|(path, bytes)| real(path) == change.path && change.now.contents.as_ref() == Some(bytes));
        let before = trusted_contents(database, &change)?;
        let others = Vec::from_iter(trusted.iter().filter(|(path, ..)| is_used_wherever(path, &change.path)));
        let effects_of = |mut listing: Listing| {
            others.iter().for_each(|(.., other)| listing.drop_requirements_met_by(other));
            listing.effects(&registries)
        };
        let effects = in_use
            .zip(before)
            .and_then(|((path, now), before)| Some([read(path, &before)?, read(path, now)?].map(effects_of)));
        let is_trusted = |effect: &String| others.iter().any(|(_, effects, _)| effects.contains(effect));
        if effects.is_some_and(|[before, now]| before.symmetric_difference(&now).all(is_trusted)) {
            record(settings, database, &change, NO_OPERATOR)?;
            changed.remove(&change.path);
        } else {
            waiting.push(change);
        }
    }
    Ok(waiting)
}

/// What a watched file held before its change, if that is known and no sandbox had written that too.
fn trusted_contents(database: &Database, change: &Change) -> Result<Option<Vec<u8>>> {
    let Some(before) = &change.before else { return Ok(None) };
    let is_from_watches =
        !change.watches.is_empty() && change.watches.iter().all(|watch| watch.before == *before);
    if !is_from_watches || database.untrusted(before)?.is_some() {
        return Ok(None);
    }
    database.version(before)
}

/// Of the files that a run has `changed`, those that still wait once the changes without effect are accepted.
pub(crate) fn after_run(
    settings: &Settings,
    state: &State,
    policy: &PolicyFile,
    changed: &[PathBuf],
) -> Result<Vec<PathBuf>> {
    if changed.is_empty() {
        return Ok(Vec::new());
    }
    // `pkg add` may have given the policy a pins file meanwhile.
    let is_policy_trusted = !changed.iter().any(|path| real(path) == real(&policy.path));
    let current =
        settings.read_policy_quietly().ok().filter(|now| is_policy_trusted && now.path == policy.path);
    let policy = current.as_ref().unwrap_or(policy);
    let database = Database::open(state)?;
    let paths = policy
        .lockfiles_of_every_profile()
        .flat_map(|path| Listing::files_behind(&path, &projects(Some(policy.folder()))));
    let files: Files = paths.filter_map(|path| Some((path.clone(), Current::of(&path).contents?))).collect();
    let found = super::changes_among(&database, &files, Vec::new())?.into_list();
    let candidates: BTreeSet<_> = found.iter().map(|change| change.path.clone()).collect();
    let waiting = those_without_effect(settings, &database, Some(policy), &files, found)?;
    let is_accepted = |path: &PathBuf| {
        candidates.contains(&real(path)) && !waiting.iter().any(|change| change.path == real(path))
    };
    Ok(changed.iter().filter(|path| !is_accepted(path)).cloned().collect())
}
