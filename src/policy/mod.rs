//! The `policy` commands.

mod explain;
mod import;
mod lint;
mod reload;
mod suggest;

use anyhow::Result;
use outgate_launcher::config::packages;
use outgate_launcher::settings::{PolicyFile, Settings, missing_registries};
use outgate_pkg_broker::Pins;
use outgate_trace::redact;
use serde_json::json;

use crate::CommandResult;
use crate::cli::PolicyCommand;
use crate::output::{self, count};

pub(crate) fn run(settings: &Settings, command: &PolicyCommand) -> Result<CommandResult> {
    match command {
        PolicyCommand::Reload { note } => reload::run(settings, note.note.clone()),
        PolicyCommand::Accept { dry_run } => crate::accept::accept_policy(settings, *dry_run),
        PolicyCommand::Check => check(settings, &settings.read_policy()?),
        PolicyCommand::Explain(options) => explain::run(settings, &settings.read_policy()?, options),
        PolicyCommand::Lint { profile } => lint::run(settings, &settings.read_policy()?, profile.as_deref()),
        PolicyCommand::Suggest { id } => {
            let file = settings.read_policy()?;
            crate::trace::if_sound(settings, id, |state| suggest::run(settings, &file.policy, state, id))
        }
        PolicyCommand::Import(options) => import::run(settings, options),
        PolicyCommand::Schema if settings.json => {
            output::json(&outgate_policy::schema()).map(|()| CommandResult::Yes)
        }
        PolicyCommand::Schema => format!("{:#}", outgate_policy::schema())
            .lines()
            .try_for_each(output::line)
            .map(|()| CommandResult::Yes),
    }
}

fn check(settings: &Settings, file: &PolicyFile) -> Result<CommandResult> {
    // The policy can be sound on a machine that lacks the files that it names, so these only warn.
    let would_stop =
        |error: anyhow::Error| format!("a sandbox would not start: {}", redact(&error.to_string()));
    let mut warnings = Vec::from_iter(
        outgate_control::survey(&file.policy, file.folder(), Vec::new()).err().map(would_stop),
    );
    let mut lines = Vec::new();
    let mut rows = Vec::new();
    for profile in file.policy.profiles.values() {
        let listing =
            file.listing(profile, &[]).map_err(|error| warnings.push(would_stop(error))).unwrap_or_default();
        let pins = Pins::new(&listing, &profile.packages);
        warnings.extend(missing_registries(&pins));
        let others = [
            file.check_stored_secrets(profile).err(),
            file.token().err(),
            packages::trusted_root(file, profile).err(),
        ];
        warnings.extend(others.into_iter().flatten().map(would_stop));
        let missing = profile.packages.advisories.iter().filter(|path| !file.folder().join(path).exists());
        warnings.extend(
            missing.map(|path| would_stop(anyhow::anyhow!("there are no advisories at {}", path.display()))),
        );
        let pins = pins.count();
        let registries = &profile.packages.registries;
        let names: Vec<_> = registries.iter().map(|registry| registry.name.as_str()).collect();
        let uploads = profile
            .upload
            .as_ref()
            .map_or("no uploads".to_owned(), |caps| format!("uploads of up to {} each", caps.max_file));
        let from = if names.is_empty() { "no registry".to_owned() } else { names.join(", ") };
        lines.push(format!(
            "  {}: {}; {} from {from}; {uploads}",
            profile.name,
            count(profile.rules.len(), "fetch rule"),
            count(pins, "pin")
        ));
        rows.push(json!({
            "name": profile.name,
            "rules": profile.rules.len(),
            "pins": pins,
            "registries": names,
            "uploads": profile.upload.is_some(),
        }));
    }
    let mut seen = std::collections::HashSet::new();
    warnings.retain(|warning| seen.insert(warning.clone()));
    for warning in warnings.iter() {
        output::aside(format_args!("warning: {warning}"));
    }
    if settings.json {
        let in_file = file
            .policy
            .warnings
            .iter()
            .map(|warning| format!("line {}: {}", warning.line(&file.text), warning.message));
        let warnings: Vec<_> = in_file.chain(warnings).collect();
        output::json(
            &json!({ "ok": true, "digest": file.policy.digest, "profiles": rows, "warnings": warnings }),
        )?;
    } else {
        let warned = warnings.len() + file.policy.warnings.len();
        let caveat = if warned == 0 { String::new() } else { format!(", with {}", count(warned, "warning")) };
        output::line(format_args!("{} is valid{caveat}", settings.policy.display()))?;
        lines.iter().try_for_each(output::line)?;
    }
    Ok(CommandResult::Yes)
}
