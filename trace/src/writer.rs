//! Appends to one chain. Once the kernel has a line, it outlives the process.

use std::io;
use std::path::Path;

use crate::chain::{NOT_AN_EVENT, follow};
use crate::digest::sha256_digits;
use crate::line::{Line, lasting_fields};
use crate::line_file::LineFile;
use crate::{Entry, Event, Evidence, Head, Outcome, Problem, Role, SandboxId, Unflushed};

const MAX_WAITING_BYTES: usize = 64 << 10;

/// When a line is handed to the kernel.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum When {
    Now,
    /// With the next one that can't wait, or at [`Writer::catch_up`]. After a failed write, none waits.
    Soon,
    /// With the next write that succeeds. This is for what is true whether or not the disk has room.
    Eventually,
}

/// What every event of one writer has in common.
#[derive(Debug, Clone)]
pub struct Stamp {
    pub role: Role,
    pub sandbox: SandboxId,
    pub profile: String,
    pub policy: String,
}

/// Appends events to one chain.
pub struct Writer {
    file: LineFile,
    stamp: Stamp,
    step: Option<String>,
    /// Of what the kernel has.
    head: Head,
    /// The number and the hash of the last line, which may be waiting.
    tip: (u64, [u8; 64]),
    /// Empty until it is needed.
    lasting: Vec<u8>,
    last: Line,
    waiting: Vec<u8>,
    is_failing: bool,
}

impl Writer {
    /// Continues the chain, showing `replay` each event that is already there.
    ///
    /// Budgets are recovered from those events, so a chain that is broken before its last signed head is an
    /// error: going on would refill them. A damaged end after that head is set aside.
    pub fn open(
        evidence: &Evidence,
        stamp: Stamp,
        signed: &Head,
        mut replay: impl FnMut(&Event),
    ) -> io::Result<Self> {
        let path = evidence.file(stamp.role, &stamp.sandbox);
        if signed.seq > 0 {
            crate::check_exists(&path)?;
        }
        let mut head = Head::default();
        let file = LineFile::open(&path, |line| {
            let number = head.seq + 1;
            match follow(&mut head, line, stamp.role, &stamp.sandbox) {
                Ok(event) => replay(&event),
                Err(what) if number > signed.seq && what == NOT_AN_EVENT => return Ok(false),
                Err(what) => return Err(altered(&path, number, &what)),
            }
            if head.seq == signed.seq && head != *signed {
                return Err(altered(&path, number, "this line differs from its signed head"));
            }
            Ok(true)
        })?;
        if head.seq < signed.seq {
            return Err(altered(&path, head.seq + 1, "signed lines are missing from here on"));
        }
        let repair = file.set_debris_aside(&evidence.set_aside_folder(stamp.role, &stamp.sandbox))?;
        let tip = (head.seq, head.hash.as_bytes().try_into().map_err(io::Error::other)?);
        let mut writer = Self {
            file,
            stamp,
            step: None,
            head,
            tip,
            lasting: Vec::new(),
            last: Line::default(),
            waiting: Vec::new(),
            is_failing: false,
        };
        if let Some(repair) = repair {
            writer.append(repair)?;
        }
        Ok(writer)
    }

    pub fn append(&mut self, mut entry: Entry) -> io::Result<Event> {
        self.add(&mut entry, When::Now).and_then(|()| self.last_event())
    }

    /// It takes the secrets out of `entry`, and gives it a request's id if it has none.
    pub fn add(&mut self, entry: &mut Entry, when: When) -> io::Result<()> {
        debug_assert!(
            entry.detail.0.iter().all(|(key, _)| entry.kind.has_key(key)),
            "{:?} has a field that its definition lacks: {:?}",
            entry.kind,
            Vec::from_iter(entry.detail.0.iter().map(|(key, _)| key)),
        );
        // The other two brokers' allowed events are the index of the store and of the quarantine.
        if entry.outcome != Outcome::Allow || !matches!(self.stamp.role, Role::PkgBroker | Role::UploadBroker)
        {
            crate::redact::redact_entry(entry);
        }
        if self.lasting.is_empty() {
            self.lasting = lasting_fields(&self.stamp, self.step.as_deref())?;
        }
        let before = (self.tip, self.waiting.len());
        let seq = self.tip.0 + 1;
        let new = entry
            .request
            .is_none()
            .then(|| [self.stamp.role.short_name(), "-", itoa::Buffer::new().format(seq)].concat());
        let request = entry.request.as_deref().or(new.as_deref()).unwrap_or_default();
        self.last.fill((seq, &self.tip.1), &self.lasting, request, entry)?;
        self.tip = (seq, sha256_digits(&self.last.0));
        self.waiting.extend_from_slice(&self.last.0);
        self.waiting.push(b'\n');
        let may_wait = match when {
            When::Now => false,
            When::Soon => !self.is_failing && self.waiting.len() < MAX_WAITING_BYTES,
            When::Eventually => true,
        };
        if !may_wait && let Err(error) = self.catch_up() {
            // Those before it go on waiting, since their authors were told that they would be written.
            self.tip = before.0;
            self.waiting.truncate(before.1);
            return Err(error);
        }
        entry.request = entry.request.take().or(new);
        Ok(())
    }

    /// What was last added.
    pub fn last_event(&self) -> io::Result<Event> {
        Ok(serde_json::from_slice(&self.last.0)?)
    }

    /// The number of what was last added.
    pub fn last_seq(&self) -> u64 {
        self.tip.0
    }

    /// The events that wait to be written.
    pub fn waiting_events(&self) -> impl Iterator<Item = Event> {
        self.waiting.split(|byte| *byte == b'\n').filter_map(|line| serde_json::from_slice(line).ok())
    }

    pub fn is_behind(&self) -> bool {
        !self.waiting.is_empty()
    }

    pub fn catch_up(&mut self) -> io::Result<()> {
        if self.is_behind() {
            self.is_failing = true;
            self.file.append(&self.waiting)?;
            (self.is_failing, self.head.seq) = (false, self.tip.0);
            self.head.hash.replace_range(.., str::from_utf8(&self.tip.1).map_err(io::Error::other)?);
            self.waiting.clear();
        }
        Ok(())
    }

    /// Returns the one before.
    pub fn set_step(&mut self, step: Option<String>) -> Option<String> {
        self.lasting.clear();
        std::mem::replace(&mut self.step, step)
    }

    /// Later events carry these.
    pub fn set_rules(&mut self, profile: &str, policy: &str) {
        self.lasting.clear();
        (self.stamp.profile, self.stamp.policy) = (profile.to_owned(), policy.to_owned());
    }

    /// Gives up its descriptor and its buffers until the next event, so that thousands of chains can be open.
    pub fn rest(&mut self) {
        self.file.rest();
        (self.lasting, self.last) = Default::default();
        self.waiting.shrink_to_fit();
    }

    pub fn sandbox(&self) -> &SandboxId {
        &self.stamp.sandbox
    }

    pub fn step(&self) -> Option<&str> {
        self.step.as_deref()
    }

    pub fn head(&self) -> &Head {
        &self.head
    }

    pub fn bytes(&self) -> u64 {
        self.file.length + self.waiting.len() as u64
    }

    /// Fails with a [loss](crate::is_loss) if the file has been removed, moved or changed.
    pub fn check_in_place(&self) -> io::Result<()> {
        self.file.check_in_place()
    }

    /// For flushing to the disk up to [`Writer::head`], without holding up appends.
    pub fn unflushed(&self) -> Unflushed {
        self.file.unflushed()
    }
}

fn altered(path: &Path, line: u64, what: &str) -> io::Error {
    Problem::new(path, line, what).into()
}
