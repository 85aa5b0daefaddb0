//! Prints a summary of what a sandbox did.

use std::collections::BTreeSet;

use anyhow::Result;
use outgate_control::{Refused, State, Summary};
use outgate_policy::{PackageUrl, Reason, Size};
use outgate_trace::{Detail, Outcome, SandboxId, Status, escape, field};
use serde::Serialize;

use crate::console::{self, count};
use crate::settings::Settings;

/// How many hosts and refusals the end of a run names.
const SHOWN: usize = 5;
/// How the package URL of a Go toolchain starts.
const GO_TOOLCHAIN: &str = "pkg:golang/golang.org/toolchain@v0.0.1-";

fn verdicts(summary: &Summary) -> String {
    let number = |key: &str| summary.artifacts.get(key).copied().unwrap_or(0);
    let clean = number("clean");
    let findings = number("findings");
    let uninspected = number("uninspected");
    let unscanned = summary.uploads.saturating_sub(clean + findings + uninspected);
    let parts = [
        (clean, "clean"),
        (findings, "with findings"),
        (uninspected, "uninspected"),
        (unscanned, "not scanned yet"),
        (number("released"), "released by the policy"),
    ];
    let stated = parts.iter().filter(|(number, _)| *number > 0);
    stated.map(|(number, what)| format!("{number} {what}")).collect::<Vec<_>>().join(", ")
}

fn few(hosts: &BTreeSet<String>) -> String {
    let mut shown: Vec<_> = hosts.iter().take(SHOWN).cloned().collect();
    shown.extend((hosts.len() > SHOWN).then(|| format!("and {} more", hosts.len() - SHOWN)));
    shown.join(", ")
}

fn allowed(summary: &Summary) -> String {
    let parts = [
        (summary.packages.len() as u64, count(summary.packages.len(), "package file")),
        (
            if summary.packages.is_empty() { summary.package_requests } else { 0 },
            count(summary.package_requests, "package request"),
        ),
        (
            summary.requests,
            format!(
                "{} to {} ({} out)",
                count(summary.requests, "request"),
                few(&summary.hosts),
                Size(summary.bytes_out)
            ),
        ),
        (
            summary.attempted.len() as u64,
            format!("{} looked up or dialled, and not reached", few(&summary.attempted)),
        ),
        (summary.replayed, format!("{} answered from the recording", count(summary.replayed, "request"))),
        (summary.visits, format!("{} to a published port", count(summary.visits, "connection"))),
        (summary.uploads, format!("{} ({})", count(summary.uploads, "upload"), Size(summary.uploaded_bytes))),
        (
            if summary.uploads == 0 { summary.upload_requests } else { 0 },
            format!(
                "{} to the upload broker, with nothing stored",
                count(summary.upload_requests, "request")
            ),
        ),
        (summary.counts.holds, format!("{} shown to a person", count(summary.counts.holds, "request"))),
    ];
    let parts: Vec<_> = parts.into_iter().filter(|(number, _)| *number > 0).map(|(_, text)| text).collect();
    if parts.is_empty() { "nothing came in or went out".to_owned() } else { parts.join("; ") }
}

/// A denial and a failure must never read alike.
pub fn verb(refused: &Refused) -> &'static str {
    if refused.outcome == Outcome::Error { "failed" } else { "refused" }
}

pub fn subject(refused: &Refused) -> &str {
    if refused.target.is_empty() { refused.broker.name() } else { &refused.target }
}

pub fn warn_of_broken_glass(summary: &Summary) {
    for line in summary.break_glass.iter() {
        console::note(format_args!("BREAK-GLASS: {line}"));
    }
}

/// On standard error, since standard output is the command's. `more` are further lines, each with its label.
pub fn print(
    settings: &Settings,
    state: &State,
    id: &SandboxId,
    ending: &str,
    facts: Detail,
    more: &[(&str, String)],
) -> Result<Summary> {
    let summary = Summary::read(state, id)?;
    if settings.json {
        #[derive(Serialize)]
        struct Report<'a> {
            sandbox: &'a SandboxId,
            #[serde(flatten)]
            facts: Detail,
            #[serde(flatten)]
            summary: &'a Summary,
        }
        console::aside(outgate_trace::to_json(&Report { sandbox: id, facts, summary: &summary })?);
        return Ok(summary);
    }
    console::note(format_args!("sandbox {id} {ending}"));
    warn_of_broken_glass(&summary);
    let has_failed = facts.get(field::EXIT_CODE).is_some_and(|code| code != 0);
    lines(settings, id, &summary, has_failed).iter().for_each(console::aside);
    if let Some(kept) = &summary.recording {
        let gaps =
            summary.first_gap.as_ref().map(|first| format!("; {} missing, such as {first}", kept.gaps));
        console::aside(format_args!(
            "  recorded {} ({}){}",
            count(kept.exchanges, "exchange"),
            Size(kept.bytes),
            gaps.unwrap_or_default()
        ));
    }
    for (label, text) in more {
        console::aside(format_args!("  {label:8} {text}"));
    }
    let view = if summary.refusals.is_empty() { "show" } else { "why" };
    console::aside(format_args!("  details  {}", settings.command(&format!("trace {view} {id}"))));
    Ok(summary)
}

