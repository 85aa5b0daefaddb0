//! Shuts `control` down: open streams get their grace, the last uploads are scanned, and every trace is sealed.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use outgate_link::ToBroker;
use outgate_trace::{Detail, Entry, EventKind, LogError, Role, ignore_missing, is_loss};

use super::Control;
use super::broker_process::Phase;
use super::managed_sandbox::ManagedSandbox;
use crate::Kind;
use crate::client::rpc::{Reply, RpcClient};
use crate::error::{Conflict, Failure};

/// How long the brokers get to report their last heads, once any grace is over.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(20);
const APPLIANCE_GRACE: Duration = Duration::from_secs(10);
/// How long `up` goes on scanning once it is told to stop. Kubernetes kills it after 30 seconds.
pub(super) const TIMEOUT_OF_UP: Duration = Duration::from_secs(15);
const QUIET_WAIT: Duration = Duration::from_secs(3);
/// For the collector and the webhook.
const LAST_CALL: Duration = Duration::from_secs(3);

pub(super) struct Ending {
    /// Of the closing event.
    detail: Detail,
    grace_ends: Instant,
    /// Since when the brokers have all ended.
    scanning_since: Option<Instant>,
    has_said_so: bool,
    /// Who closed the one sandbox for good.
    closer: Option<RpcClient>,
}

impl Control {
    pub(super) fn check_not_ending(&self) -> Result<()> {
        match self.ending {
            Some(_) => bail!(Conflict("Outgate is stopping; try again once it is back".to_owned())),
            None => Ok(()),
        }
    }

    pub(super) fn begin_ending(&mut self, detail: Detail, closer: Option<RpcClient>) {
        let grace = match (self.launch.kind, self.current.policy().shutdown_grace) {
            // A close is a withdrawal, and a run's command has gone.
            _ if closer.is_some() || self.launch.kind.is_inside() => Duration::ZERO,
            (_, Some(stated)) => stated,
            (Kind::Appliance, None) => APPLIANCE_GRACE,
            (_, None) => Duration::ZERO,
        };
        let grace_ends = Instant::now() + grace;
        self.ending.get_or_insert(Ending {
            detail,
            grace_ends,
            scanning_since: None,
            has_said_so: false,
            closer,
        });
    }

    pub(super) fn have_brokers_ended(&self) -> bool {
        self.broker_processes.iter().all(|broker_process| broker_process.phase == Phase::Closed)
    }

    /// Returns whether it is time to finish.
    pub(super) fn go_on_ending(&mut self) -> Result<bool> {
        let now = Instant::now();
        let timeout = self.review_timeout();
        let have_brokers_ended = self.have_brokers_ended();
        let Some(ending) = &mut self.ending else { return Ok(false) };
        if !have_brokers_ended {
            // A broker must hear of a sandbox that is being opened before it ends.
            if !self.reserved.is_empty() {
                ending.grace_ends = ending.grace_ends.max(now);
                return Ok(false);
            }
            let is_pause = !self.launch.kind.is_inside() && ending.closer.is_none();
            if now > ending.grace_ends + CLOSE_TIMEOUT {
                bail!("a broker did not answer in {CLOSE_TIMEOUT:?}, so the trace is not sealed");
            }
            for broker_process in self
                .broker_processes
                .iter_mut()
                .filter(|broker_process| broker_process.phase == Phase::Serving && !broker_process.is_ending)
            {
                let mut closing = self.sandboxes.values().filter_map(|managed| managed.closing.as_ref());
                if !closing.any(|closing| closing.waiting.contains(&broker_process.role)) {
                    broker_process.is_ending = true;
                    broker_process.send(ToBroker::End {
                        grace: ending.grace_ends.saturating_duration_since(now),
                        is_pause,
                    });
                }
            }
            return Ok(false);
        }
        let Some(since) = ending.scanning_since else {
            ending.scanning_since = Some(now);
            for id in Vec::from_iter(self.sandboxes.keys().cloned()).iter() {
                self.last_review(id);
            }
            return self.go_on_ending();
        };
        let timeout =
            if self.launch.kind.is_inside() || ending.closer.is_some() { timeout } else { TIMEOUT_OF_UP };
        if self.sandboxes.values().any(|managed| !managed.review.is_idle()) {
            if now - since > QUIET_WAIT && !std::mem::replace(&mut ending.has_said_so, true) {
                tracing::warn!("the brokers have ended; still scanning or releasing uploads");
            }
            if now - since < timeout {
                return Ok(false);
            }
        }
        let closing = self.sandboxes.values().filter(|managed| managed.closing.is_some());
        for id in Vec::from_iter(closing.map(|managed| managed.id.clone())).iter() {
            self.seal_aside(id);
        }
        Ok(self.sealing.is_empty() && self.database.is_idle() && !self.signing.is_flushing())
    }

