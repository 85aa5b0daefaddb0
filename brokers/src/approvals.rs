//! Requests that wait for a person, and the grants that let them through.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use outgate_policy::{GlassScope, Hold, HoldKind, Reason, Refusal};
use outgate_trace::{Entry, Event, Outcome, redact, sha256_hex};
use serde_json::{Map, Value};
use tokio::sync::Notify;

use crate::connection_context::ConnectionContext;
use crate::link::{Answer, FromBroker, Grant, Question};
use crate::open_streams::{Basis, Draining};
use crate::sandbox_state::SandboxState;
use crate::{SandboxView, StreamGuard};

pub const USE_EVENT: &str = "grant.use";
const MAX_TARGET_BYTES: usize = 1900;
/// How often a waiting request looks whether its client is still there.
const LOOK_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Default)]
pub(crate) struct Approvals {
    grants: Vec<Grant>,
    /// By the grant's ID.
    used: HashMap<String, u32>,
    /// With when each was first asked.
    open: HashMap<Hold, (Question, Instant)>,
    answered: Arc<Notify>,
}

/// One use of a grant. It has been recorded.
pub struct Granted {
    pub id: String,
    pub(crate) stream_guard: StreamGuard,
}

impl Approvals {
    pub(crate) fn replay(&mut self, event: &Event) {
        if let Some(id) = event.text("grant").filter(|_| event.event == USE_EVENT) {
            *self.used.entry(id.to_owned()).or_default() += 1;
        }
    }

    fn current(&self) -> impl Iterator<Item = &Grant> {
        self.grants.iter().filter(|grant| grant.expires > SystemTime::now())
    }

    /// The ID of a grant with a use left. `None` if nobody has answered.
    fn answer(&self, hold: &Hold) -> Option<Result<String, Refusal>> {
        let about = || self.current().filter(|grant| grant.hold == *hold);
        let has_a_use = |grant: &&Grant| match grant.answer {
            Answer::Approved(uses) => {
                uses.is_none_or(|uses| self.used.get(&grant.id).is_none_or(|n| *n < uses))
            }
            Answer::Denied | Answer::Revoked => false,
        };
        about()
            .find(has_a_use)
            .map(|grant| Ok(grant.id.clone()))
            .or_else(|| about().find_map(refusal_by).map(Err))
    }
}

fn refusal_by(Grant { id, hold, answer, .. }: &Grant) -> Option<Refusal> {
    let (reason, what) = match answer {
        Answer::Approved(_) => return None,
        Answer::Denied => (Reason::ApprovalDenied, "denied"),
        Answer::Revoked => (Reason::GrantRevoked, "revoked the grant for"),
    };
    let fix = format!("an operator can undo that with `outgate approvals approve {id}`");
    Some(Refusal::new(reason, format!("an operator has {what} {}", hold.target), fix).by(rule_of(id)))
}

fn expired() -> Refusal {
    Refusal::new(Reason::GrantExpired, "the grant for this has expired", "ask again")
}

fn rule_of(grant: &str) -> String {
    format!("grant {grant}")
}

impl SandboxState {
    pub(crate) fn set_grants(self: &Arc<Self>, grants: Vec<Grant>) -> Draining {
        let mut approvals = self.approvals.lock();
        let before = std::mem::replace(&mut approvals.grants, grants);
        let Approvals { grants, open, answered, .. } = &mut *approvals;
        for grant in grants.iter().filter(|grant| !before.iter().any(|known| known.id == grant.id)) {
            open.remove(&grant.hold);
            // Its streams end on time, whatever `control` is doing.
            let sandbox_state = Arc::downgrade(self);
            let expires = grant.expires;
            self.broker_shared.runtime.spawn(async move {
                crate::sandbox_entry::sleep_until(expires).await;
                sandbox_state
                    .upgrade()
                    .map(|sandbox_state| sandbox_state.cut_ungranted(&sandbox_state.approvals.lock()));
            });
        }
        answered.notify_waiters();
        self.cut_ungranted(&approvals)
    }

    /// Cuts the streams whose grants have expired or been revoked.
    fn cut_ungranted(&self, approvals: &Approvals) -> Draining {
        self.open_streams.lock().recheck_grants(|id| {
            approvals.current().find(|grant| grant.id == id).map_or_else(|| Some(expired()), refusal_by)
        })
    }

    /// A question is sent at once, and its repeats only with the broker's periodic tick.
    pub(crate) fn repeat_questions(&self) {
        for (question, _) in self.approvals.lock().open.values_mut().filter(|(known, _)| known.requests > 0) {
            self.broker_shared.tell(FromBroker::Asked(self.id.clone(), question.clone()));
            question.requests = 0;
        }
    }
}

impl SandboxView {
    /// The hold under which [`SandboxView::approval`] gives a use of a `break-glass` that `covers` something.
    pub fn broken_glass(&self, covers: impl Fn(&GlassScope) -> bool) -> Option<(String, Hold)> {
        let approvals = self.sandbox_state.approvals.lock();
        let mut open = approvals.current().filter(|grant| {
            grant.hold.kind == HoldKind::BreakGlass && matches!(grant.answer, Answer::Approved(_))
        });
        let grant = open.find(|grant| grant.hold.target.parse().is_ok_and(|scope| covers(&scope)))?;
        Some((rule_of(&grant.id), grant.hold.clone()))
    }

