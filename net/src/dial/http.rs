//! An HTTP connection to an upstream, in either version and by either route.

use std::net::SocketAddr;
use std::sync::Arc;

use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper::header::{COOKIE, HOST, HeaderMap, HeaderValue, TRANSFER_ENCODING};
use hyper::rt::Executor;
use hyper::{Request, Response, StatusCode, Uri, Version};
use hyper_util::rt::{TokioIo, TokioTimer};
use outgate_policy::{Destination, Guard, Refusal, Scheme};
use tokio_util::sync::DropGuard;

use super::early::HearsEarlyAnswers;
use super::http1_stream::{Http1Stream, NextHead};
use super::{Dialler, parent, upstream_failed};
use crate::Body;
use crate::tasks::Tasks;
use crate::{Recorded, Stream, WholeReads};

/// What one response may have waiting for a slow reader, and what all on a connection may.
const STREAM_WINDOW: u32 = 1 << 20;
const CONNECTION_WINDOW: u32 = 32 << 20;
const MAX_RESPONSE_HEAD: u32 = 256 << 10;
const MAX_RESPONSE_HEADERS: usize = 1024;

/// The version of HTTP that an upstream connection speaks.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum HttpVersion {
    Http1,
    /// And then another protocol, which a parent proxy passes only inside a tunnel.
    Http1ToUpgrade,
    /// Where the upstream offers it.
    Http2,
}

/// An HTTP connection to an upstream. Dropping it, and every share of it, closes the socket.
pub struct HttpConnection {
    pub address: SocketAddr,
    sender: Sender,
    next_head: NextHead,
    tasks: Arc<DropGuard>,
}

enum Sender {
    Origin(http1::SendRequest<Body>),
    /// Requests name their whole URL, and carry these headers too.
    Parent(http1::SendRequest<Body>, HeaderMap),
    Http2(http2::SendRequest<Body>),
}

impl Dialler {
    /// Resolves, connects and, for `https`, verifies the upstream's certificate.
    pub async fn open_http(
        &self,
        recorded: &Recorded,
        guard: Guard<'_>,
        (scheme, destination): (Scheme, &Destination),
        speaks: HttpVersion,
    ) -> Result<HttpConnection, Refusal> {
        let route = self.resolve(recorded, guard, destination).await?;
        let is_by_name = self.parent_for(destination).is_some_and(|parent| !parent.is_given_addresses);
        // Most proxies refuse a tunnel to port 80.
        if scheme == Scheme::Http && is_by_name && speaks != HttpVersion::Http1ToUpgrade {
            let (headers, (stream, address)) =
                (self.headers_for_parent()?, self.reach_parent(recorded, &route.addresses).await?);
            return HttpConnection::start_http1(stream, address, |sender| Sender::Parent(sender, headers))
                .await;
        }
        let (stream, address) = self.connect(recorded, &route).await?;
        if scheme == Scheme::Http {
            return HttpConnection::http1(stream, address).await;
        }
        let stream = self.start_tls(stream, &destination.host, speaks == HttpVersion::Http2).await?;
        match stream.get_ref().1.alpn_protocol() {
            Some(b"h2") => HttpConnection::http2(Box::new(stream), address).await,
            _ => HttpConnection::http1(Box::new(WholeReads::new(stream)), address).await,
        }
    }
}

impl HttpConnection {
    pub(super) async fn http1(stream: Stream, address: SocketAddr) -> Result<Self, Refusal> {
        Self::start_http1(stream, address, Sender::Origin).await
    }

    async fn start_http1(
        stream: Stream,
        address: SocketAddr,
        sender: impl FnOnce(http1::SendRequest<Body>) -> Sender,
    ) -> Result<Self, Refusal> {
        let ((tasks, guard), mut options) = (Tasks::new(), http1::Builder::new());
        options.preserve_header_case(true).title_case_headers(true).max_headers(MAX_RESPONSE_HEADERS);
        // The response is written anew, so the client is given only the reading that was made here.
        options
            .allow_spaces_after_header_name_in_responses(true)
            .allow_obsolete_multiline_headers_in_responses(true)
            .ignore_invalid_headers_in_responses(true);
        let next_head = NextHead::default();
        let (requests, connection) = options
            .handshake(TokioIo::new(Http1Stream::new(HearsEarlyAnswers::new(stream), next_head.clone())))
            .await
            .map_err(|error| upstream_failed(&error))?;
        tasks.execute(connection.with_upgrades());
        Ok(Self { address, sender: sender(requests), next_head, tasks: Arc::new(guard) })
    }

