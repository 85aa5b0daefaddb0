//! Ends one sandbox's trace with its last event, its receipt and its seal.

use std::io;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow};
use outgate_trace::recording::RECORDING_ROLES;
use outgate_trace::{
    DecisionChain, Document, Entry, EventKind, Evidence, LogError, Outcome, Problem, Role, StagedFile, field,
    ignore_missing, is_loss, timestamp,
};
use serde::de::IgnoredAny;

use super::loss::lost_entry;
use super::managed_sandbox::ManagedSandbox;
use crate::evidence::receipt::Receipt;
use crate::recording::remove_replayed_files;

impl ManagedSandbox {
    /// Whether it can never be sealed. After any other failure, a later try may work.
    pub(super) fn is_unsealable(&self) -> bool {
        self.history.loss.is_some() || self.damage.is_some()
    }

    /// Records `last`, checks every chain against its heads, and signs the receipt and the seal.
    pub(super) fn seal(
        &mut self,
        evidence: &Evidence,
        last: Entry,
        retention: Option<Duration>,
    ) -> Result<()> {
        if !self.is_unsealable() {
            match self.try_to_seal(evidence, last.clone(), retention) {
                Err(error) if is_loss(&error) => {
                    self.note(lost_entry(error.to_string())).or_log("a loss of evidence was not recorded");
                }
                sealed => return sealed.context("could not seal the trace"),
            }
        }
        let error = match (&self.history.loss, &self.damage) {
            (Some(why), _) => anyhow!("the trace is not sealed, since evidence was lost: {why}"),
            (None, why) => anyhow!(
                "the trace is not sealed, since the end of a chain is not known: {}",
                why.as_deref().unwrap_or_default()
            ),
        };
        self.abort(last, &error);
        Err(error)
    }

    /// Signs what there is, with no seal.
    pub(super) fn abort(&mut self, last: Entry, error: &anyhow::Error) {
        let entry = Entry { kind: EventKind::SandboxAbort, outcome: Outcome::Error, ..last };
        let entry = entry
            .reason("broker-failed")
            .with(field::FAULT, "broker")
            .with(field::MESSAGE, format!("{error:#}"));
        let signed = self.record(entry).and_then(|()| self.flush_chain()).and_then(|()| self.heads.sign());
        if let Err(error) = signed.and_then(|()| self.heads.unflushed().flush()) {
            tracing::warn!("could not record sandbox.abort: {error}");
        }
    }

    fn flush_chain(&mut self) -> io::Result<()> {
        if self.is_unflushable {
            return Err(io::Error::other("an earlier flush of the trace failed"));
        }
        self.chain.unflushed().flush().inspect_err(|error| self.is_unflushable = is_loss(error))?;
        self.heads.advance(Role::Control, self.chain.head());
        Ok(())
    }

    fn try_to_seal(
        &mut self,
        evidence: &Evidence,
        last: Entry,
        retention: Option<Duration>,
    ) -> io::Result<()> {
        if !self.history.is_closed {
            self.record(last)?;
        }
        self.flush_chain()?;
        for role in RECORDING_ROLES.into_iter().filter(|_| self.history.is_recorded) {
            evidence.recording(role, &self.id).flush()?;
        }
        if let Some(replay) = self.history.replay.as_ref().filter(|_| self.history.is_closed) {
            remove_replayed_files(evidence, replay);
        }
        let signed = self.heads.to_be_sealed(evidence)?;
        let mut receipt = Receipt::new(&self.id, Some(&self.profile));
        receipt.read(|role, each| signed.read_chain(role, each).map_err(io::Error::from))?;
        self.totals = Some(Box::new(std::mem::take(&mut receipt.totals)));
        receipt.heads.clone_from(self.heads.heads());
        let mut decisions = DecisionChain::new(evidence, &self.id, &self.heads.key().public());
        decisions.read_on::<IgnoredAny>()?;
        receipt.decisions = decisions.head();
        if receipt.decisions.seq < self.history.signed_scans {
            return Err(Problem::new(decisions.path(), 0, "some of its scans have been removed").into());
        }
        receipt.keep_until =
            retention.filter(|_| self.history.is_closed).map(|kept| timestamp(SystemTime::now() + kept));

        let text = Document::Receipt.sign(&receipt, self.heads.key())?;
        let mut file =
            StagedFile::create(&evidence.receipts_folder()).map_err(|error| match error.kind() {
                io::ErrorKind::NotFound => {
                    io::Error::new(io::ErrorKind::InvalidData, "the folder of receipts was removed")
                }
                _ => error,
            })?;
        file.write(text.as_bytes())?;
        file.sync()?;
        file.commit(&format!("{}.json", self.id))?;
        let sealed = self.heads.seal(Some(&text)).and_then(|()| self.heads.unflushed().flush());
        sealed.inspect_err(|_| {
            ignore_missing(std::fs::remove_file(evidence.receipt_file(&self.id)))
                .or_log("an unsealed receipt was not removed");
        })
    }
}
