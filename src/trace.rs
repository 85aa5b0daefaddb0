//! `trace show`, `why` and `verify`.

use std::time::Duration;

use anyhow::{Result, bail};
use outgate_control::{
    BadInput, Database, DecisionLog, Depth, Record, SandboxStatus, SignedDecision, State, Summary,
};
use outgate_launcher::settings::Settings;
use outgate_launcher::summary;
use outgate_policy::{HoldKind, Size};
use outgate_trace::{Event, PublicKey, Role, SandboxId, Status, Verification, field};

use crate::cli::TraceCommand;
use crate::output::{self, count};
use crate::{CommandResult, evidence};

const FOLLOW_INTERVAL: Duration = Duration::from_millis(200);

pub(crate) fn run(settings: &Settings, command: &TraceCommand) -> Result<CommandResult> {
    match command {
        TraceCommand::Show { id, follow } => {
            if_sound(settings, id, |state| show(settings, state, id, *follow))
        }
        TraceCommand::Why { id } => if_sound(settings, id, |state| why(settings, state, id)),
        TraceCommand::Verify { id: Some(id), key, .. } => {
            let (state, record) = settings.find_trace(id)?;
            let verification = verify(&state, id, record.as_ref(), key.as_deref(), Depth::Everything)?;
            if verification.break_glass {
                output::note(format_args!("BREAK-GLASS was used for {id}; `trace why` says by whom"));
            }
            let public = public_key(record.as_ref(), key.as_deref())?;
            if key.is_none() && outgate_control::own_public_key(&state).as_ref() != Some(&public) {
                output::note("the key is taken from control.db, which is not signed; name yours with --key");
            }
            if record.is_none() {
                output::note(
                    "control.db has no record of it, so its artifacts and its last decisions are not checked",
                );
            }
            print_verification(settings, Some(id), &verification, &public)
        }
        TraceCommand::Summary { labels, by } => crate::batch::summary(settings, labels, by),
        TraceCommand::Decisions { id } => decisions(settings, id),
        TraceCommand::Verify { bundle: Some(path), key, .. } => {
            evidence::verify_bundle(settings, path, &public_key(None, key.as_deref())?)
        }
        TraceCommand::Verify { receipt, key, .. } => evidence::verify_receipt(
            settings,
            &receipt.clone().unwrap_or_default(),
            &public_key(None, key.as_deref())?,
        ),
        TraceCommand::Export { id, to } => evidence::export(settings, id, to.as_deref()),
        TraceCommand::Purge => {
            let state = settings.read_state()?;
            let purged = outgate_control::purge_traces(&state)?;
            if let recordings @ 1.. = outgate_control::purge_recordings(&state)?.len() {
                output::note(format_args!("removed {}", count(recordings, "recording")));
            }
            crate::recording::print_removed(settings, "trace", &purged).map(|()| CommandResult::Yes)
        }
    }
}

/// What `print` reads from an altered trace is still shown, but never as if it were true.
pub(crate) fn if_sound(
    settings: &Settings,
    id: &SandboxId,
    print: impl FnOnce(&State) -> Result<CommandResult>,
) -> Result<CommandResult> {
    let (state, record) = settings.find_trace(id)?;
    let found =
        record.as_ref().map(|record| verify(&state, id, Some(record), None, Depth::Signed)).transpose()?;
    match found.map(|found| found.status) {
        Some(Status::Altered) => {}
        Some(Status::Torn) => {
            output::note(
                "warning: this trace is not sealed, nor confirmed to be open, so its end may be missing",
            );
            return print(&state);
        }
        _ => return print(&state),
    }
    print(&state).err().iter().filter(|error| !error.is::<output::ReaderGone>()).for_each(output::error);
    output::note(format_args!(
        "warning: this trace was altered; see `{}`",
        settings.command(&format!("trace verify {id}"))
    ));
    Ok(CommandResult::No)
}

fn show(settings: &Settings, state: &State, id: &SandboxId, follow: bool) -> Result<CommandResult> {
    let mut events = state.evidence().events(id, &Role::ALL)?;
    loop {
        // Asked first, so that the last round reads everything that was written before the end.
        let goes_on = follow
            && Database::look_up(state, id)?.is_some_and(|record| record.status == SandboxStatus::Open);
        for event in &mut events {
            let event = event?;
            if settings.json { output::json(&event) } else { output::line(describe(&event)) }?;
        }
        if !goes_on {
            return Ok(CommandResult::Yes);
        }
        std::thread::sleep(FOLLOW_INTERVAL);
        events.resume()?;
    }
}

