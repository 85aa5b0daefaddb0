//! Sends one allowed request to its origin, and streams the answer back.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use http_body_util::BodyExt;
use hyper::body::{Body as _, Bytes, Frame, Incoming, SizeHint};
use hyper::http::request::Parts;
use hyper::{Request, Response};
use outgate_brokers::http::{self, Body, BoxError, Delivered, Sent};
use outgate_brokers::{HttpConnection, Origin, upstream_failed};
use outgate_policy::{Ask, Destination, Reason, Refusal, Rule, Scheme, Target};
use outgate_trace::Entry;

use crate::admit::{Admitted, Cost};
use crate::connection::Connection;
use crate::headers;

/// An upstream connection, and the decision under which its address was vetted.
pub(crate) struct Kept {
    connection: HttpConnection,
    scheme: Scheme,
    destination: Destination,
    rule: Arc<Rule>,
}

impl Connection<'_> {
    pub(crate) async fn forward(
        &self,
        entry: Entry,
        request: Request<Incoming>,
        target: Target,
    ) -> Result<Response<Body>, Refusal> {
        let cost =
            Cost { head: http::head_bytes(&request), declared_body: request.body().size_hint().lower() };
        let ask = Ask::Request {
            method: request.method().as_str(),
            path: &target.path,
            has_body: !request.body().is_end_stream(),
        };
        let admitted = self.broker.admit(entry, &target.destination, ask, cost)?;
        let permit = &admitted.permit;

        let mut silence = Box::pin(silence(self.origin.clone(), self.broker.sandbox.limits().idle_timeout));
        let response = tokio::select! {
            response = self.exchange(request, &target, &admitted, cost) => response,
            refusal = &mut silence => Err(refusal),
        };
        let (mut head, body) = response.map_err(|refusal| permit.fail(refusal))?.into_parts();
        permit.note("status", head.status.as_u16());
        if let Err(refusal) = headers::for_sandbox(&mut head) {
            *self.kept.lock() = None;
            return Err(permit.fail(refusal));
        }
        Ok(Response::from_parts(
            head,
            Delivered::body(FromOrigin { body, silence }, permit.clone(), "complete"),
        ))
    }

    async fn exchange(
        &self,
        request: Request<Incoming>,
        target: &Target,
        admitted: &Admitted,
        cost: Cost,
    ) -> Result<Response<Incoming>, Refusal> {
        let Admitted { permit, rule, destination } = admitted;
        let (mut head, body) = request.into_parts();
        headers::for_origin(&mut head, target, body.size_hint().exact())?;

        // An origin may close an idle connection just as it is used, so only a request that can
        // safely be sent twice takes that risk.
        let can_repeat = body.is_end_stream() && head.method.is_idempotent();
        let kept = self.kept.lock().take().filter(|kept| {
            can_repeat
                && kept.scheme == target.scheme
                && kept.destination == *destination
                && Arc::ptr_eq(&kept.rule, rule)
        });
        if let Some(mut kept) = kept
            && kept.connection.sender.ready().await.is_ok()
        {
            match self.send(kept, head.clone(), http::full(""), admitted).await {
                Ok(response) => return Ok(response),
                Err(_) => permit.spend(cost.head)?,
            }
        }

        let guard = self.broker.guard(rule);
        let connection =
            self.broker.dialler.open_http(permit.recorded(), guard, target.scheme, destination).await?;
        let fresh =
            Kept { connection, scheme: target.scheme, destination: destination.clone(), rule: rule.clone() };
        let body = Sent::new(body, permit.clone(), self.broker.sandbox.limits().body_timeout);
        self.send(fresh, head, body.map_err(BoxError::from).boxed_unsync(), admitted).await
    }

    async fn send(
        &self,
        mut kept: Kept,
        head: Parts,
        body: Body,
        admitted: &Admitted,
    ) -> Result<Response<Incoming>, Refusal> {
        admitted.permit.note("address", kept.connection.address.to_string());
        let response = kept.connection.sender.send_request(Request::from_parts(head, body)).await;
        let response = response.map_err(|error| upstream_failed(&error))?;
        *self.kept.lock() = Some(kept);
        Ok(response)
    }
}

async fn silence(connection: Origin, patience: Duration) -> Refusal {
    connection.idle_for(patience).await;
    let fix = "try again, or raise limits.idle_timeout";
    Refusal::new(Reason::UpstreamTimeout, format!("the origin sent nothing for {patience:?}"), fix)
}

/// A response's body. It is polled only while the client keeps up, so silence here is the origin's.
struct FromOrigin<F> {
    body: Incoming,
    silence: Pin<Box<F>>,
}

impl<F: Future<Output = Refusal>> hyper::body::Body for FromOrigin<F> {
    type Data = Bytes;
    type Error = Refusal;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Refusal>>> {
        match Pin::new(&mut self.body).poll_frame(cx).map_err(|error| upstream_failed(&error)) {
            Poll::Pending => self.silence.as_mut().poll(cx).map(|refusal| Some(Err(refusal))),
            ready => ready,
        }
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
