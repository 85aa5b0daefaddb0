//! The `recording` commands.

use std::io::{self, BufWriter, Write};

use anyhow::Result;
use outgate_control::{Database, Filter, SandboxStatus, remove_recording};
use outgate_launcher::recording::open_recording;
use outgate_launcher::settings::Settings;
use outgate_trace::SandboxId;
use serde_json::json;

use crate::CommandResult;
use crate::cli::RecordingCommand;
use crate::output::{self, count};

pub(crate) fn run(settings: &Settings, command: &RecordingCommand) -> Result<CommandResult> {
    let state = settings.read_state()?;
    match command {
        RecordingCommand::Har { source, key, to } => {
            let recording = open_recording(settings, &state, source, key.as_deref())?;
            let write = |out: &mut dyn Write| {
                let mut out = BufWriter::new(out);
                recording.write_har(&mut out).and_then(|()| out.flush())
            };
            match to {
                Some(path) => output::replace_file(path, write)?,
                None => write(&mut io::stdout()).or_else(|error| {
                    if error.kind() == io::ErrorKind::BrokenPipe { Ok(()) } else { Err(error) }
                })?,
            }
            if recording.gaps > 0 {
                output::note(format_args!(
                    "{} could not be recorded; see `recording.gap` in the trace",
                    count(recording.gaps, "exchange")
                ));
            }
            Ok(CommandResult::Yes)
        }
        RecordingCommand::Purge { id, labels } => {
            let mut ids = Vec::from_iter(id.clone());
            if let Some(database) = Database::existing(&state)?.filter(|_| id.is_none()) {
                let filter =
                    Filter { labels: labels.clone(), status: Some(SandboxStatus::Closed), ended_since: None };
                ids.extend(database.list(&filter)?.iter().filter_map(|record| record.id.parse().ok()));
            }
            let mut removed = Vec::new();
            for id in ids {
                removed.extend(remove_recording(&state, &id)?.then_some(id));
            }
            print_removed(settings, "recording", &removed)?;
            Ok(if removed.is_empty() { CommandResult::No } else { CommandResult::Yes })
        }
    }
}

/// Lists the sandboxes whose trace or recording has been removed.
pub(crate) fn print_removed(settings: &Settings, what: &str, ids: &[SandboxId]) -> Result<()> {
    output::note(format_args!("removed {}", count(ids.len(), what)));
    ids.iter().try_for_each(|id| {
        if settings.json { output::json(&json!({ "sandbox": id })) } else { output::line(id) }
    })
}
