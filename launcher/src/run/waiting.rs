//! Tells the user that the command is waiting for a package to be approved, which its client would not say.

use std::collections::HashSet;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::Result;
use outgate_control::{ApprovalStatus, Database, State};
use outgate_policy::{HoldKind, Profile};
use outgate_trace::{LogError, SandboxId};

use crate::console;
use crate::settings::Settings;

const INTERVAL: Duration = Duration::from_millis(200);

/// Announces each question about a package, until it is dropped.
pub(super) struct Announcer {
    _stop: mpsc::Sender<()>,
}

impl Announcer {
    /// `None` if the profile holds no package for a person.
    pub(super) fn start(
        settings: &Settings,
        state: &State,
        id: &SandboxId,
        profile: &Profile,
    ) -> Option<Self> {
        if !profile.packages.holds_unpinned {
            return None;
        }
        let (stop, stopped) = mpsc::channel();
        let settings = settings.clone();
        let state = state.clone();
        let id = id.clone();
        let watch =
            move || announce(&settings, &state, &id, &stopped).or_log("questions are no longer announced");
        std::thread::Builder::new().spawn(watch).or_log("questions are not announced")?;
        Some(Self { _stop: stop })
    }
}

fn announce(settings: &Settings, state: &State, id: &SandboxId, stopped: &mpsc::Receiver<()>) -> Result<()> {
    let database = Database::open(state)?;
    let mut announced = HashSet::new();
    while stopped.recv_timeout(INTERVAL) == Err(RecvTimeoutError::Timeout) {
        for approval in database.approvals(Some(id), false)? {
            let is_of_a_package =
                matches!(approval.kind, HoldKind::PackageName | HoldKind::Package | HoldKind::Install);
            if is_of_a_package
                && approval.status == ApprovalStatus::Pending
                && announced.insert(approval.id.clone())
            {
                let command = settings.command(&format!("approvals approve {}", approval.id));
                console::note(format_args!(
                    "waiting for approval of {}; in another terminal, run `{command}`",
                    approval.target
                ));
            }
        }
    }
    Ok(())
}
