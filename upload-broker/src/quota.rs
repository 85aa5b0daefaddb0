//! The caps, shared by all of a sandbox's uploads. Bytes are reserved before they are written.

use std::sync::Arc;

use outgate_policy::{Profile, Reason, Refusal, UploadCaps};
use parking_lot::Mutex;

use crate::Artifact;

/// Stored uploads, and what those in progress have reserved.
struct Usage {
    bytes: u64,
    files: u64,
}

pub(crate) struct Quota {
    usage: Mutex<Usage>,
    profile: Arc<Profile>,
}

/// One file's share. Dropping it gives the share back.
pub(crate) struct Reservation<'a> {
    quota: &'a Quota,
    caps: UploadCaps,
    bytes: u64,
}

impl Quota {
    pub(crate) fn new(stored: &[Artifact], profile: Arc<Profile>) -> Self {
        let usage =
            Usage { bytes: stored.iter().map(|artifact| artifact.size).sum(), files: stored.len() as u64 };
        Self { usage: Mutex::new(usage), profile }
    }

    pub(crate) fn reserve(&self, caps: UploadCaps, declared: u64) -> Result<Reservation<'_>, Refusal> {
        let mut usage = self.usage.lock();
        if usage.files >= caps.max_files {
            return Err(self.refusal(
                Reason::TooManyFiles,
                "max_files",
                format!("the sandbox may upload {} files in all", caps.max_files),
            ));
        }
        usage.files += 1;
        drop(usage);
        let mut reservation = Reservation { quota: self, caps, bytes: 0 };
        reservation.grow_to(declared).map(|()| reservation)
    }

    fn refusal(&self, reason: Reason, key: &str, message: String) -> Refusal {
        let key = self.profile.key(&format!("upload.{key}"));
        Refusal::new(reason, message, format!("send less, or raise {key}")).by(key)
    }
}

impl Reservation<'_> {
    pub(crate) fn grow_to(&mut self, size: u64) -> Result<(), Refusal> {
        let UploadCaps { max_file, max_total, .. } = self.caps;
        if size > max_file.0 {
            return Err(self.quota.refusal(
                Reason::FileTooLarge,
                "max_file",
                format!("a file may be {max_file} at most"),
            ));
        }
        let (more, mut usage) = (size.saturating_sub(self.bytes), self.quota.usage.lock());
        if usage.bytes.saturating_add(more) > max_total.0 {
            return Err(self.quota.refusal(
                Reason::TotalTooLarge,
                "max_total",
                format!("the sandbox may upload {max_total} in all"),
            ));
        }
        usage.bytes += more;
        self.bytes += more;
        Ok(())
    }

    pub(crate) fn keep(self) {
        std::mem::forget(self);
    }
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        let mut usage = self.quota.usage.lock();
        (usage.bytes, usage.files) = (usage.bytes - self.bytes, usage.files - 1);
    }
}
