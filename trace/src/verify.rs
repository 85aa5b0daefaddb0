//! Checks all the files of a sandbox's evidence against its signatures.

use std::collections::{BTreeMap, HashSet};
use std::fs::File;
use std::io;
use std::path::Path;

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use crate::events::EventKind;
use crate::signed::{Cause, SignedHeads};
use crate::{
    DecisionChain, Document, Event, Evidence, Head, Problem, PublicKey, Role, SandboxId, copy_hashed, field,
    sha256_hex,
};

/// What is known of the sandbox from outside its files.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Expected {
    /// It was sealed, so a missing seal means that the heads were cut.
    Sealed,
    /// It is open. Only this lets a trace pass with no seal, so it must rest on a signature.
    Running,
    /// Its owner may have died without sealing it.
    Abandoned,
}

/// The state in which verification found a trace.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Sealed,
    Open,
    /// Sound as far as it goes, but nothing shows where it ended: a crash and a cut look alike.
    Torn,
    Altered,
}

impl Status {
    pub fn is_whole(self) -> bool {
        matches!(self, Self::Sealed | Self::Open)
    }
}

/// The result of verifying one sandbox's trace.
#[derive(Debug, Serialize)]
pub struct Verification {
    pub status: Status,
    /// Whether the seal is that of a pause, after which the sandbox could go on.
    pub paused: bool,
    pub events: u64,
    /// Events after the last signed head. Only the chain vouches for them.
    pub unsigned: u64,
    pub decisions: u64,
    /// How many recorded exchanges were checked, and how many the trace names whose recording has been removed.
    pub exchanges: u64,
    pub removed_exchanges: u64,
    pub problems: Vec<Problem>,
    #[serde(skip)]
    pub checkpoints: u64,
    #[serde(skip)]
    pub break_glass: bool,
}

impl Verification {
    pub(crate) fn new(status: Status) -> Self {
        Self {
            status,
            paused: false,
            events: 0,
            unsigned: 0,
            decisions: 0,
            exchanges: 0,
            removed_exchanges: 0,
            problems: Vec::new(),
            checkpoints: 0,
            break_glass: false,
        }
    }

    /// Adds a problem, and lowers the status to match.
    pub fn add(&mut self, problem: Problem) {
        let is_only_torn = problem.cause == Cause::DamagedEnd && self.status != Status::Altered;
        self.status = if is_only_torn { Status::Torn } else { Status::Altered };
        if !self.problems.contains(&problem) {
            self.problems.push(problem);
        }
    }
}

/// The part of a receipt that ties it to the other files.
#[derive(Deserialize)]
struct Sealing {
    heads: BTreeMap<Role, Head>,
    #[serde(default)]
    decisions: Head,
}

impl Evidence {
    pub fn verify(&self, sandbox: &SandboxId, key: &PublicKey, expected: Expected) -> Verification {
        self.verify_reading(sandbox, key, expected, |_| {})
    }

    /// The same, showing `each` every event as it is checked.
    pub fn verify_reading(
        &self,
        sandbox: &SandboxId,
        key: &PublicKey,
        expected: Expected,
        mut each: impl FnMut(&Event),
    ) -> Verification {
        // Heads first: a running sandbox's chains only grow, so they are then at least this long.
        let (signed, problem) = SignedHeads::read(self, sandbox, key);
        let mut report = Verification::new(match expected {
            _ if signed.is_sealed => Status::Sealed,
            Expected::Running => Status::Open,
            Expected::Sealed | Expected::Abandoned => Status::Torn,
        });
        report.checkpoints = signed.count;
        let receipt_file = self.receipt_file(sandbox);
        let receipt = std::fs::read(&receipt_file);
        // A receipt is written just before its seal.
        let was_sealed = expected == Expected::Sealed || (expected == Expected::Abandoned && receipt.is_ok());
        match problem {
            Some(problem) if was_sealed => report.add(Problem { cause: Cause::Alteration, ..problem }),
            Some(problem) => report.add(problem),
            None if was_sealed && !signed.is_sealed => {
                let what = "the sandbox was sealed, but its seal is gone: the tail was cut off";
                report.add(Problem::new(&self.heads_file(sandbox), signed.count + 1, what));
            }
            None => {}
        }

        let mut is_closed = false;
        for role in Role::ALL {
            let signed_lines = signed.lines_of(role);
            let recording = Some(self.recording(role, sandbox)).filter(|folder| folder.path().exists());
            let mut checked = HashSet::new();
            let read = signed.read_chain(role, |event| {
                report.events += 1;
                report.unsigned += u64::from(event.seq > signed_lines);
                if role == Role::Control {
                    is_closed = event.kind() == EventKind::SandboxClose;
                    report.break_glass |= event.kind() == EventKind::GrantBreakGlass;
                    if event.kind() == EventKind::TraceLost {
                        let what =
                            format!("evidence was lost: {}", event.get(field::MESSAGE).unwrap_or_default());
                        report.add(Problem::new(&self.file(role, sandbox), event.seq, what));
                    }
                }
                each(&event);
                match (event.get(field::EXCHANGE), &recording) {
                    (Some(sha256), Some(recording)) => {
                        report.exchanges += 1;
                        if let Err((file, error)) = recording.check(sha256, &mut checked) {
                            report.add(Problem::new(&file, 0, error.to_string()));
                        }
                    }
                    (Some(_), None) => report.removed_exchanges += 1,
                    (None, _) => {}
                }
                if let Some(sha256) =
                    event.get(field::SET_ASIDE).filter(|_| event.kind() == EventKind::TraceRepair)
                    && let Err(problem) = check_digest(&self.set_aside_folder(role, sandbox), sha256)
                {
                    report.add(problem);
                }
            });
            if let Err(problem) = read {
                report.add(problem);
            }
        }
        report.paused = report.status == Status::Sealed && !is_closed;

        let mut decisions = DecisionChain::new(self, sandbox, key);
        let mut decided = decisions.read_on::<IgnoredAny>().map(drop);
        report.decisions = decisions.head().seq;
        match (signed.last.filter(|_| signed.is_sealed), receipt) {
            (None, _) => {}
            (Some(seal), Err(_)) if seal.receipt.is_none() && !is_closed => {}
            (Some(_), Err(error)) => report.add(Problem::unreadable(&receipt_file, &error)),
            (Some(seal), Ok(text)) => match Document::Receipt.open::<Sealing>(&text, key) {
                Ok(stated)
                    if stated.heads == seal.heads
                        && seal.receipt.is_none_or(|hash| hash == sha256_hex(&text)) =>
                {
                    decided = decided.and_then(|()| decisions.check_reaches(&stated.decisions));
                }
                Ok(_) => report.add(Problem::new(
                    &receipt_file,
                    0,
                    "this receipt is for another trace, or another end of it",
                )),
                Err(why) => report.add(Problem::new(&receipt_file, 0, why)),
            },
        }
        if let Err(problem) = decided {
            report.add(problem);
        }
        report
    }
}

/// Checks a file that is named for its SHA-256.
pub fn check_digest(folder: &Path, sha256: &str) -> Result<(), Problem> {
    if !crate::is_sha256_hex(sha256) {
        return Err(Problem::new(folder, 0, "the trace names a file here by something that is no digest"));
    }
    let path = folder.join(sha256);
    match File::open(&path).and_then(|mut file| copy_hashed(&mut file, &mut io::sink())) {
        Ok((_, found)) if found == sha256 => Ok(()),
        Ok(_) => Err(Problem::new(&path, 0, "its contents differ from those on record")),
        Err(error) => Err(Problem::unreadable(&path, &error)),
    }
}
