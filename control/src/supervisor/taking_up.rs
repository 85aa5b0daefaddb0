//! Takes up the sandboxes that there are when `control` starts. No broker serves yet, so this may block.

use anyhow::{Context, Result, bail};
use outgate_brokers::link::Grant;
use outgate_trace::{Entry, Role, check_exists};
use serde_json::json;

use super::Control;
use super::brokers::outage;
use super::late_answers::{reconcile, signed_answers};
use super::loss::lost_entry;
use super::opening::opening_entry;
use super::stopping::{STOP_EVENT, UNSTOP_EVENT};
use super::tenant::Tenant;
use crate::artifacts::keep_terms;
use crate::leases::{Kept, Lease};
use crate::{Approval, BadInput, Detail, Kind, Registry, is_bad_input, log};

/// A sandbox whose files have been read.
struct Found {
    tenant: Tenant,
    opening: Entry,
    was_sealed: bool,
    /// The detail of its closing event, if it had begun to close.
    closing: Option<Detail>,
    /// The text of its own pins.
    pins: Option<String>,
    grants: Vec<Grant>,
    /// Those that were given while no `control` ran, and any that the trace has already.
    answers: Vec<Approval>,
}

impl Found {
    fn new(tenant: Tenant, opening: Entry, closing: Option<Detail>) -> Self {
        let was_sealed = tenant.heads.is_sealed();
        Self { tenant, opening, was_sealed, closing, pins: None, grants: Vec::new(), answers: Vec::new() }
    }
}

impl Control {
    pub(super) fn take_up_sandboxes(&mut self) -> Result<()> {
        let mut registry = self.database.blocking();
        let mut all = self.find_sandboxes(&mut registry)?;
        // Before the seals are lifted, or a verification would take their rows for proof of a cut.
        let mut leases = all.iter().map(|found| &found.tenant).filter(|tenant| tenant.lease.is_some());
        registry.together(|| {
            leases
                .try_for_each(|tenant| registry.resume_lease(&tenant.id, &self.launch, &tenant.profile.name))
        })?;
        self.lift_seals(&mut all)?;
        registry.together(|| all.iter_mut().try_for_each(|found| self.resume(&registry, found)))?;
        drop(registry);

        let mut stopped = Vec::new();
        for Found { tenant, closing, pins, grants, answers, .. } in all {
            let id = tenant.id.clone();
            stopped.extend(tenant.history.is_stopped.then(|| id.clone()));
            self.settle_in(tenant, pins, grants);
            self.note_answers(&answers);
            if let Some(detail) = closing {
                self.begin_closing(&id, detail);
            }
        }
        match &stopped[..] {
            [] => {}
            [id] => log(format_args!("{id} is stopped, and has no network until `outgate resume {id}`")),
            many => log(format_args!(
                "{} sandboxes are stopped, and have no network until `outgate resume`",
                many.len()
            )),
        }
        self.shipper.adopt_leftovers(&self.database.blocking());
        Ok(())
    }

    fn find_sandboxes(&self, registry: &mut Registry) -> Result<Vec<Found>> {
        let policy = self.current.policy();
        let launch = &self.launch;
        let key = self.key.public();
        let profile = policy.profile(&launch.profile).map_err(BadInput)?;
        let kept = match launch.kind {
            Kind::Appliance => registry.leases_of(&launch.instance)?,
            _ => Vec::new(),
        };
        for Kept { id, profile, public_key, .. } in &kept {
            if !policy.profiles.contains_key(profile) || *public_key != key.to_string() {
                bail!(BadInput(format!(
                    "{id} is still open here, with the profile {profile:?} and the signing key {public_key}; \
                     keep both in the policy until it has been closed"
                )));
            }
        }
        registry.claim(launch, &key)?;
        let evidence = launch.state.evidence();
        let own = Tenant::open(&evidence, &self.key, (&launch.sandbox, &launch.labels), (&policy, profile))?;
        let mut opening = match own.history.profile {
            None => opening_entry(&launch.subject),
            Some(_) => Entry::new("sandbox.resume", &launch.subject),
        };
        opening.detail.extend(Detail::from_iter(
            launch.edition.detail.clone().into_iter().chain(launch.detail.clone()),
        ));

        let mut all = vec![Found::new(own, opening.with("labels", json!(launch.labels)), None)];
        for kept in kept {
            match self.reopen(&kept) {
                // Its last `control` sealed it, and ended before the database knew.
                Ok(tenant) if tenant.history.is_closed && tenant.heads.is_sealed() => {
                    registry.end(&kept.id, true, policy.trace_retention)?;
                }
                Ok(tenant) => {
                    all.push(Found::new(
                        tenant,
                        Entry::new("sandbox.resume", kept.id.as_str()),
                        kept.closing,
                    ));
                }
                Err(error) => log(format_args!("{} is not served: {error:#}", kept.id)),
            }
        }
        Ok(all)
    }

