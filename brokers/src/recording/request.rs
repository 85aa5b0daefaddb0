//! Turns a request into its recorded form. A request that is replayed gets the same form, so that the two compare.

use std::io::Read;
use std::sync::Arc;

use hyper::HeaderMap;
use hyper::http::request::Parts;
use outgate_secrets::Detector;
use outgate_trace::recording::{Headers, MAX_REQUEST_BYTES, RecordedRequest};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// These hold a login whatever their values look like.
const LOGIN_HEADERS: [&str; 3] = ["authorization", "cookie", "proxy-authorization"];

/// The head of a request to `url`, with its secrets redacted.
pub fn request_as_recorded(head: &Parts, url: &str, detector: &Detector) -> RecordedRequest {
    let mut headers = headers_as_recorded(&head.headers);
    for (name, value) in &mut headers {
        let line = format!("{name}: {value}");
        *value = match detector.redact(&line).split_once(": ") {
            Some((_, redacted)) if !LOGIN_HEADERS.contains(&name.as_str()) => redacted.to_owned(),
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

/// A request's body, unpacked if it is gzip, and with the secrets in its text redacted.
pub fn body_as_recorded(request: &RecordedRequest, body: &[u8], detector: &Detector) -> Vec<u8> {
    let is_gzipped =
        request.headers.iter().any(|(name, value)| name == "content-encoding" && value.ends_with("gzip"));
    let mut unpacked = Vec::new();
    let is_unpacked = is_gzipped
        && flate2::read::MultiGzDecoder::new(body)
            .take(MAX_REQUEST_BYTES)
            .read_to_end(&mut unpacked)
            .is_ok_and(|bytes| (bytes as u64) < MAX_REQUEST_BYTES);
    let mut redacted = Vec::with_capacity(body.len());
    for chunk in if is_unpacked { &unpacked[..] } else { body }.utf8_chunks() {
        redacted.extend_from_slice(detector.redact(chunk.valid()).as_bytes());
        redacted.extend_from_slice(chunk.invalid());
    }
    redacted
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
