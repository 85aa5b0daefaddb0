//! Refuses a JSON body by a field's value.
//!
//! Parsers disagree about repeated keys and about case, so every copy of a key is checked, in any
//! spelling. The body is walked once and never built into a tree.

use std::cell::Cell;
use std::fmt;

use serde::de::{self, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};

use crate::path::glob;
use crate::{Reason, Refusal};

/// The JSON fields for which a rule refuses a request.
#[derive(Debug, PartialEq)]
pub struct JsonFilter(Vec<Field>);

#[derive(Debug, PartialEq)]
struct Field {
    written: String,
    /// Folded keys. `*` is any one key, and `**` any number. Lists take no step.
    steps: Vec<String>,
    /// In lower case.
    values: Vec<String>,
}

/// A field, and how many of its steps have been taken.
type Position = (usize, usize);

impl JsonFilter {
    /// The error is a field that can match nothing.
    pub(crate) fn new(fields: impl IntoIterator<Item = (String, Vec<String>)>) -> Result<Self, String> {
        let field = |(written, values): (String, Vec<String>)| {
            let plain = written.trim_start_matches("$.").replace("[*]", "").replace("[]", "");
            let steps: Vec<_> = plain.split('.').map(fold).collect();
            let is_odd =
                |step: &String| step.bytes().all(|byte| byte.is_ascii_digit()) || step.contains(['[', '/']);
            if values.is_empty() || steps.iter().any(is_odd) {
                return Err(written);
            }
            Ok(Field { written, steps, values: values.iter().map(|value| value.to_lowercase()).collect() })
        };
        fields.into_iter().map(field).collect::<Result<_, _>>().map(Self)
    }

    pub fn check(&self, body: &[u8]) -> Result<(), Refusal> {
        self.check_until(body, &|| false)
    }

    /// The same, but it refuses the body unread soon after `is_cancelled` says so.
    pub fn check_until(&self, body: &[u8], is_cancelled: &dyn Fn() -> bool) -> Result<(), Refusal> {
        let progress = Progress { found: Cell::new(None), values: Cell::new(0), is_cancelled };
        let start = Walk::new(self, (0..self.0.len()).map(|field| (field, 0)).collect(), &progress);
        let mut parser = serde_json::Deserializer::from_slice(body);
        let parsed = start.deserialize(&mut parser).and_then(|()| parser.end());
        if let Some((field, value)) = progress.found.get() {
            let message =
                format!("the body's `{}` matches \"{value}\", which the rule denies", field.written);
            return Err(Refusal::new(
                Reason::BodyDenied,
                message,
                "leave it out, or change the rule's deny_json",
            ));
        }
        parsed.map_err(|error| {
            let message = format!(
                "the rule checks JSON bodies, and this one fails to parse at line {}, column {}",
                error.line(),
                error.column()
            );
            Refusal::new(
                Reason::BodyUnreadable,
                message,
                "send JSON, or give this path a rule without deny_json",
            )
        })
    }
}

/// Go's decoder ignores case, and protobuf's takes `web_search` and `webSearch` alike.
fn fold(key: &str) -> String {
    key.to_uppercase().to_lowercase().replace('_', "")
}

/// What every step of one walk shares.
struct Progress<'a> {
    found: Cell<Option<(&'a Field, &'a str)>>,
    values: Cell<u32>,
    is_cancelled: &'a dyn Fn() -> bool,
}

struct Walk<'a> {
    filter: &'a JsonFilter,
    positions: Vec<Position>,
    /// Whether some field ends here, so that a value must be compared.
    is_at_field: bool,
    progress: &'a Progress<'a>,
}

impl<'a> Walk<'a> {
    fn new(filter: &'a JsonFilter, mut positions: Vec<Position>, progress: &'a Progress<'a>) -> Self {
        let mut next = 0;
        while let Some(&(field, taken)) = positions.get(next) {
            if filter.0[field].steps.get(taken).is_some_and(|step| step == "**") {
                positions.push((field, taken + 1));
            }
            next += 1;
        }
        positions.sort_unstable();
        positions.dedup();
        let is_at_field = positions.iter().any(|&(field, taken)| taken == filter.0[field].steps.len());
        Self { filter, positions, is_at_field, progress }
    }

    /// Into an object's member, or with `None` into a list's item.
    fn enter(&self, key: Option<&str>) -> Self {
        let mut positions = if key.is_none() { self.positions.clone() } else { Vec::new() };
        for &(field, taken) in &self.positions {
            match self.filter.0[field].steps.get(taken).map(String::as_str) {
                Some("**") => positions.push((field, taken)),
                Some(step) if step == "*" || Some(step) == key => positions.push((field, taken + 1)),
                _ => {}
            }
        }
        Self::new(self.filter, positions, self.progress)
    }

    /// Stops the parser at the first denied value.
    fn judge<E: de::Error>(&self, is_denied_by: impl Fn(&str) -> bool) -> Result<(), E> {
        for &(field, taken) in &self.positions {
            let field = &self.filter.0[field];
            if taken == field.steps.len()
                && let Some(pattern) = field.values.iter().find(|pattern| is_denied_by(pattern))
            {
                self.progress.found.set(Some((field, pattern)));
                return Err(E::custom("denied"));
            }
        }
        Ok(())
    }

    fn judge_text<E: de::Error>(&self, value: impl fmt::Display) -> Result<(), E> {
        if !self.is_at_field {
            return Ok(());
        }
        let value = value.to_string().trim().to_lowercase();
        self.judge(|pattern| glob(pattern.as_bytes(), value.as_bytes(), |byte| *byte == b'*', |a, b| a == b))
    }
}

impl<'de> DeserializeSeed<'de> for &Walk<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, parser: D) -> Result<(), D::Error> {
        let values = self.progress.values.replace(self.progress.values.get().wrapping_add(1));
        if values.is_multiple_of(4096) && (self.progress.is_cancelled)() {
            return Err(de::Error::custom("cancelled"));
        }
        if self.positions.is_empty() {
            return parser.deserialize_ignored_any(IgnoredAny).map(drop);
        }
        parser.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for &Walk<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JSON")
    }

    /// SDKs send null for a field that is not set, so `*` doesn't match it.
    fn visit_unit<E: de::Error>(self) -> Result<(), E> {
        self.judge(|pattern| pattern == "null")
    }

    fn visit_bool<E: de::Error>(self, value: bool) -> Result<(), E> {
        self.judge_text(value)
    }

    fn visit_i64<E: de::Error>(self, value: i64) -> Result<(), E> {
        self.judge_text(value)
    }

    fn visit_u64<E: de::Error>(self, value: u64) -> Result<(), E> {
        self.judge_text(value)
    }

    fn visit_f64<E: de::Error>(self, value: f64) -> Result<(), E> {
        self.judge_text(value)
    }

    fn visit_str<E: de::Error>(self, value: &str) -> Result<(), E> {
        self.judge_text(value)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        let inside = self.enter(None);
        while items.next_element_seed(&inside)?.is_some() {}
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<(), A::Error> {
        self.judge(|pattern| pattern == "*")?;
        while let Some(key) = members.next_key::<String>()? {
            members.next_value_seed(&self.enter(Some(&fold(&key))))?;
        }
        Ok(())
    }
}
