//! Sandboxes that stay open only while something outside their agent's reach says that they are alive.

use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::time::SystemTime;

use anyhow::{Context, Result};
use outgate_brokers::link::{Tether, ToBroker};
use outgate_trace::{Entry, Role, SandboxId, is_sha256_hex};

use super::Control;
use super::opening::Reservation;
use crate::error::Conflict;
use crate::slot::{Phase, for_role, shared};
use crate::{Detail, log};

impl Control {
    fn tether(&self, id: &SandboxId) -> Option<&Tether> {
        self.tenants
            .get(id)
            .filter(|tenant| tenant.closing.is_none())?
            .lease
            .as_ref()?
            .particulars
            .tether
            .as_ref()
    }

    /// A claim that nobody has redeemed has no keeper yet, and only its lifetime bounds it.
    pub(super) fn renew_tether(&mut self, id: &SandboxId) {
        let is_kept = !matches!(self.tether(id), None | Some(Tether::Claim { secret_sha256: None, .. }));
        let lapses = is_kept.then(|| SystemTime::now() + self.current.policy().limits.lease_timeout);
        self.tenants.get_mut(id).into_iter().for_each(|tenant| tenant.lapses = lapses);
        self.schedule(id);
    }

    pub(super) fn lapse_tether(&mut self, id: &SandboxId, now: SystemTime) {
        if self
            .tenants
            .get_mut(id)
            .and_then(|tenant| tenant.lapses.take_if(|lapses| *lapses <= now))
            .is_none()
        {
            return;
        }
        // A keeper can't be heard through a broker that is away.
        match self.ending.is_none() && self.slots.iter().all(|slot| slot.phase == Phase::Serving) {
            true => self.end_tether(id, "lapsed"),
            false => self.renew_tether(id),
        }
    }

    fn end_tether(&mut self, id: &SandboxId, how: &str) {
        self.begin_closing(id, Detail::from_iter([("lease".to_owned(), how.into())]));
    }

    pub(super) fn kept(&mut self, id: &SandboxId, stays: bool) {
        match self.tether(id) {
            Some(Tether::Claim { .. }) if stays => self.renew_tether(id),
            Some(Tether::Claim { .. }) if self.ending.is_none() => self.end_tether(id, "released"),
            _ => {}
        }
    }

    /// The keeper asks until it is held, so a failure here is tried again.
    pub(super) fn claimed(&mut self, id: &SandboxId, address: IpAddr, secret: String) {
        if matches!(self.tether(id), Some(Tether::Claim { secret_sha256: None, .. }))
            && self.ending.is_none()
            && !self.reserved.contains_key(id)
            && is_sha256_hex(&secret)
        {
            self.bind(id, address, secret)
                .err()
                .inspect(|error| log(format_args!("the claim of {id} must wait: {error:#}")));
        }
    }

    fn bind(&mut self, id: &SandboxId, address: IpAddr, secret: String) -> Result<()> {
        // A pod has its address for life, so the one that had it before has died.
        if let Some(holder) =
            self.by_address.get(&address).filter(|holder| self.tether(holder).is_some()).cloned()
        {
            self.end_tether(&holder, "address-claimed");
        }
        self.check_free(&address)?;
        let tenant = self.running(id)?;
        let mut particulars = tenant.lease.as_ref().context("it has no lease")?.particulars.clone();
        let reservation = Reservation { profile: tenant.profile.name.clone(), addresses: vec![address] };
        particulars.bind(address, secret.clone());
        self.record(id, Entry::new("sandbox.claim", address.to_string()))?;
        self.reserved.insert(id.clone(), reservation);
        let claimed = id.clone();
        let id = id.clone();
        self.with_database(
            move |registry| registry.rebind(&claimed, &particulars).map(|()| particulars),
            move |control, stored| {
                control.reserved.remove(&id);
                match (stored, control.running(&id).ok().and_then(|tenant| tenant.lease.as_mut())) {
                    (Ok(particulars), Some(lease)) => {
                        lease.particulars = particulars;
                        control.by_address.insert(address, id.clone());
                        control.tell_all(ToBroker::Bind(id.clone(), address, secret));
                        control.renew_tether(&id);
                    }
                    (Ok(_), None) => {}
                    (Err(error), _) => log(format_args!("the claim of {id} must wait: {error:#}")),
                }
            },
        );
        Ok(())
    }

    /// The sockets come each time, since a `control` that has been restarted has none.
    pub(super) fn hold_attached(&mut self, id: &SandboxId, sockets: Vec<OwnedFd>) -> Result<()> {
        let Some(Tether::Attach(steering)) = self.tether(id) else {
            return Err(Conflict(format!("{id} has been closed")).into());
        };
        let mut sockets = shared(sockets).into_iter();
        let shares = steering.sockets.map(|kinds| sockets.by_ref().take(kinds.len()).collect());
        let tenant = self.running(id)?;
        if tenant.sockets.is_none() {
            tenant.sockets = Some(shares);
            Role::BROKERS.into_iter().for_each(|role| self.hand_over_sockets(id, role));
        }
        self.renew_tether(id);
        Ok(())
    }

    pub(super) fn hand_over_sockets(&self, id: &SandboxId, role: Role) {
        if let (Some(Tether::Attach(steering)), Some(sockets)) =
            (self.tether(id), self.tenants.get(id).and_then(|tenant| tenant.sockets.as_ref()))
        {
            let message = ToBroker::Doors(id.clone(), for_role(&steering.sockets, role).clone());
            if let Some(slot) = self.slots.iter().find(|slot| slot.role == role) {
                slot.send_with(message, for_role(sockets, role).clone());
            }
        }
    }
}
