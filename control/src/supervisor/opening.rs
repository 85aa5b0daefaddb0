//! Opens new sandboxes.

use std::net::IpAddr;

use anyhow::{Context, Result, bail};
use outgate_brokers::link::{Grant, ToBroker};
use outgate_trace::{Entry, Role, timestamp};
use serde_json::{Value, json};

use super::Control;
use super::operator::{answer, by_operator};
use super::tenant::Tenant;
use crate::artifacts::keep_terms;
use crate::error::Conflict;
use crate::leases::{Kept, Lease};
use crate::lifecycle::NewLease;
use crate::orders::Caller;
use crate::registry::taken;
use crate::slot::Phase;
use crate::verification::EVIDENCE_VERSION;
use crate::{BadInput, Decider, Kind, Registry};

/// What no other sandbox may take, and no reload remove, while the database stores an open or a claim.
pub(super) struct Reservation {
    pub(super) profile: String,
    pub(super) addresses: Vec<IpAddr>,
}

pub(super) fn opening_entry(target: &str) -> Entry {
    Entry::new("sandbox.open", target).with("evidence", EVIDENCE_VERSION)
}

impl Control {
    /// Takes the sandbox on, and tells the brokers of it. `pins` is the text of its own pins.
    pub(super) fn settle_in(&mut self, tenant: Tenant, pins: Option<String>, grants: Vec<Grant>) {
        let id = tenant.id.clone();
        let known_by = tenant.lease.as_ref().map(|lease| lease.particulars.clone()).unwrap_or_default();
        if let Some((digest, text)) = known_by.pins.zip(pins) {
            if !self.pins.contains_key(&digest) {
                self.tell(Role::PkgBroker, ToBroker::Pins(digest.clone(), Some(text.clone())));
            }
            self.pins.entry(digest).or_insert((text, 0)).1 += 1;
        }
        self.by_address.extend(known_by.addresses.into_iter().map(|address| (address, id.clone())));
        // An appliance's own trace is no sandbox, and can't be stopped.
        if tenant.lease.is_some() || self.launch.kind != Kind::Appliance {
            let admissions = Role::BROKERS.map(|role| (role, tenant.admission(role))).into();
            self.switch().add(&id, &tenant.labels, tenant.history.is_stopped, grants, admissions);
        }
        let has_uploads = tenant.heads.head(Role::UploadBroker).seq > 0;
        self.tenants.insert(id.clone(), tenant);
        self.signing.grew(&id);
        self.renew_tether(&id);
        if has_uploads {
            self.review(&id);
        }
    }

    pub(super) fn open_lease(&mut self, new: NewLease, by: &Decider, caller: Caller) -> Result<()> {
        let NewLease { id, nonce, profile, labels, expires, particulars, pins, lockfiles } = new;
        if self.launch.kind != Kind::Appliance {
            bail!(Conflict(format!(
                "this instance serves only {}; start `outgate up` without --sandbox",
                self.launch.sandbox
            )));
        }
        self.check_not_ending()?;
        self.check_state_is_whole()?;
        match self.tenants.get(&id) {
            Some(known) if known.lease.as_ref().is_some_and(|lease| lease.nonce == nonce) => {
                return caller.accept().map(|()| self.confirm(Ok(Value::Null), caller));
            }
            None if !self.reserved.contains_key(&id) => {}
            _ => bail!(taken(&id, "is in use")),
        }
        particulars.addresses.iter().try_for_each(|address| self.check_free(address))?;
        let in_force = self.current.get();
        let rules = in_force.terms.policy.profile(&profile).map_err(BadInput)?.clone();
        let opening = by_operator(opening_entry(id.as_str()), by)
            .with("labels", json!(labels))
            .with("addresses", json!(particulars.addresses))
            .with("expires", expires.map(timestamp))
            .with("lockfiles", json!(lockfiles))
            .with("offline", particulars.is_offline)
            .with("appliance", self.launch.sandbox.as_str());
        let reservation = Reservation { profile: profile.clone(), addresses: particulars.addresses.clone() };
        self.reserved.insert(id.clone(), reservation);
        let lease = Lease { nonce, particulars, expires };
        let public_key = self.key.public().to_string();
        let new = Kept { id: id.clone(), profile, labels, public_key, lease, closing: None };

        let digest = in_force.terms.policy.digest.clone();
        let evidence = self.launch.state.evidence();
        let appliance = self.launch.instance.clone();
        let key_file = self.launch.signing_key.clone();
        let key = self.key.clone();
        let shipper = self.shipper.clone();
        let accepting = caller.clone();
        let store = move |registry: &Registry| {
            let mut has_files = false;
            let opened = registry.together(|| {
                accepting.accept()?;
                registry.add_lease(&appliance, key_file.as_deref(), &new, pins.as_deref())?;
                has_files = true;
                let tenant =
                    Tenant::open(&evidence, &key, (&new.id, &new.labels), (&in_force.terms.policy, &rules))
                        .and_then(|mut tenant| tenant.record(opening).map(|()| tenant))
                        .context("could not write the trace")?;
                if rules.upload.is_some() {
                    keep_terms(&registry.database, &new.id, &in_force.terms)?;
                }
                Ok(tenant)
            });
            if opened.is_err() && has_files {
                // Nothing has happened under this ID, so it can be tried again.
                _ = std::fs::remove_file(evidence.file(Role::Control, &new.id));
                _ = std::fs::remove_file(evidence.heads_file(&new.id));
            }
            let tenant = opened?;
            shipper.follow(registry, &new.id, tenant.heads.heads());
            anyhow::Ok((Tenant { lease: Some(new.lease), ..tenant }, pins))
        };
        self.with_database(store, move |control, stored| {
            control.reserved.remove(&id);
            match stored {
                Ok((tenant, pins)) => {
                    control.settle_in(tenant, pins, Vec::new());
                    control.follow_reload(&id, &digest);
                    // A stop may have found its row, and not yet the sandbox.
                    control.stops_seen = None;
                    control.confirm(Ok(Value::Null), caller);
                }
                Err(error) => answer(Some(&caller), Err(error)),
            }
        });
        Ok(())
    }

    /// A broker that is away has a backlog, in which the last holder's connections may still wait.
    pub(super) fn check_free(&self, address: &IpAddr) -> Result<()> {
        if let Some((id, _)) = self.reserved.iter().find(|(_, kept)| kept.addresses.contains(address)) {
            bail!(Conflict(format!("{address} belongs to {id}; close that first")));
        }
        let Some(holder) = self.by_address.get(address).and_then(|id| self.tenants.get(id)) else {
            return Ok(());
        };
        match &holder.closing {
            Some(_) if self.slots.iter().all(|slot| slot.phase == Phase::Serving) => Ok(()),
            Some(_) => bail!(Conflict(format!("{} is still closing at {address}; try again", holder.id))),
            None => bail!(Conflict(format!("{address} belongs to {}; close that first", holder.id))),
        }
    }
}
