//! The headers that an S3 client expects back from HEAD. They are never released.

use std::collections::BTreeMap;

use hyper::header::{
    CACHE_CONTROL, CONTENT_DISPOSITION, CONTENT_ENCODING, CONTENT_LANGUAGE, CONTENT_TYPE, EXPIRES, HeaderMap,
    HeaderName, HeaderValue,
};
use outgate_policy::{Reason, Refusal, Uploads};
use outgate_trace::{Event, field, redact};

const PREFIX: &str = "x-amz-meta-";
/// The headers that S3 keeps with an object, beside the user's own.
pub(crate) const STANDARD: [HeaderName; 6] =
    [CACHE_CONTROL, CONTENT_DISPOSITION, CONTENT_ENCODING, CONTENT_LANGUAGE, CONTENT_TYPE, EXPIRES];

/// By header. The trace is where it is kept, so it is redacted like the trace.
#[derive(Debug, Clone, Default)]
pub(crate) struct Metadata(BTreeMap<String, String>);

impl Metadata {
    pub(crate) fn from_headers(headers: &HeaderMap) -> Result<Self, Refusal> {
        let text = |bytes: &[u8]| redact(&String::from_utf8_lossy(bytes)).into_owned();
        let mut metadata = Self::default();
        for name in headers.keys().filter(|name| STANDARD.contains(name) || name.as_str().starts_with(PREFIX))
        {
            let values: Vec<_> = headers.get_all(name).iter().map(|value| text(value.as_bytes())).collect();
            let mut value = values.join(",");
            if name == CONTENT_ENCODING {
                // That coding is the request's framing, which has been taken off.
                let codings = value.split(',').filter(|coding| coding.trim() != "aws-chunked");
                value = codings.collect::<Vec<_>>().join(",").trim().to_owned();
                if value.is_empty() {
                    continue;
                }
            }
            metadata.0.insert(text(name.as_ref()), value);
        }
        if metadata.bytes() > Uploads::MAX_METADATA_BYTES as u64 {
            let message = format!("an upload may have {} bytes of metadata", Uploads::MAX_METADATA_BYTES);
            return Err(Refusal::new(Reason::MetadataTooLarge, message, "put the rest in a file"));
        }
        Ok(metadata)
    }

    pub(crate) fn from_event(event: &Event) -> Self {
        Self(event.get(field::METADATA).unwrap_or_default())
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.0.iter().map(|(name, value)| (name.len() + value.len()) as u64).sum()
    }

    pub(crate) fn to_detail(&self) -> &BTreeMap<String, String> {
        &self.0
    }

    pub(crate) fn headers(&self) -> impl Iterator<Item = (HeaderName, HeaderValue)> {
        self.0.iter().filter_map(|(name, value)| Some((name.parse().ok()?, value.parse().ok()?)))
    }
}
