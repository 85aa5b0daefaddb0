//! Reads a sandbox's signed heads, and its chains against them.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{self, BufReader};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::chain::{Lines, NOT_AN_EVENT, follow};
use crate::heads::{Checkpoint, UNREADABLE};
use crate::{Event, Evidence, Head, PublicKey, Role, SandboxId};

const AFTER_SEAL: &str = "this line was added after the sandbox was sealed";

/// Something that is wrong with one file of evidence.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Problem {
    pub file: PathBuf,
    /// 0 for the file as a whole.
    pub line: u64,
    pub problem: String,
    #[serde(skip)]
    pub(crate) cause: Cause,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Cause {
    #[default]
    Alteration,
    /// It comes after all that was signed, where a power loss can leave anything.
    DamagedEnd,
    /// The file may be sound.
    Unreadable,
}

impl Problem {
    pub fn new(file: &Path, line: u64, problem: impl Into<String>) -> Self {
        Self { file: file.to_owned(), line, problem: problem.into(), cause: Cause::Alteration }
    }

    pub(crate) fn unreadable(file: &Path, error: &io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::NotFound => Self::new(file, 0, "the file is gone"),
            _ => Self {
                cause: Cause::Unreadable,
                ..Self::new(file, 0, format!("the file can't be read: {error}"))
            },
        }
    }
}

impl std::fmt::Display for Problem {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.line {
            0 => write!(f, "{}: {}", self.file.display(), self.problem),
            line => write!(f, "{}:{line}: {}", self.file.display(), self.problem),
        }
    }
}

impl From<Problem> for io::Error {
    fn from(problem: Problem) -> Self {
        let kind = match problem.cause {
            Cause::Unreadable => io::ErrorKind::Other,
            Cause::Alteration | Cause::DamagedEnd => io::ErrorKind::InvalidData,
        };
        Self::new(kind, problem.to_string())
    }
}

/// Every head that was ever signed for one sandbox.
pub struct SignedHeads {
    evidence: Evidence,
    sandbox: SandboxId,
    /// Each role's hashes, by line number.
    hashes: HashMap<Role, BTreeMap<u64, String>>,
    pub(crate) count: u64,
    pub(crate) is_sealed: bool,
    pub(crate) last: Option<Checkpoint>,
}

impl SignedHeads {
    /// Those before the first problem, and that problem.
    pub(crate) fn read(evidence: &Evidence, sandbox: &SandboxId, key: &PublicKey) -> (Self, Option<Problem>) {
        let mut signed = Self {
            evidence: evidence.clone(),
            sandbox: sandbox.clone(),
            hashes: HashMap::new(),
            count: 0,
            is_sealed: false,
            last: None,
        };
        let path = evidence.heads_file(sandbox);
        let read = each_line(&path, |number, line| {
            let checkpoint = Checkpoint::read(line, number, sandbox, key)?;
            signed.add(&checkpoint.heads);
            signed.count = number;
            signed.is_sealed = checkpoint.sealed;
            signed.last = Some(checkpoint);
            Ok(())
        });
        let problem = match read {
            Ok(end) if end.is_torn && signed.is_sealed => {
                Some(Problem::new(&path, end.lines + 1, AFTER_SEAL))
            }
            Ok(_) => None,
            Err(problem) if problem.problem == UNREADABLE && !signed.is_sealed => {
                Some(Problem { cause: Cause::DamagedEnd, ..problem })
            }
            Err(problem) => Some(problem),
        };
        signed.is_sealed &= problem.is_none();
        (signed, problem)
    }

    pub(crate) fn add(&mut self, heads: &BTreeMap<Role, Head>) {
        for (role, head) in heads {
            self.hashes.entry(*role).or_default().insert(head.seq, head.hash.clone());
        }
    }

    /// How many lines of the role's chain are signed.
    pub(crate) fn lines_of(&self, role: Role) -> u64 {
        self.hashes.get(&role).and_then(|hashes| hashes.keys().next_back().copied()).unwrap_or(0)
    }

    /// Shows `each` the events of one chain. They count for nothing unless this then returns `Ok`.
    pub fn read_chain(&self, role: Role, mut each: impl FnMut(Event)) -> Result<(), Problem> {
        let path = self.evidence.file(role, &self.sandbox);
        let last_signed = self.lines_of(role);
        // A broker makes its chain when it first needs it.
        if last_signed == 0 && !self.is_sealed && !path.exists() {
            return Ok(());
        }
        let mut head = Head::default();
        let mut last_matched = 0;
        let read = each_line(&path, |number, line| {
            each(follow(&mut head, line, role, &self.sandbox)?);
            match self.hashes.get(&role).and_then(|hashes| hashes.get(&number)) {
                Some(hash) if *hash == head.hash => last_matched = number,
                Some(_) if last_matched + 1 == number => {
                    return Err("this line differs from its signed head".into());
                }
                Some(_) => {
                    return Err(format!(
                        "lines {} to {number} differ from their signed head",
                        last_matched + 1
                    ));
                }
                None if self.is_sealed && number > last_signed => return Err(AFTER_SEAL.into()),
                None => {}
            }
            Ok(())
        });
        match read {
            Err(problem)
                if problem.line > last_signed && !self.is_sealed && problem.problem == NOT_AN_EVENT =>
            {
                Err(Problem { cause: Cause::DamagedEnd, ..problem })
            }
            Err(problem) => Err(problem),
            Ok(end) if end.lines < last_signed => {
                let what =
                    format!("the file ends here, but {last_signed} lines were signed: its tail was cut off");
                Err(Problem::new(&path, end.lines + 1, what))
            }
            Ok(end) if end.is_torn && self.is_sealed => Err(Problem::new(&path, end.lines + 1, AFTER_SEAL)),
            Ok(_) => Ok(()),
        }
    }
}

pub(crate) struct End {
    lines: u64,
    is_torn: bool,
}

pub(crate) fn each_line(
    path: &Path,
    mut check: impl FnMut(u64, &[u8]) -> Result<(), String>,
) -> Result<End, Problem> {
    let unreadable = |error| Problem::unreadable(path, &error);
    let mut lines = Lines::new(BufReader::new(File::open(path).map_err(unreadable)?));
    let mut count = 0;
    while let Some(line) = lines.next().map_err(unreadable)? {
        count += 1;
        check(count, line).map_err(|problem| Problem::new(path, count, problem))?;
    }
    Ok(End { lines: count, is_torn: lines.torn_bytes > 0 })
}
