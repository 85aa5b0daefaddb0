//! Checks JSON bodies without letting one sandbox take the broker's memory or processors.
//!
//! What a check costs goes by the body's decoded size, so bodies queue by that. Each sandbox has one check in
//! the queues at a time, and a queue is first come, first served, so sandboxes take turns.

use std::borrow::Cow;
use std::io::Read;
use std::sync::Arc;

use hyper::body::Bytes;
use outgate_policy::{JsonFilter, Reason, Refusal, Rule, Size};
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

    /// Dropping the future, as the cut of a connection does, ends the work.
    pub(crate) async fn check(&self, rule: &Arc<Rule>, body: JsonBody, limit: Size) -> Result<(), Refusal> {
        let Some(filter) = &rule.deny_json else { return Ok(()) };
        if let Some(verdict) = body.check_within(filter, INLINE.min(limit), &CancellationToken::new()) {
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
            let rule = rule.clone();
            let body = body.clone();
            let checked = tokio::task::spawn_blocking(move || {
                let _turn = turn;
                body.check_within(rule.deny_json.as_ref()?, size, &cancelled)
            });
            let overloaded =
                |_| Refusal::new(Reason::Overloaded, "the body could not be checked", "try again");
            if let Some(verdict) = checked.await.map_err(overloaded)? {
                return verdict;
            }
        }
        Cap::request(Some(limit)).check(limit.0.saturating_add(1))
    }
}

impl JsonBody {
    fn is_known_to_exceed(&self, size: Size) -> bool {
        !self.is_gzipped && self.bytes.len() as u64 > size.0
    }

    /// `None` if it is larger than `size` once decoded.
    fn check_within(
        &self,
        filter: &JsonFilter,
        size: Size,
        cancelled: &CancellationToken,
    ) -> Option<Result<(), Refusal>> {
        let plain = match self.is_gzipped {
            // A stream of empty blocks is long and decodes to nothing.
            true if size <= INLINE && self.bytes.len() as u64 > 2 * INLINE.0 => return None,
            true => gunzip(&self.bytes, size)?.map(Cow::Owned),
            false if self.is_known_to_exceed(size) => return None,
            false if self.bytes.is_empty() => return Some(Ok(())),
            false => Ok(Cow::Borrowed(&self.bytes[..])),
        };
        Some(plain.and_then(|plain| filter.check_until(&plain, &|| cancelled.is_cancelled())))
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

pub(crate) fn unreadable(what: &str, fix: &str) -> Refusal {
    Refusal::new(Reason::BodyUnreadable, format!("the rule checks JSON bodies, and this one {what}"), fix)
}
