//! The scans and decisions about one sandbox's artifacts, indexed for looking up.

use std::collections::HashMap;

use anyhow::Result;
use outgate_trace::{Artifact, Decided, SandboxId};

use super::item::Scan;
use super::{Action, Decision};
use crate::database::artifacts::{UnsignedDecision, UnsignedScan};
use crate::{ArtifactRef, Database, SignedDecision};

#[derive(Default)]
pub(super) struct History {
    /// By the artifact's ID, each with the digest that was scanned.
    scans: HashMap<String, (String, Scan)>,
    /// By digest, the oldest first.
    decisions: HashMap<String, Vec<Entry>>,
    pub(super) copies: Vec<RedactedCopy>,
}

struct Entry {
    /// Its line in the chain, or 0.
    seq: u64,
    /// The first format of the database kept none.
    artifact: Option<String>,
    decision: Decision,
}

#[derive(Clone)]
pub(crate) struct RedactedCopy {
    pub(crate) id: String,
    pub(crate) source: String,
    pub(crate) name: String,
    pub(crate) size: u64,
    pub(crate) sha256: String,
    pub(crate) time: String,
}

impl History {
    /// What the database holds from before decisions were signed. Of a later sandbox, only purges are read,
    /// which retention makes even if the signing key has gone.
    pub(super) fn unsigned(database: &Database, id: &SandboxId, predates_signing: bool) -> Result<Self> {
        let mut history = Self::default();
        for UnsignedDecision { artifact, sha256, decision } in
            database.unsigned_decisions(id, predates_signing)?
        {
            history.decisions.entry(sha256).or_default().push(Entry { seq: 0, artifact, decision });
        }
        if predates_signing {
            for UnsignedScan { artifact, sha256, scan } in database.unsigned_scans(id)? {
                history.scans.insert(artifact, (sha256, scan));
            }
            history.copies = database.unsigned_redactions(id)?;
        }
        Ok(history)
    }

    pub(super) fn add(&mut self, Decided { seq, time, what, .. }: Decided<SignedDecision>) {
        let (action, about, destination) = match what {
            SignedDecision::Release { about, destination } => (Action::Release, about, Some(destination)),
            SignedDecision::Reject(about) => (Action::Reject, about, None),
            SignedDecision::Purge(about) => (Action::Purge, about, None),
            SignedDecision::Scan { artifact, sha256, policy, report } => {
                self.scans
                    .insert(artifact, (sha256, Scan { policy, time, report: *report, is_signed: true }));
                return;
            }
            SignedDecision::ReleaseEnd { release, sha256, location, error } => {
                if let Some(entry) =
                    self.decisions.entry(sha256).or_default().iter_mut().rfind(|entry| entry.seq == release)
                {
                    entry.decision.location = location;
                    entry.decision.error = error;
                }
                return;
            }
            SignedDecision::Redact { artifact, source, name, size, sha256, .. } => {
                return self.copies.push(RedactedCopy { id: artifact, source, name, size, sha256, time });
            }
            SignedDecision::Answer { .. } | SignedDecision::Accept { .. } => return,
        };
        let sha256 = about.sha256.clone();
        let artifact = Some(about.artifact.clone());
        let decision = Decision { destination, signed: true, ..Decision::new(action, about, time) };
        self.decisions.entry(sha256).or_default().push(Entry { seq, artifact, decision });
    }

    pub(super) fn add_unsigned_purge(&mut self, about: ArtifactRef, time: String) {
        let entries = self.decisions.entry(about.sha256.clone()).or_default();
        entries.push(Entry { seq: 0, artifact: None, decision: Decision::new(Action::Purge, about, time) });
    }

    pub(super) fn scan_of(&self, artifact: &Artifact) -> Option<Scan> {
        let (sha256, scan) = self.scans.get(&artifact.id)?;
        (*sha256 == artifact.sha256).then(|| scan.clone())
    }

    /// A rejection or a purge is of the bytes, under whatever name. A release is of one artifact.
    pub(super) fn decisions_about(&self, artifact: &Artifact) -> Vec<Decision> {
        let applies = |entry: &&Entry| match entry.decision.action {
            Action::Reject => true,
            Action::Purge => entry.decision.time >= artifact.time,
            Action::Release => entry.artifact.as_ref().is_none_or(|id| *id == artifact.id),
        };
        let entries = self.decisions.get(&artifact.sha256).into_iter().flatten();
        entries.filter(applies).map(|entry| entry.decision.clone()).collect()
    }
}
