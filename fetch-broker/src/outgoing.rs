//! A request's body under its cap and its secret check. The handler keeps a hold on it while hyper sends it, so that an
//! untouched one can go out on another connection, and a refused one can be read to its end.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use http_body_util::BodyExt;
use hyper::body::{Body, Bytes, Frame, SizeHint};
use outgate_brokers::Permit;
use outgate_brokers::http::Inbound;
use outgate_brokers::recording::BodyCopy;
use outgate_policy::Refusal;
use outgate_trace::{Detail, EventKind, field};
use parking_lot::Mutex;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::cap::Cap;
use crate::secret_check::{STEPS_AT_ONCE, SecretCheck};

pub(crate) struct RequestBody {
    shared: Arc<Mutex<Shared>>,
    cap: Cap,
    turn: u32,
    _loan: Option<DropGuard>,
}

struct Shared {
    body: Inbound,
    /// Only the newest loan reads.
    turn: u32,
    is_touched: bool,
    /// `None` for a loan of nothing, as most are.
    loan_ended: Option<CancellationToken>,
    checking: Option<Box<Checking>>,
    /// For the recording.
    copy: Option<BodyCopy>,
}

/// The secret check of a body that is on its way.
struct Checking {
    check: SecretCheck,
    permit: Arc<Permit>,
    /// Whether the next piece is one that was checked before the request was admitted.
    has_checked_next: bool,
    /// The piece that is being checked.
    waiting: Option<Bytes>,
}

impl RequestBody {
    pub(crate) fn new(body: Inbound, cap: Cap) -> Self {
        let shared =
            Shared { body, turn: 0, is_touched: false, loan_ended: None, checking: None, copy: None };
        Self { shared: Arc::new(Mutex::new(shared)), cap, turn: 0, _loan: None }
    }

    /// What has been put back in the body is taken to have passed `check`.
    pub(crate) fn check_with(&self, check: SecretCheck, permit: Arc<Permit>) {
        let mut shared = self.shared.lock();
        let has_checked_next = !shared.body.unread().is_empty();
        shared.checking = Some(Box::new(Checking { check, permit, has_checked_next, waiting: None }));
    }

    pub(crate) fn copy_to(&self, copy: BodyCopy) {
        self.shared.lock().copy = Some(copy);
    }

    pub(crate) fn lend(&self) -> Self {
        self.take_over(&mut self.shared.lock())
    }

    /// `None` if any of it has been read, or if there is none: the origin may then have the whole request.
    pub(crate) fn lend_again(&self) -> Option<Self> {
        let mut shared = self.shared.lock();
        (!shared.is_touched && !shared.body.is_end_stream()).then(|| self.take_over(&mut shared))
    }

    fn take_over(&self, shared: &mut Shared) -> Self {
        (shared.turn, shared.loan_ended) =
            (shared.turn + 1, (!shared.body.is_end_stream()).then(CancellationToken::new));
        let loan = shared.loan_ended.clone().map(CancellationToken::drop_guard);
        Self { shared: self.shared.clone(), cap: self.cap, turn: shared.turn, _loan: loan }
    }

    /// Completes once hyper has sent all of the newest loan, or given it up.
    pub(crate) async fn loan_ended(&self) {
        let ended = self.shared.lock().loan_ended.clone();
        if let Some(ended) = ended {
            ended.cancelled().await;
        }
    }

    pub(crate) async fn discard(&self) {
        self.shared.lock().checking = None;
        let mut rest = Self { cap: Cap::default(), ..self.lend() };
        while let Some(Ok(_)) = rest.frame().await {}
    }
}

impl Body for RequestBody {
    type Data = Bytes;
    type Error = Refusal;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Refusal>>> {
        let Self { shared, cap, turn, .. } = self.get_mut();
        let mut shared = shared.lock();
        // Its request has failed, and hyper is about to drop it.
        if shared.turn != *turn {
            return Poll::Pending;
        }
        let Shared { body, is_touched, checking, copy, .. } = &mut *shared;
        if let Some(checking) = checking.as_mut().filter(|checking| checking.waiting.is_some()) {
            return checking.poll_waiting(cx);
        }
        let next = ready!(Pin::new(&mut *body).poll_frame(cx)).transpose();
        *is_touched = true;
        if let (Some(copy), Ok(frame)) = (copy, &next) {
            let data = frame.as_ref().and_then(Frame::data_ref);
            copy.push(data.map_or(&[], |data| data), data.is_none() || body.is_end_stream());
        }
        let Some(frame) = next? else { return Poll::Ready(None) };
        cap.take(frame.data_ref().map_or(0, Bytes::len))?;
        match checking {
            Some(checking) => checking.poll_new(frame, cx),
            None => Poll::Ready(Some(Ok(frame))),
        }
    }

    fn is_end_stream(&self) -> bool {
        let shared = self.shared.lock();
        shared.body.is_end_stream()
            && shared.checking.as_ref().is_none_or(|checking| checking.waiting.is_none())
    }

    fn size_hint(&self) -> SizeHint {
        self.shared.lock().body.size_hint()
    }
}

impl Checking {
    fn poll_new(
        &mut self,
        frame: Frame<Bytes>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Refusal>>> {
        if let Some(trailers) = frame.trailers_ref() {
            let checked = self.check.check_trailers(trailers);
            record_secrets(&mut self.check, checked, &self.permit)?;
        }
        let is_checked = std::mem::take(&mut self.has_checked_next);
        let Some(data) = frame.data_ref().filter(|_| !is_checked) else {
            return Poll::Ready(Some(Ok(frame)));
        };
        self.check.push(data);
        self.waiting = Some(data.clone());
        self.poll_waiting(cx)
    }

    fn poll_waiting(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Refusal>>> {
        for _ in 0..STEPS_AT_ONCE {
            let stepped = self.check.step("body");
            if !record_secrets(&mut self.check, stepped, &self.permit)? {
                return Poll::Ready(self.waiting.take().map(|data| Ok(Frame::data(data))));
            }
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }
}

/// Puts what `check` has just found in the trace: with the refusal, or else in an event before the bytes go out.
pub(crate) fn record_secrets<T>(
    check: &mut SecretCheck,
    checked: Result<T, Refusal>,
    permit: &Permit,
) -> Result<T, Refusal> {
    match (check.take_notes(), &checked) {
        (Some(notes), Ok(_)) => {
            permit.record(EventKind::FetchSecret, Detail::default().with(field::SECRETS, notes))?
        }
        (Some(notes), Err(_)) => permit.note(field::SECRETS, notes),
        (None, _) => {}
    }
    checked
}