    async fn http2(stream: Stream, address: SocketAddr) -> Result<Self, Refusal> {
        let (tasks, guard) = Tasks::new();
        let mut options = http2::Builder::new(tasks.clone());
        options
            .timer(TokioTimer::new())
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_header_list_size(MAX_RESPONSE_HEAD);
        let (requests, connection) = options
            .handshake(TokioIo::new(HearsEarlyAnswers::new(stream)))
            .await
            .map_err(|error| upstream_failed(&error))?;
        tasks.execute(connection);
        Ok(Self {
            address,
            sender: Sender::Http2(requests),
            next_head: NextHead::default(),
            tasks: Arc::new(guard),
        })
    }

    /// Another hold on a connection that takes several requests at once.
    pub fn share(&self) -> Option<Self> {
        let Sender::Http2(requests) = &self.sender else { return None };
        Some(Self {
            address: self.address,
            sender: Sender::Http2(requests.clone()),
            next_head: self.next_head.clone(),
            tasks: self.tasks.clone(),
        })
    }

    pub fn is_shared(&self) -> bool {
        matches!(self.sender, Sender::Http2(_))
    }

    /// Waits until it can take a request. `false` if it never will.
    pub async fn ready(&mut self) -> bool {
        match &mut self.sender {
            Sender::Origin(requests) | Sender::Parent(requests, _) => requests.ready().await.is_ok(),
            Sender::Http2(requests) => requests.ready().await.is_ok(),
        }
    }

    /// `request` is as HTTP/1.1 has it: a path, and a `Host` header.
    pub async fn send(&mut self, mut request: Request<Body>) -> Result<Response<Incoming>, Refusal> {
        self.next_head.expect(&request);
        let response = match &mut self.sender {
            Sender::Origin(requests) => requests.send_request(join_cookies(request)).await,
            Sender::Parent(requests, headers) => {
                *request.uri_mut() = whole_url("http", &request)?;
                request.headers_mut().extend(headers.clone());
                let host = request.uri().host().unwrap_or_default().to_owned();
                match requests.send_request(request).await {
                    Ok(response) if response.status() == StatusCode::PROXY_AUTHENTICATION_REQUIRED => {
                        return Err(parent::refused(&host, response.status()));
                    }
                    other => other,
                }
            }
            Sender::Http2(requests) => {
                (*request.uri_mut(), *request.version_mut()) =
                    (whole_url("https", &request)?, Version::HTTP_2);
                request.headers_mut().remove(HOST);
                request.headers_mut().remove(TRANSFER_ENCODING);
                requests.send_request(request).await
            }
        };
        response.map_err(|error| upstream_failed(&error))
    }
}

fn whole_url(scheme: &str, request: &Request<Body>) -> Result<Uri, Refusal> {
    let host = request.headers().get(HOST).map_or(&[][..], HeaderValue::as_bytes);
    let path = request.uri().path_and_query().map_or("/", |path| path.as_str());
    let url = Uri::builder().scheme(scheme).authority(host).path_and_query(path).build();
    url.map_err(|error| upstream_failed(&error))
}

/// HTTP/2 clients send each cookie by itself, which HTTP/1.1 forbids.
fn join_cookies(mut request: Request<Body>) -> Request<Body> {
    let cookies: Vec<_> = request.headers().get_all(COOKIE).iter().map(HeaderValue::as_bytes).collect();
    if cookies.len() > 1
        && let Ok(joined) = HeaderValue::from_bytes(&cookies.join(&b"; "[..]))
    {
        request.headers_mut().insert(COOKIE, joined);
    }
    request
}
