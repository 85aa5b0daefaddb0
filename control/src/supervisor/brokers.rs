//! Starts and restarts the brokers, and hears what they say. One may have been taken over, so it is
//! believed only about its own chains.

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, bail};
use outgate_brokers::link::{Admission, FromBroker, Snapshot, ToBroker};
use outgate_fence::Confinement;
use outgate_policy::HoldKind;
use outgate_trace::{Entry, Outcome, Role};

use super::Control;
use super::tenant::Tenant;
use crate::slot::{Phase, Slot};
use crate::{Kind, Ready, log};

impl Control {
    /// One that is away is briefed afresh when it comes.
    pub(super) fn tell(&self, role: Role, message: ToBroker) {
        if let Some(slot) = self.slots.iter().find(|slot| slot.role == role) {
            slot.send(message);
        }
    }

    pub(super) fn tell_all(&self, message: ToBroker) {
        let message = Arc::new(message);
        self.slots.iter().for_each(|slot| slot.send(message.clone()));
    }

    /// All are started before any is briefed, so that they load side by side.
    pub(super) fn fill_slots(&mut self) -> Result<()> {
        let (mut connected, now) = (Vec::new(), Instant::now());
        for slot in
            self.slots.iter_mut().filter(|slot| matches!(slot.phase, Phase::Absent { until } if until <= now))
        {
            match slot.connect(&self.launch, self.notices.clone()) {
                Ok(()) => connected.push(slot.role),
                Err(error) if slot.is_supervised() && !self.has_been_ready => {
                    bail!("could not start {}: {error}", slot.role)
                }
                Err(_) => slot.vacate(),
            }
        }
        for role in connected {
            let snapshot = self.snapshot(role)?;
            let switch = self.switch().clone();
            self.slot(role)?.brief(snapshot, &switch);
            for tenant in self.tenants.values() {
                self.hand_over_sockets(&tenant.id, role);
                if tenant.closing.as_ref().is_some_and(|closing| closing.waiting.contains(&role)) {
                    self.tell(role, ToBroker::Close(tenant.id.clone()));
                }
            }
        }
        Ok(())
    }

    fn snapshot(&self, role: Role) -> Result<Snapshot> {
        let (launch, own) =
            (&self.launch, self.tenants.get(&self.launch.sandbox).context("its own trace is sealed")?);
        let others = self.tenants.values().filter(|tenant| {
            tenant.lease.is_some()
                && tenant.closing.as_ref().is_none_or(|closing| closing.waiting.contains(&role))
        });
        let admission = |tenant: &Tenant| {
            let admission = tenant.admission(role);
            Admission { loss: admission.loss.clone().or(self.state_watch.loss.clone()), ..admission }
        };
        let pins = self.pins.iter().filter(|_| role == Role::PkgBroker);
        Ok(Snapshot {
            state: launch.state.root().to_owned(),
            folder: match role {
                Role::PkgBroker => Some(launch.state.store()),
                Role::UploadBroker => Some(launch.state.quarantine()),
                _ => None,
            },
            is_offline: self.is_offline(role, &launch.edition, &self.current.policy()),
            has_witness: false,
            is_for_one_user: launch.kind == Kind::Up,
            rules: self.rules_for(role)?,
            own: admission(own),
            others: (launch.kind == Kind::Appliance).then(|| others.map(admission).collect()),
            pins: pins.map(|(digest, (text, _))| (digest.clone(), text.clone())).collect(),
        })
    }

