//! Switches a sandbox to other rules, and deals with the processes that would go on under them.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use outgate_fence::SandboxProcess;
use outgate_link::SandboxRules;
use outgate_trace::{Detail, EventKind, Role, SandboxId, field};
use serde::{Deserialize, Serialize};

use super::reload::LauncherRequest;
use super::rpc::{ControlCommand, ControlRequest};
use crate::database::sandboxes::LEASED;
use crate::{Actor, BadInput, Database, State};

/// How many processes an event names.
const MAX_RECORDED: usize = 100;

/// A switch, as `control` is told it.
#[derive(Clone, Serialize, Deserialize)]
pub struct ProfileSwitch {
    pub rules: SandboxRules,
    /// Further fields of its event.
    pub(crate) detail: Detail,
}

/// What a switch found.
#[derive(Default)]
pub struct SwitchOutcome {
    /// The sandbox's processes that go on under the new rules.
    pub running: Vec<SandboxProcess>,
    pub killed: Vec<SandboxProcess>,
    /// What else the operator should know.
    pub notes: Vec<String>,
}

/// Returns once the streams that the new rules don't uphold have been cut.
///
/// With `kill_since`, and rules that may be wider, the processes that began after that step was first marked are killed first.
pub fn switch_profile(
    state: &State,
    id: &SandboxId,
    rules: SandboxRules,
    kill_since: Option<&str>,
    by: &Actor,
) -> Result<SwitchOutcome> {
    let record = Database::require(state, id)?;
    let owner = record.owner()?;
    let mut outcome = SwitchOutcome::default();
    if let Some(step) = kill_since {
        let since = uptime_at(state, id, step)?;
        if ControlRequest::anonymous(ControlCommand::IsWider(id.clone(), rules.clone())).give(state, owner)? {
            outcome.killed = kill(state, id, since)?;
        }
    }
    // One that is paused dies only when it is woken.
    let is_killed = |process: &SandboxProcess| outcome.killed.iter().any(|killed| killed.pid == process.pid);
    outcome.running =
        Vec::from_iter(processes_of(state, id)?.into_iter().flatten().filter(|process| !is_killed(process)));

    let mut detail = Detail::default();
    for (key, processes) in [(field::RUNNING, &outcome.running), (field::KILLED, &outcome.killed)] {
        if !processes.is_empty() {
            detail.set(key, Vec::from_iter(processes.iter().take(MAX_RECORDED).map(describe_process)));
        }
    }
    let switch = ProfileSwitch { rules, detail };
    match record.kind == LEASED {
        true => ControlRequest::new(ControlCommand::Switch(id.clone(), switch), by).give(state, owner)?,
        // Only its own profile's pins and credentials have been read so far.
        false => {
            outcome.notes = LauncherRequest::Switch(switch, by.clone()).rpc_call().to_one(state, owner)?
        }
    }
    Ok(outcome)
}

pub fn describe_process(process: &SandboxProcess) -> String {
    format!("{} ({})", process.name, process.pid)
}

/// The processes of an open sandbox. `None` unless `run` or `attach` serves it, since only they know its namespace.
pub fn processes_of(state: &State, id: &SandboxId) -> Result<Option<Vec<SandboxProcess>>> {
    Ok(namespace_of(state, id)?.map(outgate_fence::processes_in).transpose()?)
}

fn namespace_of(state: &State, id: &SandboxId) -> Result<Option<u64>> {
    // A trace that can't be read must not keep tighter rules out.
    let opening = state.evidence().events(id, &[Role::Control])?.next().and_then(Result::ok);
    Ok(opening.and_then(|event| event.get(field::NAMESPACE)))
}

fn uptime_at(state: &State, id: &SandboxId, step: &str) -> Result<Duration> {
    for event in state.evidence().events(id, &[Role::Control])? {
        let event = event?;
        let uptime = event
            .get(field::UPTIME_MS)
            .filter(|_| event.kind() == EventKind::SandboxMark && event.target == step);
        if let Some(milliseconds) = uptime {
            return Ok(Duration::from_millis(milliseconds));
        }
    }
    bail!(BadInput(format!("{id} has no step {step:?}; name one that `sandbox mark` has begun")))
}

fn kill(state: &State, id: &SandboxId, since: Duration) -> Result<Vec<SandboxProcess>> {
    let can_be_seen =
        |namespace: &u64| outgate_fence::processes_in(*namespace).is_ok_and(|found| !found.is_empty());
    let Some(namespace) = namespace_of(state, id)?.filter(can_be_seen) else {
        bail!(BadInput(format!(
            "the processes of {id} can't be seen from here, so it was not switched; \
             this takes a sandbox of `run` or `attach`, and the user who started that"
        )));
    };
    outgate_fence::kill_processes_since(namespace, since)
        .with_context(|| format!("the processes of {id} could not be killed, so it was not switched"))
}
