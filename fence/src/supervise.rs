//! Process 1 while the command runs: it passes on signals, reports stops, and reaps.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;
use std::{fs, path::PathBuf, process, thread};

use rustix::process::{Pid, Signal, WaitOptions, kill_process, kill_process_group};

use crate::guard::Guard;
use crate::sandbox::{News, Order, exit_code};
use crate::streams::Relays;
use crate::usage::Usage;
use crate::{Channel, Limits, Observations, nesting, sys};

const KILLED: i32 = 128 + libc::SIGKILL;
const BROKEN_PIPE: u8 = 128 + libc::SIGPIPE as u8;
/// How many entries of /tmp and /var/tmp are named at the end.
const MAX_LEFT_BEHIND: usize = 20;

/// The threads of process 1, and what they have seen.
#[derive(Clone)]
pub(crate) struct Supervisor(Arc<Shared>);

struct Shared {
    sender: Mutex<Channel>,
    command: OnceLock<Pid>,
    /// It is told only at the end, since a stopped launcher must not be able to delay the kill.
    exposed: OnceLock<PathBuf>,
    usage: Usage,
    nesting_programs: Mutex<Vec<String>>,
    /// The mount points in the temporary folders, which the command didn't make.
    given: Vec<PathBuf>,
}

impl Supervisor {
    /// The `ttl` is kept here and not in the launcher, which Ctrl-Z can stop.
    pub(crate) fn start(
        channel: &Channel,
        guard: Guard,
        limits: Limits,
        ttl: Option<Duration>,
    ) -> io::Result<Self> {
        let supervisor = Self(Arc::new(Shared {
            sender: Mutex::new(channel.try_clone()?),
            command: OnceLock::new(),
            exposed: OnceLock::new(),
            usage: Usage::new(limits),
            nesting_programs: Mutex::default(),
            given: temporary_entries().collect(),
        }));
        if let Some(ttl) = ttl {
            supervisor.spawn(move |_, _| {
                thread::sleep(ttl);
                sys::kill_all_others();
            })?;
        }
        supervisor.spawn(|shared, _| {
            shared.exposed.get_or_init(|| guard.wait().unwrap_or_else(|_| "the mount table".into()));
            sys::kill_all_others();
        })?;
        supervisor.spawn(|shared, _| shared.usage.watch())?;
        let orders = channel.try_clone()?;
        supervisor.spawn(move |shared, command| {
            while let Ok(order) = orders.receive_small() {
                if let Some(news) = obey(order, command) {
                    shared.tell(&news);
                }
            }
            process::exit(KILLED);
        })?;
        Ok(supervisor)
    }

    pub(crate) fn watch_nesting(&self, listener: Option<OwnedFd>) -> io::Result<()> {
        let Some(listener) = listener else { return Ok(()) };
        self.spawn(move |shared, _| nesting::refuse_all(&listener, &shared.nesting_programs))
    }

    /// Starts a thread that waits for the command before it does its work.
    fn spawn(&self, work: impl FnOnce(&Shared, Pid) + Send + 'static) -> io::Result<()> {
        let shared = self.0.clone();
        thread::Builder::new().spawn(move || work(&shared, *shared.command.wait())).map(drop)
    }

    /// Lets the threads begin.
    pub(crate) fn follow(&self, command: Pid) {
        sys::ignore_terminal_stop();
        self.0.command.get_or_init(|| command);
    }

    /// Returns the command's exit code.
    pub(crate) fn wait_for(self, command: Pid, relays: Relays) -> io::Result<u8> {
        let shared = self.0;
        // Orphans come to process 1, which has to reap them.
        let mut code = loop {
            match rustix::io::retry_on_intr(|| rustix::process::wait(WaitOptions::UNTRACED))? {
                Some((pid, status)) if pid == command => match status.stopping_signal() {
                    Some(signal) => shared.tell(&News::Stopped {
                        for_the_terminal: matches!(signal, libc::SIGTTIN | libc::SIGTTOU),
                    }),
                    None => break exit_code(status),
                },
                _ => {}
            }
        };
        // A shell ends at once when a fork fails, and it counted until a moment ago.
        shared.usage.measure(u64::from(code != 0));
        sys::kill_all_others();
        let output_lost = relays.finish().map(|error| error.to_string());
        // The command's last writes fitted in the pipe, so it never saw the pipe break.
        if output_lost.is_some() && code == 0 {
            code = BROKEN_PIPE;
        }
        let left_behind = temporary_entries().filter(|path| !shared.given.contains(path));
        shared.tell(&News::Ended(Observations {
            exposed: shared.exposed.get().cloned(),
            output_lost,
            reached_processes: shared.usage.reached_processes.load(Relaxed),
            filled_folders: shared.usage.filled_folders.load(Relaxed),
            nesting_programs: shared.nesting_programs.lock().map(|names| names.clone()).unwrap_or_default(),
            left_behind: left_behind
                .take(MAX_LEFT_BEHIND)
                .map(|path| path.to_string_lossy().into_owned())
                .collect(),
        }));
        Ok(code)
    }
}

impl Shared {
    /// A launcher that has gone is noticed by the thread that reads its orders.
    fn tell(&self, news: &News) {
        _ = self.sender.lock().map(|sender| sender.send(news, &[]));
    }
}

fn temporary_entries() -> impl Iterator<Item = PathBuf> {
    ["/tmp", "/var/tmp"].into_iter().flat_map(fs::read_dir).flatten().flatten().map(|entry| entry.path())
}

/// The command may have just ended, so no failure here matters.
fn obey(order: Order, command: Pid) -> Option<News> {
    // The state, the parent and the process group follow the name, which may hold any character.
    let stat = || fs::read(format!("/proc/{}/stat", command.as_raw_pid())).unwrap_or_default();
    let field = |position| {
        Some(
            String::from_utf8_lossy(&stat()).rsplit(')').next()?.split_whitespace().nth(position)?.to_owned(),
        )
    };
    match order {
        Order::Signal(signal) => drop(kill_process(command, Signal::from_named_raw(signal)?)),
        Order::IsStopped => return (field(0)? == "T").then_some(News::StillStopped),
        // A group that we can't name is the launcher's, which has the terminal already.
        Order::Resume { in_foreground } => match Pid::from_raw(field(2)?.parse().ok()?) {
            None => drop(kill_process(command, Signal::CONT)),
            Some(group) => {
                if in_foreground {
                    _ = rustix::termios::tcsetpgrp(rustix::stdio::stdin(), group);
                }
                // To kill(2), group 1 means every process.
                _ = if group.is_init() {
                    rustix::process::kill_current_process_group(Signal::CONT)
                } else {
                    kill_process_group(group, Signal::CONT)
                };
            }
        },
    }
    None
}
