//! One client's HTTP connection. Every request on it is judged afresh.

use std::sync::Arc;

use hyper::body::Incoming;
use hyper::upgrade::OnUpgrade;
use hyper::{Method, Request, Response, Version};
use hyper_util::rt::TokioIo;
use outgate_brokers::http::{self, Body};
use outgate_brokers::{Client, ClientHandle, ConnectionContext, Service};
use outgate_policy::{Destination, FETCH_NAME, Reason, Refusal, Scheme, Target};
use outgate_trace::{Entry, EventKind, LogError, escape_bytes, field};
use parking_lot::Mutex;

use crate::FetchBroker;
use crate::metered_socket::{Checks, MeteredSocket};
use crate::pool::{POOL_CAPACITY, Pool};
use crate::relay::Relay;
use crate::tunnel::Tunnel;

/// Methods are tokens of any length, and this is all that the trace keeps of one.
const MAX_METHOD_BYTES: usize = 32;

#[derive(Clone)]
pub(crate) struct Connection {
    /// Each request has a copy with the latest.
    pub(crate) broker: Arc<FetchBroker>,
    pub(crate) client: ClientHandle,
    pub(crate) context: ConnectionContext,
    pub(crate) pool: Arc<Pool>,
    pub(crate) upgrade: Arc<Mutex<Option<(OnUpgrade, Upgrade)>>>,
    scheme: Scheme,
    /// Where the tunnel that it runs in was opened to.
    bound: Option<Destination>,
}

/// What a connection becomes when its HTTP ends.
pub(crate) enum Upgrade {
    Tunnel(Tunnel),
    WebSocket(Relay),
    Metered(Box<(MeteredSocket, outgate_net::Stream, Checks)>),
}

impl FetchBroker {
    /// Proxy requests, steered requests and CONNECT.
    pub(crate) async fn serve_proxy(self: &Arc<Self>, client: Client, scheme: Scheme) {
        if let Some((client, tunnel)) = Box::pin(self.serve_requests(client, scheme, None)).await {
            Box::pin(self.serve_tunnel(client, tunnel)).await;
        }
    }

    /// Returns the tunnel that ended the connection's HTTP, if one did. A `bound` one grants none.
    pub(crate) async fn serve_requests(
        self: &Arc<Self>,
        client: Client,
        scheme: Scheme,
        bound: Option<Destination>,
    ) -> Option<(Client, Tunnel)> {
        let socket = client.handle();
        let context = client.context().clone();
        let connection = Connection {
            broker: self.clone(),
            client: socket.clone(),
            context: context.clone(),
            pool: Pool::new(POOL_CAPACITY),
            upgrade: Arc::default(),
            scheme,
            bound,
        };
        let handle = |request| Connection { broker: self.latest(), ..connection.clone() }.handle(request);
        match client.speaks_http2() {
            true => Box::pin(http::serve_http2(&self.sandbox, client, handle)).await,
            false => http::serve(&self.sandbox, client, handle).await,
        }
        let (stream, upgrade) = connection.upgrade.lock().take()?;
        drop(connection);
        let client = Client::over(TokioIo::new(stream.await.or_log("an upgrade failed")?), socket, context);
        match upgrade {
            Upgrade::Tunnel(tunnel) => return Some((client, tunnel)),
            Upgrade::WebSocket(relay) => Box::pin(relay.run(client, &self.sandbox)).await,
            Upgrade::Metered(parts) => Box::pin(parts.0.run(client, parts.1, parts.2)).await,
        }
        None
    }
}

impl Connection {
    async fn handle(self, mut request: Request<Incoming>) -> Response<Body> {
        http::restore_target(&mut request);
        let sandbox = &self.broker.sandbox;
        let refuse = |target, refusal| {
            http::refusal(&sandbox.refuse(&self.context, self.entry(&request, target), refusal))
        };
        let target = match http::target_of(&request, self.scheme, self.bound.as_ref()) {
            Ok(target) => target,
            Err(refusal) => return refuse(http::shown_target(&request), refusal),
        };
        let is_connect = request.method() == Method::CONNECT;
        let is_ours = self.is_for_the_broker(&request, &target);
        if is_ours && request.method() == Method::GET && target.path == "/health" {
            return http::health(sandbox);
        }
        let shown = if is_connect { target.destination.to_string() } else { target.to_string() };
        if let (None, Err(refusal)) = (&self.bound, self.broker.token.check_headers(request.headers())) {
            return refuse(shown, refusal);
        }
        if is_ours && http::asks_why(&request) {
            return http::why(sandbox, &self.context);
        }
        if is_connect && self.bound.is_some() {
            let message = "a tunnel can't be opened inside another";
            let fix = "open it on a new connection";
            return refuse(shown, Refusal::new(Reason::BadRequest, message, fix));
        }
        let entry = self.entry(&request, shown);
        // Boxed, or hyper would copy their state several times, and keep room for it while idle.
        match is_connect {
            true => Box::pin(self.connect(entry, request, &target.destination)).await,
            false => Box::pin(self.forward(entry, request, target)).await,
        }
    }

    async fn connect(
        &self,
        entry: Entry,
        request: Request<Incoming>,
        destination: &Destination,
    ) -> Response<Body> {
        match self.broker.grant_tunnel(&self.context, entry, destination).await {
            Ok(tunnel) => {
                *self.upgrade.lock() = Some((hyper::upgrade::on(request), Upgrade::Tunnel(tunnel)));
                Response::new(http::full(""))
            }
            Err(refusal) => http::refusal(&refusal),
        }
    }

    fn is_for_the_broker(&self, request: &Request<Incoming>, target: &Target) -> bool {
        let host = &target.destination.host;
        let is_direct = self.bound.is_none() && request.uri().authority().is_none();
        host.is(FETCH_NAME) || (is_direct && (host.address().is_some() || host.is("localhost")))
    }

    fn entry(&self, request: &Request<Incoming>, target: String) -> Entry {
        // The trace knows only the built-in rules.
        let detector = &self.broker.sandbox.policy.detector;
        let target =
            if detector.custom_rules().is_empty() { target } else { detector.redact(&target).into_owned() };
        if request.method() == Method::CONNECT {
            return Entry::new(EventKind::FetchTunnel, target).with(field::ENTRANCE, "connect");
        }
        let entrance = match (&self.bound, request.uri().authority()) {
            (Some(_), _) => "tunnel",
            (None, Some(_)) => "proxy",
            (None, None) => "steered",
        };
        let method = request.method().as_str().as_bytes();
        let mut entry = Entry::new(EventKind::FetchRequest, target)
            .with(field::ENTRANCE, entrance)
            .with(field::METHOD, escape_bytes(&method[..method.len().min(MAX_METHOD_BYTES)]));
        if request.version() == Version::HTTP_2 {
            entry.set(field::HTTP2, true);
        }
        // A query often holds a token, so only its size is kept, and which of git's two services it names.
        if let Some(query) = request.uri().query() {
            entry.set(field::QUERY_BYTES, query.len());
            if let Some(service @ ("git-upload-pack" | "git-receive-pack")) = query.strip_prefix("service=") {
                entry.set(field::SERVICE, service);
            }
        }
        entry
    }
}
