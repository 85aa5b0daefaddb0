//! Where a state folder keeps its evidence, and reading it back.

use std::fs::File;
use std::io::{self, BufReader, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use crate::chain::Lines;
use crate::{Event, Head, Role, SandboxId, sha256_hex};

/// The paths of the evidence in a state folder.
#[derive(Debug, Clone)]
pub struct Evidence {
    pub(crate) state: PathBuf,
}

impl Evidence {
    pub fn new(state: &Path) -> Self {
        Self { state: state.to_owned() }
    }

    /// The folder that only `role` may write.
    pub fn folder(&self, role: Role) -> PathBuf {
        self.state.join("trace").join(role.name())
    }

    pub fn file(&self, role: Role, sandbox: &SandboxId) -> PathBuf {
        self.folder(role).join(format!("{sandbox}.jsonl"))
    }

    /// Where the damaged ends of a chain are kept, each under its digest. Those of the heads are with `control`'s.
    pub fn set_aside_folder(&self, role: Role, sandbox: &SandboxId) -> PathBuf {
        self.folder(role).join(format!("{sandbox}.damaged"))
    }

    pub fn decisions_folder(&self) -> PathBuf {
        self.state.join("decisions")
    }

    pub fn decisions_file(&self, sandbox: &SandboxId) -> PathBuf {
        self.decisions_folder().join(format!("{sandbox}.jsonl"))
    }

    pub fn heads_folder(&self) -> PathBuf {
        self.state.join("heads")
    }

    pub fn heads_file(&self, sandbox: &SandboxId) -> PathBuf {
        self.heads_folder().join(format!("{sandbox}.jsonl"))
    }

    pub fn receipts_folder(&self) -> PathBuf {
        self.state.join("receipts")
    }

    pub fn receipt_file(&self, sandbox: &SandboxId) -> PathBuf {
        self.receipts_folder().join(format!("{sandbox}.json"))
    }

    /// The events of `roles` in order of time, without checking the chains.
    pub fn events(&self, sandbox: &SandboxId, roles: &[Role]) -> io::Result<Events> {
        let mut sources = Vec::new();
        for role in roles {
            let path = self.file(*role, sandbox);
            match File::open(&path) {
                Ok(file) => sources.push(Source {
                    path,
                    lines: Lines::new(BufReader::new(file)),
                    next: None,
                    line: 0,
                }),
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) => return Err(error),
            }
        }
        Ok(Events { sources, ended: Vec::new() })
    }

    /// One role's events after the first `offset` bytes, for a reader that comes back for more.
    pub fn tail(&self, sandbox: &SandboxId, role: Role, offset: u64) -> io::Result<Tail> {
        let mut file = File::open(self.file(role, sandbox))?;
        file.seek(SeekFrom::Start(offset))?;
        Ok(Tail { lines: Lines::new(BufReader::new(file)), start: offset })
    }

    /// Where a chain's last whole line ends, if that is past `known`. The lines up to there are then on the disk, so
    /// that the position stays true through a power cut.
    pub fn flushed_end(&self, sandbox: &SandboxId, role: Role, known: u64) -> io::Result<u64> {
        let path = self.file(role, sandbox);
        let mut end = path.metadata().map_or(0, |found| found.len());
        if end <= known {
            return Ok(known);
        }
        let file = File::open(path)?;
        file.sync_data()?;
        let mut block = [0; 4096];
        while end > known {
            let start = end.saturating_sub(block.len() as u64).max(known);
            let length = file.read_at(&mut block[..(end - start) as usize], start)?;
            if let Some(last) = block[..length].iter().rposition(|byte| *byte == b'\n') {
                return Ok(start + last as u64 + 1);
            }
            end = start;
        }
        Ok(known)
    }

    /// Whether nothing follows `head`. It reads only the file's end, so it says nothing of the rest.
    pub fn ends_at(&self, sandbox: &SandboxId, role: Role, head: &Head) -> io::Result<bool> {
        let file = File::open(self.file(role, sandbox))?;
        let length = file.metadata()?.len();
        let mut wanted = 4096;
        loop {
            let mut end = vec![0; length.min(wanted) as usize];
            let start = length - end.len() as u64;
            file.read_exact_at(&mut end, start)?;
            let Some(lines) = end.strip_suffix(b"\n") else { return Ok(length == 0 && head.seq == 0) };
            let last = lines.rsplit(|byte| *byte == b'\n').next().unwrap_or_default();
            if last.len() < lines.len() || start == 0 {
                return Ok(sha256_hex(last) == head.hash);
            }
            wanted *= 16;
        }
    }
}

/// The last lines of a chain's file.
pub struct Tail {
    lines: Lines<BufReader<File>>,
    start: u64,
}

impl Tail {
    /// Where the next event begins.
    pub fn offset(&self) -> u64 {
        self.start + self.lines.whole_bytes
    }

    /// The event, and its line as it was hashed.
    pub fn read(&mut self) -> io::Result<Option<(Event, &[u8])>> {
        let Some(line) = self.lines.next()? else { return Ok(None) };
        Ok(Some((serde_json::from_slice(line)?, line)))
    }
}

/// A merge that holds one event for each file, however long the files are.
pub struct Events {
    sources: Vec<Source>,
    ended: Vec<Source>,
}

impl Events {
    /// Goes on with whatever has been written since the files ended.
    pub fn resume(&mut self) -> io::Result<()> {
        self.ended.iter_mut().try_for_each(|source| source.lines.retry())?;
        self.sources.append(&mut self.ended);
        Ok(())
    }
}

struct Source {
    path: PathBuf,
    lines: Lines<BufReader<File>>,
    next: Option<Event>,
    line: u64,
}

impl Source {
    fn fill(&mut self) -> io::Result<()> {
        if self.next.is_none()
            && let Some(line) = self.lines.next()?
        {
            self.line += 1;
            self.next = Some(serde_json::from_slice(line).map_err(|_| {
                let message = format!("line {} of {} is not an event", self.line, self.path.display());
                io::Error::new(io::ErrorKind::InvalidData, message)
            })?);
        }
        Ok(())
    }
}

impl Iterator for Events {
    type Item = io::Result<Event>;

    fn next(&mut self) -> Option<Self::Item> {
        if let Err(error) = self.sources.iter_mut().try_for_each(Source::fill) {
            return Some(Err(error));
        }
        self.ended.extend(self.sources.extract_if(.., |source| source.next.is_none()));
        let waiting = self.sources.iter_mut().map(|source| &mut source.next);
        let earliest =
            waiting.min_by(|a, b| a.as_ref().map(|e| &e.time).cmp(&b.as_ref().map(|e| &e.time)))?;
        earliest.take().map(Ok)
    }
}
