//! HTTP/2 from a sandbox, inside TLS that a broker has ended.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use http_body_util::BodyExt;
use hyper::body::{Frame, Incoming};
use hyper::header::{EXPECT, HeaderMap};
use hyper::{Request, Response};
use hyper_util::rt::{TokioIo, TokioTimer};
use outgate_net::Tasks;
use outgate_policy::{Reason, Refusal};

use super::body::holding;
use super::odd_targets::{HEADER_TABLE_BYTES, Http2Targets, Rewritten, STREAM_HEADER};
use super::outgoing_frames::{FrameSignals, OutgoingFrames};
use super::{Body, MAX_HEAD_BYTES};
use crate::{Client, SandboxView};

pub(super) const MAX_STREAMS: u32 = 100;
/// What one request's body may have waiting. The connection has room for all of them, so that one
/// that is held up stops no other.
const STREAM_WINDOW: u32 = 256 << 10;

/// Every request is a task of its own, which ends with this future.
pub async fn serve_http2<F>(
    sandbox: &Arc<SandboxView>,
    client: Client,
    handle: impl Fn(Request<Incoming>) -> F,
) where
    F: Future<Output = Response<Body>> + Send + 'static,
{
    // Each open request holds a share of it.
    let was_used = Arc::new(AtomicBool::new(false));
    let announced = Arc::new(FrameSignals::default());
    let target = client.tunnel.clone().unwrap_or_default();
    let socket = client.handle();
    let context = client.context().clone();
    let client = OutgoingFrames::new(client, sandbox.clone(), target.clone(), announced.clone());
    let client = Rewritten::new(client, Http2Targets::default());
    let service = hyper::service::service_fn(|mut request: Request<Incoming>| {
        was_used.store(true, Relaxed);
        if let Some(stream) = take_expectation(request.headers_mut()) {
            announced.continues.lock().push(stream);
        }
        let open = was_used.clone();
        let sandbox = sandbox.clone();
        let announced = announced.clone();
        let context = context.clone();
        let admitted = sandbox.stream_slot("HTTP/2 requests open at").map(|slot| (slot, handle(request)));
        async move {
            let response = match admitted {
                Ok((slot, response)) => response.await.map(|body| holding(body, (slot, open))),
                Err(refusal) => super::refusal(&sandbox.refuse_connection(&context, String::new(), refusal)),
            };
            announced.heads.fetch_add(1, Relaxed);
            let count_trailers = move |frame: &Frame<_>| {
                announced.heads.fetch_add(frame.is_trailers().into(), Relaxed);
            };
            Ok::<_, Infallible>(response.map(|body| body.inspect_frame(count_trailers)))
        }
    });
    let (tasks, _ends_them) = Tasks::new();
    let mut connection = pin!(
        hyper::server::conn::http2::Builder::new(tasks)
            .timer(TokioTimer::new())
            .max_concurrent_streams(MAX_STREAMS)
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(MAX_STREAMS * STREAM_WINDOW)
            // Twice the limit, so that a head just over it gets a refusal that explains itself.
            .max_header_list_size(2 * MAX_HEAD_BYTES as u32)
            .header_table_size(HEADER_TABLE_BYTES)
            .auto_date_header(false)
            .serve_connection(TokioIo::new(client), service)
    );
    // As over HTTP/1.1, a connection that is merely kept alive is closed, and that is no refusal.
    let served = loop {
        match tokio::time::timeout(sandbox.limits().header_timeout, connection.as_mut()).await {
            Ok(served) => break served,
            Err(_) if was_used.swap(false, Relaxed) || Arc::strong_count(&was_used) > 1 => {}
            Err(_) => {
                connection.as_mut().graceful_shutdown();
                // A response's last bytes may still be waiting for a slow reader.
                tokio::select! {
                    served = connection => break served,
                    () = socket.idle_for(sandbox.limits().idle_timeout) => return,
                }
            }
        }
    };
    let cause = served.err().and_then(|error| {
        let cause = std::error::Error::source(&error)?.downcast_ref::<h2::Error>()?;
        cause.is_library().then(|| cause.to_string())
    });
    if let Some(cause) = cause {
        let message = format!("the client broke the rules of HTTP/2: {cause}");
        sandbox.refuse_connection(
            &context,
            target,
            Refusal::new(Reason::BadRequest, message, "send well-formed HTTP/2"),
        );
    }
}

/// The request's stream, if its client waits for `100 Continue`.
fn take_expectation(headers: &mut HeaderMap) -> Option<u32> {
    let stream = headers.remove(STREAM_HEADER)?;
    headers.remove(EXPECT)?;
    stream.to_str().ok()?.parse().ok()
}
