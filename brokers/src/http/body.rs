//! Bodies that are metered as they stream. None holds more than the frame in hand.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};
use http_body_util::{BodyExt, BodyStream};
use hyper::body::{Body as HttpBody, Frame, Incoming, SizeHint};
use outgate_policy::{Reason, Refusal};
use tokio::time::{Sleep, timeout};

use super::{Body, BoxError};
use crate::Permit;
use crate::connection::handle::{LINGER, LINGER_QUIET};
use crate::refusals::client_gone;

/// `body`, which keeps `held` until it has been sent or given up.
pub(super) fn holding(body: Body, held: impl Send + 'static) -> Body {
    body.map_err(move |error| {
        let _held = &held;
        error
    })
    .boxed_unsync()
}

/// A body from the sandbox. It fails if the client stalls.
pub struct Inbound {
    /// `None` once it has ended.
    body: Option<Incoming>,
    /// Bytes that were looked at, and are to be read again.
    unread: Bytes,
    timeout: Duration,
    /// Runs only while we are waiting for the client, not while the next hop holds us back.
    stall: Option<Pin<Box<Sleep>>>,
    lingers: bool,
}

impl Inbound {
    pub fn new(body: Incoming, timeout: Duration) -> Self {
        Self { body: Some(body), unread: Bytes::new(), timeout, stall: None, lingers: false }
    }

    /// For HTTP/2, where dropping a body resets its stream, and some clients then lose the answer or
    /// wait for ever. The rest is discarded first, as a closed connection's is.
    pub fn lingering(mut self) -> Self {
        self.lingers = true;
        self
    }

    /// The next bytes. Trailers are passed over.
    pub async fn data(&mut self) -> Result<Option<Bytes>, Refusal> {
        Ok(self.frame().await.transpose()?.map(|frame| frame.into_data().unwrap_or_default()))
    }

    /// Whether [`Inbound::put_back`] has been given all of it.
    pub fn is_all_read(&self) -> bool {
        self.body.as_ref().is_none_or(Incoming::is_end_stream)
    }

    /// What [`Inbound::put_back`] was given.
    pub fn unread(&self) -> &Bytes {
        &self.unread
    }

    /// `bytes` are all that has been read.
    pub fn put_back(&mut self, bytes: Bytes) {
        self.unread = bytes;
    }
}

impl Drop for Inbound {
    fn drop(&mut self) {
        if let Some(mut body) = self.body.take().filter(|body| self.lingers && !body.is_end_stream()) {
            tokio::spawn(timeout(LINGER, async move {
                while let Ok(Some(Ok(_))) = timeout(LINGER_QUIET, body.frame()).await {}
            }));
        }
    }
}

impl HttpBody for Inbound {
    type Data = Bytes;
    type Error = Refusal;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Refusal>>> {
        if !self.unread.is_empty() {
            return Poll::Ready(Some(Ok(Frame::data(std::mem::take(&mut self.unread)))));
        }
        let timeout = self.timeout;
        let Some(body) = &mut self.body else { return Poll::Ready(None) };
        let Poll::Ready(next) = Pin::new(body).poll_frame(cx) else {
            ready!(self.stall.get_or_insert_with(|| Box::pin(tokio::time::sleep(timeout))).as_mut().poll(cx));
            let fix = "send it again, or raise limits.body_timeout";
            let refusal = Refusal::new(Reason::TooSlow, format!("the body stalled for {timeout:?}"), fix);
            return Poll::Ready(Some(Err(refusal.by("limits.body_timeout"))));
        };
        self.stall = None;
        if next.is_none() {
            self.body = None;
        }
        Poll::Ready(next.map(|frame| frame.map_err(|_| client_gone())))
    }

    fn is_end_stream(&self) -> bool {
        self.unread.is_empty() && self.body.as_ref().is_none_or(Incoming::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        let rest = self.body.as_ref().filter(|body| !body.is_end_stream());
        match rest.map_or(Some(0), |body| body.size_hint().exact()) {
            Some(rest) => SizeHint::with_exact(rest.saturating_add(self.unread.len() as u64)),
            None => SizeHint::new(),
        }
    }
}

/// The bytes of a body from the sandbox, for a broker that keeps them.
pub fn chunks(body: Incoming, timeout: Duration) -> impl Stream<Item = Result<Bytes, Refusal>> {
    BodyStream::new(Inbound::new(body, timeout)).map_ok(|frame| frame.into_data().unwrap_or_default())
}

/// A body on its way out of the sandbox. Each frame is paid for before it is passed on.
pub struct MeteredBody<B> {
    source: B,
    permit: Arc<Permit>,
}

impl<B: HttpBody<Data = Bytes, Error = Refusal> + Send + Unpin + 'static> MeteredBody<B> {
    pub fn body(source: B, permit: Arc<Permit>) -> Body {
        Self { source, permit }.map_err(BoxError::from).boxed_unsync()
    }

    fn cost(&self, frame: &Frame<Bytes>) -> usize {
        // Where a client breaks its chunks carries information too, so their framing counts.
        const CHUNK_FRAMING: usize = "ffff\r\n\r\n".len();
        let framing = if self.size_hint().exact().is_none() { CHUNK_FRAMING } else { 0 };
        frame.data_ref().map_or(0, Bytes::len)
            + frame.trailers_ref().map_or(0, super::request::header_bytes)
            + framing
    }
}

impl<B: HttpBody<Data = Bytes, Error = Refusal> + Send + Unpin + 'static> HttpBody for MeteredBody<B> {
    type Data = Bytes;
    type Error = Refusal;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Refusal>>> {
        Poll::Ready(ready!(Pin::new(&mut self.source).poll_frame(cx)).map(|frame| {
            let frame = frame.map_err(|refusal| self.permit.fail(refusal))?;
            self.permit.spend(self.cost(&frame) as u64).map(|()| frame)
        }))
    }

    fn is_end_stream(&self) -> bool {
        self.source.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.source.size_hint()
    }
}

/// A body for the sandbox. It keeps the permit, so the end is recorded when the last byte has gone.
pub struct Delivered<B> {
    body: B,
    permit: Arc<Permit>,
    reason: &'static str,
}

impl<B: HttpBody<Data = Bytes, Error = Refusal> + Send + Unpin + 'static> Delivered<B> {
    /// `reason` is the end event's, if all of the body is delivered.
    pub fn body(body: B, permit: Arc<Permit>, reason: &'static str) -> Body {
        if body.is_end_stream() {
            permit.succeed(reason);
        }
        Self { body, permit, reason }.map_err(BoxError::from).boxed_unsync()
    }
}

impl<B: HttpBody<Data = Bytes, Error = Refusal> + Unpin> HttpBody for Delivered<B> {
    type Data = Bytes;
    type Error = Refusal;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Refusal>>> {
        let next = ready!(Pin::new(&mut self.body).poll_frame(cx))
            .map(|frame| frame.map_err(|refusal| self.permit.fail(refusal)));
        if let Some(Ok(frame)) = &next {
            self.permit.count_in(frame.data_ref().map_or(0, Bytes::len) as u64);
        }
        // hyper stops asking once it has a declared length's worth, or the trailers.
        if next.as_ref().is_none_or(|frame| frame.as_ref().is_ok_and(Frame::is_trailers))
            || self.body.is_end_stream()
        {
            self.permit.succeed(self.reason);
        }
        Poll::Ready(next)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
