//! What origins have issued to one sandbox: the tickets of two-step logins, and MCP sessions.
//!
//! A ticket is no key of the sandbox's own. It is learnt only from the two kinds of response that issue one, and only
//! where the policy's credential went with the request, so a file that the sandbox has planted at the origin can't name one.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use hyper::header::{AUTHORIZATION, WWW_AUTHENTICATE};
use hyper::http::response::Parts;
use hyper::{Method, StatusCode};
use outgate_apis::{Edit, logins};
use outgate_policy::{ApiRule, Target};
use outgate_trace::sha256_hex;
use parking_lot::Mutex;
use url::Url;

use crate::admit::Verdict;
use crate::api_response::Reader;

/// Past this many, the oldest is forgotten.
const MAX_REMEMBERED: usize = 8192;
/// Long enough for a batch of large files.
const TICKET_LIFETIME: Duration = Duration::from_secs(3600);
/// The path of a ticket that holds on all of its host.
const ANY_PATH: &str = "*";
/// These stand where a header's name does, and none can be one.
const QUERY: &str = "?";
const TOKEN_SERVICE: &str = "token service";
const MCP_SESSION: &str = "mcp session";

/// One sandbox's memory of them.
#[derive(Clone, Default)]
pub(crate) struct Tickets(Arc<Mutex<Remembered>>);

/// Each by its digest, with when it was issued.
#[derive(Default)]
struct Remembered {
    issued: HashMap<String, Instant>,
    oldest_first: VecDeque<String>,
}

fn digest(target: &Target, path: &str, name: &str, value: &[u8]) -> String {
    let place = format!("{} {} {path}\n{name}\n", target.scheme, target.destination);
    sha256_hex(&[place.as_bytes(), value].concat())
}

impl Tickets {
    fn remember(&self, digest: String) {
        let Remembered { issued, oldest_first } = &mut *self.0.lock();
        if issued.insert(digest.clone(), Instant::now()).is_none() {
            oldest_first.push_back(digest);
        }
        if oldest_first.len() > MAX_REMEMBERED {
            oldest_first.pop_front().and_then(|oldest| issued.remove(&oldest));
        }
    }

    fn age(&self, digest: &str) -> Option<Duration> {
        self.0.lock().issued.get(digest).map(Instant::elapsed)
    }

    pub(crate) fn has_header(&self, target: &Target, name: &str, value: &[u8]) -> bool {
        let is_fresh =
            |path| self.age(&digest(target, path, name, value)).is_some_and(|age| age < TICKET_LIFETIME);
        is_fresh(&target.path) || is_fresh(ANY_PATH)
    }

    pub(crate) fn has_query(&self, target: &Target, query: &str) -> bool {
        self.has_header(target, QUERY, query.as_bytes())
    }

    pub(crate) fn had_session_at(&self, target: &Target) -> bool {
        self.age(&digest(target, &target.path, MCP_SESSION, b"")).is_some()
    }

    /// Remembers what a response's head issues: an MCP session, or the address of a token service.
    pub(crate) fn note(&self, Verdict { rule, redirect, .. }: &Verdict, asked: &Target, head: &Parts) {
        if matches!(rule.api, Some(ApiRule::Mcp(_))) && head.headers.contains_key("mcp-session-id") {
            self.remember(digest(asked, &asked.path, MCP_SESSION, b""));
        }
        if head.status == StatusCode::UNAUTHORIZED && rule.credential.is_some() && redirect.is_none() {
            self.note_challenge(asked, head);
        }
    }

    fn note_challenge(&self, asked: &Target, head: &Parts) {
        let challenges =
            head.headers.get_all(WWW_AUTHENTICATE).iter().filter_map(|value| value.to_str().ok());
        for service in challenges.filter_map(logins::realm).filter_map(|url| on_same_host(&url, asked)) {
            self.remember(digest(&service, &service.path, TOKEN_SERVICE, b""));
        }
    }

    /// What reads the tickets in the response to a request that had the credential, if that can issue any.
    pub(crate) fn reader(&self, method: &Method, asked: &Target) -> Option<Reader> {
        let is_batch = method == Method::POST && asked.path.ends_with(logins::LFS_BATCH);
        let is_token =
            method == Method::GET && self.age(&digest(asked, &asked.path, TOKEN_SERVICE, b"")).is_some();
        if !is_batch && !is_token {
            return None;
        }
        let tickets = self.clone();
        let asked = asked.clone();
        Some(Box::new(move |response| {
            if is_batch {
                tickets.read_batch(&asked, response)
            } else {
                tickets.read_tokens(&asked, response)
            }
            Edit::Keep
        }))
    }

    fn read_batch(&self, asked: &Target, response: &[u8]) {
        for action in logins::lfs_actions(response) {
            let Ok(url) = Url::parse(&action.href) else { continue };
            let Some(target) = on_same_host(&url, asked) else { continue };
            let query = url.query().map(|query| (QUERY.to_owned(), query.to_owned()));
            for (name, value) in action.header.into_iter().flatten().chain(query) {
                self.remember(digest(&target, &target.path, &name.to_ascii_lowercase(), value.as_bytes()));
            }
        }
    }

    fn read_tokens(&self, asked: &Target, response: &[u8]) {
        for token in logins::bearer_tokens(response) {
            self.remember(digest(
                asked,
                ANY_PATH,
                AUTHORIZATION.as_str(),
                format!("Bearer {token}").as_bytes(),
            ));
        }
    }
}

fn on_same_host(url: &Url, asked: &Target) -> Option<Target> {
    Target::parse(url.as_str())
        .ok()
        .filter(|target| (target.scheme, &target.destination) == (asked.scheme, &asked.destination))
}
