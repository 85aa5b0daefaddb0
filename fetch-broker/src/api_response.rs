//! A response that the broker reads on its way to the sandbox: for a model's usage, to hide MCP tools, or for tickets.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use hyper::body::{Body, Bytes, Frame, SizeHint};
use hyper::header::{CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE};
use hyper::http::response::Parts;
use hyper::{Method, StatusCode};
use outgate_apis::model::{UsageReader, without_usage_chunk};
use outgate_apis::{Edit, EventEditor, mcp};
use outgate_policy::{ApiRule, Reason, Refusal, Rule, Size, Target};

use crate::accounts::{Billing, OpenCall};
use crate::api_request::ApiRequest;
use crate::respond::Source;

/// The largest document or event that is held in order to be edited.
const MAX_HELD: Size = Size::mib(16);

/// A function that is shown a whole document, or the data of each event.
pub(crate) type Reader = Box<dyn FnMut(&[u8]) -> Edit + Send>;

/// What is to be done with one response's body.
#[derive(Default)]
pub(crate) struct Reading {
    call: Option<OpenCall>,
    editor: Option<(Editor, Reader)>,
}

enum Editor {
    Events(EventEditor),
    Document(Vec<u8>),
}

impl Reading {
    /// Reads a whole JSON document before any of it goes on.
    pub(crate) fn of_document(reader: Reader) -> Self {
        Self { call: None, editor: Some((Editor::Document(Vec::new()), reader)) }
    }

    /// For a response under `rule`, whose body has no compression left that the broker can undo.
    pub(crate) fn under(
        rule: &Arc<Rule>,
        (method, target): (&Method, &Target),
        request: Option<&ApiRequest>,
        mut call: Option<OpenCall>,
        head: &mut Parts,
    ) -> Result<Self, Refusal> {
        let content_type = head
            .headers
            .get(CONTENT_TYPE)
            .map(|value| value.as_bytes().to_ascii_lowercase())
            .unwrap_or_default();
        let has_events = content_type.starts_with(b"text/event-stream");
        let is_compressed = head.headers.get(CONTENT_ENCODING).is_some_and(|coding| coding != "identity");
        let mut editor = None::<(Editor, Reader)>;
        match (&rule.api, request) {
            (Some(ApiRule::Meter(meter)), Some(ApiRequest::Model(asked)))
                if head.status.is_success() && !is_compressed =>
            {
                let has_events =
                    has_events || (asked.is_streamed && !content_type.starts_with(b"application/json"));
                let reader = UsageReader::new(meter.provider, has_events);
                call.iter_mut()
                    .zip([reader])
                    .for_each(|(call, reader)| call.billing = Billing::Reported(reader.into()));
                if asked.adds_usage_chunk && has_events {
                    editor = Some((Editor::Events(EventEditor::default()), Box::new(without_usage_chunk)));
                }
            }
            (Some(ApiRule::Mcp(_)), _) if head.status.is_success() => {
                let is_read = matches!(*method, Method::GET | Method::HEAD);
                if is_read && !has_events && !target.path.starts_with("/.well-known/") {
                    let message = "under an MCP rule, GET only opens a stream of events";
                    return Err(Refusal::new(
                        Reason::PathNotAllowed,
                        message,
                        "give other requests a rule of their own",
                    ));
                }
                // A stream that is resumed can have the answer to any earlier request.
                if matches!(request, Some(ApiRequest::Mcp(messages)) if messages.asks_for_a_listing())
                    || (is_read && has_events)
                {
                    if is_compressed {
                        let message = "the MCP server compressed its answer, though asked not to";
                        return Err(Refusal::new(
                            Reason::UpstreamFailed,
                            message,
                            "turn compression off at the server",
                        ));
                    }
                    let kind = if has_events {
                        Editor::Events(EventEditor::default())
                    } else {
                        Editor::Document(Vec::new())
                    };
                    editor = Some((kind, hider(rule.clone())));
                }
            }
            _ => {}
        }
        if let Some(call) = call.as_mut().filter(|_| is_unbilled(head.status)) {
            call.billing = Billing::Free;
        }
        if editor.is_some() {
            head.headers.remove(CONTENT_LENGTH);
        }
        Ok(Self { call, editor })
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.call.is_none() && self.editor.is_none()
    }

