//! A fenced command, as its launcher sees it.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use rustix::process::{Pid, WaitOptions, WaitStatus, getpgrp, waitpid};
use rustix::termios::{tcgetpgrp, tcsetpgrp};
use serde::{Deserialize, Serialize};

use crate::{Channel, sys};

/// The argument with which the launcher starts itself inside the namespaces, to run [`crate::init`].
pub const INIT_COMMAND: &str = "fence-init";

/// Where the sandbox finds the files that Outgate gives it.
pub const OWN_FOLDER: &str = "/run/outgate";

/// What the sandbox can see. All paths are absolute.
#[derive(Debug, Serialize, Deserialize)]
pub struct Plan {
    pub folder: PathBuf,
    /// Writes to these reach the host.
    pub writable: Vec<PathBuf>,
    /// Writes to these go to a layer in memory.
    pub throwaway: Vec<PathBuf>,
    /// These look empty, and can't be moved or replaced.
    pub hidden: Vec<PathBuf>,
    /// These can be read, but not changed, moved or replaced.
    pub frozen: Vec<PathBuf>,
    /// Bound inside, and handed to the launcher in this order.
    pub sockets: Vec<Socket>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Socket {
    Tcp(SocketAddr),
    Udp(SocketAddr),
}

/// The rest, which has to wait for the brokers.
#[derive(Debug, Serialize, Deserialize)]
pub struct Start {
    pub command: Vec<OsString>,
    pub variables: Vec<(OsString, OsString)>,
    /// Read-only contents. A path outside [`OWN_FOLDER`] is replaced only if it exists.
    pub files: Vec<(Vec<PathBuf>, String)>,
    pub ttl: Option<Duration>,
}

/// What the kernel gave.
#[derive(Debug, Serialize, Deserialize)]
pub struct Report {
    pub landlock: u32,
    /// Folders that should have been throwaway but took no overlay.
    pub read_only: Vec<PathBuf>,
}

/// Each step of the first process is answered with its result or with a message for the user.
pub(crate) type Step<T> = Result<T, String>;

pub struct Sandbox {
    channel: Channel,
    init: Pid,
    /// Our terminal, if we were in its foreground.
    terminal: Option<File>,
}

impl Sandbox {
    /// Makes the namespaces and returns the sockets bound inside them. Dropping the value, or this
    /// process's death, ends everything in them.
    pub fn create(plan: &Plan) -> io::Result<(Self, Vec<OwnedFd>)> {
        let (ours, theirs) = UnixStream::pair()?;
        let init =
            sys::spawn_in_namespaces(INIT_COMMAND, theirs.as_fd()).map_err(|error| forbidden(&error))?;
        drop(theirs);
        let terminal = File::open("/dev/tty").ok().filter(|tty| tcgetpgrp(tty) == Ok(getpgrp()));
        let sandbox = Self { channel: ours.into(), init, terminal };
        let (user, group) = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
        sandbox.channel.send(&(plan, user, group), &[])?;
        let ((), sockets) = sandbox.step()?;
        Ok((sandbox, sockets))
    }

    /// Returns once the command is running.
    pub fn start(&self, start: &Start) -> io::Result<Report> {
        // If the first process has already failed, its message says more than a broken pipe would.
        _ = self.channel.send(start, &[]);
        self.step().map(|(report, _)| report)
    }

    pub fn signal(&self, signal: i32) {
        // The command may have just ended, and then there is nobody to tell.
        _ = self.channel.send(&signal, &[]);
    }

    /// Returns the command's exit code, or 128 plus its signal, once every process inside is gone.
    pub fn wait(&self) -> io::Result<u8> {
        let waited = rustix::io::retry_on_intr(|| waitpid(Some(self.init), WaitOptions::empty()))?;
        // A shell inside takes the terminal for its jobs, and can't name our group to give it back.
        if let Some(terminal) = &self.terminal
            && tcgetpgrp(terminal).is_ok_and(|group| rustix::process::test_kill_process_group(group).is_err())
        {
            sys::ignore_terminal_stop();
            _ = tcsetpgrp(terminal, getpgrp());
        }
        waited
            .map(|(_, status)| exit_code(status))
            .ok_or_else(|| io::Error::other("the sandbox gave no status"))
    }

    fn step<T: serde::de::DeserializeOwned>(&self) -> io::Result<(T, Vec<OwnedFd>)> {
        let died = |_| io::Error::other("the sandbox's first process died while it was being set up");
        let (step, descriptors): (Step<T>, _) = self.channel.receive().map_err(died)?;
        Ok((step.map_err(io::Error::other)?, descriptors))
    }
}

pub(crate) fn exit_code(status: WaitStatus) -> u8 {
    status
        .exit_status()
        .or(status.terminating_signal().map(|signal| 128 + signal))
        .map_or(125, |code| code as u8)
}

/// Says which setting forbids namespaces here, and how to change it.
pub(crate) fn forbidden(error: &io::Error) -> io::Error {
    let is = |setting: &str, value: &str| {
        fs::read_to_string(format!("/proc/sys/{setting}")).is_ok_and(|text| text.trim() == value)
    };
    let is_filtered =
        fs::read_to_string("/proc/self/status").is_ok_and(|status| status.contains("Seccomp:\t2"));
    let advice = if error.raw_os_error() == Some(libc::ENOSPC) {
        "A limit on namespaces is zero or used up. Raise it: sudo sysctl user.max_user_namespaces=15000 \
         (likewise max_net_namespaces, max_mnt_namespaces and max_pid_namespaces)."
    } else if is("kernel/unprivileged_userns_clone", "0") {
        "They are turned off for ordinary users. Turn them on: sudo sysctl kernel.unprivileged_userns_clone=1"
    } else if is("kernel/apparmor_restrict_unprivileged_userns", "1") {
        "AppArmor restricts them. Give outgate a profile with the `userns,` rule, or lift the restriction: \
         sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0"
    } else if is_filtered {
        "A seccomp filter forbids them, as in most containers and inside `outgate run`. With Docker, add \
         --security-opt seccomp=unconfined --security-opt apparmor=unconfined --security-opt systempaths=unconfined"
    } else {
        "They need Linux 5.13 or later with CONFIG_USER_NS, outside any chroot, and a security module that allows them."
    };
    io::Error::other(format!(
        "the fence needs user namespaces, and the kernel refused: {error}\n{advice}\n\
         Where they can't be had, `outgate up` serves a sandbox that something else isolates."
    ))
}
