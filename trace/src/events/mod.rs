//! The events of a trace. Writers and readers share these definitions.

mod artifact;
mod detail;
pub mod field;
mod kind;
pub mod reason;
pub(crate) mod usage;

use std::fmt;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

pub use self::artifact::{Artifact, charged_bytes, recorded_upload_name};
pub use self::detail::{Data, Detail, Field, FieldType, FieldValue, Flag, Number, Text};
pub use self::kind::EventKind;
use crate::{Role, SandboxId};

pub(crate) const FORMAT_VERSION: u32 = 1;

/// The `budget` that a broker's traffic is charged to, unless a rule has its own.
pub const SHARED_BUDGET: &str = "shared";
/// The `budget` of the resolver's upstream look-ups.
pub const NAMES_BUDGET: &str = "names";
/// A target is cut here, so that a sandbox can't make one event as large as it likes.
const MAX_TARGET_BYTES: usize = 2048;

/// One line of a trace.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Event {
    pub v: u32,
    /// The line number, from 1.
    pub seq: u64,
    pub prev: String,
    pub time: String,
    pub broker: Role,
    pub sandbox: SandboxId,
    pub profile: String,
    pub policy: String,
    pub step: Option<String>,
    pub request: String,
    pub event: String,
    pub target: String,
    pub outcome: Outcome,
    pub reason: String,
    pub rule: Option<String>,
    pub bytes_out: u64,
    pub bytes_in: u64,
    pub detail: Map<String, Value>,
}

impl Event {
    pub fn kind(&self) -> EventKind {
        EventKind::named(&self.event)
    }

    pub fn get<T: FieldType>(&self, field: Field<T>) -> Option<T::Read<'_>> {
        T::read(self.detail.get(field.key())?)
    }

    pub fn has<T>(&self, field: Field<T>) -> bool {
        self.detail.contains_key(field.key())
    }
}

/// The part of an event that its author supplies. The writer adds the rest.
#[derive(Debug, Clone)]
pub struct Entry {
    pub kind: EventKind,
    pub target: String,
    pub outcome: Outcome,
    pub reason: &'static str,
    pub rule: Option<String>,
    /// The decision that this event continues. `None` starts a new request.
    pub request: Option<String>,
    pub bytes_out: u64,
    pub bytes_in: u64,
    pub detail: Detail,
}

/// For text whose length a peer chose.
pub fn shorten(mut text: String) -> String {
    if text.len() > MAX_TARGET_BYTES {
        text.truncate(text.floor_char_boundary(MAX_TARGET_BYTES));
        text.push('…');
    }
    text
}

impl Entry {
    pub fn new(kind: EventKind, target: impl Into<String>) -> Self {
        Self {
            kind,
            target: shorten(target.into()),
            outcome: Outcome::Allow,
            reason: "allowed",
            rule: None,
            request: None,
            bytes_out: 0,
            bytes_in: 0,
            detail: Detail::default(),
        }
    }

    pub fn reason(self, reason: &'static str) -> Self {
        Self { reason, ..self }
    }

    pub fn rule(self, rule: impl Into<String>) -> Self {
        Self { rule: Some(rule.into()), ..self }
    }

    pub fn with<T>(mut self, field: Field<T>, value: impl FieldValue<T>) -> Self {
        self.set(field, value);
        self
    }

    /// Adds several fields.
    pub fn with_detail(mut self, detail: Detail) -> Self {
        self.detail.merge(detail);
        self
    }

    pub fn set<T>(&mut self, field: Field<T>, value: impl FieldValue<T>) {
        self.detail.set(field, value);
    }
}

/// What became of the attempt that an event records.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Allow,
    Deny,
    Hold,
    Error,
}

impl Outcome {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Allow => "allow",
            Self::Deny => "deny",
            Self::Hold => "hold",
            Self::Error => "error",
        }
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// RFC 3339 in UTC, of fixed width, so that times sort as text.
pub fn timestamp(time: SystemTime) -> String {
    humantime::format_rfc3339_micros(time.max(SystemTime::UNIX_EPOCH)).to_string()
}
