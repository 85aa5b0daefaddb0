//! Recovers the sandboxes that exist when `control` starts. No broker serves yet, so this may block.

use anyhow::{Context, Result, bail};
use outgate_link::Grant;
use outgate_trace::{
    Detail, Entry, EventKind, LogError, Role, SandboxId, check_exists, field, ignore_missing,
};

use super::Control;
use super::brokers::outage;
use super::late_answers::{reconcile, signed_answers};
use super::loss::lost_entry;
use super::managed_sandbox::ManagedSandbox;
use super::opening::opening_entry;
use crate::database::leases::{Lease, LeasedSandbox};
use crate::stop_files::is_stopped_after;
use crate::{Approval, BadInput, Database, Kind, State, is_bad_input, task_rules};

/// A sandbox whose files have been read.
struct Found {
    managed: ManagedSandbox,
    opening: Entry,
    was_sealed: bool,
    is_stopped: bool,
    /// The detail of its closing event, if it had begun to close.
    closing: Option<Detail>,
    /// The text of its own pins.
    pins: Option<outgate_link::PinsText>,
    grants: Vec<Grant>,
    /// Those that were given while no `control` ran, and any that the trace has already.
    answers: Vec<Approval>,
}

impl Found {
    fn new(managed: ManagedSandbox, opening: Entry, closing: Option<Detail>) -> Self {
        let was_sealed = managed.heads.is_sealed();
        Self {
            managed,
            opening,
            was_sealed,
            is_stopped: false,
            closing,
            pins: None,
            grants: Vec::new(),
            answers: Vec::new(),
        }
    }
}

impl Control {
    pub(super) fn take_up_sandboxes(&mut self) -> Result<()> {
        let mut database = self.database.blocking();
        let mut all = self.find_sandboxes(&mut database)?;
        // Before the seals are lifted, or a verification would take their rows for proof of a cut.
        let mut leases = all.iter().map(|found| &found.managed).filter(|managed| managed.lease.is_some());
        database.together(|| {
            leases.try_for_each(|managed| {
                database.resume_lease(&managed.id, &self.launch, &managed.profile.name)
            })
        })?;
        self.lift_seals(&mut all)?;
        database.together(|| all.iter_mut().try_for_each(|found| self.resume(&database, found)))?;
        drop(database);

        let mut stopped = Vec::new();
        for Found { managed, is_stopped, closing, pins, grants, answers, .. } in all {
            let id = managed.id.clone();
            stopped.extend(is_stopped.then(|| id.clone()));
            self.settle_in(managed, is_stopped, pins, grants);
            self.note_answers(&answers);
            if let Some(detail) = closing {
                self.begin_closing(&id, detail);
            }
        }
        match &stopped[..] {
            [] => {}
            [id] => tracing::warn!("{id} is stopped, and has no network until `outgate resume {id}`"),
            many => tracing::warn!(
                "{} sandboxes are stopped, and have no network until `outgate resume`",
                many.len()
            ),
        }
        self.shipper.adopt_leftovers(&self.database.blocking());
        Ok(())
    }

    fn find_sandboxes(&self, database: &mut Database) -> Result<Vec<Found>> {
        let policy = self.current.policy();
        let launch = &self.launch;
        let key = self.key.public();
        let profile = policy.profile(&launch.rules.profile).map_err(BadInput)?;
        let kept = match launch.kind {
            Kind::Appliance => database.leases_of(&launch.instance)?,
            _ => Vec::new(),
        };
        for LeasedSandbox { id, profile, public_key, .. } in &kept {
            if !policy.profiles.contains_key(profile) || *public_key != key.to_string() {
                bail!(BadInput(format!(
                    "{id} is still open here, with the profile {profile:?} and the signing key {public_key}; \
                     keep both in the policy until it has been closed"
                )));
            }
        }
        database.claim(launch, &key)?;
        let evidence = launch.state.evidence();
        let own =
            ManagedSandbox::open(&evidence, &self.key, &launch.sandbox, &launch.labels, &policy, profile)?;
        let mut opening = match own.history.profile {
            None => opening_entry(&launch.subject),
            Some(_) => Entry::new(EventKind::SandboxResume, &launch.subject),
        };

        opening.detail.merge(launch.config.detail.clone());
        opening.detail.merge(launch.detail.clone());
        opening.set(field::LABELS, &launch.labels);
        // An `up` that is started again as it was before must not undo a switch.
        let keeps_switch =
            own.history.has_switched && own.history.profile.as_ref() == Some(&launch.rules.profile);
        opening.detail.merge(task_rules::detail_of(if keeps_switch {
            &own.history.task_rules
        } else {
            &launch.rules.task
        }));
        let mut all = vec![Found::new(own, opening, None)];
        for kept in kept {
            match self.reopen(&kept) {
                // Its last `control` sealed it, and ended before the database knew.
                Ok(mut managed) if managed.history.is_closed && managed.heads.is_sealed() => {
                    database.end(&kept.id, &managed.end(true, &policy))?;
                }
                Ok(managed) => {
                    let resuming = Entry::new(EventKind::SandboxResume, kept.id.as_str())
                        .with_detail(task_rules::detail_of(&managed.history.task_rules));
                    all.push(Found::new(managed, resuming, kept.closing));
                }
                Err(error) => tracing::error!("{} is not served: {error:#}", kept.id),
            }
        }
        Ok(all)
    }

