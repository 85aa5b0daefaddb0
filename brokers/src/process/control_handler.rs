//! Handles the messages from `control`, for as long as the link to it lasts.
//!
//! The thread that reads the link touches no file, so a withdrawal waits for nothing. It hands every request
//! that could block to another thread.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;
use std::{io, thread};

use outgate_fence::{Channel, Confinement};
use outgate_link::{FromBroker, MAX_SILENT_SECONDS, ToBroker};
use outgate_net::ThreadPool;
use outgate_policy::{Reason, Refusal};
use outgate_trace::{LogError, SandboxId};
use parking_lot::Mutex;

use super::flushing::ChainFlusher;
use super::heartbeat::Heartbeat;
use super::stop_pipe::StopPipe;
use crate::Service;
use crate::listen::Listeners;
use crate::refusals::{closed, evidence_lost, shutting_down};
use crate::sandbox::open_streams::Draining;
use crate::shared::BrokerShared;
use crate::table::SandboxTable;

/// How long cut streams get to record their ends before a chain is closed.
const CUT_GRACE: Duration = Duration::from_secs(4);
/// A broker whose cut streams last longer than this asks to be replaced.
const MAX_CUT_TIME: Duration = Duration::from_secs(20);
const CLOSING_THREADS: usize = 16;

/// Reads `control`'s messages, and carries them out.
pub(super) struct ControlHandler<'a, S: Service> {
    listeners: &'a Arc<Listeners<S>>,
    table: Arc<SandboxTable<S>>,
    flusher: Arc<ChainFlusher>,
    /// What stops and revocations have cut.
    cut: Draining,
    /// What switches and reloads have cut.
    changed: Arc<Mutex<Draining>>,
    /// One thread, which keeps the requests that could block in their order.
    worker: ThreadPool,
    closers: ThreadPool,
    stop_pipe: Option<StopPipe>,
}

impl<'a, S: Service> ControlHandler<'a, S> {
    pub(super) fn new(listeners: &'a Arc<Listeners<S>>, flusher: Arc<ChainFlusher>) -> Self {
        Self {
            listeners,
            flusher,
            table: listeners.table(),
            cut: Draining::default(),
            changed: Arc::default(),
            worker: ThreadPool::new(1),
            closers: ThreadPool::new(CLOSING_THREADS),
            stop_pipe: None,
        }
    }

    /// Returns once `control` has ended the service or been lost. Either way, all is refused from then on.
    pub(super) fn run(mut self, link: &Channel, confinement: Confinement, messages: Receiver<FromBroker>) {
        let served =
            link.send(&FromBroker::Ready(confinement), &[]).and_then(|()| self.serve(link, messages));
        if let Err(error) = served {
            tracing::info!("the link to control was lost, and every sandbox is refused: {error}");
            let fix = "try again; if it lasts, restart `outgate serve control`";
            withdraw_all(
                &self.table,
                &Refusal::new(Reason::ControlLost, "this broker has lost control", fix),
            );
        }
        self.table.shared.started.cancel();
        link.stream().shutdown(std::net::Shutdown::Both).or_log("could not close the link to control");
    }

    fn serve(&mut self, link: &Channel, messages: Receiver<FromBroker>) -> io::Result<()> {
        let writing = link.try_clone()?;
        let (ended, has_ended) = mpsc::channel();
        thread::Builder::new().spawn(move || {
            for message in messages {
                let is_last = matches!(message, FromBroker::Ended);
                if is_last {
                    ended.send(()).or_log("the link had ended already");
                }
                if writing.send(&message, &[]).is_err() || is_last {
                    break;
                }
            }
            writing.stream().shutdown(std::net::Shutdown::Both).or_log("could not close the link to control");
        })?;
        let table = self.table.clone();
        let flusher = self.flusher.clone();
        let _heartbeat = Heartbeat::start(&self.table.shared, &self.worker, move || {
            for id in flusher.tick() {
                if let Some(service) = table.find(&id).and_then(|entry| entry.current.get()) {
                    service.rest();
                }
            }
        })?;
        let table = self.table.clone();
        let entries = table.entries();
        if entries.len() > 1 {
            tokio::task::spawn_blocking(move || {
                for entry in &entries {
                    table.service(entry).or_log("a trace could not be opened yet");
                }
            });
        }
        // For a `control` that hangs in the middle of a message.
        link.stream().set_read_timeout(Some(Duration::from_secs(MAX_SILENT_SECONDS.into())))?;
        loop {
            match self.next_message(link) {
                Ok((request, descriptors)) => self.handle(request, descriptors)?,
                Err(error) => return has_ended.try_recv().map_err(|_| error),
            }
        }
    }