/// The summary as Markdown. It is all in an indented code block, where nothing that a sandbox chose is markup.
pub fn markdown(settings: &Settings, state: &State, id: &SandboxId, trace: Status) -> Result<String> {
    let summary = Summary::read(state, id)?;
    let mut all: Vec<_> = summary.break_glass.iter().map(|line| format!("  BREAK-GLASS: {line}")).collect();
    all.extend(lines(settings, id, &summary, false));
    all.push(format!("  trace    {trace:?}").to_lowercase());
    let block: String = all.iter().map(|line| format!("  {}\n", escape(line))).collect();
    Ok(format!("### Outgate: sandbox `{id}`\n\n{block}\n"))
}

/// Explains why a client may have said that a version doesn't exist. It doesn't tell the broker which one it wanted.
fn hidden_versions(settings: &Settings, summary: &Summary) -> Vec<String> {
    let mut seen = BTreeSet::new();
    let latest_first =
        Vec::from_iter(summary.hidden.iter().rev().filter(|hidden| seen.insert(&hidden.package)));
    let mut lines = Vec::new();
    let mut remedy = None;
    for hidden in latest_first.iter().take(SHOWN) {
        let Some(PackageUrl { ecosystem, name, .. }) = PackageUrl::parse(&hidden.package) else { continue };
        let shown = match &hidden.offered[..] {
            [] => format!("the {ecosystem} index of {name}"),
            versions => format!("{ecosystem}:{name}, which had {}", versions.join(", ")),
        };
        lines.push(format!("  hidden   Outgate left versions out of {shown} ({})", hidden.reason));
        if hidden.reason == Reason::PackageNotPinned.code() {
            let name = if latest_first.len() == 1 { name.as_str() } else { "NAME" };
            remedy.get_or_insert(match hidden.offered.is_empty() {
                true => settings.policy_command("run --unpinned record") + " -- COMMAND",
                false => settings.policy_command(&format!(
                    "pkg add {}",
                    console::quoted(&format!("{ecosystem}:{name}@VERSION"))
                )),
            });
        }
    }
    if latest_first.len() > SHOWN {
        lines.push(format!("           and of {} more", latest_first.len() - SHOWN));
    }
    lines.extend(
        remedy.map(|command| format!("           if a version seemed not to exist, run `{command}`")),
    );
    lines
}

/// What was allowed and refused. Each line begins with two spaces.
fn lines(settings: &Settings, id: &SandboxId, summary: &Summary, has_failed: bool) -> Vec<String> {
    let mut lines = Vec::new();
    if summary.learn {
        lines.push("  LEARNING every public host was open to this run".to_owned());
    }
    lines.push(format!("  allowed  {}", allowed(summary)));
    // go runs it in place of the installed one.
    for version in summary
        .packages
        .iter()
        .filter_map(|url| url.strip_prefix(GO_TOOLCHAIN))
        .filter(|rest| !rest.contains('?'))
    {
        lines.push(format!("  go       was given the toolchain {version}"));
    }
    if summary.tokens > 0 {
        let estimated = match summary.worst_case_calls {
            0 => String::new(),
            calls => {
                format!(", with {} at the worst case, since no usage could be read", count(calls, "call"))
            }
        };
        lines.push(format!("  model    {}{estimated}", count(summary.tokens, "token")));
    }
    if !summary.stripped.is_empty() {
        lines.push(format!(
            "  stripped {}, which the model's provider would have run",
            few(&summary.stripped)
        ));
    }
    if summary.uploads > 0 {
        lines.push(format!("  uploads  {}", verdicts(summary)));
        lines.push(format!("           {}", settings.command(&format!("artifacts list {id}"))));
    }
    for refused in summary.refusals.iter().take(SHOWN) {
        let subject: String = subject(refused).chars().take(200).collect();
        lines.push(format!("  {:8} {subject} ({})", verb(refused), refused.reason));
        if !refused.fix.is_empty() {
            lines.push(format!("           {}", settings.remedy(&refused.fix)));
        }
    }
    if summary.refusals.len() > SHOWN {
        lines.push(format!(
            "           and {} more",
            (summary.refusals.len() - SHOWN) as u64 + summary.unlisted
        ));
    }
    if has_failed {
        lines.extend(hidden_versions(settings, summary));
    }
    if let errors @ 1.. = summary.counts.origin_errors {
        lines.push(format!("  origin   answered {} with 429 or 5xx", count(errors, "request")));
    }
    if let quiet @ 1.. = summary.counts.quiet {
        lines.push(format!("  quiet    {} refused, as fetch.quiet says", count(quiet, "attempt")));
    }
    if !summary.secrets_sent.is_empty() {
        lines.push(format!("  secrets  recorded and sent: {}", few(&summary.secrets_sent)));
    }
    if !summary.unused_tunnels.is_empty() {
        let hosts = few(&summary.unused_tunnels);
        lines.push(format!("  unused   a client opened TLS to {hosts}, and closed it with no request"));
        lines.push("           if it rejects Outgate's CA or pins certificates, give the host a rule with inspect = false".to_owned());
    }
    if let Some(host) = summary.unreached.first().filter(|_| has_failed) {
        lines.push(format!(
            "  unused   {host} was looked up, but no connection to it reached the fetch broker"
        ));
        lines.push("           if it was wanted on another port, add that to its rule's ports".to_owned());
    }
    lines
}
