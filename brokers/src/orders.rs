//! Carries out what `control` says, for as long as the link lasts.
//!
//! The thread that reads the link touches no file, so a withdrawal waits for nothing. It hands every order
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

use crate::heartbeat::Heartbeat;
use crate::hub::Hub;
use crate::ledger::{closed, evidence_lost, shutting_down};
use crate::link::{FromBroker, MAX_SILENT_SECONDS, ToBroker};
use crate::listen::Doors;
use crate::roster::Roster;
use crate::stakes::Ending;
use crate::stop_pipe::StopPipe;
use crate::{Crew, Service};

/// How long cut streams get to record their ends before a chain is closed.
const CUT_GRACE: Duration = Duration::from_secs(4);
/// A broker whose cut streams last longer than this asks to be replaced.
const MAX_CUT_TIME: Duration = Duration::from_secs(20);
const CLOSING_THREADS: usize = 16;

pub(crate) struct Attendant<'a, S: Service> {
    doors: &'a Arc<Doors<S>>,
    roster: Arc<Roster<S>>,
    /// What stops and revocations have cut.
    cut: Ending,
    /// What switches and reloads have cut.
    changed: Arc<Mutex<Ending>>,
    /// One thread, which keeps the orders that could block in their order.
    worker: Crew,
    closers: Crew,
    stop_pipe: Option<StopPipe>,
}

impl<'a, S: Service> Attendant<'a, S> {
    pub(crate) fn new(doors: &'a Arc<Doors<S>>) -> Self {
        Self {
            doors,
            roster: doors.roster(),
            cut: Ending::default(),
            changed: Arc::default(),
            worker: Crew::new(1),
            closers: Crew::new(CLOSING_THREADS),
            stop_pipe: None,
        }
    }

