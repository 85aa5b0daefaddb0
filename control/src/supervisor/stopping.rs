//! Stops and resumes the sandboxes that are running here. A stop cuts first, and is stored and recorded afterwards.

use std::sync::mpsc::Sender;
use std::time::{Duration, SystemTime};

use anyhow::{Error, anyhow};
use outgate_net::ThreadPool;
use outgate_trace::{Entry, EventKind, LogError, SandboxId};

use super::background::on_loop;
use super::kill_switch::KillSwitch;
use super::operator::{by_operator, value};
use super::{Control, LoopEvent};
use crate::client::rpc::RpcClient;
use crate::error::Incomplete;
use crate::{Actor, Selection, State};

/// Two changes of a folder within this may leave it with the same time.
const CLOCK_GRAIN: Duration = Duration::from_secs(2);

/// What a stop needs. Any thread can use it.
#[derive(Clone)]
pub(super) struct Stopper {
    pub(super) switch: KillSwitch,
    state: State,
    loop_events: Sender<LoopEvent>,
    /// One thread, so that the files in `stops/` change in the order of the stops and resumes.
    pub(super) files: ThreadPool,
}

impl Stopper {
    pub(super) fn new(state: &State, loop_events: Sender<LoopEvent>) -> Self {
        Self { switch: KillSwitch::default(), state: state.clone(), loop_events, files: ThreadPool::new(1) }
    }

    pub(super) fn stop_selected(&self, which: &Selection, by: &Actor, caller: RpcClient) {
        // It holds even if the caller has gone.
        caller.accept().or_log("a stop goes ahead");
        match self.switch.select(which) {
            // A stop that is for other instances must not depend on this one's brokers.
            none if none.is_empty() => caller.answer(Ok(serde_json::json!([]))),
            ids => self.stop(ids, by_operator(Entry::new(EventKind::SandboxStop, ""), by), Some(caller)),
        }
    }

    fn stop(&self, ids: Vec<SandboxId>, entry: Entry, caller: Option<RpcClient>) {
        let cut = self.switch.stop(&ids, &entry);
        let Self { state, loop_events, .. } = self.clone();
        self.files.run(move || {
            // The file comes before the event, since a restart takes an event with no file for a resume.
            let marked = state.mark_stopped(&ids, true);
            let to_record = ids.clone();
            on_loop(&loop_events, move |control| to_record.iter().for_each(|id| control.record_stop(id)));
            let stored = marked.and(state.flush_stops()).map_err(|error| {
                Incomplete(format!("{} cut off, but only until a restart: {error}", named(&ids)))
            });
            on_loop(&loop_events, move |control| {
                control.waiters.run(move || {
                    let done = cut.wait().and(stored.map_err(Error::from)).map(|()| ids);
                    super::operator::answer(caller.as_ref(), value(done));
                });
            });
        });
    }
}

impl Control {
    pub(super) fn kill_switch(&self) -> &KillSwitch {
        &self.stopper.switch
    }

    /// Puts the sandbox's latest stop in its trace, unless that says already that it is stopped.
    pub(super) fn record_stop(&mut self, id: &SandboxId) {
        if let Some(entry) = self.kill_switch().take_stop_to_record(id) {
            self.note(id, Entry { target: id.to_string(), ..entry });
        }
    }

    pub(super) fn trip(&mut self, id: &SandboxId, rule: String) {
        let ids = self.kill_switch().select(&Selection::One(id.clone()));
        if !ids.is_empty() {
            let by = Actor { operator: "policy".to_owned(), note: None };
            let entry =
                by_operator(Entry::new(EventKind::SandboxStop, ""), &by).reason("tripwire").rule(&rule);
            self.stopper.stop(ids, entry, None);
            tracing::warn!("{id} was stopped by {rule}");
        }
    }

    /// For a `stop` whose request never arrived.
    pub(super) fn heed_stop_files(&mut self) {
        if !self.stopper.files.is_idle() {
            return;
        }
        let state = self.launch.state.clone();
        let seen = self.stops_seen;
        let read = move || {
            let changed = state.stops().metadata().and_then(|found| found.modified()).ok();
            (changed != seen).then(|| (changed, state.stopped_sandboxes()))
        };
        self.in_background(&self.stopper.files, read, |control, found| {
            let Some((changed, mut missed)) = found else { return };
            control.stops_seen = changed.filter(|time| *time + CLOCK_GRAIN < SystemTime::now());
            missed.retain(|id| control.kill_switch().is_served(id));
            if !missed.is_empty() {
                let by = Actor { operator: "unknown".to_owned(), note: None };
                control.stopper.stop(missed, by_operator(Entry::new(EventKind::SandboxStop, ""), &by), None);
            }
        });
    }

    /// It lets nothing out that isn't on record, and one that fails leaves the stop as it was.
    pub(super) fn resume_selected(&mut self, which: &Selection, by: Actor, caller: RpcClient) {
        let mut ids = self.kill_switch().select(which);
        if ids.is_empty() {
            return caller.answer(Ok(serde_json::json!([])));
        }
        let moment = self.kill_switch().now();
        let Stopper { switch, state, .. } = self.stopper.clone();
        let accepting = caller.clone();
        let remove_files = move || {
            accepting.accept()?;
            ids.retain(|id| !switch.was_stopped_after(id, moment));
            if let Err(error) = state.set_stopped(&ids, false) {
                ids.retain(|id| !switch.is_served(id));
                state.set_stopped(&ids, true).or_warn("a restart would lift a stop");
                return Err(still_stopped(&ids, &error));
            }
            Ok(ids)
        };
        self.in_background(&self.stopper.files, remove_files, move |control, removed| match removed {
            Ok(ids) => control.lift_stops(ids, moment, &by, caller),
            Err(error) => super::operator::answer(Some(&caller), Err(error)),
        });
    }

    fn lift_stops(&mut self, ids: Vec<SandboxId>, moment: u64, by: &Actor, caller: RpcClient) {
        let mut lifted = Vec::new();
        let mut kept = Vec::new();
        let mut failure = None;
        for id in ids {
            self.record_stop(&id);
            if self.kill_switch().was_stopped_after(&id, moment) {
                continue;
            }
            let was_stopped = self.kill_switch().is_stop_recorded(&id);
            let entry = by_operator(Entry::new(EventKind::SandboxUnstop, id.as_str()), by);
            match if was_stopped { self.record(&id, entry) } else { Ok(()) } {
                Ok(()) => lifted.push(id),
                Err(error) => {
                    failure = Some(error);
                    kept.push(id);
                }
            }
        }
        self.kill_switch().resume(&lifted, moment);
        let Some(error) = failure else { return self.confirm(value(Ok(lifted)), caller) };
        let state = self.launch.state.clone();
        let restore_files = move || {
            state.set_stopped(&kept, true).or_warn("a restart would lift a stop");
            still_stopped(&kept, &error)
        };
        self.in_background(&self.stopper.files, restore_files, |control, error| {
            control.confirm(Err(error), caller)
        });
    }
}

fn still_stopped(ids: &[SandboxId], error: &std::io::Error) -> Error {
    anyhow!("{} still stopped, since that could not be recorded: {error}", named(ids))
}

fn named(ids: &[SandboxId]) -> String {
    match ids {
        [one] => format!("{one} is"),
        many => format!("{} sandboxes are", many.len()),
    }
}
