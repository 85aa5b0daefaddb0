//! A sandbox's decisions: a chain of scans, releases and answers that goes on after its trace is sealed.
//!
//! Each line is a signed document that holds the SHA-256 of the line before, so the last signature covers them all.

use crate::LogError;
use std::fs::File;
use std::io::{self, BufReader, Seek, SeekFrom};
use std::path::PathBuf;
use std::time::SystemTime;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::chain::Lines;
use crate::line_file::LineFile;
use crate::{Document, Evidence, Head, Problem, PublicKey, SandboxId, SigningKey, sha256_hex, timestamp};

const FORMAT_VERSION: u32 = 1;

/// One line of the chain.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Decided<T> {
    v: u32,
    pub seq: u64,
    prev: String,
    pub time: String,
    sandbox: SandboxId,
    #[serde(flatten)]
    pub what: T,
}

#[derive(Deserialize)]
struct Line<T> {
    decision: Decided<T>,
}

/// The part of a chain that has been read and verified.
pub struct DecisionChain {
    path: PathBuf,
    sandbox: SandboxId,
    key: PublicKey,
    /// The SHA-256 of each line.
    hashes: Vec<String>,
    length: u64,
}

/// A line that has been signed, and not yet written.
pub struct NextDecision {
    pub head: Head,
    line: String,
}

impl DecisionChain {
    pub fn new(evidence: &Evidence, sandbox: &SandboxId, key: &PublicKey) -> Self {
        let path = evidence.decisions_file(sandbox);
        Self { path, sandbox: sandbox.clone(), key: key.clone(), hashes: Vec::new(), length: 0 }
    }

    pub fn head(&self) -> Head {
        let head = |hash: &String| Head { seq: self.hashes.len() as u64, hash: hash.clone() };
        self.hashes.last().map(head).unwrap_or_default()
    }

    pub fn path(&self) -> &std::path::Path {
        &self.path
    }

    /// Fails unless the chain has the line that `head` names.
    pub fn check_reaches(&self, head: &Head) -> Result<(), Problem> {
        let Some(position) = head.seq.checked_sub(1) else { return Ok(()) };
        match self.hashes.get(position as usize) {
            Some(hash) if *hash == head.hash => Ok(()),
            Some(_) => Err(Problem::new(&self.path, head.seq, "this is not the decision that was made")),
            None => Err(Problem::new(&self.path, head.seq, "this decision was made, and is gone")),
        }
    }

    /// The lines that have been added since the last call. A last line that a crash left unreadable never
    /// took effect, and is passed over.
    pub fn read_on<T: DeserializeOwned>(&mut self) -> Result<Vec<Decided<T>>, Problem> {
        let unreadable = |error| Problem::unreadable(&self.path, &error);
        let mut file = match File::open(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound && self.length == 0 => {
                return Ok(Vec::new());
            }
            opened => opened.map_err(unreadable)?,
        };
        file.seek(SeekFrom::Start(self.length)).map_err(unreadable)?;
        let mut lines = Lines::new(BufReader::new(file));
        let mut head = self.head();
        let mut read = Vec::new();
        let mut hashes = Vec::new();
        let mut last_line = Vec::new();
        let mut length = 0;
        while let Some(line) = lines.next().map_err(unreadable)? {
            let problem = |what: &str| Problem::new(&self.path, head.seq + 1, what);
            let decision = match serde_json::from_slice::<Line<T>>(line) {
                Ok(Line { decision }) => decision,
                Err(error) if !error.is_data() && lines.next().map_err(unreadable)?.is_none() => break,
                Err(_) => return Err(problem("this line is no decision that this Outgate can read")),
            };
            if decision.v != FORMAT_VERSION {
                return Err(problem("this decision has a newer format; upgrade Outgate"));
            }
            if decision.sandbox != self.sandbox {
                return Err(problem("this decision belongs to another sandbox"));
            }
            if decision.seq != head.seq + 1 || decision.prev != head.hash {
                return Err(problem(
                    "this line doesn't follow the one before: one was edited, removed or moved",
                ));
            }
            head.advance(line);
            line.clone_into(&mut last_line);
            hashes.push(head.hash.clone());
            read.push(decision);
            length = lines.whole_bytes;
        }
        if !read.is_empty() {
            let signed = Document::Decision.open::<serde::de::IgnoredAny>(&last_line, &self.key);
            signed.map_err(|why| Problem::new(&self.path, head.seq, why))?;
        }
        self.hashes.append(&mut hashes);
        self.length += length;
        Ok(read)
    }

    /// Signs the line that would come after those that have been read.
    pub fn sign(&self, what: &impl Serialize, key: &SigningKey) -> io::Result<NextDecision> {
        let head = self.head();
        let decided = Decided {
            v: FORMAT_VERSION,
            seq: head.seq + 1,
            prev: head.hash,
            time: timestamp(SystemTime::now()),
            sandbox: self.sandbox.clone(),
            what,
        };
        let line = Document::Decision.sign(&decided, key)?;
        Ok(NextDecision {
            head: Head { seq: decided.seq, hash: sha256_hex(line.trim_end().as_bytes()) },
            line,
        })
    }

    /// Writes it, and waits for the disk. The caller keeps other writers out, from before it read the chain.
    pub fn append(&self, next: &NextDecision) -> io::Result<()> {
        let mut file = LineFile::continue_at(&self.path, self.length)?;
        file.append(next.line.as_bytes())?;
        // A decision whose maker was told that it failed must not stand.
        file.unflushed().flush().inspect_err(|_| {
            file.truncate(self.length).or_log("an unflushed decision was not cut off");
        })
    }
}
