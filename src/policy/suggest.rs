//! `policy suggest`.

use std::collections::BTreeMap;

use anyhow::Result;
use outgate_control::State;
use outgate_launcher::settings::Settings;
use outgate_launcher::suggest::Suggestions;
use outgate_policy::Policy;
use outgate_trace::SandboxId;
use serde_json::json;

use crate::CommandResult;
use crate::output::{self, count};

pub(super) fn run(
    settings: &Settings,
    policy: &Policy,
    state: &State,
    id: &SandboxId,
) -> Result<CommandResult> {
    let found = Suggestions::read(policy, state, id)?;
    if found.left_out > 0 {
        output::note(format_args!(
            "{} left out; `trace why` lists them",
            count(found.left_out, "further refusal")
        ));
    }
    let lines = found.lines();
    if lines.is_empty() {
        output::note(format_args!("sandbox {id} was refused no fetch that the policy doesn't now allow"));
    }
    if !settings.json {
        if !found.rules.is_empty() {
            output::line(format_args!(
                "# Sandbox {id} chose these hosts and paths. Read each before you add it."
            ))?;
        }
        return lines.iter().try_for_each(output::line).map(|()| CommandResult::Yes);
    }
    for ((profile, rule), remarks) in &found.rules {
        let keys: BTreeMap<_, _> = rule.keys().into_iter().collect();
        output::json(&json!({ "kind": "rule", "profile": profile, "rule": keys, "remarks": remarks }))?;
    }
    for command in found.package_commands() {
        output::json(&json!({ "kind": "packages", "command": format!("outgate {command}") }))?;
    }
    for ((target, reason), fix) in &found.notes {
        output::json(&json!({ "kind": "note", "target": target, "reason": reason, "fix": fix }))?;
    }
    Ok(CommandResult::Yes)
}