    fn reopen(&self, Kept { id, profile, labels, lease, .. }: &Kept) -> Result<Tenant> {
        let policy = self.current.policy();
        let evidence = self.launch.state.evidence();
        check_exists(&evidence.file(Role::Control, id))?;
        let stored = policy.profile(profile).map_err(BadInput)?;
        let mut tenant = Tenant::open(&evidence, &self.key, (id, labels), (&policy, stored))?;
        // A switch is in the trace before it is in the database.
        let recorded = tenant.history.profile.as_deref().context("its trace is empty")?;
        tenant.profile = policy.profile(recorded).map_err(BadInput)?.clone();
        tenant.chain.set_rules(&tenant.profile.name, &policy.digest);
        Ok(Tenant { lease: Some(Lease { expires: tenant.history.expires, ..lease.clone() }), ..tenant })
    }

    /// A seal is lifted, on the disk, before a line is added after it.
    fn lift_seals(&self, all: &mut [Found]) -> Result<()> {
        let mut lifted = Vec::new();
        for Found { tenant, was_sealed, .. } in all {
            if *was_sealed {
                tenant.heads.sign()?;
                lifted.push(tenant.heads.unflushed());
            }
            _ = std::fs::remove_file(self.launch.state.evidence().receipt_file(&tenant.id));
        }
        Ok(self.signing.flusher.flush(&lifted).into_iter().collect::<Result<(), _>>()?)
    }

    fn resume(&self, registry: &Registry, found: &mut Found) -> Result<()> {
        let tenant = &mut found.tenant;
        let id = tenant.id.clone();
        let has_crashed = !found.was_sealed && tenant.history.profile.is_some();
        let crash = has_crashed.then(|| outage(Role::Control, "it never sealed the trace".to_owned()));
        // The database says whose stop or resume it was.
        let is_stopped = self.launch.state.is_stopped(&id);
        let missed = (is_stopped != tenant.history.is_stopped).then(|| {
            Entry::new(if is_stopped { STOP_EVENT } else { UNSTOP_EVENT }, id.as_str()).reason("while-away")
        });
        for entry in [tenant.repair.take(), crash, Some(found.opening.clone()), missed].into_iter().flatten()
        {
            tenant.record(entry).context("could not write the trace")?;
        }

        let signed = match signed_answers(registry, &id) {
            Ok(signed) => signed,
            // A revocation may be among what is missing.
            Err(error) if is_bad_input(&error) => {
                if tenant.history.loss.is_none() {
                    tenant.record(lost_entry(error.to_string()))?;
                }
                Vec::new()
            }
            Err(error) => return Err(error),
        };
        for mut row in registry.approvals(Some(&id), true)? {
            let before = (row.status, row.operator.clone());
            let is_answered = reconcile(&mut row, &tenant.history, &signed);
            if before != (row.status, row.operator.clone()) {
                registry.store_approval(&row)?;
            }
            found.grants.extend(row.grant().filter(|_| row.is_current()));
            found.answers.extend(is_answered.then_some(row));
        }
        if let Some(digest) = tenant.lease.as_ref().and_then(|lease| lease.particulars.pins.as_ref()) {
            found.pins =
                Some(registry.own_pins(digest)?.with_context(|| format!("the pins of {id} are gone"))?);
        }
        if tenant.profile.upload.is_some() {
            keep_terms(&registry.database, &id, &self.current.get().terms)?;
        }
        self.shipper.follow(registry, &id, tenant.heads.heads());
        Ok(())
    }
}
