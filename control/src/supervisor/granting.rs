//! Passes the brokers' approval requests to operators, and the operators' decisions back.

use std::time::SystemTime;

use anyhow::{Context, Result};
use outgate_link::{GrantStatus, Question};
use outgate_policy::HoldKind;
use outgate_trace::{Entry, EventKind, Outcome, SandboxId, field, reason, shorten};
use serde_json::{Value, json};

use super::Control;
use super::late_answers::signed_answers;
use super::operator::{answer, by_operator, value};
use crate::client::rpc::RpcClient;
use crate::database::now;
use crate::error::Incomplete;
use crate::{Actor, Approval, ApprovalDecision, ApprovalStatus, Database};

/// Each with the status that it leaves a grant in.
pub(crate) const GRANT_EVENTS: [(EventKind, &str); 5] = [
    (EventKind::GrantApprove, "approved"),
    (EventKind::GrantBreakGlass, "approved"),
    (EventKind::GrantDeny, "denied"),
    (EventKind::GrantRevoke, "revoked"),
    (EventKind::GrantExpire, "expired"),
];
const NOT_MADE: &str = "the grant could not be recorded, and was not made";

fn entry(event: EventKind, approval: &Approval) -> Entry {
    Entry { rule: approval.rule.clone(), ..Entry::new(event, &approval.target) }
        .reason(approval.kind.name())
        .with(field::GRANT, approval.id.as_str())
        .with(field::CREDENTIAL, approval.credential.clone())
        .with(field::EXPIRES, approval.expires.as_str())
        .with(field::USES, approval.uses)
}

/// An answer as the database's thread left it.
struct StoredDecision {
    before: Approval,
    after: Approval,
    /// Only a denial holds without being stored.
    stored: Result<()>,
}

/// Reads the question and stores its answer. The request is accepted once the database is ready to take that.
fn store_approval_decision(
    database: &Database,
    id: &str,
    approval_decision: ApprovalDecision,
    by: &Actor,
    caller: &RpcClient,
) -> Result<StoredDecision> {
    let mut accepted = None;
    let stored = database.durably(|| {
        database.together(|| {
            let before = database.approval(id)?;
            let after = before.ruled(approval_decision, by)?;
            caller.accept()?;
            let (before, after) = accepted.insert((before, after));
            database.store_approval(after)?;
            // To approve what was refused makes a new grant, which takes the refusal's place.
            if before.id != after.id {
                database.store_approval(&Approval { expires: now(), ..before.clone() })?;
            }
            Ok(())
        })
    });
    match accepted {
        Some((before, after)) => Ok(StoredDecision { before, after, stored }),
        None => Err(stored.err().context("the answer was not read")?),
    }
}

impl Control {
    pub(super) fn asked(&mut self, id: &SandboxId, question: Question) {
        let Some(managed) = self.sandboxes.get(id) else { return };
        let step = managed.chain.step().map(str::to_owned);
        let policy = self.current.policy();
        let asker = id.clone();
        let id = id.clone();
        let mut question = question;
        question.hold.target = shorten(question.hold.target);
        question.rule = shorten(question.rule);
        self.with_database(
            move |database| database.file_question(&asker, question, step, &policy),
            move |control, filed| match filed {
                Ok(Some(approval)) => {
                    let asked = entry(EventKind::GrantRequest, &approval)
                        .with(field::FACTS, approval.recorded_facts());
                    control.note(&id, Entry { outcome: Outcome::Hold, ..asked });
                    control.announce(EventKind::GrantRequest, &approval);
                }
                Ok(None) => {}
                Err(error) => {
                    tracing::warn!("a question of {id} could not be kept, so nobody is asked: {error:#}")
                }
            },
        );
    }

    pub(super) fn rule_on(
        &mut self,
        id: String,
        approval_decision: ApprovalDecision,
        by: Actor,
        caller: RpcClient,
    ) {
        let accepting = caller.clone();
        self.with_database(
            move |database| store_approval_decision(database, &id, approval_decision, &by, &accepting),
            move |control, ruled| match ruled {
                Ok(StoredDecision { before, after, stored }) if after.status == ApprovalStatus::Approved => {
                    match stored.context(NOT_MADE) {
                        Ok(()) => control.grant(EventKind::GrantApprove, after, Some(before), caller),
                        Err(error) => answer(Some(&caller), Err(error)),
                    }
                }
                Ok(StoredDecision { before, after, .. }) => match control.running(&after.sandbox) {
                    Ok(_) => {
                        control.put_in_force(&after, None);
                        control.withdrawn(EventKind::GrantDeny, after, caller);
                    }
                    Err(error) => control.undo_answer(after.id, Some(before), error, caller),
                },
                Err(error) => answer(Some(&caller), Err(error)),
            },
        );
    }

    /// The kill switch has cut its streams already.
    pub(super) fn revoked(&mut self, grant: Approval, caller: RpcClient) -> Result<()> {
        self.running(&grant.sandbox)?;
        self.withdrawn(EventKind::GrantRevoke, grant, caller);
        Ok(())
    }

    /// Records and stores a denial or a revocation that is in force.
    fn withdrawn(&mut self, event: EventKind, answered: Approval, caller: RpcClient) {
        self.settle(event, &answered);
        let row = answered.clone();
        self.store(
            move |database| database.durably(|| database.store_approval(&row)),
            move |control, stored| {
                let stored = stored.context(Incomplete::unstored("that holds"));
                control.confirm_withdrawal(value(stored.map(|()| answered)), caller);
            },
        );
    }

