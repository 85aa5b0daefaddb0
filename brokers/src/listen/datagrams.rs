//! Receives datagrams, hands each to its sandbox, and sends the replies in batches.

use std::io::IoSlice;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;

use outgate_fence::Socket;
use outgate_trace::LogError;
use rustix::net::{MMsgHdr, SendAncillaryBuffer, SendFlags, SocketAddrAny, sendmmsg};
use tokio::net::UdpSocket;

use super::floods::{Floods, REVIEW_INTERVAL};
use super::{Listeners, Owner};
use crate::connection::context::Peer;
use crate::sandbox::state::SandboxState;
use crate::table::SandboxTable;
use crate::{ConnectionContext, Datagram, Service};

const MAX_DATAGRAM: usize = u16::MAX as usize;
const PACKETS_AT_ONCE: usize = 32;

/// A reply that is sent once the kernel has its event.
struct Reply {
    bytes: Vec<u8>,
    asked: Vec<u8>,
    peer: SocketAddr,
    state: Arc<SandboxState>,
}

/// A socket that receives datagrams, and whose they are.
struct DatagramSocket<S> {
    socket: Arc<UdpSocket>,
    kind: Socket,
    owner: Owner<S>,
    /// `None` unless several sandboxes share the socket.
    floods: Option<Floods>,
}

/// A packet that a service has been given.
struct Handled {
    reply: Datagram,
    context: ConnectionContext,
    state: Arc<SandboxState>,
}

impl<S: Service> Listeners<S> {
    /// Serves a socket with no task for a packet, unless that goes upstream. A flood waits in the kernel's bounded queue.
    pub(super) async fn receive(self: Arc<Self>, socket: Arc<UdpSocket>, kind: Socket, owner: Owner<S>) {
        let is_shared = owner.is_none() && matches!(kind, Socket::Udp(_)) && self.table().serves_many();
        let floods = is_shared.then(|| Floods::new(socket.as_fd()));
        let mut source = DatagramSocket { socket: socket.clone(), kind, owner, floods };
        let mut buffer = vec![0; MAX_DATAGRAM];
        let mut replies = Vec::new();
        loop {
            if let Some(floods) = source.floods.as_mut().filter(|floods| floods.needs_review()) {
                floods.review(socket.as_fd(), |address| self.table().at(address).id.clone());
                if tokio::time::timeout(REVIEW_INTERVAL, socket.readable()).await.is_err() {
                    continue;
                }
            }
            if socket.readable().await.or_warn("a socket can no longer be read").is_none() {
                return;
            }
            self.serving_table().await;
            self.take_packets(&mut source, &mut buffer, &mut replies);
            let recorded = replies.drain(..).filter_map(|Reply { bytes, asked, peer, state }| {
                // The first of a sandbox's writes the events of them all. After a failure none waits, so asking
                // again gets the refusal.
                if state.catch_up_on_packets().is_ok() {
                    return Some((bytes, peer));
                }
                match self.handle_packet(&self.table(), &source.owner, kind, peer, &asked)?.reply {
                    Datagram::Now(again) => Some((again?, peer)),
                    Datagram::Later(_) => None,
                }
            });
            send_all(&socket, &Vec::from_iter(recorded)).await;
            tokio::task::coop::consume_budget().await;
        }
    }

    /// Reading and recording are one step under the lock, so that `drain` can wait them out.
    fn take_packets(&self, source: &mut DatagramSocket<S>, buffer: &mut [u8], replies: &mut Vec<Reply>) {
        let table = self.table.read();
        for _ in 0..PACKETS_AT_ONCE {
            let Ok((length, peer)) = source.socket.try_recv_from(buffer) else {
                if let Some(floods) = &mut source.floods {
                    floods.note_empty_queue();
                }
                return;
            };
            let packet = &buffer[..length];
            let sender = peer.ip().to_canonical();
            if let Some(floods) = &mut source.floods
                && floods.note_packet(source.socket.as_fd(), sender, || table.at(sender).id.clone())
                && let Ok(service) = table.service(&table.at(sender))
            {
                service.note_flood(
                    &ConnectionContext::new(Peer::at(sender), &service.sandbox().state.access),
                    sender,
                );
            }
            let Some(Handled { reply, context, state }) =
                self.handle_packet(&table, &source.owner, source.kind, peer, packet)
            else {
                continue;
            };
            match reply {
                Datagram::Now(Some(bytes)) => {
                    replies.push(Reply { bytes, asked: packet.to_vec(), peer, state })
                }
                Datagram::Now(None) => {}
                Datagram::Later(reply) => {
                    let socket = source.socket.clone();
                    tokio::spawn(context.run_until_cut(async move {
                        socket.send_to(&reply.await?, peer).await.or_log("a reply could not be sent")
                    }));
                }
            }
        }
    }

    fn handle_packet(
        &self,
        table: &SandboxTable<S>,
        owner: &Owner<S>,
        kind: Socket,
        peer: SocketAddr,
        packet: &[u8],
    ) -> Option<Handled> {
        let address = peer.ip().to_canonical();
        let entry = owner.clone().unwrap_or_else(|| table.at(address));
        let service =
            table.service(&entry).or_log("a packet was dropped, since its trace could not be opened")?;
        if let Socket::Rejections(rejections) = kind {
            let rejection = rejections.read(packet, address)?;
            service.note_rejection(&ConnectionContext::new(Peer::at(address), &entry.access), rejection);
            return None;
        }
        let process = kind.address().and_then(|local| self.process_behind(Socket::Udp(peer), local));
        let context = ConnectionContext::new(Peer { process, ..Peer::at(address) }, &entry.access);
        let state = service.sandbox().state.clone();
        Some(Handled { reply: service.answer_datagram(&context, packet), context, state })
    }

    /// Records the packets that sandboxes sent in their last moment, without waiting for an answer.
    pub(crate) fn drain(&self) {
        const MAX_QUEUED: usize = 10_000;
        let table = self.table.write();
        let mut buffer = vec![0; MAX_DATAGRAM];
        for (socket, kind) in self.datagram_sockets.lock().iter() {
            for _ in 0..MAX_QUEUED {
                let Ok((length, peer)) = socket.recv_from(&mut buffer) else { break };
                self.handle_packet(&table, &None, *kind, peer, &buffer[..length]);
            }
        }
    }
}

/// One that can't be sent is dropped, and holds up no other.
async fn send_all(socket: &UdpSocket, datagrams: &[(Vec<u8>, SocketAddr)]) {
    let sent = if datagrams.len() > 1 { send_at_once(socket, datagrams) } else { 0 };
    for (bytes, peer) in datagrams.iter().skip(sent) {
        socket.send_to(bytes, peer).await.or_log("a reply could not be sent");
    }
}

/// Returns how many went before the first that would have to wait, or failed.
fn send_at_once(socket: &UdpSocket, datagrams: &[(Vec<u8>, SocketAddr)]) -> usize {
    let mut parts: Vec<_> = datagrams
        .iter()
        .map(|(bytes, peer)| {
            (SocketAddrAny::from(*peer), [IoSlice::new(bytes)], SendAncillaryBuffer::default())
        })
        .collect();
    let mut messages: Vec<_> =
        parts.iter_mut().map(|(peer, bytes, control)| MMsgHdr::new_with_addr(peer, bytes, control)).collect();
    sendmmsg(socket, &mut messages, SendFlags::empty()).unwrap_or(0)
}