    /// Takes one use of a grant, having asked for one and waited if need be. `decision` names the
    /// rule, and `facts` are for whoever is asked. The refusal has not been recorded.
    pub async fn approval(
        &self,
        decision: &Entry,
        hold: Hold,
        facts: Map<String, Value>,
    ) -> Result<Granted, Refusal> {
        let hold = Hold { target: bounded(&hold.target), ..hold };
        if let Some(answer) = self.take_use(decision, &hold) {
            return answer;
        }
        if hold.kind == HoldKind::BreakGlass {
            return Err(expired());
        }
        self.ask(decision, &hold, facts)?;
        let (wait, answered) =
            (self.policy.approvals.wait, self.sandbox_state.approvals.lock().answered.clone());
        let (deadline, caller) = (Instant::now() + wait, ConnectionContext::current().unwrap_or_default());
        while Instant::now() < deadline {
            let news = answered.notified();
            // It would take the use that the client's next try needs.
            if caller.has_hung_up() {
                return Err(crate::permit::client_gone());
            }
            if let Some(answer) = self.take_use(decision, &hold) {
                return answer;
            }
            _ = tokio::time::timeout(LOOK_INTERVAL, news).await;
        }
        let message = format!("{} needs a person's approval, and none came in {wait:?}", hold.target);
        let fix = "an operator can give it with `outgate approvals`; then try again";
        Err(Refusal::new(Reason::ApprovalTimeout, message, fix))
    }

    /// For what goes on from an earlier use, such as a redirect. It takes no use of its own.
    pub fn under_grant(&self, id: &str) -> Result<Granted, Refusal> {
        let approvals = self.sandbox_state.approvals.lock();
        let grant = approvals.current().find(|grant| grant.id == id).ok_or_else(expired)?;
        refusal_by(grant).map_or(Ok(()), Err)?;
        let stream_guard =
            self.sandbox_state.open_streams.lock().add(&self.sandbox_state, Basis::Grant(id.to_owned()));
        Ok(Granted { id: id.to_owned(), stream_guard })
    }

    fn take_use(&self, decision: &Entry, hold: &Hold) -> Option<Result<Granted, Refusal>> {
        let mut approvals = self.sandbox_state.approvals.lock();
        let answer = self.sandbox_state.refusal().map(Err).or_else(|| approvals.answer(hold))?;
        Some(answer.and_then(|id| {
            let entry = Entry::new(USE_EVENT, &decision.target).reason(hold.kind.name()).rule(rule_of(&id));
            self.sandbox_state.record(entry.with("grant", id.as_str()))?;
            *approvals.used.entry(id.clone()).or_default() += 1;
            Ok(Granted {
                stream_guard: self
                    .sandbox_state
                    .open_streams
                    .lock()
                    .add(&self.sandbox_state, Basis::Grant(id.clone())),
                id,
            })
        }))
    }

    fn ask(&self, decision: &Entry, hold: &Hold, facts: Map<String, Value>) -> Result<(), Refusal> {
        let (mut approvals, settings) = (self.sandbox_state.approvals.lock(), &self.policy.approvals);
        approvals.open.retain(|_, (_, since)| since.elapsed() < settings.max_age);
        if approvals.open.len() >= settings.max_pending && !approvals.open.contains_key(hold) {
            let message = format!("the sandbox already has {} questions waiting here", settings.max_pending);
            let fix = "answer some with `outgate approvals`, or raise approvals.max_pending";
            return Err(Refusal::new(Reason::TooManyApprovals, message, fix).by("approvals.max_pending"));
        }
        let held = Entry { outcome: Outcome::Hold, ..decision.clone() }.reason("approval-pending");
        self.sandbox_state.record(held.with("kind", hold.kind.name()).with("held", hold.target.as_str()))?;
        match approvals.open.get_mut(hold) {
            Some((known, _)) => known.requests = known.requests.saturating_add(1),
            None => {
                let rule = decision.rule.clone().unwrap_or_default();
                let question = Question { hold: hold.clone(), rule, facts, requests: 1, is_repeat: false };
                self.sandbox_state.broker_shared.tell(FromBroker::Asked(self.id.clone(), question.clone()));
                approvals.open.insert(
                    hold.clone(),
                    (Question { requests: 0, is_repeat: true, ..question }, Instant::now()),
                );
            }
        }
        Ok(())
    }
}

/// What a person is shown is what the grant is for, so one that hides a part ends in the digest of all of it.
fn bounded(target: &str) -> String {
    let shown = redact(target);
    match &shown[..shown.floor_char_boundary(MAX_TARGET_BYTES)] {
        whole if whole == target => target.to_owned(),
        start => format!("{start}… and more, sha256:{}", sha256_hex(target.as_bytes())),
    }
}
