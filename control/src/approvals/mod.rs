//! An operator's decisions on held requests and releases: approve, deny, revoke and break-glass.

mod record;

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail};
use outgate_policy::{GlassScope, HoldKind};
use outgate_trace::{SandboxId, Status, timestamp};
use serde::{Deserialize, Serialize};

pub(crate) use self::record::GrantTerms;
pub use self::record::{Approval, ApprovalStatus};
use crate::client::rpc::{ControlCommand, ControlRequest};
use crate::database::now;
use crate::error::Conflict;
use crate::{
    Actor, BadInput, Catalogue, Database, DecisionLog, Depth, Exit, Record, Released, SandboxStatus,
    SignedDecision, State,
};

const USUAL_LIFETIME: Duration = Duration::from_secs(3600);
const MAX_LIFETIME: Duration = Duration::from_secs(30 * 24 * 3600);
const MAX_GLASS_LIFETIME: Duration = Duration::from_secs(3600);

/// What an operator decides about an approval.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub enum ApprovalDecision {
    Approve {
        ttl: Option<Duration>,
        uses: Option<u32>,
    },
    /// With no limit on its uses, and for as long as a grant can last.
    ApproveForSandbox,
    Deny,
    Revoke,
}

impl Approval {
    /// What it becomes. To approve what was refused makes a new grant, whose uses are counted afresh.
    pub(crate) fn ruled(&self, approval_decision: ApprovalDecision, by: &Actor) -> Result<Self> {
        let until = |ttl: Duration| timestamp(SystemTime::now() + ttl);
        let mut ruled = Self {
            operator: Some(by.operator.clone()),
            note: by.note.clone(),
            decided: Some(now()),
            ..self.clone()
        };
        let was_refused = matches!(self.status, ApprovalStatus::Denied | ApprovalStatus::Revoked)
            && self.is_current()
            && self.kind != HoldKind::BreakGlass;
        match (approval_decision, self.status) {
            (ApprovalDecision::Approve { ttl, uses }, status)
                if status == ApprovalStatus::Pending || was_refused =>
            {
                ruled.id = if was_refused { Self::new_id()? } else { ruled.id };
                (ruled.status, ruled.expires) =
                    (ApprovalStatus::Approved, until(ttl.unwrap_or(USUAL_LIFETIME)));
                ruled.uses = uses.or(Some(self.kind.usual_uses()));
            }
            (ApprovalDecision::ApproveForSandbox, ApprovalStatus::Pending) => {
                ruled.status = ApprovalStatus::Approved;
                ruled.expires = until(MAX_LIFETIME);
            }
            (ApprovalDecision::Deny, ApprovalStatus::Pending) => {
                (ruled.status, ruled.expires) = (ApprovalStatus::Denied, until(USUAL_LIFETIME));
            }
            (ApprovalDecision::Revoke, ApprovalStatus::Approved) if self.kind != HoldKind::Release => {
                ruled.status = ApprovalStatus::Revoked
            }
            (_, status) => {
                let fix = match status {
                    _ if self.kind == HoldKind::Release => "`outgate artifacts` can release or reject it",
                    ApprovalStatus::Pending => "approve or deny it",
                    ApprovalStatus::Approved => "`outgate approvals revoke` takes it back",
                    _ if self.kind == HoldKind::BreakGlass => "`outgate break-glass` opens it anew",
                    _ => "the sandbox's next try asks again",
                };
                bail!(Conflict(format!("{} is {}; {fix}", self.id, status.name())));
            }
        }
        Ok(ruled)
    }
}

pub fn find_approval(state: &State, id: &str) -> Result<Approval> {
    let none =
        || BadInput(format!("there is no approval {id}, and no sandbox in {}", state.root().display()));
    Database::existing(state)?.ok_or_else(none)?.approval(id)
}

