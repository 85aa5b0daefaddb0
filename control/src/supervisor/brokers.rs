//! Starts and restarts the brokers, and hears what they say. One may have been taken over, so it is
//! believed only about its own chains.

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, bail};
use outgate_fence::Confinement;
use outgate_link::{FromBroker, SandboxSpec, Snapshot, ToBroker};
use outgate_policy::HoldKind;
use outgate_trace::{Entry, EventKind, Outcome, Role, field};

use super::Control;
use super::broker_process::{BrokerProcess, Phase};
use super::managed_sandbox::ManagedSandbox;
use crate::{Kind, Ready};

impl Control {
    /// One that is away is briefed afresh when it comes.
    pub(super) fn tell(&self, role: Role, message: ToBroker) {
        if let Some(broker_process) =
            self.broker_processes.iter().find(|broker_process| broker_process.role == role)
        {
            broker_process.send(message);
        }
    }

    pub(super) fn tell_all(&self, message: ToBroker) {
        let message = Arc::new(message);
        for broker_process in self.broker_processes.iter() {
            broker_process.send(message.clone());
        }
    }

    /// All are started before any is briefed, so that they load side by side.
    pub(super) fn fill_broker_processes(&mut self) -> Result<()> {
        let mut connected = Vec::new();
        let now = Instant::now();
        for broker_process in self
            .broker_processes
            .iter_mut()
            .filter(|broker_process| matches!(broker_process.phase, Phase::Absent { until } if until <= now))
        {
            match broker_process.connect(&self.launch, self.loop_events.clone()) {
                Ok(()) => connected.push(broker_process.role),
                Err(error) if broker_process.is_supervised() && !self.has_been_ready => {
                    bail!("could not start {}: {error}", broker_process.role)
                }
                Err(_) => broker_process.vacate(),
            }
        }
        for role in connected {
            let snapshot = self.snapshot(role)?;
            let switch = self.kill_switch().clone();
            self.broker_process(role)?.brief(snapshot, &switch);
            for managed in self.sandboxes.values() {
                self.hand_over_sockets(&managed.id, role);
                if managed.closing.as_ref().is_some_and(|closing| closing.waiting.contains(&role)) {
                    self.tell(role, ToBroker::Close(managed.id.clone()));
                }
            }
        }
        Ok(())
    }

    fn snapshot(&self, role: Role) -> Result<Snapshot> {
        let launch = &self.launch;
        let own = self.sandboxes.get(&self.launch.sandbox).context("its own trace is sealed")?;
        let others = self.sandboxes.values().filter(|managed| {
            managed.lease.is_some()
                && managed.closing.as_ref().is_none_or(|closing| closing.waiting.contains(&role))
        });
        let sandbox_spec = |managed: &ManagedSandbox| {
            let sandbox_spec = managed.sandbox_spec(role);
            SandboxSpec { loss: sandbox_spec.loss.clone().or(self.state_watch.loss.clone()), ..sandbox_spec }
        };
        let pins = self.pins.iter().filter(|_| role == Role::PkgBroker);
        Ok(Snapshot {
            state: launch.state.root().to_owned(),
            folder: match role {
                Role::PkgBroker => Some(launch.state.store()),
                Role::UploadBroker => Some(launch.state.quarantine()),
                _ => None,
            },
            is_offline: self.is_offline(role, &launch.config, &self.current.policy()),
            has_process_lookup: false,
            is_for_one_user: launch.kind == Kind::Up,
            rules: self.rules_for(role)?,
            own: sandbox_spec(own),
            others: (launch.kind == Kind::Appliance).then(|| others.map(sandbox_spec).collect()),
            pins: outgate_link::PackedPins::pack(pins.map(|(digest, (text, _))| (digest, text))),
        })
    }

    pub(super) fn hear(&mut self, role: Role, news: FromBroker, on_ready: &impl Fn(Ready)) -> Result<()> {
        for link in self.broker_process(role)?.link.iter() {
            link.handled();
        }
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
                    HoldKind::PackageName | HoldKind::Package | HoldKind::Install => Role::PkgBroker,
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
                self.broker_process(role)?.last_report = report;
            }
            FromBroker::Ended if self.broker_process(role)?.is_ending => {
                self.broker_process(role)?.phase = Phase::Closed;
                self.confirmed(role, None);
            }
            FromBroker::Ended => bail!("{role} ended without being asked to"),
            FromBroker::Failed(why) if self.broker_process(role)?.phase == Phase::Serving => {
                tracing::error!("{role} can't go on: {why}");
            }
            FromBroker::Failed(why) if self.ending.is_some() || !self.has_been_ready => {
                bail!("{role} could not start: {why}")
            }
            FromBroker::Failed(why) => tracing::error!("{role} could not start: {why}"),
        }
        Ok(())
    }

    fn welcome(&mut self, role: Role, confinement: Confinement, on_ready: &impl Fn(Ready)) -> Result<()> {
        let broker_process = self.broker_process(role)?;
        broker_process.serving();
        let pid = broker_process.pid();
        if confinement.landlock == 0 && role == Role::PkgBroker {
            tracing::warn!("this kernel has no Landlock, so the brokers are not kept to their own folders");
        }
        let start = Entry::new(EventKind::BrokerStart, role.name()).with(field::PID, pid);
        self.note_own(start.with(field::CONFINEMENT, serde_json::to_value(confinement)?));
        if self.ending.is_none()
            && self.broker_processes.iter().all(|broker_process| broker_process.phase == Phase::Serving)
        {
            self.has_been_ready = true;
            let brokers = self
                .broker_processes
                .iter()
                .filter_map(|broker_process| Some((broker_process.role, broker_process.pid()?)));
            on_ready(Ready {
                authority: self.authority.certificate_pem().to_owned(),
                pids: brokers.chain([(Role::Control, std::process::id())]).collect(),
            });
        }
        Ok(())
    }

    pub(super) fn lose(&mut self, role: Role, status: &str) -> Result<()> {
        let has_been_ready = self.has_been_ready;
        let broker_process = self.broker_process(role)?;
        let phase = broker_process.phase;
        let is_dismissed = broker_process.is_dismissed;
        broker_process.vacate();
        if phase == Phase::Starting && broker_process.is_supervised() && !has_been_ready && !is_dismissed {
            bail!("{role} died while it was starting ({status})");
        }
        if phase == Phase::Serving && !is_dismissed {
            let next = if broker_process.is_supervised() { "restarting it" } else { "waiting for it" };
            tracing::error!("{role} stopped ({status}); {next}");
            *self.counts.broker_exits.entry(role).or_default() += 1;
            // Each one's receipt must show that it met an outage.
            for id in Vec::from_iter(self.sandboxes.keys().cloned()) {
                self.note(&id, outage(role, status.to_owned()));
            }
        }
        self.confirmed(role, None);
        Ok(())
    }

    pub(super) fn broker_process(&mut self, role: Role) -> Result<&mut BrokerProcess> {
        self.broker_processes
            .iter_mut()
            .find(|broker_process| broker_process.role == role)
            .context("a message came from no broker")
    }
}

pub(super) fn outage(role: Role, status: String) -> Entry {
    let exit =
        Entry::new(EventKind::BrokerExit, role.name()).reason("broker-died").with(field::EXIT_STATUS, status);
    Entry { outcome: Outcome::Error, ..exit.with(field::FAULT, "broker") }
}
