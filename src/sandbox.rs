//! The `sandbox` commands, and `stop` and `resume`.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Result, bail};
use outgate_control::{
    BadInput, Depth, Filter, KnownBy, NewSandbox, Opened, Record, Registry, Selection, Shards, Switched,
};
use outgate_trace::{SandboxId, Status, sha256_hex};
use serde_json::json;

use crate::cli::{Open, SandboxCommand, SandboxOptions, Switch};
use crate::output::{self, count};
use crate::settings::{Settings, decider, read_lockfiles};
use crate::{Answer, gate};

pub(crate) fn run(settings: &Settings, command: &SandboxCommand) -> Result<Answer> {
    let state = || settings.read_state();
    match command {
        SandboxCommand::Open(options) => open(settings, options)?,
        SandboxCommand::Pod(options) => crate::kubernetes::open_pod(settings, options)?,
        SandboxCommand::List { labels, status } => {
            let status = serde_json::from_value(json!(status))?;
            return list(settings, &Filter { labels: labels.clone(), status, ended_since: None });
        }
        SandboxCommand::Switch { id, profile } => {
            outgate_control::switch_profile(&state()?, id, profile, &decider(None))?
                .iter()
                .for_each(output::note)
        }
        SandboxCommand::Mark { id, step } => outgate_control::mark(&state()?, id, step, &decider(None))?,
        SandboxCommand::Close { id, after, note } => {
            std::thread::sleep(after.unwrap_or_default());
            output::line(outgate_control::close(&state()?, id, &decider(note.note.clone()))?.trim_end())?
        }
        SandboxCommand::Receipt { id } => return receipt(settings, id),
    }
    Ok(Answer::Yes)
}

fn open(settings: &Settings, Open { id, addresses, claim, sandbox, ttl, instance }: &Open) -> Result<()> {
    let known_by = if *claim { KnownBy::Claim } else { KnownBy::Token };
    open_on(settings, instance, (id.clone(), sandbox, *ttl), (addresses.clone(), known_by), |opened| {
        match settings.json {
            true => output::json(opened),
            false => output::line(format_args!(
                "{} {}",
                opened.id,
                opened.token.iter().chain(&opened.claim).cloned().collect::<String>()
            )),
        }
    })
}

/// It is open by the time that `tell` is called, which is so whatever fails afterwards.
pub(crate) fn open_on<T>(
    settings: &Settings,
    instance: &SandboxId,
    (id, options, ttl): (Option<SandboxId>, &SandboxOptions, Option<Duration>),
    (addresses, known_by): (Vec<IpAddr>, KnownBy),
    tell: impl FnOnce(&Opened) -> Result<T>,
) -> Result<T> {
    let (state, listing) = (settings.read_state()?, read_lockfiles(&options.pins.lockfiles, None)?);
    let (files, registry) = (listing.files.clone(), Registry::existing(&state)?);
    registry.iter().try_for_each(|registry| gate::check_own(settings, registry, &files))?;
    crate::settings::note_left_out(&listing, |package| !package.is_usable(false));
    let (profile, labels) = (options.pins.choice.profile.clone(), options.labels.iter().cloned().collect());
    let new =
        NewSandbox { id, profile, labels, ttl, addresses, listing, is_offline: options.offline, known_by };
    let opened = outgate_control::open(&state, instance.as_str(), new, &decider(None))?;
    let told = tell(&opened);
    for (registry, (path, bytes)) in
        registry.iter().flat_map(|registry| files.iter().map(move |file| (registry, file)))
    {
        registry.watch(&opened.id, path, &sha256_hex(bytes), Some(bytes))?;
    }
    told
}

fn list(settings: &Settings, filter: &Filter) -> Result<Answer> {
    let records = Registry::existing(&settings.read_state()?)?
        .map(|registry| registry.list(filter))
        .transpose()?
        .unwrap_or_default();
    if settings.json {
        records.iter().try_for_each(output::json)?;
    } else {
        let row = |Record { id, status, stopped, break_glass, profile, opened, labels, .. }| {
            let labels: Vec<_> = labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
            let status = format!("{status:?}{}", if stopped { ", stopped" } else { "" }).to_lowercase();
            let status = status + if break_glass { ", BREAK-GLASS" } else { "" };
            [id, status, profile, opened, labels.join(" ")]
        };
        output::table(["ID", "STATUS", "PROFILE", "OPENED", "LABELS"], records.into_iter().map(row))?;
    }
    Ok(Answer::Yes)
}

fn receipt(settings: &Settings, id: &SandboxId) -> Result<Answer> {
    let (state, record) = settings.find_sandbox(id)?;
    // Retention leaves the receipt, and nothing to check it against.
    let status = match record.as_ref().is_some_and(|record| record.check_not_purged(&state).is_err()) {
        true => Status::Sealed,
        false => crate::trace::verify(&state, id, record.as_ref(), None, Depth::Signed)?.status,
    };
    let why = match (status, std::fs::read_to_string(state.evidence().receipt_file(id))) {
        (Status::Sealed, Ok(text)) => return output::line(text.trim_end()).map(|()| Answer::Yes),
        (Status::Sealed, Err(_)) => "it is paused, and gets one when it is closed",
        (Status::Open, _) => "it is still running",
        (Status::Torn, _) => "its trace was never sealed",
        (Status::Altered, _) => "its trace was altered",
    };
    output::note(format_args!(
        "{id} has no receipt: {why}; see `{}`",
        settings.command(&format!("trace verify {id}"))
    ));
    Ok(Answer::No)
}

pub(crate) fn switch(settings: &Settings, options: &Switch, stops: bool) -> Result<Answer> {
    let which = match (&options.id, &options.labels[..]) {
        (Some(id), _) => Selection::One(id.clone()),
        (None, []) => Selection::All,
        (None, labels) => Selection::Labelled(labels.iter().cloned().collect()),
    };
    if let Selection::Labelled(wanted) = &which
        && options.labels.iter().any(|(key, value)| wanted.get(key) != Some(value))
    {
        bail!(BadInput(
            "a sandbox must have every --label, so one key can't have two values; give one at a time"
                .to_owned()
        ));
    }
    let by = decider(options.note.note.clone());
    let Switched { sandboxes, mut failures } = match &options.shards {
        Some(path) => Shards::read(path)?.switch(&which, stops, by.note.as_deref())?,
        None => outgate_control::switch(&settings.read_state()?, &which, stops, &by),
    };
    if let (Selection::One(id), true) =
        (&which, sandboxes.is_empty() && failures.is_empty() && options.shards.is_none())
    {
        settings.find_sandbox(id)?;
    }
    for (id, is_running) in &sandboxes {
        // A reader that stops early must not hide a failure.
        _ = match settings.json {
            true => output::json(&json!({ "sandbox": id, "stopped": stops, "running": is_running })),
            false => output::line(id),
        };
    }
    let (running, verb) = (
        sandboxes.values().filter(|is_running| **is_running).count(),
        if stops { "stopped" } else { "resumed" },
    );
    output::note(format_args!("{verb} {}, {running} of them running", count(sandboxes.len(), "sandbox")));
    let last = failures.pop();
    failures.iter().for_each(output::error);
    last.map_or(Ok(if sandboxes.is_empty() { Answer::No } else { Answer::Yes }), Err)
}
