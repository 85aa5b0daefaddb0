//! Copies a receipt to the path that `--receipt` names.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use outgate_control::{BadInput, State};
use outgate_trace::{LogError, SandboxId, ignore_missing};

/// Its folder is opened before the command runs, since that could put a link in the folder's place.
pub(crate) struct ReceiptDestination {
    shown: PathBuf,
    folder: File,
    name: OsString,
}

impl ReceiptDestination {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let bad = |why: &dyn std::fmt::Display| {
            BadInput(format!("--receipt {}: {why}; name a file in a folder that exists", path.display()))
        };
        let whole = std::path::absolute(path).map_err(|error| bad(&error))?;
        let is_a_file = fs::symlink_metadata(&whole).map_or(true, |found| found.is_file());
        let (folder, name) = whole
            .parent()
            .zip(whole.file_name())
            .filter(|_| is_a_file)
            .ok_or_else(|| bad(&"this is not a plain file"))?;
        fs::metadata(folder).map_err(|error| bad(&error))?;
        tempfile::NamedTempFile::new_in(folder).map_err(|error| bad(&error.kind()))?;
        Ok(Self { shown: path.to_owned(), folder: File::open(folder)?, name: name.to_owned() })
    }

    /// If there is no receipt, no earlier or forged one is left in its place.
    pub(crate) fn write(&self, state: &State, id: &SandboxId) -> Result<()> {
        let folder = PathBuf::from(format!("/proc/self/fd/{}", self.folder.as_raw_fd()));
        let target = folder.join(&self.name);
        let write = || {
            ignore_missing(fs::remove_file(&target)).or_log("an old receipt was not removed");
            let receipt = fs::read(state.evidence().receipt_file(id))?;
            let mut file = tempfile::Builder::new()
                .permissions(fs::Permissions::from_mode(0o666))
                .tempfile_in(&folder)?;
            file.write_all(&receipt)?;
            file.persist(&target).map(drop).map_err(|failed| failed.error)
        };
        write().with_context(|| format!("the receipt could not be written to {}", self.shown.display()))?;
        let identity = |path: &Path| fs::metadata(path).map(|found| (found.dev(), found.ino())).ok();
        let moved = || {
            format!(
                "the command moved the folder of {}, so whatever is there now is not its receipt",
                self.shown.display()
            )
        };
        (identity(&self.shown) == identity(&target)).then_some(()).with_context(moved)
    }
}
