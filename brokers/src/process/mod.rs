//! The main loop of a broker's process. It takes `control`'s snapshot, confines itself, serves, and starts over
//! when `control` does.

mod control_handler;
mod flushing;
mod heartbeat;
mod shutdown_signal;
mod stop_pipe;

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver};

use outgate_fence::{Channel, Confinement, Needs};
use outgate_link::{FromBroker, PeerProcessLookup, Snapshot, ToBroker};
use outgate_net::Vault;
use outgate_trace::{Evidence, LogError};

use self::control_handler::ControlHandler;
use self::flushing::ChainFlusher;
use self::shutdown_signal::ShutdownSignal;
use crate::Service;
use crate::connection::local_users::LocalUsers;
use crate::listen::Listeners;
use crate::sandbox::state::ActiveSandboxes;
use crate::shared::BrokerShared;
use crate::table::SandboxTable;

const MAX_THREADS: usize = 4;

/// How a broker and `control` find each other.
pub enum ControlSource {
    /// `control` started this broker, and the next `control` will start another.
    Parent(Channel),
    /// `control` connects here, and again when it comes back. The broker never connects to it, so
    /// it needs no right to reach any Unix socket.
    Socket(UnixListener),
}

/// Serves as the broker `S`, until `control` ends it.
pub fn run<S: Service>(source: ControlSource) -> io::Result<()> {
    let shutdown_signal =
        matches!(source, ControlSource::Socket(_)).then(ShutdownSignal::prepare).transpose()?;
    let (mut link, listener) = match source {
        ControlSource::Parent(link) => (link, None),
        ControlSource::Socket(listener) => (listener.accept()?.0.into(), Some(listener)),
    };
    let (mut broker, mut messages) =
        Broker::<S>::start(&link).inspect_err(|error| report_failure(&link, error))?;
    let is_alone = shutdown_signal.map(ShutdownSignal::watch).transpose()?.unwrap_or_default();
    let runtime = broker.runtime.handle().clone();
    loop {
        let inside = runtime.enter();
        is_alone.store(false, Relaxed);
        tracing::info!(landlock = broker.confinement.landlock, "confined, and linked to control");
        ControlHandler::new(&broker.listeners, broker.session.flusher.clone()).run(
            &link,
            broker.confinement.clone(),
            messages,
        );
        is_alone.store(true, Relaxed);
        let Some(listener) = &listener else { break };
        (link, messages) = loop {
            let link = listener.accept()?.0.into();
            match broker.resume(&link) {
                Ok(messages) => break (link, messages),
                Err(error) => report_failure(&link, &error),
            }
        };
        drop(inside);
    }
    broker.runtime.shutdown_background();
    Ok(())
}

fn report_failure(link: &Channel, error: &io::Error) {
    link.send(&FromBroker::Failed(error.to_string()), &[]).or_log("could not tell control of a failure");
}

struct Broker<S: Service> {
    runtime: tokio::runtime::Runtime,
    listeners: Arc<Listeners<S>>,
    session: Session<S>,
    confinement: Confinement,
    /// Its confinement was made for this, and can't be changed.
    is_offline: bool,
}

impl<S: Service> Broker<S> {
    fn start(link: &Channel) -> io::Result<(Self, Receiver<FromBroker>)> {
        let (snapshot, mut sockets) = receive_snapshot(link)?;
        let process_lookup =
            sockets.pop_if(|_| snapshot.has_process_lookup).map(PeerProcessLookup::new).transpose()?;
        // A broker that binds its own sockets is a sidecar, whose sandbox is another user by design.
        let tells_users =
            snapshot.is_for_one_user && !sockets.is_empty() && S::SPEC.sends_credential.is_some();
        let local_users = tells_users.then(LocalUsers::open);
        let bound = snapshot.rules.sockets.clone();
        if sockets.is_empty() {
            sockets = bound.iter().map(|socket| socket.bind()).collect::<io::Result<_>>()?;
        }
        let threads = std::thread::available_parallelism().map_or(1, |cores| cores.get().min(MAX_THREADS));
        let folders = [Evidence::new(&snapshot.state).folder(S::SPEC.role)]
            .into_iter()
            .chain(snapshot.folder.clone())
            .collect();
        let is_offline = snapshot.is_offline;
        let confinement = outgate_fence::confine(&Needs {
            folders,
            dials: S::SPEC.dials && !is_offline,
            max_memory: S::SPEC.max_memory,
        })?;

        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(threads)
            .max_blocking_threads(64)
            .enable_all()
            .build()?;
        let inside = runtime.enter();
        let (session, messages) = Session::open(snapshot, Arc::default())?;
        let listeners = Listeners::new(session.table.clone(), process_lookup, local_users);
        listeners.open(bound, sockets)?;
        drop(inside);
        Ok((Self { runtime, listeners, session, confinement, is_offline }, messages))
    }

    /// Starts over from the trace, under the snapshot of a `control` that has come back.
    fn resume(&mut self, link: &Channel) -> io::Result<Receiver<FromBroker>> {
        let (snapshot, _) = receive_snapshot(link)?;
        if snapshot.rules.sockets != self.listeners.bound() {
            return Err(io::Error::other("[listen] has changed; restart this broker"));
        }
        if snapshot.is_offline != self.is_offline {
            return Err(io::Error::other("the offline setting or dns.mode has changed; restart this broker"));
        }
        control_handler::retire(&self.session.table, &self.session.flusher);
        let (session, messages) = Session::open(snapshot, self.session.table.vault.clone())?;
        self.listeners.replace(session.table.clone());
        self.session = session;
        Ok(messages)
    }
}

fn receive_snapshot(link: &Channel) -> io::Result<(Snapshot, Vec<OwnedFd>)> {
    match link.receive()? {
        (ToBroker::Snapshot(snapshot), sockets) => Ok((*snapshot, sockets)),
        _ => Err(io::Error::other("control sent no snapshot")),
    }
}

/// What a broker has for as long as its link to one `control` lasts.
struct Session<S: Service> {
    table: Arc<SandboxTable<S>>,
    flusher: Arc<ChainFlusher>,
}

impl<S: Service> Session<S> {
    /// Also returns the messages for `control`.
    fn open(snapshot: Snapshot, vault: Arc<Vault>) -> io::Result<(Self, Receiver<FromBroker>)> {
        let (outbox, messages) = mpsc::channel();
        let shared = Arc::new(BrokerShared::new(S::SPEC, Evidence::new(&snapshot.state), outbox));
        let active = Arc::<ActiveSandboxes>::default();
        let flusher = Arc::new(ChainFlusher::new(shared.clone(), active.clone())?);
        let table = SandboxTable::open(snapshot, shared, active, vault)?;
        Ok((Self { table, flusher }, messages))
    }
}