    /// Takes the body's next piece, and returns what can go out now.
    fn push(&mut self, data: Bytes) -> Result<Bytes, Refusal> {
        if let Some(OpenCall { billing: Billing::Reported(usage), .. }) = &mut self.call {
            usage.push(&data);
        }
        let (out, held) = match &mut self.editor {
            None => return Ok(data),
            Some((Editor::Events(events), reader)) => (events.push(&data, reader), events.held()),
            Some((Editor::Document(held), _)) => {
                held.extend_from_slice(&data);
                (Vec::new(), held.len())
            }
        };
        if held as u64 > MAX_HELD.0 {
            let message =
                format!("one message in the response is over {MAX_HELD}, and the rule must read it");
            return Err(Refusal::new(Reason::ResponseTooLarge, message, "ask for less at once"));
        }
        Ok(out.into())
    }

    /// Charges the call, and returns what was held back.
    fn finish(&mut self) -> Vec<u8> {
        if let Some(OpenCall { billing: Billing::Reported(usage), .. }) = &mut self.call {
            usage.end();
        }
        self.call = None;
        match self.editor.take() {
            None => Vec::new(),
            Some((Editor::Events(mut events), reader)) => events.finish(reader),
            Some((Editor::Document(held), mut reader)) => match reader(&held) {
                Edit::Keep => held,
                Edit::Remove => Vec::new(),
                Edit::Replace(json) => json.into_bytes(),
            },
        }
    }
}

fn hider(rule: Arc<Rule>) -> Reader {
    Box::new(move |document| match &rule.api {
        Some(ApiRule::Mcp(allowed)) => mcp::hide(allowed, document),
        _ => Edit::Keep,
    })
}

/// Whether the status says that the model did no work. A timeout or a gateway's error doesn't.
fn is_unbilled(status: StatusCode) -> bool {
    matches!(status.as_u16(), 300..=407 | 409..=498 | 500 | 501 | 503 | 529)
}

/// A response's body under its [`Reading`].
pub(crate) struct ReadBody<B> {
    source: B,
    reading: Reading,
    /// Once the data has ended: the trailers that are still to go out.
    ending: Option<Option<Frame<Bytes>>>,
}

impl<B> ReadBody<B> {
    pub(crate) fn new(source: B, reading: Reading) -> Self {
        Self { source, reading, ending: None }
    }
}

impl<B: Source> Body for ReadBody<B> {
    type Data = Bytes;
    type Error = Refusal;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Refusal>>> {
        loop {
            if let Some(trailers) = &mut self.ending {
                return Poll::Ready(trailers.take().map(Ok));
            }
            let frame = ready!(Pin::new(&mut self.source).poll_frame(cx)).transpose()?;
            let mut out = Bytes::new();
            match frame.map(Frame::into_data) {
                Some(Ok(data)) => {
                    out = self.reading.push(data)?;
                    self.ending = self.source.is_end_stream().then_some(None);
                }
                last => self.ending = Some(last.and_then(Result::err)),
            }
            // The call is charged before its last bytes go out, so that the client's next call finds that done.
            if self.ending.is_some() {
                let rest = self.reading.finish();
                out = if rest.is_empty() { out } else { [&out[..], &rest].concat().into() };
            }
            if !out.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(out))));
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        self.ending
            .as_ref()
            .map_or(self.reading.editor.is_none() && self.source.is_end_stream(), Option::is_none)
    }

    fn size_hint(&self) -> SizeHint {
        if self.reading.editor.is_none() { self.source.size_hint() } else { SizeHint::new() }
    }
}
