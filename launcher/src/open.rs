//! Opens a sandbox on an instance that is already running, with the sandbox's own lockfiles.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::Result;
use outgate_control::{Database, KnownBy, NewSandbox, Opened};
use outgate_trace::{Detail, SandboxId, sha256_hex};

use crate::config::own_pins;
use crate::lockfile_review;
use crate::options::SandboxOptions;
use crate::recording::RecordingPlan;
use crate::settings::{Settings, actor, note_left_out, read_lockfiles};

/// The sandbox that a command asks for.
pub struct OpenRequest<'a> {
    pub id: Option<SandboxId>,
    pub options: &'a SandboxOptions,
    pub ttl: Option<Duration>,
    pub addresses: Vec<IpAddr>,
    pub known_by: KnownBy,
    /// Further fields of its opening event.
    pub detail: Detail,
}

/// Opens the sandbox. `tell` is called as soon as it is open, so that the user learns of it whatever fails afterwards.
pub fn open_on<T>(
    settings: &Settings,
    instance: &SandboxId,
    request: OpenRequest<'_>,
    tell: impl FnOnce(&Opened) -> Result<T>,
) -> Result<T> {
    let OpenRequest { id, options, ttl, addresses, known_by, detail } = request;
    let state = settings.read_state()?;
    let listing = read_lockfiles(&options.pins.lockfiles, None)?;
    let database = Database::existing(&state)?;
    if let Some(database) = &database {
        lockfile_review::check_own(settings, database, &listing.files)?;
    }
    note_left_out(&listing, |package| !package.is_usable(false));
    let (pins, lockfiles) = own_pins(&listing);
    let rules = options.task.with_profile(&options.pins.choice.profile);
    let labels = options.labels.iter().cloned().collect();
    let id = id.map_or_else(SandboxId::generate, Ok)?;
    let recording = RecordingPlan::new(settings, &state, &id, &options.recording)?;
    let new = NewSandbox {
        id: Some(id),
        rules,
        detail: detail.merged(recording.detail()),
        labels,
        ttl,
        addresses,
        pins,
        lockfiles,
        is_offline: options.offline,
        known_by,
    };
    let opened = outgate_control::open(&state, instance.as_str(), new, &actor(None))?;
    recording.hand_over();
    let told = tell(&opened);
    if let Some(database) = &database {
        for (path, bytes) in &listing.files {
            database.watch(&opened.id, path, &sha256_hex(bytes), Some(bytes))?;
        }
    }
    told
}
