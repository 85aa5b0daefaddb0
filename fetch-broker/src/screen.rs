//! Judges one request whole: its line, its keys, and as much of its body as the rule must see.
//! Nothing here sends anything.

use std::sync::Arc;

use hyper::body::{Body as _, Bytes};
use hyper::header::{CONTENT_ENCODING, CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue};
use hyper::http::request::Parts;
use outgate_brokers::http::Inbound;
use outgate_brokers::{Granted, Scrubber, Secrets};
use outgate_policy::{Ask, Credential, GitRequest, Reason, Refusal, Request, Rule, Scheme, Size, Target};
use outgate_trace::{Entry, shorten};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::admit::Verdict;
use crate::cap::Cap;
use crate::git::{Commands, MAX_COMMANDS};
use crate::json_check::{JsonBody, unreadable};
use crate::{FetchBroker, headers};

/// For a rule with `deny_json` and no `max_request`. Model APIs take no more.
const MAX_JSON: Size = Size::mib(32);
/// What all of a sandbox's requests together may have in memory. Further ones wait their turn.
const MAX_BUFFERED: Size = Size::mib(64);
const MAX_RECORDED_REFS: usize = 50;

/// A request as it came.
pub(crate) struct Arrival {
    pub(crate) head: Parts,
    pub(crate) body: Inbound,
    pub(crate) target: Target,
    /// Of a push, once they have been read.
    pub(crate) commands: Option<Commands>,
}

/// What an allowed request is to be sent under.
pub(crate) struct Screened {
    pub(crate) verdict: Verdict,
    pub(crate) granted: Option<Granted>,
    pub(crate) cap: Cap,
    pub(crate) is_websocket: bool,
    pub(crate) credential: Option<(HeaderName, HeaderValue)>,
    /// If a secret could come back in the response.
    pub(crate) scrubber: Option<Scrubber>,
    /// The only secret is the parent proxy's password, which nothing but its error pages could quote.
    pub(crate) scrubs_only_errors: bool,
}

impl FetchBroker {
    /// What it learns goes into `entry`, for a refusal as well.
    pub(crate) async fn screen(&self, arrival: &mut Arrival, entry: &mut Entry) -> Result<Screened, Refusal> {
        let has_body = !arrival.body.is_end_stream();
        // For any host, so that whatever refuses the push can be reported ref by ref.
        let git =
            GitRequest::read(arrival.head.method.as_str(), &arrival.target.path, arrival.head.uri.query());
        let is_push = git.is_some_and(|git| git.is_push && !git.is_discovery);
        let commands = if is_push { Box::pin(self.read_commands(arrival, entry)).await } else { Ok(()) };
        let Arrival { head, body, target, .. } = arrival;
        let request = Request {
            method: head.method.as_str(),
            path: &target.path,
            query: head.uri.query(),
            is_tls: target.scheme == Scheme::Https,
            has_body,
            is_websocket: !has_body && headers::asks_for_websocket(head),
            push: arrival.commands.as_ref().map(|commands| &commands.push),
        };
        if request.is_websocket {
            entry.set("websocket", true);
        }
        let verdict = self.judge(&target.destination, Ask::Request(request))?;
        let (rule, keys) = (&verdict.rule, self.sandbox.profile.keys_at(&target.destination.host));
        entry.rule = Some(rule.id.clone());

        let mut cap = Cap::request(rule.max_request);
        if let Some(git) = &rule.git {
            commands?;
            cap = arrival
                .commands
                .as_ref()
                .map_or(cap, |commands| cap.or_pack(git.max_pack, commands.length as u64));
        }
        if let Some(keys) = keys.as_ref().filter(|_| verdict.redirect.is_none()) {
            keys.check_query(request.query.unwrap_or_default())?;
            head.headers
                .iter()
                .try_for_each(|(name, value)| keys.check_header(name.as_str(), value.as_bytes()))?;
        }
        cap.check(body.size_hint().lower())?;
        if rule.deny_json.is_some() && has_body {
            Box::pin(self.check_json(rule, &head.headers, body, rule.max_request.unwrap_or(MAX_JSON)))
                .await?;
        }

        let granted = self.clear(entry, &verdict, body.size_hint().exact()).await?;
        let secrets = self.vault.current();
        let credential = rule.credential.as_ref().filter(|_| verdict.redirect.is_none());
        let header = credential.map(|credential| header_for(credential, &secrets)).transpose()?;
        entry.detail.extend(credential.map(|credential| ("credential", credential.name.as_str().into())));
        if verdict.redirect.is_some() {
            entry.set("redirected", true);
        }
        let parent = self.dialler.parent_for(&target.destination).filter(|_| !request.is_tls);
        let has_secret = keys.is_some() || parent.is_some_and(|parent| parent.credential.is_some());
        Ok(Screened {
            is_websocket: request.is_websocket,
            scrubber: has_secret.then(|| secrets.scrubber()).flatten(),
            scrubs_only_errors: keys.is_none() && request.method != "TRACE",
            credential: header,
            verdict,
            granted,
            cap,
        })
    }

