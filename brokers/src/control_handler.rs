//! Handles the messages from `control`, for as long as the link to it lasts.
//!
//! The thread that reads the link touches no file, so a withdrawal waits for nothing. It hands every request
//! that could block to another thread.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Duration;

use outgate_fence::{Channel, Confinement};
use outgate_policy::{Reason, Refusal};
use outgate_trace::SandboxId;
use parking_lot::Mutex;

use crate::broker_shared::BrokerShared;
use crate::heartbeat::Heartbeat;
use crate::ledger::{closed, evidence_lost, shutting_down};
use crate::link::{FromBroker, MAX_SILENT_SECONDS, ToBroker};
use crate::listen::Listeners;
use crate::open_streams::Draining;
use crate::sandbox_table::SandboxTable;
use crate::stop_pipe::StopPipe;
use crate::{Service, ThreadPool};

/// How long cut streams get to record their ends before a chain is closed.
const CUT_GRACE: Duration = Duration::from_secs(4);
/// A broker whose cut streams last longer than this asks to be replaced.
const MAX_CUT_TIME: Duration = Duration::from_secs(20);
const CLOSING_THREADS: usize = 16;

pub(crate) struct ControlHandler<'a, S: Service> {
    listeners: &'a Arc<Listeners<S>>,
    sandbox_table: Arc<SandboxTable<S>>,
    /// What stops and revocations have cut.
    cut: Draining,
    /// What switches and reloads have cut.
    changed: Arc<Mutex<Draining>>,
    /// One thread, which keeps the orders that could block in their order.
    worker: ThreadPool,
    closers: ThreadPool,
    stop_pipe: Option<StopPipe>,
}

impl<'a, S: Service> ControlHandler<'a, S> {
    pub(crate) fn new(listeners: &'a Arc<Listeners<S>>) -> Self {
        Self {
            listeners,
            sandbox_table: listeners.sandbox_table(),
            cut: Draining::default(),
            changed: Arc::default(),
            worker: ThreadPool::new(1),
            closers: ThreadPool::new(CLOSING_THREADS),
            stop_pipe: None,
        }
    }

    /// Returns once `control` has ended the service or been lost. Either way, all is refused from then on.
    pub(crate) fn attend(mut self, link: &Channel, confinement: Confinement, news: Receiver<FromBroker>) {
        let served = link.send(&FromBroker::Ready(confinement), &[]).and_then(|()| self.serve(link, news));
        if served.is_err() {
            let fix = "try again; if it lasts, restart `outgate serve control`";
            withdraw_all(
                &self.sandbox_table,
                &Refusal::new(Reason::ControlLost, "this broker has lost control", fix),
            );
        }
        self.sandbox_table.broker_shared.started.cancel();
        _ = link.stream().shutdown(std::net::Shutdown::Both);
    }

    fn serve(&mut self, link: &Channel, news: Receiver<FromBroker>) -> io::Result<()> {
        let writing = link.try_clone()?;
        let (ended, has_ended) = mpsc::channel();
        thread::Builder::new().spawn(move || {
            for message in news {
                let is_last = matches!(message, FromBroker::Ended);
                if is_last {
                    _ = ended.send(());
                }
                if writing.send(&message, &[]).is_err() || is_last {
                    break;
                }
            }
            _ = writing.stream().shutdown(std::net::Shutdown::Both);
        })?;
        let _heartbeat = Heartbeat::start(&self.sandbox_table.broker_shared, &self.worker)?;
        let sandbox_table = self.sandbox_table.clone();
        let sandbox_entries = sandbox_table.sandbox_entries();
        if sandbox_entries.len() > 1 {
            tokio::task::spawn_blocking(move || {
                sandbox_entries.iter().for_each(|sandbox_entry| drop(sandbox_table.service(sandbox_entry)))
            });
        }
        // For a `control` that hangs in the middle of a message.
        link.stream().set_read_timeout(Some(Duration::from_secs(MAX_SILENT_SECONDS.into())))?;
        loop {
            match self.next_order(link) {
                Ok((order, descriptors)) => self.obey(order, descriptors)?,
                Err(error) => return has_ended.try_recv().map_err(|_| error),
            }
        }
    }

    /// The pipe is read first, so that no stop in it comes after a later resume.
    fn next_order(&mut self, link: &Channel) -> io::Result<(ToBroker, Vec<OwnedFd>)> {
        loop {
            let has_message =
                link.await_message_or(self.stop_pipe.as_ref().map(AsFd::as_fd), MAX_SILENT_SECONDS)?;
            let stopped = self.stop_pipe.as_mut().map(StopPipe::read).unwrap_or_default();
            self.stop(&stopped);
            if has_message {
                return link.receive();
            }
        }
    }

