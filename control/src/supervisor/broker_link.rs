//! The connection to one broker process. Its own two threads write and read it, so neither a stop nor the
//! heartbeat waits for `control`'s loop.

use std::os::fd::{AsFd, OwnedFd};
use std::process::Child;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::Duration;
use std::{io, thread};

use outgate_fence::Channel;
use outgate_link::{FromBroker, HEARTBEAT_INTERVAL, MAX_SILENT_SECONDS, ToBroker};
use outgate_trace::Role;
use parking_lot::{Condvar, Mutex};

use crate::supervisor::LoopEvent;

/// Of a broker's message. The longest is a question about a push or a package.
const MAX_MESSAGE_BYTES: u32 = 256 << 10;
/// A broker that starts reads every pins file before it says anything.
const MAX_STARTING_SECONDS: u32 = 300;
/// How many of a broker's messages may wait for the loop.
const MAX_BACKLOG: usize = 16_384;

pub(crate) struct Link {
    role: Role,
    channel: Channel,
    outbox: Sender<Outgoing>,
    /// `None` for a broker that something else starts.
    child: Option<Mutex<Child>>,
    pub(crate) pid: Option<u32>,
    /// The broker's end of its [pipe for stops](crate::stop_pipe), until it has been sent.
    stop_pipe: Mutex<Option<OwnedFd>>,
    status: Mutex<LinkStatus>,
    changed: Condvar,
}

type Outgoing = (Arc<ToBroker>, Vec<Arc<OwnedFd>>);

#[derive(Default)]
struct LinkStatus {
    /// Whether it has been told to serve clients.
    has_served: bool,
    is_lost: bool,
    /// It went silent and could not be killed, so nothing says that its streams have ended.
    is_hung: bool,
    is_flush_overdue: bool,
    confirmed_cuts: Vec<u64>,
    backlog: usize,
}

impl Link {
    /// The broker's messages, and then its loss, arrive as loop events. `was_hung` is how the last link to it ended.
    pub(crate) fn open(
        role: Role,
        channel: Channel,
        child: Option<Child>,
        stop_pipe: Option<OwnedFd>,
        was_hung: bool,
        loop_events: Sender<LoopEvent>,
    ) -> io::Result<Arc<Self>> {
        let (outbox, queue) = mpsc::channel();
        let writing = channel.try_clone();
        let link = Arc::new(Self {
            role,
            channel,
            outbox,
            pid: child.as_ref().map(Child::id),
            stop_pipe: Mutex::new(stop_pipe),
            child: child.map(Mutex::new),
            status: Mutex::new(LinkStatus { is_hung: was_hung, ..LinkStatus::default() }),
            changed: Condvar::new(),
        });
        let reader = link.clone();
        writing
            .and_then(|writing| thread::Builder::new().spawn(move || write(&writing, &queue)))
            .and_then(|_| thread::Builder::new().spawn(move || reader.read(&loop_events)))
            .inspect_err(|_| _ = link.end())?;
        Ok(link)
    }

    /// Never waits.
    pub(crate) fn send(&self, message: impl Into<Arc<ToBroker>>, descriptors: Vec<Arc<OwnedFd>>) {
        _ = self.outbox.send((message.into(), descriptors));
    }

    /// The reader then ends, which is how every loss is noticed.
    pub(crate) fn disconnect(&self) {
        _ = self.channel.stream().shutdown(std::net::Shutdown::Both);
    }

    /// Makes sure that the process is gone, and says how it ended.
    pub(crate) fn end(&self) -> String {
        self.disconnect();
        let mut child = self.child.as_ref().map(Mutex::lock);
        let killed = child.as_mut().map(|child| child.kill());
        // A killed process sends nothing more, however long the kernel takes to remove it.
        self.change(|status| status.is_lost = true);
        let status =
            child.as_mut().zip(killed).and_then(|(child, killed)| killed.and_then(|()| child.wait()).ok());
        status.map_or("the link was lost".to_owned(), |status| status.to_string())
    }

    pub(crate) fn is_hung(&self) -> bool {
        self.status.lock().is_hung
    }

    pub(crate) fn is_flush_overdue(&self) -> bool {
        self.status.lock().is_flush_overdue
    }

    /// The loop has taken one of its messages.
    pub(crate) fn handled(&self) {
        self.change(|status| status.backlog = status.backlog.saturating_sub(1));
    }