    pub(super) fn note_answers_later(&mut self, id: SandboxId, caller: RpcClient) -> Result<()> {
        self.running(&id)?;
        self.with_database(
            move |database| signed_answers(database, &id),
            move |control, all| {
                answer(Some(&caller), all.map(|all| control.note_answers(&all)).map(|()| Value::Null))
            },
        );
        Ok(())
    }

    /// For answers that didn't come through here: those to a release, and any given while the sandbox was paused.
    pub(super) fn note_answers(&mut self, all: &[Approval]) {
        for answered in all {
            let event = match answered.status {
                ApprovalStatus::Denied => EventKind::GrantDeny,
                ApprovalStatus::Revoked => EventKind::GrantRevoke,
                ApprovalStatus::Approved | ApprovalStatus::Expired if answered.kind == HoldKind::Release => {
                    EventKind::GrantApprove
                }
                _ => continue,
            };
            self.settle(event, answered);
        }
    }

    /// Records an answer after which there can be no other, unless the trace has it.
    fn settle(&mut self, event: EventKind, answered: &Approval) {
        let sandbox = &answered.sandbox;
        if self.sandboxes.get(sandbox).is_none_or(|managed| managed.history.settled.contains(&answered.id)) {
            return;
        }
        let by = answered.actor();
        self.note(
            sandbox,
            by_operator(entry(event, answered), &by).with(field::DECIDED, answered.decided.clone()),
        );
        if event == EventKind::GrantApprove {
            let fact = |key: &str| answered.facts.get(key).and_then(Value::as_str);
            let request = fact("artifact").map(str::to_owned);
            let released = Entry { request, ..Entry::new(EventKind::ArtifactRelease, &answered.target) }
                .reason(reason::RELEASED);
            let released =
                released.with(field::SHA256, fact("sha256")).with(field::DESTINATION, fact("destination"));
            self.note(sandbox, by_operator(released, &by));
        }
        self.announce(event, answered);
    }

    pub(super) fn break_glass(&mut self, mut glass: Approval, caller: RpcClient) -> Result<()> {
        let managed = self.running(&glass.sandbox)?;
        glass.step = managed.chain.step().map(str::to_owned);
        if managed.history.granted.contains_key(&glass.id) {
            return caller.accept().map(|()| self.confirm(value(Ok(glass)), caller));
        }
        let accepting = caller.clone();
        let store = move |database: &Database| {
            let change = || accepting.accept().and_then(|()| database.store_approval(&glass));
            database.durably(|| database.together(change)).context(NOT_MADE).map(|()| glass)
        };
        self.with_database(store, |control, stored| match stored {
            Ok(glass) => control.grant(EventKind::GrantBreakGlass, glass, None, caller),
            Err(error) => answer(Some(&caller), Err(error)),
        });
        Ok(())
    }

    /// Records a grant that has been stored, and puts it in force. If that fails, its row is as `before` again.
    fn grant(&mut self, event: EventKind, grant: Approval, before: Option<Approval>, caller: RpcClient) {
        let by = grant.actor();
        let recorded = self.running(&grant.sandbox).map(drop).and_then(|()| {
            self.record(&grant.sandbox, by_operator(entry(event, &grant), &by)).context(NOT_MADE)
        });
        if let Err(error) = recorded {
            return self.undo_answer(grant.id, before, error, caller);
        }
        if event == EventKind::GrantBreakGlass {
            tracing::warn!(
                "BREAK-GLASS: {} opened {} for {} until {}",
                by.operator,
                grant.target,
                grant.sandbox,
                grant.expires
            );
        }
        self.put_in_force(&grant, before.as_ref());
        self.announce(event, &grant);
        self.confirm(value(Ok(grant)), caller);
    }

    /// A restart drops an answer that the trace lacks, so it never holds even if this fails.
    fn undo_answer(&mut self, id: String, before: Option<Approval>, error: anyhow::Error, caller: RpcClient) {
        let undo = move |database: &Database| {
            database.forget_approval(&id)?;
            before.iter().try_for_each(|before| database.store_approval(before))
        };
        self.store(undo, move |_, _| answer(Some(&caller), Err(error)));
    }

    fn put_in_force(&mut self, approval: &Approval, replaced: Option<&Approval>) {
        self.kill_switch().change_grants(&approval.sandbox, |grants| {
            grants.retain(|grant| {
                grant.id != approval.id && replaced.is_none_or(|replaced| replaced.id != grant.id)
            });
            grants.extend(approval.grant());
        });
        self.schedule(&approval.sandbox);
    }

    /// The brokers end an expired grant's streams by their own clocks. This records it.
    pub(super) fn expire_grants(&mut self, id: &SandboxId, now: SystemTime) {
        if self.kill_switch().grants(id).iter().all(|grant| grant.expires > now) {
            return;
        }
        let expired = self
            .kill_switch()
            .change_grants(id, |grants| Vec::from_iter(grants.extract_if(.., |grant| grant.expires <= now)));
        for grant in expired.into_iter().filter(|grant| matches!(grant.answer, GrantStatus::Approved(_))) {
            let entry = Entry::new(EventKind::GrantExpire, grant.hold.target).reason(grant.hold.kind.name());
            self.note(id, entry.with(field::GRANT, grant.id));
        }
    }

    fn announce(&self, event: EventKind, approval: &Approval) {
        let labels = self.sandboxes.get(&approval.sandbox).map(|managed| &managed.labels);
        self.webhook.announce(
            &json!({ "type": event.name(), "timestamp": now(), "data": approval, "labels": labels }),
        );
    }
}
