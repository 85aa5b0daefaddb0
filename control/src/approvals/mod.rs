//! What an operator can say about something that is held.

mod record;

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail};
use outgate_policy::{GlassScope, HoldKind};
use outgate_trace::{SandboxId, Status, timestamp};
use serde::{Deserialize, Serialize};

pub(crate) use self::record::GrantTerms;
pub use self::record::{Approval, ApprovalStatus};
use crate::error::Conflict;
use crate::orders::{Order, Task};
use crate::registry::now;
use crate::{
    BadInput, Catalogue, Decider, DecisionLog, Depth, Exit, Record, Registry, Released, SignedDecision,
    Standing, State,
};

const USUAL_LIFETIME: Duration = Duration::from_secs(3600);
const MAX_LIFETIME: Duration = Duration::from_secs(30 * 24 * 3600);
const MAX_GLASS_LIFETIME: Duration = Duration::from_secs(3600);

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub enum Ruling {
    Approve { ttl: Option<Duration>, uses: Option<u32> },
    Deny,
    Revoke,
}

impl Approval {
    /// What it becomes. To approve what was refused makes a new grant, whose uses are counted afresh.
    pub(crate) fn ruled(&self, ruling: Ruling, by: &Decider) -> Result<Self> {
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
        match (ruling, self.status) {
            (Ruling::Approve { ttl, uses }, status) if status == ApprovalStatus::Pending || was_refused => {
                ruled.id = if was_refused { Self::new_id()? } else { ruled.id };
                (ruled.status, ruled.expires) =
                    (ApprovalStatus::Approved, until(ttl.unwrap_or(USUAL_LIFETIME)));
                ruled.uses = uses.or(Some(self.kind.usual_uses()));
            }
            (Ruling::Deny, ApprovalStatus::Pending) => {
                (ruled.status, ruled.expires) = (ApprovalStatus::Denied, until(USUAL_LIFETIME));
            }
            (Ruling::Revoke, ApprovalStatus::Approved) if self.kind != HoldKind::Release => {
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
    Registry::existing(state)?.ok_or_else(none)?.approval(id)
}

/// Returns once it is in force, and any stream that it cuts has ended.
pub fn rule_on(state: &State, id: &str, ruling: Ruling, by: &Decider) -> Result<Approval> {
    if let Ruling::Approve { ttl, uses } = ruling
        && (ttl.is_some_and(|ttl| ttl > MAX_LIFETIME) || uses == Some(0))
    {
        bail!(BadInput("a grant is for at least one use, and for up to 30 days".to_owned()));
    }
    let (approval, registry) = (find_approval(state, id)?, Registry::open(state)?);
    let (ruled, record) = (approval.ruled(ruling, by)?, Registry::require(state, &approval.sandbox)?);
    let is_release = approval.kind == HoldKind::Release;
    if !is_release && (record.status == Standing::Open || ruled.status == ApprovalStatus::Approved) {
        let task = match ruling {
            Ruling::Revoke => Task::Revoke(Box::new(ruled)),
            Ruling::Approve { .. } | Ruling::Deny => Task::Rule(id.to_owned(), ruling),
        };
        return Order::new(task, by).give(state, record.owner()?);
    }
    if is_release && ruled.status == ApprovalStatus::Approved {
        release(state, &approval, &record, by)?;
    }
    let recorded = Approval { facts: ruled.recorded_facts(), ..ruled.clone() };
    let answer = SignedDecision::Answer { approval: Box::new(recorded) };
    DecisionLog::open(&registry, &approval.sandbox)?.record(&registry, &answer)?;
    registry.durably(|| registry.store_approval(&ruled))?;
    if record.status == Standing::Open {
        let noted = Order::new(Task::NoteAnswers(approval.sandbox), by).give::<()>(state, record.owner()?);
        noted
            .err()
            .inspect(|error| crate::log(format_args!("that holds, but is not in the trace: {error:#}")));
    }
    Ok(ruled)
}

/// Under the policy that the upload came under, with the destination's credentials as this process finds them.
fn release(state: &State, approval: &Approval, record: &Record, by: &Decider) -> Result<()> {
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
    let outlet = terms.policy.artifacts.outlet(fact("destination")).map_err(BadInput)?;
    let secrets = crate::read_secrets(&crate::credentials_of_outlet(&terms.policy, outlet), &terms.folder)?;
    let mut exit =
        Exit::named(&terms, outlet, &crate::survey(&terms.policy, &terms.folder, Vec::new())?, &secrets)?;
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
    by: &Decider,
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
    let question = outgate_brokers::link::Question {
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
    Order::new(Task::BreakGlass(Box::new(glass)), by).give(state, Registry::require(state, id)?.owner()?)
}
