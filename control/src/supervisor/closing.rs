//! Closes one of many sandboxes: the brokers let go, the last uploads are scanned, and the trace is sealed.

use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow, bail};
use outgate_brokers::StagedFile;
use outgate_brokers::link::ToBroker;
use outgate_fence::Channel;
use outgate_trace::{Document, Entry, Evidence, Head, Outcome, Role, SandboxId, flush_files, sha256_hex};

use super::operator::by_operator;
use super::tenant::Tenant;
use super::{Control, Notice};
use crate::error::{Conflict, Failure};
use crate::orders::Reply;
use crate::receipt::Receipt;
use crate::{Decider, Detail, Kind, Registry, log};

const SEAL_RETRY: Duration = Duration::from_secs(5);

pub(super) struct Closing {
    detail: Detail,
    /// The brokers that have yet to say where their chains end.
    pub(super) waiting: Vec<Role>,
    /// Once they all have: when to stop waiting for scans.
    pub(super) patience_ends: Option<SystemTime>,
    operators: Vec<Channel>,
}

pub(crate) struct Sealed {
    pub(super) is_sealed: bool,
    pub(super) result: Result<()>,
    pub(super) own_head: Head,
    /// The lockfiles that it was opened with, and their digests now.
    lockfiles: Vec<(PathBuf, String)>,
    /// If it failed for want of room, most likely.
    to_retry: Option<Box<(Tenant, Detail)>>,
}

impl Control {
    /// The operator is answered once there is a receipt.
    pub(super) fn close(&mut self, id: &SandboxId, by: &Decider, operator: Channel) {
        let detail = by_operator(Entry::new("", ""), by).detail.into_map();
        let refusal = match self.sealing.get_mut(id) {
            Some(operators) => return operators.push(operator),
            None => self.check_closable(id).err(),
        };
        match refusal {
            Some(error) => _ = operator.send(&Reply::Err(error.into()), &[]),
            None if *id == self.launch.sandbox => self.begin_ending(detail, Some(operator)),
            None => {
                self.begin_closing(id, detail);
                let closing = self.tenants.get_mut(id).and_then(|tenant| tenant.closing.as_mut());
                closing
                    .into_iter()
                    .zip([operator])
                    .for_each(|(closing, operator)| closing.operators.push(operator));
            }
        }
    }

    fn check_closable(&self, id: &SandboxId) -> Result<()> {
        match (self.tenants.get(id), self.launch.kind) {
            (Some(tenant), _) if tenant.closing.is_some() => return Ok(()),
            (None, _) => bail!(Conflict(format!("{id} is not running"))),
            (_, Kind::Run) => {
                bail!(Conflict(format!(
                    "{id} closes when its command ends; end that, or cut it off with `outgate stop {id}`"
                )))
            }
            (_, Kind::Appliance) if *id == self.launch.sandbox => {
                bail!(Conflict("this is an appliance's own trace, which ends with it".to_owned()))
            }
            _ => {}
        }
        self.check_not_ending()
    }

    pub(super) fn expire_lease(&mut self, id: &SandboxId, now: SystemTime) {
        let Some(lease) = self.tenants.get_mut(id).and_then(|tenant| tenant.lease.as_mut()) else { return };
        // If this is the end of `control`, the next one finds it expired.
        if lease.expires.take_if(|expires| *expires <= now).is_some() && self.ending.is_none() {
            self.begin_closing(id, Detail::from_iter([("timed_out".to_owned(), true.into())]));
        }
    }

    /// It cuts first, whatever can be written.
    pub(super) fn begin_closing(&mut self, id: &SandboxId, detail: Detail) {
        let Some(tenant) = self.tenants.get_mut(id).filter(|tenant| tenant.closing.is_none()) else { return };
        let waiting = Role::BROKERS.into();
        tenant.closing =
            Some(Closing { detail: detail.clone(), waiting, patience_ends: None, operators: Vec::new() });
        self.tell_all(&ToBroker::Close(id.clone()));
        if let Err(error) = self.registry.begin_closing(id, &detail) {
            log(format_args!(
                "{id} is cut off, but a restart before it is sealed would open it again: {error}"
            ));
        }
        // A broker that hangs is then replaced.
        self.confirm(Ok(serde_json::Value::Null), None);
        self.schedule(id);
    }

    pub(super) fn closed_at(&mut self, role: Role, id: &SandboxId, end: Result<Head, String>) {
        let end = end.map(|head| self.advance(role, id, &head));
        let (patience, Some(tenant)) = (self.review_patience(), self.tenants.get_mut(id)) else { return };
        tenant.damage =
            tenant.damage.take().or(end.err().map(|why| format!("{role}: {}", outgate_trace::shorten(why))));
        let Some(closing) = tenant.closing.as_mut().filter(|closing| closing.waiting.contains(&role)) else {
            return;
        };
        closing.waiting.retain(|waiting| *waiting != role);
        if closing.waiting.is_empty() {
            closing.patience_ends = Some(SystemTime::now() + patience);
            self.last_review(id);
            self.schedule(id);
            self.seal_if_done(id);
        }
    }

    pub(super) fn seal_if_done(&mut self, id: &SandboxId) {
        let is_done = self.tenants.get(id).is_some_and(|tenant| {
            let end = tenant.closing.as_ref().and_then(|closing| closing.patience_ends);
            end.is_some_and(|end| tenant.review.is_idle() || end <= SystemTime::now())
        });
        if is_done {
            self.seal_aside(id);
        }
    }

