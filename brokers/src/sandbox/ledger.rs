//! One sandbox's trace chain and its budget accounts, kept under one lock so that they never disagree.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::io;
use std::sync::Arc;

use outgate_policy::{Policy, Reason, Refusal, is_tripwire};
use outgate_secrets::Detector;
use outgate_trace::{
    Entry, Event, EventKind, Head, LogError, Outcome, RuleUsage, UsageChange, When, Writer, field, is_loss,
    shorten,
};

use super::budget::{Account, Budget, BudgetAccounts, Charge};
use crate::refusals::{closed, evidence_lost, trace_failed};

/// How many refusals `GET /why` lists.
const RECENT_REFUSALS: usize = 50;

/// A sandbox's latest refusals, the oldest first.
#[derive(Default)]
pub(crate) struct RecentRefusals(pub(crate) VecDeque<Event>);

impl RecentRefusals {
    pub(crate) fn add(&mut self, refusal: Event) {
        if self.0.len() == RECENT_REFUSALS {
            self.0.pop_front();
        }
        self.0.push_back(refusal);
    }
}

/// The counts of what has been recorded since the last report.
#[derive(Default)]
pub(crate) struct Counters {
    pub(crate) events: Vec<((Outcome, &'static str), u64)>,
    pub(crate) bytes_out: u64,
    pub(crate) bytes_in: u64,
    /// By the fetch rule's ID.
    pub(crate) rules: BTreeMap<String, RuleUsage>,
}

/// A sandbox's chain in one broker, with all that must change together with it.
pub(crate) struct Ledger {
    /// `None` once the sandbox is closed, or its chain is lost.
    pub(crate) writer: Option<Writer>,
    /// What became of the chain, if it no longer holds what was written to it. That is never put right.
    pub(crate) loss: Option<String>,
    pub(crate) has_reported_loss: bool,
    /// How many events could not be written since `control` was last told.
    pub(crate) unrecorded: u64,
    /// The last line that [`Ledger::take_back_packets`] has dealt with.
    taken_back: u64,
    accounts: BudgetAccounts,
    pub(crate) refusals: RecentRefusals,
    pub(crate) counters: Counters,
    /// How far `control` knows the chain to be on the disk.
    pub(crate) reported: Head,
    /// `None` while the periodic tick has no need to look at it.
    pub(crate) quiet_ticks: Option<u8>,
    /// Why the last event could not be written.
    pub(crate) last_failure: Option<Refusal>,
    /// Whether a task is about to write the lines that wait.
    pub(crate) is_catching_up: bool,
    policy: Arc<Policy>,
    has_noted_full: bool,
    /// Filling the trace must not hide a tripwire, so each is recorded once past the cap.
    late_tripwires: HashSet<String>,
}

impl Ledger {
    pub(crate) fn new(
        writer: Result<Writer, String>,
        accounts: BudgetAccounts,
        refusals: RecentRefusals,
        reported: Head,
        policy: Arc<Policy>,
    ) -> Self {
        Self {
            loss: writer.as_ref().err().cloned(),
            writer: writer.ok(),
            has_reported_loss: false,
            unrecorded: 0,
            taken_back: 0,
            accounts,
            refusals,
            counters: Counters::default(),
            reported,
            quiet_ticks: None,
            last_failure: None,
            is_catching_up: false,
            policy,
            has_noted_full: false,
            late_tripwires: HashSet::new(),
        }
    }

    pub(crate) fn set_rules(&mut self, profile: &str, policy: &Arc<Policy>) {
        for writer in self.writer.iter_mut() {
            writer.set_rules(profile, &policy.digest);
        }
        self.has_noted_full &= self.policy.max_trace_bytes == policy.max_trace_bytes;
        self.policy = policy.clone();
    }

    /// `entry` then has its request's id.
    pub(crate) fn record(&mut self, entry: &mut Entry, when: When) -> Result<(), Refusal> {
        let tripwire = entry.rule.as_ref().filter(|rule| is_tripwire(entry.reason, rule));
        if self.writer.as_ref().is_none_or(|writer| writer.bytes() < self.policy.max_trace_bytes.0)
            || tripwire.is_some_and(|rule| self.late_tripwires.insert(rule.clone()))
        {
            return self.record_past_cap(entry, when);
        }
        let message = format!(
            "this sandbox's trace has reached {}, so nothing more can be recorded",
            self.policy.max_trace_bytes
        );
        let full = Refusal::new(Reason::TraceFull, message, "raise trace.max_bytes").by("trace.max_bytes");
        if !self.has_noted_full {
            self.has_noted_full = self
                .record_past_cap(&mut refused(Entry::new(EventKind::TraceFull, ""), &full), When::Now)
                .is_ok();
        }
        Err(full)
    }

    /// For the end of something that was let through. There are no more of those than connections.
    pub(crate) fn record_past_cap(&mut self, entry: &mut Entry, when: When) -> Result<(), Refusal> {
        if matches!(entry.outcome, Outcome::Deny | Outcome::Error) {
            redact_by_own_rules(entry, &self.policy.detector);
        }
        if let Err(error) = self.writer()?.add(entry, when) {
            return Err(self.fail(error));
        }
        let sandbox = self.writer()?.sandbox();
        tracing::debug!(
            %sandbox,
            about = entry.target,
            outcome = %entry.outcome,
            reason = %entry.reason,
            why = entry.detail.get(field::MESSAGE),
            request = entry.request,
            "{}",
            entry.kind.name()
        );
        if when != When::Eventually {
            self.last_failure = None;
        }
        if entry.outcome != Outcome::Allow
            && let Ok(refusal) = self.writer()?.last_event()
        {
            self.refusals.add(refusal);
        }
        let counters = &mut self.counters;
        let kind = (entry.outcome, entry.reason);
        match counters.events.iter_mut().find(|(known, _)| *known == kind) {
            Some((_, count)) => *count += 1,
            None => counters.events.push((kind, 1)),
        }
        (counters.bytes_out, counters.bytes_in) =
            (counters.bytes_out + entry.bytes_out, counters.bytes_in + entry.bytes_in);
        if let (Some(rule), Some(change)) =
            (&entry.rule, UsageChange::of_entry(entry.kind, entry.outcome, &entry.detail))
        {
            match counters.rules.get_mut(rule) {
                Some(usage) => usage.apply(change),
                None => counters.rules.entry(rule.clone()).or_default().apply(change),
            }
        }
        Ok(())
    }

    pub(crate) fn catch_up(&mut self) -> Result<(), Refusal> {
        self.writer()?.catch_up().map_err(|error| self.fail(error))
    }

    pub(crate) fn writer(&mut self) -> Result<&mut Writer, Refusal> {
        self.writer.as_mut().ok_or_else(|| self.loss.as_deref().map_or_else(closed, evidence_lost))
    }

    /// Notes a failure to write or flush. Returns what to tell the sandbox.
    pub(crate) fn fail(&mut self, error: io::Error) -> Refusal {
        let refusal = if is_loss(&error) {
            self.writer = None;
            evidence_lost(self.loss.get_or_insert(error.to_string()))
        } else {
            trace_failed(error)
        };
        self.last_failure.insert(refusal).clone()
    }

    /// The packets whose events wait are about to be refused, so each of those is given an end that says so.
    pub(crate) fn take_back_packets(&mut self, refusal: &Refusal) {
        let Some(writer) = &self.writer else { return };
        let is_answer = |event: &Event| {
            event.seq > self.taken_back
                && event.outcome == Outcome::Allow
                && event.kind() == EventKind::DnsQuery
        };
        let waiting: Vec<_> = writer.waiting_events().filter(is_answer).collect();
        self.taken_back = writer.last_seq();
        for Event { target, request, .. } in waiting {
            let end = Entry { request: Some(request), ..Entry::new(EventKind::DnsEnd, target) };
            self.record_past_cap(&mut refused(end, refusal), When::Eventually)
                .or_log("could not record a refused packet");
        }
    }

    /// Refuses `bytes` more if they would pass the budget, and spends nothing.
    pub(crate) fn check(&self, budget: &Budget, bytes: u64) -> Result<(), Refusal> {
        self.accounts.get(budget).after_spending(budget, bytes).map(drop)
    }

    /// Records `decision` with a ceiling that covers the charge, and opens a stream on its budget.
    pub(crate) fn open_stream(
        &mut self,
        charge: &Charge,
        decision: &mut Entry,
        when: When,
    ) -> Result<(), Refusal> {
        let before = self.accounts.get(&charge.budget);
        let after = before.after_spending(&charge.budget, charge.bytes)?;
        // Other streams will spend up to a new ceiling without a write of their own.
        let when = if after.leased == before.leased { when } else { When::Now };
        self.record_ceiling(&charge.budget, after, decision, when)?;
        self.accounts.set(&charge.budget, after.with_another_stream());
        Ok(())
    }

    /// Spends more on an open stream. `lease` makes the event for a higher ceiling, if that is needed.
    pub(crate) fn spend(
        &mut self,
        budget: &Budget,
        bytes: u64,
        lease: impl FnOnce() -> Entry,
    ) -> Result<(), Refusal> {
        let before = self.accounts.get(budget);
        let after = before.after_spending(budget, bytes)?;
        if after.leased != before.leased {
            self.record_ceiling(budget, after, &mut lease(), When::Now)?;
        }
        self.accounts.set(budget, after);
        Ok(())
    }

    /// Closes a stream on the budget, and puts the ceiling that is left in `end`. Returns whether others are open.
    pub(crate) fn close_stream(&mut self, budget: &Budget, end: &mut Entry) -> bool {
        let account = self.accounts.get(budget).after_closing_a_stream();
        self.accounts.set(budget, account);
        end.set(field::LEASED, account.leased);
        end.set(field::BUDGET, budget.name.as_str());
        account.streams > 0
    }

    fn record_ceiling(
        &mut self,
        budget: &Budget,
        account: Account,
        entry: &mut Entry,
        when: When,
    ) -> Result<(), Refusal> {
        entry.set(field::BUDGET, budget.name.as_str());
        entry.set(field::LEASED, account.leased);
        let recorded = self.record(entry, when);
        if recorded.is_err() {
            // It is about to be recorded as a refusal, which must raise no ceiling.
            entry.detail.remove(field::BUDGET);
            entry.detail.remove(field::LEASED);
        }
        recorded
    }
}

/// `entry`, marked with the refusal and its remedy.
pub(crate) fn refused(entry: Entry, refusal: &Refusal) -> Entry {
    let fault = refusal.reason.fault();
    let is_denial =
        refusal.reason.is_denial() && !matches!(refusal.reason, Reason::ClientGone | Reason::TlsFailed);
    let outcome = if is_denial { Outcome::Deny } else { Outcome::Error };
    let rule = refusal.rule.clone().or(entry.rule);
    Entry { outcome, reason: refusal.reason.code(), rule, ..entry }
        .with(field::FAULT, fault.name())
        .with(field::MESSAGE, shorten(refusal.message.clone()))
        .with(field::FIX, shorten(refusal.fix.clone()))
}

/// The trace knows only the built-in rules. These parts of a refusal quote what the sandbox sent.
fn redact_by_own_rules(entry: &mut Entry, detector: &Detector) {
    if detector.custom_rules().is_empty() {
        return;
    }
    entry.target = detector.redact(&entry.target).into_owned();
    for quoting in [field::MESSAGE, field::FIX] {
        if let Some(text) = entry.detail.get(quoting) {
            entry.set(quoting, detector.redact(text).into_owned());
        }
    }
}
