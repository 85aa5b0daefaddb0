//! Rewrites a head for the next hop. What describes a connection is dropped and the body is framed
//! anew, so the two sides can never disagree about where a message ends.

use base64::Engine;
use hyper::header::{
    ACCEPT_ENCODING, AUTHORIZATION, CONNECTION, CONTENT_LENGTH, HOST, HeaderMap, HeaderName, HeaderValue,
    SEC_WEBSOCKET_ACCEPT, SEC_WEBSOCKET_KEY, TE, TRANSFER_ENCODING, UPGRADE,
};
use hyper::http::{request, response};
use hyper::{Method, StatusCode, Version};
use outgate_brokers::SandboxView;
use outgate_brokers::http::RawTarget;
use outgate_policy::{ApiRule, Reason, Refusal, Target};

use crate::screen::Screened;

const HOP_BY_HOP: [&str; 9] = [
    "connection",
    "http2-settings",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "transfer-encoding",
    "upgrade",
];

/// All that goes with a request that follows a redirect. Anything else could be a credential.
const FOR_DOWNLOADS: [&str; 9] = [
    "accept",
    "accept-encoding",
    "if-match",
    "if-modified-since",
    "if-none-match",
    "if-range",
    "if-unmodified-since",
    "range",
    "user-agent",
];

/// A compressed answer can't be scrubbed or metered, nor replayed to a client that doesn't take it.
const OFFERS_OF_COMPRESSION: [&str; 4] =
    ["accept-encoding", "connect-accept-encoding", "grpc-accept-encoding", "sec-websocket-extensions"];

pub(crate) fn asks_for_websocket(head: &request::Parts) -> bool {
    head.method == Method::GET
        && head.version == Version::HTTP_11
        && lists(&head.headers, UPGRADE, "websocket")
}

/// NTLM and Negotiate log a connection in, so their later steps must go out on the one that had the first.
pub(crate) fn continues_a_login(headers: &HeaderMap) -> bool {
    let is_bound = |value: &HeaderValue| {
        [&b"NTLM "[..], b"Negotiate "].iter().any(|scheme| value.as_bytes().starts_with(scheme))
    };
    headers.get(AUTHORIZATION).is_some_and(is_bound)
}

/// `length` is `None` for a body of unknown length.
pub(crate) fn for_origin(
    head: &mut request::Parts,
    target: &Target,
    length: Option<u64>,
    screened: &Screened,
    sandbox: &SandboxView,
) -> Result<(), Refusal> {
    let profile = &sandbox.profile;
    let unsendable =
        || Refusal::new(Reason::BadRequest, "the request's target can't be sent on", "send a plain path");
    let verdict = &screened.verdict;
    let host = &target.destination.host;
    let path_and_query = match (&verdict.redirect, head.uri.query()) {
        (Some(redirect), _) => {
            head.extensions.remove::<RawTarget>();
            redirect.path_and_query.clone()
        }
        (None, Some(query)) => format!("{}?{query}", target.path),
        (None, None) => target.path.clone(),
    };
    head.uri = path_and_query.parse().map_err(|_| unsendable())?;
    head.version = Version::HTTP_11;

    let keys = profile.keys_at(host);
    let overrides = profile.overrides(&verdict.rule, host);
    let is_response_read = screened.scrubber.is_some()
        || sandbox.is_recorded()
        || matches!(verdict.rule.api, Some(ApiRule::Meter(_) | ApiRule::Mcp(_)));
    let is_unwanted = |name: &str| {
        // The client gets its `100 Continue` from the broker.
        matches!(name, "host" | "content-length" | "expect")
            || (verdict.redirect.is_some() && !FOR_DOWNLOADS.contains(&name))
            || overrides.drops(name)
            // A compressed message could not be searched for secrets.
            || (screened.secret_check.is_some() && name == "sec-websocket-extensions")
            || (is_response_read && OFFERS_OF_COMPRESSION.contains(&name))
            // A cookie opens an account too, but clients send them unasked, so it is no cause to refuse.
            || keys.as_ref().is_some_and(|keys| name == "cookie" || keys.is_in_header(name))
    };
    let mut headers = HeaderMap::with_capacity(head.headers.len() + 1);
    // A client that spells out the default port may have signed it.
    let with_port =
        |value: &&HeaderValue| value.as_bytes().contains(&b':') && **value == target.destination.to_string();
    let authority = match head.headers.get(HOST).filter(with_port) {
        Some(as_sent) => as_sent.clone(),
        None => target.destination.authority(target.scheme).parse().map_err(|_| unsendable())?,
    };
    headers.insert(HOST, authority);
    let had_length = head.headers.contains_key(CONTENT_LENGTH);
    let takes_trailers = lists(&head.headers, TE, "trailers");
    move_end_to_end(std::mem::take(&mut head.headers), &mut headers, is_unwanted);
    match length {
        None => drop(headers.insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"))),
        Some(0) if !had_length => {}
        Some(length) => drop(headers.insert(CONTENT_LENGTH, length.into())),
    }
    if takes_trailers {
        headers.insert(TE, HeaderValue::from_static("trailers"));
    }
    if is_response_read {
        headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
    }
    if screened.is_websocket {
        mark_websocket(&mut headers);
    }
    head.headers = headers;
    Ok(())
}

/// What an origin must answer to agree to the WebSocket that `request` asks for.
pub(crate) fn websocket_proof(request: &HeaderMap) -> Option<String> {
    const SALT: &[u8] = b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11";
    let salted = [request.get(SEC_WEBSOCKET_KEY)?.as_bytes(), SALT].concat();
    let digest = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA1_FOR_LEGACY_USE_ONLY, &salted);
    Some(base64::engine::general_purpose::STANDARD.encode(digest))
}