    async fn read_commands(&self, arrival: &mut Arrival, entry: &mut Entry) -> Result<(), Refusal> {
        let mut buffer = self.buffers.reserve(&arrival.body, MAX_COMMANDS).await;
        let commands = Commands::read(&arrival.head.headers, &mut arrival.body, &mut buffer.bytes).await;
        let raw = buffer.freeze();
        arrival.body.put_back(raw.clone());
        let commands = arrival.commands.insert(commands?);
        commands.raw = raw;
        let updates = &commands.push.updates;
        for (key, is_delete) in [("refs", false), ("deletes", true)] {
            let names = updates.iter().filter(|update| update.is_delete == is_delete);
            let names: Vec<_> =
                names.take(MAX_RECORDED_REFS).map(|update| shorten(update.name.clone())).collect();
            entry.detail.extend((!names.is_empty()).then(|| (key, names.into())));
        }
        entry.set("updates", updates.len());
        Ok(())
    }

    /// Holds the body back until all of it has passed.
    async fn check_json(
        &self,
        rule: &Arc<Rule>,
        headers: &HeaderMap,
        body: &mut Inbound,
        limit: Size,
    ) -> Result<(), Refusal> {
        let (mut cap, is_gzipped) = (Cap::request(Some(limit)), json_coding(headers)?);
        cap.check(body.size_hint().lower())?;
        let mut buffer = self.buffers.reserve(body, limit).await;
        while let Some(data) = body.data().await? {
            cap.take(data.len())?;
            buffer.bytes.extend(data);
        }
        let bytes = buffer.freeze();
        self.json_checks.check(rule, JsonBody { bytes: bytes.clone(), is_gzipped }, limit).await?;
        body.put_back(bytes);
        Ok(())
    }
}

fn header_for(credential: &Credential, secrets: &Secrets) -> Result<(HeaderName, HeaderValue), Refusal> {
    let unnamed =
        |_| Refusal::new(Reason::CredentialUnavailable, "its header's name is too long", "shorten it");
    Ok((credential.header.parse().map_err(unnamed)?, secrets.header_value(credential)?))
}

/// Whether the body is gzipped. The same bytes would mean something else as a form or in another
/// character set, so the origin must be told that they are JSON.
fn json_coding(headers: &HeaderMap) -> Result<bool, Refusal> {
    let lowered = |name| {
        let values = headers.get_all(name).into_iter();
        values
            .map(|value| String::from_utf8_lossy(value.as_bytes()).to_ascii_lowercase())
            .collect::<Vec<_>>()
            .join(",")
    };
    let content_type = lowered(CONTENT_TYPE).replace([' ', '"'], "");
    let (kind, parameters) = content_type.split_once(';').unwrap_or((&content_type, ""));
    let subtype = kind.strip_prefix("application/").filter(|subtype| !subtype.contains(','));
    if !subtype.is_some_and(|subtype| subtype == "json" || subtype.ends_with("+json"))
        || !matches!(parameters, "" | "charset=utf-8" | "charset=utf8")
    {
        return Err(unreadable(
            "is not labelled as JSON in UTF-8",
            "send it with Content-Type: application/json",
        ));
    }
    match lowered(CONTENT_ENCODING).as_str() {
        "" | "identity" => Ok(false),
        "gzip" => Ok(true),
        _ => Err(unreadable("has a coding other than gzip", "send it uncompressed")),
    }
}

#[derive(Clone)]
pub(crate) struct Buffers(Arc<Semaphore>);

/// Its room is given back when the last of its bytes has been sent or dropped.
struct Buffer {
    bytes: Vec<u8>,
    room: Option<OwnedSemaphorePermit>,
}

impl Buffers {
    pub(crate) fn new() -> Self {
        Self(Arc::new(Semaphore::new(MAX_BUFFERED.0 as usize)))
    }

    /// All at once, so that requests that are half read can't wait for each other.
    async fn reserve(&self, body: &Inbound, limit: Size) -> Buffer {
        let wanted = body.size_hint().exact().unwrap_or(u64::MAX).min(limit.0).min(MAX_BUFFERED.0);
        Buffer { bytes: Vec::new(), room: self.0.clone().acquire_many_owned(wanted as u32).await.ok() }
    }
}

impl Buffer {
    fn freeze(mut self) -> Bytes {
        self.room = self.room.and_then(|mut room| room.split(self.bytes.len().min(room.num_permits())));
        Bytes::from_owner(self)
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}
