//! The caps, shared by all of a sandbox's uploads. Bytes are reserved before they are written.

use std::sync::Arc;

use outgate_policy::{Profile, Reason, Refusal, Uploads};
use parking_lot::Mutex;

/// Each is a file on the disk and a row in memory, however few bytes it has.
const MAX_UNFINISHED_PARTS: u64 = 20_000;

#[derive(Debug, Default, Clone, Copy)]
pub(crate) struct Usage {
    pub(crate) bytes: u64,
    pub(crate) files: u64,
    pub(crate) parts: u64,
}

impl Usage {
    pub(crate) fn bytes(bytes: u64) -> Self {
        Self { bytes, ..Self::default() }
    }

    pub(crate) fn file(bytes: u64) -> Self {
        Self { bytes, files: 1, parts: 0 }
    }

    pub(crate) fn part(bytes: u64) -> Self {
        Self { bytes, files: 0, parts: 1 }
    }

    pub(crate) fn plus(self, more: Self) -> Self {
        let bytes = self.bytes.saturating_add(more.bytes);
        Self { bytes, files: self.files + more.files, parts: self.parts + more.parts }
    }
}

pub(crate) struct Quota {
    /// Stored uploads, and what those in progress have reserved.
    usage: Arc<Mutex<Usage>>,
    caps: Arc<Uploads>,
    profile: Arc<Profile>,
}

/// Dropping it gives the share back.
pub(crate) struct Share {
    quota: Arc<Quota>,
    held: Usage,
}

impl Quota {
    pub(crate) fn new(stored: Usage, caps: Arc<Uploads>, profile: Arc<Profile>) -> Arc<Self> {
        Arc::new(Self { usage: Arc::new(Mutex::new(stored)), caps, profile })
    }

    /// No switch of profile gives anything back.
    pub(crate) fn under(&self, caps: Arc<Uploads>, profile: Arc<Profile>) -> Arc<Self> {
        Arc::new(Self { usage: self.usage.clone(), caps, profile })
    }

    pub(crate) fn reserve(self: &Arc<Self>, wanted: Usage) -> Result<Share, Refusal> {
        let mut share = self.restore(Usage::default());
        share.grow(wanted).map(|()| share)
    }

    /// For what was granted before a restart, whatever the caps are now.
    pub(crate) fn restore(self: &Arc<Self>, held: Usage) -> Share {
        let mut usage = self.usage.lock();
        *usage = usage.plus(held);
        Share { quota: self.clone(), held }
    }

    pub(crate) fn check_file_size(&self, size: u64) -> Result<(), Refusal> {
        let max_file = self.caps.max_file;
        let message = || format!("a file may be {max_file} at most");
        (size <= max_file.0)
            .then_some(())
            .ok_or_else(|| self.refusal(Reason::FileTooLarge, "max_file", message()))
    }

    fn check(&self, usage: Usage, more: Usage) -> Result<(), Refusal> {
        let Uploads { max_total, max_files, .. } = *self.caps;
        if more.files > 0 && usage.files > max_files {
            let message = format!("the sandbox may upload {max_files} files in all");
            return Err(self.refusal(Reason::TooManyFiles, "max_files", message));
        }
        if usage.bytes > max_total.0 {
            let message = format!("the sandbox may upload {max_total} in all, names and metadata included");
            return Err(self.refusal(Reason::TotalTooLarge, "max_total", message));
        }
        if more.parts > 0 && usage.parts > MAX_UNFINISHED_PARTS {
            let message = format!("the sandbox has {MAX_UNFINISHED_PARTS} parts of unfinished uploads");
            return Err(Refusal::new(
                Reason::TooManyParts,
                message,
                "finish or abort some, or send larger parts",
            ));
        }
        Ok(())
    }

    fn refusal(&self, reason: Reason, key: &str, message: String) -> Refusal {
        let key = self.profile.key(&format!("upload.{key}"));
        Refusal::new(reason, message, format!("send less, or raise {key}")).by(key)
    }
}

impl Share {
    pub(crate) fn grow(&mut self, more: Usage) -> Result<(), Refusal> {
        let mut usage = self.quota.usage.lock();
        self.quota.check(usage.plus(more), more)?;
        (*usage, self.held) = (usage.plus(more), self.held.plus(more));
        Ok(())
    }

    /// The bytes and files stay spent for the sandbox's life.
    pub(crate) fn keep(mut self) {
        self.held = Usage { parts: self.held.parts, ..Usage::default() };
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        let mut usage = self.quota.usage.lock();
        let held = self.held;
        *usage = Usage {
            bytes: usage.bytes - held.bytes,
            files: usage.files - held.files,
            parts: usage.parts - held.parts,
        };
    }
}
