//! The permit: proof that a decision is in the trace. It also meters the bytes that follow from that decision.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use outgate_policy::{Fault, Reason, Refusal};
use outgate_trace::{Entry, Notes, Outcome, When, Writer};
use parking_lot::Mutex;
use serde_json::Value;

use crate::ledger::refused;
use crate::sandbox_state::SandboxState;
use crate::{Budget, Granted, StreamGuard};

/// What the dialler asks for before it sends a packet.
pub struct Recorded(());

impl Recorded {
    /// For an operator's own command, which acts for no sandbox and so has no trace.
    pub const fn not_for_a_sandbox() -> Self {
        Self(())
    }
}

/// The end is recorded on drop, because hyper drops a handler mid-await when its client goes.
pub struct Permit {
    sandbox_state: Arc<SandboxState>,
    recorded: Recorded,
    budget: Option<Budget>,
    /// The end event as far as it is known at the start.
    end: Entry,
    started: Instant,
    bytes_out: AtomicU64,
    bytes_in: AtomicU64,
    progress: Mutex<Progress>,
    /// These go only once the end has been recorded, which is what `control` waits for.
    stream_guard: StreamGuard,
    grants: Mutex<Vec<StreamGuard>>,
}

/// A permit whose decision the kernel may not have yet. Nothing can be done with it until it has.
pub struct PendingPermit {
    permit: Arc<Permit>,
    /// The number of a line that is not before its decision's, if that was left to wait.
    waits_for: Option<u64>,
}

impl PendingPermit {
    pub(crate) fn new(permit: Permit, when: When) -> Self {
        let last_seq = || permit.sandbox_state.ledger().writer.as_ref().map_or(u64::MAX, Writer::last_seq);
        Self { waits_for: (when == When::Soon).then(last_seq), permit: Arc::new(permit) }
    }

    pub async fn written(self) -> Result<Arc<Permit>, Refusal> {
        let Self { permit, waits_for } = self;
        if let Some(seq) = waits_for {
            // The other requests that have arrived are judged meanwhile.
            tokio::task::yield_now().await;
            permit.sandbox_state.catch_up_to(seq).map_err(|refusal| permit.fail(refusal))?;
            permit.check_upheld()?;
        }
        Ok(permit)
    }
}

#[derive(Default)]
struct Progress {
    detail: Notes,
    /// A reason code, or what went wrong.
    result: Option<Result<&'static str, Refusal>>,
    needs_result: bool,
    is_recorded: bool,
}

impl Permit {
    pub(crate) fn new(
        sandbox_state: Arc<SandboxState>,
        end: Entry,
        charge: Option<(Budget, u64)>,
        stream_guard: StreamGuard,
    ) -> Self {
        let (budget, charged) = charge.unzip();
        Self {
            sandbox_state,
            stream_guard,
            grants: Mutex::default(),
            recorded: Recorded(()),
            budget,
            end,
            started: Instant::now(),
            bytes_out: charged.unwrap_or(0).into(),
            bytes_in: 0.into(),
            progress: Mutex::default(),
        }
    }

    /// For work that is void unless it finishes. A download that its client abandons was still allowed.
    pub fn all_or_nothing(self) -> Self {
        self.progress.lock().needs_result = true;
        self
    }

    /// It is cut if the grant is revoked or expires.
    pub fn rest_on(&self, granted: Granted) {
        self.note("grant", granted.id);
        self.grants.lock().push(granted.stream_guard);
    }

    pub fn grant(&self) -> Option<String> {
        Some(self.progress.lock().detail.get("grant")?.as_str()?.to_owned())
    }

    pub fn reached(&self, address: SocketAddr) {
        self.note("address", address.to_string());
        _ = self.stream_guard.open_stream.address.set(address.ip());
    }

    /// For long work that the cut of a connection would not end.
    pub fn check_upheld(&self) -> Result<(), Refusal> {
        self.sandbox_state
            .withdrawal()
            .or_else(|| self.stream_guard.open_stream.caller.cause())
            .map_or(Ok(()), Err)
    }

    pub fn recorded(&self) -> &Recorded {
        &self.recorded
    }

