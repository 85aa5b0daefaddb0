//! The main loop of a broker's process. It takes `control`'s snapshot, confines itself, serves, and starts over
//! when `control` does.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver};

use outgate_fence::{Channel, Confinement, Needs};
use outgate_trace::{Evidence, Role};

use crate::broker_shared::BrokerShared;
use crate::control_handler::ControlHandler;
use crate::link::{FromBroker, Snapshot, ToBroker};
use crate::listen::Listeners;
use crate::local_users::LocalUsers;
use crate::process_lookup::PeerProcessLookup;
use crate::sandbox_table::SandboxTable;
use crate::shutdown_signal::ShutdownSignal;
use crate::{Service, Vault};

const MAX_THREADS: usize = 4;

/// How a broker and `control` find each other.
pub enum ControlSource {
    /// `control` started this broker, and the next `control` will start another.
    Parent(Channel),
    /// `control` connects here, and again when it comes back. The broker never connects to it, so
    /// it needs no right to reach any Unix socket.
    Socket(UnixListener),
}

pub fn run<S: Service>(source: ControlSource) -> io::Result<()> {
    let shutdown_signal =
        matches!(source, ControlSource::Socket(_)).then(ShutdownSignal::prepare).transpose()?;
    let (mut link, listener) = match source {
        ControlSource::Parent(link) => (link, None),
        ControlSource::Socket(listener) => (listener.accept()?.0.into(), Some(listener)),
    };
    let (broker, mut news) = Broker::<S>::start(&link).inspect_err(|error| report_failure(&link, error))?;
    let is_alone = shutdown_signal.map(ShutdownSignal::watch).transpose()?.unwrap_or_default();
    loop {
        let inside = broker.runtime.enter();
        is_alone.store(false, Relaxed);
        ControlHandler::new(&broker.listeners).attend(&link, broker.confinement.clone(), news);
        is_alone.store(true, Relaxed);
        let Some(listener) = &listener else { break };
        (link, news) = loop {
            let link = listener.accept()?.0.into();
            match broker.resume(&link) {
                Ok(news) => break (link, news),
                Err(error) => report_failure(&link, &error),
            }
        };
        drop(inside);
    }
    broker.runtime.shutdown_background();
    Ok(())
}

fn report_failure(link: &Channel, error: &io::Error) {
    // If `control` has gone, there is nobody to tell.
    _ = link.send(&FromBroker::Failed(error.to_string()), &[]);
}

struct Broker<S: Service> {
    runtime: tokio::runtime::Runtime,
    listeners: Arc<Listeners<S>>,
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
        let tells_users = snapshot.is_for_one_user
            && !sockets.is_empty()
            && matches!(S::ROLE, Role::FetchBroker | Role::PkgBroker);
        let local_users = tells_users.then(LocalUsers::open);
        let bound = snapshot.rules.sockets.clone();
        if sockets.is_empty() {
            sockets = bound.iter().map(|socket| socket.bind()).collect::<io::Result<_>>()?;
        }
        let threads = std::thread::available_parallelism().map_or(1, |cores| cores.get().min(MAX_THREADS));
        let folders = [Evidence::new(&snapshot.state).folder(S::ROLE)]
            .into_iter()
            .chain(snapshot.folder.clone())
            .collect();
        let is_offline = snapshot.is_offline;
        let confinement = outgate_fence::confine(&Needs {
            folders,
            dials: S::DIALS && !is_offline,
            max_memory: S::MAX_MEMORY,
        })?;

        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(threads)
            .max_blocking_threads(64)
            .enable_all()
            .build()?;
        let inside = runtime.enter();
        let (sandbox_table, news) = open(snapshot, Arc::default())?;
        let listeners = Listeners::new(sandbox_table, process_lookup, local_users);
        listeners.open(bound, sockets)?;
        drop(inside);
        Ok((Self { runtime, listeners, confinement, is_offline }, news))
    }

    /// Starts over from the trace, under the snapshot of a `control` that has come back.
    fn resume(&self, link: &Channel) -> io::Result<Receiver<FromBroker>> {
        let (snapshot, _) = receive_snapshot(link)?;
        if snapshot.rules.sockets != self.listeners.bound() {
            return Err(io::Error::other("[listen] has changed; restart this broker"));
        }
        if snapshot.is_offline != self.is_offline {
            return Err(io::Error::other("the offline setting or dns.mode has changed; restart this broker"));
        }
        let old = self.listeners.sandbox_table();
        crate::control_handler::retire(&old);
        let (sandbox_table, news) = open(snapshot, old.vault.clone())?;
        self.listeners.replace(sandbox_table);
        Ok(news)
    }
}

fn receive_snapshot(link: &Channel) -> io::Result<(Snapshot, Vec<OwnedFd>)> {
    match link.receive()? {
        (ToBroker::Snapshot(snapshot), sockets) => Ok((*snapshot, sockets)),
        _ => Err(io::Error::other("control sent no snapshot")),
    }
}

fn open<S: Service>(
    snapshot: Snapshot,
    vault: Arc<Vault>,
) -> io::Result<(Arc<SandboxTable<S>>, Receiver<FromBroker>)> {
    let (outbox, news) = mpsc::channel();
    let broker_shared = Arc::new(BrokerShared::new(S::ROLE, Evidence::new(&snapshot.state), outbox)?);
    Ok((SandboxTable::open(snapshot, broker_shared, vault)?, news))
}
