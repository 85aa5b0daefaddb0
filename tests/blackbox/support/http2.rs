//! HTTP/2 on both sides of the broker.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use http_body_util::BodyExt;
use http_body_util::channel::{Channel, Sender};
use hyper::body::{Bytes, Frame, Incoming};
use hyper::client::conn::http2::{SendRequest, handshake};
use hyper::http::response::Parts;
use hyper::{HeaderMap, Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use outgate_brokers::http::{Body, BoxError, full};
use outgate_fixtures::Connection;
use outgate_net::Offer;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use tokio::runtime::Runtime;
use tokio::sync::Notify;

use super::World;

fn runtime() -> Runtime {
    tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap()
}

/// `h2.test`, which speaks nothing else. It sends each request's headers, body and trailers back.
pub(crate) struct Http2Origin {
    connections: Arc<AtomicUsize>,
    retire: Arc<Notify>,
    _runtime: Runtime,
}

impl Http2Origin {
    pub(crate) fn start(world: &mut World) -> Self {
        let runtime = runtime();
        let connections = Arc::<AtomicUsize>::default();
        let config = world.authority.server_config(&["h2.test"], Offer::Http2First).unwrap();
        let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
        world.routes += &format!("'h2.test:443' = '{}'\n", listener.local_addr().unwrap());
        let count = connections.clone();
        let retire = Arc::<Notify>::default();
        let retired = retire.clone();
        runtime.spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                count.fetch_add(1, Relaxed);
                let stream = tokio_rustls::TlsAcceptor::from(config.clone()).accept(stream).await.unwrap();
                let server = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
                let connection =
                    server.serve_connection(TokioIo::new(stream), hyper::service::service_fn(echo));
                let retired = retired.clone();
                tokio::spawn(async move {
                    let mut connection = std::pin::pin!(connection);
                    tokio::select! {
                        _ = connection.as_mut() => return,
                        () = retired.notified() => connection.as_mut().graceful_shutdown(),
                    }
                    _ = connection.await;
                });
            }
        });
        Self { connections, retire, _runtime: runtime }
    }

    /// Sends GOAWAY on a connection, and lets its open streams finish.
    pub(crate) fn retire(&self) {
        self.retire.notify_one();
    }

    pub(crate) fn connections(&self) -> usize {
        self.connections.load(Relaxed)
    }
}

async fn echo(request: Request<Incoming>) -> Result<Response<Incoming>, Infallible> {
    let (head, body) = request.into_parts();
    let mut response = Response::new(body);
    *response.headers_mut() = head.headers;
    if let Some(te) = response.headers_mut().remove("te") {
        response.headers_mut().insert("seen-te", te);
    }
    Ok(response)
}

/// A steered client that insists on HTTP/2.
pub(crate) struct Http2 {
    requests: SendRequest<Body>,
    runtime: Runtime,
}

/// One request whose two bodies are both still open.
pub(crate) struct Call<'a> {
    pub(crate) head: Parts,
    out: Option<Sender<Bytes, BoxError>>,
    back: Incoming,
    runtime: &'a Runtime,
}

impl Http2 {
    pub(crate) fn open(world: &World, broker: SocketAddr, host: &str) -> Self {
        let mut roots = rustls::RootCertStore::empty();
        roots.add(CertificateDer::from_pem_slice(world.broker_authority().as_bytes()).unwrap()).unwrap();
        let mut config =
            rustls::ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
                .with_safe_default_protocol_versions()
                .unwrap()
                .with_root_certificates(roots)
                .with_no_client_auth();
        config.alpn_protocols = vec![b"h2".to_vec()];
        let socket = Connection::open(broker).unwrap().socket;
        let runtime = runtime();
        socket.set_nonblocking(true).unwrap();
        let requests = runtime.block_on(async {
            let name = host.to_owned().try_into().unwrap();
            let socket = tokio::net::TcpStream::from_std(socket).unwrap();
            let stream =
                tokio_rustls::TlsConnector::from(Arc::new(config)).connect(name, socket).await.unwrap();
            let (requests, connection) = handshake(TokioExecutor::new(), TokioIo::new(stream)).await.unwrap();
            tokio::spawn(connection);
            requests
        });
        Self { requests, runtime }
    }

    pub(crate) fn get(&self, url: &str, headers: &[(&str, &str)]) -> Call<'_> {
        self.start("GET", url, headers, full(""), None)
    }

    /// Returns at the response's head. With `whole`, the request's body has ended by then.
    pub(crate) fn post(&self, url: &str, headers: &[(&str, &str)], whole: Option<&str>) -> Call<'_> {
        let (mut out, body) = Channel::new(4);
        let out = match whole {
            Some(text) => {
                out.try_send(Frame::data(text.to_owned().into())).unwrap();
                drop(out);
                None
            }
            None => Some(out),
        };
        self.start("POST", url, headers, body.boxed_unsync(), out)
    }

    fn start(
        &self,
        method: &str,
        url: &str,
        headers: &[(&str, &str)],
        body: Body,
        out: Option<Sender<Bytes, BoxError>>,
    ) -> Call<'_> {
        let request =
            headers.iter().fold(Request::builder().method(method).uri(url), |request, (name, value)| {
                request.header(*name, *value)
            });
        let response = wait(&self.runtime, self.requests.clone().send_request(request.body(body).unwrap()));
        let (head, back) = response.unwrap().into_parts();
        Call { head, out, back, runtime: &self.runtime }
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.requests.is_closed()
    }
}

/// The limit only turns a hang into a failure.
fn wait<T>(runtime: &Runtime, future: impl Future<Output = T>) -> T {
    runtime.block_on(async { tokio::time::timeout(Duration::from_secs(30), future).await }).unwrap()
}

impl Call<'_> {
    pub(crate) fn header(&self, name: &str) -> &str {
        self.head.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }

    pub(crate) fn send(&mut self, text: &str) {
        wait(self.runtime, self.out.as_mut().unwrap().send_data(text.to_owned().into())).unwrap();
    }

    /// `None` if the stream was cut.
    pub(crate) fn piece(&mut self) -> Option<Bytes> {
        wait(self.runtime, self.back.frame())?.ok()?.into_data().ok()
    }

    /// Ends the request with `trailers`, and returns the rest of the response.
    pub(crate) fn finish(mut self, trailers: &[(&'static str, &str)]) -> (String, HeaderMap) {
        if let Some(mut out) = self.out.take() {
            let trailers =
                trailers.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
            wait(self.runtime, out.send_trailers(trailers.collect())).unwrap();
        }
        let rest = wait(self.runtime, self.back.collect()).unwrap();
        let trailers = rest.trailers().cloned().unwrap_or_default();
        (String::from_utf8(rest.to_bytes().into()).unwrap(), trailers)
    }
}
