//! Holds a request's body back until the rule's `deny_json`, `meter`, `mcp` or `graphql` has judged it.

use std::sync::Arc;

use hyper::Method;
use hyper::body::{Body as _, Bytes};
use hyper::header::CONTENT_ENCODING;
use outgate_apis::mcp::Messages;
use outgate_apis::model::{self, Call};
use outgate_apis::{Cancelled, graphql, unreadable};
use outgate_brokers::Permit;
use outgate_policy::{ApiRule, Reason, Refusal, Rule, Size};
use outgate_trace::{Detail, Entry, EventKind, field, shorten};

use crate::FetchBroker;
use crate::json_check::{JsonBody, application_type, check_labelled_as_json, is_gzipped};
use crate::screen::Arrival;

/// For a rule that checks bodies and has no `max_request`. Model APIs take no more.
pub(crate) const MAX_JSON: Size = Size::mib(32);

/// What a request was found to ask of its rule's API.
pub(crate) enum ApiRequest {
    Model(Call),
    Mcp(Messages),
    /// The names of its mutations.
    Graphql(Vec<String>),
}

/// A body that takes the place of another, and keeps the other's room in the sandbox's buffers.
struct Rewritten {
    text: String,
    _original: Bytes,
}

impl AsRef<[u8]> for Rewritten {
    fn as_ref(&self) -> &[u8] {
        self.text.as_bytes()
    }
}

impl FetchBroker {
    /// Leaves what it has read in `arrival.api`, for a refusal as well, and in the body what is to be sent.
    pub(crate) async fn check_body(
        &self,
        rule: &Arc<Rule>,
        arrival: &mut Arrival,
        entry: &mut Entry,
    ) -> Result<(), Refusal> {
        let limit = rule.max_request.unwrap_or(MAX_JSON);
        let headers = &arrival.head.headers;
        let is_document = matches!(rule.api, Some(ApiRule::Graphql(_)))
            && application_type(headers).as_deref() == Some("graphql");
        let mut body = JsonBody { bytes: Bytes::new(), is_gzipped: false };
        if !arrival.body.is_end_stream() {
            if !is_document {
                check_labelled_as_json(headers)?;
            }
            body.is_gzipped = is_gzipped(headers)?;
            body.bytes = self.buffers.read_whole(&mut arrival.body, limit).await?;
        }
        let is_post = arrival.head.method == Method::POST;
        let path = arrival.target.path.clone();
        let query = arrival.head.uri.query().unwrap_or_default().to_owned();
        let judging = rule.clone();
        let read = move |plain: &[u8], cancelled: Cancelled<'_>| {
            if let Some(filter) = judging.deny_json.as_ref().filter(|_| !plain.is_empty()) {
                filter.check_until(plain, cancelled)?;
            }
            Ok(match &judging.api {
                Some(ApiRule::Meter(meter)) if is_post => {
                    let endpoint = meter
                        .provider
                        .endpoint(&path)
                        .ok_or_else(|| unreadable("is of no known call", "check its path"))?;
                    Some(ApiRequest::Model(model::judge(meter, endpoint, plain, cancelled)?))
                }
                Some(ApiRule::Mcp(_)) if is_post => Some(ApiRequest::Mcp(Messages::read(plain)?)),
                Some(ApiRule::Graphql(allowed)) => {
                    let body = match plain {
                        [] => graphql::Body::None,
                        _ if is_document => graphql::Body::Document(plain),
                        _ => graphql::Body::Json(plain),
                    };
                    Some(ApiRequest::Graphql(graphql::judge(allowed, &query, &body, cancelled)?))
                }
                _ => None,
            })
        };
        let original = body.bytes.clone();
        arrival.api = self.json_checks.run(body, limit, read).await?.map(Box::new);

        match (arrival.api.as_deref_mut(), &rule.api) {
            (Some(ApiRequest::Model(call)), _) => {
                entry.detail.merge(stripped(call));
                if let Some(text) = call.rewritten.take() {
                    arrival.body.put_back(Bytes::from_owner(Rewritten { text, _original: original }));
                    arrival.head.headers.remove(CONTENT_ENCODING);
                }
                Ok(())
            }
            (Some(ApiRequest::Mcp(messages)), Some(ApiRule::Mcp(allowed))) => {
                messages.judge(allowed)?;
                arrival
                    .head
                    .headers
                    .iter()
                    .try_for_each(|(name, value)| messages.check_header(name.as_str(), value.as_bytes()))
            }
            (None, Some(ApiRule::Mcp(_)))
                if arrival.head.method == Method::DELETE && !self.tickets.had_session_at(&arrival.target) =>
            {
                let message = "DELETE only ends an MCP session, and this path has begun none";
                Err(Refusal::new(
                    Reason::MethodNotAllowed,
                    message,
                    "give other requests a rule of their own",
                ))
            }
            _ => Ok(()),
        }
    }
}

/// The field that names what was removed from a call, if anything was.
pub(crate) fn stripped(call: &Call) -> Detail {
    let detail = Detail::default();
    if call.stripped.is_empty() { detail } else { detail.with(field::STRIPPED, &call.stripped) }
}

impl ApiRequest {
    pub(crate) fn model_call(&self) -> Option<&Call> {
        match self {
            Self::Model(call) => Some(call),
            _ => None,
        }
    }

    /// Gives each call of a tool and each mutation an event, before any is sent.
    pub(crate) fn record_calls(&self, permit: &Permit) -> Result<(), Refusal> {
        let record = |detail| permit.record(EventKind::FetchCall, detail);
        match self {
            Self::Model(_) => Ok(()),
            Self::Mcp(messages) => messages.calls().try_for_each(|message| {
                let mut detail = Detail::default().with(field::CALL, message.method.clone().map(shorten));
                if let Some(tool) = &message.tool {
                    detail.set(field::TOOL, shorten(tool.clone()));
                    detail.set(field::ARGUMENTS_BYTES, message.arguments_bytes);
                }
                record(detail)
            }),
            Self::Graphql(mutations) => mutations.iter().try_for_each(|name| {
                record(
                    Detail::default()
                        .with(field::CALL, "mutation")
                        .with(field::MUTATION, shorten(name.clone())),
                )
            }),
        }
    }
}