    fn reopen(
        &self,
        LeasedSandbox { id, profile, labels, lease, .. }: &LeasedSandbox,
    ) -> Result<ManagedSandbox> {
        let policy = self.current.policy();
        let evidence = self.launch.state.evidence();
        check_exists(&evidence.file(Role::Control, id))?;
        let stored = policy.profile(profile).map_err(BadInput)?;
        let mut managed = ManagedSandbox::open(&evidence, &self.key, id, labels, &policy, stored)?;
        // A switch is in the trace before it is in the database.
        let recorded = managed.history.profile.as_deref().context("its trace is empty")?;
        managed.profile = policy.profile(recorded).map_err(BadInput)?.clone();
        managed.chain.set_rules(&managed.profile.name, &policy.digest);
        Ok(ManagedSandbox {
            lease: Some(Lease { expires: managed.history.expires, ..lease.clone() }),
            ..managed
        })
    }

    /// A seal is lifted, on the disk, before a line is added after it.
    fn lift_seals(&self, all: &mut [Found]) -> Result<()> {
        let mut lifted = Vec::new();
        for Found { managed, was_sealed, .. } in all {
            if *was_sealed {
                managed.heads.sign()?;
                lifted.push(managed.heads.unflushed());
            }
            ignore_missing(std::fs::remove_file(self.launch.state.evidence().receipt_file(&managed.id)))
                .or_log("an unsealed receipt was not removed");
        }
        Ok(self.signing.flusher.flush(&lifted).into_iter().collect::<Result<(), _>>()?)
    }

    fn resume(&self, database: &Database, found: &mut Found) -> Result<()> {
        let managed = &mut found.managed;
        let id = managed.id.clone();
        let has_crashed = !found.was_sealed && managed.history.profile.is_some();
        let crash = has_crashed.then(|| outage(Role::Control, "it never sealed the trace".to_owned()));
        // The database says whose stop or resume it was.
        let is_stopped = self.launch.state.is_stopped(&id);
        found.is_stopped = is_stopped;
        let missed = (is_stopped != ends_stopped(&self.launch.state, &id)?).then(|| {
            Entry::new(
                if is_stopped { EventKind::SandboxStop } else { EventKind::SandboxUnstop },
                id.as_str(),
            )
            .reason("while-away")
        });
        for entry in [managed.repair.take(), crash, Some(found.opening.clone()), missed].into_iter().flatten()
        {
            managed.record(entry).context("could not write the trace")?;
        }

        let signed = match signed_answers(database, &id) {
            Ok(signed) => signed,
            // A revocation may be among what is missing.
            Err(error) if is_bad_input(&error) => {
                if managed.history.loss.is_none() {
                    managed.record(lost_entry(error.to_string()))?;
                }
                Vec::new()
            }
            Err(error) => return Err(error),
        };
        for mut row in database.approvals(Some(&id), true)? {
            let before = (row.status, row.operator.clone());
            let is_answered = reconcile(&mut row, &managed.history, &signed);
            if before != (row.status, row.operator.clone()) {
                database.store_approval(&row)?;
            }
            found.grants.extend(row.grant().filter(|_| row.is_current()));
            found.answers.extend(is_answered.then_some(row));
        }
        if let Some(digest) = managed.lease.as_ref().and_then(|lease| lease.open_options.pins.as_ref()) {
            found.pins = Some(
                database.own_pins(digest)?.with_context(|| format!("the pins of {id} are gone"))?.into(),
            );
        }
        if managed.profile.upload.is_some() {
            database.keep_upload_policy(&id, &self.current.get().terms)?;
        }
        self.shipper.follow(database, &id, managed.heads.heads());
        Ok(())
    }
}

/// Whether the last stop in a sandbox's trace has no resume after it.
fn ends_stopped(state: &State, id: &SandboxId) -> Result<bool> {
    let mut is_stopped = false;
    for event in state.evidence().events(id, &[Role::Control])? {
        is_stopped = is_stopped_after(&event?, is_stopped);
    }
    Ok(is_stopped)
}