fn decisions(settings: &Settings, id: &SandboxId) -> Result<CommandResult> {
    let print = |state: &State| {
        for decided in DecisionLog::open(&Database::open(state)?, id)?.read_on()? {
            match settings.json {
                true => output::json(&decided)?,
                false => {
                    output::line(format_args!("{}  {}", decided.time, describe_decision(&decided.what)))?
                }
            }
        }
        Ok(CommandResult::Yes)
    };
    // Decisions outlive a trace that retention has removed.
    match settings.find_sandbox(id)? {
        (state, Some(record)) if record.check_not_purged(&state).is_err() => print(&state),
        _ => if_sound(settings, id, print),
    }
}

fn describe_decision(decision: &SignedDecision) -> String {
    let by = |operator: &str, note: &Option<String>| {
        format!("by {operator}{}", note.as_ref().map(|note| format!(": {note}")).unwrap_or_default())
    };
    let about = |about: &outgate_control::ArtifactRef| {
        format!("{:.12} {}", about.sha256, by(&about.by.operator, &about.by.note))
    };
    match decision {
        SignedDecision::Scan { sha256, report, .. } => format!("scan     {sha256:.12} {}", report.verdict()),
        SignedDecision::Release { about: artifact, destination } => {
            format!("release  {} [to {destination}]", about(artifact))
        }
        SignedDecision::ReleaseEnd { sha256, location: Some(place), .. } => {
            format!("copied   {sha256:.12} to {place}")
        }
        SignedDecision::ReleaseEnd { sha256, error, .. } => {
            format!("failed   {sha256:.12} {}", error.as_deref().unwrap_or_default())
        }
        SignedDecision::Reject(artifact) => format!("reject   {}", about(artifact)),
        SignedDecision::Purge(artifact) => format!("purge    {}", about(artifact)),
        SignedDecision::Redact { sha256, name, operator, .. } => {
            format!("redact   {sha256:.12} {name} by {operator}")
        }
        SignedDecision::Answer { approval } => {
            let who = by(approval.operator.as_deref().unwrap_or_default(), &approval.note);
            format!("{:8} {} {who}", approval.status.name(), approval.target)
        }
        SignedDecision::Accept { path, after, operator, .. } => {
            format!("accept   {after:.12} {} by {operator}", path.display())
        }
    }
}

fn describe(event: &Event) -> String {
    let reason = if event.reason == HoldKind::BreakGlass.name() {
        event.reason.to_uppercase()
    } else {
        event.reason.clone()
    };
    let mut facts = Vec::from_iter(Some(reason).filter(|reason| reason != "allowed"));
    let texts = [
        field::METHOD,
        field::RECORD_TYPE,
        field::CALL,
        field::TOOL,
        field::MUTATION,
        field::MODEL,
        field::ADDRESS,
        field::CLIENT,
        field::OPERATOR,
        field::GRANT,
        field::EXECUTABLE,
    ];
    facts.extend(texts.into_iter().filter_map(|text| event.get(text)).map(str::to_owned));
    let labelled = [field::STATUS.key(), field::CHARGED.key(), field::EXIT_CODE.key(), field::PID.key()];
    facts.extend(labelled.into_iter().filter_map(|key| Some(format!("{key} {}", event.detail.get(key)?))));
    let bytes =
        [(event.bytes_out, "out"), (event.bytes_in, "in")].into_iter().filter(|(bytes, _)| *bytes > 0);
    facts.extend(bytes.map(|(bytes, way)| format!("{} {way}", Size(bytes))));
    let facts = if facts.is_empty() { String::new() } else { format!("[{}]", facts.join(", ")) };
    format!(
        "{}  {:5}  {:17}  {}  {facts}",
        event.time,
        event.outcome,
        event.event,
        outgate_trace::redact(&event.target)
    )
}

