//! Carries out an operator's request, and answers once every broker has confirmed it.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;

use anyhow::{Context, Result};
use outgate_link::ToBroker;
use outgate_trace::{Detail, Document, Entry, EventKind, LogError, Role, SandboxId, field, redact, shorten};
use serde::Serialize;
use serde_json::Value;

use super::managed_sandbox::ManagedSandbox;
use super::{Control, LoopEvent};
use crate::Actor;
use crate::client::rpc::{self, ControlCommand, ControlRequest, RpcClient};
use crate::error::{Conflict, Failure, Incomplete};
use crate::evidence::verification::Attestation;

/// A request that has been carried out here, and that some broker has yet to confirm.
pub(super) struct Pending {
    ticket: u64,
    waiting: Vec<Role>,
    done: Result<Value>,
    caller: RpcClient,
    is_withdrawal: bool,
}

impl Pending {
    fn note_hung(&mut self, role: Role) {
        if self.is_withdrawal && self.done.is_ok() {
            self.done = Err(Incomplete::hung(role).into());
        }
    }
}

/// The fields that say who did something.
pub fn operator_detail(by: &Actor) -> Detail {
    Detail::default()
        .with(field::OPERATOR, by.operator.as_str())
        .with(field::NOTE, by.note.clone().map(shorten))
}

pub(super) fn by_operator(entry: Entry, by: &Actor) -> Entry {
    entry.with_detail(operator_detail(by))
}

pub(super) fn value(done: Result<impl Serialize>) -> Result<Value> {
    Ok(serde_json::to_value(done?)?)
}

/// With no caller, a failure is logged.
pub(super) fn answer(caller: Option<&RpcClient>, done: Result<Value>) {
    match (caller, done) {
        (Some(caller), done) => caller.answer(done.map_err(Failure::from)),
        (None, Err(error)) => tracing::warn!("{error:#}"),
        (None, Ok(_)) => {}
    }
}

impl Control {
    /// A stop or a revocation is sent to the brokers by the thread that reads it.
    pub(super) fn listen(&self, listener: UnixListener) -> std::io::Result<()> {
        let stopper = self.stopper.clone();
        let loop_events = self.loop_events.clone();
        rpc::listen(listener, move |order: ControlRequest, descriptors, caller| {
            match &order.task {
                ControlCommand::Stop(which) => {
                    stopper.stop_selected(which, &order.by, caller);
                    return true;
                }
                ControlCommand::Revoke(grant) => {
                    caller.accept().or_log("a revocation goes ahead");
                    stopper.switch.revoke(&grant.sandbox, &grant.id);
                }
                _ => {}
            }
            loop_events.send(LoopEvent::Operator(order, descriptors, caller)).is_ok()
        })
    }

    pub(super) fn obey(
        &mut self,
        ControlRequest { task, by }: ControlRequest,
        descriptors: Vec<OwnedFd>,
        caller: RpcClient,
    ) {
        let started = match task {
            // Each of these is accepted once the disk or the database lets it begin, and answers for itself.
            ControlCommand::Open(new) => self.open_lease(*new, &by, caller.clone()),
            ControlCommand::Resume(which) => return self.resume_selected(&which, by, caller),
            ControlCommand::Rule(id, approval_decision) => {
                return self.rule_on(id, approval_decision, by, caller);
            }
            ControlCommand::BreakGlass(glass) => self.break_glass(*glass, caller.clone()),
            ControlCommand::Stop(which) => return self.stopper.stop_selected(&which, &by, caller),
            ControlCommand::Revoke(grant) => self.revoked(*grant, caller.clone()),
            // These change nothing.
            ControlCommand::Status => return answer(Some(&caller), value(Ok(self.status()))),
            ControlCommand::IsWider(id, rules) => {
                return answer(Some(&caller), value(self.is_wider(&id, &rules)));
            }
            ControlCommand::Attest(id, nonce) => return answer(Some(&caller), value(self.attest(id, nonce))),

            _ if caller.accept().is_err() => return,
            ControlCommand::Switch(id, switch) => self.switch_profile(&id, switch, &by, caller.clone()),
            ControlCommand::Mark(id, step) => self
                .mark(&id, redact(&step).into_owned())
                .map(|()| self.confirm(Ok(Value::Null), caller.clone())),
            ControlCommand::Close(id) => self.close(&id, &by, caller.clone()),
            ControlCommand::Reload(config, switch) => {
                self.reload((*config, descriptors), switch, &by, caller.clone())
            }
            ControlCommand::KeepPolicy(why) => {
                self.keep_policy(why, &by);
                return caller.answer(Ok(Value::Null));
            }
            ControlCommand::NoteAnswers(id) => self.note_answers_later(id, caller.clone()),
            ControlCommand::HoldAttached(id) => {
                return answer(Some(&caller), value(self.hold_attached(&id, descriptors)));
            }
        };
        if let Err(error) = started {
            answer(Some(&caller), Err(error));
        }
    }