    pub(super) fn hear(&mut self, role: Role, news: FromBroker, on_ready: &impl Fn(Ready)) -> Result<()> {
        self.slot(role)?.link.iter().for_each(|link| link.handled());
        match news {
            FromBroker::Alive { .. } | FromBroker::CutConfirmed(_) => {}
            FromBroker::Lost(id, why) => self.lose_evidence(&id, why),
            FromBroker::Unrecorded(id, requests) => self.note_gap(&id, role, requests),
            FromBroker::Ready(confinement) => self.welcome(role, confinement, on_ready)?,
            FromBroker::Flushed(heads) => heads.iter().for_each(|(id, head)| self.advance(role, id, head)),
            FromBroker::Confirmed(ticket) => self.confirmed(role, Some(ticket)),
            FromBroker::Tripped(id, rule) => self.trip(&id, outgate_trace::shorten(rule)),
            FromBroker::Asked(id, question) => {
                let asker = match question.hold.kind {
                    HoldKind::Host | HoldKind::Request | HoldKind::Repository | HoldKind::Push => {
                        Role::FetchBroker
                    }
                    HoldKind::PackageName | HoldKind::Package => Role::PkgBroker,
                    HoldKind::Release | HoldKind::BreakGlass => Role::Control,
                };
                if asker == role {
                    self.asked(&id, question);
                }
            }
            FromBroker::Claimed(..) | FromBroker::Kept(..) if role != Role::UploadBroker => {}
            FromBroker::Claimed(id, address, secret) => self.claimed(&id, address, secret),
            FromBroker::Kept(id, stays) => self.kept(&id, stays),
            FromBroker::Closed(id, end) => self.closed_at(role, &id, end),
            FromBroker::Report(mut report) => {
                self.counts.add(role, &mut report);
                self.slot(role)?.last_report = report;
            }
            FromBroker::Ended if self.slot(role)?.is_ending => {
                self.slot(role)?.phase = Phase::Closed;
                self.confirmed(role, None);
            }
            FromBroker::Ended => bail!("{role} ended without being asked to"),
            FromBroker::Failed(why) if self.slot(role)?.phase == Phase::Serving => {
                log(format_args!("{role} can't go on: {why}"));
            }
            FromBroker::Failed(why) if self.ending.is_some() || !self.has_been_ready => {
                bail!("{role} could not start: {why}")
            }
            FromBroker::Failed(why) => log(format_args!("{role} could not start: {why}")),
        }
        Ok(())
    }

    fn welcome(&mut self, role: Role, confinement: Confinement, on_ready: &impl Fn(Ready)) -> Result<()> {
        let slot = self.slot(role)?;
        slot.serving();
        let pid = slot.pid();
        if confinement.landlock == 0 && role == Role::PkgBroker {
            log(format_args!(
                "this kernel has no Landlock, so the brokers are not kept to their own folders"
            ));
        }
        let start = Entry::new("broker.start", role.name()).with("pid", pid);
        self.note_own(start.with("confinement", serde_json::to_value(confinement)?));
        if self.ending.is_none() && self.slots.iter().all(|slot| slot.phase == Phase::Serving) {
            self.has_been_ready = true;
            let brokers = self.slots.iter().filter_map(|slot| Some((slot.role, slot.pid()?)));
            on_ready(Ready {
                authority: self.authority.certificate_pem().to_owned(),
                pids: brokers.chain([(Role::Control, std::process::id())]).collect(),
            });
        }
        Ok(())
    }

    pub(super) fn lose(&mut self, role: Role, status: &str) -> Result<()> {
        let has_been_ready = self.has_been_ready;
        let slot = self.slot(role)?;
        let phase = slot.phase;
        let is_dismissed = slot.is_dismissed;
        slot.vacate();
        if phase == Phase::Starting && slot.is_supervised() && !has_been_ready && !is_dismissed {
            bail!("{role} died while it was starting ({status})");
        }
        if phase == Phase::Serving && !is_dismissed {
            let next = if slot.is_supervised() { "restarting it" } else { "waiting for it" };
            log(format_args!("{role} stopped ({status}); {next}"));
            *self.counts.broker_exits.entry(role).or_default() += 1;
            // Each one's receipt must show that it met an outage.
            for id in Vec::from_iter(self.tenants.keys().cloned()) {
                self.note(&id, outage(role, status.to_owned()));
            }
        }
        self.confirmed(role, None);
        Ok(())
    }

    pub(super) fn slot(&mut self, role: Role) -> Result<&mut Slot> {
        self.slots.iter_mut().find(|slot| slot.role == role).context("a message came from no broker")
    }
}

pub(super) fn outage(role: Role, status: String) -> Entry {
    let exit = Entry::new("broker.exit", role.name()).reason("broker-died").with("status", status);
    Entry { outcome: Outcome::Error, ..exit.with("fault", "broker") }
}
