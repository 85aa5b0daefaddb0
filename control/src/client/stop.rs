//! The commands `stop` and `resume`, for every instance of a state folder.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Error, Result};
use outgate_trace::{LogError, Role, SandboxId};
use serde::{Deserialize, Serialize};

use super::rpc::{ControlCommand, ControlRequest};
use crate::database::listing::has_labels;
use crate::database::now;
use crate::{Actor, Database, Filter, Instance, Kind, Record, SandboxStatus, State};

/// A stop by label, or of all, also freezes the artifacts of sandboxes that ended this recently.
const RECENT: Duration = Duration::from_secs(24 * 3600);

/// The sandboxes that a `stop` or a `resume` applies to.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Selection {
    One(SandboxId),
    /// Those that have all of these.
    Labelled(BTreeMap<String, String>),
    All,
}

/// The sandboxes that were stopped or resumed, and whatever went wrong with others.
#[derive(Default)]
pub struct Switched {
    /// By ID: whether it was running.
    pub sandboxes: BTreeMap<String, bool>,
    pub failures: Vec<Error>,
}

impl Selection {
    pub(crate) fn has(&self, id: &str, labels: &BTreeMap<String, String>) -> bool {
        match self {
            Self::One(one) => one.as_str() == id,
            Self::Labelled(wanted) => has_labels(labels, wanted.iter()),
            Self::All => true,
        }
    }
}

/// Cuts the selected sandboxes off, and returns once no stream of theirs is open.
pub fn stop(state: &State, which: &Selection, by: &Actor) -> Switched {
    set_stopped(state, which, true, by)
}

/// Gives the selected sandboxes their network back.
pub fn resume(state: &State, which: &Selection, by: &Actor) -> Switched {
    set_stopped(state, which, false, by)
}

/// The running sandboxes are reached without the database.
fn set_stopped(state: &State, which: &Selection, stops: bool, by: &Actor) -> Switched {
    let mut switched = Switched::default();
    let task = if stops { ControlCommand::Stop } else { ControlCommand::Resume };
    let order = ControlRequest::new(task(which.clone()), by);
    let tell_all = |switched: &mut Switched, if_silent: Option<&mut dyn FnMut(&str)>| {
        for reply in order.rpc_call().to_each_or::<Vec<SandboxId>>(state, &Instance::names(state), if_silent)
        {
            match reply {
                Ok(ids) => switched.sandboxes.extend(ids.iter().map(|id| (id.to_string(), true))),
                Err(error) => switched.failures.push(error),
            }
        }
    };
    let mut marked_early = Vec::new();
    let mut stop_directly = |instance: &str| {
        marked_early.extend(
            stop_without_control(state, instance, which)
                .or_log("could not stop without control")
                .unwrap_or_default(),
        )
    };
    tell_all(&mut switched, stops.then_some(&mut stop_directly));
    match switch_the_rest(state, which, by, stops, &marked_early, &mut switched) {
        // One of them may have started since, just too early to see its file.
        Ok(true) if switched.failures.is_empty() => tell_all(&mut switched, None),
        Ok(_) => {}
        Err(error) => {
            switched.failures.push(error.context("sandboxes that are not running were left as they were"))
        }
    }
    switched
}

/// Those of the selection that a stop, or a resume, is to look at.
fn candidates(database: &Database, which: &Selection, stops: bool) -> Result<Vec<Record>> {
    let state = &database.state;
    let mut records = match which {
        Selection::One(id) => Vec::from_iter(database.find(id)?),
        _ if !stops => {
            let stopped =
                state.stopped_sandboxes().into_iter().filter_map(|id| database.find(&id).transpose());
            stopped.collect::<Result<_>>()?
        }
        Selection::Labelled(labels) => recent(database, labels.clone().into_iter().collect())?,
        Selection::All => recent(database, Vec::new())?,
    };
    records.retain(|record| record.kind != Kind::Appliance.name() && which.has(&record.id, &record.labels));
    Ok(records)
}

/// Those that may run again, and those that ended recently and whose retention has not passed.
fn recent(database: &Database, labels: Vec<(String, String)>) -> Result<Vec<Record>> {
    let since = SystemTime::now() - RECENT;
    let last_event = |record: &Record| {
        database
            .state
            .evidence()
            .file(Role::Control, &record.id.parse().ok()?)
            .metadata()
            .ok()?
            .modified()
            .ok()
    };
    // A `run` that was killed has no end on record, and never goes on.
    let died_long_ago = |record: &Record| {
        record.status == SandboxStatus::Abandoned
            && [Kind::Run.name(), Kind::Attach.name()].contains(&record.kind.as_str())
            && last_event(record).is_some_and(|time| time < since)
    };
    let is_past_retention = |record: &Record| {
        record.purged.is_some() || record.purge_after.as_ref().is_some_and(|time| *time <= now())
    };
    let mut records = database.list(&Filter { labels, status: None, ended_since: Some(since) })?;
    records.retain(|record| !died_long_ago(record) && !is_past_retention(record));
    Ok(records)
}

/// Has the instance's brokers cut its sandboxes off, and writes their files for its next `control`. Returns their IDs.
fn stop_without_control(state: &State, instance: &str, which: &Selection) -> Result<Vec<SandboxId>> {
    let Some(database) = Database::existing(state)? else { return Ok(Vec::new()) };
    let records = candidates(&database, which, true)?;
    let its_own = records.iter().filter(|record| record.instance.as_deref() == Some(instance));
    let ids = Vec::from_iter(its_own.filter_map(|record| record.id.parse().ok()));
    crate::stop_pipe::send(state, instance, &ids);
    state.set_stopped(&ids, true)?;
    Ok(ids)
}

/// Returns whether there were any.
fn switch_the_rest(
    state: &State,
    which: &Selection,
    by: &Actor,
    stops: bool,
    marked_early: &[SandboxId],
    switched: &mut Switched,
) -> Result<bool> {
    let Some(database) = Database::existing(state)? else { return Ok(false) };
    let records = candidates(&database, which, stops)?;
    let running: BTreeSet<_> = switched.sandboxes.keys().cloned().collect();
    let mut marked = Vec::new();
    for record in records.iter().filter(|record| !running.contains(&record.id)) {
        let id: SandboxId = record.id.parse().map_err(Error::msg)?;
        if state.is_stopped(&id) != stops || matches!(which, Selection::One(_)) || marked_early.contains(&id)
        {
            if record.status == SandboxStatus::Open && !switched.failures.is_empty() {
                // A resume that failed must not take effect at the next restart.
                if stops {
                    switched.failures.push(anyhow::anyhow!(
                        "{id} is marked as stopped, but its instance has not confirmed the cut"
                    ));
                    marked.push(id);
                }
                continue;
            }
            marked.push(id);
            switched.sandboxes.insert(record.id.clone(), false);
        }
    }
    if !marked.is_empty() {
        let were_stopped = Vec::from_iter(marked.iter().filter(|id| !stops && state.is_stopped(id)).cloned());
        let undo = |_: &_| {
            switched.sandboxes.retain(|id, _| running.contains(id));
            state.set_stopped(&were_stopped, true).or_warn("a restart would lift a stop");
        };
        state.set_stopped(&marked, stops).inspect_err(undo).context("could not mark them")?;
    }
    // A running sandbox's trace has this too, and a stop holds without it.
    database
        .record_stop_or_resume(switched.sandboxes.keys(), stops, by)
        .or_log("control.db has no row of this");
    Ok(switched.sandboxes.len() > running.len())
}