    /// Call this before the bytes are sent. A refusal also becomes the permit's result.
    pub fn spend(&self, bytes: u64) -> Result<(), Refusal> {
        if let Some(budget) = &self.budget {
            let lease = || Entry { event: "budget.lease", ..self.end.clone() };
            let spent = self.sandbox_state.ledger().spend(budget, bytes, lease);
            spent.map_err(|refusal| self.fail(refusal))?;
        }
        self.bytes_out.fetch_add(bytes, Relaxed);
        Ok(())
    }

    pub fn count_in(&self, bytes: u64) {
        self.bytes_in.fetch_add(bytes, Relaxed);
    }

    /// Adds to the end event's detail.
    pub fn note(&self, key: &'static str, value: impl Into<Value>) {
        self.progress.lock().detail.set(key, value);
    }

    /// Records an event that belongs to this request, and can't wait for its end.
    pub fn record(&self, event: &'static str, key: &'static str, value: Value) -> Result<(), Refusal> {
        let entry = Entry { event, ..self.end.clone() }.with(key, value);
        self.sandbox_state.record(entry).map(drop).map_err(|refusal| self.fail(refusal))
    }

    pub fn succeed(&self, reason: &'static str) {
        self.progress.lock().result.get_or_insert(Ok(reason));
    }

    /// The first failure is the cause and later ones are its echoes, so that is the one returned.
    pub fn fail(&self, refusal: Refusal) -> Refusal {
        // A withdrawal cuts both legs, and each may see the other go first.
        if self.check_upheld().is_err()
            && matches!(refusal.reason, Reason::ClientGone | Reason::UpstreamFailed)
        {
            return refusal;
        }
        self.sandbox_state.heed_tripwire(&refusal);
        let mut progress = self.progress.lock();
        if let Some(Err(first)) = &progress.result {
            return first.clone();
        }
        progress.result = Some(Err(refusal.clone()));
        refusal
    }

    /// The failure that it has had so far.
    pub fn check(&self) -> Result<(), Refusal> {
        self.progress.lock().result.clone().transpose().map(drop)
    }

    /// Records the end now, for a caller that must not answer unless that worked.
    pub fn finish(&self) -> Result<(), Refusal> {
        self.record_end(self.end.clone(), When::Now)
    }

    fn record_end(&self, end: Entry, when: When) -> Result<(), Refusal> {
        let progress = std::mem::replace(
            &mut *self.progress.lock(),
            Progress { is_recorded: true, ..Progress::default() },
        );
        if progress.is_recorded {
            return Ok(());
        }
        let (bytes_out, bytes_in) = (self.bytes_out.load(Relaxed), self.bytes_in.load(Relaxed));
        let end = Entry { bytes_out, bytes_in, detail: progress.detail, ..end }
            .with("duration_ms", self.started.elapsed().as_millis() as u64);
        let mut end = match progress.result {
            Some(Ok(reason)) => end.reason(reason),
            Some(Err(refusal)) => refused(end, &refusal),
            None => match self.check_upheld().err().unwrap_or_else(client_gone) {
                cause if progress.needs_result || cause.reason.fault() == Fault::Broker => {
                    refused(end, &cause)
                }
                cause => end.reason(cause.reason.code()),
            },
        };
        // An operator who withdrew it is waiting, and a failure may be a tripwire.
        let may_wait = when == When::Soon && end.outcome == Outcome::Allow && self.check_upheld().is_ok();
        let mut ledger = self.sandbox_state.ledger();
        let has_company = self.budget.as_ref().is_some_and(|budget| ledger.close_stream(budget, &mut end));
        let recorded = match may_wait && has_company {
            true => self.sandbox_state.record_end_soon(&mut ledger, &mut end),
            false => ledger.record_past_cap(&mut end, When::Now),
        };
        if let Err(failure) = &recorded {
            // Its decision must not be left as the last word. One that had to be recorded now has failed.
            let mut end = if when == When::Now { refused(end, failure) } else { end };
            _ = ledger.record_past_cap(&mut end, When::Eventually);
        }
        recorded
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let end = std::mem::replace(&mut self.end, Entry::new("", ""));
        // Until the end is written, the lease stays in the trace and so counts as spent.
        _ = self.record_end(end, When::Soon);
    }
}

pub(crate) fn client_gone() -> Refusal {
    Refusal::new(Reason::ClientGone, "the client stopped before the end of its request", "send it again")
}
