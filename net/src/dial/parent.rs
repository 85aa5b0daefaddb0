//! Connections through the parent proxy.

use std::net::SocketAddr;

use hyper::header::{HOST, HeaderMap, PROXY_AUTHORIZATION};
use hyper::{Request, StatusCode};
use hyper_util::rt::TokioIo;
use outgate_policy::{Reason, Refusal, Scheme, VettedAddress};
use tokio::time::timeout;

use super::recorded::Recorded;
use super::{Dialler, HttpConnection, STEP_TIMEOUT, upstream_failed};
use crate::Stream;

impl Dialler {
    pub(super) async fn reach_parent(
        &self,
        recorded: &Recorded,
        addresses: &[VettedAddress],
    ) -> Result<(Stream, SocketAddr), Refusal> {
        let (stream, address) = self.dial(recorded, addresses).await.map_err(at_the_parent)?;
        let Some(parent) =
            self.policy.upstream.parent.as_ref().filter(|parent| parent.scheme == Scheme::Https)
        else {
            return Ok((stream, address));
        };
        let stream = self.start_tls(stream, &parent.destination.host, false).await;
        Ok((Box::new(stream.map_err(at_the_parent)?), address))
    }

    pub(super) fn headers_for_parent(&self) -> Result<HeaderMap, Refusal> {
        let credential = self.policy.upstream.parent.iter().flat_map(|parent| &parent.credential);
        credential
            .map(|credential| Ok((PROXY_AUTHORIZATION, self.vault.current().header_value(credential)?)))
            .collect()
    }

    /// Asks for each of `onward` until one is granted.
    pub(super) async fn tunnel_through_parent(
        &self,
        recorded: &Recorded,
        addresses: &[VettedAddress],
        onward: &[String],
    ) -> Result<(Stream, SocketAddr), Refusal> {
        let mut failure = refused("", StatusCode::BAD_GATEWAY);
        for authority in onward {
            let (stream, address) = self.reach_parent(recorded, addresses).await?;
            failure = match timeout(STEP_TIMEOUT, self.ask_for_tunnel(stream, address, authority)).await {
                Ok(Ok(stream)) => return Ok((stream, address)),
                Ok(Err(refusal)) => refusal,
                Err(_) => {
                    let message = format!("the parent proxy didn't reach {authority} in {STEP_TIMEOUT:?}");
                    Refusal::new(
                        Reason::UpstreamTimeout,
                        message,
                        "check upstream.proxy, and that the upstream is up",
                    )
                }
            };
        }
        Err(failure)
    }

    async fn ask_for_tunnel(
        &self,
        stream: Stream,
        address: SocketAddr,
        authority: &str,
    ) -> Result<Stream, Refusal> {
        let mut connection = HttpConnection::http1(stream, address).await?;
        let request = Request::connect(authority).header(HOST, authority).body(crate::full(""));
        let mut request = request.map_err(|error| upstream_failed(&error))?;
        request.headers_mut().extend(self.headers_for_parent()?);
        let response = connection.send(request).await.map_err(at_the_parent)?;
        if !response.status().is_success() {
            return Err(refused(authority, response.status()));
        }
        let stream =
            hyper::upgrade::on(response).await.map_err(|error| at_the_parent(upstream_failed(&error)))?;
        Ok(Box::new(TokioIo::new(stream)))
    }
}

/// Nothing of the parent's answer but its status is kept, since an error page may quote our headers.
pub(super) fn refused(authority: &str, status: StatusCode) -> Refusal {
    let fix = match status {
        StatusCode::PROXY_AUTHENTICATION_REQUIRED => "check upstream.proxy_credential",
        status if status.is_server_error() => "the policy allows it, so check that the upstream is up",
        _ => {
            "the policy allows it, so have the parent proxy allow it too, or add the host to upstream.no_proxy"
        }
    };
    Refusal::new(Reason::ProxyRefused, format!("the parent proxy answered {status} for {authority}"), fix)
        .by("upstream.proxy")
}

pub(super) fn at_the_parent(refusal: Refusal) -> Refusal {
    Refusal { message: format!("the parent proxy: {}", refusal.message), ..refusal }
}
