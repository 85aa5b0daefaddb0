//! An origin's response on its way to the sandbox: capped, scrubbed, and never held longer than that needs.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use hyper::body::{Body, Bytes, Frame, Incoming, SizeHint};
use hyper::header::HeaderMap;
use outgate_net::upstream_failed;
use outgate_policy::Refusal;

use crate::cap::Cap;
use crate::pool::PooledConnection;
use crate::range::Trim;
use crate::scrubbing::Scrubbing;

/// The most that is read of a body before its head goes out.
pub(crate) const MAX_GATHERED: usize = 64 << 10;
/// After so many steps of scrubbing that give nothing to send, other tasks get a turn.
const STEPS_AT_ONCE: usize = 16;

pub(crate) type Silence = Pin<Box<dyn Future<Output = Refusal> + Send>>;

/// It is polled only while the client keeps up, so silence here is the origin's.
pub(crate) struct FromOrigin {
    body: Incoming,
    /// Given back at the body's end.
    pooled: Option<PooledConnection>,
    silence: Silence,
}

impl FromOrigin {
    pub(crate) fn new(body: Incoming, pooled: PooledConnection, silence: Silence) -> Self {
        let mut this = Self { body, pooled: Some(pooled), silence };
        this.release_if(false);
        this
    }

    fn release_if(&mut self, has_ended: bool) {
        self.pooled
            .take_if(|_| has_ended || self.body.is_end_stream())
            .into_iter()
            .for_each(PooledConnection::give_back);
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Frame<Bytes>>, Refusal>> {
        let Poll::Ready(next) = Pin::new(&mut self.body).poll_frame(cx) else {
            return self.silence.as_mut().poll(cx).map(Err);
        };
        let frame = next.transpose().map_err(|error| upstream_failed(&error))?;
        self.release_if(frame.as_ref().is_none_or(Frame::is_trailers));
        Poll::Ready(Ok(frame))
    }
}

pub(crate) struct ResponseBody {
    source: FromOrigin,
    cap: Cap,
    scrubbing: Option<Box<Scrubbing>>,
    trim: Option<Trim>,
    /// Once the data has ended: the trailers that are still to go out.
    ending: Option<Option<HeaderMap>>,
    /// What was read before the head went out.
    gathered: Vec<u8>,
}

impl ResponseBody {
    pub(crate) fn new(
        source: FromOrigin,
        cap: Cap,
        scrubbing: Option<Box<Scrubbing>>,
        trim: Option<Trim>,
    ) -> Result<Self, Refusal> {
        cap.check(trim.as_ref().map_or(source.body.size_hint().lower(), |trim| trim.to_take))?;
        Ok(Self { source, cap, scrubbing, trim, ending: None, gathered: Vec::new() })
    }

    /// Reads a short answer whole, so that it goes out with its head, or a refusal goes out in its place.
    pub(crate) async fn gather(&mut self) -> Result<(), Refusal> {
        const TIMEOUT: Duration = Duration::from_millis(500);
        let read = async {
            while self.ending.is_none() && self.gathered.len() < MAX_GATHERED {
                match std::future::poll_fn(|cx| self.poll(cx)).await?.map(Frame::into_data) {
                    Some(Ok(data)) => self.gathered.extend_from_slice(&data),
                    last => self.ending = Some(last.and_then(|frame| frame.err()?.into_trailers().ok())),
                }
            }
            Ok(())
        };
        tokio::time::timeout(TIMEOUT, read).await.unwrap_or(Ok(()))
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Frame<Bytes>>, Refusal>> {
        for _ in 0..STEPS_AT_ONCE {
            if self.trim.as_ref().is_some_and(|trim| trim.to_take == 0) {
                self.ending = Some(None);
            }
            if let Some(trailers) = &mut self.ending {
                return Poll::Ready(Ok(trailers.take().map(Frame::trailers)));
            }
            let scrubbed = self.scrubbing.as_mut().map(|scrubbing| scrubbing.step()).transpose()?.flatten();
            let data = match scrubbed {
                Some(data) => data,
                None => ready!(self.read(cx))?,
            };
            let data = match &mut self.trim {
                Some(trim) => trim.cut(data),
                None => data,
            };
            if !data.is_empty() {
                return Poll::Ready(self.cap.take(data.len()).map(|()| Some(Frame::data(data))));
            }
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    /// Takes the origin's next frame, and returns what can go out at once.
    fn read(&mut self, cx: &mut Context<'_>) -> Poll<Result<Bytes, Refusal>> {
        Poll::Ready(match (ready!(self.source.poll(cx))?.map(Frame::into_data), &mut self.scrubbing) {
            (Some(Ok(data)), Some(scrubbing)) => {
                scrubbing.push(data);
                Ok(Bytes::new())
            }
            (Some(Ok(data)), None) => Ok(data),
            (last, _) => {
                let trailers = self.ending.insert(last.and_then(|frame| frame.err()?.into_trailers().ok()));
                self.scrubbing
                    .take()
                    .map_or(Ok(Bytes::new()), |scrubbing| scrubbing.finish(trailers.as_mut()))
            }
        })
    }
}

impl Body for ResponseBody {
    type Data = Bytes;
    type Error = Refusal;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Refusal>>> {
        if !self.gathered.is_empty() {
            return Poll::Ready(Some(Ok(Frame::data(std::mem::take(&mut self.gathered).into()))));
        }
        self.poll(cx).map(Result::transpose)
    }

    fn is_end_stream(&self) -> bool {
        match (&self.ending, &self.trim) {
            _ if !self.gathered.is_empty() => false,
            (Some(trailers), _) => trailers.is_none(),
            (None, Some(trim)) => trim.to_take == 0,
            (None, None) => {
                self.source.body.is_end_stream()
                    && self.scrubbing.as_ref().is_none_or(|scrubbing| scrubbing.holds_nothing())
            }
        }
    }

    /// It is asked for once, as the head goes out.
    fn size_hint(&self) -> SizeHint {
        let is_as_it_came = self.gathered.is_empty()
            && self.trim.is_none()
            && self.scrubbing.as_ref().is_none_or(|scrubbing| scrubbing.holds_nothing());
        if is_as_it_came { self.source.body.size_hint() } else { SizeHint::new() }
    }
}