/// Returns once it is in force, and any stream that it cuts has ended.
pub fn rule_on(state: &State, id: &str, approval_decision: ApprovalDecision, by: &Actor) -> Result<Approval> {
    if let ApprovalDecision::Approve { ttl, uses } = approval_decision
        && (ttl.is_some_and(|ttl| ttl > MAX_LIFETIME) || uses == Some(0))
    {
        bail!(BadInput("a grant is for at least one use, and for up to 30 days".to_owned()));
    }
    let approval = find_approval(state, id)?;
    let database = Database::open(state)?;
    let ruled = approval.ruled(approval_decision, by)?;
    let record = Database::require(state, &approval.sandbox)?;
    let is_release = approval.kind == HoldKind::Release;
    if !is_release && (record.status == SandboxStatus::Open || ruled.status == ApprovalStatus::Approved) {
        let task = match approval_decision {
            ApprovalDecision::Revoke => ControlCommand::Revoke(Box::new(ruled)),
            ApprovalDecision::Approve { .. }
            | ApprovalDecision::ApproveForSandbox
            | ApprovalDecision::Deny => ControlCommand::Rule(id.to_owned(), approval_decision),
        };
        return ControlRequest::new(task, by).give(state, record.owner()?);
    }
    if is_release && ruled.status == ApprovalStatus::Approved {
        release(state, &approval, &record, by)?;
    }
    let recorded = Approval { facts: ruled.recorded_facts(), ..ruled.clone() };
    let answer = SignedDecision::Answer { approval: Box::new(recorded) };
    DecisionLog::open(&database, &approval.sandbox)?.record(&database, &answer)?;
    database.durably(|| database.store_approval(&ruled))?;
    if record.status == SandboxStatus::Open {
        let noted = ControlRequest::new(ControlCommand::NoteAnswers(approval.sandbox), by)
            .give::<()>(state, record.owner()?);
        noted.err().inspect(|error| tracing::warn!("that holds, but is not in the trace: {error:#}"));
    }
    Ok(ruled)
}

/// Under the policy that the upload came under, with the destination's credentials as this process finds them.
fn release(state: &State, approval: &Approval, record: &Record, by: &Actor) -> Result<()> {
    let id = &approval.sandbox;
    let key = record.public_key.parse().map_err(anyhow::Error::msg)?;
    if crate::verify(state, id, Some(record), &key, Depth::Signed)?.status == Status::Altered {
        bail!(Conflict(format!(
            "nothing was released: the trace doesn't verify; see `outgate trace verify {id}`"
        )));
    }
    let mut catalogue = Catalogue::open(state, &approval.sandbox)?;
    let fact = |key: &str| approval.facts.get(key).and_then(|value| value.as_str()).unwrap_or_default();
    let is_it =
        |item: &crate::Item| item.artifact.id == fact("artifact") && item.artifact.sha256 == fact("sha256");
    let mut item = catalogue.items()?.into_iter().find(is_it).context("the artifact is not in the trace")?;
    let terms = catalogue.terms(&item.artifact.policy)?;
    let release_destination =
        terms.policy.artifacts.release_destination(fact("destination")).map_err(BadInput)?;
    let secrets = crate::read_secrets(
        &crate::credentials_of_release_destination(&terms.policy, release_destination),
        &terms.policy,
        &terms.folder,
    )?;
    let mut exit = Exit::named(
        &terms,
        release_destination,
        &crate::survey(&terms.policy, &terms.folder, Vec::new())?,
        &secrets,
    )?;
    match catalogue.release(&mut item, &mut exit, by, false)? {
        Released::At(_) => Ok(()),
        Released::Withheld => {
            bail!(Conflict("it has since been rejected or purged, or is no longer clean".to_owned()))
        }
        Released::Frozen => bail!(Conflict(format!("{} is stopped; resume it first", approval.sandbox))),
        Released::Failed(why) => bail!("the release failed, and can be approved again: {why}"),
    }
}

/// `by.note` is the reason.
pub fn break_glass(
    state: &State,
    id: &SandboxId,
    scope: &GlassScope,
    ttl: Duration,
    by: &Actor,
) -> Result<Approval> {
    if by.note.as_deref().is_none_or(|reason| reason.trim().is_empty()) {
        bail!(BadInput(
            "breaking the glass needs a reason, which goes into the trace and the receipt".to_owned()
        ));
    }
    if ttl > MAX_GLASS_LIFETIME {
        bail!(BadInput(
            "the glass stays broken for an hour at most; for longer, change the policy".to_owned()
        ));
    }
    let question = outgate_link::Question {
        hold: outgate_policy::Hold::new(HoldKind::BreakGlass, scope.to_string()),
        rule: String::new(),
        facts: Default::default(),
        requests: 0,
        is_repeat: false,
    };
    let glass = Approval {
        status: ApprovalStatus::Approved,
        operator: Some(by.operator.clone()),
        note: by.note.clone(),
        decided: Some(now()),
        ..Approval::new(id, question, None, SystemTime::now() + ttl)?
    };
    ControlRequest::new(ControlCommand::BreakGlass(Box::new(glass)), by)
        .give(state, Database::require(state, id)?.owner()?)
}
