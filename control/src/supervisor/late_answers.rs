//! Applies the signed answers to approvals that were given while `control` wasn't taking them. They count only as far as they are signed.

use anyhow::Result;
use outgate_policy::HoldKind;
use outgate_trace::SandboxId;

use super::history::History;
use crate::{Actor, Approval, ApprovalStatus, Database, DecisionLog, SignedDecision};

/// Those in the sandbox's signed decisions, the oldest first.
pub(super) fn signed_answers(database: &Database, id: &SandboxId) -> Result<Vec<Approval>> {
    let decisions = DecisionLog::open(database, id)?.read_whole(database)?;
    let answer = |what| match what {
        SignedDecision::Answer { approval } => Some(*approval),
        _ => None,
    };
    Ok(decisions.into_iter().filter_map(|decided| answer(decided.what)).collect())
}

/// Makes a row say what the signatures do. Returns whether it then has an answer that the trace should get.
pub(super) fn reconcile(row: &mut Approval, history: &History, signed: &[Approval]) -> bool {
    let late =
        signed.iter().rfind(|answer| answer.id == row.id).map(|answer| (answer.status, answer.actor()));
    let is_upheld = history.granted.get(&row.id).is_some_and(|terms| terms.are_those_of(row));
    let (status, by) = match history.withdrawn.get(&row.id).cloned().or(late) {
        Some(answer) => answer,
        None if matches!(row.status, ApprovalStatus::Pending | ApprovalStatus::Unanswered) => return false,
        None if row.is_grant() && is_upheld => return false,
        // An earlier release kept such answers as rows alone.
        None if !row.is_grant() && !history.has_signed_decisions => return true,
        // It is left as it is, for verification to find.
        None if row.kind == HoldKind::Release => return false,
        // The trace lost it in a power cut, or never had it.
        None => {
            let status = if row.is_grant() { ApprovalStatus::Revoked } else { row.status };
            let note = Some("no signature upholds the answer that control.db had".to_owned());
            (status, Actor { operator: "outgate".to_owned(), note })
        }
    };
    row.status = status;
    row.operator = Some(by.operator);
    row.note = by.note;
    true
}
