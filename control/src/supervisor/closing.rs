//! Closes one sandbox while `control` keeps running: the brokers let go, the last uploads are scanned, and the trace is sealed.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, bail};
use outgate_link::ToBroker;
use outgate_trace::{
    Detail, Entry, EventKind, Head, LogError, Role, SandboxId, field, ignore_missing, sha256_hex,
};
use parking_lot::Mutex;

use super::Control;
use super::broker_process::Phase;
use super::closing_state::Closing;
use super::managed_sandbox::ManagedSandbox;
use super::operator::operator_detail;
use crate::client::rpc::{Reply, RpcClient};
use crate::database::leases::SandboxEnd;
use crate::error::{Conflict, Failure, Incomplete};
use crate::{Actor, Database, Kind, Watch};

const SEAL_RETRY: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Closings {
    /// Those that the database has yet to store. Hundreds then share one flush.
    unstored: Arc<Mutex<Vec<(SandboxId, Detail)>>>,
    /// Those that are sealed once the flush under way has ended, since it may yet fail.
    awaiting_flush: Vec<SandboxId>,
}

/// A sandbox that is being sealed on another thread.
pub(super) struct Sealing {
    callers: Vec<RpcClient>,
    /// How many had been signed before the seal.
    pub(super) checkpoints: u64,
}

impl Control {
    /// Closes a sandbox for an operator, who is answered once there is a receipt.
    pub(super) fn close(&mut self, id: &SandboxId, by: &Actor, caller: RpcClient) -> Result<()> {
        let detail = operator_detail(by);
        if let Some(sealing) = self.sealing.get_mut(id) {
            sealing.callers.push(caller);
            return Ok(());
        }
        self.check_closable(id)?;
        if *id == self.launch.sandbox {
            self.begin_ending(detail, Some(caller));
            return Ok(());
        }
        self.begin_closing(id, detail);
        if let Some(closing) = self.sandboxes.get_mut(id).and_then(|managed| managed.closing.as_mut()) {
            closing.callers.push(caller);
        }
        Ok(())
    }

    fn check_closable(&self, id: &SandboxId) -> Result<()> {
        match (self.sandboxes.get(id), self.launch.kind) {
            (Some(managed), _) if managed.closing.is_some() => return Ok(()),
            (None, _) => bail!(Conflict(format!("{id} is not running"))),
            (_, Kind::Appliance) if *id == self.launch.sandbox => {
                bail!(Conflict("this is an appliance's own trace, which ends with it".to_owned()))
            }
            _ => {}
        }
        self.check_not_ending()
    }

    pub(super) fn expire_lease(&mut self, id: &SandboxId, now: SystemTime) {
        let Some(lease) = self.sandboxes.get_mut(id).and_then(|managed| managed.lease.as_mut()) else {
            return;
        };
        // If this is the end of `control`, the next one finds it expired.
        if lease.expires.take_if(|expires| *expires <= now).is_some() && self.ending.is_none() {
            self.begin_closing(id, Detail::default().with(field::TIMED_OUT, true));
        }
    }

    /// Cuts a sandbox off at once, and only then stores that it is closing.
    pub(super) fn begin_closing(&mut self, id: &SandboxId, detail: Detail) {
        let Some(managed) = self.sandboxes.get_mut(id).filter(|managed| managed.closing.is_none()) else {
            return;
        };
        managed.closing = Some(Closing::new(detail.clone(), Role::BROKERS.into(), None));
        self.tell_all(ToBroker::Close(id.clone()));
        self.schedule(id);
        let unstored = self.closings.unstored.clone();
        unstored.lock().push((id.clone(), detail));
        let store = move |database: &Database| {
            let closing = unstored.lock().clone();
            database.begin_closing(&closing).map(|()| drop(unstored.lock().drain(..closing.len())))
        };
        let id = id.clone();
        self.store(store, move |_, stored| {
            if let Err(error) = stored {
                tracing::warn!(
                    "{id} is cut off, but a restart before it is sealed could open it again: {error}"
                );
            }
        });
    }

    /// A close waits for each broker to say where its chain ends. Its caller doesn't wait for one that stays away.
    pub(super) fn answer_stalled_closes(&mut self) {
        for broker_process in
            self.broker_processes.iter().filter(|broker_process| broker_process.phase != Phase::Serving)
        {
            for managed in self.sandboxes.values_mut() {
                let Some(closing) = &mut managed.closing else { continue };
                if !closing.is_stalled_on(broker_process.role, Instant::now()) {
                    continue;
                }
                for caller in closing.callers.drain(..) {
                    let why = format!(
                        "{} is cut off, and will be closed once {} is back",
                        managed.id, broker_process.role
                    );
                    caller.answer(Err(Failure::Incomplete(why)));
                }
            }
        }
    }

    pub(super) fn closed_at(&mut self, role: Role, id: &SandboxId, end: Result<Head, String>) {
        let end = end.map(|head| self.advance(role, id, &head));
        let (timeout, Some(managed)) = (self.review_timeout(), self.sandboxes.get_mut(id)) else { return };
        managed.damage =
            managed.damage.take().or(end.err().map(|why| format!("{role}: {}", outgate_trace::shorten(why))));
        let Some(closing) = &mut managed.closing else { return };
        if closing.broker_finished(role, SystemTime::now() + timeout) {
            self.last_review(id);
            self.schedule(id);
            self.seal_if_done(id);
        }
    }

    pub(super) fn seal_if_done(&mut self, id: &SandboxId) {
        let is_done = self.sandboxes.get(id).is_some_and(|managed| {
            managed
                .closing
                .as_ref()
                .is_some_and(|closing| closing.can_seal(managed.review.is_idle(), SystemTime::now()))
        });
        if is_done {
            self.seal_aside(id);
        }
    }

