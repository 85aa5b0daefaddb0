//! Holds a request until a person has answered, and takes a use of the grant.

use std::time::{Duration, Instant};

use outgate_link::{FromBroker, GrantStatus, Question};
use outgate_policy::{GlassScope, Hold, HoldKind, Reason, Refusal};
use outgate_trace::{Entry, EventKind, Outcome, field, redact, sha256_hex};
use serde_json::{Map, Value};

use super::grants::{expired, rule_of};
use super::open_streams::StreamGuard;
use super::view::SandboxView;
use crate::ConnectionContext;
use crate::refusals::client_gone;

const MAX_TARGET_BYTES: usize = 1900;
/// How often a waiting request looks whether its client is still there.
const LOOK_INTERVAL: Duration = Duration::from_millis(250);

/// One use of a grant. It has been recorded.
pub struct Granted {
    pub id: String,
    pub(crate) stream_guard: StreamGuard,
}

impl SandboxView {
    /// The hold under which [`SandboxView::approval`] gives a use of a `break-glass` that `covers` something.
    pub fn broken_glass(&self, covers: impl Fn(&GlassScope) -> bool) -> Option<(String, Hold)> {
        let approvals = self.state.approvals.lock();
        let mut open = approvals.current().filter(|grant| {
            grant.hold.kind == HoldKind::BreakGlass && matches!(grant.answer, GrantStatus::Approved(_))
        });
        let grant = open.find(|grant| grant.hold.target.parse().is_ok_and(|scope| covers(&scope)))?;
        Some((rule_of(&grant.id), grant.hold.clone()))
    }

    /// Takes one use of a grant, having asked for one and waited if need be. `decision` names the
    /// rule, and `facts` are for whoever is asked. The refusal has not been recorded.
    pub async fn approval(
        &self,
        context: &ConnectionContext,
        decision: &Entry,
        hold: Hold,
        facts: Map<String, Value>,
    ) -> Result<Granted, Refusal> {
        let hold = Hold { target: bounded(&hold.target), ..hold };
        if let Some(answer) = self.take_use(context, decision, &hold) {
            return answer;
        }
        if hold.kind == HoldKind::BreakGlass {
            return Err(expired());
        }
        self.ask(context, decision, &hold, facts)?;
        let wait = self.policy.approvals.wait;
        let answered = self.state.approvals.lock().answered.clone();
        let deadline = Instant::now() + wait;
        while Instant::now() < deadline {
            let news = answered.notified();
            // It would take the use that the client's next try needs.
            if context.has_hung_up() {
                return Err(client_gone());
            }
            if let Some(answer) = self.take_use(context, decision, &hold) {
                return answer;
            }
            tokio::select! {
                () = news => {}
                () = tokio::time::sleep(LOOK_INTERVAL) => {}
            }
        }
        let message = format!("{} needs a person's approval, and none came in {wait:?}", hold.target);
        let fix = "an operator can give it with `outgate approvals`; then try again";
        Err(Refusal::new(Reason::ApprovalTimeout, message, fix))
    }

    /// For what goes on from an earlier use, such as a redirect. It takes no use of its own.
    pub fn under_grant(&self, context: &ConnectionContext, id: &str) -> Result<Granted, Refusal> {
        let approvals = self.state.approvals.lock();
        if let Some(refusal) = approvals.why_gone(id) {
            return Err(refusal);
        }
        let stream_guard = self.state.open_streams.add_under_grant(context, id);
        Ok(Granted { id: id.to_owned(), stream_guard })
    }

    fn take_use(
        &self,
        context: &ConnectionContext,
        decision: &Entry,
        hold: &Hold,
    ) -> Option<Result<Granted, Refusal>> {
        let mut approvals = self.state.approvals.lock();
        let answer = self.state.refusal().map(Err).or_else(|| approvals.answer(hold))?;
        Some(answer.and_then(|id| {
            let entry =
                Entry::new(EventKind::GrantUse, &decision.target).reason(hold.kind.name()).rule(rule_of(&id));
            self.state.record(context.attribute(entry.with(field::GRANT, id.as_str())))?;
            *approvals.used.entry(id.clone()).or_default() += 1;
            Ok(Granted { stream_guard: self.state.open_streams.add_under_grant(context, &id), id })
        }))
    }

    fn ask(
        &self,
        context: &ConnectionContext,
        decision: &Entry,
        hold: &Hold,
        facts: Map<String, Value>,
    ) -> Result<(), Refusal> {
        let mut approvals = self.state.approvals.lock();
        let settings = &self.policy.approvals;
        approvals.open.retain(|_, (_, since)| since.elapsed() < settings.max_age);
        if approvals.open.len() >= settings.max_pending && !approvals.open.contains_key(hold) {
            let message = format!("the sandbox already has {} questions waiting here", settings.max_pending);
            let fix = "answer some with `outgate approvals`, or raise approvals.max_pending";
            return Err(Refusal::new(Reason::TooManyApprovals, message, fix).by("approvals.max_pending"));
        }
        let held = Entry { outcome: Outcome::Hold, ..decision.clone() }.reason("approval-pending");
        self.state
            .record(context.attribute(
                held.with(field::KIND, hold.kind.name()).with(field::HELD, hold.target.as_str()),
            ))?;
        match approvals.open.get_mut(hold) {
            Some((known, _)) => known.requests = known.requests.saturating_add(1),
            None => {
                let rule = decision.rule.clone().unwrap_or_default();
                let question = Question { hold: hold.clone(), rule, facts, requests: 1, is_repeat: false };
                self.state.shared.tell(FromBroker::Asked(self.id.clone(), question.clone()));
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
