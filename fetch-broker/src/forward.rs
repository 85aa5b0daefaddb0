//! Sends one allowed request to its origin, and streams the answer back.

use std::time::Duration;

use http_body_util::BodyExt;
use hyper::body::{Body as _, Incoming};
use hyper::http::request::Parts;
use hyper::upgrade::OnUpgrade;
use hyper::{Method, Request, Response, StatusCode, Version};
use hyper_util::rt::TokioIo;
use outgate_brokers::ClientHandle;
use outgate_brokers::http::{self, Body, Inbound, MeteredBody};
use outgate_net::{HttpVersion, upstream_failed};
use outgate_policy::{FILES_MIRROR, PACKAGES_NAME, Reason, Refusal, Scheme, Target};
use outgate_trace::{Entry, field};

use crate::admit::Cost;
use crate::answer::{FromOrigin, MAX_GATHERED, ResponseBody, Silence};
use crate::cap::Cap;
use crate::connection::{Connection, Upgrade};
use crate::error_format::ErrorFormat;
use crate::frames::Frames;
use crate::headers;
use crate::messages::OutgoingMessages;
use crate::metered_socket::{Checks, MeteredSocket};
use crate::outgoing::RequestBody;
use crate::pool::{PoolKey, PooledConnection};
use crate::range::WantedRange;
use crate::relay::Relay;
use crate::replay::url_of;
use crate::respond::{Outstanding, Trip};
use crate::screen::{Arrival, Screened};
use crate::scrubbing::{Scrubbing, note_masked, scrub_head};

impl Connection {
    pub(crate) async fn forward(
        &self,
        mut entry: Entry,
        request: Request<Incoming>,
        target: Target,
    ) -> Response<Body> {
        let broker = &self.broker;
        let limits = self.broker.sandbox.limits();
        let head_bytes = http::head_bytes(&request);
        let (head, body) = request.into_parts();
        // Either side of a gRPC stream may rightly be quiet for long.
        let is_a_stream = head.version == Version::HTTP_2 && body.size_hint().exact().is_none();
        let body = Inbound::new(body, if is_a_stream { limits.idle_timeout } else { limits.body_timeout });
        let body = if head.version == Version::HTTP_2 { body.lingering() } else { body };
        let error_format = ErrorFormat::of(&head);
        let mut arrival = Arrival { head, body, target, commands: None, rule: None, api: None };

        let screened = broker.screen(&self.context, &mut arrival, &mut entry).await;
        let Arrival { head, body, target, commands, rule, api } = arrival;
        let socket_target =
            screened.as_ref().is_ok_and(|screened| screened.is_websocket).then(|| entry.target.clone());
        let cost = Cost::Request { head: head_bytes, declared_body: body.size_hint().lower() };
        let body = RequestBody::new(body, screened.as_ref().map_or(Cap::default(), |screened| screened.cap));
        let admitted = match screened {
            Ok(mut screened) => broker
                .admit(&self.context, entry, &screened.verdict, screened.granted.take(), cost)
                .await
                .map(|permit| (screened, permit)),
            Err(refusal) => Err(broker.sandbox.refuse(&self.context, entry, refusal)),
        };
        let refusal = match admitted {
            Ok((mut screened, permit)) => {
                let call = screened.reservation.take().and_then(|reservation| reservation.recorded(&permit));
                if let Some(name) = &screened.verdict.rule.pinned_file {
                    permit.succeed(outgate_trace::reason::PINNED_FILE);
                    return redirect_to_pinned_file(target.scheme, name);
                }
                let method = head.method.clone();
                let trip = Trip {
                    method: &method,
                    target: &target,
                    socket_target: socket_target.as_deref().unwrap_or_default(),
                    permit: &permit,
                    head_bytes,
                    is_push: commands.is_some(),
                    api: api.as_deref(),
                };
                let exchange = broker.sandbox.begin_exchange(&head, || url_of(&head, &target));
                let mut outstanding = Outstanding { call: call.map(Box::new), exchange };
                match self.answer(head, &body, screened, &mut outstanding, trip).await {
                    Ok(response) => {
                        // Only a WebSocket's is still here, and that has been noted as a gap.
                        outstanding.exchange.into_iter().for_each(|exchange| exchange.discard());
                        return response;
                    }
                    Err(refusal) => {
                        let refusal = permit.fail(refusal);
                        outstanding.exchange.into_iter().for_each(|exchange| exchange.fail(&refusal));
                        refusal
                    }
                }
            }
            Err(refusal) => refusal,
        };
        // git reads no answer until it has sent its whole pack.
        if commands.is_some() {
            body.discard().await;
        }
        // A request that no rule admits still gets the form that the host's clients read.
        let named =
            || broker.sandbox.profile.rules_for(&target.destination.host).find(|rule| rule.meter().is_some());
        match rule.as_ref().or_else(named).and_then(|rule| rule.api.as_ref()) {
            Some(rule) if refusal.reason != Reason::TokenRequired => {
                error_format.api_refusal(&refusal, rule, api.as_deref())
            }
            _ => error_format.refusal(&refusal, commands.as_ref()),
        }
    }

