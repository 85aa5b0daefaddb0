//! What the requests under one fetch rule add up to, as the receipt and the metrics have it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Detail, Event, EventKind, Outcome, field};

/// The tokens that a model's provider reported, under its own definitions.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tokens {
    /// With those that were written to the cache. OpenAI also counts the `cached` ones here, and Anthropic doesn't.
    pub input: u64,
    pub output: u64,
    /// The input that was read from the provider's cache.
    pub cached: u64,
}

impl Tokens {
    pub fn add(&mut self, more: Self) {
        self.input = self.input.saturating_add(more.input);
        self.output = self.output.saturating_add(more.output);
        self.cached = self.cached.saturating_add(more.cached);
    }
}

/// The totals of one rule.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RuleUsage {
    /// The requests that it admitted. On a metered WebSocket each call is one, and the handshake is not.
    pub requests: u64,
    /// How often the origin answered with each status.
    pub statuses: BTreeMap<String, u64>,
    pub tokens: Tokens,
    /// The tokens that count against `max_tokens`: all that were reported, and the worst case of each call that reported none.
    pub charged: u64,
}

/// What one event adds to its rule's totals.
pub enum UsageChange {
    Request,
    Status(u64),
    Tokens { tokens: Tokens, charged: u64 },
}

impl UsageChange {
    /// Of an event that is about to be written.
    pub fn of_entry(kind: EventKind, outcome: Outcome, detail: &Detail) -> Option<Self> {
        match kind {
            EventKind::FetchRequest | EventKind::FetchCall if outcome == Outcome::Allow => {
                let is_counted = detail.get(field::ACCOUNT).is_some();
                let is_plain = kind == EventKind::FetchRequest && detail.get(field::METER).is_none();
                (is_counted || is_plain).then_some(Self::Request)
            }
            EventKind::FetchEnd => detail.get(field::STATUS).map(Self::Status),
            EventKind::FetchUsage => Some(Self::Tokens {
                tokens: detail.get(field::TOKENS).unwrap_or_default(),
                charged: detail.get(field::CHARGED)?,
            }),
            _ => None,
        }
    }

    /// Of an event that was read back.
    pub fn of_event(event: &Event) -> Option<Self> {
        let mut detail = Detail::default();
        for text in [field::ACCOUNT, field::METER] {
            event.get(text).into_iter().for_each(|value| detail.set(text, value));
        }
        for number in [field::STATUS, field::CHARGED] {
            event.get(number).into_iter().for_each(|value| detail.set(number, value));
        }
        event.get(field::TOKENS).into_iter().for_each(|tokens| detail.set(field::TOKENS, tokens));
        Self::of_entry(event.kind(), event.outcome, &detail)
    }
}

impl RuleUsage {
    pub fn apply(&mut self, change: UsageChange) {
        match change {
            UsageChange::Request => self.requests += 1,
            UsageChange::Status(status) => *self.statuses.entry(status.to_string()).or_default() += 1,
            UsageChange::Tokens { tokens, charged } => {
                self.tokens.add(tokens);
                self.charged = self.charged.saturating_add(charged);
            }
        }
    }

    /// Adds another's totals. What isn't an HTTP status is left out.
    pub fn absorb(&mut self, other: Self) {
        self.requests = self.requests.saturating_add(other.requests);
        let is_status = |text: &str| text.len() == 3 && text.bytes().all(|byte| byte.is_ascii_digit());
        for (status, count) in other.statuses.into_iter().filter(|(status, _)| is_status(status)) {
            let sum = self.statuses.entry(status).or_default();
            *sum = sum.saturating_add(count);
        }
        self.apply(UsageChange::Tokens { tokens: other.tokens, charged: other.charged });
    }
}