    fn stop(&mut self, ids: &[SandboxId]) {
        for sandbox_entry in ids.iter().filter_map(|id| self.sandbox_table.find(id)) {
            self.cut.add(sandbox_entry.stop());
        }
    }

    fn obey(&mut self, order: ToBroker, descriptors: Vec<OwnedFd>) -> io::Result<()> {
        let sandbox_table = &self.sandbox_table;
        match order {
            ToBroker::Snapshot(_) => return Err(io::ErrorKind::InvalidData.into()),
            ToBroker::Alive => {}
            ToBroker::Serve => {
                self.stop_pipe = descriptors.into_iter().next().map(StopPipe::new);
                sandbox_table.broker_shared.started.cancel();
            }
            ToBroker::Stop(ids) => self.stop(&ids),
            ToBroker::Resume(ids) => {
                for sandbox_entry in ids.iter().filter_map(|id| sandbox_table.find(id)) {
                    sandbox_entry.resume();
                }
            }
            ToBroker::Refuse(id, loss) => {
                sandbox_table
                    .find(&id)
                    .map(|sandbox_entry| sandbox_entry.refuse_for_good(evidence_lost(&loss)));
            }
            ToBroker::Grants(id, grants) => {
                self.cut.add(
                    sandbox_table
                        .find(&id)
                        .map(|sandbox_entry| sandbox_entry.set_grants(grants))
                        .unwrap_or_default(),
                );
            }
            ToBroker::ConfirmCut(ticket) => {
                confirm(
                    &sandbox_table.broker_shared,
                    self.cut.remaining(),
                    FromBroker::CutConfirmed(ticket),
                )?;
            }
            ToBroker::Close(id) => self.close(id),
            ToBroker::Pins(digest, text) => sandbox_table.keep_pins(digest, text),
            ToBroker::Bind(id, address, secret) => sandbox_table.bind(&id, address, secret),
            ToBroker::Open(sandbox_spec) => {
                let sandbox_entry = sandbox_table.admit(*sandbox_spec);
                // If its chain can't be made now, that is tried again for its first client.
                self.in_order(move |_, sandbox_table| {
                    _ = sandbox_table.service(&sandbox_entry);
                    Ok(Draining::default())
                });
            }
            ToBroker::Reload(rules, switched) => self.in_order(move |listeners, sandbox_table| {
                let sockets = rules.sockets.clone();
                let ending = sandbox_table.reload(*rules, switched)?;
                listeners.open(sockets, descriptors).map(|()| ending)
            }),
            ToBroker::Switch(id, profile) => self.in_order(move |_, sandbox_table| {
                sandbox_table.find(&id).map_or(Ok(Draining::default()), |sandbox_entry| {
                    sandbox_table.renew(&sandbox_entry, Some(profile))
                })
            }),
            ToBroker::Renew(identity) => self.in_order(move |_, sandbox_table| {
                sandbox_table.certificates.replace(Some(identity));
                Ok(Draining::default())
            }),
            ToBroker::Rotate(secrets) => self.in_order(move |_, sandbox_table| {
                sandbox_table.vault.replace(secrets);
                Ok(Draining::default())
            }),
            ToBroker::Listeners(id, kinds) => self.in_order(move |listeners, sandbox_table| {
                sandbox_table
                    .find(&id)
                    .map_or(Ok(()), |sandbox_entry| listeners.open_for(&sandbox_entry, kinds, descriptors))?;
                Ok(Draining::default())
            }),
            ToBroker::Mark(id, step) => self.in_order(move |_, sandbox_table| {
                sandbox_table.find(&id).inspect(|sandbox_entry| sandbox_entry.mark(step));
                Ok(Draining::default())
            }),
            ToBroker::Confirm(ticket) => {
                let mut ending = self.cut.remaining();
                let changed = self.changed.clone();
                self.in_order(move |_, sandbox_table| {
                    ending.add(changed.lock().remaining());
                    confirm(&sandbox_table.broker_shared, ending, FromBroker::Confirmed(ticket))
                        .map(|()| Draining::default())
                });
            }
            ToBroker::End { grace, is_pause } => self.in_order(move |listeners, sandbox_table| {
                listeners.drain();
                let sandbox_table = sandbox_table.clone();
                thread::Builder::new().spawn(move || {
                    let _inside = sandbox_table.broker_shared.runtime.enter();
                    end(&sandbox_table, grace, is_pause);
                })?;
                Ok(Draining::default())
            }),
        }
        Ok(())
    }