    pub(super) fn finish(mut self) -> Result<()> {
        if self.sandboxes.values().any(|managed| !managed.review.is_idle()) {
            tracing::warn!("some uploads stay unscanned or unreleased; `outgate artifacts list` scans them");
        }
        crate::stop_pipe::remove_all(&self.launch.state, &self.launch.instance);
        while !self.stopper.files.is_idle() {
            std::thread::sleep(Duration::from_millis(1));
        }
        for id in Vec::from_iter(self.sandboxes.keys().cloned()) {
            self.record_stop(&id);
            ignore_missing(std::fs::remove_dir_all(self.launch.state.artifacts().parts(&id)))
                .or_log("unfinished uploads were not removed");
        }
        let id = self.launch.sandbox.clone();
        let evidence = self.launch.state.evidence();
        let ending = self.ending.take();
        let own = self.sandboxes.remove(&id);
        let (Ending { detail, closer, .. }, mut own) =
            ending.zip(own).context("control had not begun to end")?;
        let paused = self.pause_leases();

        let is_for_good = self.launch.kind != Kind::Up || closer.is_some();
        let event = if is_for_good { EventKind::SandboxClose } else { EventKind::SandboxPause };
        let last = Entry { detail, ..Entry::new(event, &self.launch.subject) };
        let retention = self.current.policy().trace_retention;
        let sealed = own.seal(&evidence, last, retention);
        let stored = sealed.and_then(|()| match is_for_good {
            true => self.database.blocking().end(&id, &own.end(true, &self.current.policy())),
            false => self.database.blocking().mark_sealed(&id),
        });
        let result = stored.and(paused).map_err(Failure::from);
        let reply: Reply = result.clone().map(|()| serde_json::Value::Null);
        if let Some(closer) = closer {
            closer.answer(reply.clone());
        }

        let deadline = Instant::now() + LAST_CALL;
        self.shipper.finish(&id, own.heads.head(Role::Control).seq);
        self.shipper.drain(deadline);
        self.webhook.drain(deadline);
        Ok(result?)
    }

    /// They get no receipts, which would each take a reading of the whole trace. One's failure spares the others.
    fn pause_leases(&mut self) -> Result<()> {
        let evidence = self.launch.state.evidence();
        let flusher = &self.signing.flusher;
        let mut failure = None;
        let mut succeeded = |managed: &ManagedSandbox, result: std::io::Result<()>| {
            let Err(error) = result else { return true };
            tracing::error!("{} is not sealed: {error}", managed.id);
            if !is_loss(&error) {
                failure = Some(error);
            }
            false
        };
        let mut paused: Vec<_> =
            self.sandboxes.values_mut().filter(|managed| !managed.is_unflushable).collect();
        paused.retain_mut(|managed| {
            let entry = Entry::new(EventKind::SandboxPause, managed.id.as_str());
            let recorded = managed.check_files(&evidence).and_then(|()| managed.record(entry));
            succeeded(managed, recorded)
        });
        let mut flushed = flusher
            .flush(&Vec::from_iter(paused.iter().map(|managed| managed.chain.unflushed())))
            .into_iter();
        paused.retain_mut(|managed| {
            let signed = flushed.next().transpose().and_then(|_| {
                managed.heads.advance(Role::Control, managed.chain.head());
                self.shipper.finish(&managed.id, managed.chain.head().seq);
                if managed.is_unsealable() { managed.heads.sign() } else { managed.heads.seal(None) }
            });
            succeeded(managed, signed)
        });
        let flushed = flusher.flush(&Vec::from_iter(paused.iter().map(|managed| managed.heads.unflushed())));
        let database = self.database.blocking();
        database.together(|| {
            for (managed, flushed) in paused.iter().zip(flushed) {
                if succeeded(managed, flushed) && managed.heads.is_sealed() {
                    database.mark_sealed(&managed.id)?;
                }
            }
            Ok(())
        })?;
        failure.map_or(Ok(()), |error| Err(error).context("could not seal every trace"))
    }

    pub(super) fn abandon(mut self, error: anyhow::Error) -> Result<()> {
        self.broker_processes.clear();
        let detail = self.ending.take().map(|ending| ending.detail).unwrap_or_default();
        let last = Entry { detail, ..Entry::new(EventKind::SandboxAbort, &self.launch.subject) };
        if let Some(own) = self.sandboxes.get_mut(&self.launch.sandbox) {
            own.abort(last, &error);
        }
        Err(error)
    }
}
