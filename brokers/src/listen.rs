//! Accepts connections and datagrams, and hands each to its sandbox within that one's limits.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use outgate_fence::{Socket, receive_visit};
use outgate_policy::Refusal;
use outgate_trace::{Entry, Role};
use parking_lot::{Mutex, RwLock};
use tokio::io::{AsyncWriteExt, Interest};
use tokio::net::{TcpListener, TcpStream, UdpSocket, UnixDatagram};

use crate::concurrency_limit::ConcurrencyLimit;
use crate::connection_context::ConnectionContext;
use crate::floods::{Floods, REVIEW_INTERVAL, flooding};
use crate::handshake::TokenHandshake;
use crate::ledger::trace_failed;
use crate::local_users::LocalUsers;
use crate::process_lookup::PeerProcessLookup;
use crate::sandbox_entry::SandboxEntry;
use crate::sandbox_state::{SandboxState, Tenancy};
use crate::sandbox_table::SandboxTable;
use crate::{Client, Datagram, Service, claim, datagrams};

/// Out of descriptors, most likely. Connections wait in the backlog until some are closed.
const ACCEPT_RETRY: Duration = Duration::from_millis(50);
/// How many connections that were refused may be closing gently at once.
const MAX_TURNED_AWAY: usize = 64;
const MAX_DATAGRAM: usize = u16::MAX as usize;
const PACKETS_AT_ONCE: usize = 32;

/// It is sent once the kernel has its event.
struct Reply {
    bytes: Vec<u8>,
    asked: Vec<u8>,
    peer: SocketAddr,
    sandbox_state: Arc<SandboxState>,
}

type Owner<S> = Option<Arc<SandboxEntry<S>>>;

