//! Detects that a sandbox's evidence, or the state around that, is lost, and then refuses its traffic.

use std::io;
use std::path::PathBuf;

use anyhow::{Result, bail};
use outgate_link::ToBroker;
use outgate_trace::{Entry, EventKind, Outcome, Role, SandboxId, field, is_loss, shorten};

use super::Control;
use crate::{Instance, Launch, identity};

/// How many quiet sandboxes have their files checked each second. A busy one's are checked with each signature.
const CHECKS_PER_TICK: usize = 256;

/// The files without which a sandbox could not be stopped, or accounted for.
#[derive(Default)]
pub(super) struct StateWatch {
    /// Each with its identity when `control` started.
    files: Vec<(PathBuf, String)>,
    pub(super) loss: Option<String>,
    /// The sandboxes that have yet to be checked in this round.
    unchecked: Vec<SandboxId>,
}

impl StateWatch {
    pub(super) fn new(launch: &Launch) -> io::Result<Self> {
        let socket = Instance::folder(&launch.state, &launch.instance).join("control.sock");
        let mut files = Vec::new();
        for path in [launch.state.database(), socket] {
            let found = identity(&path.metadata()?);
            files.push((path, found));
        }
        Ok(Self { files, ..Self::default() })
    }
}

pub(super) fn broker_failure(entry: Entry, message: String) -> Entry {
    Entry {
        outcome: Outcome::Error,
        ..entry.with(field::FAULT, "broker").with(field::MESSAGE, shorten(message))
    }
}

pub(super) fn lost_entry(why: String) -> Entry {
    broker_failure(Entry::new(EventKind::TraceLost, "").reason("evidence-lost"), why)
        .with(field::FIX, "open a new sandbox, and keep cleaners and log rotation out of the state folder")
}

impl Control {
    pub(super) fn lose_evidence(&mut self, id: &SandboxId, why: String) {
        let why = shorten(why);
        if self.sandboxes.get(id).is_some_and(|managed| managed.history.loss.is_none()) {
            self.tell_all(ToBroker::Refuse(id.clone(), why.clone()));
            tracing::error!("{id} is refused from now on, since its evidence is lost: {why}");
            self.note(id, lost_entry(why));
        }
    }

    /// Acts on an error from one of the sandbox's files, if it says that the file is lost.
    pub(super) fn heed_error(&mut self, id: &SandboxId, error: &io::Error) {
        if is_loss(error) {
            self.lose_evidence(id, error.to_string());
        }
    }

    /// A broker refused these requests while it could write nothing.
    pub(super) fn note_gap(&mut self, id: &SandboxId, role: Role, requests: u64) {
        let message =
            format!("{requests} requests were refused and not sent, since the trace could not be written");
        let entry = Entry::new(EventKind::TraceGap, role.name())
            .reason("trace-failed")
            .with(field::REQUESTS, requests);
        self.note(
            id,
            broker_failure(entry, message).with(field::FIX, "make room on the disk of the state folder"),
        );
    }

    pub(super) fn check_files(&mut self, id: &SandboxId) {
        let Some(managed) = self.sandboxes.get(id).filter(|managed| managed.history.loss.is_none()) else {
            return;
        };
        if let Err(error) = managed.check_files(&self.launch.state.evidence()) {
            self.heed_error(id, &error);
        }
    }

    pub(super) fn check_state_is_whole(&self) -> Result<()> {
        match &self.state_watch.loss {
            Some(why) => bail!("{why}; start Outgate again"),
            None => Ok(()),
        }
    }

    /// Once a second.
    pub(super) fn watch_state(&mut self) {
        let unchecked = &mut self.state_watch.unchecked;
        if unchecked.is_empty() {
            unchecked.extend(self.sandboxes.keys().cloned());
        }
        for id in unchecked.split_off(unchecked.len().saturating_sub(CHECKS_PER_TICK)) {
            self.check_files(&id);
        }
        if !self.chores.is_idle() {
            return;
        }
        let files = self.state_watch.files.clone();
        let look = move || {
            let is_gone = |(path, known): &(PathBuf, String)| match path.metadata() {
                Ok(found) => identity(&found) != *known,
                Err(error) => error.kind() == io::ErrorKind::NotFound,
            };
            files.into_iter().find(is_gone)
        };
        self.in_background(&self.chores, look, |control, gone| {
            if let Some((path, _)) = gone.filter(|_| control.state_watch.loss.is_none()) {
                control.lose_state(format!("{} was removed or replaced", path.display()));
            }
        });
    }

    /// The traces are whole, so they are still signed and sealed.
    fn lose_state(&mut self, why: String) {
        tracing::error!("every sandbox here is refused until Outgate is started again: {why}");
        self.state_watch.loss = Some(why.clone());
        for id in Vec::from_iter(self.sandboxes.keys().cloned()) {
            self.tell_all(ToBroker::Refuse(id.clone(), why.clone()));
            self.note(
                &id,
                broker_failure(Entry::new(EventKind::StateLost, "").reason("trace-failed"), why.clone()),
            );
        }
    }
}
