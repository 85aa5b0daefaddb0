//! Chooses the recorded exchange for a request, by the parts of it that don't vary from one run to the next.

use hyper::http::request::Parts;
use outgate_brokers::recording::{Replayed, body_as_recorded, request_as_recorded};
use outgate_policy::{Reason, Refusal, Rule, Target};
use outgate_trace::recording::RecordedRequest;
use outgate_trace::sha256_hex;
use serde_json::{Map, Value, json};
use url::form_urlencoded;

use crate::FetchBroker;

/// The headers that choose a response. The others differ between clients, and change nothing that a client can't read.
const COMPARED_HEADERS: [&str; 4] = ["git-protocol", "if-modified-since", "if-none-match", "range"];
/// The fields of a model's call that name a session or a user. Agents make them up anew for each run.
const SESSION_FIELDS: [&str; 5] =
    ["client_metadata", "metadata", "prompt_cache_key", "safety_identifier", "user"];
/// A larger body is compared byte by byte.
const MAX_PARSED_BYTES: usize = 16 << 20;

pub(crate) fn url_of(head: &Parts, target: &Target) -> String {
    head.uri.query().map_or_else(|| target.to_string(), |query| format!("{target}?{query}"))
}

impl FetchBroker {
    /// Whether this rule's requests are answered from a recording.
    pub(crate) fn replays(&self, rule: &Rule) -> bool {
        self.sandbox.is_replaying() && !rule.replay.live
    }

    pub(crate) async fn find_recorded(
        &self,
        rule: &Rule,
        (head, target): (&Parts, &Target),
        bytes: &[u8],
    ) -> Result<Replayed, Refusal> {
        let detector = &self.sandbox.policy.detector;
        let request = request_as_recorded(head, &url_of(head, target), detector);
        let bytes = match bytes.is_empty() {
            true => Vec::new(),
            false => tokio::task::block_in_place(|| body_as_recorded(&request, bytes, detector)),
        };
        self.sandbox
            .find_recorded(&request, &bytes, &|request, body| compared_parts(rule, request, body))
            .await
    }
}

/// The refusal, under replay, of a kind of traffic that is never recorded.
pub(crate) fn never_recorded(what: &str) -> Refusal {
    Refusal::new(
        Reason::NotRecorded,
        format!("{what} is never recorded"),
        "leave the rule live, with replay.live = true",
    )
}

fn compared_parts(rule: &Rule, request: &RecordedRequest, body: &[u8]) -> Value {
    let ignored = &rule.replay.ignore;
    let header = |wanted: &str| {
        request.headers.iter().find(|(name, _)| name == wanted).map(|(_, value)| value.as_str())
    };
    let mut query = fields_of(request.url.split_once('?').unwrap_or_default().1.as_bytes());
    query.retain(|name, _| !ignored.iter().any(|entry| entry.strip_prefix('?') == Some(name)));
    let headers = Map::from_iter(
        COMPARED_HEADERS.into_iter().filter_map(|name| Some((name.to_owned(), header(name)?.into()))),
    );

    let is_body_ignored = ignored.iter().any(|entry| entry == "body");
    let mut body =
        if is_body_ignored { Value::Null } else { parsed(body, header("content-type").unwrap_or_default()) };
    let of_sessions = SESSION_FIELDS.into_iter().filter(|_| rule.meter().is_some());
    for path in ignored.iter().map(String::as_str).chain(of_sessions) {
        remove(&mut body, path);
        // A refusal names a field with this in front.
        path.strip_prefix("body.").into_iter().for_each(|path| remove(&mut body, path));
    }
    let mut parts = json!({ "query": query, "header": headers, "body": body });
    parts.sort_all_objects();
    parts
}

/// The values of each field of a query or a form, in their order.
fn fields_of(encoded: &[u8]) -> Map<String, Value> {
    let mut fields = Map::new();
    for (name, value) in form_urlencoded::parse(encoded) {
        let known = fields.entry(name).or_insert_with(|| "".into());
        if let Value::String(all) = known {
            all.extend(form_urlencoded::byte_serialize(value.as_bytes()).chain(["&"]));
        }
    }
    fields
}

/// JSON's value, a form's fields, or else the digest of the bytes.
fn parsed(body: &[u8], content_type: &str) -> Value {
    // A client picks a new boundary for each multipart form.
    let boundary = content_type
        .split_once("boundary=")
        .map(|(_, rest)| rest.split(';').next().unwrap_or(rest).trim_matches('"'));
    match boundary.filter(|boundary| !boundary.is_empty()) {
        Some(boundary) => {
            let mut start = 0;
            let mut parts = Vec::new();
            for end in memchr::memmem::find_iter(body, boundary).chain([body.len()]) {
                parts.extend_from_slice(&body[start..end]);
                start = end + boundary.len();
            }
            sha256_hex(&parts).into()
        }
        None if body.len() > MAX_PARSED_BYTES => sha256_hex(body).into(),
        // curl labels JSON as a form unless it is told otherwise.
        None => serde_json::from_slice(body).unwrap_or_else(|_| {
            match content_type.contains("x-www-form-urlencoded") && body.is_ascii() {
                true => fields_of(body).into(),
                false => sha256_hex(body).into(),
            }
        }),
    }
}

/// Removes the field at a path of keys with dots between them. A list stands for each of its items.
fn remove(value: &mut Value, path: &str) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(|item| remove(item, path)),
        Value::Object(members) => {
            members.remove(path);
            if let Some((inner, rest)) =
                path.split_once('.').and_then(|(key, rest)| Some((members.get_mut(key)?, rest)))
            {
                remove(inner, rest);
            }
        }
        _ => {}
    }
}
