//! Looks for secrets in what a sandbox sends, and says which of them are refused.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use hyper::header::{CONTENT_ENCODING, HeaderMap, HeaderName};
use hyper::http::request::Parts;
use outgate_policy::{Host, OnSecret, Policy, Reason, Refusal, Rule};
use outgate_secrets::{Confidence, Finding, LoginField, Source, StreamScan};
use outgate_trace::{FoundSecret, SecretAction, shorten};

/// How many secrets of one request the trace lists. One that is refused is listed beyond that.
const MAX_NOTED: usize = 20;
/// How much of a large body is handed to the scan at once.
const PIECE_BYTES: usize = 256 << 10;
/// A header or a query parameter whose name has one of these may carry a login.
const LOGIN_WORDS: [&str; 14] = [
    "api",
    "appcheck",
    "assertion",
    "auth",
    "code",
    "dpop",
    "hint",
    "jwt",
    "key",
    "oidc",
    "secret",
    "session",
    "state",
    "token",
];
/// A body with one of these is sent to an OAuth server.
const OAUTH_FIELDS: [&[u8]; 3] = [b"grant_type", b"grantType", b"token_type_hint"];
/// Any host may issue these, and links and redirects carry them under any name.
const JSON_WEB_TOKEN: &str = "jwt";

/// The check of one request, or of one WebSocket.
pub(crate) struct SecretCheck {
    policy: Arc<Policy>,
    mode: OnSecret,
    rule: Option<String>,
    host: Host,
    /// Whether the body asks for an OAuth token, and so has the client's login in it.
    is_oauth_grant: bool,
    /// By digest. A host that has been given a login learns nothing from seeing it again.
    logins: HashSet<String>,
    noted: HashSet<String>,
    /// What has been found, and is not in the trace yet.
    notes: Vec<FoundSecret>,
    stream: Option<Box<StreamScan>>,
}

impl SecretCheck {
    /// `None` if nothing is to be looked for. With no `rule`, only planted values are.
    pub(crate) fn new(policy: &Arc<Policy>, rule: Option<&Rule>, host: &Host) -> Option<Self> {
        let mode = rule.map_or(OnSecret::Off, |rule| rule.secrets);
        (mode != OnSecret::Off || !policy.planted_values.is_empty()).then(|| Self {
            policy: policy.clone(),
            mode,
            rule: rule.map(|rule| rule.id.clone()),
            host: host.clone(),
            is_oauth_grant: false,
            logins: HashSet::new(),
            noted: HashSet::new(),
            notes: Vec::new(),
            stream: None,
        })
    }

    /// The list for an event's `secrets`, if anything has been found since the last call.
    pub(crate) fn take_notes(&mut self) -> Option<Vec<FoundSecret>> {
        (!self.notes.is_empty()).then(|| std::mem::take(&mut self.notes))
    }

    /// Without `with_url`, the URL is one that an origin chose.
    pub(crate) fn check_head(&mut self, head: &Parts, with_url: bool) -> Result<(), Refusal> {
        let target = head.uri.path_and_query().filter(|_| with_url).map_or("", |target| target.as_str());
        let mut text = format!("{} {} {target}\n", head.method, self.host).into_bytes();
        let url = text.len() - 1 - target.len()..text.len() - 1;
        let headers = append_headers(&mut text, &head.headers);
        let mut judged = Ok(());
        for finding in self.policy.detector.find(&text) {
            let header = headers.iter().rfind(|(_, line)| line.start <= finding.range.start);
            let (place, is_login) = match header {
                Some((name, line)) if finding.range.start < line.start + name.as_str().len() => {
                    ("header".to_owned(), false)
                }
                Some((name, line)) => {
                    (format!("header {name}"), self.is_login_header(name, &text, line, &finding))
                }
                None => (
                    "url".to_owned(),
                    is_login_in_url(&text, &url, &finding) || self.is_login_field(&finding),
                ),
            };
            judged = graver(judged, self.judge(&finding, &place, is_login));
        }
        judged
    }

    pub(crate) fn check_trailers(&mut self, trailers: &HeaderMap) -> Result<(), Refusal> {
        let mut text = Vec::new();
        append_headers(&mut text, trailers);
        self.check_whole(&text, "trailer")
    }

    pub(crate) fn check_whole(&mut self, bytes: &[u8], place: &str) -> Result<(), Refusal> {
        let findings = self.policy.detector.find(bytes);
        self.judge_all(&findings, place)
    }

