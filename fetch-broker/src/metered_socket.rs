//! A WebSocket of OpenAI's Responses API. Each message from the sandbox is a call, which is judged and counted as it
//! would be over HTTP. A refused one is answered with an error, and the connection stays open.

use std::sync::Arc;

use futures_util::stream::{SplitSink, SplitStream};
use futures_util::{SinkExt, StreamExt};
use hyper::body::Bytes;
use outgate_apis::Cancelled;
use outgate_apis::model::{self, SocketEvent};
use outgate_brokers::http::one_line;
use outgate_brokers::{Client, ConnectionContext, Permit};
use outgate_net::{Scrubber, Stream, upstream_failed};
use outgate_policy::{Reason, Refusal, Rule};
use outgate_trace::{Entry, EventKind, LogError, field};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::OwnedSemaphorePermit;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::protocol::{CloseFrame, Role, WebSocketConfig};
use tokio_tungstenite::tungstenite::{Error, Message, Utf8Bytes};
use tokio_util::io::InspectReader;
use tokio_util::sync::CancellationToken;

use crate::FetchBroker;
use crate::accounts::{Billing, OpenCall};
use crate::api_request::{MAX_JSON, stripped};
use crate::cap::Cap;
use crate::json_check::JsonBody;
use crate::outgoing::record_secrets;
use crate::scrubbing::note_masked;
use crate::secret_check::SecretCheck;

const CALL: &str = "response.create";
/// The most that a frame adds to its message.
const FRAME_BYTES: usize = 14;

type Sink<S> = SplitSink<WebSocketStream<S>, Message>;
type Source<S> = SplitStream<WebSocketStream<S>>;

/// A metered WebSocket whose handshake is done.
pub(crate) struct MeteredSocket {
    pub(crate) broker: Arc<FetchBroker>,
    pub(crate) rule: Arc<Rule>,
    pub(crate) permit: Arc<Permit>,
    /// The URL, as the trace has it.
    pub(crate) target: String,
}

/// The checks on each direction of one.
pub(crate) struct Checks {
    /// For all that goes out, and all that comes in.
    pub(crate) caps: (Cap, Cap),
    pub(crate) secrets: Option<Box<SecretCheck>>,
    pub(crate) scrubber: Option<Scrubber>,
}

/// The calls that have not ended. The provider's events don't say which call they are about, so wherever there is a
/// choice, the larger reservation is the one that stays.
#[derive(Default)]
struct Calls {
    sent: Vec<OpenCall>,
    started: Vec<OpenCall>,
}

impl Calls {
    /// `unexpected` stands in for a call whose end finds none open, so that its usage is still charged.
    fn hear(&mut self, event: SocketEvent, unexpected: impl FnOnce() -> Option<OpenCall>) {
        let take_smallest = |calls: &mut Vec<OpenCall>| {
            calls.sort_by_key(|call| std::cmp::Reverse(call.reserved()));
            calls.pop()
        };
        match event {
            SocketEvent::Started => {
                self.sent.sort_by_key(OpenCall::reserved);
                self.started.extend(self.sent.pop());
            }
            SocketEvent::Ended(usage) => {
                let open = take_smallest(&mut self.started).or_else(|| take_smallest(&mut self.sent));
                if let Some(mut call) = open.or_else(unexpected) {
                    call.billing = Billing::Reported(usage);
                }
            }
            // While a response runs, an error may be about that one, whose end then follows.
            SocketEvent::Error if !self.started.is_empty() => {}
            SocketEvent::Error => take_smallest(&mut self.sent)
                .into_iter()
                .for_each(|mut refused| refused.billing = Billing::Free),
            SocketEvent::Other => {}
        }
    }
}

impl MeteredSocket {
    pub(crate) async fn run(self, client: Client, origin: Stream, checks: Checks) {
        let activity = client.handle();
        let context = client.context().clone();
        let sandbox = &self.broker.sandbox;
        // A message is held until it is whole, so its bytes count among the sandbox's buffers.
        let room = Mutex::new(None::<OwnedSemaphorePermit>);
        let out_of_room = CancellationToken::new();
        let client =
            InspectReader::new(client, |bytes: &[u8]| match self.broker.buffers.try_take(bytes.len()) {
                Some(more) => match &mut *room.lock() {
                    Some(held) => held.merge(more),
                    none => *none = Some(more),
                },
                None => out_of_room.cancel(),
            });
        let limit = Some(self.rule.max_request.unwrap_or(MAX_JSON).max(MAX_JSON).0 as usize);
        let config = WebSocketConfig::default()
            .read_buffer_size(16 << 10)
            .max_message_size(limit)
            .max_frame_size(limit);
        let (to_client, from_client) =
            WebSocketStream::from_raw_socket(client, Role::Server, Some(config)).await.split();
        let (to_origin, from_origin) =
            WebSocketStream::from_raw_socket(origin, Role::Client, Some(config)).await.split();
        let ends = Ends { socket: &self, context, to_client: to_client.into(), calls: Mutex::default() };

        let outward =
            ends.outward(from_client, to_origin, checks.caps.0, checks.secrets, || drop(room.lock().take()));
        let ended = tokio::select! {
            ended = outward => ended,
            ended = ends.inward(from_origin, checks.caps.1, checks.scrubber) => ended,
            () = out_of_room.cancelled() => {
                Err(Refusal::new(Reason::Overloaded, "the sandbox is sending too many large messages at once", "try again"))
            }
            () = activity.idle_for(sandbox.limits().idle_timeout) => Err(sandbox.idle()),
        };
        match ended {
            Ok(()) => self.permit.succeed("complete"),
            Err(refusal) => drop(self.permit.fail(refusal)),
        }
    }
}

