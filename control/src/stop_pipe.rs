//! A named pipe to each broker, through which `stop` cuts a sandbox off while its `control` doesn't answer.
//!
//! Each line is the ID of a sandbox to stop. Nothing can be allowed through it.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use outgate_trace::{LogError, Role, SandboxId, ignore_missing};
use rustix::fs::{CWD, Mode, OFlags};

use crate::{Instance, State};

/// How long a pipe that is full may take to make room. Its broker has hung otherwise.
const WRITE_TIMEOUT: Duration = Duration::from_millis(20);

fn path(state: &State, instance: &str, role: Role) -> PathBuf {
    Instance::folder(state, instance).join(format!("{role}.stop"))
}

/// Makes a new pipe, and returns the broker's end. That is open for writing too, so it never reads an end.
pub(crate) fn create(state: &State, instance: &str, role: Role) -> io::Result<OwnedFd> {
    let path = path(state, instance, role);
    ignore_missing(fs::remove_file(&path)).or_log("a stop pipe was not removed");
    rustix::fs::mkfifoat(CWD, &path, Mode::RUSR | Mode::WUSR)?;
    Ok(rustix::fs::open(&path, OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())?)
}

/// A pipe that nobody writes would block whoever reads the state folder's files.
pub(crate) fn remove_all(state: &State, instance: &str) {
    for role in Role::BROKERS {
        ignore_missing(fs::remove_file(path(state, instance, role))).or_log("a stop pipe was not removed");
    }
}

/// A broker that can't be reached is away, or is stopped by `control` later.
pub(crate) fn send(state: &State, instance: &str, ids: &[SandboxId]) {
    for role in Role::BROKERS {
        write(&path(state, instance, role), ids).or_log("a broker's stop pipe was not written");
    }
}

fn write(path: &Path, ids: &[SandboxId]) -> io::Result<()> {
    let mut pipe = File::from(rustix::fs::open(
        path,
        OFlags::WRONLY | OFlags::NONBLOCK | OFlags::CLOEXEC,
        Mode::empty(),
    )?);
    for id in ids {
        let deadline = Instant::now() + WRITE_TIMEOUT;
        // So short a write is whole or nothing.
        while let Err(error) = pipe.write_all(format!("{id}\n").as_bytes()) {
            if error.kind() != ErrorKind::WouldBlock || Instant::now() > deadline {
                return Err(error);
            }
            std::thread::yield_now();
        }
    }
    Ok(())
}