/// `proof` is `None` unless a WebSocket was asked for and granted.
pub(crate) fn for_sandbox(head: &mut response::Parts, proof: Option<&str>) -> Result<(), Refusal> {
    let broken =
        |what: &str| Refusal::new(Reason::UpstreamFailed, format!("the origin {what}"), "check the origin");
    let is_switching = head.status == StatusCode::SWITCHING_PROTOCOLS;
    let has_proven = |proof| head.headers.get(SEC_WEBSOCKET_ACCEPT).is_some_and(|given| given == proof);
    if is_switching && !(proof.is_some_and(has_proven) && lists(&head.headers, UPGRADE, "websocket")) {
        return Err(broken("switched to a protocol that was not asked of it"));
    }
    let is_plain =
        |coding: &[u8]| coding.eq_ignore_ascii_case(b"chunked") || coding.eq_ignore_ascii_case(b"identity");
    if !items(&head.headers, TRANSFER_ENCODING).all(is_plain) {
        return Err(broken("used a transfer coding other than chunked"));
    }
    // hyper has made sure that a length which is repeated is the same each time.
    let has_no_length =
        head.headers.contains_key(TRANSFER_ENCODING) || head.status == StatusCode::NO_CONTENT || is_switching;
    let length = items(&head.headers, CONTENT_LENGTH).next().filter(|_| !has_no_length);
    let length = length.and_then(|length| str::from_utf8(length).ok()?.parse::<u64>().ok());
    let mut headers = HeaderMap::with_capacity(head.headers.len());
    move_end_to_end(std::mem::take(&mut head.headers), &mut headers, |name| {
        // An origin must not be able to pass its answer off as a broker's, or send the client round it.
        name.starts_with("outgate-") || name == "alt-svc"
    });
    match length {
        Some(length) => headers.insert(CONTENT_LENGTH, length.into()),
        None => headers.remove(CONTENT_LENGTH),
    };
    if is_switching {
        mark_websocket(&mut headers);
    }
    head.headers = headers;
    head.version = Version::HTTP_11;
    Ok(())
}

fn mark_websocket(headers: &mut HeaderMap) {
    headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
    headers.insert(UPGRADE, HeaderValue::from_static("websocket"));
}

fn items(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = &[u8]> {
    let values = headers.get_all(name).into_iter();
    values.flat_map(|value| value.as_bytes().split(|byte| *byte == b',')).map(<[u8]>::trim_ascii)
}

fn lists(headers: &HeaderMap, name: HeaderName, item: &str) -> bool {
    items(headers, name).any(|listed| listed.eq_ignore_ascii_case(item.as_bytes()))
}

fn move_end_to_end(from: HeaderMap, to: &mut HeaderMap, also_drop: impl Fn(&str) -> bool) {
    let others = items(&from, CONNECTION).filter(|name| !name.eq_ignore_ascii_case(b"keep-alive"));
    let listed: Vec<_> = others.filter_map(|name| HeaderName::from_bytes(name).ok()).collect();
    let is_kept = |name: &HeaderName| {
        // A body is judged by these two, so the next hop must see the same ones.
        let is_listed =
            listed.contains(name) && !matches!(name.as_str(), "content-type" | "content-encoding");
        !HOP_BY_HOP.contains(&name.as_str()) && !is_listed && !also_drop(name.as_str())
    };
    // A value without a name belongs to the name before it.
    let mut is_keeping = false;
    to.extend(from.into_iter().filter(|(name, _)| {
        is_keeping = name.as_ref().map_or(is_keeping, is_kept);
        is_keeping
    }));
}
