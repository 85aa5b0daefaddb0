//! `sandbox list`.

use anyhow::Result;
use outgate_control::{Record, Registry};

use crate::cli::SandboxCommand;
use crate::settings::Settings;
use crate::{Answer, output};

pub(crate) fn run(settings: &Settings, SandboxCommand::List: &SandboxCommand) -> Result<Answer> {
    let records = Registry::existing(&settings.read_state()?)?
        .map(|registry| registry.list())
        .transpose()?
        .unwrap_or_default();
    if settings.json {
        records.iter().try_for_each(output::json)?;
    } else {
        let row = |Record { id, status, profile, opened, labels, .. }| {
            let labels: Vec<_> = labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
            [id, format!("{status:?}").to_lowercase(), profile, opened, labels.join(" ")]
        };
        output::table(["ID", "STATUS", "PROFILE", "OPENED", "LABELS"], records.into_iter().map(row))?;
    }
    Ok(Answer::Yes)
}