    /// The pipe is read first, so that no stop in it comes after a later resume.
    fn next_message(&mut self, link: &Channel) -> io::Result<(ToBroker, Vec<OwnedFd>)> {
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
        for entry in ids.iter().filter_map(|id| self.table.find(id)) {
            self.cut.add(entry.stop());
        }
    }

    fn handle(&mut self, request: ToBroker, descriptors: Vec<OwnedFd>) -> io::Result<()> {
        let table = &self.table;
        match request {
            ToBroker::Snapshot(_) => return Err(io::ErrorKind::InvalidData.into()),
            ToBroker::Alive => {}
            ToBroker::Serve => {
                self.stop_pipe = descriptors.into_iter().next().map(StopPipe::new);
                table.shared.started.cancel();
            }
            ToBroker::Stop(ids) => self.stop(&ids),
            ToBroker::Resume(ids) => {
                for entry in ids.iter().filter_map(|id| table.find(id)) {
                    entry.resume();
                }
            }
            ToBroker::Refuse(id, loss) => {
                if let Some(entry) = table.find(&id) {
                    entry.refuse_for_good(evidence_lost(&loss));
                }
            }
            ToBroker::Grants(id, grants) => {
                self.cut.add(table.find(&id).map(|entry| entry.set_grants(grants)).unwrap_or_default());
            }
            ToBroker::ConfirmCut(ticket) => {
                confirm(&table.shared, self.cut.remaining(), FromBroker::CutConfirmed(ticket))?;
            }
            ToBroker::Close(id) => self.close(id),
            ToBroker::Pins(digest, text) => table.keep_pins(digest, text),
            ToBroker::Bind(id, address, secret) => table.bind(&id, address, secret),
            ToBroker::Open(spec) => {
                let entry = table.admit(*spec);
                // If its chain can't be made now, that is tried again for its first client.
                self.on_worker(move |_, table| {
                    table.service(&entry).or_log("a trace could not be made yet");
                    Ok(Draining::default())
                });
            }
            ToBroker::Reload(rules, switched) => self.on_worker(move |listeners, table| {
                let sockets = rules.sockets.clone();
                let cut = table.reload(*rules, switched)?;
                listeners.open(sockets, descriptors).map(|()| cut)
            }),
            ToBroker::Switch(id, rules) => self.on_worker(move |_, table| {
                table.find(&id).map_or(Ok(Draining::default()), |entry| table.renew(&entry, Some(rules)))
            }),
            ToBroker::Renew(identity) => self.on_worker(move |_, table| {
                table.certificates.replace(Some(identity));
                Ok(Draining::default())
            }),
            ToBroker::Rotate(secrets) => self.on_worker(move |_, table| {
                table.vault.replace(secrets);
                Ok(Draining::default())
            }),
            ToBroker::Listeners(id, kinds) => self.on_worker(move |listeners, table| {
                table.find(&id).map_or(Ok(()), |entry| listeners.open_for(&entry, kinds, descriptors))?;
                Ok(Draining::default())
            }),
            ToBroker::Mark(id, step) => self.on_worker(move |_, table| {
                if let Some(entry) = table.find(&id) {
                    entry.mark(step);
                }
                Ok(Draining::default())
            }),
            ToBroker::Confirm(ticket) => {
                let mut cut = self.cut.remaining();
                let changed = self.changed.clone();
                self.on_worker(move |_, table| {
                    cut.add(changed.lock().remaining());
                    confirm(&table.shared, cut, FromBroker::Confirmed(ticket)).map(|()| Draining::default())
                });
            }
            ToBroker::End { grace, is_pause } => {
                let flusher = self.flusher.clone();
                self.on_worker(move |listeners, table| {
                    listeners.drain();
                    let table = table.clone();
                    thread::Builder::new().spawn(move || {
                        let _inside = table.shared.runtime.enter();
                        end(&table, &flusher, grace, is_pause);
                    })?;
                    Ok(Draining::default())
                });
            }
        }
        Ok(())
    }