pub(crate) struct Listeners<S: Service> {
    /// It is replaced when `control` comes back.
    sandbox_table: RwLock<Arc<SandboxTable<S>>>,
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
        sandbox_table: Arc<SandboxTable<S>>,
        process_lookup: Option<PeerProcessLookup>,
        local_users: Option<LocalUsers>,
    ) -> Arc<Self> {
        Arc::new(Self {
            sandbox_table: RwLock::new(sandbox_table),
            process_lookup,
            local_users,
            handshake: TokenHandshake::default(),
            turned_away: ConcurrencyLimit::default(),
            bound: Mutex::default(),
            datagram_sockets: Mutex::default(),
        })
    }

    pub(crate) fn sandbox_table(&self) -> Arc<SandboxTable<S>> {
        self.sandbox_table.read().clone()
    }

    /// The same, once `control` has said that clients may be served.
    async fn serving_sandbox_table(&self) -> Arc<SandboxTable<S>> {
        let sandbox_table = self.sandbox_table();
        if !sandbox_table.broker_shared.started.is_cancelled() {
            Box::pin(sandbox_table.broker_shared.started.cancelled()).await;
        }
        sandbox_table
    }

    pub(crate) fn replace(&self, sandbox_table: Arc<SandboxTable<S>>) {
        *self.sandbox_table.write() = sandbox_table;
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
        sandbox_entry: &Arc<SandboxEntry<S>>,
        kinds: Vec<Socket>,
        sockets: Vec<OwnedFd>,
    ) -> io::Result<()> {
        for (kind, socket) in kinds.into_iter().zip(sockets) {
            tokio::spawn(sandbox_entry.gone.clone().run_until_cancelled_owned(self.clone().serve(
                kind,
                socket,
                Some(sandbox_entry.clone()),
            )?));
        }
        Ok(())
    }

    /// With no `owner`, each client is known by its address.
    fn serve(
        self: Arc<Self>,
        kind: Socket,
        socket: OwnedFd,
        owner: Owner<S>,
    ) -> io::Result<BoxFuture<'static, ()>> {
        rustix::io::ioctl_fionbio(&socket, true)?;
        Ok(match kind {
            Socket::Tcp(_) | Socket::Forwarded(_) => {
                // Each connection inherits it.
                rustix::net::sockopt::set_tcp_nodelay(&socket, true)?;
                Box::pin(self.accept(TcpListener::from_std(socket.into())?, owner))
            }
            Socket::Udp(_) | Socket::Rejections(_) => {
                Box::pin(self.receive(Arc::new(UdpSocket::from_std(socket.into())?), kind, owner))
            }
            Socket::Visits => Box::pin(self.accept_visits(UnixDatagram::from_std(socket.into())?, owner)),
        })
    }

    async fn accept(self: Arc<Self>, listener: TcpListener, owner: Owner<S>) {
        loop {
            match listener.accept().await {
                Ok((stream, peer)) => {
                    drop(tokio::spawn(self.clone().admit(stream, peer, None, owner.clone())))
                }
                Err(_) => tokio::time::sleep(ACCEPT_RETRY).await,
            }
        }
    }

    /// The sandbox's server stands in the client's place, since what it sends is what leaves.
    async fn accept_visits(self: Arc<Self>, socket: UnixDatagram, owner: Owner<S>) {
        let next = async || {
            let visit = socket.async_io(Interest::READABLE, || receive_visit(socket.as_fd())).await?;
            let peer = visit.server.peer_addr()?;
            let visitor = Box::new(TcpStream::from_std(visit.visitor)?);
            io::Result::Ok((TcpStream::from_std(visit.server)?, peer, visitor))
        };
        loop {
            match next().await {
                Ok((server, peer, visitor)) => {
                    drop(tokio::spawn(self.clone().admit(server, peer, Some(visitor), owner.clone())))
                }
                Err(_) => tokio::time::sleep(ACCEPT_RETRY).await,
            }
        }
    }

    async fn admit(
        self: Arc<Self>,
        stream: TcpStream,
        peer: SocketAddr,
        visitor: Option<Box<TcpStream>>,
        owner: Owner<S>,
    ) -> Option<()> {
        let sandbox_table = self.serving_sandbox_table().await;
        let address = peer.ip().to_canonical();
        let (mut sandbox_entry, mut client) =
            (owner.unwrap_or_else(|| sandbox_table.at(address)), Client::new(stream).ok()?);
        client.visitor = visitor;
        if sandbox_entry.kind == Tenancy::UnknownClients && S::ROLE != Role::DnsResolver {
            client.origin().hold(self.turned_away.take(MAX_TURNED_AWAY));
            // Boxed, so that a connection that needs none of this keeps no room for it.
            (sandbox_entry, client) =
                Box::pin(self.handshake.identify(&sandbox_table, client, address)).await?;
        }
        let service = match sandbox_table.service(&sandbox_entry) {
            Ok(service) => service,
            Err(error) => return Box::pin(self.turn_away(client, &trace_failed(error))).await,
        };
        let (sandbox, origin) = (service.sandbox().clone(), client.origin());
        let slot = sandbox.connection_slot();
        let process_lookup = self.process_lookup.as_ref().filter(|_| slot.is_ok());
        let process = process_lookup
            .and_then(|process_lookup| process_lookup.ask((Socket::Tcp(peer), client.local_address())));
        // A connection that comes after a withdrawal is served, so that it can be told why it is refused.
        let caller =
            ConnectionContext::new(address, process, Some(origin.clone()), &sandbox.sandbox_state.cut());
        let from = SocketAddr::new(address, peer.port());
        if let Some(user) =
            self.local_users.as_ref().and_then(|users| users.other_user(from, client.local_address()))
        {
            caller.set_other_user(user);
        }
        match slot {
            Ok(slot) => origin.hold(Some(slot)),
            Err(refusal) => {
                let refusal = caller.attend_now(|| sandbox.refuse_connection(String::new(), refusal));
                return Box::pin(self.turn_away(client, &refusal)).await;
            }
        }
        let serve = async {
            if S::ROLE == claim::ROLE
                && sandbox_entry.kind == Tenancy::OneOfMany
                && client.first_byte(&sandbox).await? == claim::CLAIM_MARK
            {
                return Box::pin(claim::answer(&sandbox_table, &sandbox, client, address)).await;
            }
            tokio::select! {
                biased;
                () = Box::pin(service.serve(client)) => {}
                // A moment late, so that a service that knows what was being waited for speaks first.
                () = origin.idle_for(sandbox.limits().idle_timeout + Duration::from_secs(1)) => {
                    sandbox.refuse_connection(String::new(), sandbox.idle());
                }
            }
            Some(())
        };
        caller.attend(std::pin::pin!(serve)).await?
    }

    async fn turn_away(&self, mut client: Client, refusal: &Refusal) -> Option<()> {
        client.origin().hold(self.turned_away.take(MAX_TURNED_AWAY));
        (S::ROLE != Role::DnsResolver).then_some(())?;
        client.write_all(&crate::http::raw_refusal(refusal)).await.ok()
    }

    /// With no task unless a packet goes upstream: a flood waits in the kernel's bounded queue.
    async fn receive(self: Arc<Self>, socket: Arc<UdpSocket>, local: Socket, owner: Owner<S>) {
        let (mut packet, mut replies) = (vec![0; MAX_DATAGRAM], Vec::new());
        let is_shared =
            owner.is_none() && matches!(local, Socket::Udp(_)) && self.sandbox_table().serves_many();
        let mut floods = is_shared.then(|| Floods::new(socket.as_fd()));
        loop {
            if let Some(floods) = floods.as_mut().filter(|floods| floods.needs_review()) {
                floods.review(socket.as_fd(), |address| self.sandbox_table().at(address).id.clone());
                if tokio::time::timeout(REVIEW_INTERVAL, socket.readable()).await.is_err() {
                    continue;
                }
            }
            if socket.readable().await.is_err() {
                return;
            }
            self.serving_sandbox_table().await;
            self.take_packets((&socket, local), &owner, &mut floods, &mut packet, &mut replies);
            let recorded = replies.drain(..).filter_map(|Reply { bytes, asked, peer, sandbox_state }| {
                // The first of a sandbox's writes the events of them all. After a failure none waits, so asking
                // again gets the refusal.
                if sandbox_state.catch_up_on_packets().is_ok() {
                    return Some((bytes, peer));
                }
                match self.answer((&self.sandbox_table(), &owner), &asked, (peer, local))? {
                    (Datagram::Now(again), ..) => Some((again?, peer)),
                    _ => None,
                }
            });
            datagrams::send_all(&socket, &Vec::from_iter(recorded)).await;
            tokio::task::coop::consume_budget().await;
        }
    }

    /// Reading and recording are one step under the lock, so that `drain` can wait them out.
    fn take_packets(
        &self,
        (socket, local): (&Arc<UdpSocket>, Socket),
        owner: &Owner<S>,
        floods: &mut Option<Floods>,
        packet: &mut [u8],
        replies: &mut Vec<Reply>,
    ) {
        let sandbox_table = self.sandbox_table.read();
        for _ in 0..PACKETS_AT_ONCE {
            let Ok((length, peer)) = socket.try_recv_from(packet) else {
                return floods.iter_mut().for_each(Floods::note_empty_queue);
            };
            let sender = peer.ip().to_canonical();
            if floods.as_mut().is_some_and(|floods| {
                floods.note_packet(socket.as_fd(), sender, || sandbox_table.at(sender).id.clone())
            }) && let Ok(service) = sandbox_table.service(&sandbox_table.at(sender))
            {
                service
                    .sandbox()
                    .refuse(Entry::new("dns.flood", "").with("client", sender.to_string()), flooding());
            }
            match self.answer((&sandbox_table, owner), &packet[..length], (peer, local)) {
                Some((Datagram::Now(Some(bytes)), _, sandbox_state)) => {
                    replies.push(Reply { bytes, asked: packet[..length].to_vec(), peer, sandbox_state })
                }
                Some((Datagram::Later(reply), caller, _)) => {
                    let socket = socket.clone();
                    tokio::spawn(
                        caller.attend(async move { socket.send_to(&reply.await?, peer).await.ok() }),
                    );
                }
                _ => {}
            }
        }
    }

    fn answer(
        &self,
        (sandbox_table, owner): (&SandboxTable<S>, &Owner<S>),
        packet: &[u8],
        (peer, local): (SocketAddr, Socket),
    ) -> Option<(Datagram, ConnectionContext, Arc<SandboxState>)> {
        let address = peer.ip().to_canonical();
        let service =
            sandbox_table.service(&owner.clone().unwrap_or_else(|| sandbox_table.at(address))).ok()?;
        if let Socket::Rejections(kind) = local {
            service.note_rejection(kind.read(packet, address)?);
            return None;
        }
        let process = self
            .process_lookup
            .as_ref()
            .and_then(|process_lookup| process_lookup.ask((Socket::Udp(peer), local.address()?)));
        let sandbox_state = service.sandbox().sandbox_state.clone();
        let caller = ConnectionContext::new(address, process, None, &sandbox_state.cut());
        Some((caller.attend_now(|| service.answer_datagram(packet)), caller, sandbox_state))
    }

    /// Records the packets that sandboxes sent in their last moment, without waiting for an answer.
    pub(crate) fn drain(&self) {
        const MAX_QUEUED: usize = 10_000;
        let (sandbox_table, mut packet) = (self.sandbox_table.write(), vec![0; MAX_DATAGRAM]);
        for (socket, local) in self.datagram_sockets.lock().iter() {
            for _ in 0..MAX_QUEUED {
                let Ok((length, peer)) = socket.recv_from(&mut packet) else { break };
                self.answer((&sandbox_table, &None), &packet[..length], (peer, *local));
            }
        }
    }
}
