//! The HTTP responses that a broker makes itself: refusals, health and `GET /why`.

use hyper::ext::ReasonPhrase;
use hyper::header::{
    CACHE_CONTROL, CONNECTION, CONTENT_TYPE, HeaderValue, PROXY_AUTHENTICATE, RETRY_AFTER,
    X_CONTENT_TYPE_OPTIONS,
};
use hyper::{Response, StatusCode};
use outgate_policy::{Reason, Refusal};
use outgate_trace::{Entry, EventKind, LogError, escape_bytes, field, to_json};
use serde_json::{Value, json};

use super::{Body, full};
use crate::{ConnectionContext, SandboxView};

const CHALLENGE: &str = "Basic realm=\"Outgate\"";
const CLOSE: &str = "connection: close\r\n";

/// Each client shows a different part of a refusal, so it goes out in all of them: the reason
/// phrase, a problem document with npm's `error`, and `npm-notice`.
pub fn refusal(refusal: &Refusal) -> Response<Body> {
    let status = StatusCode::from_u16(refusal.reason.status()).unwrap_or(StatusCode::FORBIDDEN);
    let mut response = json(status, "application/problem+json", &problem(refusal));
    for (name, value) in headers(refusal) {
        response.headers_mut().extend(
            HeaderValue::try_from(value).map(|value| (hyper::header::HeaderName::from_static(name), value)),
        );
    }
    if status == StatusCode::TOO_MANY_REQUESTS {
        response.headers_mut().insert(RETRY_AFTER, HeaderValue::from(1));
    }
    if status == StatusCode::PROXY_AUTHENTICATION_REQUIRED {
        response.headers_mut().insert(PROXY_AUTHENTICATE, HeaderValue::from_static(CHALLENGE));
    }
    if let Ok(phrase) = ReasonPhrase::try_from(one_line(refusal)) {
        response.extensions_mut().insert(phrase);
    }
    response
}

/// For a connection that hyper is never given.
pub fn raw_refusal(refusal: &Refusal) -> Vec<u8> {
    raw(refusal, refusal.reason.status(), CLOSE)
}

/// Asks a proxy's client for its password.
pub(crate) fn raw_challenge(refusal: &Refusal, keeps_open: bool) -> Vec<u8> {
    raw(refusal, 407, &format!("proxy-authenticate: {CHALLENGE}\r\n{}", if keeps_open { "" } else { CLOSE }))
}

pub(crate) fn raw_health(sandbox: &SandboxView) -> Vec<u8> {
    const BODY: &str = "{\"ok\":true}\n";
    let framing = format!("content-type: application/json\r\ncontent-length: {}\r\n{CLOSE}", BODY.len());
    let well = |()| format!("HTTP/1.1 200 OK\r\n{framing}\r\n{BODY}").into_bytes();
    sandbox.health().map_or_else(|cause| raw(&cause, 503, CLOSE), well)
}

fn raw(refusal: &Refusal, status: u16, more: &str) -> Vec<u8> {
    let body = to_json(&problem(refusal)).unwrap_or_default();
    let headers: String = headers(refusal).map(|(name, value)| format!("{name}: {value}\r\n")).collect();
    let framing = format!("content-type: application/problem+json\r\ncontent-length: {}\r\n", body.len());
    format!("HTTP/1.1 {status} {}\r\n{headers}{framing}{more}\r\n{body}", one_line(refusal)).into_bytes()
}

pub(super) fn misdirected(sandbox: &SandboxView, context: &ConnectionContext) -> Response<Body> {
    let message = "this request has another token than the first on its connection had";
    let cause = Refusal::new(Reason::BadRequest, message, "keep a connection to one sandbox");
    let mut response = refusal(&sandbox.refuse_connection(context, String::new(), cause));
    *response.status_mut() = StatusCode::MISDIRECTED_REQUEST;
    response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    response
}

fn problem(refusal: &Refusal) -> Value {
    json!({
        "title": format!("Outgate: {}", refusal.reason.code()),
        "status": refusal.reason.status(),
        "detail": format!("{}; {}", refusal.message, refusal.fix),
        "error": format!("Outgate: {refusal}"),
        "reason": refusal.reason.code(),
        "rule": refusal.rule,
        "fault": refusal.reason.fault().name(),
    })
}

fn headers(refusal: &Refusal) -> impl Iterator<Item = (&'static str, String)> {
    let always = [
        ("outgate-reason", refusal.reason.code().to_owned()),
        ("outgate-fault", refusal.reason.fault().name().to_owned()),
        ("npm-notice", one_line(refusal)),
    ];
    always
        .into_iter()
        .chain(refusal.rule.as_ref().map(|rule| ("outgate-rule", escape_bytes(rule.as_bytes()))))
}

/// Printable ASCII, and short enough for any client's status line.
pub fn one_line(refusal: &Refusal) -> String {
    let mut line = escape_bytes(format!("Outgate: {refusal}").as_bytes());
    line.truncate(900);
    line
}

pub fn json(status: StatusCode, content_type: &'static str, value: &impl serde::Serialize) -> Response<Body> {
    local(status, content_type, to_json(value).unwrap_or_default() + "\n")
}

/// `GET /why`: this sandbox's recent refusals at this broker, one JSON object a line.
pub fn why(sandbox: &SandboxView, context: &ConnectionContext) -> Response<Body> {
    let row = |event: &outgate_trace::Event| {
        let message = event.get(field::MESSAGE);
        let fix = event.get(field::FIX);
        let row = json!({
            "time": event.time,
            "target": event.target,
            "reason": event.reason,
            "rule": event.rule,
            "message": message,
            "fix": fix,
        });
        to_json(&row).unwrap_or_default() + "\n"
    };
    // It must still answer when the trace is full or control is lost: that is when it is asked.
    sandbox
        .state
        .record(context.attribute(Entry::new(EventKind::SandboxWhy, "/why")))
        .or_log("could not record GET /why");
    let rows: String = sandbox.state.ledger().refusals.0.iter().map(row).collect();
    local(StatusCode::OK, "application/x-ndjson", rows)
}

/// `GET /health`: 200 if the broker could serve a request now, and otherwise the refusal that it would give.
pub fn health(sandbox: &SandboxView) -> Response<Body> {
    match sandbox.health() {
        Ok(()) => json(StatusCode::OK, "application/json", &json!({ "ok": true })),
        Err(cause) => {
            let mut response = refusal(&cause);
            *response.status_mut() = StatusCode::SERVICE_UNAVAILABLE;
            response
        }
    }
}

fn local(status: StatusCode, content_type: &'static str, body: String) -> Response<Body> {
    let mut response = Response::new(full(body));
    *response.status_mut() = status;
    let headers =
        [(CONTENT_TYPE, content_type), (CACHE_CONTROL, "no-store"), (X_CONTENT_TYPE_OPTIONS, "nosniff")];
    response.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}
