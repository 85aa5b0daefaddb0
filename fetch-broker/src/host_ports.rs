//! The ports that join a sandbox's loopback to the host's: `run --forward` and `run --publish`.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use outgate_brokers::{Budget, Charge, Client, ConnectionContext, Permit};
use outgate_net::upstream_failed;
use outgate_policy::{Guard, Host, Reason, Refusal, RunSettings};
use outgate_trace::{Entry, EventKind, field};
use tokio::net::TcpStream;

use crate::FetchBroker;
use crate::relay::Relay;

#[derive(Clone, Copy)]
enum Direction {
    Forward,
    Publish,
}

impl Direction {
    fn key(self) -> &'static str {
        match self {
            Self::Forward => "forward",
            Self::Publish => "publish",
        }
    }
}

impl FetchBroker {
    /// The port of the host's that this client wants, if it came to a forwarded one.
    pub(crate) fn forwarded_port(&self, client: &Client) -> Option<u16> {
        let local = client.local_address();
        let is_loopback = local.ip() == Ipv4Addr::LOCALHOST || local.ip() == Ipv6Addr::LOCALHOST;
        (is_loopback && self.host_ports.ever_forwarded.contains(&local.port())).then_some(local.port())
    }

    /// Relays a client in the sandbox to the same port on the host's loopback.
    pub(crate) async fn serve_forwarded(&self, client: Client, port: u16) {
        let Ok(permit) = self.admit_port(client.context(), Direction::Forward, port, self.shared_budget())
        else {
            return;
        };
        let guard = Guard::for_host_port(&self.sandbox.profile, self.dialler.own_addresses());
        let dial = async {
            let route = self.dialler.route_to_loopback(permit.recorded(), guard, port)?;
            self.dial(&permit, &route).await
        };
        match dial.await {
            Ok(relay) => relay.run(client, &self.sandbox).await,
            Err(refusal) => drop(permit.fail(refusal)),
        }
    }

    /// Relays a visitor on the host to the sandbox's server, whose answers count as outgoing bytes.
    pub(crate) async fn serve_published(&self, server: Client, visitor: TcpStream) {
        let Ok(address) = visitor.local_addr() else { return };
        let budget = Budget {
            name: "published".to_owned(),
            limit: RunSettings::PUBLISHED_BUDGET,
            key: "run.publish".to_owned(),
        };
        let Ok(permit) = self.admit_port(server.context(), Direction::Publish, address.port(), budget) else {
            return;
        };
        permit.reached(address);
        match self.dialler.adopt(permit.recorded(), visitor) {
            Ok(visitor) => Relay::new(visitor, permit).run(server, &self.sandbox).await,
            Err(error) => drop(permit.fail(upstream_failed(&error))),
        }
    }

    /// Records the decision. No refusal can be put into an unknown protocol, so the caller only closes.
    fn admit_port(
        &self,
        context: &ConnectionContext,
        direction: Direction,
        port: u16,
        budget: Budget,
    ) -> Result<Arc<Permit>, Refusal> {
        let entry = Entry::new(EventKind::FetchTunnel, format!("localhost:{port}"))
            .rule(format!("run.{} {port}", direction.key()))
            .with(field::ENTRANCE, direction.key())
            .with(field::PROTOCOL, "tcp");
        if let Err(refusal) = self.judge_port(direction, port) {
            return Err(self.sandbox.refuse(context, entry, refusal));
        }
        let recheck = self.current.recheck(move |now, _| now.judge_port(direction, port));
        self.sandbox.permit(context, entry, Some(Charge { budget, bytes: 0 }), recheck).map(Arc::new)
    }

    fn judge_port(&self, direction: Direction, port: u16) -> Result<(), Refusal> {
        let names = Host::parse("localhost")
            .into_iter()
            .chain([Host::from(std::net::IpAddr::from(Ipv4Addr::LOCALHOST))]);
        for host in names {
            self.sandbox.profile.check_not_denied(&host)?;
        }
        let open = match direction {
            Direction::Forward => &self.host_ports.forwarded,
            Direction::Publish => &self.host_ports.published,
        };
        if open.contains(&port) {
            return Ok(());
        }
        let message = format!("port {port} was taken out of run.{}", direction.key());
        Err(Refusal::new(Reason::PortNotAllowed, message, "put it back, and reload the policy"))
    }
}
