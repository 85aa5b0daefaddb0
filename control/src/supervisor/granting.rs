//! Passes the brokers' approval requests to operators, and the operators' decisions back.

use std::time::SystemTime;

use anyhow::{Context, Result};
use outgate_brokers::link::{Answer, Question};
use outgate_policy::HoldKind;
use outgate_trace::{Entry, GLASS_EVENT, Outcome, SandboxId, shorten};
use serde_json::{Value, json};

use super::Control;
use super::late_answers::signed_answers;
use super::operator::{answer, by_operator, value};
use crate::artifacts::RELEASE_EVENT;
use crate::database::now;
use crate::error::Incomplete;
use crate::rpc::Caller;
use crate::{Actor, Approval, ApprovalDecision, ApprovalStatus, Database, log};

pub(super) const APPROVE_EVENT: &str = "grant.approve";
pub(super) const DENY_EVENT: &str = "grant.deny";
pub(super) const REVOKE_EVENT: &str = "grant.revoke";
const EXPIRE_EVENT: &str = "grant.expire";
const REQUEST_EVENT: &str = "grant.request";
/// Each with the status that it leaves a grant in.
pub(crate) const GRANT_EVENTS: [(&str, &str); 5] = [
    (APPROVE_EVENT, "approved"),
    (GLASS_EVENT, "approved"),
    (DENY_EVENT, "denied"),
    (REVOKE_EVENT, "revoked"),
    (EXPIRE_EVENT, "expired"),
];
const NOT_MADE: &str = "the grant could not be recorded, and was not made";

fn entry(event: &'static str, approval: &Approval) -> Entry {
    Entry { rule: approval.rule.clone(), ..Entry::new(event, &approval.target) }
        .reason(approval.kind.name())
        .with("grant", approval.id.as_str())
        .with("credential", approval.credential.clone())
        .with("expires", approval.expires.as_str())
        .with("uses", approval.uses)
}

/// An answer as the database's thread left it.
struct Ruled {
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
    caller: &Caller,
) -> Result<Ruled> {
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
        Some((before, after)) => Ok(Ruled { before, after, stored }),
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
                    let asked = entry(REQUEST_EVENT, &approval).with("facts", approval.recorded_facts());
                    control.note(&id, Entry { outcome: Outcome::Hold, ..asked });
                    control.announce(REQUEST_EVENT, &approval);
                }
                Ok(None) => {}
                Err(error) => {
                    log(format_args!("a question of {id} could not be kept, so nobody is asked: {error:#}"))
                }
            },
        );
    }

    pub(super) fn rule_on(
        &mut self,
        id: String,
        approval_decision: ApprovalDecision,
        by: Actor,
        caller: Caller,
    ) {
        let accepting = caller.clone();
        self.with_database(
            move |database| store_approval_decision(database, &id, approval_decision, &by, &accepting),
            move |control, ruled| match ruled {
                Ok(Ruled { before, after, stored }) if after.status == ApprovalStatus::Approved => {
                    match stored.context(NOT_MADE) {
                        Ok(()) => control.grant(APPROVE_EVENT, after, Some(before), caller),
                        Err(error) => answer(Some(&caller), Err(error)),
                    }
                }
                Ok(Ruled { before, after, .. }) => match control.running(&after.sandbox) {
                    Ok(_) => {
                        control.put_in_force(&after, None);
                        control.withdrawn(DENY_EVENT, after, caller);
                    }
                    Err(error) => control.undo_answer(after.id, Some(before), error, caller),
                },
                Err(error) => answer(Some(&caller), Err(error)),
            },
        );
    }

    /// The kill switch has cut its streams already.
    pub(super) fn revoked(&mut self, grant: Approval, caller: Caller) -> Result<()> {
        self.running(&grant.sandbox)?;
        self.withdrawn(REVOKE_EVENT, grant, caller);
        Ok(())
    }

    /// Records and stores a denial or a revocation that is in force.
    fn withdrawn(&mut self, event: &'static str, answered: Approval, caller: Caller) {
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

    pub(super) fn note_answers_later(&mut self, id: SandboxId, caller: Caller) -> Result<()> {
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
                ApprovalStatus::Denied => DENY_EVENT,
                ApprovalStatus::Revoked => REVOKE_EVENT,
                ApprovalStatus::Approved | ApprovalStatus::Expired if answered.kind == HoldKind::Release => {
                    APPROVE_EVENT
                }
                _ => continue,
            };
            self.settle(event, answered);
        }
    }

    /// Records an answer after which there can be no other, unless the trace has it.
    fn settle(&mut self, event: &'static str, answered: &Approval) {
        let sandbox = &answered.sandbox;
        if self.sandboxes.get(sandbox).is_none_or(|managed| managed.history.settled.contains(&answered.id)) {
            return;
        }
        let by = answered.actor();
        self.note(
            sandbox,
            by_operator(entry(event, answered), &by).with("decided", answered.decided.clone()),
        );
        if event == APPROVE_EVENT {
            let fact = |key: &str| answered.facts.get(key).cloned().unwrap_or_default();
            let request = fact("artifact").as_str().map(str::to_owned);
            let released =
                Entry { request, ..Entry::new(RELEASE_EVENT, &answered.target) }.reason("released");
            let released = released.with("sha256", fact("sha256")).with("destination", fact("destination"));
            self.note(sandbox, by_operator(released, &by));
        }
        self.announce(event, answered);
    }

    pub(super) fn break_glass(&mut self, mut glass: Approval, caller: Caller) -> Result<()> {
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
            Ok(glass) => control.grant(GLASS_EVENT, glass, None, caller),
            Err(error) => answer(Some(&caller), Err(error)),
        });
        Ok(())
    }

    /// Records a grant that has been stored, and puts it in force. If that fails, its row is as `before` again.
    fn grant(&mut self, event: &'static str, grant: Approval, before: Option<Approval>, caller: Caller) {
        let by = grant.actor();
        let recorded = self.running(&grant.sandbox).map(drop).and_then(|()| {
            self.record(&grant.sandbox, by_operator(entry(event, &grant), &by)).context(NOT_MADE)
        });
        if let Err(error) = recorded {
            return self.undo_answer(grant.id, before, error, caller);
        }
        if event == GLASS_EVENT {
            log(format_args!(
                "BREAK-GLASS: {} opened {} for {} until {}",
                by.operator, grant.target, grant.sandbox, grant.expires
            ));
        }
        self.put_in_force(&grant, before.as_ref());
        self.announce(event, &grant);
        self.confirm(value(Ok(grant)), caller);
    }

    /// A restart drops an answer that the trace lacks, so it never holds even if this fails.
    fn undo_answer(&mut self, id: String, before: Option<Approval>, error: anyhow::Error, caller: Caller) {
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
        for grant in expired.into_iter().filter(|grant| matches!(grant.answer, Answer::Approved(_))) {
            let entry = Entry::new(EXPIRE_EVENT, grant.hold.target).reason(grant.hold.kind.name());
            self.note(id, entry.with("grant", grant.id));
        }
    }

    fn announce(&self, event: &'static str, approval: &Approval) {
        let labels = self.sandboxes.get(&approval.sandbox).map(|managed| &managed.labels);
        self.webhook
            .announce(&json!({ "type": event, "timestamp": now(), "data": approval, "labels": labels }));
    }
}
