//! PutObject, HeadObject, what is left of GetObject, and the one copy that is served.

use hyper::body::Incoming;
use hyper::header::HeaderMap;
use hyper::{Request, Response, StatusCode};
use jiff::Timestamp;
use outgate_brokers::http::{self, Body};
use outgate_policy::Refusal;
use outgate_trace::{EventKind, field};

use super::xml::{self, Xml};
use super::{
    S3Result, checksums_asked, echo_checksums, empty, folders, set_checksum, set_header, with_status,
};
use crate::condition::{self, Condition, no_such_key};
use crate::index::Stored;
use crate::metadata::{self, Metadata};
use crate::payload::{self, Algorithm, ChecksumChoice};
use crate::quota::Usage;
use crate::receive::{Label, Sink};
use crate::route::{self, Query};

pub(super) async fn put(sink: &Sink, label: Label, request: Request<Incoming>) -> S3Result {
    let mut label = described(sink, label, request.headers())?;
    let asked = checksums_asked(request.headers());
    label.checksum = asked.first().copied().map(ChecksumChoice::of_contents);
    let speaks_s3 = route::speaks_s3(&request);
    let payload = payload::of_request(request, sink.sandbox.limits().body_timeout)
        .map_err(|refusal| sink.refuse(&label, refusal))?;
    let (stored, sums) = match speaks_s3 && folders::is_marker(&label, payload.declared_size()) {
        true => folders::put(sink, label, payload).await?,
        false => sink.receive(&label, payload.also(Algorithm::Md5)).await?,
    };
    let mut response =
        if speaks_s3 { empty() } else { http::json(StatusCode::OK, "application/json", &stored.receipt()) };
    set_header(&mut response, "etag", &stored.quoted_etag());
    set_checksum(&mut response, &stored);
    echo_checksums(&mut response, &asked, &sums);
    Ok(response)
}

/// `label` with the request's metadata and condition.
pub(super) fn described(sink: &Sink, label: Label, headers: &HeaderMap) -> Result<Label, Refusal> {
    let metadata = Metadata::from_headers(headers).map_err(|refusal| sink.refuse(&label, refusal))?;
    Ok(Label { metadata, condition: Condition::from_headers(headers), ..label })
}

pub(super) fn head(sink: &Sink, label: &Label, headers: &HeaderMap, query: &Query) -> S3Result {
    sink.record_look(label, "HeadObject")?;
    let found = sink.index.lock().find(&label.kind, &label.name);
    Ok(found.map_or_else(
        || with_status(StatusCode::NOT_FOUND, empty()),
        |stored| describe(&stored, headers, query),
    ))
}

/// A response with an upload's headers, and no body.
fn describe(stored: &Stored, headers: &HeaderMap, query: &Query) -> Response<Body> {
    let mut response = empty();
    set_header(&mut response, "etag", &stored.quoted_etag());
    set_last_modified(&mut response, stored);
    if let Some(status) = unmet_condition(stored, headers) {
        return with_status(status, response);
    }
    // The sizes of an upload's parts are not kept.
    if query.get("partNumber").is_some() && stored.etag.contains('-') {
        return with_status(StatusCode::NOT_IMPLEMENTED, response);
    }
    set_header(&mut response, "content-type", "binary/octet-stream");
    for (name, value) in stored.label.metadata.headers() {
        response.headers_mut().insert(name, value);
    }
    for name in metadata::STANDARD {
        if let Some(value) = query.get(&format!("response-{name}")) {
            set_header(&mut response, name.as_str(), value);
        }
    }
    set_header(&mut response, "content-length", &stored.size.to_string());
    set_header(&mut response, "accept-ranges", "bytes");
    if payload::text(headers, "x-amz-checksum-mode") == Some("ENABLED") {
        set_checksum(&mut response, stored);
    }
    response
}

pub(super) fn set_last_modified(response: &mut Response<Body>, stored: &Stored) {
    set_header(
        response,
        "last-modified",
        &modified(stored).strftime("%a, %d %b %Y %H:%M:%S GMT").to_string(),
    );
}

fn modified(stored: &Stored) -> Timestamp {
    stored.time.parse().unwrap_or_default()
}

/// The status for a HEAD whose condition doesn't hold. A condition on the ETag overrules one on the time.
fn unmet_condition(stored: &Stored, headers: &HeaderMap) -> Option<StatusCode> {
    let has_etag = |name| payload::text(headers, name).map(|etags| condition::lists(etags, stored));
    let is_newer = |name| {
        let since = jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(payload::text(headers, name)?);
        Some(modified(stored).as_second() > since.ok()?.as_second())
    };
    if has_etag("if-match").map(|has| !has).or_else(|| is_newer("if-unmodified-since")) == Some(true) {
        return Some(StatusCode::PRECONDITION_FAILED);
    }
    let is_unchanged = has_etag("if-none-match").or_else(|| is_newer("if-modified-since").map(|is| !is));
    (is_unchanged == Some(true)).then_some(StatusCode::NOT_MODIFIED)
}

/// Clients look for a name with GET too. Only a request for contents that exist is refused.
pub(super) fn get(sink: &Sink, label: &Label, headers: &HeaderMap, query: &Query) -> S3Result {
    let found = sink.index.lock().find(&label.kind, &label.name);
    if found.as_ref().is_some_and(|stored| !stored.is_folder_marker) {
        return Err(sink.refuse(label, crate::write_only()));
    }
    sink.record_look(label, "GetObject")?;
    Ok(found.map_or_else(|| xml::refusal(&no_such_key()), |marker| describe(&marker, headers, query)))
}

/// A copy of an object onto itself, which is how rclone changes a file's time.
pub(super) fn relabel(sink: &Sink, label: Label, headers: &HeaderMap) -> S3Result {
    let label = described(sink, label, headers)?;
    let source = payload::text(headers, "x-amz-copy-source").unwrap_or_default().trim_start_matches('/');
    let is_itself = percent_encoding::percent_decode_str(source).decode_utf8_lossy()
        == format!("{}/{}", label.kind, label.name);
    let replaces = payload::text(headers, "x-amz-metadata-directive") == Some("REPLACE");
    let mut index = sink.index.lock();
    let stored = index.find(&label.kind, &label.name).filter(|_| is_itself && replaces);
    let refuse = |refusal| sink.refuse(&label, refusal);
    let stored = stored.ok_or_else(|| refuse(crate::write_only()))?;
    let share = sink.quota.reserve(Usage::bytes(label.metadata.bytes())).map_err(refuse)?;
    sink.record(label.entry(EventKind::UploadRelabel).with(field::METADATA, label.metadata.to_detail()))?;
    share.keep();
    index.relabel(label);
    let result =
        Xml::default().text("ETag", stored.quoted_etag()).text("LastModified", xml::time(&stored.time));
    Ok(result.answer("CopyObjectResult"))
}