    pub(super) fn seal_aside(&mut self, id: &SandboxId) {
        let Some(mut tenant) = self.tenants.remove(id) else { return };
        let Some(Closing { detail, operators, .. }) = tenant.closing.take() else { return };
        tenant.timer.into_iter().for_each(|time| _ = self.timers.remove(&(time, id.clone())));
        let known_by = tenant.lease.take().map(|lease| lease.particulars).unwrap_or_default();
        for address in known_by.addresses.iter() {
            if self.by_address.get(address) == Some(id) {
                self.by_address.remove(address);
            }
        }
        _ = known_by
            .token_sha256
            .map(|digest| std::fs::remove_dir_all(self.launch.state.client_files_for(&digest)));
        if let Some(digest) = known_by.pins
            && self.pins.get_mut(&digest).is_some_and(|(_, users)| std::mem::replace(users, *users - 1) == 1)
        {
            self.pins.remove(&digest);
            self.tell(Role::PkgBroker, &ToBroker::Pins(digest, None));
        }
        self.sealing.insert(id.clone(), operators);
        let (evidence, notices) = (self.launch.state.evidence(), self.notices.clone());
        let watched = self.registry.watches_of(id).unwrap_or_default();
        self.sealers.run(move || {
            let entry =
                Entry { detail: detail.clone().into(), ..Entry::new("sandbox.close", tenant.id.as_str()) };
            let digest = |path: PathBuf| {
                let contents = outgate_pkg_broker::read_lockfile(&path);
                (path, contents.map_or(Registry::UNREADABLE.to_owned(), |bytes| sha256_hex(&bytes)))
            };
            let lockfiles = watched.into_iter().map(|watch| digest(watch.path)).collect();
            let (id, sealed) = (tenant.id.clone(), tenant.seal(&evidence, entry));
            let to_retry =
                (sealed.result.is_err() && tenant.damage.is_none()).then(|| Box::new((tenant, detail)));
            _ = notices.send(Notice::Sealed(id, Sealed { lockfiles, to_retry, ..sealed }));
        });
    }

    pub(super) fn sealed(&mut self, id: &SandboxId, sealed: Sealed) {
        let Sealed { is_sealed, result, own_head, lockfiles, to_retry } = sealed;
        let result = match to_retry.map(|kept| *kept) {
            // It stays on record as closing, so the next `control` tries again.
            Some(_) if self.ending.is_some() => result,
            Some((tenant, detail)) => {
                let patience_ends = Some(SystemTime::now() + SEAL_RETRY);
                let closing =
                    Some(Closing { detail, waiting: Vec::new(), patience_ends, operators: Vec::new() });
                self.tenants.insert(id.clone(), Tenant { closing, ..tenant });
                self.schedule(id);
                result.context(format!("{id} is cut off, and will be closed once that works"))
            }
            None => {
                self.counts.closed += 1;
                self.shipper.finish(id, own_head.seq);
                let settle = |(path, now): &(PathBuf, String)| {
                    self.registry.settle(id.as_str(), path, Some(now)).map(drop)
                };
                let settled = lockfiles.iter().try_for_each(settle);
                result
                    .and(self.registry.end(id, is_sealed, self.current.policy().trace_retention))
                    .and(settled)
            }
        };
        if let Err(error) = &result {
            log(format_args!("{id}: {error:#}"));
        }
        let reply: Reply = result.map(|()| serde_json::Value::Null).map_err(Failure::from);
        self.sealing.remove(id).into_iter().flatten().for_each(|operator| _ = operator.send(&reply, &[]));
    }
}

impl Tenant {
    /// Records `last`, signs the seal and writes the receipt.
    pub(super) fn seal(&mut self, evidence: &Evidence, last: Entry) -> Sealed {
        let sealed = match self.damage.clone() {
            Some(why) => {
                self.abort(evidence, last, &anyhow!("{why}"));
                Err(anyhow!("the trace is not sealed, since the end of a chain is not known: {why}"))
            }
            None if self.heads.is_sealed() => Ok(()),
            None => self.sign_last(evidence, last, true).context("could not seal the trace"),
        };
        let (is_sealed, own_head) = (sealed.is_ok(), self.heads.head(Role::Control));
        let result = sealed.and_then(|()| {
            self.write_receipt(evidence).context("the trace is sealed, but its receipt could not be written")
        });
        Sealed { is_sealed, result, own_head, lockfiles: Vec::new(), to_retry: None }
    }

    /// Signs what there is, with no seal, since some chain's end is unknown.
    pub(super) fn abort(&mut self, evidence: &Evidence, last: Entry, error: &anyhow::Error) {
        let entry = Entry { event: "sandbox.abort", outcome: Outcome::Error, ..last };
        let entry =
            entry.reason("broker-failed").with("fault", "broker").with("message", format!("{error:#}"));
        if let Err(error) = self.sign_last(evidence, entry, false) {
            log(format_args!("could not record sandbox.abort: {error}"));
        }
    }

    fn sign_last(&mut self, evidence: &Evidence, last: Entry, seals: bool) -> std::io::Result<()> {
        self.record(last)?;
        flush_files(&[evidence.file(Role::Control, &self.id)])?;
        self.heads.advance(Role::Control, self.chain.head());
        self.heads.sign(seals)?;
        flush_files(&[evidence.heads_file(&self.id)])
    }

    fn write_receipt(&self, evidence: &Evidence) -> std::io::Result<()> {
        let (id, heads) = (&self.id, self.heads.heads().clone());
        let receipt = Receipt::read(evidence, id, Some(&self.profile), heads, self.switch.is_stopped)?;
        let mut file = StagedFile::create(&evidence.receipts_folder())?;
        file.write(Document::Receipt.sign(&receipt, self.heads.key())?.as_bytes())?;
        file.sync().and_then(|()| file.commit(&format!("{id}.json"))).map(drop)
    }
}
