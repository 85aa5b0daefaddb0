//! `artifacts release`, `reject` and `redact`.

use std::collections::{BTreeSet, HashSet};

use anyhow::{Result, bail};
use outgate_control::{Actor, BadInput, Exit, Item, ItemStatus, Released, State};
use outgate_launcher::releasing;
use outgate_launcher::settings::{Settings, operator};
use outgate_trace::SandboxId;
use serde_json::json;

use super::{Ambiguity, Row, choose, open_if_sound, print_rows, short};
use crate::CommandResult;
use crate::cli::{Note, Release};
use crate::output::{self, count};

/// More than this in a row is the destination's fault, and no file's.
const MAX_FAILURES: usize = 3;

pub(super) fn actor(note: &Note) -> Actor {
    Actor { operator: operator(), note: note.note.clone() }
}

pub(super) fn release(settings: &Settings, options: &Release) -> Result<CommandResult> {
    let id = &options.id;
    let Some((state, mut catalogue)) = open_if_sound(settings, id)? else { return Ok(CommandResult::No) };
    let mut items = choose(settings, id, catalogue.items()?, &options.chosen, Ambiguity::Refused)?;
    // The last upload of a name is the one that gets it.
    items.reverse();
    if let (Some(kind), Some(item)) = (&options.kind, items.first()) {
        let kinds = BTreeSet::from_iter(catalogue.kinds(item)?);
        if !kinds.contains(kind) && items.iter().all(|item| item.artifact.kind != *kind) {
            bail!(BadInput(format!(
                "{id} has no kind {kind:?}; use one of {}",
                Vec::from_iter(kinds).join(", ")
            )));
        }
        items.retain(|item| item.artifact.kind == *kind);
    }
    // Somebody has decided about these, so only naming one goes back on that.
    let is_settled = |item: &Item| item.was_ever_rejected() || item.status() == ItemStatus::Purged;
    items.retain(|item| !options.chosen.is_empty() || !is_settled(item));
    if items.is_empty() {
        output::note("there is nothing to release");
    }

    let mut exit = exit(settings, &state, options)?;
    let by = actor(&options.note);
    let mut answer = CommandResult::Yes;
    let mut printed = HashSet::new();
    let mut failures = 0;
    let total = items.len();
    for (position, item) in items.iter_mut().enumerate() {
        if failures == MAX_FAILURES {
            output::note(format_args!("stopped there, with {} left", count(total - position, "artifact")));
            break;
        }
        catalogue.scan_if_pending(item)?;
        let why = match catalogue.release(item, &mut exit, &by, options.force)? {
            // An equal upload of the same name has the same copy.
            Released::At(path) if !printed.insert(path.clone()) => continue,
            Released::At(path) => {
                failures = 0;
                let mut row = json!(Row::new(id, item));
                row["path"] = path.as_str().into();
                // The rest are still released if nobody is reading.
                _ = if settings.json { output::json(&row) } else { output::line(path) };
                continue;
            }
            Released::Failed(why) => {
                failures += 1;
                why
            }
            Released::Frozen => return Ok(super::frozen(settings, id)),
            Released::Withheld if item.status() == ItemStatus::Purged => "it has been purged".to_owned(),
            Released::Withheld => {
                let is = match item.was_ever_rejected() {
                    true => "it was rejected".to_owned(),
                    false => format!("its verdict is {}", item.verdict()),
                };
                let command = settings.command(&format!("artifacts show {id} {}", short(item)));
                format!("{is}; see `{command}`, and add --force to release it all the same")
            }
        };
        output::note(format_args!("{} was not released: {why}", item.name()));
        answer = CommandResult::No;
    }
    Ok(answer)
}

fn exit(settings: &Settings, state: &State, options: &Release) -> Result<Exit> {
    match &options.to {
        Some(folder) => releasing::to_folder(state, &options.id, folder),
        None => releasing::to_destination(
            settings,
            state,
            &options.id,
            options.destination.as_deref().unwrap_or_default(),
        ),
    }
}

pub(super) fn reject(
    settings: &Settings,
    id: &SandboxId,
    chosen: &[String],
    note: &Note,
) -> Result<CommandResult> {
    let Some((_, mut catalogue)) = open_if_sound(settings, id)? else { return Ok(CommandResult::No) };
    let mut items = choose(settings, id, catalogue.items()?, chosen, Ambiguity::Refused)?;
    let mut digests = HashSet::new();
    for item in items.iter_mut().filter(|item| digests.insert(item.artifact.sha256.clone())) {
        for place in item.decisions.iter().filter_map(|decision| decision.location.as_ref()) {
            output::note(format_args!("{} has been released to {place}, and that copy stays", item.name()));
        }
        catalogue.scan_if_pending(item).and_then(|()| catalogue.reject(item, &actor(note)))?;
    }
    let mut rejected = catalogue.items()?;
    rejected.retain(|item| digests.contains(&item.artifact.sha256));
    print_rows(settings, id, &rejected).map(|()| CommandResult::Yes)
}

pub(super) fn redact(settings: &Settings, id: &SandboxId, chosen: &[String]) -> Result<CommandResult> {
    let Some((_, mut catalogue)) = open_if_sound(settings, id)? else { return Ok(CommandResult::No) };
    let mut copies = Vec::new();
    let mut answer = CommandResult::Yes;
    for mut item in choose(settings, id, catalogue.items()?, chosen, Ambiguity::Refused)? {
        catalogue.scan_if_pending(&mut item)?;
        let name = item.name();
        if item.status() == ItemStatus::Purged {
            bail!(BadInput(format!("{name} has been purged, so there is nothing to copy")));
        }
        match catalogue.redact(&item, &operator())? {
            Some((copy, secrets)) => {
                output::note(format_args!("{} taken out of a copy of {name}", count(secrets, "secret")));
                copies.push(copy);
            }
            None => {
                output::note(format_args!(
                    "a scan finds no secret in the contents of {name}, so no copy was made"
                ));
                answer = CommandResult::No;
            }
        }
    }
    if !copies.is_empty() {
        print_rows(settings, id, &copies)?;
    }
    Ok(answer)
}
