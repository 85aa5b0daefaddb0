//! One sandbox's trace chain and its budget accounts, kept under one lock so that they never disagree.
//!
//! A budget is enforced to the byte in memory. The trace holds only a ceiling, `detail.leased`,
//! which is raised before anything is sent past it and lowered to the true figure when the last
//! stream ends. After a crash the ceiling counts as spent.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::io;
use std::sync::Arc;

use outgate_policy::{Policy, Reason, Refusal, Size, is_tripwire};
use outgate_secrets::Detector;
use outgate_trace::{Entry, Event, Head, Outcome, When, Writer, is_loss, shorten};

/// How many refusals `GET /why` lists.
const RECENT_REFUSALS: usize = 50;
const MIN_LEASE: u64 = 64 << 10;
const MAX_LEASE: u64 = 8 << 20;

/// A limit on the bytes that a sandbox sends out in its life.
#[derive(Debug, Clone)]
pub struct Budget {
    pub name: String,
    pub limit: Size,
    /// The policy key that sets the limit.
    pub key: String,
}

impl Budget {
    /// The name of a broker's main budget, and that of the resolver's. Traces have them, so they stay.
    pub const SHARED: &str = "shared";
    pub const NAMES: &str = "names";

    fn exhausted(&self) -> Refusal {
        let message = format!("this would pass the sandbox's outbound budget of {}", self.limit);
        Refusal::new(Reason::BudgetExhausted, message, "raise max_bytes_out; a budget never refills")
            .by(&self.key)
    }
}

#[derive(Debug, Default, Clone, Copy)]
struct Account {
    spent: u64,
    leased: u64,
    streams: u32,
}

/// What is rebuilt from the events.
#[derive(Default)]
pub(crate) struct BudgetAccounts {
    accounts: BTreeMap<String, Account>,
    pub(crate) refusals: VecDeque<Event>,
}

impl BudgetAccounts {
    pub(crate) fn replay(&mut self, event: &Event) {
        if let (Some(name), Some(leased)) = (event.text("budget"), event.number("leased")) {
            self.accounts.insert(name.to_owned(), Account { spent: leased, leased, streams: 0 });
        }
        if event.outcome != Outcome::Allow {
            self.remember(event.clone());
        }
    }

    fn remember(&mut self, refusal: Event) {
        if self.refusals.len() == RECENT_REFUSALS {
            self.refusals.pop_front();
        }
        self.refusals.push_back(refusal);
    }
}

