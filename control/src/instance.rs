//! The folder and the lock of one running `run`, `up` or `serve control`. It is alive for as long as its lock is held.

use std::fs::{self, File, TryLockError};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use outgate_trace::{LogError, Role, SandboxId, ignore_missing};

use crate::state::common_folder;
use crate::{BadInput, State};

/// Marks the folders that go when their owner does. No name that an operator gives can start so.
const PASSING: &str = "_";

/// A running `run`, `up` or `serve control`, which holds the lock on its folder.
pub struct Instance {
    pub name: String,
    lock: File,
}

impl Instance {
    /// Also clears away what killed instances left behind.
    pub fn passing(state: &State) -> Result<Self> {
        let _alone = state.lock()?;
        for entry in fs::read_dir(state.instances())?.flatten() {
            if entry
                .file_name()
                .to_str()
                .is_some_and(|name| name.starts_with(PASSING) && !Self::is_alive(state, name))
            {
                // It holds no evidence, and the next instance will try again.
                ignore_missing(fs::remove_dir_all(entry.path()))
                    .or_log("an instance's files were not removed");
            }
        }
        Self::named(state, &format!("{PASSING}{}", SandboxId::generate()?))
    }

    /// For roles that are started one by one, and find each other by this name.
    pub fn named(state: &State, name: &str) -> Result<Self> {
        let folder = Self::folder(state, name);
        common_folder(&folder)?;
        Ok(Self { name: name.to_owned(), lock: lock(&folder, Role::Control)? })
    }

    /// A named one's folder stays, so that the path of its API does.
    pub(crate) fn clear_away(state: &State, name: &str) {
        if name.starts_with(PASSING) {
            ignore_missing(fs::remove_dir_all(Self::folder(state, name)))
                .or_log("an instance's files were not removed");
        }
    }

    pub fn folder(state: &State, name: &str) -> PathBuf {
        state.instances().join(name)
    }

    pub(crate) fn is_alive(state: &State, name: &str) -> bool {
        let lock = File::open(lock_path(&Self::folder(state, name), Role::Control));
        lock.is_ok_and(|lock| matches!(lock.try_lock_shared(), Err(TryLockError::WouldBlock)))
    }

    /// Whoever holds a copy keeps the instance alive.
    pub fn lock(&self) -> BorrowedFd<'_> {
        self.lock.as_fd()
    }

    /// Where a broker that was started by itself waits for `control`. The file is its lock.
    pub fn listen(state: &State, name: &str, role: Role) -> Result<(UnixListener, File)> {
        let folder = Self::folder(state, name);
        common_folder(&folder)?;
        let lock = lock(&folder, role)?;
        Ok((Self::bind(state, name, role.name()).context("could not listen for control")?, lock))
    }

    /// For the holder of that role's lock, so a socket that is there already is a dead process's.
    pub fn bind(state: &State, name: &str, role: &str) -> std::io::Result<UnixListener> {
        Self::bind_in(&Self::folder(state, name), role)
    }

    pub fn bind_in(folder: &Path, role: &str) -> std::io::Result<UnixListener> {
        let folder = File::open(folder)?;
        let path = socket_path(&folder, role);
        ignore_missing(fs::remove_file(&path)).or_log("an instance's files were not removed");
        UnixListener::bind(path)
    }

    /// Some may have died.
    pub(crate) fn names(state: &State) -> Vec<String> {
        let entries = fs::read_dir(state.instances()).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().into_string().ok()).collect()
    }

    pub(crate) fn connect(state: &State, name: &str, role: &str) -> std::io::Result<UnixStream> {
        UnixStream::connect(socket_path(&File::open(Self::folder(state, name))?, role))
    }
}

fn lock_path(folder: &Path, role: Role) -> PathBuf {
    folder.join(format!("{role}.lock"))
}

fn lock(folder: &Path, role: Role) -> Result<File> {
    let file = File::create(lock_path(folder, role))?;
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::WouldBlock) => {
            bail!(BadInput(format!(
                "{role} is already running in {}; stop it, or pick another --instance",
                folder.display()
            )))
        }
        Err(TryLockError::Error(error)) => Err(error.into()),
    }
}

/// By descriptor, since a socket's path may have only 107 bytes and a state folder's can be longer.
fn socket_path(folder: &File, role: &str) -> PathBuf {
    format!("/proc/self/fd/{}/{role}.sock", std::os::fd::AsRawFd::as_raw_fd(folder)).into()
}
