//! Reads what a call used from its response: a whole document, a stream of events, or WebSocket messages.

use outgate_policy::Provider;
use outgate_trace::Tokens;
use serde_json::{Map, Value};

use super::Ceiling;
use super::outline::Outline;
use crate::Edit;
use crate::json::{self, Object};
use crate::sse::EventReader;

/// The events that end a response of the Responses API.
const LAST_EVENTS: [&str; 4] =
    ["response.completed", "response.incomplete", "response.failed", "response.cancelled"];

/// What a call is charged.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Cost {
    /// What the provider reported.
    pub tokens: Tokens,
    pub charged: u64,
    /// Whether the report was missing or unfinished, so that `charged` is the most that the call can have used.
    pub is_worst_case: bool,
}

/// Follows one response.
pub struct UsageReader {
    provider: Provider,
    /// `None` for a whole document.
    events: Option<EventReader>,
    outline: Outline,
    usage: Map<String, Value>,
    /// Whether `usage` will not grow any more.
    is_final: bool,
    /// The IDs of the response and of its items.
    ids: Vec<String>,
}

impl UsageReader {
    pub fn new(provider: Provider, is_stream: bool) -> Self {
        let events = is_stream.then(EventReader::default);
        Self {
            provider,
            events,
            outline: Outline::default(),
            usage: Map::new(),
            is_final: false,
            ids: Vec::new(),
        }
    }

    pub fn push(&mut self, mut bytes: &[u8]) {
        if self.events.is_none() {
            return self.outline.push(bytes);
        }
        while let Some(length) =
            self.events.as_mut().and_then(|events| events.read(bytes, |data| self.outline.push(data)))
        {
            bytes = &bytes[length..];
            self.end_document();
        }
    }

    /// Call it if the response has come to its proper end.
    pub fn end(&mut self) {
        self.end_document();
        // Anthropic's stream can end early with an error, and its first event's usage is then not the last word.
        self.is_final |= self.events.is_none() || self.provider == Provider::OpenAi;
    }

    fn end_document(&mut self) {
        let outline = std::mem::take(&mut self.outline);
        self.is_final |= outline.is_done_marker();
        self.take_in(&outline.value());
    }

    fn take_in(&mut self, document: &Value) {
        let kind = document["type"].as_str().unwrap_or_default();
        // A response in the background has used nothing yet, and will use more than any of these says.
        let response = Some(&document["response"]).filter(|inner| inner.is_object()).unwrap_or(document);
        if matches!(response["status"].as_str(), Some("queued" | "in_progress")) {
            return;
        }
        let places = [&response["usage"], &document["message"]["usage"]];
        let Some(usage) = places.into_iter().find_map(Value::as_object) else { return };
        if let Some(items) = response["output"].as_array() {
            let ids = items.iter().chain([response]).filter_map(|item| item["id"].as_str());
            self.ids = ids.filter(|id| !id.is_empty()).map(str::to_owned).collect();
        }
        // Anthropic's later counts are totals, and leave out what hasn't changed.
        self.usage.extend(usage.clone().into_iter().filter(|(_, value)| !value.is_null()));
        self.is_final |= kind == "message_delta" || LAST_EVENTS.contains(&kind);
    }

    /// The IDs by which a later call can refer to this response. Call it after `cost`.
    pub fn into_ids(self) -> Vec<String> {
        self.ids
    }

    pub fn cost(&mut self, ceiling: Ceiling) -> Cost {
        // A document that parses is whole.
        if self.events.is_none() {
            self.end();
        }
        let usage = Value::Object(std::mem::take(&mut self.usage));
        let reported = match self.provider {
            Provider::Anthropic => anthropic_tokens(&usage),
            Provider::OpenAi => openai_tokens(&usage, ceiling.output > 0),
        };
        let Some(tokens) = reported else {
            return Cost { tokens: Tokens::default(), charged: ceiling.total(), is_worst_case: true };
        };
        let apart = if self.provider == Provider::Anthropic { tokens.cached } else { 0 };
        let output = if self.is_final { tokens.output } else { tokens.output.max(ceiling.output) };
        // Some gateways start a stream with zeros.
        let input = Some(tokens.input.saturating_add(apart)).filter(|input| self.is_final || *input > 0);
        Cost {
            tokens,
            charged: input.unwrap_or(ceiling.input).saturating_add(output),
            is_worst_case: !self.is_final,
        }
    }
}

fn anthropic_tokens(usage: &Value) -> Option<Tokens> {
    let read = |usage: &Value| {
        let optional = |key: &str| usage[key].as_u64().unwrap_or(0);
        Some(Tokens {
            input: usage["input_tokens"].as_u64()?.saturating_add(optional("cache_creation_input_tokens")),
            output: usage["output_tokens"].as_u64()?,
            cached: optional("cache_read_input_tokens"),
        })
    };
    let top = read(usage)?;
    // A compaction, an advisor and a model that declined are only among the iterations.
    let mut all = Tokens::default();
    usage["iterations"].as_array().into_iter().flatten().filter_map(read).for_each(|one| all.add(one));
    Some(Tokens {
        input: top.input.max(all.input),
        output: top.output.max(all.output),
        cached: top.cached.max(all.cached),
    })
}

fn openai_tokens(usage: &Value, has_output: bool) -> Option<Tokens> {
    let either = |first: &Value, second: &Value| first.as_u64().or(second.as_u64());
    let input = either(&usage["input_tokens"], &usage["prompt_tokens"])?;
    let output =
        either(&usage["output_tokens"], &usage["completion_tokens"]).or((!has_output).then_some(0))?;
    let cached = either(
        &usage["input_tokens_details"]["cached_tokens"],
        &usage["prompt_tokens_details"]["cached_tokens"],
    );
    // Some providers that copy this API count reasoning only in the total.
    let beyond_input = usage["total_tokens"].as_u64().unwrap_or(0).saturating_sub(input);
    Some(Tokens { input, output: output.max(beyond_input), cached: cached.unwrap_or(0) })
}

/// Removes the chunk that only has the usage. A client that didn't ask for it may expect a choice in each.
pub fn without_usage_chunk(data: &[u8]) -> Edit {
    let is_only_usage = || {
        let chunk = Object::parse(json::text_of(data).ok()?).ok()??;
        Some(chunk.get("usage").ok()?.is_some() && !chunk.get("choices").ok()?.is_some_and(json::is_set))
    };
    if is_only_usage() == Some(true) { Edit::Remove } else { Edit::Keep }
}

/// What a provider's message on a WebSocket means for the calls that are open.
pub enum SocketEvent {
    Started,
    Ended(Box<UsageReader>),
    Error,
    Other,
}

impl SocketEvent {
    pub fn read(message: &[u8]) -> Self {
        let mut outline = Outline::default();
        outline.push(message);
        let event = outline.value();
        match event["type"].as_str().unwrap_or_default() {
            "response.created" => Self::Started,
            "error" => Self::Error,
            kind if LAST_EVENTS.contains(&kind) => {
                let mut reader = UsageReader::new(Provider::OpenAi, false);
                reader.take_in(&event);
                Self::Ended(Box::new(reader))
            }
            _ => Self::Other,
        }
    }
}
