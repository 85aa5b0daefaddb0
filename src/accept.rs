//! `pkg accept` and `policy accept`.

use std::path::Path;

use anyhow::{Result, bail};
use outgate_control::{BadInput, Database};
use outgate_launcher::folder::is_within;
use outgate_launcher::lockfile_review::accepting::record;
use outgate_launcher::lockfile_review::changes::{Change, Changes};
use outgate_launcher::lockfile_review::names::is_policy;
use outgate_launcher::lockfile_review::reach::reach_of;
use outgate_launcher::lockfile_review::{digest, real};
use outgate_launcher::settings::{Settings, operator, projects};
use outgate_pkg_broker::Listing;
use outgate_policy::decode_text;
use outgate_trace::sha256_hex;
use serde_json::{Value, json};

use crate::cli::Accept;
use crate::{CommandResult, output};

pub(crate) fn accept_lockfiles(settings: &Settings, options: &Accept) -> Result<CommandResult> {
    let named = options.files.iter().map(std::path::absolute).collect::<Result<Vec<_>, _>>()?;
    let policy_folder = std::path::absolute(&settings.policy)?.parent().map(real);
    let folders = projects(policy_folder.as_deref());
    let is_wanted = |watched: &Path, path: &Path| match &named[..] {
        [] => is_within(watched, &folders) || is_within(path, &folders),
        _ => named.iter().any(|named| real(named) == path),
    };
    let database = Database::open(&settings.create_state()?)?;
    let mut changes = Changes::new(&database);
    changes.add_watched(database.watches()?, is_wanted)?;
    let mut files = named.clone();
    if let Some(policy) = (named.is_empty()).then(|| settings.read_policy().ok()).flatten() {
        files.extend(
            policy.lockfiles_of_every_profile().flat_map(|path| Listing::files_behind(&path, &folders)),
        );
        files.extend(policy.rule_files());
    }
    for path in &files {
        changes.add_by_content(path, &digest(path))?;
        changes.add_by_time(path)?;
    }
    let mut changes = changes.into_list();
    if let Some(path) =
        named.iter().find(|path| !path.exists() && !changes.iter().any(|change| change.path == real(path)))
    {
        bail!(BadInput(format!("there is no {}; check the path", path.display())));
    }
    // A policy can give a sandbox far more than a lockfile can, so none is accepted along with those.
    let holds_policy = |change: &mut Change| {
        named.is_empty() && change.now.contents.as_deref().is_some_and(|bytes| is_policy(&decode_text(bytes)))
    };
    for Change { path, .. } in changes.extract_if(.., holds_policy) {
        let accept = format!("policy accept --policy {}", output::quoted(&path.to_string_lossy()));
        output::note(format_args!(
            "a changed policy is waiting too; `{}` takes it",
            settings.command(&accept)
        ));
    }
    if changes.is_empty() {
        output::note("no change to a lockfile is waiting here");
    }
    for change in &changes {
        let row = show(settings, &database, change)?;
        if !options.dry_run {
            record(settings, &database, change, &operator())?;
        }
        match settings.json {
            true => output::json(&with(row, json!({ "accepted": !options.dry_run })))?,
            false if options.dry_run => {}
            false => output::note(format_args!("accepted {}", change.path.display())),
        }
    }
    Ok(if options.dry_run && !changes.is_empty() { CommandResult::No } else { CommandResult::Yes })
}

pub(crate) fn accept_policy(settings: &Settings, is_dry_run: bool) -> Result<CommandResult> {
    let file = settings.read_policy()?;
    let path = real(&file.path);
    let sha256 = sha256_hex(&file.bytes);
    let database = Database::open(&settings.create_state()?)?;
    let mut changes = Changes::new(&database);
    changes.add_watched(database.watches()?, |_, watched| watched == path)?;
    changes.add_by_content(&file.path, &sha256)?;
    changes.add_by_time(&file.path)?;
    let change = changes.into_list().pop();
    if change.as_ref().is_some_and(|change| change.now.digest != sha256) {
        bail!(BadInput(format!("{} changed while it was being read; try again", path.display())));
    }
    let reach = reach_of(settings, &file)?;
    let unaccepted = database.unaccepted_reach(&path, &sha256, &reach)?;

    let row = change.as_ref().map(|change| show(settings, &database, change)).transpose()?;
    if !settings.json && !reach.is_empty() {
        output::line(format_args!("{} reaches outside the project:", path.display()))?;
        reach.iter().try_for_each(|line| output::line(format_args!("  {line}")))?;
    }
    if !is_dry_run {
        change.iter().try_for_each(|change| record(settings, &database, change, &operator()))?;
        database.accept_policy(&path, &sha256, &reach, &operator())?;
    }
    let is_waiting = change.is_some() || !unaccepted.is_empty();
    match settings.json {
        true => {
            let facts = json!({ "file": path, "after": sha256, "outside": reach, "accepted": !is_dry_run });
            output::json(&with(row.unwrap_or_default(), facts))?;
        }
        false if !is_dry_run => {
            output::note(format_args!("accepted {}, whose SHA-256 is {sha256}", path.display()))
        }
        false if !is_waiting => output::note("nothing in this policy is waiting to be accepted"),
        false => {}
    }
    Ok(if is_dry_run && is_waiting { CommandResult::No } else { CommandResult::Yes })
}

/// Prints a change, unless JSON is wanted. Returns its row.
fn show(settings: &Settings, database: &Database, change: &Change) -> Result<Value> {
    let difference = change.difference(database)?;
    if !settings.json {
        output::line(format_args!("{}:", change.title()))?;
        difference.lines().iter().try_for_each(|line| output::line(format_args!("  {line}")))?;
    }
    Ok(json!({
        "file": change.path,
        "sandboxes": change.sandboxes,
        "before": change.before,
        "after": change.now.digest,
        "difference": difference,
    }))
}

/// The members of two objects together.
fn with(row: Value, more: Value) -> Value {
    [row, more].into_iter().filter_map(|object| object.as_object().cloned()).flatten().collect()
}
