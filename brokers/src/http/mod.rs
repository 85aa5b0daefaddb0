//! HTTP as every broker serves it. hyper does all the framing.

mod body;
mod http2;
mod odd_targets;
mod outgoing_frames;
mod own_answer;
mod request;
mod response;

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

pub use body::{Delivered, Inbound, MeteredBody, chunks};
pub use http2::serve_http2;
use hyper::body::Incoming;
use hyper::{Method, Request, Response};
use hyper_util::rt::{TokioIo, TokioTimer};
#[cfg(any(test, feature = "fuzzing"))]
pub use odd_targets::fuzzing::fuzz_targets;
pub use odd_targets::restore_target;
use outgate_net::Offer;
pub use outgate_net::{Body, BoxError, RawTarget, full};
use outgate_policy::{Reason, Scheme};
pub use request::{head_bytes, shown_target, target_of};
pub use response::{health, json, one_line, raw_refusal, refusal, why};
pub(crate) use response::{raw_challenge, raw_health};

use self::odd_targets::{Http1Targets, Rewritten};
use crate::{Certificates, Client, SandboxView};

/// The request line and the headers together.
pub(crate) const MAX_HEAD_BYTES: usize = 64 << 10;
pub(crate) const MAX_HEADERS: usize = 256;
/// The most that hyper reads ahead, and so the largest piece in which a body moves.
const MAX_BUFFER_BYTES: usize = 4 * MAX_HEAD_BYTES;

/// Serves HTTP/1.1 requests until the connection ends or is upgraded, and records what hyper itself refused.
pub async fn serve<F>(sandbox: &SandboxView, client: Client, handle: impl Fn(Request<Incoming>) -> F)
where
    F: Future<Output = Response<Body>>,
{
    let Some(options) = sandbox.spec().http else { return };
    let connection = client.handle();
    let context = client.context().clone();
    let is_handled = Arc::new(AtomicBool::new(false));
    let token = client.token.clone();
    let tunnel = client.tunnel.clone();
    let client = own_answer::ParseErrorRewriter::new(client, is_handled.clone());
    let client = Rewritten::new(client, Http1Targets::new(options.is_proxy));
    let service = hyper::service::service_fn(|request| {
        is_handled.store(true, Relaxed);
        let response = match token.as_deref().is_some_and(|own| names_another(sandbox, &request, own)) {
            true => Err(response::misdirected(sandbox, &context)),
            false => Ok(handle(request)),
        };
        async move {
            Ok::<_, Infallible>(match response {
                Ok(response) => response.await,
                Err(refusal) => refusal,
            })
        }
    });
    let served = hyper::server::conn::http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(sandbox.limits().header_timeout)
        .max_buf_size(MAX_BUFFER_BYTES)
        .max_headers(MAX_HEADERS)
        .half_close(true)
        .preserve_header_case(options.is_proxy)
        .title_case_headers(options.title_case_headers)
        .auto_date_header(false)
        .serve_connection(TokioIo::new(client), service)
        .with_upgrades()
        .await;
    let mut refusal = match served {
        Err(error) if error.is_parse_too_large() => request::too_large(),
        Err(error) if error.is_parse() => request::bad(&format!("the request is malformed: {error}")),
        Err(error) if error.is_timeout() && connection.client_spoke_last() => sandbox.too_slow(),
        Err(error) => return tracing::debug!(sandbox = %sandbox.id, "a client's connection failed: {error}"),
        Ok(()) => return,
    };
    if tunnel.is_some() && refusal.reason == Reason::BadRequest {
        refusal.fix += "; for another protocol inside TLS, give the host a rule with inspect = false";
    }
    sandbox.refuse_connection(&context, tunnel.unwrap_or_default(), refusal);
}

/// A client that acts for several sandboxes may keep one connection for them all.
fn names_another(sandbox: &SandboxView, request: &Request<Incoming>, own: &str) -> bool {
    let target = request.uri().path_and_query().map_or("", |target| target.as_str());
    let header = |name: &str| request.headers().get(name).map(|value| value.as_bytes());
    crate::token::token_of(sandbox.spec().token_places(), target, header).is_some_and(|given| given != own)
}

/// Serves plain HTTP, or TLS under the broker's own certificate, for a broker that answers for itself.
/// `handle` is told which.
pub async fn serve_plain_or_tls<F>(
    sandbox: &SandboxView,
    certificates: &Certificates,
    mut client: Client,
    handle: impl Fn(Request<Incoming>, Scheme) -> F,
) where
    F: Future<Output = Response<Body>>,
{
    if client.is_inside_own_tls {
        return serve(sandbox, client, |request| handle(request, Scheme::Https)).await;
    }
    let Some(first) = sandbox.first_byte(&mut client).await else { return };
    if first != Client::TLS_HANDSHAKE_RECORD {
        serve(sandbox, client, |request| handle(request, Scheme::Http)).await;
    } else if let Some(client) = certificates.accept(sandbox, client, None, Offer::Http1).await {
        serve(sandbox, client, |request| handle(request, Scheme::Https)).await;
    }
}

pub fn asks_why<B>(request: &Request<B>) -> bool {
    request.method() == Method::GET && request.uri().path() == "/why"
}