    /// Has the worker carry out a request, which returns the streams that it cut. If one fails, the broker is replaced.
    fn in_order(
        &self,
        order: impl FnOnce(&Arc<Listeners<S>>, &Arc<SandboxTable<S>>) -> io::Result<Draining> + Send + 'static,
    ) {
        let listeners = self.listeners.clone();
        let sandbox_table = self.sandbox_table.clone();
        let changed = self.changed.clone();
        self.worker.run(move || {
            let _inside = sandbox_table.broker_shared.runtime.enter();
            match order(&listeners, &sandbox_table) {
                Ok(ending) => changed.lock().add(ending),
                Err(error) => sandbox_table.broker_shared.tell(FromBroker::Failed(error.to_string())),
            }
        });
    }

    fn close(&self, id: SandboxId) {
        let Some(sandbox_entry) = self.sandbox_table.remove(&id) else { return };
        let ending = sandbox_entry.refuse_for_good(closed());
        let sandbox_table = self.sandbox_table.clone();
        self.closers.run(move || {
            let _inside = sandbox_table.broker_shared.runtime.enter();
            ending.wait(CUT_GRACE);
            let service = sandbox_table.service(&sandbox_entry).map_err(|error| error.to_string());
            let end = service.and_then(|service| {
                sandbox_table.broker_shared.close(&[service.sandbox().sandbox_state.clone()]).remove(0)
            });
            sandbox_table.broker_shared.tell(FromBroker::Closed(id, end));
        });
    }
}

/// Sends `answer` once the streams have ended. It waits on a thread of its own, so that the next request needn't.
fn confirm(broker_shared: &Arc<BrokerShared>, ending: Draining, answer: FromBroker) -> io::Result<()> {
    if ending.is_empty() {
        broker_shared.tell(answer);
        return Ok(());
    }
    let broker_shared = broker_shared.clone();
    let wait = move || match ending.wait(MAX_CUT_TIME) {
        true => broker_shared.tell(answer),
        false => {
            broker_shared.tell(FromBroker::Failed(format!("streams that were cut lasted {MAX_CUT_TIME:?}")))
        }
    };
    thread::Builder::new().spawn(wait).map(drop)
}

fn end<S: Service>(sandbox_table: &SandboxTable<S>, grace: Duration, is_pause: bool) {
    let mut open = Draining::default();
    if !grace.is_zero() {
        *sandbox_table.broker_shared.bar.write() = Some(shutting_down());
    }
    for sandbox_entry in sandbox_table.sandbox_entries() {
        match sandbox_table.service(&sandbox_entry) {
            Ok(service) => open.add(service.sandbox().sandbox_state.open_streams.lock().all()),
            Err(error) => sandbox_table
                .broker_shared
                .tell(FromBroker::Closed(sandbox_entry.id.clone(), Err(error.to_string()))),
        }
    }
    open.wait(grace);
    // A sandbox that goes on afterwards has met an outage.
    withdraw_all(sandbox_table, &if is_pause { shutting_down() } else { closed() });
    sandbox_table.broker_shared.tick();
    retire(sandbox_table);
    sandbox_table.broker_shared.tell(FromBroker::Ended);
}

fn withdraw_all<S: Service>(sandbox_table: &SandboxTable<S>, refusal: &Refusal) {
    *sandbox_table.broker_shared.bar.write() = Some(refusal.clone());
    let mut ending = Draining::default();
    for sandbox_state in
        sandbox_table.sandbox_entries().iter().filter_map(|sandbox_entry| sandbox_entry.sandbox_state())
    {
        ending.add(sandbox_state.withdraw(refusal.clone()));
    }
    ending.wait(CUT_GRACE);
}

/// Lets go of every chain, and tells `control` where each ends.
pub(crate) fn retire<S: Service>(sandbox_table: &SandboxTable<S>) {
    let broker_shared = &sandbox_table.broker_shared;
    broker_shared.is_retired.store(true, Relaxed);
    let mut lives = Vec::new();
    for sandbox_entry in sandbox_table.sandbox_entries() {
        sandbox_entry.gone.cancel();
        // This waits for a chain that is being read.
        let _service = sandbox_entry.service.lock();
        lives.extend(sandbox_entry.sandbox_state().cloned());
    }
    let mut heads = Vec::new();
    for (sandbox_state, end) in lives.iter().zip(broker_shared.close(&lives)) {
        match end {
            Ok(head) => heads.push((sandbox_state.id.clone(), head)),
            Err(loss) => broker_shared.tell(FromBroker::Lost(sandbox_state.id.clone(), loss)),
        }
    }
    broker_shared.report_heads(&heads);
}