    async fn answer(
        &self,
        head: Parts,
        body: &RequestBody,
        mut screened: Screened,
        outstanding: &mut Outstanding,
        trip: Trip<'_>,
    ) -> Result<Response<Body>, Refusal> {
        trip.api.map_or(Ok(()), |api| api.record_calls(trip.permit))?;
        if let Some(exchange) = outstanding.exchange.as_mut().filter(|_| !body.is_end_stream()) {
            body.copy_to(exchange.copy_body());
        }
        let Some(replayed) = screened.replayed.take() else {
            return self.carry_request(head, body, screened, outstanding, trip).await;
        };
        // It goes nowhere, and is charged so that a budget ends where it did in the recorded run.
        MeteredBody::body(body.lend(), trip.permit.clone())
            .collect()
            .await
            .map(drop)
            .or_else(|_| trip.permit.check())?;
        self.broker.respond_from_recording(*replayed, &screened.verdict, outstanding, trip).await
    }

    async fn carry_request(
        &self,
        mut head: Parts,
        body: &RequestBody,
        screened: Screened,
        outstanding: &mut Outstanding,
        trip: Trip<'_>,
    ) -> Result<Response<Body>, Refusal> {
        let sandbox = &self.broker.sandbox;
        let permit = trip.permit;
        let speaks = match head.version {
            _ if screened.is_websocket => HttpVersion::Http1ToUpgrade,
            Version::HTTP_2 => HttpVersion::Http2,
            _ => HttpVersion::Http1,
        };
        let client_upgrade = head.extensions.remove::<OnUpgrade>();
        headers::for_origin(&mut head, trip.target, body.size_hint().exact(), &screened, sandbox)?;
        let proof = screened.is_websocket.then(|| headers::websocket_proof(&head.headers)).flatten();
        let Screened {
            verdict,
            cap,
            scrubber,
            scrubs_only_errors,
            mut secret_check,
            is_websocket,
            login,
            ..
        } = screened;
        if let Some(check) = secret_check.take_if(|_| !is_websocket) {
            body.check_with(*check, permit.clone());
        }
        let range = scrubber
            .as_ref()
            .filter(|_| !scrubs_only_errors && head.method != Method::HEAD)
            .and_then(|scrubber| {
                WantedRange::widen(&mut head.headers, &trip.target.path, scrubber.longest_spelling())
            });
        let has_credential = login.is_the_policys();
        login.attach(verdict.rule.credential.as_ref(), &mut head)?;
        let pool_key = PoolKey {
            scheme: trip.target.scheme,
            destination: verdict.destination.clone(),
            rule: verdict.rule.clone(),
        };

        let mut silence = silence(self.client.clone(), sandbox.limits().idle_timeout);
        let (response, pooled) = tokio::select! {
            biased;
            exchanged = self.exchange(head, body, &pool_key, speaks, trip) => exchanged?,
            refusal = &mut silence => return Err(refusal),
        };
        // Many git servers say 200 at once, and a pack that then passes its cap could not be reported.
        if trip.is_push && response.status() == StatusCode::OK {
            tokio::select! {
                () = body.loan_ended() => permit.check()?,
                refusal = &mut silence => return Err(refusal),
            }
        }
        // Some HTTP/2 clients break off their upload on seeing an error's status, in a way that resets the stream.
        let is_early_error =
            speaks == HttpVersion::Http2 && response.status().as_u16() >= 300 && !body.is_end_stream();
        let (mut head, body) = response.into_parts();
        permit.note(field::STATUS, head.status.as_u16());
        headers::for_sandbox(&mut head, proof.as_deref())?;
        let mut scrubber = scrubber.filter(|_| !scrubs_only_errors || head.status.as_u16() >= 400);
        if let Some(scrubber) = &mut scrubber {
            scrub_head(&mut head, scrubber);
            note_masked(scrubber, permit);
        }
        self.broker.note_response(&head, &verdict, trip);

        let response_cap = Cap::response(&verdict.rule);
        let origin_upgrade = head.extensions.remove::<OnUpgrade>();
        if let (StatusCode::SWITCHING_PROTOCOLS, Some(client), Some(origin)) =
            (head.status, client_upgrade, origin_upgrade)
        {
            let origin = Box::new(TokioIo::new(origin.await.map_err(|error| upstream_failed(&error))?));
            sandbox.note_unrecorded(trip.socket_target, "a WebSocket is not recorded");
            let caps = (cap, response_cap);
            let upgrade = if verdict.rule.meter().is_some() {
                let socket = MeteredSocket {
                    broker: self.broker.clone(),
                    rule: verdict.rule.clone(),
                    permit: permit.clone(),
                    target: trip.socket_target.to_owned(),
                };
                Upgrade::Metered(Box::new((socket, origin, Checks { caps, secrets: secret_check, scrubber })))
            } else {
                Upgrade::WebSocket(Relay {
                    caps,
                    frames: scrubber.map(Frames::new).map(Box::new),
                    messages: secret_check.map(|check| Box::new(OutgoingMessages::new(*check))),
                    ..Relay::new(origin, permit.clone())
                })
            };
            *self.upgrade.lock() = Some((client, upgrade));
            return Ok(Response::from_parts(head, http::full("")));
        }
        let trim = range.map(|range| range.narrow(&mut head)).transpose()?.flatten();
        let scrubber = scrubber.filter(|_| !body.is_end_stream());
        let scrubbing = scrubber
            .map(|scrubber| Scrubbing::new(&mut head, scrubber, permit.clone()).map(Box::new))
            .transpose()?;
        let delivery = self.broker.plan_delivery(&mut head, (&verdict, has_credential), outstanding, trip)?;
        let is_short = body.size_hint().exact().is_some_and(|length| length <= MAX_GATHERED as u64);
        let waits_for_body = is_early_error || (scrubbing.is_some() && is_short);
        let mut body =
            ResponseBody::new(FromOrigin::new(body, pooled, silence), response_cap, scrubbing, trim)?;
        if waits_for_body {
            body.gather().await?;
        }
        Ok(Response::from_parts(head, delivery.of(body, outstanding, permit)))
    }

