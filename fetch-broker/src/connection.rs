//! One client's HTTP connection. Every request on it is judged afresh.

use hyper::body::Incoming;
use hyper::upgrade::OnUpgrade;
use hyper::{Method, Request, Response};
use hyper_util::rt::TokioIo;
use outgate_brokers::http::{self, Body};
use outgate_brokers::{Client, Origin};
use outgate_policy::{Destination, FETCH_NAME, Reason, Refusal, Scheme, Target};
use outgate_trace::{Entry, escape_bytes};
use parking_lot::Mutex;

use crate::FetchBroker;
use crate::forward::Kept;
use crate::tunnel::Tunnel;

/// Methods are tokens of any length, and this is all that the trace keeps of one.
const MAX_METHOD_BYTES: usize = 32;

pub(crate) struct Connection<'a> {
    pub(crate) broker: &'a FetchBroker,
    pub(crate) origin: Origin,
    /// The last upstream connection. It is never shared with another client.
    pub(crate) kept: Mutex<Option<Kept>>,
    scheme: Scheme,
    bound: Option<&'a Destination>,
    granted: Mutex<Option<(OnUpgrade, Tunnel)>>,
}

impl FetchBroker {
    /// Proxy requests, steered requests and CONNECT.
    pub(crate) async fn serve_proxy(&self, client: Client, scheme: Scheme) {
        let origin = client.origin();
        let granted = self.serve_requests(client, scheme, None).await;
        if let Some((upgrade, tunnel)) = granted
            && let Ok(stream) = upgrade.await
        {
            self.serve_tunnel(origin.over(TokioIo::new(stream)), tunnel).await;
        }
    }

    /// Returns the tunnel that ended the connection's HTTP, if one did. A `bound` one grants none.
    pub(crate) async fn serve_requests(
        &self,
        client: Client,
        scheme: Scheme,
        bound: Option<&Destination>,
    ) -> Option<(OnUpgrade, Tunnel)> {
        let connection = Connection {
            broker: self,
            origin: client.origin(),
            kept: Mutex::default(),
            scheme,
            bound,
            granted: Mutex::default(),
        };
        http::serve(&self.sandbox, client, |request| connection.handle(request)).await;
        connection.granted.into_inner()
    }
}

impl Connection<'_> {
    async fn handle(&self, request: Request<Incoming>) -> Response<Body> {
        let sandbox = &self.broker.sandbox;
        let answered = match http::target_of(&request, self.scheme, self.bound) {
            Err(refusal) => Err(sandbox.refuse(self.entry(&request, http::shown_target(&request)), refusal)),
            Ok(target) if request.method() == Method::CONNECT => {
                self.connect(request, target.destination).await
            }
            Ok(target) if self.is_for_the_broker(&request, &target) && http::asks_why(&request) => {
                Ok(http::why(sandbox))
            }
            Ok(target) => self.forward(self.entry(&request, target.to_string()), request, target).await,
        };
        answered.unwrap_or_else(|refusal| http::refusal(&refusal))
    }

    async fn connect(
        &self,
        mut request: Request<Incoming>,
        destination: Destination,
    ) -> Result<Response<Body>, Refusal> {
        let entry = self.entry(&request, destination.to_string());
        if self.bound.is_some() {
            let refusal = Refusal::new(
                Reason::BadRequest,
                "a tunnel can't be opened inside another",
                "open it on a new connection",
            );
            return Err(self.broker.sandbox.refuse(entry, refusal));
        }
        let tunnel = self.broker.grant_tunnel(entry, &destination).await?;
        *self.granted.lock() = Some((hyper::upgrade::on(&mut request), tunnel));
        Ok(Response::new(http::full("")))
    }

    fn is_for_the_broker(&self, request: &Request<Incoming>, target: &Target) -> bool {
        let host = &target.destination.host;
        let is_direct = self.bound.is_none() && request.uri().authority().is_none();
        host.is(FETCH_NAME) || (is_direct && (host.address().is_some() || host.is("localhost")))
    }

    fn entry(&self, request: &Request<Incoming>, target: String) -> Entry {
        if request.method() == Method::CONNECT {
            return Entry::new("fetch.tunnel", target).with("entrance", "connect");
        }
        let entrance = match (self.bound, request.uri().authority()) {
            (Some(_), _) => "tunnel",
            (None, Some(_)) => "proxy",
            (None, None) => "steered",
        };
        let method = request.method().as_str().as_bytes();
        let mut entry = Entry::new("fetch.request", target)
            .with("entrance", entrance)
            .with("method", escape_bytes(&method[..method.len().min(MAX_METHOD_BYTES)]));
        // A query often holds a token, so only its size is kept.
        if let Some(query) = request.uri().query() {
            entry.set("query_bytes", query.len());
        }
        entry
    }
}
