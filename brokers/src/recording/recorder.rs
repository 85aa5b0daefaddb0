//! Adds exchanges to a sandbox's recording, within `trace.max_recording`.
//!
//! Nothing here waits for the disk, so a withdrawal doesn't either. `control` flushes a recording before it seals the trace.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Instant, SystemTime};

use bytes::Bytes;
use hyper::http::request::Parts;
use outgate_policy::{Fault, Policy, Reason, Refusal, Size};
use outgate_trace::recording::{
    Blob, BlobFolder, Exchange, MAX_REQUEST_BYTES, RecordedRequest, RecordedResult,
};
use outgate_trace::{Entry, Event, EventKind, LogError, field, timestamp};
use tokio::sync::Semaphore;
use tokio::task::block_in_place;

use super::request::{BodyCopy, body_as_recorded, request_as_recorded};
use crate::SandboxView;
use crate::sandbox::state::SandboxState;

/// One sandbox's recording in one broker.
pub(crate) struct Recorder {
    folder: BlobFolder,
    bytes: AtomicU64,
    /// The memory for the request bodies that are being copied.
    room: Arc<Semaphore>,
}

impl Recorder {
    pub(crate) fn open(folder: BlobFolder) -> io::Result<Self> {
        outgate_trace::create_folder_durably(folder.path())?;
        Ok(Self { folder, bytes: 0.into(), room: Arc::new(Semaphore::new(MAX_REQUEST_BYTES as usize)) })
    }

    /// Counts what an earlier process recorded.
    pub(crate) fn count(&self, event: &Event) {
        if event.kind() == EventKind::RecordingExchange {
            self.bytes.fetch_add(event.get(field::BYTES).unwrap_or(0), Relaxed);
        }
    }
}

/// An exchange whose request has been let through. If it is dropped before it has a result, its client has left without one.
pub struct PendingExchange {
    state: Arc<SandboxState>,
    recorder: Arc<Recorder>,
    policy: Arc<Policy>,
    started: (SystemTime, Instant),
    request: RecordedRequest,
    body: Option<BodyCopy>,
    /// What it has taken of the recording's room.
    bytes: u64,
    is_settled: bool,
}

impl Drop for PendingExchange {
    fn drop(&mut self) {
        if !self.is_settled {
            let message = "the client left before the origin answered".to_owned();
            self.settle(Ok(RecordedResult::Refusal {
                reason: Reason::ClientGone.code().to_owned(),
                message,
                fix: String::new(),
            }));
        }
    }
}

impl SandboxView {
    pub fn is_recorded(&self) -> bool {
        self.state.recorder.is_some()
    }

    /// `None` unless the sandbox is recorded.
    pub fn begin_exchange(&self, head: &Parts, url: impl FnOnce() -> String) -> Option<Box<PendingExchange>> {
        let recorder = self.state.recorder.clone()?;
        Some(Box::new(PendingExchange {
            state: self.state.clone(),
            recorder,
            policy: self.policy.clone(),
            started: (SystemTime::now(), Instant::now()),
            request: request_as_recorded(head, &url(), &self.policy.detector),
            body: None,
            bytes: 0,
            is_settled: false,
        }))
    }

    /// Notes that the recording will lack something, if the sandbox is recorded.
    pub fn note_unrecorded(&self, target: &str, why: &str) {
        if self.is_recorded() {
            record_gap(&self.state, target, why);
        }
    }
}

fn record_gap(state: &Arc<SandboxState>, target: &str, why: &str) {
    let entry = Entry::new(EventKind::RecordingGap, target).with(field::MESSAGE, why);
    state.record(entry).or_log("a gap in a recording was not noted");
}

impl PendingExchange {
    /// For an exchange that is not to be recorded after all.
    pub fn discard(mut self) {
        self.is_settled = true;
    }

    /// The caller gives it the request's body.
    pub fn copy_body(&mut self) -> BodyCopy {
        self.body.insert(BodyCopy::new(self.recorder.room.clone())).clone()
    }

