//! Tells the user that the command is waiting for a package or a host to be approved, which its client would not say.

use std::collections::HashSet;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::Result;
use outgate_control::{ApprovalStatus, Database, State};
use outgate_policy::{HoldKind, Profile, UnknownHosts, is_rule_for_unknown};
use outgate_trace::{LogError, SandboxId};

use crate::console;
use crate::settings::Settings;

const INTERVAL: Duration = Duration::from_millis(200);

/// Announces each question about a package or an unknown host, until it is dropped.
pub(super) struct Announcer {
    _stop: mpsc::Sender<()>,
}

impl Announcer {
    /// `None` if the profile holds neither for a person, or if the questions are asked on this terminal.
    pub(super) fn start(
        settings: &Settings,
        state: &State,
        id: &SandboxId,
        profile: &Profile,
    ) -> Option<Self> {
        let has_questions = profile.packages.holds_unpinned || profile.unknown_hosts == UnknownHosts::Ask;
        if !has_questions || crate::asking::relay::relayed_sandbox().is_some() {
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
            let is_of_a_host = approval.rule.as_deref().is_some_and(is_rule_for_unknown);
            if (is_of_a_package || is_of_a_host)
                && approval.status == ApprovalStatus::Pending
                && announced.insert(approval.id.clone())
            {
                let words =
                    if is_of_a_host { "watch".to_owned() } else { format!("approve {}", approval.id) };
                let command = settings.command(&format!("approvals {words}"));
                console::note(format_args!(
                    "waiting for approval of {}; in another terminal, run `{command}`",
                    approval.target
                ));
            }
        }
    }
    Ok(())
}
