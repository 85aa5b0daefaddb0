//! `artifacts purge`.

use std::collections::HashSet;
use std::time::SystemTime;

use anyhow::Result;
use outgate_control::{Item, Purged};
use outgate_launcher::settings::Settings;
use outgate_policy::Size;
use outgate_trace::{SandboxId, timestamp};

use super::decide::actor;
use super::{Ambiguity, Row, choose};
use crate::CommandResult;
use crate::cli::PurgeArtifacts;
use crate::output::{self, count};

pub(super) fn run(settings: &Settings, options: &PurgeArtifacts) -> Result<CommandResult> {
    let state = settings.read_state()?;
    let by = actor(&options.note);
    let results: Vec<Result<Purged>> = match (&options.id, options.older_than) {
        (Some(id), _) if state.is_stopped(id) => return Ok(super::frozen(settings, id)),
        (Some(id), _) => {
            let mut catalogue = super::open(settings, &settings.find_sandbox(id)?.0, id)?;
            let chosen = choose(settings, id, catalogue.items()?, &options.chosen, Ambiguity::Refused)?;
            let ids: HashSet<_> = chosen.into_iter().map(|item| item.artifact.id).collect();
            vec![Ok((id.clone(), catalogue.purge(|item| ids.contains(&item.artifact.id), false, &by)?))]
        }
        (None, Some(age)) => {
            let before = timestamp(SystemTime::now() - age);
            let purge = |id: SandboxId| {
                let purged = super::open(settings, &state, &id)?.purge(
                    |item| item.artifact.time <= before,
                    true,
                    &by,
                )?;
                Ok((id, purged))
            };
            super::sandboxes_with_files(&state)?.into_iter().map(purge).collect()
        }
        (None, None) => outgate_control::purge_expired(&state)?,
    };

    let mut artifacts = 0;
    let mut bytes = 0;
    let mut failure = None;
    for result in results {
        let Ok((id, items)) = result.map_err(|error| failure = Some(error)) else { continue };
        let files: HashSet<_> =
            items.iter().map(|Item { artifact, .. }| (&artifact.sha256, artifact.size)).collect();
        (artifacts, bytes) =
            (artifacts + items.len(), bytes + files.iter().map(|(_, size)| size).sum::<u64>());
        for item in &items {
            let line = format!("{id}  {}  {}/{}", super::short(item), item.artifact.kind, item.name());
            if settings.json { output::json(&Row::new(&id, item)) } else { output::line(line) }?;
        }
    }
    output::note(format_args!("{} purged ({})", count(artifacts, "artifact"), Size(bytes)));
    failure.map_or(Ok(CommandResult::Yes), Err)
}