    /// Records a refusal that a replay could not work out again. One that comes of the sandbox's own state is left out.
    pub fn fail(mut self, refusal: &Refusal) {
        use Reason::*;
        self.is_settled = !matches!(refusal.reason, ClientGone | SandboxClosed);
        let is_of_the_moment = matches!(refusal.reason.fault(), Fault::Broker | Fault::Budget)
            || matches!(
                refusal.reason,
                SandboxStopped | SandboxClosed | RuleWithdrawn | ClientGone | TooSlow | NotRecorded
            )
            || matches!(refusal.reason, GrantRevoked | GrantExpired);
        if !is_of_the_moment || matches!(refusal.reason, ResponseTooLarge) {
            let Refusal { reason, message, fix, .. } = refusal.clone();
            self.finish(Ok(RecordedResult::Refusal { reason: reason.code().to_owned(), message, fix }));
        }
    }

    /// Records a package's file, whose digest is known. `read` gives a range of its bytes.
    pub fn finish_with_package(
        mut self,
        id: serde_json::Value,
        read: impl Fn(Range<u64>) -> io::Result<Bytes>,
        blob: Blob,
    ) {
        // It answers any later request for that URL.
        self.request.method = "GET".to_owned();
        self.request.headers.clear();
        let is_there = self.folder().path().join(&blob.sha256).exists();
        let copied = if is_there { Ok(blob) } else { block_in_place(|| self.copy_file(read, blob.bytes)) };
        self.finish(copied.map(|file| RecordedResult::Package { id, file }));
    }

    fn copy_file(&mut self, read: impl Fn(Range<u64>) -> io::Result<Bytes>, bytes: u64) -> io::Result<Blob> {
        const BLOCK: usize = 256 << 10;
        self.take_room(bytes)?;
        let mut writer = self.folder().begin()?;
        for start in (0..bytes).step_by(BLOCK) {
            writer.write(&read(start..bytes.min(start + BLOCK as u64))?)?;
        }
        writer.finish()
    }

    pub(super) fn folder(&self) -> &BlobFolder {
        &self.recorder.folder
    }

    pub(super) fn take_room(&mut self, bytes: u64) -> io::Result<()> {
        let limit = self.policy.max_recording;
        let with_these = |used: u64| used.checked_add(bytes).filter(|total| *total <= limit.0);
        let taken = self.recorder.bytes.fetch_update(Relaxed, Relaxed, with_these);
        taken.map_err(|_| {
            io::Error::other(format!("the recording has reached {limit}; raise trace.max_recording"))
        })?;
        self.bytes += bytes;
        Ok(())
    }

    /// Writes the exchange and its event, or an event that says why it is missing.
    pub(super) fn finish(mut self, result: io::Result<RecordedResult>) {
        self.settle(result);
    }

    fn settle(&mut self, result: io::Result<RecordedResult>) {
        self.is_settled = true;
        let target = self.request.url.clone();
        match result.and_then(|result| self.write(result)) {
            Ok(exchange) => {
                let entry =
                    Entry::new(EventKind::RecordingExchange, target).with(field::EXCHANGE, exchange.sha256);
                self.state
                    .record(entry.with(field::BYTES, self.bytes))
                    .or_log("an exchange is not in the trace");
            }
            Err(error) => record_gap(&self.state, &target, &error.to_string()),
        }
    }

    fn write(&mut self, result: RecordedResult) -> io::Result<Blob> {
        if let Some(copy) = self.body.take() {
            let (bytes, is_whole) = {
                let mut copied = copy.lock();
                (copied.bytes.take(), copied.is_whole)
            };
            let too_large =
                || io::Error::other(format!("its request's body is over {}", Size(MAX_REQUEST_BYTES)));
            let bytes = bytes.ok_or_else(too_large)?;
            self.request.is_cut = !is_whole;
            if is_whole {
                let store = || self.put(&body_as_recorded(&self.request, &bytes, &self.policy.detector));
                self.request.body = Some(block_in_place(store)?);
            }
        }
        let exchange = Exchange {
            v: Exchange::FORMAT_VERSION,
            started: timestamp(self.started.0),
            duration_ms: self.started.1.elapsed().as_millis() as u64,
            request: std::mem::take(&mut self.request),
            result,
        };
        self.put(&serde_json::to_vec(&exchange)?)
    }

    fn put(&mut self, contents: &[u8]) -> io::Result<Blob> {
        if contents.len() as u64 > MAX_REQUEST_BYTES {
            return Err(io::Error::other(format!("its request is over {}", Size(MAX_REQUEST_BYTES))));
        }
        self.take_room(contents.len() as u64)?;
        self.folder().put(contents)
    }
}