    /// Asks the broker to confirm a cut. Returns whether there is an answer to wait for: one that has served no
    /// client has no streams, and reads the cut before its `Serve`.
    pub(crate) fn ask_to_confirm_cut(&self, ticket: u64) -> bool {
        let has_served = self.status.lock().has_served;
        if has_served {
            self.send(ToBroker::ConfirmCut(ticket), Vec::new());
        }
        has_served
    }

    /// Returns once the broker has confirmed the cut, or has been lost.
    pub(crate) fn await_cut(&self, ticket: u64) {
        let mut status = self.status.lock();
        self.changed
            .wait_while(&mut status, |status| !status.is_lost && !status.confirmed_cuts.contains(&ticket));
        status.confirmed_cuts.retain(|confirmed| *confirmed != ticket);
    }

    fn change(&self, change: impl FnOnce(&mut LinkStatus)) {
        change(&mut self.status.lock());
        self.changed.notify_all();
    }

    fn read(&self, loop_events: &Sender<LoopEvent>) {
        let error = loop {
            if let Err(error) = self.read_one(loop_events) {
                break error;
            }
        };
        let is_silent = matches!(error.kind(), io::ErrorKind::TimedOut | io::ErrorKind::WouldBlock);
        // A link that the other end closed has no process behind it, or one that refuses everything.
        let has_failed = error.kind() == io::ErrorKind::Other && self.status.lock().has_served;
        self.change(|status| status.is_hung = self.child.is_none() && (is_silent || has_failed));
        let status = self.end();
        let status = if is_silent { "it hung, and stopped answering".to_owned() } else { status };
        _ = loop_events.send(LoopEvent::Lost(self.role, status));
    }

    fn read_one(&self, loop_events: &Sender<LoopEvent>) -> io::Result<()> {
        let has_served = self.status.lock().has_served;
        self.channel.await_message(if has_served { MAX_SILENT_SECONDS } else { MAX_STARTING_SECONDS })?;
        let message = self.channel.receive_within(MAX_MESSAGE_BYTES)?;
        match message {
            FromBroker::Alive { is_flush_overdue } => {
                self.status.lock().is_flush_overdue = is_flush_overdue;
                return Ok(());
            }
            FromBroker::CutConfirmed(ticket) => {
                self.change(|status| {
                    status.confirmed_cuts.truncate(MAX_BACKLOG);
                    status.confirmed_cuts.push(ticket);
                });
                return Ok(());
            }
            FromBroker::Ready(_) if has_served => return Err(io::ErrorKind::InvalidData.into()),
            FromBroker::Ready(_) => {
                // For a broker that hangs in the middle of a message.
                self.channel
                    .stream()
                    .set_read_timeout(Some(Duration::from_secs(MAX_SILENT_SECONDS.into())))?;
                self.change(|status| {
                    status.has_served = true;
                    status.is_hung = false;
                    self.send(ToBroker::Serve, Vec::from_iter(self.stop_pipe.lock().take().map(Arc::new)));
                });
            }
            _ => {}
        }
        let has_failed = matches!(message, FromBroker::Failed(_));
        let mut status = self.status.lock();
        self.changed.wait_while(&mut status, |status| status.backlog >= MAX_BACKLOG && !status.is_lost);
        status.backlog += 1;
        drop(status);
        loop_events.send(LoopEvent::Broker(self.role, message)).map_err(|_| io::ErrorKind::BrokenPipe)?;
        if has_failed { Err(io::ErrorKind::Other.into()) } else { Ok(()) }
    }
}

fn write(channel: &Channel, queue: &Receiver<Outgoing>) {
    // The snapshot must be first, so no heartbeat goes before it.
    let mut next = queue.recv().map_err(RecvTimeoutError::from);
    loop {
        let sent = match next {
            Ok((message, descriptors)) => {
                channel.send(&*message, &Vec::from_iter(descriptors.iter().map(AsFd::as_fd)))
            }
            Err(RecvTimeoutError::Timeout) => channel.send(&ToBroker::Alive, &[]),
            Err(RecvTimeoutError::Disconnected) => return,
        };
        if sent.is_err() {
            _ = channel.stream().shutdown(std::net::Shutdown::Both);
            return;
        }
        next = queue.recv_timeout(HEARTBEAT_INTERVAL);
    }
}
