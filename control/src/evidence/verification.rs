//! Verifies a sandbox's evidence in its state folder: the signed files, and the rows and artifacts beside them.
//!
//! Only a signature can make a trace count as whole. A row can only add a problem.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use anyhow::Result;
use outgate_trace::{
    DecisionChain, Document, Event, EventKind, Expected, Field, Problem, PublicKey, Role, SandboxId, Status,
    Text, Verification, field, is_recorded_as, random_hex, shorten,
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::receipt::Receipt;
use crate::client::rpc::{ControlCommand, ControlRequest, RpcCall};
use crate::supervisor::GRANT_EVENTS;
use crate::{Approval, ApprovalStatus, Catalogue, Database, Record, SandboxStatus, SignedDecision, State};

/// In `sandbox.open`. From 2 on, every decision about the sandbox is signed, and unsigned rows count for nothing.
pub(crate) const EVIDENCE_VERSION: u64 = 2;
/// How long a command that only reads the evidence waits to hear that a sandbox is open.
const BRIEF_WAIT: Duration = Duration::from_secs(1);

/// How much of a sandbox's evidence is verified.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Depth {
    /// The trace, the receipt and the decisions.
    Signed,
    /// Those, the database's rows about the sandbox, and each artifact's bytes.
    Everything,
}

/// A running `control`'s signed word that a sandbox is open.
#[derive(Serialize, Deserialize)]
pub(crate) struct Attestation {
    pub(crate) sandbox: SandboxId,
    /// Chosen by the one who asks, so that an old answer is of no use.
    pub(crate) nonce: String,
    pub(crate) checkpoints: u64,
    pub(crate) loss: Option<String>,
}

/// What the trace says that the database repeats.
#[derive(Default)]
struct TraceFacts {
    labels: Option<BTreeMap<String, String>>,
    profile: String,
    has_signed_decisions: bool,
    /// By the grant's ID.
    answers: HashMap<String, SignedAnswer>,
}

struct SignedAnswer {
    status: String,
    kind: String,
    target: String,
    operator: Option<String>,
    note: Option<String>,
}

impl SignedAnswer {
    /// Whether this is what an event has for `row`.
    fn records(&self, row: &Self) -> bool {
        let matches = |text: &Option<String>, signed: &Option<String>| match (text, signed) {
            (Some(text), Some(signed)) => is_recorded_as(text, signed),
            _ => text == signed,
        };
        self.status == row.status
            && self.kind == row.kind
            && is_recorded_as(&row.target, &self.target)
            && matches(&row.operator, &self.operator)
            && matches(&row.note, &self.note)
    }
}

impl From<&Approval> for SignedAnswer {
    fn from(row: &Approval) -> Self {
        let status =
            if row.status == ApprovalStatus::Expired { ApprovalStatus::Approved } else { row.status };
        Self {
            status: status.name(),
            kind: row.kind.name().to_owned(),
            target: row.target.clone(),
            operator: row.operator.clone(),
            note: row.note.clone().map(shorten),
        }
    }
}

/// `record` is `None` for evidence that was copied here without its database.
pub fn verify(
    state: &State,
    id: &SandboxId,
    record: Option<&Record>,
    key: &PublicKey,
    depth: Depth,
) -> Result<Verification> {
    let found = verify_once(state, id, record, key, depth)?;
    // It may have been resumed, or paused, since its record was read.
    if let Some(before) = record
        && !found.status.is_whole()
        && let Some(now) = Database::look_up(state, id)?
        && now.status != before.status
    {
        return verify_once(state, id, Some(&now), key, depth);
    }
    Ok(found)
}

fn verify_once(
    state: &State,
    id: &SandboxId,
    record: Option<&Record>,
    key: &PublicKey,
    depth: Depth,
) -> Result<Verification> {
    let evidence = state.evidence();
    let attested = record.and_then(|record| attestation(state, id, record.owner().ok()?, key, depth));
    let expected = match record.map(|record| record.status) {
        _ if attested.is_some() => Expected::Running,
        Some(SandboxStatus::Open | SandboxStatus::Abandoned) => Expected::Abandoned,
        Some(SandboxStatus::Closed | SandboxStatus::Paused) | None => Expected::Sealed,
    };
    let mut repeated = TraceFacts::default();
    let mut found = evidence.verify_reading(id, key, expected, |event| repeated.add(event));
    if let Some(Attestation { checkpoints, loss, .. }) = attested {
        let heads = evidence.heads_file(id);
        if found.checkpoints < checkpoints {
            let what = format!("{checkpoints} checkpoints were signed: the tail was cut off");
            found.add(Problem::new(&heads, found.checkpoints + 1, what));
        }
        if let Some(why) = loss.filter(|_| found.status != Status::Altered) {
            found.add(Problem::new(&heads, 0, format!("evidence was lost: {why}")));
        }
    }
    let Some(record) = record else { return Ok(found) };
    if record.status == SandboxStatus::Closed && found.paused {
        let what = "the sandbox was closed, but this ends with a pause: the tail was cut off";
        found.add(Problem::new(&evidence.heads_file(id), found.checkpoints + 1, what));
    }

    let database = Database::open(state)?;
    match database.read_decisions(id, &mut DecisionChain::new(&evidence, id, key))? {
        Ok(decisions) => decisions.into_iter().for_each(|decided| repeated.add_late(decided.what)),
        Err(problem) => found.add(problem),
    }
    if depth == Depth::Everything && found.status != Status::Altered {
        // While the sandbox runs, a row is written a moment before or after its event.
        let mut differences = Vec::from_iter(repeated.check_labels(record));
        let has_ended = matches!(record.status, SandboxStatus::Closed | SandboxStatus::Paused);
        if found.status == Status::Sealed && repeated.has_signed_decisions && has_ended {
            differences.extend(
                (record.profile != repeated.profile)
                    .then(|| "its profile for the sandbox differs from the signed one".to_owned()),
            );
            differences.extend(repeated.check_answers(&database, id));
        }
        if found.status == Status::Sealed && !is_indexed_truly(state, &database, id).unwrap_or(false) {
            differences.push("its totals for the sandbox differ from those of the trace".to_owned());
        }
        for what in differences {
            found.add(Problem::new(&state.database(), 0, what));
        }
        match Catalogue::open(state, id).and_then(|mut catalogue| catalogue.check_files()) {
            Ok(problems) => problems.into_iter().for_each(|problem| found.add(problem)),
            Err(error) => found.add(Problem::new(&state.database(), 0, format!("{error:#}"))),
        }
    }
    Ok(found)
}