    /// Takes the next piece of a body or of a WebSocket's messages. It may go out once [`Self::step`] gives `false`.
    pub(crate) fn push(&mut self, piece: &[u8]) {
        if self.stream.is_none() {
            self.is_oauth_grant =
                OAUTH_FIELDS.iter().any(|field| memchr::memmem::find(piece, field).is_some());
        }
        self.stream.get_or_insert_default().push(piece);
    }

    /// Does a bounded amount of work. Returns whether there may be more.
    pub(crate) fn step(&mut self, place: &str) -> Result<bool, Refusal> {
        let findings = self.stream.as_mut().and_then(|stream| stream.step(&self.policy.detector));
        findings.map_or(Ok(false), |findings| self.judge_all(&findings, place).map(|()| true))
    }

    /// Pushes `bytes` and takes every step, letting other tasks run between them.
    pub(crate) async fn check_piece(&mut self, bytes: &[u8], place: &str) -> Result<(), Refusal> {
        for piece in bytes.chunks(PIECE_BYTES) {
            self.push(piece);
            for steps in 1.. {
                if !self.step(place)? {
                    break;
                }
                if steps % STEPS_AT_ONCE == 0 {
                    tokio::task::yield_now().await;
                }
            }
        }
        Ok(())
    }

    fn judge_all(&mut self, findings: &[Finding], place: &str) -> Result<(), Refusal> {
        let mut judged = Ok(());
        for finding in findings {
            judged = graver(judged, self.judge(finding, place, self.is_login_field(finding)));
        }
        judged
    }

    fn judge(&mut self, finding: &Finding, place: &str, is_login: bool) -> Result<(), Refusal> {
        let is_placeholder =
            self.policy.credentials.iter().any(|known| finding.is_part_of(&known.placeholder));
        let planted = self.policy.planted_values.iter().find(|value| value.id == finding.kind);
        let is_tripwire =
            planted.is_some_and(|value| !value.except.iter().any(|host| host.matches(&self.host)));
        if !is_tripwire && (is_placeholder || self.mode == OnSecret::Off) {
            return Ok(());
        }
        let digest = finding.digest();
        let is_login = !is_tripwire && (is_login || self.logins.contains(&digest));
        if is_login && self.logins.len() < MAX_NOTED {
            self.logins.insert(digest.clone());
        }
        let is_sure = finding.confidence == Confidence::High && finding.source != Source::Planted;
        let is_refused = is_tripwire || (self.mode == OnSecret::Refuse && is_sure && !is_login);
        let is_first_refusal =
            is_refused && !self.notes.iter().any(|note| note.action == SecretAction::Refused);
        if (self.noted.len() < MAX_NOTED && self.noted.insert(digest)) || is_first_refusal {
            let action = match (is_refused, is_login) {
                (true, _) => SecretAction::Refused,
                (false, true) => SecretAction::Login,
                (false, false) => SecretAction::Recorded,
            };
            self.notes.push(FoundSecret {
                kind: finding.kind.to_string(),
                fingerprint: finding.fingerprint(),
                place: shorten(place.to_owned()),
                encoding: finding.encoding.map(str::to_owned),
                action,
            });
        }
        if !is_refused {
            return Ok(());
        }
        let place = place.split(' ').next().unwrap_or_default().replace("url", "URL");
        Err(match is_tripwire {
            true => Refusal::new(
                Reason::SecretInRequest,
                format!("a planted value is in the request's {place}"),
                "leave it out, or add the host to that value's `except`",
            )
            .by(&*finding.kind),
            false => Refusal {
                rule: self.rule.clone(),
                ..Refusal::new(
                    Reason::SecretInRequest,
                    format!("a secret ({}) is in the request's {place}", finding.kind),
                    "leave it out (`outgate artifacts scan PATH` finds it in a file); \
                     if this host is meant to get it, add secrets = \"record\" to the rule",
                )
            },
        })
    }

    /// Whether a field of a body or a query is how the client logs in.
    fn is_login_field(&self, finding: &Finding) -> bool {
        let field = finding.login.field.filter(|_| finding.is_plain_or_escaped());
        let provider = finding.kind.split('-').next();
        let is_its_provider =
            self.host.name().is_some_and(|name| name.split('.').any(|label| Some(label) == provider));
        (self.is_oauth_grant && (finding.login.oauth_grant || field == Some(LoginField::Password)))
            || (field.is_some() && (finding.kind == JSON_WEB_TOKEN || is_its_provider))
    }

