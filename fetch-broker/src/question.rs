//! What a person is shown of a request that is held, and what their grant is then bound to.

use std::io::Read;

use hyper::header::{CONTENT_ENCODING, CONTENT_TYPE};
use hyper::http::request::Parts;
use outgate_policy::{Hold, HoldKind};
use outgate_secrets::Detector;
use outgate_trace::{escape, escape_bytes, sha256_hex};
use serde_json::{Map, Value, json};

/// How much is shown of a query, and of a body.
const SHOWN_BYTES: usize = 2048;
/// A secret that starts in the part that is shown must be seen whole.
const SEARCHED_BYTES: usize = SHOWN_BYTES + (32 << 10);

const MULTIPART: &str = "multipart/form-data; boundary=";

/// A request that waits for a person.
pub(crate) struct HeldRequest<'a> {
    pub(crate) head: &'a Parts,
    /// `None` if it has not been read to its end, which only a grant for the one request needs.
    pub(crate) body: Option<&'a [u8]>,
    pub(crate) body_bytes: Option<u64>,
}

impl HeldRequest<'_> {
    /// Adds to `facts`, and narrows a hold for one request to its query, its body, and the headers that say how to
    /// read that.
    pub(crate) fn describe(&self, hold: &mut Hold, facts: &mut Map<String, Value>, detector: &Detector) {
        let mut add = |key: &str, value: Value| facts.insert(key.to_owned(), value);
        let query = self.head.uri.query();
        let body = self.body.filter(|body| !body.is_empty());
        if let Some(bytes) = self.body_bytes.filter(|bytes| *bytes > 0) {
            add("body_bytes", bytes.into());
        }
        if matches!(hold.kind, HoldKind::Repository | HoldKind::Push) {
            return;
        }
        if hold.kind == HoldKind::Host {
            add("path", preview(self.head.uri.path().as_bytes(), detector).into());
        }
        if let Some(query) = query {
            add("query", preview(query.as_bytes(), detector).into());
        }
        let labels = [CONTENT_TYPE, CONTENT_ENCODING].map(|name| {
            let values = self.head.headers.get_all(name).iter().filter(|_| body.is_some());
            Vec::from_iter(values.map(|value| escape_bytes(value.as_bytes()))).join(", ")
        });
        let body_sha256 = body.map(sha256_hex);
        if let (Some(body), Some(sha256)) = (body, &body_sha256) {
            add("body", preview(&start_of(body, &labels[1]), detector).into());
            add("body_sha256", sha256.as_str().into());
            if !labels[0].is_empty() {
                add("content_type", preview(labels[0].as_bytes(), detector).into());
            }
        }
        let shown = detector.redact(&hold.target).into_owned();
        if hold.kind == HoldKind::Request && (query.is_some() || body.is_some() || shown != hold.target) {
            // A client makes up a new boundary for each try.
            let contents = match body.zip(boundary_in(&labels[0])) {
                Some((body, boundary)) => json!([digest_of_parts(body, boundary), MULTIPART, labels[1]]),
                None => json!([body_sha256, labels]),
            };
            let whole = json!([hold.target, query, contents]).to_string();
            hold.target = format!("{shown} sha256:{}", sha256_hex(whole.as_bytes()));
        }
    }
}

/// `None` unless the type is a form's, and so plainly written that every origin finds the same boundary in it.
fn boundary_in(content_type: &str) -> Option<&str> {
    let is_plain = |boundary: &&str| {
        (16..=70).contains(&boundary.len())
            && boundary.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
    };
    content_type.strip_prefix(MULTIPART).filter(is_plain)
}

/// A digest of what stands between the boundaries.
fn digest_of_parts(body: &[u8], boundary: &str) -> String {
    let delimiter = format!("--{boundary}");
    let mut start = 0;
    memchr::memmem::find_iter(body, &delimiter).chain([body.len()]).fold(String::new(), |digest, end| {
        let part = &body[std::mem::replace(&mut start, end + delimiter.len())..end];
        sha256_hex((digest + &sha256_hex(part)).as_bytes())
    })
}

/// As much of a body as a preview needs, unpacked if it is gzipped.
fn start_of(body: &[u8], coding: &str) -> Vec<u8> {
    let mut start = Vec::new();
    let is_unpacked = coding.eq_ignore_ascii_case("gzip")
        && flate2::bufread::MultiGzDecoder::new(body)
            .take(SEARCHED_BYTES as u64)
            .read_to_end(&mut start)
            .is_ok();
    if is_unpacked { start } else { body[..body.len().min(SEARCHED_BYTES)].to_vec() }
}

/// The start of `bytes` as one line of text with no secret in it. It says so if there is more.
fn preview(bytes: &[u8], detector: &Detector) -> String {
    let searched = &bytes[..bytes.len().min(SEARCHED_BYTES)];
    let shown = &searched[..searched.len().min(SHOWN_BYTES)];
    let mut redacted = Vec::new();
    let mut copied = 0;
    for finding in detector.find(searched).iter().filter(|finding| finding.range.start < shown.len()) {
        redacted.extend_from_slice(&shown[copied.min(finding.range.start)..finding.range.start]);
        redacted.extend_from_slice(format!("[redacted:{}]", finding.kind).as_bytes());
        copied = finding.range.end.clamp(copied, shown.len());
    }
    redacted.extend_from_slice(&shown[copied..]);
    let more = if bytes.len() > shown.len() {
        format!(" [cut: only the first {SHOWN_BYTES} bytes are shown]")
    } else {
        String::new()
    };
    escape(&String::from_utf8_lossy(&redacted)).into_owned() + &more
}
