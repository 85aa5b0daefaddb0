//! Tunnels: by CONNECT, by SOCKS5 or steered. Unless a rule grants plain TCP, the origin is dialled
//! only after the client's hello has named it.

use std::sync::Arc;

use hyper::header::{CONNECTION, HeaderValue};
use outgate_brokers::{Client, ConnectionContext, Permit, StreamGuard, http};
use outgate_net::{Offer, Route};
use outgate_policy::{Destination, FETCH_NAME, FetchAttempt, Host, Reason, Refusal, Scheme, needs_tls};
use outgate_trace::{Entry, EventKind, LogError, field, reason};
use tokio::io::AsyncWriteExt;

use crate::admit::Cost;
use crate::error_format::ErrorFormat;
use crate::relay::Relay;
use crate::replay::never_recorded;
use crate::{FetchBroker, hello};

const HTTPS_PORT: u16 = 443;
const UNREAD: &str = "traffic that is relayed unread";

/// Allowed and recorded.
pub(crate) struct Tunnel {
    permit: Arc<Permit>,
    destination: Destination,
    tunnel_mode: TunnelMode,
}

enum TunnelMode {
    Inspected,
    /// Resolved, but not yet dialled.
    Tls(Route),
    Tcp(Relay),
}

impl FetchBroker {
    pub(crate) async fn grant_tunnel(
        &self,
        context: &ConnectionContext,
        mut entry: Entry,
        destination: &Destination,
    ) -> Result<Tunnel, Refusal> {
        let verdict = match self.judge(destination, FetchAttempt::Tunnel) {
            Ok(verdict) => verdict,
            Err(refusal) => {
                return Err(self.sandbox.refuse(context, entry, self.advise_on(destination, refusal)));
            }
        };
        if verdict.rule.is_tcp {
            entry.set(field::PROTOCOL, "tcp");
        }
        if self.replays(&verdict.rule) && !self.inspects(&verdict) {
            return Err(self.sandbox.refuse(context, entry, never_recorded(UNREAD).by(&verdict.rule.id)));
        }
        let permit = match self.clear(context, &mut entry, &verdict, None).await {
            Ok(granted) => self.admit(context, entry, &verdict, granted, Cost::Tunnel).await?,
            Err(refusal) => return Err(self.sandbox.refuse(context, entry, refusal)),
        };
        // Going as far as it may now lets a failure be the answer to CONNECT itself.
        let prepare = async {
            if self.inspects(&verdict) {
                return Ok(TunnelMode::Inspected);
            }
            self.sandbox.note_unrecorded(&destination.to_string(), &format!("{UNREAD} is not recorded"));
            let route =
                self.dialler.resolve(permit.recorded(), self.guard(&verdict.rule), destination).await?;
            if verdict.rule.is_tcp {
                self.dial(&permit, &route).await.map(TunnelMode::Tcp)
            } else {
                Ok(TunnelMode::Tls(route))
            }
        };
        let tunnel_mode = prepare.await.map_err(|refusal| permit.fail(refusal))?;
        Ok(Tunnel { permit, destination: verdict.destination, tunnel_mode })
    }

    /// A client that looks a name up itself asks its proxy for the address that it was steered to.
    fn advise_on(&self, destination: &Destination, refusal: Refusal) -> Refusal {
        let listeners = &self.dialler.own_addresses().listeners;
        let is_steered = |ip| listeners.iter().any(|listener| listener.ip() == ip);
        if refusal.reason != Reason::HostNotAllowed || !destination.host.address().is_some_and(is_steered) {
            return refusal;
        }
        Refusal {
            fix: format!("give the proxy the host's name, as socks5h:// does, or {}", refusal.fix),
            ..refusal
        }
    }

    pub(crate) async fn dial(&self, permit: &Arc<Permit>, route: &Route) -> Result<Relay, Refusal> {
        let (origin, address) = self.dialler.connect(permit.recorded(), route).await?;
        permit.reached(address);
        Ok(Relay::new(origin, permit.clone()))
    }

    /// What comes after the answer to CONNECT.
    pub(crate) async fn serve_tunnel(self: &Arc<Self>, mut client: Client, tunnel: Tunnel) {
        let Tunnel { permit, destination, tunnel_mode } = &tunnel;
        if matches!(tunnel_mode, TunnelMode::Tcp(_)) {
            return self.carry(client, tunnel).await;
        }
        match self.sandbox.first_byte(&mut client).await {
            None => {}
            Some(Client::TLS_HANDSHAKE_RECORD) => {
                let name = Box::pin(hello::server_name(&self.sandbox, &mut client)).await;
                match name.and_then(|name| check_name(name, destination)) {
                    Ok(()) => self.carry(client, tunnel).await,
                    Err(refusal) => hello::send_alert(&mut client, &permit.fail(refusal)).await,
                }
            }
            // Some clients tunnel plain HTTP too. It is never relayed raw.
            Some(_) if destination.port != HTTPS_PORT && client.looks_like_http() => {
                if let Some((destination, _stream_guard)) = self.begin_inspecting(client.context(), tunnel) {
                    Box::pin(self.serve_requests(client, Scheme::Http, Some(destination))).await;
                }
            }
            Some(_) => {
                let refusal = http::raw_refusal(&permit.fail(needs_tls(destination)));
                client.write_all(&refusal).await.or_log("a refusal could not be sent");
            }
        }
    }

    /// `None` unless the client came to a host's own address, on a port where that has plain TCP.
    pub(crate) fn plain_tcp_destination(&self, client: &Client) -> Option<Destination> {
        let local = client.local_address();
        let destination = Destination { host: self.tcp_hosts.get(&local.ip())?.clone(), port: local.port() };
        match self.sandbox.profile.decide_fetch(&destination, FetchAttempt::Tunnel) {
            Ok(rule) if !rule.is_tcp => None,
            Err(refusal) if refusal.reason == Reason::PortNotAllowed => None,
            _ => Some(destination),
        }
    }