fn why(settings: &Settings, state: &State, id: &SandboxId) -> Result<CommandResult> {
    let summary = Summary::read(state, id)?;
    summary::warn_of_broken_glass(&summary);
    let Summary { refusals, unlisted, .. } = summary;
    if unlisted > 0 {
        output::note(format_args!(
            "{} of further targets are left out; `trace show` has them all",
            count(unlisted, "refusal")
        ));
    }
    if refusals.is_empty() {
        output::note(format_args!("nothing of sandbox {id} was refused"));
    }
    for refused in &refusals {
        if settings.json {
            output::json(refused)?;
            continue;
        }
        output::line(format_args!(
            "{} {}  ({}, {})",
            summary::verb(refused),
            summary::subject(refused),
            refused.broker,
            count(refused.count, "time")
        ))?;
        let reason = [refused.reason.as_str(), &refused.message].join(": ");
        output::explanation(
            reason.trim_end_matches(": "),
            refused.rule.as_deref().unwrap_or_default(),
            &settings.remedy(&refused.fix),
        )?;
    }
    Ok(CommandResult::Yes)
}

pub(crate) fn verify(
    state: &State,
    id: &SandboxId,
    record: Option<&Record>,
    key: Option<&str>,
    depth: Depth,
) -> Result<Verification> {
    outgate_control::verify(state, id, record, &public_key(record, key)?, depth)
}

pub(crate) fn is_altered(state: &State, id: &SandboxId, record: Option<&Record>) -> Result<bool> {
    Ok(verify(state, id, record, None, Depth::Signed)?.status == Status::Altered)
}

pub(crate) fn public_key(record: Option<&Record>, given: Option<&str>) -> Result<PublicKey> {
    let Some(key) = given.or(record.map(|record| record.public_key.as_str())) else {
        bail!(BadInput(
            "the control database has no record of this sandbox; name its public key with --key".to_owned()
        ));
    };
    outgate_launcher::recording::read_public_key(key)
}

/// A bundle that doesn't verify names no sandbox.
pub(crate) fn print_verification(
    settings: &Settings,
    id: Option<&SandboxId>,
    verification: &Verification,
    key: &PublicKey,
) -> Result<CommandResult> {
    let Verification { status, paused, events, unsigned, decisions, problems, .. } = verification;
    let printed = if settings.json {
        output::json(&outgate_control::verification_json(id, verification, key))
    } else {
        let id = id.map_or("the bundle", SandboxId::as_str);
        let signer = format!("signed by {key}");
        let events = match decisions {
            0 => count(*events, "event"),
            _ => format!("{} and {}", count(*events, "event"), count(*decisions, "decision")),
        };
        let events = match (verification.exchanges, verification.removed_exchanges) {
            (0, 0) => events,
            (checked, 0) => format!("{events}, with a recording of {}", count(checked, "exchange")),
            _ => format!("{events}, whose recording has been removed"),
        };
        output::line(match status {
            Status::Sealed if *paused => format!("{id}: verified and sealed, at a pause: {events}, {signer}"),
            Status::Sealed => format!("{id}: verified and sealed: {events}, {signer}"),
            Status::Open => format!(
                "{id}: verified, and still open: {events}, {unsigned} not yet signed, the rest {signer}"
            ),
            Status::Torn => format!(
                "{id}: TORN: it is not sealed, so a crash or a cut may have taken its end: {events}, {unsigned} never signed, the rest {signer}"
            ),
            Status::Altered => format!("{id}: FAILED: the trace was altered, or this is not its key"),
        })
        .and_then(|()| {
            problems.iter().try_for_each(|found| {
                let line = if found.line == 0 { String::new() } else { format!(":{}", found.line) };
                output::line(format_args!("  {}{line}: {}", found.file.display(), found.problem))
            })
        })
    };
    // A reader that stops early must not turn a failure into a success.
    if status.is_whole() { printed.map(|()| CommandResult::Yes) } else { Ok(CommandResult::No) }
}

/// The state folder of a sandbox whose trace is to be relied on.
pub(crate) fn unaltered(settings: &Settings, id: &SandboxId) -> Result<State> {
    let (state, record) = settings.find_trace(id)?;
    if is_altered(&state, id, record.as_ref())? {
        anyhow::bail!(BadInput(format!(
            "the trace of {id} was altered; see `outgate trace verify {id}`, and use a new sandbox"
        )));
    }
    Ok(state)
}