/// What has been recorded since the last report.
#[derive(Default)]
pub(crate) struct Counters {
    pub(crate) events: Vec<((Outcome, &'static str), u64)>,
    pub(crate) bytes_out: u64,
    pub(crate) bytes_in: u64,
}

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
    pub(crate) accounts: BudgetAccounts,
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
        self.writer.iter_mut().for_each(|writer| writer.set_rules(profile, &policy.digest));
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
            self.has_noted_full =
                self.record_past_cap(&mut refused(Entry::new("trace.full", ""), &full), When::Now).is_ok();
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
        if when != When::Eventually {
            self.last_failure = None;
        }
        if entry.outcome != Outcome::Allow
            && let Ok(refusal) = self.writer()?.last_event()
        {
            self.accounts.remember(refusal);
        }
        let (counters, kind) = (&mut self.counters, (entry.outcome, entry.reason));
        match counters.events.iter_mut().find(|(known, _)| *known == kind) {
            Some((_, count)) => *count += 1,
            None => counters.events.push((kind, 1)),
        }
        (counters.bytes_out, counters.bytes_in) =
            (counters.bytes_out + entry.bytes_out, counters.bytes_in + entry.bytes_in);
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
            event.seq > self.taken_back && event.outcome == Outcome::Allow && event.event == "dns.query"
        };
        let waiting: Vec<_> = writer.waiting_events().filter(is_answer).collect();
        self.taken_back = writer.last_seq();
        for Event { target, request, .. } in waiting {
            let end = Entry { request: Some(request), ..Entry::new("dns.end", target) };
            _ = self.record_past_cap(&mut refused(end, refusal), When::Eventually);
        }
    }

    pub(crate) fn check(&self, budget: &Budget, bytes: u64) -> Result<(), Refusal> {
        let spent = self.account(budget).spent;
        if spent.saturating_add(bytes) > budget.limit.0 { Err(budget.exhausted()) } else { Ok(()) }
    }

    /// Records `decision` with a lease that covers `bytes`, and opens a stream on the budget.
    pub(crate) fn open_stream(
        &mut self,
        budget: &Budget,
        bytes: u64,
        decision: &mut Entry,
        when: When,
    ) -> Result<(), Refusal> {
        self.check(budget, bytes)?;
        let account = self.lease(budget, bytes, decision, when)?;
        self.keep(budget, Account { spent: account.spent + bytes, streams: account.streams + 1, ..account });
        Ok(())
    }

    pub(crate) fn spend(
        &mut self,
        budget: &Budget,
        bytes: u64,
        lease: impl FnOnce() -> Entry,
    ) -> Result<(), Refusal> {
        self.check(budget, bytes)?;
        let mut account = self.account(budget);
        if account.spent + bytes > account.leased {
            account = self.lease(budget, bytes, &mut lease(), When::Now)?;
        }
        self.keep(budget, Account { spent: account.spent + bytes, ..account });
        Ok(())
    }

    /// Notes in `end` that the unused part of the lease is returned, if no other stream needs it.
    /// Returns whether there are others.
    pub(crate) fn close_stream(&mut self, budget: &Budget, end: &mut Entry) -> bool {
        let mut account = self.account(budget);
        account.streams = account.streams.saturating_sub(1);
        if account.streams == 0 {
            account.leased = account.spent;
        }
        self.keep(budget, account);
        end.set("leased", account.leased);
        end.set("budget", budget.name.as_str());
        account.streams > 0
    }

    /// Returns the account with its new ceiling.
    fn lease(
        &mut self,
        budget: &Budget,
        bytes: u64,
        entry: &mut Entry,
        when: When,
    ) -> Result<Account, Refusal> {
        let account = self.account(budget);
        let needed = account.spent + bytes;
        let leased = if needed <= account.leased {
            account.leased
        } else {
            (needed + (needed / 4).clamp(MIN_LEASE, MAX_LEASE)).min(budget.limit.0)
        };
        entry.set("budget", budget.name.as_str());
        entry.set("leased", leased);
        // Other streams will spend up to a new ceiling without a write of their own.
        let recorded = self.record(entry, if leased == account.leased { when } else { When::Now });
        if recorded.is_err() {
            // It is about to be recorded as a refusal, which must raise no ceiling.
            ["budget", "leased"].into_iter().for_each(|key| entry.detail.remove(key));
        }
        recorded.map(|()| Account { leased, ..account })
    }

    fn account(&self, budget: &Budget) -> Account {
        self.accounts.accounts.get(&budget.name).copied().unwrap_or_default()
    }

    fn keep(&mut self, budget: &Budget, account: Account) {
        match self.accounts.accounts.get_mut(&budget.name) {
            Some(known) => *known = account,
            None => drop(self.accounts.accounts.insert(budget.name.clone(), account)),
        }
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
        .with("fault", fault.name())
        .with("message", shorten(refusal.message.clone()))
        .with("fix", shorten(refusal.fix.clone()))
}

pub(crate) fn closed() -> Refusal {
    Refusal::new(
        Reason::SandboxClosed,
        "this sandbox has been closed or paused",
        "start it again, or start a new one",
    )
}

pub(crate) fn stopped() -> Refusal {
    let message = "this sandbox has been stopped, by an operator or a tripwire";
    Refusal::new(Reason::SandboxStopped, message, "an operator can lift that with `outgate resume`")
}

pub(crate) fn shutting_down() -> Refusal {
    Refusal::new(Reason::ShuttingDown, "Outgate is stopping", "try again once it is back")
}

pub(crate) fn evidence_lost(what: &str) -> Refusal {
    let message = format!("some of this sandbox's evidence is lost: {what}");
    Refusal::new(
        Reason::TraceFailed,
        message,
        "close it and start a new one; nothing may remove a live trace",
    )
}

pub(crate) fn trace_failed(error: io::Error) -> Refusal {
    let message = format!("the trace could not be written: {error}");
    Refusal::new(Reason::TraceFailed, message, "make room on the disk that holds Outgate's state folder")
}

/// The trace knows only the built-in rules. These parts of a refusal quote what the sandbox sent.
fn redact_by_own_rules(entry: &mut Entry, detector: &Detector) {
    if detector.custom_rules().is_empty() {
        return;
    }
    entry.target = detector.redact(&entry.target).into_owned();
    for key in ["message", "fix"] {
        let text = entry.detail.get(key).and_then(|text| text.as_str());
        let redacted = text.map(|text| detector.redact(text).into_owned());
        entry.detail.extend(redacted.map(|text| (key, text.into())));
    }
}
