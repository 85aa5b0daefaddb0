//! `If-Match` and `If-None-Match`, which are judged against the sandbox's newest upload of a name.

use hyper::header::{HeaderMap, IF_MATCH, IF_NONE_MATCH};
use outgate_policy::{Reason, Refusal};

use crate::index::Stored;
use crate::payload;

/// Each is `*`, or a list of ETags.
#[derive(Debug, Clone, Default)]
pub(crate) struct Condition {
    pub(crate) if_match: Option<String>,
    pub(crate) if_none_match: Option<String>,
}

impl Condition {
    pub(crate) fn from_headers(headers: &HeaderMap) -> Self {
        let text = |name: &str| payload::text(headers, name).map(str::to_owned);
        Self { if_match: text(IF_MATCH.as_str()), if_none_match: text(IF_NONE_MATCH.as_str()) }
    }

    /// Whether a write may go ahead, where `current` is what the name has now.
    pub(crate) fn check(&self, current: Option<&Stored>) -> Result<(), Refusal> {
        match (current, &self.if_match, &self.if_none_match) {
            (None, Some(_), _) => Err(no_such_key()),
            (Some(stored), Some(etags), _) if !lists(etags, stored) => {
                let message = "the sandbox's newest upload of this name has another ETag";
                Err(Refusal::new(Reason::EtagChanged, message, "ask for it with HEAD, or leave out If-Match"))
            }
            (Some(stored), _, Some(etags)) if lists(etags, stored) => {
                let fix = "use another name, or leave out If-None-Match";
                Err(Refusal::new(Reason::NameTaken, "the sandbox has uploaded this name before", fix))
            }
            _ => Ok(()),
        }
    }
}

/// Whether a condition's list has this upload. S3 takes an ETag with or without its quotes.
pub(crate) fn lists(etags: &str, stored: &Stored) -> bool {
    etags.split(',').map(str::trim).any(|etag| etag == "*" || etag.trim_matches('"') == stored.etag)
}

pub(crate) fn no_such_key() -> Refusal {
    Refusal::new(Reason::NoSuchKey, "the sandbox has uploaded nothing under this name", "upload it first")
}