    /// No refusal can be put into an unknown protocol, so the connection is only closed.
    pub(crate) async fn serve_steered_tcp(self: &Arc<Self>, client: Client, destination: Destination) {
        if let Ok(tunnel) = self.grant_steered(&client.context().clone(), &destination).await {
            self.carry(client, tunnel).await;
        }
    }

    pub(crate) async fn serve_steered_tls(self: &Arc<Self>, mut client: Client) {
        // A listener on a port that no rule names, such as 3128, stands in for 443.
        let port = Some(client.local_address().port())
            .filter(|port| self.ports.contains(port))
            .unwrap_or(HTTPS_PORT);
        let host = match Box::pin(hello::server_name(&self.sandbox, &mut client))
            .await
            .and_then(|name| name.ok_or_else(no_name))
        {
            Ok(host) => host,
            Err(refusal) => {
                let refusal = self.sandbox.refuse(client.context(), steered(format!(":{port}")), refusal);
                return hello::send_alert(&mut client, &refusal).await;
            }
        };
        if host.is(FETCH_NAME) {
            if let Some(client) =
                Box::pin(self.certificates.accept(&self.sandbox, client, Some(&host), Offer::Http1)).await
            {
                Box::pin(self.serve_proxy(client, Scheme::Https)).await;
            }
            return;
        }
        let destination = Destination { host, port };
        match self.grant_steered(&client.context().clone(), &destination).await {
            Ok(tunnel) => self.carry(client, tunnel).await,
            Err(refusal) => Box::pin(self.explain(client, &destination.host, &refusal)).await,
        }
    }

    async fn grant_steered(
        &self,
        context: &ConnectionContext,
        destination: &Destination,
    ) -> Result<Tunnel, Refusal> {
        let entry = steered(destination.to_string());
        match self.token.check(None) {
            Ok(()) => Box::pin(self.grant_tunnel(context, entry, destination)).await,
            Err(refusal) => Err(self.sandbox.refuse(context, entry, refusal)),
        }
    }

    /// Unless the tunnel is plain TCP, `client` is about to send a hello that names its host.
    async fn carry(self: &Arc<Self>, client: Client, tunnel: Tunnel) {
        let dialled = match tunnel.tunnel_mode {
            TunnelMode::Tcp(relay) => Ok(relay),
            TunnelMode::Tls(route) => Box::pin(self.dial(&tunnel.permit, &route)).await,
            TunnelMode::Inspected => {
                let Some((destination, _stream_guard)) = self.begin_inspecting(client.context(), tunnel)
                else {
                    return;
                };
                let accepted = Box::pin(self.certificates.accept(
                    &self.sandbox,
                    client,
                    Some(&destination.host),
                    Offer::Http2First,
                ));
                if let Some(client) = accepted.await {
                    Box::pin(self.serve_requests(client, Scheme::Https, Some(destination))).await;
                }
                return;
            }
        };
        match dialled {
            Ok(relay) => relay.run(client, &self.sandbox).await,
            Err(refusal) => {
                let refusal = tunnel.permit.fail(refusal);
                drop(tunnel.permit);
                Box::pin(self.explain(client, &tunnel.destination.host, &refusal)).await;
            }
        }
    }

    /// Finishes the handshake under Outgate's CA, only to say in HTTP what an alert could not.
    async fn explain(&self, client: Client, host: &Host, refusal: &Refusal) {
        let sandbox = &self.sandbox;
        let Some(client) = self.certificates.accept(sandbox, client, Some(host), Offer::Http1First).await
        else {
            return;
        };
        let answer = |request: hyper::Request<_>| {
            let mut response = ErrorFormat::of(&request.into_parts().0).refusal(refusal, None);
            response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
            std::future::ready(response)
        };
        match client.speaks_http2() {
            // It has no `Connection: close`, and a later request deserves a new decision.
            true => {
                let served = tokio::time::timeout(
                    sandbox.limits().header_timeout,
                    http::serve_http2(sandbox, client, answer),
                );
                served.await.or_log("a refused client kept its connection open");
            }
            false => http::serve(sandbox, client, answer).await,
        }
    }

    /// Ends the tunnel's own record. Each request inside it gets one.
    fn begin_inspecting(
        &self,
        context: &ConnectionContext,
        tunnel: Tunnel,
    ) -> Option<(Destination, StreamGuard)> {
        let stream_guard = self
            .stream_guard_inspected(context, &tunnel.destination)
            .map_err(|cause| tunnel.permit.fail(cause))
            .ok()?;
        tunnel.permit.succeed(reason::INSPECTED);
        Some((tunnel.destination, stream_guard))
    }
}

fn steered(target: String) -> Entry {
    Entry::new(EventKind::FetchTunnel, target).with(field::ENTRANCE, "steered")
}

fn check_name(name: Option<Host>, destination: &Destination) -> Result<(), Refusal> {
    match name {
        Some(name) if name == destination.host => Ok(()),
        // TLS has no way to name an address.
        None if destination.host.address().is_some() => Ok(()),
        None => Err(no_name()),
        Some(name) => {
            let message = format!("the tunnel is to {destination}, but its TLS names {name}");
            Err(Refusal::new(Reason::SniMismatch, message, "name the same host in both"))
        }
    }
}

fn no_name() -> Refusal {
    Refusal::new(Reason::SniMissing, "the TLS hello names no server", "connect by name, with SNI")
}
