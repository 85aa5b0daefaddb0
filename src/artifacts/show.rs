//! `artifacts show`.

use anyhow::Result;
use outgate_control::{Decision, Item, State};
use outgate_launcher::settings::Settings;
use outgate_policy::Size;
use outgate_trace::SandboxId;
use outgate_workers::{Preview, Report};
use serde_json::json;

use super::{Ambiguity, Row, choose};
use crate::CommandResult;
use crate::output::{self, count};

pub(super) fn run(
    settings: &Settings,
    state: &State,
    id: &SandboxId,
    chosen: &[String],
) -> Result<CommandResult> {
    let mut catalogue = super::open(settings, state, id)?;
    let items = choose(settings, id, catalogue.items()?, chosen, Ambiguity::Allowed)?;
    for (position, mut item) in items.into_iter().enumerate() {
        catalogue.scan_if_pending(&mut item)?;
        let preview = catalogue.preview(&item).unwrap_or_else(|error| {
            output::note(format_args!("{} has no preview: {error}", item.name()));
            None
        });
        if settings.json {
            let more = json!({ "scanned": item.scanned(), "decisions": item.decisions, "preview": preview });
            let parts = [json!(item.report().cloned().unwrap_or_default()), json!(Row::new(id, &item)), more];
            output::json(&serde_json::Map::from_iter(
                parts.iter().flat_map(|part| part.as_object().cloned().unwrap_or_default()),
            ))?;
            continue;
        }
        if position > 0 {
            output::line("")?;
        }
        describe(id, &item, preview)?;
    }
    Ok(CommandResult::Yes)
}

fn field(label: &str, text: impl std::fmt::Display) -> Result<()> {
    output::line(format_args!("  {label:9}{text}"))
}

fn describe(id: &SandboxId, item: &Item, preview: Option<Preview>) -> Result<()> {
    let artifact = &item.artifact;
    let report = item.report().cloned().unwrap_or_default();
    output::line(format_args!("{}/{}", artifact.kind, item.name()))?;
    field("sha256", &artifact.sha256)?;
    field(
        "size",
        format_args!("{}, {}", Size(artifact.size), report.file_type.as_deref().unwrap_or("of unknown type")),
    )?;
    let step = artifact.step.as_ref().map(|step| format!(", step {step}")).unwrap_or_default();
    field("from", format_args!("sandbox {id}, profile {}{step}, at {}", artifact.profile, artifact.time))?;
    item.redacted_from
        .iter()
        .try_for_each(|original| field("copy of", format_args!("{original}, redacted")))?;
    let clamd = if report.clamd { "read by clamd too" } else { "not read by clamd" };
    field("verdict", format_args!("{} ({clamd})", item.verdict()))?;
    print_report(&report)?;
    let expiry = item.expires.as_ref().map(|time| format!("; retention ends at {time}")).unwrap_or_default();
    field("status", format_args!("{}{expiry}", item.status()))?;
    item.decisions.iter().try_for_each(|decision| field(decision.action.name(), outcome(decision)))?;

    // The bar keeps a line of the file from passing for one of ours.
    let quote = |lines: &[String]| {
        lines.iter().try_for_each(|line| output::line(format_args!("  | {}", line.replace('\t', "    "))))
    };
    if let Some(Preview { lines, is_cut }) = preview {
        field(
            "preview",
            if is_cut { "its start, with secrets taken out" } else { "with secrets taken out" },
        )?;
        quote(&lines)?;
    } else if report.member_count > 0 {
        field("holds", count(report.member_count, "file"))?;
        quote(&report.members)?;
    }
    Ok(())
}

pub(super) fn print_report(report: &Report) -> Result<()> {
    for finding in &report.findings {
        field("finding", format_args!("{}: {} at {}", finding.rule, finding.value, finding.place))?;
    }
    if report.more_findings {
        field("finding", "and more")?;
    }
    report.gaps.iter().try_for_each(|gap| field("unread", format_args!("{}: {}", gap.place, gap.why)))
}

fn outcome(decision: &Decision) -> String {
    let place = match (&decision.location, &decision.destination, &decision.error) {
        (Some(location), _, _) => format!(", to {location}"),
        (None, Some(destination), Some(error)) => format!(", to {destination}, FAILED: {error}"),
        (None, Some(destination), None) => format!(", to {destination}, not known to have finished"),
        (None, None, _) => String::new(),
    };
    let note = decision.note.as_ref().map(|note| format!(": {note}")).unwrap_or_default();
    let unsigned = if decision.signed { "" } else { " (not signed)" };
    format!("by {} at {}{unsigned}{place}{note}", decision.operator, decision.time)
}