    pub(super) fn seal_those_waiting(&mut self) {
        for id in std::mem::take(&mut self.closings.awaiting_flush) {
            self.seal_aside(&id);
        }
    }

    pub(super) fn seal_aside(&mut self, id: &SandboxId) {
        if self.signing.is_flushing_for(id) {
            if !self.closings.awaiting_flush.contains(id) {
                self.closings.awaiting_flush.push(id.clone());
            }
            // Its timer would otherwise be due again at once.
            if let Some(closing) = self.sandboxes.get_mut(id).and_then(|managed| managed.closing.as_mut()) {
                closing.timeout_ends = None;
            }
            return self.schedule(id);
        }
        self.record_stop(id);
        self.kill_switch().remove(id);
        let Some(mut managed) = self.sandboxes.remove(id) else { return };
        let Some(Closing { detail, callers, .. }) = managed.closing.take() else { return };
        let token_sha256 = self.release_resources(&mut managed);
        self.sealing.insert(id.clone(), Sealing { callers, checkpoints: managed.heads.count() });
        let state = self.launch.state.clone();
        let retention = self.current.policy().trace_retention;
        let seal = move || {
            if let Some(digest) = token_sha256 {
                ignore_missing(std::fs::remove_dir_all(state.client_files_for(&digest)))
                    .or_log("a closed sandbox's folder was not removed");
            }
            ignore_missing(std::fs::remove_dir_all(state.artifacts().parts(&managed.id)))
                .or_log("a closed sandbox's folder was not removed");
            let last =
                Entry { detail: detail.clone(), ..Entry::new(EventKind::SandboxClose, managed.id.as_str()) };
            let sealed = managed.seal(&state.evidence(), last, retention);
            (managed, detail, sealed)
        };
        self.in_background(&self.sealers, seal, |control, (managed, detail, sealed)| {
            control.sealed(managed, detail, sealed);
        });
    }

    /// Returns the digest of its token.
    fn release_resources(&mut self, managed: &mut ManagedSandbox) -> Option<String> {
        if let Some(time) = managed.timer.take() {
            self.timers.remove(&(time, managed.id.clone()));
        }
        let known_by = managed.lease.take()?.open_options;
        for address in &known_by.addresses {
            if self.by_address.get(address) == Some(&managed.id) {
                self.by_address.remove(address);
            }
        }
        if let Some(digest) = known_by.pins
            && self.pins.get_mut(&digest).is_some_and(|(_, users)| std::mem::replace(users, *users - 1) == 1)
        {
            self.pins.remove(&digest);
            self.tell(Role::PkgBroker, ToBroker::Pins(digest, None));
        }
        known_by.token_sha256
    }

    fn sealed(&mut self, mut managed: ManagedSandbox, detail: Detail, sealed: Result<()>) {
        let id = managed.id.clone();
        if sealed.is_ok() || managed.is_unsealable() {
            self.counts.closed += 1;
            self.shipper.finish(&id, managed.heads.head(Role::Control).seq);
            let end = managed.end(sealed.is_ok(), &self.current.policy());
            return self.read_lockfiles_at_end(id, sealed, end);
        }
        // It stays on record as closing, so the next `control` tries again.
        if self.ending.is_some() {
            return self.answer_closers(&id, sealed);
        }
        let closing = Some(Closing::new(detail, Vec::new(), Some(SystemTime::now() + SEAL_RETRY)));
        self.sandboxes.insert(id.clone(), ManagedSandbox { closing, ..managed });
        self.schedule(&id);
        self.answer_closers(
            &id,
            sealed.context(format!("{id} is cut off, and will be closed once that works")),
        );
    }

    /// Finds what it left in the lockfiles that it was opened with, and then stores its end.
    fn read_lockfiles_at_end(&mut self, id: SandboxId, sealed: Result<()>, end: SandboxEnd) {
        let watched = id.clone();
        self.with_database(
            move |database| database.watches_of(&watched).unwrap_or_default(),
            move |control, watches| {
                let digest = |Watch { path, .. }| {
                    let contents = outgate_fence::read_lockfile(&path);
                    (path, contents.map_or(Database::UNREADABLE.to_owned(), |bytes| sha256_hex(&bytes)))
                };
                let read = move || Vec::from_iter(watches.into_iter().map(digest));
                control.in_background(&control.sealers, read, move |control, lockfiles| {
                    control.store_end(id, sealed, end, lockfiles);
                });
            },
        );
    }

    /// Stores that it has ended, with each lockfile's digest, and answers those who closed it.
    fn store_end(
        &mut self,
        id: SandboxId,
        sealed: Result<()>,
        end: SandboxEnd,
        lockfiles: Vec<(PathBuf, String)>,
    ) {
        let ended = id.clone();
        let store = move |database: &Database| {
            for (path, now) in &lockfiles {
                database.settle(ended.as_str(), path, Some(now))?;
            }
            database.end(&ended, &end)
        };
        self.store(store, move |control, stored| {
            control.answer_closers(&id, sealed.and(stored.context(Incomplete::unstored("it is closed"))));
        });
    }

    fn answer_closers(&mut self, id: &SandboxId, result: Result<()>) {
        if let Err(error) = &result {
            tracing::error!("{id}: {error:#}");
        }
        let reply: Reply = result.map(|()| serde_json::Value::Null).map_err(Failure::from);
        for caller in self.sealing.remove(id).into_iter().flat_map(|sealing| sealing.callers) {
            caller.answer(reply.clone());
        }
    }
}
