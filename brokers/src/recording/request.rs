//! Turns a request into its recorded form. A request that is replayed gets the same form, so that the two compare.

use std::io::Read;
use std::sync::Arc;

use hyper::HeaderMap;
use hyper::http::request::Parts;
use outgate_secrets::Detector;
use outgate_trace::recording::{Headers, MAX_REQUEST_BYTES, RecordedRequest};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// A header whose name ends in one of these holds a login, whatever its value looks like.
const LOGIN_ENDINGS: [&str; 6] = ["authorization", "cookie", "key", "password", "secret", "token"];
/// How many times its own size a gzipped body is unpacked to.
const MAX_INFLATION: u64 = 32;
const WINDOW: usize = 256 << 10;
/// A secret at a window's edge is seen whole if it is no longer than this.
const OVERLAP: usize = 16 << 10;

/// The head of a request to `url`, with its secrets redacted.
pub fn request_as_recorded(head: &Parts, url: &str, detector: &Detector) -> RecordedRequest {
    let mut headers = headers_as_recorded(&head.headers);
    for (name, value) in &mut headers {
        let line = format!("{name}: {value}");
        *value = match detector.redact(&line).split_once(": ") {
            Some((_, redacted)) if !LOGIN_ENDINGS.iter().any(|ending| name.ends_with(ending)) => {
                redacted.to_owned()
            }
            _ => "[redacted]".to_owned(),
        };
    }
    RecordedRequest {
        method: head.method.to_string(),
        url: detector.redact(url).into_owned(),
        headers,
        ..Default::default()
    }
}

pub(super) fn headers_as_recorded(headers: &HeaderMap) -> Headers {
    let as_text = |bytes: &[u8]| bytes.iter().copied().map(char::from).collect();
    headers.iter().map(|(name, value)| (name.to_string(), as_text(value.as_bytes()))).collect()
}

/// A request's body, unpacked if it is gzip, and with its secrets redacted. Of gzip that can't be unpacked within the bound, only the digest is kept.
pub fn body_as_recorded(request: &RecordedRequest, body: &[u8], detector: &Detector) -> Vec<u8> {
    if !request.headers.iter().any(|(name, value)| name == "content-encoding" && value.ends_with("gzip")) {
        return redacted(body, detector);
    }
    let limit = (body.len() as u64 * MAX_INFLATION).clamp(WINDOW as u64, MAX_REQUEST_BYTES);
    let mut unpacked = Vec::new();
    match flate2::read::MultiGzDecoder::new(body).take(limit).read_to_end(&mut unpacked) {
        Ok(bytes) if (bytes as u64) < limit => redacted(&unpacked, detector),
        _ => format!("[not kept: gzip with sha256:{}]", outgate_trace::sha256_hex(body)).into_bytes(),
    }
}

/// Searches one window at a time, since the detector takes many times the memory of what it is given.
fn redacted(body: &[u8], detector: &Detector) -> Vec<u8> {
    let mut kept = Vec::with_capacity(body.len());
    let mut copied = 0;
    for start in (0..body.len()).step_by(WINDOW) {
        let from = start.saturating_sub(OVERLAP);
        for finding in detector.find(&body[from..body.len().min(start + WINDOW + OVERLAP)]) {
            let (begin, end) = (from + finding.range.start, from + finding.range.end);
            if begin < start + WINDOW && end > copied {
                kept.extend_from_slice(&body[copied..begin.max(copied)]);
                kept.extend_from_slice(format!("[redacted:{}]", finding.kind).as_bytes());
                copied = end;
            }
        }
    }
    kept.extend_from_slice(&body[copied..]);
    kept
}

/// A copy of a request's body that is made as the body is sent.
#[derive(Clone)]
pub struct BodyCopy(Arc<Mutex<Copied>>);

pub(super) struct Copied {
    /// `None` once there was no room for it.
    pub(super) bytes: Option<Vec<u8>>,
    pub(super) is_whole: bool,
    room: Arc<Semaphore>,
    taken: Option<OwnedSemaphorePermit>,
}

impl BodyCopy {
    /// `room` bounds all of one sandbox's copies together.
    pub(super) fn new(room: Arc<Semaphore>) -> Self {
        Self(Arc::new(Mutex::new(Copied { bytes: Some(Vec::new()), is_whole: false, room, taken: None })))
    }

    pub fn push(&self, data: &[u8], is_last: bool) {
        let Copied { bytes, is_whole, room, taken } = &mut *self.0.lock();
        *is_whole |= is_last;
        let Some(copy) = bytes else { return };
        match (room.clone().try_acquire_many_owned(data.len().try_into().unwrap_or(u32::MAX)), taken.as_mut())
        {
            (Ok(more), Some(held)) => held.merge(more),
            (Ok(first), None) => *taken = Some(first),
            (Err(_), _) => {
                *taken = None;
                *bytes = None;
                return;
            }
        }
        copy.extend_from_slice(data);
    }

    pub(super) fn lock(&self) -> parking_lot::MutexGuard<'_, Copied> {
        self.0.lock()
    }
}
