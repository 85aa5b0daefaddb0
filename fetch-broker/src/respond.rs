//! Hands a response to the sandbox, whether it is the origin's or a recording's.

use std::sync::Arc;
use std::time::Duration;

use hyper::body::Bytes;
use hyper::http::response::Parts;
use hyper::{Method, Response, StatusCode};
use outgate_brokers::Permit;
use outgate_brokers::http::{Body, Delivered};
use outgate_brokers::recording::{PendingExchange, RecordedBody, Replayed, ReplayedBody, recorded_refusal};
use outgate_policy::{Reason, Refusal, Target};
use outgate_trace::field;
use outgate_trace::recording::{RecordedResponse, RecordedResult};

use crate::accounts::OpenCall;
use crate::admit::Verdict;
use crate::api_request::ApiRequest;
use crate::api_response::{ReadBody, Reading};
use crate::cap::Cap;
use crate::replay::never_recorded;
use crate::{FetchBroker, headers};

/// How much longer than the recorded client a replay waits, where no answer came.
const UNANSWERED_MARGIN: Duration = Duration::from_secs(5);

/// One request that has been let through.
#[derive(Clone, Copy)]
pub(crate) struct Trip<'a> {
    pub(crate) method: &'a Method,
    pub(crate) target: &'a Target,
    /// A WebSocket's URL, as the trace has it.
    pub(crate) socket_target: &'a str,
    pub(crate) api: Option<&'a ApiRequest>,
    pub(crate) permit: &'a Arc<Permit>,
    pub(crate) head_bytes: u64,
    pub(crate) is_push: bool,
}

/// What goes with a request until its response has a body to take it over.
#[derive(Default)]
pub(crate) struct Outstanding {
    pub(crate) call: Option<Box<OpenCall>>,
    pub(crate) exchange: Option<Box<PendingExchange>>,
}

/// How a response's body is treated on its way to the sandbox.
pub(crate) struct Delivery {
    reading: Option<Box<Reading>>,
    /// The head as it was before `reading` changed it, if the sandbox is recorded.
    recorded: Option<Box<RecordedResponse>>,
}

impl FetchBroker {
    /// Notes what a response's head says for later requests.
    pub(crate) fn note_response(&self, head: &Parts, verdict: &Verdict, trip: Trip<'_>) {
        self.redirects.note(head, trip.target, verdict, trip.permit, self.sandbox.limits().redirect_timeout);
        self.tickets.note(verdict, trip.target, head);
    }

    /// `has_credential` says whether the policy's credential went with the request.
    pub(crate) fn plan_delivery(
        &self,
        head: &mut Parts,
        (verdict, has_credential): (&Verdict, bool),
        outstanding: &mut Outstanding,
        trip: Trip<'_>,
    ) -> Result<Delivery, Refusal> {
        let recorded = outstanding.exchange.as_ref().map(|_| Box::new(PendingExchange::response_of(head)));
        let may_issue_tickets = has_credential && head.status == StatusCode::OK && verdict.rule.api.is_none();
        let reading = match may_issue_tickets.then(|| self.tickets.reader(trip.method, trip.target)).flatten()
        {
            Some(reader) => Reading::of_document(reader),
            None if verdict.redirect.is_some() => Reading::default(),
            None => {
                let call = outstanding.call.take().map(|call| *call);
                Reading::under(&verdict.rule, (trip.method, trip.target), trip.api, call, head)?
            }
        };
        Ok(Delivery { reading: (!reading.is_idle()).then(|| Box::new(reading)), recorded })
    }

    pub(crate) async fn respond_from_recording(
        &self,
        Replayed { position, exchange, folder }: Replayed,
        verdict: &Verdict,
        outstanding: &mut Outstanding,
        trip: Trip<'_>,
    ) -> Result<Response<Body>, Refusal> {
        trip.permit.note(field::REPLAYED, position);
        let recorded = match exchange.result {
            RecordedResult::Response(response) => response,
            // The client gets the time to give up as it did then.
            RecordedResult::Refusal { reason, .. } if reason == Reason::ClientGone.code() => {
                let waited =
                    Duration::from_millis(exchange.duration_ms).min(self.sandbox.limits().idle_timeout);
                tokio::time::sleep(waited + UNANSWERED_MARGIN).await;
                let message = "the origin had not answered when the recorded client gave up";
                return Err(Refusal::new(
                    Reason::UpstreamFailed,
                    message,
                    "record it again, with a client that waits",
                ));
            }
            RecordedResult::Refusal { reason, message, fix } => {
                return Err(recorded_refusal(&reason, message, fix));
            }
            RecordedResult::Package { .. } => {
                return Err(never_recorded("a package outside the package broker"));
            }
        };
        let (mut head, body) = ReplayedBody::response(&folder, recorded)?.into_parts();
        trip.permit.note(field::STATUS, head.status.as_u16());
        Cap::response(&verdict.rule).check(body.bytes_left())?;
        headers::for_sandbox(&mut head, None)?;
        self.note_response(&head, verdict, trip);
        let has_credential = verdict.rule.credential.is_some() && verdict.redirect.is_none();
        let delivery = self.plan_delivery(&mut head, (verdict, has_credential), outstanding, trip)?;
        Ok(Response::from_parts(head, delivery.of(body, outstanding, trip.permit)))
    }
}

impl Delivery {
    pub(crate) fn of(self, body: impl Source, outstanding: &mut Outstanding, permit: &Arc<Permit>) -> Body {
        match outstanding.exchange.take().zip(self.recorded) {
            Some((exchange, head)) => deliver(RecordedBody::new(body, exchange, *head), self.reading, permit),
            None => deliver(body, self.reading, permit),
        }
    }
}

fn deliver(body: impl Source, reading: Option<Box<Reading>>, permit: &Arc<Permit>) -> Body {
    match reading {
        Some(reading) => Delivered::body(ReadBody::new(body, *reading), permit.clone(), "complete"),
        None => Delivered::body(body, permit.clone(), "complete"),
    }
}

/// A response's body, after scrubbing.
pub(crate) trait Source:
    hyper::body::Body<Data = Bytes, Error = Refusal> + Send + Unpin + 'static
{
}

impl<B: hyper::body::Body<Data = Bytes, Error = Refusal> + Send + Unpin + 'static> Source for B {}