    /// Returns once `control` has ended the service or been lost. Either way, all is refused from then on.
    pub(crate) fn attend(mut self, link: &Channel, confinement: Confinement, news: Receiver<FromBroker>) {
        let served = link.send(&FromBroker::Ready(confinement), &[]).and_then(|()| self.serve(link, news));
        if served.is_err() {
            let fix = "try again; if it lasts, restart `outgate serve control`";
            withdraw_all(
                &self.roster,
                &Refusal::new(Reason::ControlLost, "this broker has lost control", fix),
            );
        }
        self.roster.hub.started.cancel();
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
        let _heartbeat = Heartbeat::start(&self.roster.hub, &self.worker)?;
        let roster = self.roster.clone();
        let seats = roster.seats();
        if seats.len() > 1 {
            tokio::task::spawn_blocking(move || seats.iter().for_each(|seat| drop(roster.service(seat))));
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
        for seat in ids.iter().filter_map(|id| self.roster.find(id)) {
            self.cut.add(seat.stop());
        }
    }

    fn obey(&mut self, order: ToBroker, descriptors: Vec<OwnedFd>) -> io::Result<()> {
        let roster = &self.roster;
        match order {
            ToBroker::Snapshot(_) => return Err(io::ErrorKind::InvalidData.into()),
            ToBroker::Alive => {}
            ToBroker::Serve => {
                self.stop_pipe = descriptors.into_iter().next().map(StopPipe::new);
                roster.hub.started.cancel();
            }
            ToBroker::Stop(ids) => self.stop(&ids),
            ToBroker::Resume(ids) => {
                for seat in ids.iter().filter_map(|id| roster.find(id)) {
                    seat.resume();
                }
            }
            ToBroker::Refuse(id, loss) => {
                roster.find(&id).map(|seat| seat.refuse_for_good(evidence_lost(&loss)));
            }
            ToBroker::Grants(id, grants) => {
                self.cut.add(roster.find(&id).map(|seat| seat.set_grants(grants)).unwrap_or_default());
            }
            ToBroker::ConfirmCut(ticket) => {
                confirm(&roster.hub, self.cut.remaining(), FromBroker::CutConfirmed(ticket))?;
            }
            ToBroker::Close(id) => self.close(id),
            ToBroker::Pins(digest, text) => roster.keep_pins(digest, text),
            ToBroker::Bind(id, address, secret) => roster.bind(&id, address, secret),
            ToBroker::Open(admission) => {
                let seat = roster.admit(*admission);
                // If its chain can't be made now, that is tried again for its first client.
                self.in_order(move |_, roster| {
                    _ = roster.service(&seat);
                    Ok(Ending::default())
                });
            }
            ToBroker::Reload(rules, switched) => self.in_order(move |doors, roster| {
                let sockets = rules.sockets.clone();
                let ending = roster.reload(*rules, switched)?;
                doors.open(sockets, descriptors).map(|()| ending)
            }),
            ToBroker::Switch(id, profile) => self.in_order(move |_, roster| {
                roster.find(&id).map_or(Ok(Ending::default()), |seat| roster.renew(&seat, Some(profile)))
            }),
            ToBroker::Renew(identity) => self.in_order(move |_, roster| {
                roster.certificates.replace(Some(identity));
                Ok(Ending::default())
            }),
            ToBroker::Rotate(secrets) => self.in_order(move |_, roster| {
                roster.vault.replace(secrets);
                Ok(Ending::default())
            }),
            ToBroker::Doors(id, kinds) => self.in_order(move |doors, roster| {
                roster.find(&id).map_or(Ok(()), |seat| doors.open_for(&seat, kinds, descriptors))?;
                Ok(Ending::default())
            }),
            ToBroker::Mark(id, step) => self.in_order(move |_, roster| {
                roster.find(&id).inspect(|seat| seat.mark(step));
                Ok(Ending::default())
            }),
            ToBroker::Confirm(ticket) => {
                let mut ending = self.cut.remaining();
                let changed = self.changed.clone();
                self.in_order(move |_, roster| {
                    ending.add(changed.lock().remaining());
                    confirm(&roster.hub, ending, FromBroker::Confirmed(ticket)).map(|()| Ending::default())
                });
            }
            ToBroker::End { grace, is_pause } => self.in_order(move |doors, roster| {
                doors.drain();
                let roster = roster.clone();
                thread::Builder::new().spawn(move || {
                    let _inside = roster.hub.runtime.enter();
                    end(&roster, grace, is_pause);
                })?;
                Ok(Ending::default())
            }),
        }
        Ok(())
    }

    /// Has the worker carry out an order, which returns the streams that it cut. If one fails, the broker is replaced.
    fn in_order(
        &self,
        order: impl FnOnce(&Arc<Doors<S>>, &Arc<Roster<S>>) -> io::Result<Ending> + Send + 'static,
    ) {
        let doors = self.doors.clone();
        let roster = self.roster.clone();
        let changed = self.changed.clone();
        self.worker.run(move || {
            let _inside = roster.hub.runtime.enter();
            match order(&doors, &roster) {
                Ok(ending) => changed.lock().add(ending),
                Err(error) => roster.hub.tell(FromBroker::Failed(error.to_string())),
            }
        });
    }

    fn close(&self, id: SandboxId) {
        let Some(seat) = self.roster.remove(&id) else { return };
        let ending = seat.refuse_for_good(closed());
        let roster = self.roster.clone();
        self.closers.run(move || {
            let _inside = roster.hub.runtime.enter();
            ending.wait(CUT_GRACE);
            let service = roster.service(&seat).map_err(|error| error.to_string());
            let end =
                service.and_then(|service| roster.hub.close(&[service.sandbox().life.clone()]).remove(0));
            roster.hub.tell(FromBroker::Closed(id, end));
        });
    }
}

/// Sends `answer` once the streams have ended. It waits on a thread of its own, so that the next order needn't.
fn confirm(hub: &Arc<Hub>, ending: Ending, answer: FromBroker) -> io::Result<()> {
    if ending.is_empty() {
        hub.tell(answer);
        return Ok(());
    }
    let hub = hub.clone();
    let wait = move || match ending.wait(MAX_CUT_TIME) {
        true => hub.tell(answer),
        false => hub.tell(FromBroker::Failed(format!("streams that were cut lasted {MAX_CUT_TIME:?}"))),
    };
    thread::Builder::new().spawn(wait).map(drop)
}

fn end<S: Service>(roster: &Roster<S>, grace: Duration, is_pause: bool) {
    let mut open = Ending::default();
    if !grace.is_zero() {
        *roster.hub.bar.write() = Some(shutting_down());
    }
    for seat in roster.seats() {
        match roster.service(&seat) {
            Ok(service) => open.add(service.sandbox().life.stakes.lock().all()),
            Err(error) => roster.hub.tell(FromBroker::Closed(seat.id.clone(), Err(error.to_string()))),
        }
    }
    open.wait(grace);
    // A sandbox that goes on afterwards has met an outage.
    withdraw_all(roster, &if is_pause { shutting_down() } else { closed() });
    roster.hub.tick();
    retire(roster);
    roster.hub.tell(FromBroker::Ended);
}

fn withdraw_all<S: Service>(roster: &Roster<S>, refusal: &Refusal) {
    *roster.hub.bar.write() = Some(refusal.clone());
    let mut ending = Ending::default();
    for life in roster.seats().iter().filter_map(|seat| seat.life()) {
        ending.add(life.withdraw(refusal.clone()));
    }
    ending.wait(CUT_GRACE);
}

/// Lets go of every chain, and tells `control` where each ends.
pub(crate) fn retire<S: Service>(roster: &Roster<S>) {
    let hub = &roster.hub;
    hub.is_retired.store(true, Relaxed);
    let mut lives = Vec::new();
    for seat in roster.seats() {
        seat.gone.cancel();
        // This waits for a chain that is being read.
        let _service = seat.service.lock();
        lives.extend(seat.life().cloned());
    }
    let mut heads = Vec::new();
    for (life, end) in lives.iter().zip(hub.close(&lives)) {
        match end {
            Ok(head) => heads.push((life.id.clone(), head)),
            Err(loss) => hub.tell(FromBroker::Lost(life.id.clone(), loss)),
        }
    }
    hub.report_heads(&heads);
}