    /// `line` is the header's place in `text`.
    fn is_login_header(
        &self,
        name: &HeaderName,
        text: &[u8],
        line: &Range<usize>,
        finding: &Finding,
    ) -> bool {
        let value = line.start + name.as_str().len() + ": ".len()..line.end;
        match name.as_str() {
            // A browser has no other place for a WebSocket's login.
            "cookie" | "sec-websocket-protocol" => true,
            name if name.ends_with("authorization") => true,
            // A page's own address may be a signed URL.
            "referer" => {
                let page =
                    str::from_utf8(&text[value.clone()]).ok().and_then(|page| url::Url::parse(page).ok());
                page.is_some_and(|page| page.host_str() == self.host.name())
                    && is_login_in_url(text, &value, finding)
            }
            name => {
                let is_whole_value =
                    finding.range.start <= value.start + "Bearer ".len() && finding.range.end == value.end;
                is_login_name(name.as_bytes()) && is_whole_value && may_be_a_key(finding)
            }
        }
    }
}

/// After so many steps of one check, other tasks get a turn.
pub(crate) const STEPS_AT_ONCE: usize = 4;

/// The name of a body's compression, if it is one that the check can't undo.
pub(crate) fn unread_coding(headers: &HeaderMap) -> Option<String> {
    let codings = [CONTENT_ENCODING.as_str(), "grpc-encoding", "connect-content-encoding"]
        .map(|name| headers.get(name));
    let is_read = |coding: &[u8]| {
        ["", "identity", "gzip", "x-gzip", "deflate", "aws-chunked"]
            .iter()
            .any(|known| coding.eq_ignore_ascii_case(known.as_bytes()))
    };
    let unread = codings.into_iter().flatten().find(|coding| !is_read(coding.as_bytes()))?;
    Some(shorten(outgate_trace::escape_bytes(unread.as_bytes())))
}

/// A planted value's refusal goes before another, since it is a tripwire.
fn graver(first: Result<(), Refusal>, second: Result<(), Refusal>) -> Result<(), Refusal> {
    let gravity = |judged: &Result<(), Refusal>| {
        let refusal = judged.as_ref().err()?;
        let reason = refusal.reason.code();
        let rule = refusal.rule.as_deref().unwrap_or_default();
        Some((outgate_policy::is_stopping_tripwire(reason, rule), refusal.is_tripwire()))
    };
    if gravity(&second) > gravity(&first) { second } else { first }
}

/// Writes each header that goes on as a line, and returns where each stands.
fn append_headers<'h>(text: &mut Vec<u8>, headers: &'h HeaderMap) -> Vec<(&'h HeaderName, Range<usize>)> {
    let mut lines = Vec::with_capacity(headers.len());
    for (name, value) in
        headers.iter().filter(|(name, _)| !matches!(name.as_str(), "proxy-authorization" | "host"))
    {
        let start = text.len();
        for part in [name.as_ref(), &b": "[..], value.as_bytes()] {
            text.extend_from_slice(part);
        }
        lines.push((name, start..text.len()));
        text.push(b'\n');
    }
    lines
}

/// Whether some service takes such a secret in a header of its own.
fn may_be_a_key(finding: &Finding) -> bool {
    finding.login.key_header || finding.source == Source::Pattern || finding.confidence == Confidence::Low
}

fn is_login_name(name: &[u8]) -> bool {
    let name = name.to_ascii_lowercase();
    LOGIN_WORDS.iter().any(|word| memchr::memmem::find(&name, word.as_bytes()).is_some())
}

/// Whether the secret is how the URL at `url` in `text` logs in: as a signed URL's credential, or as a token of a kind
/// that its provider takes in a URL.
fn is_login_in_url(text: &[u8], url: &Range<usize>, finding: &Finding) -> bool {
    let Some(before) = text.get(url.start..finding.range.start) else { return false };
    let Some(mark) = memchr::memchr(b'?', before) else { return finding.login.url };
    let name_of =
        |pair: &[u8]| pair.split(|byte| *byte == b'=').next().unwrap_or_default().to_ascii_lowercase();
    let name = name_of(before[mark + 1..].rsplit(|byte| *byte == b'&').next().unwrap_or_default());
    let mut names = text[url.start + mark + 1..url.end].split(|byte| *byte == b'&').map(name_of);
    let is_signed = names.any(|name| name.ends_with(b"signature") || name == b"sig");
    let is_credential =
        name.ends_with(b"credential") || name.ends_with(b"accesskeyid") || name.ends_with(b"accessid");
    (is_signed && (is_credential || name.ends_with(b"security-token")))
        || (finding.kind == JSON_WEB_TOKEN && before.ends_with(b"="))
        || (is_login_name(&name) && (finding.login.url || finding.confidence == Confidence::Low))
}
