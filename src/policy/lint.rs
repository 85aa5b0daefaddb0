//! `policy lint`: what can still leave.

use anyhow::Result;
use outgate_launcher::settings::{PolicyFile, Settings};
use outgate_policy::{Channel, Finding, Profile, Size};
use serde_json::json;

use crate::{CommandResult, output};

pub(super) fn run(settings: &Settings, file: &PolicyFile, only: Option<&str>) -> Result<CommandResult> {
    let profiles = match only {
        Some(name) => vec![file.policy.profile(name).map_err(outgate_control::BadInput)?],
        None => file.policy.profiles.values().collect(),
    };
    let reports: Vec<_> =
        profiles.into_iter().map(|profile| (profile, file.policy.findings(profile))).collect();
    let print = if settings.json { as_json } else { as_text };
    let printed = reports.iter().enumerate().try_for_each(|(position, (profile, findings))| {
        if position > 0 && !settings.json {
            output::line("")?;
        }
        print(profile, &with_total(profile.channels(&file.policy.run)), findings)
    });
    let has_warnings = reports.iter().flat_map(|(_, findings)| findings).any(|finding| finding.is_warning);
    // A reader that stops early must not turn a warning into a success.
    if has_warnings { Ok(CommandResult::No) } else { printed.map(|()| CommandResult::Yes) }
}

fn with_total(mut channels: Vec<Channel>) -> Vec<Channel> {
    let bytes = Size(channels.iter().fold(0, |sum: u64, channel| sum.saturating_add(channel.bytes.0)));
    channels.push(Channel { name: "total", bytes, bound: String::new() });
    channels
}

fn level(finding: &Finding) -> &'static str {
    if finding.is_warning { "warning" } else { "note" }
}

fn as_json(profile: &Profile, channels: &[Channel], findings: &[Finding]) -> Result<()> {
    for Channel { name, bytes, bound } in channels {
        output::json(
            &json!({ "profile": profile.name, "kind": "channel", "channel": name, "bytes": bytes.0, "bound": bound }),
        )?;
    }
    findings.iter().try_for_each(|finding| {
        let Finding { code, rule, message, fix, .. } = finding;
        output::json(
            &json!({ "profile": profile.name, "kind": level(finding), "code": code, "rule": rule, "message": message, "fix": fix }),
        )
    })
}

fn as_text(profile: &Profile, channels: &[Channel], findings: &[Finding]) -> Result<()> {
    output::line(format_args!("profile {}: the most that one sandbox can send out", profile.name))?;
    for Channel { name, bytes, bound } in channels {
        output::line(format_args!("  {name:9} {bytes:>10}  {bound}"))?;
    }
    for group in findings.chunk_by(|a, b| a.code == b.code) {
        output::line(format_args!("{}: {}", level(&group[0]), group[0].code))?;
        group
            .iter()
            .try_for_each(|finding| output::line(format_args!("  {}: {}", finding.rule, finding.message)))?;
        output::explanation("", "", group[0].fix)?;
    }
    Ok(())
}
