//! Writes a recording as HAR 1.2, which browsers' tools and many others read.

use std::io::{self, Read, Write};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use outgate_trace::recording::{Blob, BlobFolder, Headers, MAX_REQUEST_BYTES, RecordedResult};
use outgate_trace::to_json;
use serde_json::{Value, json};

use super::Recording;
use super::source::StoredExchange;

impl Recording {
    /// One entry is in memory at a time. A package's file, and a body over 64 MiB, are given by their digests alone.
    pub fn write_har(&self, out: &mut dyn Write) -> io::Result<()> {
        let creator = json!({ "name": "outgate", "version": env!("CARGO_PKG_VERSION") });
        write!(out, r#"{{"log":{{"version":"1.2","creator":{creator},"entries":["#)?;
        for (position, stored) in self.exchanges.iter().enumerate() {
            let separator = if position == 0 { "" } else { "," };
            write!(out, "{separator}\n{}", to_json(&entry(stored, &self.folder(stored.role))?)?)?;
        }
        writeln!(out, "\n]}}}}")
    }
}

fn entry(StoredExchange { exchange, step, .. }: &StoredExchange, folder: &BlobFolder) -> io::Result<Value> {
    let asked = &exchange.request;
    let query = url::form_urlencoded::parse(asked.url.split_once('?').unwrap_or_default().1.as_bytes());
    let mut request = message(&asked.headers, asked.body.as_ref());
    request["method"] = json!(asked.method);
    request["url"] = json!(asked.url);
    request["queryString"] = query.map(|(name, value)| json!({ "name": name, "value": value })).collect();
    if asked.body.is_some() {
        request["postData"] = content(&asked.headers, asked.body.as_ref(), Some(folder))?;
    }

    let no_headers = Headers::new();
    let (status, headers, body, files) = match &exchange.result {
        RecordedResult::Response(response) => {
            (response.status, &response.headers, response.body.as_ref(), Some(folder))
        }
        RecordedResult::Package { file, .. } => (200, &no_headers, Some(file), None),
        RecordedResult::Refusal { .. } => (0, &no_headers, None, None),
    };
    let mut response = message(headers, body);
    response["status"] = json!(status);
    response["statusText"] = json!(
        hyper::StatusCode::from_u16(status)
            .ok()
            .and_then(|status| status.canonical_reason())
            .unwrap_or_default()
    );
    response["redirectURL"] = json!(header(headers, "location").unwrap_or_default());
    response["content"] = content(headers, body, files)?;
    if let RecordedResult::Refusal { reason, message, .. } = &exchange.result {
        response["_error"] = json!(format!("{reason}: {message}"));
    }
    if matches!(&exchange.result, RecordedResult::Response(recorded) if recorded.is_cut) {
        response["_error"] = json!("the body was broken off");
    }
    Ok(json!({
        "startedDateTime": exchange.started,
        "time": exchange.duration_ms,
        "request": request,
        "response": response,
        "cache": {},
        "timings": { "send": 0, "wait": exchange.duration_ms, "receive": 0 },
        "_step": step,
    }))
}

/// What a request and a response have in common.
fn message(headers: &Headers, body: Option<&Blob>) -> Value {
    let headers = Vec::from_iter(headers.iter().map(|(name, value)| json!({ "name": name, "value": value })));
    json!({ "httpVersion": "HTTP/1.1", "cookies": [], "headers": headers, "headersSize": -1, "bodySize": body.map_or(0, |body| body.bytes) })
}

fn header<'a>(headers: &'a Headers, wanted: &str) -> Option<&'a str> {
    headers.iter().find(|(name, _)| name == wanted).map(|(_, value)| value.as_str())
}

/// With no `folder`, the body is left out.
fn content(headers: &Headers, body: Option<&Blob>, folder: Option<&BlobFolder>) -> io::Result<Value> {
    let mime_type = header(headers, "content-type").unwrap_or("application/octet-stream");
    let mut content = json!({ "size": body.map_or(0, |body| body.bytes), "mimeType": mime_type });
    let Some(body) = body else { return Ok(content) };
    content["_sha256"] = json!(body.sha256);
    if let Some(folder) = folder.filter(|_| body.bytes <= MAX_REQUEST_BYTES) {
        let mut bytes = folder.read(&body.sha256)?;
        let mut unpacked = Vec::new();
        let mut decoder = flate2::read::MultiGzDecoder::new(&bytes[..]).take(MAX_REQUEST_BYTES);
        if header(headers, "content-encoding") == Some("gzip")
            && decoder.read_to_end(&mut unpacked).is_ok()
            && decoder.limit() > 0
        {
            content["size"] = json!(unpacked.len());
            bytes = unpacked;
        }
        content["text"] = match String::from_utf8(bytes) {
            Ok(text) => json!(text),
            Err(binary) => {
                content["encoding"] = json!("base64");
                json!(STANDARD.encode(binary.as_bytes()))
            }
        };
    }
    Ok(content)
}
