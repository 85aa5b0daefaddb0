//! Redeems claims, renews leases, and closes a sandbox whose lease has lapsed. A process outside the agent's reach renews that lease.

use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::time::SystemTime;

use anyhow::{Context, Result};
use outgate_link::{Liveness, ToBroker};
use outgate_trace::{Detail, Entry, EventKind, Role, SandboxId, field, is_sha256_hex};

use super::Control;
use super::broker_process::{Phase, for_role, shared};
use super::opening::Reservation;
use crate::error::Conflict;

impl Control {
    fn liveness(&self, id: &SandboxId) -> Option<&Liveness> {
        self.sandboxes
            .get(id)
            .filter(|managed| managed.closing.is_none())?
            .lease
            .as_ref()?
            .open_options
            .liveness
            .as_ref()
    }

    /// A claim that nobody has redeemed has no keeper yet, and only its lifetime bounds it.
    pub(super) fn renew_liveness(&mut self, id: &SandboxId) {
        let is_kept = !matches!(self.liveness(id), None | Some(Liveness::Claim { secret_sha256: None, .. }));
        let lapses = is_kept.then(|| SystemTime::now() + self.current.policy().limits.lease_timeout);
        if let Some(managed) = self.sandboxes.get_mut(id) {
            managed.lapses = lapses;
        }
        self.schedule(id);
    }

    pub(super) fn lapse_liveness(&mut self, id: &SandboxId, now: SystemTime) {
        if self
            .sandboxes
            .get_mut(id)
            .and_then(|managed| managed.lapses.take_if(|lapses| *lapses <= now))
            .is_none()
        {
            return;
        }
        // A keeper can't be heard through a broker that is away.
        match self.ending.is_none()
            && self.broker_processes.iter().all(|broker_process| broker_process.phase == Phase::Serving)
        {
            true => self.end_liveness(id, "lapsed"),
            false => self.renew_liveness(id),
        }
    }

    fn end_liveness(&mut self, id: &SandboxId, how: &str) {
        self.begin_closing(id, Detail::default().with(field::LEASE, how));
    }

    pub(super) fn kept(&mut self, id: &SandboxId, stays: bool) {
        match self.liveness(id) {
            Some(Liveness::Claim { .. }) if stays => self.renew_liveness(id),
            Some(Liveness::Claim { .. }) if self.ending.is_none() => self.end_liveness(id, "released"),
            _ => {}
        }
    }

    /// The keeper asks until it is held, so a failure here is tried again.
    pub(super) fn claimed(&mut self, id: &SandboxId, address: IpAddr, secret: String) {
        if matches!(self.liveness(id), Some(Liveness::Claim { secret_sha256: None, .. }))
            && self.ending.is_none()
            && !self.reserved.contains_key(id)
            && is_sha256_hex(&secret)
        {
            self.bind(id, address, secret)
                .err()
                .inspect(|error| tracing::warn!("the claim of {id} must wait: {error:#}"));
        }
    }

    fn bind(&mut self, id: &SandboxId, address: IpAddr, secret: String) -> Result<()> {
        // A pod has its address for life, so the one that had it before has died.
        if let Some(holder) =
            self.by_address.get(&address).filter(|holder| self.liveness(holder).is_some()).cloned()
        {
            self.end_liveness(&holder, "address-claimed");
        }
        self.check_free(&address)?;
        let managed = self.running(id)?;
        let mut open_options = managed.lease.as_ref().context("it has no lease")?.open_options.clone();
        let reservation = Reservation { profile: managed.profile.name.clone(), addresses: vec![address] };
        open_options.bind(address, secret.clone());
        self.record(id, Entry::new(EventKind::SandboxClaim, address.to_string()))?;
        self.reserved.insert(id.clone(), reservation);
        let claimed = id.clone();
        let id = id.clone();
        self.with_database(
            move |database| database.rebind(&claimed, &open_options).map(|()| open_options),
            move |control, stored| {
                control.reserved.remove(&id);
                match (stored, control.running(&id).ok().and_then(|managed| managed.lease.as_mut())) {
                    (Ok(open_options), Some(lease)) => {
                        lease.open_options = open_options;
                        control.by_address.insert(address, id.clone());
                        control.tell_all(ToBroker::Bind(id.clone(), address, secret));
                        control.renew_liveness(&id);
                    }
                    (Ok(_), None) => {}
                    (Err(error), _) => tracing::warn!("the claim of {id} must wait: {error:#}"),
                }
            },
        );
        Ok(())
    }

    /// The sockets come each time, since a `control` that has been restarted has none.
    pub(super) fn hold_attached(&mut self, id: &SandboxId, sockets: Vec<OwnedFd>) -> Result<()> {
        let Some(Liveness::Attach(steering)) = self.liveness(id) else {
            return Err(Conflict(format!("{id} has been closed")).into());
        };
        let mut sockets = shared(sockets).into_iter();
        let shares = steering.sockets.map(|kinds| sockets.by_ref().take(kinds.len()).collect());
        let managed = self.running(id)?;
        if managed.sockets.is_none() {
            managed.sockets = Some(shares);
            for role in Role::BROKERS {
                self.hand_over_sockets(id, role);
            }
        }
        self.renew_liveness(id);
        Ok(())
    }

    pub(super) fn hand_over_sockets(&self, id: &SandboxId, role: Role) {
        if let (Some(Liveness::Attach(steering)), Some(sockets)) =
            (self.liveness(id), self.sandboxes.get(id).and_then(|managed| managed.sockets.as_ref()))
        {
            let message = ToBroker::Listeners(id.clone(), for_role(&steering.sockets, role).clone());
            if let Some(broker_process) =
                self.broker_processes.iter().find(|broker_process| broker_process.role == role)
            {
                broker_process.send_with(message, for_role(sockets, role).clone());
            }
        }
    }
}
