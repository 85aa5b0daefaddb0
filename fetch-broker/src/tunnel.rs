//! TLS, by CONNECT or steered. The origin is dialled only after the client's hello has named it.

use hyper::header::{CONNECTION, HeaderValue};
use outgate_brokers::{Client, http};
use outgate_policy::{Ask, Destination, FETCH_NAME, Host, Reason, Refusal, Scheme, VettedAddress};
use outgate_trace::Entry;
use tokio::io::AsyncWriteExt;

use crate::admit::{Admitted, Cost};
use crate::{FetchBroker, hello, relay};

const HTTPS_PORT: u16 = 443;

/// Allowed, recorded and resolved, but not yet dialled.
pub(crate) struct Tunnel {
    admitted: Admitted,
    addresses: Vec<VettedAddress>,
}

impl FetchBroker {
    pub(crate) async fn grant_tunnel(
        &self,
        entry: Entry,
        destination: &Destination,
    ) -> Result<Tunnel, Refusal> {
        let admitted = self.admit(entry, destination, Ask::Tunnel, Cost { head: 0, declared_body: 0 })?;
        let Admitted { permit, rule, .. } = &admitted;
        // Resolving now lets the guard's refusal be the answer to CONNECT itself.
        let addresses = match rule.needs_inspection() {
            true => Vec::new(),
            false => self
                .dialler
                .resolve(permit.recorded(), self.guard(rule), destination)
                .await
                .map_err(|refusal| permit.fail(refusal))?,
        };
        Ok(Tunnel { admitted, addresses })
    }

    /// What comes after the answer to CONNECT.
    pub(crate) async fn serve_tunnel(&self, mut client: Client, tunnel: Tunnel) {
        let Admitted { permit, destination, .. } = &tunnel.admitted;
        match client.starts_tls(&self.sandbox).await {
            None => {}
            Some(true) => match hello::server_name(&self.sandbox, &mut client)
                .await
                .and_then(|name| check_name(name, destination))
            {
                Ok(()) => self.carry(client, tunnel).await,
                Err(refusal) => hello::send_alert(&mut client, &permit.fail(refusal)).await,
            },
            Some(false) if destination.port == HTTPS_PORT => {
                let refusal = Refusal::new(
                    Reason::TlsRequired,
                    format!("a tunnel to {destination} must carry TLS"),
                    "use an https URL",
                );
                _ = client.write_all(&http::raw_refusal(&permit.fail(refusal))).await;
            }
            // Some clients tunnel plain HTTP too. It is never relayed raw.
            Some(false) => {
                drop(self.serve_requests(client, Scheme::Http, Some(&tunnel.into_inspected())).await)
            }
        }
    }

    pub(crate) async fn serve_steered_tls(&self, mut client: Client) {
        let entry = |target: String| Entry::new("fetch.tunnel", target).with("entrance", "steered");
        // A listener on a port that no rule names, such as 3128, stands in for 443.
        let port = Some(client.port()).filter(|port| self.ports.contains(port)).unwrap_or(HTTPS_PORT);
        let host = match hello::server_name(&self.sandbox, &mut client)
            .await
            .and_then(|name| name.ok_or_else(no_name))
        {
            Ok(host) => host,
            Err(refusal) => {
                return hello::send_alert(
                    &mut client,
                    &self.sandbox.refuse(entry(format!(":{port}")), refusal),
                )
                .await;
            }
        };
        if host.is(FETCH_NAME) {
            if let Some(client) = self.certificates.accept(&self.sandbox, client, Some(&host)).await {
                self.serve_proxy(client, Scheme::Https).await;
            }
            return;
        }
        let destination = Destination { host, port };
        match self.grant_tunnel(entry(destination.to_string()), &destination).await {
            Ok(tunnel) => self.carry(client, tunnel).await,
            Err(refusal) => self.explain(client, &destination.host, &refusal).await,
        }
    }

    /// `client` is about to send a hello that names the tunnel's host.
    async fn carry(&self, client: Client, tunnel: Tunnel) {
        if tunnel.admitted.rule.needs_inspection() {
            let destination = tunnel.into_inspected();
            if let Some(client) =
                self.certificates.accept(&self.sandbox, client, Some(&destination.host)).await
            {
                self.serve_requests(client, Scheme::Https, Some(&destination)).await;
            }
            return;
        }
        let Admitted { permit, destination, .. } = tunnel.admitted;
        match self.dialler.connect(permit.recorded(), &tunnel.addresses).await {
            Ok((origin, address)) => {
                permit.note("address", address.to_string());
                let activity = client.origin();
                tokio::select! {
                    () = relay::relay(client, origin, &permit) => {}
                    () = activity.idle_for(self.sandbox.limits().idle_timeout) => drop(permit.fail(self.sandbox.idle())),
                }
            }
            Err(refusal) => {
                let refusal = permit.fail(refusal);
                drop(permit);
                self.explain(client, &destination.host, &refusal).await;
            }
        }
    }

    /// Finishes the handshake under Outgate's CA, only to say in HTTP what an alert could not.
    async fn explain(&self, client: Client, host: &Host, refusal: &Refusal) {
        let Some(client) = self.certificates.accept(&self.sandbox, client, Some(host)).await else { return };
        let answer = |_| {
            let mut response = http::refusal(refusal);
            response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
            std::future::ready(response)
        };
        http::serve(&self.sandbox, client, answer).await;
    }
}

impl Tunnel {
    /// Ends the tunnel's own record. Each request inside it gets one.
    fn into_inspected(self) -> Destination {
        self.admitted.permit.succeed("inspected");
        self.admitted.destination
    }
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
