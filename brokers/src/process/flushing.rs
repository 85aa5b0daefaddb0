//! Puts the sandboxes' chains on the disk, and reports their heads and counts to `control`.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use outgate_link::{FromBroker, Report};
use outgate_trace::{Flusher, Head, SandboxId};
use parking_lot::Mutex;

use crate::sandbox::ledger::Counters;
use crate::sandbox::state::{ActiveSandboxes, ClientScope, SandboxState};
use crate::shared::BrokerShared;

/// So that a message stays within what `control` reads from a broker.
const HEADS_AT_ONCE: usize = 200;

/// With more active sandboxes than this, each rests as soon as it is quiet.
const MANY_ACTIVE: usize = 1024;

const QUIET_TICKS: u8 = 5;

/// Flushes the chains of one broker.
pub(super) struct ChainFlusher {
    shared: Arc<BrokerShared>,
    active: Arc<ActiveSandboxes>,
    flusher: Flusher,
    /// The counts of the sandboxes that have closed since the last report.
    leftovers: Mutex<Vec<Counters>>,
}

impl ChainFlusher {
    pub(super) fn new(shared: Arc<BrokerShared>, active: Arc<ActiveSandboxes>) -> io::Result<Self> {
        let flusher = Flusher::new(&shared.evidence.folder(shared.spec.role))?;
        Ok(Self { shared, active, flusher, leftovers: Mutex::default() })
    }

    /// Flushes what has grown, and reports. Returns the sandboxes that have now gone quiet.
    pub(super) fn tick(&self) -> Vec<SandboxId> {
        let states = self.active.take();
        self.flush(&states);
        let mut report = self.count(&states);
        let timeout = if states.len() > MANY_ACTIVE { 1 } else { QUIET_TICKS };
        let mut quiet = Vec::new();
        for state in &states {
            report.connections += state.connections.held() as u64;
            state.repeat_questions();
            if !state.rest_if_quiet(timeout) {
                self.active.add(state);
            } else if state.tenancy == ClientScope::OneOfMany {
                quiet.push(state.id.clone());
            }
        }
        report.unrecorded_unknown_clients = self.shared.unrecorded_unknown_clients.swap(0, Relaxed);
        report.trouble = self.shared.check_descriptors().err().map(|refusal| refusal.message);
        self.shared.tell(FromBroker::Report(report));
        quiet
    }

    /// A report of what has been recorded since the last one.
    fn count(&self, states: &[Arc<SandboxState>]) -> Report {
        let mut report = Report::default();
        let mut events = HashMap::new();
        let leftovers = std::mem::take(&mut *self.leftovers.lock());
        for counters in states.iter().map(|state| state.take_counters()).chain(leftovers) {
            for (key, count) in counters.events {
                *events.entry(key).or_default() += count;
            }
            report.bytes_out += counters.bytes_out;
            report.bytes_in += counters.bytes_in;
            for (rule, usage) in counters.rules {
                report.rules.entry(rule).or_default().absorb(usage);
            }
        }
        report.events = events
            .into_iter()
            .map(|((outcome, reason), count)| (outcome, reason.to_owned(), count))
            .collect();
        report
    }

    /// Puts what has grown of these chains on the disk, and tells `control` their heads.
    fn flush(&self, states: &[Arc<SandboxState>]) {
        let mut grown = Vec::new();
        let mut files = Vec::new();
        for state in states {
            if let Some((head, file)) = state.unflushed() {
                grown.push((state, head));
                files.push(file);
            }
        }
        let mut heads = Vec::new();
        for ((state, head), result) in grown.into_iter().zip(self.flusher.flush(&files)) {
            if state.note_flush(&head, result) {
                heads.push((state.id.clone(), head));
            }
        }
        self.report_heads(&heads);
        for state in states {
            state.report_failures();
        }
    }

    /// Lets go of these chains, and flushes them. Returns where each ends, or why that is not known.
    pub(super) fn close(&self, states: &[Arc<SandboxState>]) -> Vec<Result<Head, String>> {
        let mut ends = Vec::new();
        let mut positions = Vec::new();
        let mut files = Vec::new();
        for state in states {
            let end = state.close().map(|(head, unflushed)| {
                if let Some(file) = unflushed {
                    positions.push(ends.len());
                    files.push(file);
                }
                head
            });
            ends.push(end);
            self.leftovers.lock().push(state.take_counters());
        }
        for (position, result) in positions.into_iter().zip(self.flusher.flush(&files)) {
            if let Err(error) = result {
                ends[position] = Err(error.to_string());
            }
        }
        ends
    }

    /// Tells `control` that these chains are on the disk.
    pub(super) fn report_heads(&self, heads: &[(SandboxId, Head)]) {
        for some in heads.chunks(HEADS_AT_ONCE) {
            self.shared.tell(FromBroker::Flushed(some.to_vec()));
        }
    }
}
