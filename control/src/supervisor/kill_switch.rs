//! Delivers a stop or a revocation to the brokers without waiting for `control`'s loop.
//!
//! It shares one short lock with that loop, and under that lock nothing touches a disk, a database or a socket.

use std::collections::{BTreeMap, HashMap};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use anyhow::{Result, bail};
use outgate_link::{Grant, GrantStatus, SandboxSpec, Snapshot, ToBroker};
use outgate_trace::{Entry, Role, SandboxId};
use parking_lot::Mutex;

use super::broker_link::Link;
use super::stop_state::StopState;
use crate::Selection;
use crate::error::Incomplete;

/// The stops and grants of every running sandbox, and the links by which the brokers hear of a change.
#[derive(Clone, Default)]
pub(crate) struct KillSwitch(Arc<Mutex<Table>>);

#[derive(Default)]
struct Table {
    sandboxes: HashMap<SandboxId, Access>,
    /// The newest link to each broker, which may have been lost.
    links: BTreeMap<Role, Arc<Link>>,
    /// How many cuts there have been. Each has its number as a ticket.
    cuts: u64,
}

/// What can be withdrawn from one running sandbox.
struct Access {
    labels: BTreeMap<String, String>,
    stop: StopState,
    grants: Vec<Grant>,
}

/// A withdrawal that is on its way to the brokers.
pub(crate) struct PendingWithdrawal {
    ticket: u64,
    /// Each with whether it will answer.
    links: Vec<(Role, Arc<Link>, bool)>,
}

impl PendingWithdrawal {
    /// Returns once no stream that it cut is open.
    pub(crate) fn wait(self) -> Result<()> {
        let mut hung = None;
        for (role, link, will_answer) in self.links {
            if will_answer {
                link.await_cut(self.ticket);
            }
            hung = hung.or(link.is_hung().then_some(role));
        }
        match hung {
            Some(role) => bail!(Incomplete::hung(role)),
            None => Ok(()),
        }
    }
}

impl Table {
    fn tell_all(&self, message: ToBroker) {
        let message = Arc::new(message);
        for link in self.links.values() {
            link.send(message.clone(), Vec::new());
        }
    }

    fn cut(&mut self) -> PendingWithdrawal {
        self.cuts += 1;
        let ticket = self.cuts;
        let links =
            self.links.iter().map(|(role, link)| (*role, link.clone(), link.ask_to_confirm_cut(ticket)));
        PendingWithdrawal { ticket, links: links.collect() }
    }

    fn complete(&self, sandbox_spec: &mut SandboxSpec) {
        if let Some(access) = self.sandboxes.get(&sandbox_spec.id) {
            sandbox_spec.is_stopped = access.stop.is_stopped();
            sandbox_spec.grants.clone_from(&access.grants);
        }
    }
}

impl KillSwitch {
    /// Adds a sandbox, and sends `sandbox_specs` to the brokers in the same step, so that no stop falls in between.
    pub(crate) fn add(
        &self,
        id: &SandboxId,
        labels: &BTreeMap<String, String>,
        is_stopped: bool,
        grants: Vec<Grant>,
        sandbox_specs: Vec<(Role, SandboxSpec)>,
    ) {
        let mut table = self.0.lock();
        table
            .sandboxes
            .insert(id.clone(), Access { labels: labels.clone(), stop: StopState::new(is_stopped), grants });
        for (role, mut sandbox_spec) in sandbox_specs {
            table.complete(&mut sandbox_spec);
            if let Some(link) = table.links.get(&role) {
                link.send(ToBroker::Open(Box::new(sandbox_spec)), Vec::new());
            }
        }
    }

    pub(crate) fn remove(&self, id: &SandboxId) {
        self.0.lock().sandboxes.remove(id);
    }

