//! Rewrites a head for the next hop. What describes a connection is dropped and the body is framed
//! anew, so the two sides can never disagree about where a message ends.

use hyper::header::{
    CONNECTION, CONTENT_LENGTH, HOST, HeaderMap, HeaderName, HeaderValue, TRANSFER_ENCODING,
};
use hyper::http::{request, response};
use hyper::{StatusCode, Version};
use outgate_policy::{Reason, Refusal, Target};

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

/// `length` is `None` for a chunked body.
pub(crate) fn for_origin(
    head: &mut request::Parts,
    target: &Target,
    length: Option<u64>,
) -> Result<(), Refusal> {
    let unsendable =
        || Refusal::new(Reason::BadRequest, "the request's target can't be sent on", "send a plain path");
    let query = head.uri.query().map(|query| format!("?{query}")).unwrap_or_default();
    head.uri = format!("{}{query}", target.path).parse().map_err(|_| unsendable())?;
    head.version = Version::HTTP_11;

    let had_length = head.headers.contains_key(CONTENT_LENGTH);
    let mut headers = HeaderMap::with_capacity(head.headers.len() + 1);
    headers.insert(HOST, target.destination.authority(target.scheme).parse().map_err(|_| unsendable())?);
    // hyper has already promised the client a `100 Continue`.
    copy_end_to_end(&head.headers, &mut headers, |name| matches!(name, "host" | "content-length" | "expect"));
    match length {
        None => drop(headers.insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"))),
        Some(length) if had_length => drop(headers.insert(CONTENT_LENGTH, length.into())),
        Some(_) => {}
    }
    head.headers = headers;
    Ok(())
}

pub(crate) fn for_sandbox(head: &mut response::Parts) -> Result<(), Refusal> {
    let broken = |what: &str| {
        Refusal::new(
            Reason::UpstreamFailed,
            format!("the origin {what}"),
            "use https, which is passed through as it is",
        )
    };
    if head.status == StatusCode::SWITCHING_PROTOCOLS {
        return Err(broken("switched protocols, which was not asked of it"));
    }
    if head
        .headers
        .get_all(TRANSFER_ENCODING)
        .iter()
        .any(|coding| !coding.as_bytes().eq_ignore_ascii_case(b"chunked"))
    {
        return Err(broken("used a transfer coding other than chunked"));
    }
    let is_chunked = head.headers.contains_key(TRANSFER_ENCODING);
    let mut headers = HeaderMap::with_capacity(head.headers.len());
    // An origin must not be able to pass its answer off as a broker's.
    copy_end_to_end(&head.headers, &mut headers, |name| {
        name.starts_with("outgate-") || (is_chunked && name == "content-length")
    });
    head.headers = headers;
    head.version = Version::HTTP_11;
    Ok(())
}

fn copy_end_to_end(from: &HeaderMap, to: &mut HeaderMap, also_drop: impl Fn(&str) -> bool) {
    let listed =
        from.get_all(CONNECTION).iter().flat_map(|value| value.as_bytes().split(|byte| *byte == b','));
    let listed: Vec<_> = listed.filter_map(|name| HeaderName::from_bytes(name.trim_ascii()).ok()).collect();
    for (name, value) in from {
        if !HOP_BY_HOP.contains(&name.as_str()) && !listed.contains(name) && !also_drop(name.as_str()) {
            to.append(name, value.clone());
        }
    }
}
