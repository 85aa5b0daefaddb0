//! A registry's own entry about a file. Those of a large listing stay on the disk until they are read.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use outgate_trace::LogError;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::value::RawValue;

use crate::spool::Part;

/// JSON that passes through unread: an index line, a manifest or a file's attributes.
#[derive(Clone)]
pub(crate) enum Metadata {
    InMemory(Arc<RawValue>),
    Spooled(Part),
}

impl Metadata {
    pub(crate) fn of(value: &impl Serialize) -> Option<Self> {
        serde_json::value::to_raw_value(value).ok().map(|raw| Self::InMemory(raw.into()))
    }

    pub(crate) fn size(&self) -> u64 {
        match self {
            Self::InMemory(raw) => raw.get().len() as u64,
            Self::Spooled(Part { range, .. }) => range.end - range.start,
        }
    }

    /// `None` if the disk fails.
    pub(crate) fn text(&self) -> Option<Cow<'_, str>> {
        match self {
            Self::InMemory(raw) => Some(raw.get().into()),
            Self::Spooled(Part { spool, range }) => {
                let bytes = spool.read(range.clone()).or_log("a listing was not read back")?;
                String::from_utf8(bytes).ok().map(Cow::Owned)
            }
        }
    }
}

/// Shows what tells one entry from another, without reading the disk.
impl fmt::Debug for Metadata {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::InMemory(raw) => f.write_str(raw.get()),
            Self::Spooled(Part { spool, range }) => write!(f, "spool {} {range:?}", spool.id),
        }
    }
}

impl Serialize for Metadata {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        use serde::ser::Error;
        if let Self::InMemory(raw) = self {
            return raw.serialize(serializer);
        }
        let text = self.text().ok_or_else(|| Error::custom("a listing was not read back"))?;
        serde_json::from_str::<&RawValue>(&text).map_err(Error::custom)?.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Metadata {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Arc::deserialize(deserializer).map(Self::InMemory)
    }
}