/// What the two directions share.
struct Ends<'a, S> {
    socket: &'a MeteredSocket,
    context: ConnectionContext,
    to_client: tokio::sync::Mutex<Sink<S>>,
    calls: Mutex<Calls>,
}

impl<S: AsyncRead + AsyncWrite + Unpin> Ends<'_, S> {
    async fn outward(
        &self,
        mut from_client: Source<S>,
        mut to_origin: Sink<Stream>,
        mut cap: Cap,
        mut secrets: Option<Box<SecretCheck>>,
        free_room: impl Fn(),
    ) -> Result<(), Refusal> {
        let permit = &self.socket.permit;
        while let Some(message) = from_client.next().await {
            let bytes = match message {
                Ok(Message::Text(text)) => Bytes::from(text),
                Ok(Message::Binary(bytes)) => bytes,
                Ok(_) => {
                    free_room();
                    continue;
                }
                Err(Error::Capacity(_)) => return Err(Cap::request_too_large(MAX_JSON)),
                Err(_) => break,
            };
            cap.take(bytes.len())?;
            if let Some(check) = &mut secrets {
                let checked =
                    check.check_piece(&bytes, "message").await.and(check.check_piece(b"\n", "message").await);
                record_secrets(check, checked, permit)?;
            }
            match self.admit(&bytes).await {
                Ok(text) => {
                    to_origin.send(Message::Text(text)).await.map_err(|error| upstream_failed(&error))?
                }
                Err(refusal) => {
                    let socket = self.socket;
                    let entry = Entry::new(EventKind::FetchCall, &socket.target)
                        .rule(&socket.rule.id)
                        .with(field::CALL, CALL);
                    let refusal = socket.broker.sandbox.refuse(&self.context, entry, refusal);
                    self.tell_client(Message::text(model::error_message(
                        &refusal,
                        &one_line(&refusal),
                        &bytes,
                    )))
                    .await;
                    permit.check()?;
                }
            }
            free_room();
        }
        to_origin.close().await.or_log("could not close a WebSocket");
        Ok(())
    }

    /// Judges, counts and records one call. Returns the message to send.
    async fn admit(&self, bytes: &Bytes) -> Result<Utf8Bytes, Refusal> {
        let MeteredSocket { broker, rule, permit, .. } = self.socket;
        let judging = rule.clone();
        let judge = move |message: &[u8], cancelled: Cancelled<'_>| {
            judging.meter().map(|meter| model::judge_message(meter, message, cancelled)).transpose()
        };
        let body = JsonBody { bytes: bytes.clone(), is_gzipped: false };
        let mut call = broker
            .json_checks
            .run(body, rule.max_request.unwrap_or(MAX_JSON), judge)
            .await?
            .unwrap_or_default();
        let text = call.rewritten.take().map_or_else(|| bytes.clone(), Bytes::from);
        let text = Utf8Bytes::try_from(text)
            .map_err(|_| outgate_apis::unreadable("is not in UTF-8", "send JSON in UTF-8"))?;
        if let Some(reservation) = broker.accounts.reserve(rule, Some(&call)).await? {
            broker.pace(rule)?;
            permit.spend((text.len() + FRAME_BYTES) as u64)?;
            permit.record(
                EventKind::FetchCall,
                reservation.detail().with(field::CALL, CALL).merged(stripped(&call)),
            )?;
            self.calls.lock().sent.extend(reservation.recorded(permit));
        }
        Ok(text)
    }

    async fn inward(
        &self,
        mut from_origin: Source<Stream>,
        mut cap: Cap,
        mut scrubber: Option<Scrubber>,
    ) -> Result<(), Refusal> {
        let permit = &self.socket.permit;
        while let Some(Ok(message)) = from_origin.next().await {
            let mut scrubbed = |bytes: &[u8]| {
                let mut bytes = bytes.to_vec();
                if let Some(scrubber) = &mut scrubber {
                    scrubber.mask(&mut bytes);
                    note_masked(scrubber, permit);
                }
                bytes
            };
            let mut as_text = |text: &str| {
                Utf8Bytes::from(String::from_utf8_lossy(&scrubbed(text.as_bytes())).into_owned())
            };
            cap.take(message.len())?;
            permit.count_in(message.len() as u64);
            let message = match message {
                Message::Text(text) => {
                    let unexpected = || self.socket.broker.accounts.unreserved(&self.socket.rule, permit);
                    self.calls.lock().hear(SocketEvent::read(text.as_bytes()), unexpected);
                    Message::Text(as_text(&text))
                }
                Message::Close(frame) => {
                    Message::Close(frame.map(|frame| CloseFrame { reason: as_text(&frame.reason), ..frame }))
                }
                Message::Binary(bytes) => Message::binary(scrubbed(&bytes)),
                // It keeps the connection from counting as idle, as it would with no meter.
                Message::Ping(_) => Message::Ping(Bytes::new()),
                Message::Pong(_) | Message::Frame(_) => continue,
            };
            self.tell_client(message).await;
        }
        Ok(())
    }

    /// A client that has gone is noticed by the other direction.
    async fn tell_client(&self, message: Message) {
        self.to_client.lock().await.send(message).await.or_log("could not write to a WebSocket");
    }
}