    /// Sends a new broker its snapshot, with every stop and grant so far. It gets all later ones.
    pub(crate) fn brief(
        &self,
        role: Role,
        link: &Arc<Link>,
        mut snapshot: Snapshot,
        sockets: Vec<Arc<OwnedFd>>,
    ) {
        let mut table = self.0.lock();
        for sandbox_spec in snapshot.others.iter_mut().flatten().chain([&mut snapshot.own]) {
            table.complete(sandbox_spec);
        }
        link.send(ToBroker::Snapshot(Box::new(snapshot)), sockets);
        table.links.insert(role, link.clone());
    }

    pub(crate) fn select(&self, which: &Selection) -> Vec<SandboxId> {
        let sandboxes = &self.0.lock().sandboxes;
        match which {
            Selection::One(id) => Vec::from_iter(sandboxes.contains_key(id).then(|| id.clone())),
            _ => {
                let chosen = sandboxes.iter().filter(|(id, access)| which.has(id.as_str(), &access.labels));
                chosen.map(|(id, _)| id.clone()).collect()
            }
        }
    }

    pub(crate) fn stop(&self, ids: &[SandboxId], entry: &Entry) -> PendingWithdrawal {
        let mut table = self.0.lock();
        table.tell_all(ToBroker::Stop(ids.to_vec()));
        let cut = table.cut();
        for id in ids {
            if let Some(access) = table.sandboxes.get_mut(id) {
                access.stop.stop(cut.ticket, entry);
            }
        }
        cut
    }

    pub(crate) fn take_stop_to_record(&self, id: &SandboxId) -> Option<Entry> {
        self.0.lock().sandboxes.get_mut(id)?.stop.take_stop_to_record()
    }

    pub(crate) fn is_stop_recorded(&self, id: &SandboxId) -> bool {
        self.0.lock().sandboxes.get(id).is_some_and(|access| access.stop.is_stop_recorded())
    }

    /// Whether it is running here, and stopped.
    pub(crate) fn is_stopped(&self, id: &SandboxId) -> bool {
        self.0.lock().sandboxes.get(id).is_some_and(|access| access.stop.is_stopped())
    }

    /// Whether it is running here, and not stopped.
    pub(crate) fn is_served(&self, id: &SandboxId) -> bool {
        self.0.lock().sandboxes.get(id).is_some_and(|access| !access.stop.is_stopped())
    }

    /// A number that is below the ticket of every later stop.
    pub(crate) fn now(&self) -> u64 {
        self.0.lock().cuts
    }

    pub(crate) fn was_stopped_after(&self, id: &SandboxId, moment: u64) -> bool {
        self.0.lock().sandboxes.get(id).is_some_and(|access| access.stop.was_stopped_after(moment))
    }

    /// Lifts the stops that were made up to `moment`. A later one stays.
    pub(crate) fn resume(&self, ids: &[SandboxId], moment: u64) {
        let mut table = self.0.lock();
        let mut lifted = Vec::new();
        for id in ids {
            if table.sandboxes.get_mut(id).is_some_and(|access| access.stop.resume(moment)) {
                lifted.push(id.clone());
            }
        }
        table.tell_all(ToBroker::Resume(lifted));
    }

    pub(crate) fn grants(&self, id: &SandboxId) -> Vec<Grant> {
        self.0.lock().sandboxes.get(id).map(|access| access.grants.clone()).unwrap_or_default()
    }

    /// Changes a sandbox's grants, and tells the brokers.
    pub(crate) fn change_grants<T: Default>(
        &self,
        id: &SandboxId,
        change: impl FnOnce(&mut Vec<Grant>) -> T,
    ) -> T {
        let mut table = self.0.lock();
        let Some(access) = table.sandboxes.get_mut(id) else { return T::default() };
        let result = change(&mut access.grants);
        let message = ToBroker::Grants(id.clone(), access.grants.clone());
        table.tell_all(message);
        result
    }

    pub(crate) fn revoke(&self, id: &SandboxId, grant_id: &str) {
        self.change_grants(id, |grants| {
            for grant in grants.iter_mut().filter(|grant| grant.id == grant_id) {
                grant.answer = GrantStatus::Revoked;
            }
        });
    }
}
