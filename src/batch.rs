//! `trace summary` and `report --label`, which are about many sandboxes at once.

use anyhow::Result;
use outgate_control::{Batch, Filter, SummaryRow};
use outgate_launcher::settings::Settings;
use outgate_pages::BatchReport;
use serde_json::json;

use crate::CommandResult;
use crate::output::{self, count};

/// Says what the figures lack.
pub(crate) fn read(settings: &Settings, filter: &Filter) -> Result<Batch> {
    let batch = Batch::read(&settings.read_state()?, filter)?;
    if let Some(first) = batch.unreadable().next() {
        let number = count(batch.unreadable().count(), "sandbox");
        output::note(format_args!(
            "warning: the figures leave out {number}, such as {first}, whose trace has gone or can't be read"
        ));
    }
    Ok(batch)
}

fn labelled(settings: &Settings, labels: &[(String, String)]) -> Result<Batch> {
    let batch = read(settings, &Filter { labels: labels.to_vec(), ..Filter::default() })?;
    if batch.sandboxes.is_empty() {
        output::note("no sandbox matches; `outgate sandbox list` shows those there are, with their labels");
    }
    Ok(batch)
}

pub(crate) fn summary(settings: &Settings, labels: &[(String, String)], by: &str) -> Result<CommandResult> {
    let batch = labelled(settings, labels)?;
    if batch.sandboxes.is_empty() {
        return Ok(CommandResult::No);
    }
    let rows = batch.summary(serde_json::from_value(json!(by))?)?;
    if settings.json {
        rows.iter().try_for_each(output::json)?;
    } else if !rows.is_empty() {
        let cells = |SummaryRow { key, outcomes, sandboxes }| {
            let [allowed, refused, failed, sandboxes] =
                [outcomes.allowed, outcomes.refused, outcomes.failed, sandboxes]
                    .map(|number| number.to_string());
            [key, allowed, refused, failed, sandboxes]
        };
        output::table(
            [&by.to_uppercase(), "ALLOWED", "REFUSED", "FAILED", "SANDBOXES"],
            rows.into_iter().map(cells),
        )?;
    }
    Ok(CommandResult::Yes)
}

/// `None` if no sandbox has the labels.
pub(crate) fn report(settings: &Settings, labels: &[(String, String)]) -> Result<Option<BatchReport>> {
    let batch = labelled(settings, labels)?;
    (!batch.sandboxes.is_empty()).then(|| BatchReport::new(labels, batch)).transpose()
}
