//! The `sandbox` commands, and `stop` and `resume`.

use anyhow::{Result, bail};
use outgate_control::{
    BadInput, Depth, Filter, KnownBy, Overall, Record, Selection, Shards, SwitchOutcome, Switched,
    describe_process,
};
use outgate_fence::SandboxProcess;
use outgate_launcher::open::{OpenRequest, open_on};
use outgate_launcher::settings::{Settings, actor};
use outgate_trace::{SandboxId, Status};
use serde::Serialize;
use serde_json::json;

use crate::CommandResult;
use crate::cli::{Open, SandboxCommand, Switch};
use crate::output::{self, count};

pub(crate) fn run(settings: &Settings, command: &SandboxCommand) -> Result<CommandResult> {
    let state = || settings.read_state();
    match command {
        SandboxCommand::Open(options) => open(settings, options)?,
        SandboxCommand::Pod(options) => crate::kubernetes::open_pod(settings, options)?,
        SandboxCommand::List { labels, status } => {
            let status = serde_json::from_value(json!(status))?;
            return list(settings, &Filter { labels: labels.clone(), status, ended_since: None });
        }
        SandboxCommand::Switch { id, profile, task, kill_since } => {
            let rules = task.with_profile(profile);
            let outcome =
                outgate_control::switch_profile(&state()?, id, rules, kill_since.as_deref(), &actor(None))?;
            report_switch(settings, &outcome)?
        }
        SandboxCommand::Mark { id, step } => outgate_control::mark(&state()?, id, step, &actor(None))?,
        SandboxCommand::Close { id, after, note } => {
            std::thread::sleep(after.unwrap_or_default());
            output::line(outgate_control::close(&state()?, id, &actor(note.note.clone()))?.trim_end())?
        }
        SandboxCommand::Receipt { id } => return receipt(settings, id),
    }
    Ok(CommandResult::Yes)
}

fn report_switch(
    settings: &Settings,
    SwitchOutcome { running, killed, notes }: &SwitchOutcome,
) -> Result<()> {
    const SHOWN: usize = 20;
    notes.iter().for_each(output::note);
    if settings.json {
        let rows = |all: &[SandboxProcess]| {
            Vec::from_iter(all.iter().map(|one| json!({ "pid": one.pid, "name": one.name })))
        };
        return output::json(&json!({ "running": rows(running), "killed": rows(killed) }));
    }
    for (what, processes) in [("killed", killed), ("still running, under the new rules", running)] {
        let mut names = Vec::from_iter(processes.iter().take(SHOWN).map(describe_process));
        if processes.len() > SHOWN {
            names.push(format!("and {} more", processes.len() - SHOWN));
        }
        if !names.is_empty() {
            output::note(format_args!("{what}: {}", names.join(", ")));
        }
    }
    Ok(())
}

fn open(settings: &Settings, Open { id, addresses, claim, sandbox, ttl, instance }: &Open) -> Result<()> {
    let known_by = if *claim { KnownBy::Claim } else { KnownBy::Token };
    let request = OpenRequest {
        id: id.clone(),
        options: sandbox,
        ttl: *ttl,
        addresses: addresses.clone(),
        known_by,
        detail: Default::default(),
    };
    open_on(settings, instance, request, |opened| match settings.json {
        true => output::json(opened),
        false => output::line(format_args!(
            "{} {}",
            opened.id,
            opened.token.iter().chain(&opened.claim).cloned().collect::<String>()
        )),
    })
}

fn list(settings: &Settings, filter: &Filter) -> Result<CommandResult> {
    #[derive(Serialize)]
    struct Listed {
        #[serde(flatten)]
        record: Record,
        counts: Option<Overall>,
    }
    let sandboxes = crate::batch::read(settings, filter)?.sandboxes.into_iter();
    if settings.json {
        sandboxes
            .map(|(record, counts)| Listed { record, counts })
            .try_for_each(|listed| output::json(&listed))?;
    } else {
        let row = |(Record { id, status, stopped, break_glass, profile, opened, labels, .. }, counts): (
            _,
            Option<Overall>,
        )| {
            let labels: Vec<_> = labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
            let status = format!("{status:?}{}", if stopped { ", stopped" } else { "" }).to_lowercase();
            let status = status + if break_glass { ", BREAK-GLASS" } else { "" };
            let numbers = counts.map(|all| {
                [all.outcomes.allowed, all.outcomes.refused, all.outcomes.failed]
                    .map(|number| number.to_string())
            });
            let [allowed, refused, failed] = numbers.unwrap_or_else(|| ["?"; 3].map(str::to_owned));
            [id, status, profile, opened, allowed, refused, failed, labels.join(" ")]
        };
        output::table(
            ["ID", "STATUS", "PROFILE", "OPENED", "ALLOWED", "REFUSED", "FAILED", "LABELS"],
            sandboxes.map(row),
        )?;
    }
    Ok(CommandResult::Yes)
}

fn receipt(settings: &Settings, id: &SandboxId) -> Result<CommandResult> {
    let (state, record) = settings.find_sandbox(id)?;
    // Retention leaves the receipt, and nothing to check it against.
    let status = match record.as_ref().is_some_and(|record| record.check_not_purged(&state).is_err()) {
        true => Status::Sealed,
        false => crate::trace::verify(&state, id, record.as_ref(), None, Depth::Signed)?.status,
    };
    let why = match (status, std::fs::read_to_string(state.evidence().receipt_file(id))) {
        (Status::Sealed, Ok(text)) => return output::line(text.trim_end()).map(|()| CommandResult::Yes),
        (Status::Sealed, Err(_)) => "it is paused, and gets one when it is closed",
        (Status::Open, _) => "it is still running",
        (Status::Torn, _) => "its trace was never sealed",
        (Status::Altered, _) => "its trace was altered",
    };
    output::note(format_args!(
        "{id} has no receipt: {why}; see `{}`",
        settings.command(&format!("trace verify {id}"))
    ));
    Ok(CommandResult::No)
}

pub(crate) fn stop_or_resume(settings: &Settings, options: &Switch, stops: bool) -> Result<CommandResult> {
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
    let by = actor(options.note.note.clone());
    let Switched { sandboxes, mut failures } = match &options.shards {
        Some(path) => Shards::read(path)?.stop_or_resume(&which, stops, by.note.as_deref())?,
        None if stops => outgate_control::stop(&settings.read_state()?, &which, &by),
        None => outgate_control::resume(&settings.read_state()?, &which, &by),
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
    let running = sandboxes.values().filter(|is_running| **is_running).count();
    let verb = if stops { "stopped" } else { "resumed" };
    output::note(format_args!("{verb} {}, {running} of them running", count(sandboxes.len(), "sandbox")));
    let last = failures.pop();
    failures.iter().for_each(output::error);
    last.map_or(Ok(if sandboxes.is_empty() { CommandResult::No } else { CommandResult::Yes }), Err)
}
