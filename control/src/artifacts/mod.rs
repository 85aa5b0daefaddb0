//! A sandbox's artifacts as a reviewer sees them: each upload in the trace, with its scan and the
//! decisions about it from the signed chain.

pub(crate) mod history;
pub(crate) mod item;
mod purge;
mod release;
mod reviewer;
mod scanning;

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;

use anyhow::{Result, ensure};
use outgate_trace::{Artifact, Problem, Role, SandboxId, check_digest, timestamp};
use outgate_workers::{Scanner, UploadPolicy};

use self::history::{History, RedactedCopy};
pub use self::item::{Action, Decision, Item, ItemStatus};
pub use self::purge::{Purged, purge_expired};
pub use self::release::{Exit, Released};
pub(crate) use self::reviewer::{JobKind, ReviewContext, Reviewer};
use crate::database::now;
use crate::evidence::decisions::WriteLock;
use crate::evidence::verification::has_signed_decisions;
use crate::{Database, DecisionLog, SignedDecision, State};

/// One sandbox's artifacts, with their scans and decisions.
pub struct Catalogue {
    state: State,
    id: SandboxId,
    database: Database,
    log: DecisionLog,
    history: History,
    /// Whether the sandbox was opened by a release that kept its decisions in the database alone.
    predates_signing: bool,
    /// Both by the policy's digest. A policy that the database lacks is `None`.
    terms: HashMap<String, Option<UploadPolicy>>,
    scanners: HashMap<String, Scanner>,
}

/// Who decides, and what they have to say.
#[derive(Debug, Clone, serde::Serialize, serde::Deserialize)]
pub struct Actor {
    pub operator: String,
    pub note: Option<String>,
}

impl Catalogue {
    pub fn open(state: &State, id: &SandboxId) -> Result<Self> {
        let database = Database::open(state)?;
        let mut first_events = state.evidence().events(id, &[Role::Control])?.map_while(Result::ok).take(3);
        let predates_signing = !first_events.any(|event| has_signed_decisions(&event));
        let mut catalogue = Self {
            state: state.clone(),
            id: id.clone(),
            log: DecisionLog::open(&database, id)?,
            history: History::unsigned(&database, id, predates_signing)?,
            predates_signing,
            database,
            terms: HashMap::new(),
            scanners: HashMap::new(),
        };
        catalogue.read_on()?;
        Ok(catalogue)
    }

    /// Another file that may hold the sandbox's signing key.
    pub fn offer_key_file(&mut self, path: Option<PathBuf>) {
        self.log.offer_key_file(path);
    }

    fn read_on(&mut self) -> Result<()> {
        for decided in self.log.read_on()? {
            self.history.add(decided);
        }
        Ok(())
    }

    /// Keeps other processes from deciding, and reads what they have decided so far.
    fn lock(&mut self) -> Result<WriteLock> {
        let lock = self.log.lock()?;
        self.read_on().map(|()| lock)
    }

    /// Returns the line's number.
    fn append(&mut self, lock: &WriteLock, what: &SignedDecision) -> Result<u64> {
        let seq = self.log.append(&self.database, lock, what)?;
        self.read_on().map(|()| seq)
    }

    fn record(&mut self, what: &SignedDecision) -> Result<()> {
        let lock = self.lock()?;
        self.append(&lock, what).map(drop)
    }

    fn refresh(&self, item: &mut Item) {
        item.decisions = self.history.decisions_about(&item.artifact);
        item.scan = self.history.scan_of(&item.artifact).or(item.scan.take());
    }

    /// The uploads in their order, and then the redacted copies.
    pub fn items(&mut self) -> Result<Vec<Item>> {
        self.read_on()?;
        let mut items = Vec::new();
        for event in self.state.evidence().events(&self.id, &[Role::UploadBroker])? {
            items
                .extend(Artifact::from_event(&event?).map(|artifact| self.item(artifact, None)).transpose()?);
        }
        for RedactedCopy { id, source, name, size, sha256, time } in self.history.copies.clone() {
            let Some(original) = items.iter().find(|item| item.artifact.id == source) else { continue };
            let copy = Artifact { id, name, size, sha256, time, ..original.artifact.clone() };
            let source = original.artifact.sha256.clone();
            items.push(self.item(copy, Some(source))?);
        }
        Ok(items)
    }

    fn item(&mut self, artifact: Artifact, redacted_from: Option<String>) -> Result<Item> {
        let retention = self.terms(&artifact.policy)?.policy.artifacts.retention;
        let expires = humantime::parse_rfc3339(&artifact.time)
            .ok()
            .zip(retention)
            .map(|(time, kept)| timestamp(time + kept));
        let scan = self.history.scan_of(&artifact);
        let decisions = self.history.decisions_about(&artifact);
        Ok(Item { artifact, redacted_from, expires, scan, decisions })
    }

    pub fn reject(&mut self, item: &Item, by: &Actor) -> Result<()> {
        self.record(&SignedDecision::Reject(item.about(by)))
    }

    /// The policy with this digest as the sandbox had it, whatever has become of its file.
    pub(crate) fn terms(&mut self, digest: &str) -> Result<UploadPolicy> {
        Ok(self.stored_terms(digest)?.map_or_else(UploadPolicy::defaults, Ok)?)
    }

    fn stored_terms(&mut self, digest: &str) -> Result<Option<UploadPolicy>> {
        if let Some(known) = self.terms.get(digest) {
            return Ok(known.clone());
        }
        let terms = self.database.upload_policy(&self.id, digest)?;
        ensure!(
            terms.as_ref().is_none_or(|terms| terms.policy.digest == digest),
            "control.db's copy of the policy {digest} was changed"
        );
        Ok(self.terms.entry(digest.to_owned()).or_insert(terms).clone())
    }

    /// Makes sure that the database has this policy for the sandbox.
    fn keep(&mut self, terms: &UploadPolicy) -> Result<()> {
        self.database.keep_upload_policy(&self.id, terms)?;
        self.terms.insert(terms.policy.digest.clone(), Some(terms.clone()));
        Ok(())
    }

    /// Checks that each artifact has its bytes, or a purge on record, and the policy that it came under.
    pub(crate) fn check_files(&mut self) -> Result<Vec<Problem>> {
        let mut problems = Vec::new();
        let mut checked = HashSet::new();
        for mut item in self.items()? {
            if !self.predates_signing && self.stored_terms(&item.artifact.policy)?.is_none() {
                let what = format!("its copy of the policy {} is gone", item.artifact.policy);
                problems.push(Problem::new(&self.state.database(), 0, what));
            }
            let path = self.path(&item);
            if self.is_purged_on_record(&item) || !checked.insert(path.clone()) {
                continue;
            }
            let Err(problem) = check_digest(path.parent().unwrap_or(&path), &item.artifact.sha256) else {
                continue;
            };
            // It may have been purged a moment ago.
            self.read_on()?;
            self.refresh(&mut item);
            if !self.is_purged_on_record(&item) {
                problems.push(problem);
            }
        }
        Ok(problems)
    }

    fn is_purged_on_record(&self, item: &Item) -> bool {
        let mut decisions = item.decisions.iter();
        decisions
            .any(|decision| decision.action == Action::Purge && (decision.signed || self.predates_signing))
    }

    fn path(&self, item: &Item) -> PathBuf {
        let quarantine = self.state.artifacts();
        let folder = if item.redacted_from.is_some() {
            quarantine.redacted(&self.id)
        } else {
            quarantine.files(&self.id)
        };
        folder.join(&item.artifact.sha256)
    }
}
