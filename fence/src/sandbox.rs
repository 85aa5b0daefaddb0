//! A fenced command, as its launcher sees it.

use std::fs;
use std::io::{self, IsTerminal};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use rustix::process::{Pid, PidfdFlags, Signal, WaitOptions, WaitStatus, waitpid};
use serde::{Deserialize, Serialize};

use crate::terminal::Terminal;
use crate::{Channel, ControlGroup, Namespace, Plan, Start, sys};

/// The argument with which the launcher starts itself inside the namespaces, to run [`crate::init`].
pub const INIT_COMMAND: &str = "fence-init";

/// The isolation that the kernel applied to a sandbox.
#[derive(Debug, Serialize, Deserialize)]
pub struct Report {
    pub landlock: u32,
}

/// What the first process saw while the command ran.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Observations {
    /// The protected file that the host replaced, if that is why the sandbox was killed.
    pub exposed: Option<PathBuf>,
    /// Why a file that was given as a standard stream didn't take all of the output.
    pub output_lost: Option<String>,
    pub reached_processes: bool,
    pub filled_folders: bool,
    /// The programs that tried to start a sandbox of their own, each followed by its ancestors.
    pub nesting_programs: Vec<String>,
    /// The first entries that the command left in /tmp and /var/tmp.
    pub left_behind: Vec<String>,
}

/// Each step of the first process is answered with its result or with a message for the user.
pub(crate) type Step<T> = Result<T, String>;

#[derive(Serialize, Deserialize)]
pub(crate) struct Caller {
    pub(crate) user: u32,
    pub(crate) group: u32,
    /// The sandbox is to be a process group of its own, in the terminal's foreground.
    pub(crate) lends_terminal: bool,
}

/// To the first process, while the command runs.
#[derive(Serialize, Deserialize)]
pub(crate) enum Order {
    Signal(i32),
    IsStopped,
    Resume { in_foreground: bool },
}

#[derive(Serialize, Deserialize)]
pub(crate) enum News {
    Stopped { for_the_terminal: bool },
    StillStopped,
    Ended(Observations),
}

/// How a sandbox's command ended.
#[derive(Debug)]
pub struct Ended {
    /// The command's exit code, or 128 plus its signal.
    pub code: u8,
    pub seen: Observations,
    pub had_terminal: bool,
}

/// The launcher's handle on a sandbox's first process.
pub struct Sandbox {
    channel: Channel,
    sending: Mutex<()>,
    init: Pid,
    terminal: Option<Terminal>,
    lends_terminal: bool,
}

/// What the launcher is handed when the namespaces are ready.
pub struct Handles {
    /// In the order of the plan's.
    pub sockets: Vec<OwnedFd>,
    /// Where further sockets of the brokers are bound.
    pub gateway: Arc<Namespace>,
}

impl Sandbox {
    /// Makes the namespaces. `published` are listeners on the host, each for the same port inside.
    /// Dropping the value, or this process's death, ends everything in the namespaces.
    pub fn create(plan: &Plan, published: Vec<OwnedFd>) -> io::Result<(Self, Handles)> {
        let (ours, theirs) = UnixStream::pair()?;
        let init =
            sys::spawn_in_namespaces(INIT_COMMAND, theirs.as_fd()).map_err(|error| forbidden(&error))?;
        drop(theirs);
        let terminal = Terminal::open();
        let lends_terminal = terminal.as_ref().is_some_and(Terminal::can_be_lent);
        let sandbox = Self { channel: ours.into(), sending: Mutex::new(()), init, terminal, lends_terminal };
        let user = rustix::process::geteuid().as_raw();
        let group = rustix::process::getegid().as_raw();
        let published: Vec<_> = published.iter().map(AsFd::as_fd).collect();
        sandbox.channel.send(&(plan, Caller { user, group, lends_terminal }), &published)?;
        let ((), mut sockets) = sandbox.step()?;
        let gateway = sockets.pop().ok_or_else(|| io::Error::other("the sandbox has no gateway"))?;
        Ok((sandbox, Handles { sockets, gateway: Arc::new(Namespace::from(gateway)) }))
    }

    /// Returns once the command is running.
    pub fn start(&self, start: &Start, group: &ControlGroup) -> io::Result<Report> {
        if let Some(terminal) =
            self.terminal.as_ref().filter(|terminal| self.lends_terminal && terminal.is_ours())
        {
            // Only a first process that has already failed has no group, and its message says why.
            _ = terminal.lend(self.init);
        }
        // If the first process has gone, the next receive says so.
        _ = self.channel.send(start, &group.join_files());
        self.step().map(|(report, _)| report).inspect_err(|_| drop(self.wait()))
    }

    pub fn inside(&self) -> crate::Inside {
        crate::Inside(self.init)
    }

    /// A descriptor that becomes readable once every process inside is gone.
    pub fn end_notice(&self) -> io::Result<OwnedFd> {
        Ok(rustix::process::pidfd_open(self.init, PidfdFlags::empty())?)
    }

    pub fn signal(&self, signal: i32) {
        self.send(&Order::Signal(signal));
    }

    /// Returns once every process inside is gone.
    pub fn wait(&self) -> io::Result<Ended> {
        // Only at a keyboard does a stop of the command stop us too, so that the shell gets its turn.
        let keyboard = self.terminal.as_ref().filter(|_| io::stdin().is_terminal());
        let mut seen = Observations::default();
        while let Ok(news) = self.channel.receive_small() {
            match (news, keyboard) {
                (News::Ended(observations), _) => seen = observations,
                (News::Stopped { for_the_terminal: true }, Some(terminal)) if terminal.is_ours() => {
                    self.send(&Order::Resume { in_foreground: true });
                }
                // Ctrl-Z may have stopped us both, and then this is old news.
                (News::Stopped { .. }, Some(_)) => self.send(&Order::IsStopped),
                (News::StillStopped, Some(terminal)) => {
                    rustix::process::kill_process(rustix::process::getpid(), Signal::TSTP)?;
                    self.send(&Order::Resume { in_foreground: terminal.is_ours() });
                }
                (_, None) => {}
            }
        }
        let waited = rustix::io::retry_on_intr(|| waitpid(Some(self.init), WaitOptions::empty()))?;
        let code = waited
            .map(|(_, status)| exit_code(status))
            .ok_or_else(|| io::Error::other("the sandbox gave no status"))?;
        for terminal in self.terminal.iter() {
            terminal.take_back(code > 128);
        }
        Ok(Ended { code, seen, had_terminal: self.terminal.is_some() })
    }

    /// If the first process has gone, the next receive says so.
    fn send(&self, message: &impl Serialize) {
        let _alone = self.sending.lock();
        _ = self.channel.send(message, &[]);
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
