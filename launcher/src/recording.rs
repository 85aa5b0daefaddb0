//! Turns `--record` and `--replay` into what a new sandbox is opened with.

use std::path::Path;

use anyhow::Result;
use outgate_control::{BadInput, Database, PreparedReplay, Recording, RecordingSource, State};
use outgate_trace::{Detail, PublicKey, SandboxId, field};

use crate::console;
use crate::options::RecordingChoice;
use crate::settings::Settings;

/// How one sandbox records and replays.
#[derive(Default)]
pub struct RecordingPlan {
    is_recorded: bool,
    replay: Option<PreparedReplay>,
}

impl RecordingPlan {
    pub(crate) fn new(
        settings: &Settings,
        state: &State,
        id: &SandboxId,
        choice: &RecordingChoice,
    ) -> Result<Self> {
        let open = |source: &String| open_recording(settings, state, source, choice.replay_key.as_deref());
        let replayed = choice.replay.as_ref().map(open).transpose()?;
        if replayed.as_ref().is_some_and(|recording| recording.had_task_rules) && !settings.json {
            console::note(
                "the recorded sandbox had rules of its own, and a replay has only those of its own --allow",
            );
        }
        Self::of(state, id, choice.record, replayed)
    }

    pub(crate) fn of(
        state: &State,
        id: &SandboxId,
        is_recorded: bool,
        replayed: Option<Recording>,
    ) -> Result<Self> {
        let replay = replayed.map(|recording| PreparedReplay::new(state, id, &recording)).transpose()?;
        Ok(Self { is_recorded, replay })
    }

    /// The fields of the opening event, from which `control` learns of it.
    pub(crate) fn detail(&self) -> Detail {
        let mut detail = Detail::default();
        if self.is_recorded {
            detail.set(field::RECORD, true);
        }
        if let Some(prepared) = &self.replay {
            detail.set(field::REPLAY, &prepared.replay);
        }
        detail
    }

    /// For a sandbox that outlives this process.
    pub(crate) fn hand_over(self) {
        self.replay.into_iter().for_each(PreparedReplay::hand_over);
    }
}

/// Opens the recording of a sandbox, or of the bundle in a file. A sandbox's ID comes before a file of that name.
pub fn open_recording(
    settings: &Settings,
    state: &State,
    source: &str,
    key: Option<&str>,
) -> Result<Recording> {
    let mut id = source.parse::<SandboxId>().ok();
    id.iter_mut().try_for_each(|id| settings.resolve_last(id))?;
    let source = match id {
        Some(id) if !Path::new(source).exists() || Database::look_up(state, &id)?.is_some() => {
            RecordingSource::Sandbox(id)
        }
        _ => RecordingSource::Bundle(source.into()),
    };
    let recording = Recording::open(state, &source, key.map(read_public_key).transpose()?)?;
    let is_own = outgate_control::own_public_key(state).as_ref() == Some(&recording.signed_by);
    if matches!(source, RecordingSource::Bundle(_)) && key.is_none() && !is_own && !settings.json {
        console::note(format_args!(
            "the bundle is whole, and signed by {}; that is its own word, so name the key that you expect to be sure who made it",
            recording.signed_by
        ));
    }
    Ok(recording)
}

/// Reads a key in hex, or from a PEM file.
pub fn read_public_key(given: &str) -> Result<PublicKey> {
    let from_file =
        || std::fs::read_to_string(given).map_err(|error| error.to_string())?.parse().map_err(str::to_owned);
    Ok(given.parse().or_else(|_| from_file()).map_err(|why| BadInput(format!("the key {given}: {why}")))?)
}
