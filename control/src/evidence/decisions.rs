//! The signed log of decisions that are made outside a sandbox's trace: scans, releases, late answers and accepted
//! changes.
//!
//! Each is a line of a signed chain. No signature can show that a chain's last lines were removed, so the
//! database keeps each line's digest too. Those rows can make a verification fail, and never make it pass.

use std::fs::{File, OpenOptions};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use outgate_trace::{Decided, DecisionChain, LogError, Problem, PublicKey, SandboxId, SigningKey};
use outgate_workers::Report;
use serde::{Deserialize, Serialize};

use crate::database::decisions::DecisionDigest;
use crate::state::private_folder;
use crate::{Actor, Approval, BadInput, Database, State, keys};

/// One entry of a sandbox's chain of decisions.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(tag = "action", rename_all = "kebab-case")]
pub enum SignedDecision {
    /// It replaces any earlier report on the artifact. `policy` is the digest that it was made under.
    Scan {
        artifact: String,
        sha256: String,
        policy: String,
        report: Box<Report>,
    },
    /// It is signed before the copy is made.
    Release {
        #[serde(flatten)]
        about: ArtifactRef,
        destination: String,
    },
    /// How the release on line `release` went.
    ReleaseEnd {
        release: u64,
        sha256: String,
        location: Option<String>,
        error: Option<String>,
    },
    Reject(ArtifactRef),
    Purge(ArtifactRef),
    /// A copy of `source` without its secrets, which is an artifact of its own.
    Redact {
        artifact: String,
        source: String,
        name: String,
        size: u64,
        sha256: String,
        operator: String,
    },
    /// An answer that no running `control` took.
    Answer {
        approval: Box<Approval>,
    },
    /// An operator accepted what the sandbox did to a policy or a lockfile.
    Accept {
        path: PathBuf,
        before: Option<String>,
        after: String,
        operator: String,
    },
}

/// An artifact, and who decided about it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ArtifactRef {
    pub artifact: String,
    pub sha256: String,
    /// As it was at that moment.
    pub verdict: Option<String>,
    #[serde(flatten)]
    pub by: Actor,
}

/// Reads and extends one sandbox's chain of decisions.
pub struct DecisionLog {
    state: State,
    id: SandboxId,
    /// `None` if not even the public key is known.
    chain: Option<(PublicKey, DecisionChain)>,
    key: Option<Arc<SigningKey>>,
    /// Where the key may be, if it is not the state folder's own.
    key_files: Vec<PathBuf>,
}

/// Keeps other writers out of one chain, until it is dropped.
pub(crate) struct WriteLock {
    _file: File,
}

impl DecisionLog {
    pub fn open(database: &Database, id: &SandboxId) -> Result<Self> {
        let state = database.state.clone();
        let record = database.find(id)?;
        let public = match &record {
            Some(record) => record.public_key.parse().ok(),
            None => keys::own_public_key(&state),
        };
        let chain =
            public.map(|key: PublicKey| (key.clone(), DecisionChain::new(&state.evidence(), id, &key)));
        let key_files = Vec::from_iter(record.and_then(|record| record.signing_key));
        Ok(Self { state, id: id.clone(), chain, key: None, key_files })
    }

    pub(crate) fn use_key(&mut self, key: Arc<SigningKey>) {
        self.key = Some(key);
    }

    /// Another file that may hold the sandbox's signing key.
    pub fn offer_key_file(&mut self, path: Option<PathBuf>) {
        self.key_files.extend(path);
    }

    pub fn key(&mut self) -> Result<Arc<SigningKey>> {
        if let (None, Some((public, _))) = (&self.key, &self.chain) {
            self.key = keys::signing_key_of(&self.state, public, &self.key_files).map(Arc::new);
        }
        let Some(key) = &self.key else {
            bail!(BadInput(format!(
                "the key that signed {} is not here; name the policy that has its trace.signing_key with --policy",
                self.id
            )));
        };
        Ok(key.clone())
    }

    /// The decisions since the last call, with their signature checked.
    pub fn read_on(&mut self) -> Result<Vec<Decided<SignedDecision>>> {
        let Some((_, chain)) = &mut self.chain else { return Ok(Vec::new()) };
        chain.read_on().map_err(|problem| altered(&self.id, &problem))
    }

