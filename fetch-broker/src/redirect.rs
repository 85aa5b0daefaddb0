//! Redirects that may be followed. The client follows them itself, and the broker remembers which
//! URLs an allowed origin has just pointed at.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hyper::header::LOCATION;
use hyper::http::response;
use outgate_brokers::Permit;
use outgate_policy::{Destination, FetchAttempt, Rule, Scheme, Target};
use outgate_trace::field;
use parking_lot::Mutex;
use percent_encoding::percent_decode_str;
use url::{Position, Url};

use crate::admit::Verdict;

/// Past this many, the oldest is forgotten.
const MAX_REMEMBERED: usize = 4096;
const MAX_URL_BYTES: usize = 16 << 10;
const MAX_HOPS: u8 = 5;

pub(crate) struct Redirect {
    pub(crate) rule: Arc<Rule>,
    /// The path and query as the origin spelt them, which is what is sent.
    pub(crate) path_and_query: String,
    /// The one that the redirected request had, which must still hold.
    pub(crate) grant: Option<String>,
    target: Target,
    /// Clients tidy a URL's escapes in their own ways, so it is compared without them.
    decoded: Decoded,
    hops: u8,
    expires: Instant,
}

/// Oldest first.
#[derive(Clone, Default)]
pub(crate) struct Redirects(Arc<Mutex<VecDeque<Arc<Redirect>>>>);

impl Redirects {
    /// Records where a response points, and remembers that if the rule names the host.
    pub(crate) fn note(
        &self,
        head: &response::Parts,
        asked: &Target,
        verdict: &Verdict,
        permit: &Permit,
        lifetime: Duration,
    ) {
        let Some((url, target)) = location(head, asked) else { return };
        permit.note(field::LOCATION, outgate_trace::shorten(target.to_string()));

        let (rule, Destination { host, port }) = (&verdict.rule, &target.destination);
        let hops = verdict.redirect.as_ref().map_or(1, |earlier| earlier.hops + 1);
        let is_downgrade = asked.scheme == Scheme::Https && target.scheme == Scheme::Http;
        if !rule.redirects.iter().any(|pattern| pattern.matches(host))
            || !(*port == target.scheme.default_port() || rule.ports.contains(port))
            || is_downgrade
            || hops > MAX_HOPS
        {
            return;
        }
        permit.note(field::MAY_FOLLOW, true);
        let mut remembered = self.0.lock();
        let now = Instant::now();
        while remembered.len() >= MAX_REMEMBERED || remembered.front().is_some_and(|old| old.expires <= now) {
            remembered.pop_front();
        }
        remembered.push_back(Arc::new(Redirect {
            rule: rule.clone(),
            grant: permit.grant(),
            path_and_query: url[Position::BeforePath..Position::AfterQuery].to_owned(),
            decoded: decoded(url.path(), url.query()),
            target,
            hops,
            expires: now + lifetime,
        }));
    }

    /// For a tunnel, any redirect to its host and port: each request inside is looked up again.
    pub(crate) fn find(&self, destination: &Destination, ask: FetchAttempt<'_>) -> Option<Arc<Redirect>> {
        let wanted = match ask {
            FetchAttempt::Tunnel => None,
            FetchAttempt::Request(request) if request.has_body || request.is_websocket => return None,
            FetchAttempt::Request(request) if !matches!(request.method, "GET" | "HEAD") => return None,
            FetchAttempt::Request(request) => Some((request.is_tls, decoded(request.path, request.query))),
        };
        let is_wanted = |known: &&Arc<Redirect>| {
            let is_same = |(is_tls, url): &(bool, Decoded)| {
                *is_tls == (known.target.scheme == Scheme::Https) && *url == known.decoded
            };
            known.target.destination == *destination && wanted.as_ref().is_none_or(is_same)
        };
        let now = Instant::now();
        self.0.lock().iter().rev().take_while(|known| known.expires > now).find(is_wanted).cloned()
    }
}

fn location(head: &response::Parts, asked: &Target) -> Option<(Url, Target)> {
    if !matches!(head.status.as_u16(), 301..=303 | 307 | 308) {
        return None;
    }
    let location = str::from_utf8(head.headers.get(LOCATION)?.as_bytes()).ok()?;
    let url = Url::parse(&asked.to_string()).ok()?.join(location).ok()?;
    let target = Target::parse(url.as_str()).ok().filter(|_| url.as_str().len() <= MAX_URL_BYTES)?;
    Some((url, target))
}

/// A path and a query.
type Decoded = [Vec<u8>; 2];

fn decoded(path: &str, query: Option<&str>) -> Decoded {
    [path, query.unwrap_or_default()].map(|part| percent_decode_str(part).collect())
}
