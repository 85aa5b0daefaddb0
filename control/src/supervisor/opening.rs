//! Opens new sandboxes.

use std::net::IpAddr;

use anyhow::{Context, Result, bail};
use outgate_link::{Grant, ToBroker};
use outgate_trace::{Entry, EventKind, LogError, Role, field, ignore_missing, timestamp};
use serde_json::Value;

use super::Control;
use super::broker_process::Phase;
use super::managed_sandbox::ManagedSandbox;
use super::operator::{answer, by_operator};
use crate::client::lifecycle::NewLease;
use crate::client::rpc::RpcClient;
use crate::database::leases::{Lease, LeasedSandbox};
use crate::database::sandboxes::taken;
use crate::error::Conflict;
use crate::evidence::verification::EVIDENCE_VERSION;
use crate::{Actor, BadInput, Database, Kind, check_sandbox_rules, task_rules};

/// What no other sandbox may take, and no reload remove, while the database stores an open or a claim.
pub(super) struct Reservation {
    pub(super) profile: String,
    pub(super) addresses: Vec<IpAddr>,
}

pub(super) fn opening_entry(target: &str) -> Entry {
    Entry::new(EventKind::SandboxOpen, target).with(field::EVIDENCE, EVIDENCE_VERSION)
}

impl Control {
    /// Takes the sandbox on, and tells the brokers of it. `pins` is the text of its own pins.
    pub(super) fn settle_in(
        &mut self,
        managed: ManagedSandbox,
        is_stopped: bool,
        pins: Option<outgate_link::PinsText>,
        grants: Vec<Grant>,
    ) {
        let id = managed.id.clone();
        let known_by = managed.lease.as_ref().map(|lease| lease.open_options.clone()).unwrap_or_default();
        if let Some((digest, text)) = known_by.pins.zip(pins) {
            if !self.pins.contains_key(&digest) {
                self.tell(Role::PkgBroker, ToBroker::Pins(digest.clone(), Some(text.clone())));
            }
            self.pins.entry(digest).or_insert((text, 0)).1 += 1;
        }
        self.by_address.extend(known_by.addresses.into_iter().map(|address| (address, id.clone())));
        // An appliance's own trace is no sandbox, and can't be stopped.
        if managed.lease.is_some() || self.launch.kind != Kind::Appliance {
            let sandbox_specs = Role::BROKERS.map(|role| (role, managed.sandbox_spec(role))).into();
            self.kill_switch().add(&id, &managed.labels, is_stopped, grants, sandbox_specs);
        }
        let has_uploads = managed.heads.head(Role::UploadBroker).seq > 0;
        self.sandboxes.insert(id.clone(), managed);
        self.signing.grew(&id);
        self.renew_liveness(&id);
        if has_uploads {
            self.review(&id);
        }
    }

    pub(super) fn open_lease(&mut self, new: NewLease, by: &Actor, caller: RpcClient) -> Result<()> {
        let NewLease { id, nonce, rules: asked, detail, labels, expires, open_options, pins, lockfiles } =
            new;
        if self.launch.kind != Kind::Appliance {
            bail!(Conflict(format!(
                "this instance serves only {}; start `outgate up` without --sandbox",
                self.launch.sandbox
            )));
        }
        self.check_not_ending()?;
        self.check_state_is_whole()?;
        match self.sandboxes.get(&id) {
            Some(known) if known.lease.as_ref().is_some_and(|lease| lease.nonce == nonce) => {
                return caller.accept().map(|()| self.confirm(Ok(Value::Null), caller));
            }
            None if !self.reserved.contains_key(&id) => {}
            _ => bail!(taken(&id, "is in use")),
        }
        open_options.addresses.iter().try_for_each(|address| self.check_free(address))?;
        let in_force = self.current.get();
        check_sandbox_rules(&asked, &in_force.terms.policy)?;
        let profile = asked.profile;
        let rules = in_force.terms.policy.profile(&profile).map_err(BadInput)?.clone();
        let opening = by_operator(opening_entry(id.as_str()), by)
            .with_detail(detail)
            .with_detail(task_rules::detail_of(&asked.task))
            .with(field::LABELS, &labels)
            .with(field::ADDRESSES, Vec::from_iter(open_options.addresses.iter().map(IpAddr::to_string)))
            .with(field::EXPIRES, expires.map(timestamp))
            .with(field::LOCKFILES, lockfiles)
            .with(field::OFFLINE, open_options.is_offline)
            .with(field::APPLIANCE, self.launch.sandbox.as_str());
        let reservation = Reservation { profile: profile.clone(), addresses: open_options.addresses.clone() };
        self.reserved.insert(id.clone(), reservation);
        let lease = Lease { nonce, open_options, expires };
        let public_key = self.key.public().to_string();
        let new = LeasedSandbox { id: id.clone(), profile, labels, public_key, lease, closing: None };

        let digest = in_force.terms.policy.digest.clone();
        let evidence = self.launch.state.evidence();
        let appliance = self.launch.instance.clone();
        let key_file = self.launch.signing_key.clone();
        let key = self.key.clone();
        let shipper = self.shipper.clone();
        let accepting = caller.clone();
        let store = move |database: &Database| {
            let mut has_files = false;
            let opened = database.together(|| {
                accepting.accept()?;
                database.add_lease(&appliance, key_file.as_deref(), &new, pins.as_deref())?;
                has_files = true;
                let managed = ManagedSandbox::open(
                    &evidence,
                    &key,
                    &new.id,
                    &new.labels,
                    &in_force.terms.policy,
                    &rules,
                )
                .and_then(|mut managed| managed.record(opening).map(|()| managed))
                .context("could not write the trace")?;
                if rules.upload.is_some() {
                    database.keep_upload_policy(&new.id, &in_force.terms)?;
                }
                Ok(managed)
            });
            if opened.is_err() && has_files {
                // Nothing has happened under this ID, so it can be tried again.
                ignore_missing(std::fs::remove_file(evidence.file(Role::Control, &new.id)))
                    .or_log("the evidence of a sandbox that didn't open was not removed");
                ignore_missing(std::fs::remove_file(evidence.heads_file(&new.id)))
                    .or_log("the evidence of a sandbox that didn't open was not removed");
            }
            let managed = opened?;
            shipper.follow(database, &new.id, managed.heads.heads());
            anyhow::Ok((ManagedSandbox { lease: Some(new.lease), ..managed }, pins.map(Into::into)))
        };
        self.with_database(store, move |control, stored| {
            control.reserved.remove(&id);
            match stored {
                Ok((managed, pins)) => {
                    control.settle_in(managed, false, pins, Vec::new());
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
        let Some(holder) = self.by_address.get(address).and_then(|id| self.sandboxes.get(id)) else {
            return Ok(());
        };
        match &holder.closing {
            Some(_)
                if self
                    .broker_processes
                    .iter()
                    .all(|broker_process| broker_process.phase == Phase::Serving) =>
            {
                Ok(())
            }
            Some(_) => bail!(Conflict(format!("{} is still closing at {address}; try again", holder.id))),
            None => bail!(Conflict(format!("{address} belongs to {}; close that first", holder.id))),
        }
    }
}