    /// All of them, once it is known that none has been removed.
    pub(crate) fn read_whole(mut self, database: &Database) -> Result<Vec<Decided<SignedDecision>>> {
        let Some((_, chain)) = &mut self.chain else { return Ok(Vec::new()) };
        database.read_decisions(&self.id, chain)?.map_err(|problem| altered(&self.id, &problem))
    }

    pub(crate) fn lock(&self) -> Result<WriteLock> {
        let evidence = self.state.evidence();
        private_folder(&evidence.decisions_folder())?;
        let path = evidence.decisions_file(&self.id);
        let file = OpenOptions::new().append(true).create(true).mode(0o600).open(&path)?;
        file.lock()?;
        if file.metadata()?.len() == 0 {
            let folder = File::open(evidence.decisions_folder())?;
            // Under sudo, the file must still be one that `control` can read.
            if rustix::process::geteuid().is_root() {
                let owner = folder.metadata()?;
                fchown(&file, Some(owner.uid()), Some(owner.gid()))
                    .or_log("the decisions' file kept its owner");
            }
            folder.sync_all()?;
        }
        Ok(WriteLock { _file: file })
    }

    /// Returns the line's number once it is on the disk. The chain must have been read since the lock was taken.
    pub(crate) fn append(
        &mut self,
        database: &Database,
        _: &WriteLock,
        what: &SignedDecision,
    ) -> Result<u64> {
        let key = self.key()?;
        let (_, chain) = self.chain.as_ref().context("the sandbox's public key is not known")?;
        // Going on from a chain that was cut would sign the cut.
        let last = chain.head().seq;
        let anchors = database.anchors(&self.id, last)?;
        check_anchors(chain, &anchors, &anchors, last, &self.state.database())
            .map_err(|problem| altered(&self.id, &problem))?;
        let next = chain.sign(what, &key)?;
        database.durably(|| database.set_anchor(&self.id, &next.head, false))?;
        chain.append(&next)?;
        // The line stands even if this fails, and a row that is pending vouches for it too.
        database.set_anchor(&self.id, &next.head, true).or_log("a decision's row stays pending");
        Ok(next.head.seq)
    }

    /// For a decision that depends on no other.
    pub fn record(&mut self, database: &Database, what: &SignedDecision) -> Result<()> {
        let lock = self.lock()?;
        self.read_on()?;
        self.append(database, &lock, what).map(drop)
    }
}

fn altered(id: &SandboxId, problem: &Problem) -> anyhow::Error {
    crate::error::Conflict(format!("the decisions about {id} don't verify: {problem}")).into()
}

/// Checks the chain's lines from `first` on. `before` was read before the chain, and `after` after it, so a
/// decision that is being made meanwhile is no mismatch.
fn check_anchors(
    chain: &DecisionChain,
    before: &[DecisionDigest],
    after: &[DecisionDigest],
    first: u64,
    database: &Path,
) -> Result<(), Problem> {
    for anchor in before.iter().filter(|anchor| anchor.is_written) {
        chain.check_reaches(&anchor.head)?;
    }
    let mut after = after.iter();
    for seq in first.max(1)..=chain.head().seq {
        if !after
            .next()
            .is_some_and(|anchor| anchor.head.seq == seq && chain.check_reaches(&anchor.head).is_ok())
        {
            return Err(Problem::new(
                database,
                0,
                format!("its record of decision {seq} was removed or changed"),
            ));
        }
    }
    Ok(())
}

impl Database {
    /// Reads the chain, and checks all of it against the rows. The outer error is the database's.
    pub(crate) fn read_decisions(
        &self,
        id: &SandboxId,
        chain: &mut DecisionChain,
    ) -> Result<Result<Vec<Decided<SignedDecision>>, Problem>> {
        let before = self.anchors(id, 0)?;
        let read = chain.read_on();
        let after = self.anchors(id, 0)?;
        Ok(read.and_then(|decisions| {
            check_anchors(chain, &before, &after, 0, &self.state.database()).map(|()| decisions)
        }))
    }
}
