//! The permit: proof that a decision is in the trace. It also meters the bytes that follow from that decision.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use outgate_net::Recorded;
use outgate_policy::{Fault, Reason, Refusal};
use outgate_trace::{Detail, Entry, EventKind, Field, FieldValue, LogError, Outcome, When, Writer, field};
use parking_lot::Mutex;

use super::approval::Granted;
use super::budget::{Budget, Charge};
use super::ledger::refused;
use super::open_streams::StreamGuard;
use super::state::SandboxState;
use crate::refusals::client_gone;

/// Proof that a decision is in the trace, and the meter of the bytes that follow from it.
///
/// The end is recorded on drop, because hyper drops a handler mid-await when its client goes.
pub struct Permit {
    state: Arc<SandboxState>,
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
    /// Group commit: the sequence number to write through before this permit may be used.
    waits_for: Option<u64>,
}

impl PendingPermit {
    pub(crate) fn new(permit: Permit, when: When) -> Self {
        let last_seq = || permit.state.ledger().writer.as_ref().map_or(u64::MAX, Writer::last_seq);
        Self { waits_for: (when == When::Soon).then(last_seq), permit: Arc::new(permit) }
    }

    pub async fn written(self) -> Result<Arc<Permit>, Refusal> {
        let Self { permit, waits_for } = self;
        if let Some(seq) = waits_for {
            // The other requests that have arrived are judged meanwhile.
            tokio::task::yield_now().await;
            permit.state.catch_up_to(seq).map_err(|refusal| permit.fail(refusal))?;
            permit.check_upheld()?;
        }
        Ok(permit)
    }
}

#[derive(Default)]
struct Progress {
    detail: Detail,
    /// A reason code, or what went wrong.
    result: Option<Result<&'static str, Refusal>>,
    needs_result: bool,
    is_recorded: bool,
}

impl Permit {
    pub(crate) fn new(
        state: Arc<SandboxState>,
        end: Entry,
        charge: Option<Charge>,
        stream_guard: StreamGuard,
    ) -> Self {
        let charged = charge.as_ref().map_or(0, |charge| charge.bytes);
        #[allow(clippy::disallowed_methods, reason = "this is the one place that makes a permit")]
        let recorded = Recorded::for_permit(stream_guard.open_stream.context.abort_condition());
        Self {
            state,
            stream_guard,
            grants: Mutex::default(),
            recorded,
            budget: charge.map(|charge| charge.budget),
            end,
            started: Instant::now(),
            bytes_out: charged.into(),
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
    pub fn depend_on(&self, granted: Granted) {
        self.note(field::GRANT, granted.id);
        self.grants.lock().push(granted.stream_guard);
    }

    pub fn grant(&self) -> Option<String> {
        self.progress.lock().detail.get(field::GRANT).map(str::to_owned)
    }

    pub fn reached(&self, address: SocketAddr) {
        self.note(field::ADDRESS, address.to_string());
        self.stream_guard.open_stream.address.get_or_init(|| address.ip());
    }

    /// Whether a connection to the origin has been made for it.
    pub fn has_reached(&self) -> bool {
        self.stream_guard.open_stream.address.get().is_some()
    }

    /// For long work that the cut of a connection would not end.
    pub fn check_upheld(&self) -> Result<(), Refusal> {
        self.state
            .access
            .withdrawal()
            .or_else(|| self.stream_guard.open_stream.context.cause())
            .map_or(Ok(()), Err)
    }

    pub fn recorded(&self) -> &Recorded {
        &self.recorded
    }

    /// Call this before the bytes are sent. A refusal also becomes the permit's result.
    pub fn spend(&self, bytes: u64) -> Result<(), Refusal> {
        if let Some(budget) = &self.budget {
            let lease = || Entry { kind: EventKind::BudgetLease, ..self.end.clone() };
            let spent = self.state.ledger().spend(budget, bytes, lease);
            spent.map_err(|refusal| self.fail(refusal))?;
        }
        self.bytes_out.fetch_add(bytes, Relaxed);
        Ok(())
    }

    pub fn count_in(&self, bytes: u64) {
        self.bytes_in.fetch_add(bytes, Relaxed);
    }

    /// Sets a field of the end event.
    pub fn note<T>(&self, field: Field<T>, value: impl FieldValue<T>) {
        self.progress.lock().detail.set(field, value);
    }

    /// Sets several fields of the end event.
    pub fn note_all(&self, detail: Detail) {
        self.progress.lock().detail.merge(detail);
    }

    /// Records an event that belongs to this request, and can't wait for its end.
    pub fn record(&self, kind: EventKind, detail: Detail) -> Result<(), Refusal> {
        let entry =
            self.stream_guard.open_stream.context.attribute(Entry { kind, detail, ..self.end.clone() });
        self.state.record(entry).map_err(|refusal| self.fail(refusal))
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
        self.state.heed_tripwire(&refusal);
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
        let bytes_out = self.bytes_out.load(Relaxed);
        let bytes_in = self.bytes_in.load(Relaxed);
        let end = Entry { bytes_out, bytes_in, detail: progress.detail, ..end }
            .with(field::DURATION_MS, self.started.elapsed().as_millis() as u64);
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
        let mut ledger = self.state.ledger();
        let has_company = self.budget.as_ref().is_some_and(|budget| ledger.close_stream(budget, &mut end));
        let recorded = match may_wait && has_company {
            true => self.state.record_end_soon(&mut ledger, &mut end),
            false => ledger.record_past_cap(&mut end, When::Now),
        };
        if let Err(failure) = &recorded {
            // Its decision must not be left as the last word. One that had to be recorded now has failed.
            let mut end = if when == When::Now { refused(end, failure) } else { end };
            ledger.record_past_cap(&mut end, When::Eventually).or_log("could not queue the end of a request");
        }
        recorded
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let end = Entry::new(self.end.kind, "");
        let end = std::mem::replace(&mut self.end, end);
        // Until the end is written, the lease stays in the trace and so counts as spent.
        self.record_end(end, When::Soon).or_log("could not record the end of a request");
    }
}
