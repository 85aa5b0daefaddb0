//! The signed record of how far each chain had got.
//!
//! Every checkpoint is kept. A broker that later rewrites its own chain then contradicts a
//! signature that it can't replace.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::events::FORMAT_VERSION;
use crate::flush::lost;
use crate::line_file::LineFile;
use crate::signed::SignedHeads;
use crate::{Entry, Evidence, Head, PublicKey, Role, SandboxId, SigningKey, Unflushed, timestamp};

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Checkpoint {
    v: u32,
    seq: u64,
    time: String,
    sandbox: SandboxId,
    /// Every writer had stopped, so each file ends at its head.
    pub(crate) sealed: bool,
    pub(crate) heads: BTreeMap<Role, Head>,
    /// The SHA-256 of the receipt that goes with this seal.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) receipt: Option<String>,
}

pub(crate) const UNREADABLE: &str = "this line is not a signed checkpoint";

/// The signature covers the checkpoint's exact bytes, so no canonical form is needed.
#[derive(Serialize, Deserialize)]
struct Signed<'a> {
    #[serde(borrow)]
    checkpoint: &'a RawValue,
    signature: &'a str,
}

impl Checkpoint {
    /// Reads the checkpoint that must be on line `seq`.
    pub(crate) fn read(
        line: &[u8],
        seq: u64,
        sandbox: &SandboxId,
        key: &PublicKey,
    ) -> Result<Self, &'static str> {
        let checkpoint = Self::read_anywhere(line, sandbox, key)?;
        if checkpoint.seq == seq { Ok(checkpoint) } else { Err("a checkpoint was removed, added or moved") }
    }

    fn read_anywhere(line: &[u8], sandbox: &SandboxId, key: &PublicKey) -> Result<Self, &'static str> {
        let signed: Signed<'_> = serde_json::from_slice(line).map_err(|_| UNREADABLE)?;
        if !key.signed("heads", signed.checkpoint.get().as_bytes(), signed.signature) {
            return Err("the signature is wrong: the line was edited, or signed with another key");
        }
        let checkpoint: Self = serde_json::from_str(signed.checkpoint.get()).map_err(|_| UNREADABLE)?;
        match checkpoint {
            Self { v, .. } if v != FORMAT_VERSION => {
                Err("this checkpoint has a newer format; upgrade Outgate")
            }
            _ if checkpoint.sandbox != *sandbox => Err("this checkpoint belongs to another sandbox"),
            _ => Ok(checkpoint),
        }
    }
}

/// Appends checkpoints to one sandbox's file of heads.
pub struct HeadLog {
    file: LineFile,
    key: Arc<SigningKey>,
    last: Checkpoint,
}

impl HeadLog {
    /// Also returns the event to record, if a damaged end was set aside.
    ///
    /// Only the last checkpoints are checked, since they say all that the others did.
    pub fn open(
        evidence: &Evidence,
        sandbox: &SandboxId,
        key: Arc<SigningKey>,
    ) -> io::Result<(Self, Option<Entry>)> {
        let path = evidence.heads_file(sandbox);
        let public = key.public();
        let mut count = 0;
        let mut last_line = Vec::new();
        let mut file = LineFile::open(&path, |line| {
            let is_whole = serde_json::from_slice::<Signed<'_>>(line).is_ok();
            if is_whole {
                count += 1;
                line.clone_into(&mut last_line);
            }
            Ok(is_whole)
        })?;
        file.rest();
        let last = match count {
            0 => Checkpoint {
                v: FORMAT_VERSION,
                seq: 0,
                time: String::new(),
                sandbox: sandbox.clone(),
                sealed: false,
                heads: Role::ALL.map(|role| (role, Head::default())).into(),
                receipt: None,
            },
            _ => Checkpoint::read(&last_line, count, sandbox, &public)
                .map_err(|what| lost(&path, format_args!("line {count}: {what}")))?,
        };
        let repair = file.set_debris_aside(&evidence.set_aside_folder(Role::Control, sandbox))?;
        let mut log = Self { file, key, last };
        if repair.is_some() {
            // A checkpoint beyond the damage still says what the chains held.
            let text = std::fs::read(&path)?;
            for line in text.split(|byte| *byte == b'\n').skip(count as usize) {
                for (role, head) in
                    Checkpoint::read_anywhere(line, sandbox, &public).iter().flat_map(|later| &later.heads)
                {
                    log.advance(*role, head);
                }
            }
        }
        Ok((log, repair.map(|entry| Entry { target: "heads".to_owned(), ..entry })))
    }

    /// How many checkpoints have been signed.
    pub fn count(&self) -> u64 {
        self.last.seq
    }

    /// Fails with a [loss](crate::is_loss) if the file has been removed, moved or changed.
    pub fn check_in_place(&self) -> io::Result<()> {
        self.file.check_in_place()
    }

    pub fn unflushed(&self) -> Unflushed {
        self.file.unflushed()
    }

    /// Every head in the file, with the present ones as the chains' ends. It is for reading the chains before a seal.
    pub fn to_be_sealed(&self, evidence: &Evidence) -> io::Result<SignedHeads> {
        self.check_in_place()?;
        let (mut signed, problem) = SignedHeads::read(evidence, &self.last.sandbox, &self.key.public());
        if let Some(problem) = problem {
            return Err(problem.into());
        }
        signed.add(&self.last.heads);
        signed.is_sealed = true;
        Ok(signed)
    }

    pub fn is_sealed(&self) -> bool {
        self.last.sealed
    }

    pub fn head(&self, role: Role) -> Head {
        self.last.heads.get(&role).cloned().unwrap_or_default()
    }

    pub fn heads(&self) -> &BTreeMap<Role, Head> {
        &self.last.heads
    }

    pub fn key(&self) -> &SigningKey {
        &self.key
    }

    /// A head only ever moves forward.
    pub fn advance(&mut self, role: Role, head: &Head) {
        if head.seq > self.head(role).seq {
            self.last.heads.insert(role, head.clone());
        }
    }

    /// The chains must be on the disk up to their heads. The checkpoint is not, until its file is flushed.
    pub fn sign(&mut self) -> io::Result<()> {
        self.append(false, None)
    }

    /// The same, saying also that every chain ends at its head, and which receipt sums them up.
    pub fn seal(&mut self, receipt: Option<&str>) -> io::Result<()> {
        self.append(true, receipt.map(|text| crate::sha256_hex(text.as_bytes())))
    }

    fn append(&mut self, sealed: bool, receipt: Option<String>) -> io::Result<()> {
        let next = Checkpoint {
            v: FORMAT_VERSION,
            seq: self.last.seq + 1,
            time: timestamp(SystemTime::now()),
            sandbox: self.last.sandbox.clone(),
            sealed,
            heads: self.last.heads.clone(),
            receipt,
        };
        let checkpoint = serde_json::value::to_raw_value(&next)?;
        let signature = self.key.sign("heads", checkpoint.get().as_bytes());
        let mut line = serde_json::to_vec(&Signed { checkpoint: &checkpoint, signature: &signature })?;
        line.push(b'\n');
        let written = self.file.append(&line);
        self.file.rest();
        written.map(|()| self.last = next)
    }
}