    /// One that a request can still change.
    pub(super) fn running(&mut self, id: &SandboxId) -> Result<&mut ManagedSandbox> {
        let is_appliance = self.launch.kind == crate::Kind::Appliance;
        let managed = self.sandboxes.get_mut(id).filter(|managed| managed.lease.is_some() || !is_appliance);
        Ok(managed
            .filter(|managed| managed.closing.is_none())
            .ok_or_else(|| Conflict(format!("{id} is not running")))?)
    }

    fn mark(&mut self, id: &SandboxId, step: String) -> Result<()> {
        let before = self.running(id)?.chain.set_step(Some(step.clone()));
        let uptime = outgate_fence::uptime().as_millis() as u64;
        let recorded =
            self.record(id, Entry::new(EventKind::SandboxMark, &step).with(field::UPTIME_MS, uptime));
        if recorded.is_err() {
            self.running(id)?.chain.set_step(before);
        }
        recorded
            .map(|()| self.tell_all(ToBroker::Mark(id.clone(), step)))
            .context("the step could not be recorded")
    }

    fn attest(&self, sandbox: SandboxId, nonce: String) -> Result<String> {
        let (checkpoints, loss) = match (self.sandboxes.get(&sandbox), self.sealing.get(&sandbox)) {
            (Some(managed), _) => (managed.heads.count(), managed.history.loss.clone()),
            (None, Some(sealing)) => (sealing.checkpoints, None),
            (None, None) => return Err(Conflict(format!("{sandbox} is not running")).into()),
        };
        Ok(Document::Attestation.sign(&Attestation { sandbox, nonce, checkpoints, loss }, &self.key)?)
    }

    /// Answers once every broker has carried out all that it has been sent. A busy broker may take its time,
    /// since one that hangs is found by its heartbeat.
    pub(super) fn confirm(&mut self, done: Result<Value>, caller: RpcClient) {
        self.await_brokers(Pending { ticket: 0, waiting: Vec::new(), done, caller, is_withdrawal: false });
    }

    /// The same for a request that cuts streams, which a broker that has hung may still hold open.
    pub(super) fn confirm_withdrawal(&mut self, done: Result<Value>, caller: RpcClient) {
        self.await_brokers(Pending { ticket: 0, waiting: Vec::new(), done, caller, is_withdrawal: true });
    }

    fn await_brokers(&mut self, mut pending: Pending) {
        self.tickets += 1;
        pending.ticket = self.tickets;
        // One that is away has no streams, and is briefed afresh when it comes.
        for broker_process in
            self.broker_processes.iter().filter(|broker_process| broker_process.is_present())
        {
            if broker_process.is_hung() {
                pending.note_hung(broker_process.role);
            } else {
                broker_process.send(ToBroker::Confirm(self.tickets));
                pending.waiting.push(broker_process.role);
            }
        }
        self.pending.push(pending);
        self.answer_operators();
    }

    /// With no ticket, the broker has gone, and every request is as good as done.
    pub(super) fn confirmed(&mut self, role: Role, ticket: Option<u64>) {
        let is_hung = self
            .broker_processes
            .iter()
            .any(|broker_process| broker_process.role == role && broker_process.is_hung());
        for pending in &mut self.pending {
            if pending.waiting.contains(&role) && ticket.is_none_or(|ticket| ticket == pending.ticket) {
                pending.waiting.retain(|waiting| *waiting != role);
                if is_hung {
                    pending.note_hung(role);
                }
            }
        }
        self.answer_operators();
    }

    fn answer_operators(&mut self) {
        for Pending { done, caller, .. } in self.pending.extract_if(.., |pending| pending.waiting.is_empty())
        {
            answer(Some(&caller), done);
        }
    }
}
