//! `report`.

use std::io::IsTerminal;
use std::path::PathBuf;

use anyhow::Result;
use outgate_launcher::settings::Settings;
use outgate_pages::Report;
use outgate_trace::{Role, Status};

use crate::{CommandResult, cli, output, trace};

pub(crate) fn run(
    settings: &Settings,
    cli::Report { id, labels, to, key, markdown }: &cli::Report,
) -> Result<CommandResult> {
    let Some(id) = id else {
        let Some(report) = crate::batch::report(settings, labels)? else { return Ok(CommandResult::No) };
        return write(settings, "batch", to, (|| report.html(), || report.json()))
            .map(|()| CommandResult::Yes);
    };
    let (state, record) = settings.find_trace(id)?;
    let verification =
        trace::verify(&state, id, record.as_ref(), key.as_deref(), outgate_control::Depth::Everything)?;
    let is_altered = verification.status == Status::Altered;

    if *markdown {
        output::document(
            &outgate_launcher::summary::markdown(settings, &state, id, verification.status)?,
            to.as_deref(),
        )?;
        return Ok(if is_altered { CommandResult::No } else { CommandResult::Yes });
    }

    // Until there is a receipt, only the policy knows the budgets, and only if it is the one in force.
    let last = state.evidence().events(id, &[Role::Control])?.map_while(Result::ok).last();
    let file = (!state.evidence().receipt_file(id).exists()).then(|| settings.read_policy().ok()).flatten();
    let in_force = file.as_ref().zip(last).filter(|(file, last)| file.policy.digest == last.policy);
    let profile = in_force.and_then(|(file, last)| file.policy.profile(&last.profile).ok());

    let report = Report::read(&state, id, (record, verification), profile.map(|profile| &**profile))?;
    let printed = write(settings, id.as_str(), to, (|| report.html(), || report.json()));
    if is_altered {
        output::note("warning: this trace was altered, and the report says so");
        return Ok(CommandResult::No);
    }
    printed.map(|()| CommandResult::Yes)
}

/// On a terminal, and with no `to`, the page goes into a file that is named after `name`.
fn write(
    settings: &Settings,
    name: &str,
    to: &Option<PathBuf>,
    (html, json): (impl Fn() -> String, impl Fn() -> serde_json::Value),
) -> Result<()> {
    let beside =
        || (std::io::stdout().is_terminal() && !settings.json).then(|| PathBuf::from(format!("{name}.html")));
    let to = to.clone().or_else(beside);
    if let Some(path) = &to {
        output::document(&html(), Some(path))?;
        output::note(format_args!("wrote {}", path.display()));
    }
    match (settings.json, to) {
        (true, _) => output::json(&json()),
        (false, None) => output::document(&html(), None),
        (false, Some(_)) => Ok(()),
    }
}