fn is_indexed_truly(state: &State, database: &Database, id: &SandboxId) -> Result<bool> {
    let Some(indexed) = database.totals_of(id.as_str())? else { return Ok(true) };
    database.has_totals(&indexed, &Receipt::as_of_now(state, id, None)?.totals)
}

/// `None` unless the holder of the sandbox's key says, now, that it is open.
fn attestation(
    state: &State,
    id: &SandboxId,
    instance: &str,
    key: &PublicKey,
    depth: Depth,
) -> Option<Attestation> {
    let nonce = random_hex(16).ok()?;
    let order = ControlRequest::anonymous(ControlCommand::Attest(id.clone(), nonce.clone()));
    let rpc_call = match depth {
        Depth::Signed => RpcCall { to_reach: BRIEF_WAIT, timeout: BRIEF_WAIT, ..order.rpc_call() },
        Depth::Everything => order.rpc_call(),
    };
    let signed: String = rpc_call.to_one(state, instance).ok()?;
    let attested: Attestation = Document::Attestation.open(signed.as_bytes(), key).ok()?;
    (attested.nonce == nonce && attested.sandbox == *id).then_some(attested)
}

/// Whether the event opens a sandbox whose decisions are all signed.
pub(crate) fn has_signed_decisions(event: &Event) -> bool {
    event.kind() == EventKind::SandboxOpen
        && event.get(field::EVIDENCE).is_some_and(|version| version >= EVIDENCE_VERSION)
}

impl TraceFacts {
    fn add(&mut self, event: &Event) {
        if event.broker != Role::Control {
            return;
        }
        self.profile.clone_from(&event.profile);
        if event.kind() == EventKind::SandboxOpen {
            self.labels = event.get(field::LABELS);
            self.has_signed_decisions = has_signed_decisions(event);
        }
        let answer = GRANT_EVENTS.iter().find(|(name, status)| *name == event.kind() && *status != "expired");
        if let Some(((_, status), grant)) = answer.zip(event.get(field::GRANT)) {
            let text = |key: Field<Text>| event.get(key).map(str::to_owned);
            let answer = SignedAnswer {
                status: (*status).to_owned(),
                kind: event.reason.clone(),
                target: event.target.clone(),
                operator: text(field::OPERATOR),
                note: text(field::NOTE),
            };
            self.answers.insert(grant.to_owned(), answer);
        }
    }

    fn add_late(&mut self, decision: SignedDecision) {
        if let SignedDecision::Answer { approval } = decision {
            self.answers.insert(approval.id.clone(), SignedAnswer::from(&*approval));
        }
    }

    fn check_labels(&self, record: &Record) -> Option<String> {
        let has_them_all = |signed: &BTreeMap<String, String>| {
            let has =
                |(key, text): (&String, &String)| signed.get(key).is_some_and(|it| is_recorded_as(text, it));
            signed.len() == record.labels.len() && record.labels.iter().all(has)
        };
        let differs = self.labels.as_ref().is_some_and(|signed| !has_them_all(signed));
        differs.then(|| "its labels for the sandbox differ from the signed ones".to_owned())
    }

    fn check_answers(&mut self, database: &Database, id: &SandboxId) -> Vec<String> {
        let rows = match database.approvals(Some(id), true) {
            Ok(rows) => rows,
            Err(error) => return vec![format!("its approvals can't be read: {error}")],
        };
        let mut differing = Vec::new();
        for row in rows {
            let stored = SignedAnswer::from(&row);
            let is_true = match self.answers.remove(&row.id) {
                Some(signed) => signed.records(&stored),
                None => {
                    matches!(row.status, ApprovalStatus::Pending | ApprovalStatus::Unanswered)
                        && row.operator.is_none()
                }
            };
            if !is_true {
                differing.push(row.id);
            }
        }
        let ids = differing.iter().chain(self.answers.keys());
        ids.map(|id| format!("its record of the approval {id} differs from the signed one")).collect()
    }
}

/// The result of a verification, as commands and the API print it.
pub fn verification_json(id: Option<&SandboxId>, found: &Verification, key: &PublicKey) -> Value {
    json!({
        "sandbox": id,
        "ok": found.status.is_whole(),
        "status": found.status,
        "paused": found.paused,
        "events": found.events,
        "unsigned": found.unsigned,
        "decisions": found.decisions,
        "exchanges": found.exchanges,
        "removed_exchanges": found.removed_exchanges,
        "key": key.to_string(),
        "problems": found.problems,
    })
}
