//! A broker's listening sockets.

mod claim;
mod connections;
mod datagrams;
mod floods;
mod handshake;

use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use outgate_fence::Socket;
use outgate_link::{PeerProcessLookup, Process};
use parking_lot::{Mutex, RwLock};
use tokio::net::{TcpListener, UdpSocket, UnixDatagram};

use self::handshake::TokenHandshake;
use crate::Service;
use crate::concurrency_limit::ConcurrencyLimit;
use crate::connection::local_users::LocalUsers;
use crate::table::SandboxTable;
use crate::table::entry::SandboxEntry;

/// The attached sandbox that a socket belongs to. With none, each client is known by its address.
pub(crate) type Owner<S> = Option<Arc<SandboxEntry<S>>>;

/// The sockets on which a broker accepts connections and datagrams. They outlast a restart of `control`.
pub(crate) struct Listeners<S: Service> {
    /// It is replaced when `control` comes back.
    table: RwLock<Arc<SandboxTable<S>>>,
    process_lookup: Option<PeerProcessLookup>,
    /// Under `up --sandbox`, in a broker that can hold a credential.
    local_users: Option<LocalUsers>,
    handshake: TokenHandshake,
    turned_away: ConcurrencyLimit,
    bound: Mutex<Vec<Socket>>,
    datagram_sockets: Mutex<Vec<(std::net::UdpSocket, Socket)>>,
}

impl<S: Service> Listeners<S> {
    pub(crate) fn new(
        table: Arc<SandboxTable<S>>,
        process_lookup: Option<PeerProcessLookup>,
        local_users: Option<LocalUsers>,
    ) -> Arc<Self> {
        Arc::new(Self {
            table: RwLock::new(table),
            process_lookup,
            local_users,
            handshake: TokenHandshake::default(),
            turned_away: ConcurrencyLimit::default(),
            bound: Mutex::default(),
            datagram_sockets: Mutex::default(),
        })
    }

    pub(crate) fn table(&self) -> Arc<SandboxTable<S>> {
        self.table.read().clone()
    }

    /// The same, once `control` has said that clients may be served.
    async fn serving_table(&self) -> Arc<SandboxTable<S>> {
        let table = self.table();
        if !table.shared.started.is_cancelled() {
            Box::pin(table.shared.started.cancelled()).await;
        }
        table
    }

    /// The process that has the socket `client`, under `--processes`.
    fn process_behind(&self, client: Socket, server: SocketAddr) -> Option<Process> {
        let lookup = self.process_lookup.as_ref()?;
        tokio::task::block_in_place(|| lookup.ask(client, server))
    }

    pub(crate) fn replace(&self, table: Arc<SandboxTable<S>>) {
        *self.table.write() = table;
    }

    pub(crate) fn bound(&self) -> Vec<Socket> {
        self.bound.lock().clone()
    }

    /// Sockets are only ever added, at the end of the list.
    pub(crate) fn open(self: &Arc<Self>, kinds: Vec<Socket>, sockets: Vec<OwnedFd>) -> io::Result<()> {
        let mut bound = self.bound.lock();
        for (kind, socket) in kinds.into_iter().zip(sockets).skip(bound.len()) {
            if matches!(kind, Socket::Udp(_) | Socket::Rejections(_)) {
                self.datagram_sockets.lock().push((socket.try_clone()?.into(), kind));
            }
            tokio::spawn(self.clone().serve(kind, socket, None)?);
            bound.push(kind);
        }
        Ok(())
    }

    /// For as long as that sandbox is open.
    pub(crate) fn open_for(
        self: &Arc<Self>,
        entry: &Arc<SandboxEntry<S>>,
        kinds: Vec<Socket>,
        sockets: Vec<OwnedFd>,
    ) -> io::Result<()> {
        for (kind, socket) in kinds.into_iter().zip(sockets) {
            tokio::spawn(entry.gone.clone().run_until_cancelled_owned(self.clone().serve(
                kind,
                socket,
                Some(entry.clone()),
            )?));
        }
        Ok(())
    }

    fn serve(
        self: Arc<Self>,
        kind: Socket,
        socket: OwnedFd,
        owner: Owner<S>,
    ) -> io::Result<BoxFuture<'static, ()>> {
        rustix::io::ioctl_fionbio(&socket, true)?;
        Ok(match kind {
            Socket::Tcp(_) | Socket::Tls(_) | Socket::Forwarded(_) => {
                // Each connection inherits it.
                rustix::net::sockopt::set_tcp_nodelay(&socket, true)?;
                Box::pin(self.accept(
                    TcpListener::from_std(socket.into())?,
                    matches!(kind, Socket::Tls(_)),
                    owner,
                ))
            }
            Socket::Udp(_) | Socket::Rejections(_) => {
                Box::pin(self.receive(Arc::new(UdpSocket::from_std(socket.into())?), kind, owner))
            }
            Socket::Visits => Box::pin(self.accept_visits(UnixDatagram::from_std(socket.into())?, owner)),
        })
    }
}
