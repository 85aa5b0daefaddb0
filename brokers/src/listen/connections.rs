//! Accepts connections, and hands each to its sandbox within that one's limits.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use outgate_fence::{Socket, receive_visit};
use outgate_link::claim::CLAIM_MARK;
use outgate_net::AcceptFailures;
use outgate_policy::Refusal;
use outgate_trace::LogError;
use tokio::io::{AsyncWriteExt, Interest};
use tokio::net::{TcpListener, TcpStream, UnixDatagram};

use super::{Listeners, Owner, claim};
use crate::connection::context::Peer;
use crate::refusals::trace_failed;
use crate::sandbox::state::ClientScope;
use crate::{Client, ClientHandle, ConnectionContext, Service};

/// How many connections that were refused may be closing gently at once.
const MAX_TURNED_AWAY: usize = 64;

/// The kind of port that a connection came to.
enum Port {
    Own {
        is_tls: bool,
    },
    /// With the connection of the client on the host.
    Published(Box<TcpStream>),
}

impl<S: Service> Listeners<S> {
    pub(super) async fn accept(self: Arc<Self>, listener: TcpListener, is_tls: bool, owner: Owner<S>) {
        let mut failures = AcceptFailures::default();
        loop {
            if let Some((stream, peer)) = failures.check(listener.accept().await).await {
                tokio::spawn(self.clone().admit(stream, peer, Port::Own { is_tls }, owner.clone()));
            }
        }
    }

    /// Accepts the connections to published ports. The sandbox's server stands in the client's place, since what
    /// it sends is what leaves.
    pub(super) async fn accept_visits(self: Arc<Self>, socket: UnixDatagram, owner: Owner<S>) {
        let next = async || {
            let visit = socket.async_io(Interest::READABLE, || receive_visit(socket.as_fd())).await?;
            let peer = visit.server.peer_addr()?;
            let visitor = Box::new(TcpStream::from_std(visit.visitor)?);
            io::Result::Ok((TcpStream::from_std(visit.server)?, peer, visitor))
        };
        let mut failures = AcceptFailures::default();
        loop {
            if let Some((server, peer, visitor)) = failures.check(next().await).await {
                tokio::spawn(self.clone().admit(server, peer, Port::Published(visitor), owner.clone()));
            }
        }
    }

    async fn admit(
        self: Arc<Self>,
        stream: TcpStream,
        peer: SocketAddr,
        port: Port,
        owner: Owner<S>,
    ) -> Option<()> {
        let table = self.serving_table().await;
        let address = peer.ip().to_canonical();
        let handle = ClientHandle::new(stream).or_log("a connection failed as it was accepted")?;
        let is_tls = matches!(port, Port::Own { is_tls: true });
        // Clients from elsewhere can share an address, so on a TLS port only a token counts.
        let mut entry = owner.unwrap_or_else(|| if is_tls { table.own.clone() } else { table.at(address) });
        let mut identified = None;
        if entry.tenancy == ClientScope::UnknownClients && S::SPEC.http.is_some() {
            handle.hold(self.turned_away.take(MAX_TURNED_AWAY));
            // Boxed, so that a connection that needs none of this keeps no room for it.
            let (found, client) =
                Box::pin(self.handshake.identify(&table, handle.clone(), address, is_tls)).await?;
            entry = found;
            identified = Some(client);
        }
        let client_in = |context: &ConnectionContext| match identified {
            Some(client) => client.with_context(context.clone()),
            None => Client::new(handle.clone(), context.clone()),
        };
        let service = match table.service(&entry) {
            Ok(service) => service,
            Err(error) => {
                tracing::debug!(sandbox = %entry.id, "its trace could not be opened: {error}");
                let client = client_in(&ConnectionContext::new(Peer::at(address), &entry.access));
                return Box::pin(self.turn_away(client, &trace_failed(error))).await;
            }
        };
        let sandbox = service.sandbox().clone();
        let slot = sandbox.connection_slot();
        let local = handle.local_address();
        let known = Peer {
            address,
            process: if slot.is_ok() { self.process_behind(Socket::Tcp(peer), local) } else { None },
            other_user: self
                .local_users
                .as_ref()
                .and_then(|users| users.other_user(SocketAddr::new(address, peer.port()), local)),
            connection: Some(handle.clone()),
        };
        // A connection that comes after a withdrawal is served, so that it can be told why it is refused.
        let context = ConnectionContext::new(known, &entry.access);
        let mut client = client_in(&context);
        if let Port::Published(visitor) = port {
            client.visitor = Some(visitor);
        }
        match slot {
            Ok(slot) => handle.hold(Some(slot)),
            Err(refusal) => {
                let refusal = sandbox.refuse_connection(&context, String::new(), refusal);
                return Box::pin(self.turn_away(client, &refusal)).await;
            }
        }
        let serve = async {
            if is_tls && !client.is_inside_own_tls {
                client = Box::pin(table.certificates.accept_on_tls_port(&sandbox, client)).await?;
            }
            if S::SPEC.accepts_claims
                && entry.tenancy == ClientScope::OneOfMany
                && sandbox.first_byte(&mut client).await? == CLAIM_MARK
            {
                return Box::pin(claim::answer(&table, &sandbox, client)).await;
            }
            tokio::select! {
                biased;
                () = Box::pin(service.serve(client)) => {}
                // A moment late, so that a service that knows what was being waited for speaks first.
                () = handle.idle_for(sandbox.limits().idle_timeout + Duration::from_secs(1)) => {
                    sandbox.refuse_connection(&context, String::new(), sandbox.idle());
                }
            }
            Some(())
        };
        context.clone().run_until_cut(std::pin::pin!(serve)).await?
    }

    async fn turn_away(&self, mut client: Client, refusal: &Refusal) -> Option<()> {
        client.handle().hold(self.turned_away.take(MAX_TURNED_AWAY));
        if S::SPEC.http.is_some() {
            client
                .write_all(&crate::http::raw_refusal(refusal))
                .await
                .or_log("a refusal could not be sent")?;
        }
        Some(())
    }
}