    /// Has the worker carry out a request, which returns the streams that it cut. If one fails, the broker is replaced.
    fn on_worker(
        &self,
        request: impl FnOnce(&Arc<Listeners<S>>, &Arc<SandboxTable<S>>) -> io::Result<Draining> + Send + 'static,
    ) {
        let listeners = self.listeners.clone();
        let table = self.table.clone();
        let changed = self.changed.clone();
        self.worker.run(move || {
            let _inside = table.shared.runtime.enter();
            match request(&listeners, &table) {
                Ok(cut) => changed.lock().add(cut),
                Err(error) => table.shared.tell(FromBroker::Failed(error.to_string())),
            }
        });
    }

    fn close(&self, id: SandboxId) {
        let Some(entry) = self.table.remove(&id) else { return };
        let cut = entry.refuse_for_good(closed());
        let table = self.table.clone();
        let flusher = self.flusher.clone();
        self.closers.run(move || {
            let _inside = table.shared.runtime.enter();
            cut.wait(CUT_GRACE);
            let service = table.service(&entry).map_err(|error| error.to_string());
            let end = service.and_then(|service| flusher.close(&[service.sandbox().state.clone()]).remove(0));
            table.shared.tell(FromBroker::Closed(id, end));
        });
    }
}

/// Sends `answer` once the streams have ended. It waits on a thread of its own, so that the next request needn't.
fn confirm(shared: &Arc<BrokerShared>, cut: Draining, answer: FromBroker) -> io::Result<()> {
    if cut.is_empty() {
        shared.tell(answer);
        return Ok(());
    }
    let shared = shared.clone();
    let wait = move || match cut.wait(MAX_CUT_TIME) {
        true => shared.tell(answer),
        false => shared.tell(FromBroker::Failed(format!("streams that were cut lasted {MAX_CUT_TIME:?}"))),
    };
    thread::Builder::new().spawn(wait).map(drop)
}

fn end<S: Service>(table: &SandboxTable<S>, flusher: &ChainFlusher, grace: Duration, is_pause: bool) {
    let mut open = Draining::default();
    if !grace.is_zero() {
        *table.shared.refusal_for_all.write() = Some(shutting_down());
    }
    for entry in table.entries() {
        match table.service(&entry) {
            Ok(service) => open.add(service.sandbox().state.open_streams.all()),
            Err(error) => table.shared.tell(FromBroker::Closed(entry.id.clone(), Err(error.to_string()))),
        }
    }
    open.wait(grace);
    // A sandbox that goes on afterwards has met an outage.
    withdraw_all(table, &if is_pause { shutting_down() } else { closed() });
    flusher.tick();
    retire(table, flusher);
    table.shared.tell(FromBroker::Ended);
}

fn withdraw_all<S: Service>(table: &SandboxTable<S>, refusal: &Refusal) {
    *table.shared.refusal_for_all.write() = Some(refusal.clone());
    let mut cut = Draining::default();
    for entry in table.entries() {
        cut.add(entry.withdraw(refusal.clone()));
    }
    cut.wait(CUT_GRACE);
}

/// Lets go of every chain, and tells `control` where each ends.
pub(super) fn retire<S: Service>(table: &SandboxTable<S>, flusher: &ChainFlusher) {
    let shared = &table.shared;
    shared.is_retired.store(true, Relaxed);
    let mut states = Vec::new();
    for entry in table.entries() {
        entry.gone.cancel();
        // This waits for a chain that is being read.
        let _service = entry.service.lock();
        states.extend(entry.state().cloned());
    }
    let mut heads = Vec::new();
    for (state, end) in states.iter().zip(flusher.close(&states)) {
        match end {
            Ok(head) => heads.push((state.id.clone(), head)),
            Err(loss) => shared.tell(FromBroker::Lost(state.id.clone(), loss)),
        }
    }
    flusher.report_heads(&heads);
}
