//! Checks JSON bodies without letting one sandbox take the broker's memory or processors.
//!
//! What a check costs goes by the body's decoded size, so bodies queue by that. Each sandbox has one check in
//! the queues at a time, and a queue is first come, first served, so sandboxes take turns.

use std::borrow::Cow;
use std::io::Read;
use std::sync::Arc;

use hyper::body::Bytes;
use hyper::header::{CONTENT_ENCODING, CONTENT_TYPE, HeaderMap, HeaderName};
use outgate_apis::{Cancelled, unreadable};
use outgate_policy::{Reason, Refusal, Size};
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use crate::cap::Cap;

/// Up to this, a check takes less than handing it to another thread.
const INLINE: Size = Size(32 << 10);
/// The usual request to a model is below this, and never waits for a larger one.
const MEDIUM: Size = Size::mib(4);
/// How many checks of each of the two larger sizes run at once.
const AT_ONCE: usize = 2;

/// The queues that all sandboxes share.
static MEDIUM_CHECKS: Semaphore = Semaphore::const_new(AT_ONCE);
static LARGE_CHECKS: Semaphore = Semaphore::const_new(AT_ONCE);

/// A function that judges a decoded body.
pub(crate) trait Check<T>: Fn(&[u8], Cancelled<'_>) -> Result<T, Refusal> {}

impl<T, F: Fn(&[u8], Cancelled<'_>) -> Result<T, Refusal>> Check<T> for F {}

/// One sandbox's place in the queues.
#[derive(Clone)]
pub(crate) struct JsonChecks(Arc<Semaphore>);

#[derive(Clone)]
pub(crate) struct JsonBody {
    pub(crate) bytes: Bytes,
    pub(crate) is_gzipped: bool,
}

impl JsonChecks {
    pub(crate) fn new() -> Self {
        Self(Arc::new(Semaphore::new(1)))
    }

    /// Gives `check` the decoded body. Dropping the future, as the cut of a connection does, ends the work.
    pub(crate) async fn run<T: Send + 'static>(
        &self,
        body: JsonBody,
        limit: Size,
        check: impl Check<T> + Clone + Send + 'static,
    ) -> Result<T, Refusal> {
        if let Some(verdict) = body.check_within(&check, INLINE.min(limit), &CancellationToken::new()) {
            return verdict;
        }
        for (size, queue) in [(MEDIUM, &MEDIUM_CHECKS), (limit, &LARGE_CHECKS)] {
            let size = size.min(limit);
            if body.is_known_to_exceed(size) {
                continue;
            }
            let turn = (self.0.clone().acquire_owned().await, queue.acquire().await);
            let cancelled = CancellationToken::new();
            let _cancel_on_drop = cancelled.clone().drop_guard();
            let check = check.clone();
            let body = body.clone();
            let checked = tokio::task::spawn_blocking(move || {
                let _turn = turn;
                body.check_within(&check, size, &cancelled)
            });
            let overloaded =
                |_| Refusal::new(Reason::Overloaded, "the body could not be checked", "try again");
            if let Some(verdict) = checked.await.map_err(overloaded)? {
                return verdict;
            }
        }
        Err(Cap::request_too_large(limit))
    }
}

impl JsonBody {
    fn is_known_to_exceed(&self, size: Size) -> bool {
        !self.is_gzipped && self.bytes.len() as u64 > size.0
    }

    /// `None` if it is larger than `size` once decoded.
    fn check_within<T>(
        &self,
        check: &impl Check<T>,
        size: Size,
        cancelled: &CancellationToken,
    ) -> Option<Result<T, Refusal>> {
        let plain = match self.is_gzipped {
            // A stream of empty blocks is long and decodes to nothing.
            true if size <= INLINE && self.bytes.len() as u64 > 2 * INLINE.0 => return None,
            true => gunzip(&self.bytes, size)?.map(Cow::Owned),
            false if self.is_known_to_exceed(size) => return None,
            false => Ok(Cow::Borrowed(&self.bytes[..])),
        };
        Some(plain.and_then(|plain| check(&plain, &|| cancelled.is_cancelled())))
    }
}

/// One member and nothing after it, since decoders disagree about what follows. `None` if it exceeds `size`.
fn gunzip(bytes: &[u8], size: Size) -> Option<Result<Vec<u8>, Refusal>> {
    let mut decoder = flate2::bufread::GzDecoder::new(bytes);
    let mut plain = Vec::new();
    match decoder.by_ref().take(size.0.saturating_add(1)).read_to_end(&mut plain) {
        _ if plain.len() as u64 > size.0 => None,
        Ok(_) if decoder.into_inner().is_empty() => Some(Ok(plain)),
        _ => Some(Err(unreadable("is not one whole gzip stream", "send it uncompressed"))),
    }
}

fn lowered(headers: &HeaderMap, name: HeaderName) -> String {
    let values = headers
        .get_all(name)
        .into_iter()
        .map(|value| String::from_utf8_lossy(value.as_bytes()).to_ascii_lowercase());
    Vec::from_iter(values).join(",")
}

/// What follows `application/` in a body's type, if it has one type and no character set but UTF-8.
pub(crate) fn application_type(headers: &HeaderMap) -> Option<String> {
    let content_type = lowered(headers, CONTENT_TYPE).replace([' ', '"'], "");
    let (kind, parameters) = content_type.split_once(';').unwrap_or((&content_type, ""));
    let subtype = kind.strip_prefix("application/").filter(|subtype| !subtype.contains(','))?;
    matches!(parameters, "" | "charset=utf-8" | "charset=utf8").then(|| subtype.to_owned())
}

/// The same bytes would mean something else as a form or in another character set, so the origin must be told that they are JSON.
pub(crate) fn check_labelled_as_json(headers: &HeaderMap) -> Result<(), Refusal> {
    match application_type(headers).is_some_and(|subtype| subtype == "json" || subtype.ends_with("+json")) {
        true => Ok(()),
        false => {
            Err(unreadable("is not labelled as JSON in UTF-8", "send it with Content-Type: application/json"))
        }
    }
}

pub(crate) fn is_gzipped(headers: &HeaderMap) -> Result<bool, Refusal> {
    match lowered(headers, CONTENT_ENCODING).as_str() {
        "" | "identity" => Ok(false),
        "gzip" => Ok(true),
        _ => Err(unreadable("has a coding other than gzip", "send it uncompressed")),
    }
}