    async fn exchange(
        &self,
        head: Parts,
        body: &RequestBody,
        pool_key: &PoolKey,
        speaks: HttpVersion,
        trip: Trip<'_>,
    ) -> Result<(Response<Incoming>, PooledConnection), Refusal> {
        let permit = trip.permit;
        let send = async |mut pooled: PooledConnection, head, body| {
            self.broker.check_may_carry_credential(pool_key, &pooled)?;
            permit.reached(pooled.connection.address);
            pooled
                .connection
                .send(Request::from_parts(head, MeteredBody::body(body, permit.clone())))
                .await
                .map(|response| (response, pooled))
        };
        let can_repeat =
            body.is_end_stream() && head.method.is_idempotent() && speaks != HttpVersion::Http1ToUpgrade;
        let mut sent = body.lend();
        let may_reuse = can_repeat || headers::continues_a_login(&head.headers);
        if let Some(pooled) = self.pool.take(pool_key, may_reuse).await {
            sent = match send(pooled, head.clone(), sent).await {
                Ok(exchanged) => return Ok(exchanged),
                Err(_) if can_repeat => body.lend(),
                Err(refusal) => body.lend_again().ok_or(refusal)?,
            };
            permit.spend(trip.head_bytes)?;
        }
        let guard = self.broker.guard(&pool_key.rule);
        let to = (pool_key.scheme, &pool_key.destination);
        let connection =
            Box::pin(self.broker.dialler.open_http(permit.recorded(), guard, to, speaks)).await?;
        send(self.pool.adopt(pool_key, connection), head, sent).await
    }
}

fn silence(connection: ClientHandle, timeout: Duration) -> Silence {
    Box::pin(async move {
        connection.idle_for(timeout).await;
        let fix = "try again, or raise limits.idle_timeout";
        Refusal::new(Reason::UpstreamTimeout, format!("the origin sent nothing for {timeout:?}"), fix)
    })
}

/// Sends a client to the package broker, which serves the file only if it matches its pin.
fn redirect_to_pinned_file(scheme: Scheme, name: &str) -> Response<Body> {
    let mut response = Response::new(http::full(""));
    *response.status_mut() = StatusCode::FOUND;
    let location = format!("{scheme}://{PACKAGES_NAME}/{FILES_MIRROR}/{name}").try_into().ok();
    response.headers_mut().extend(location.map(|location| (hyper::header::LOCATION, location)));
    response
}
