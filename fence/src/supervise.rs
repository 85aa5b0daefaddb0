//! Process 1 while the command runs: it passes on signals, reports stops, and reaps.

use std::io;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;
use std::{fs, process, thread};

use rustix::process::{Pid, Signal, WaitOptions, kill_process, kill_process_group};

use crate::guard::Guard;
use crate::sandbox::{News, Order, exit_code};
use crate::streams::Relays;
use crate::{Channel, sys};

const KILLED: i32 = 128 + libc::SIGKILL;
const BROKEN_PIPE: u8 = 128 + libc::SIGPIPE as u8;

pub(crate) struct Running {
    pub(crate) command: Pid,
    pub(crate) relays: Relays,
    pub(crate) guard: Guard,
    /// Kept here and not in the launcher, which Ctrl-Z can stop.
    pub(crate) ttl: Option<Duration>,
}

/// Returns the command's exit code.
pub(crate) fn supervise(
    channel: Channel,
    Running { command, relays, guard, ttl }: Running,
) -> io::Result<u8> {
    let sender = Arc::new(Mutex::new(channel.try_clone()?));
    // A launcher that has gone is noticed by the thread that reads its orders.
    let tell = move |news: News| drop(sender.lock().map(|sender| sender.send(&news, &[])));
    sys::ignore_terminal_stop();

    if let Some(ttl) = ttl {
        thread::Builder::new().spawn(move || {
            thread::sleep(ttl);
            sys::kill_all_others();
        })?;
    }
    // Told only at the end, since a stopped launcher must not be able to delay the kill.
    let exposed = Arc::new(OnceLock::new());
    let (reply, found) = (tell.clone(), exposed.clone());
    thread::Builder::new().spawn(move || {
        found.get_or_init(|| guard.wait().unwrap_or_else(|_| "the mount table".into()));
        sys::kill_all_others();
    })?;
    thread::Builder::new().spawn(move || {
        while let Ok(order) = channel.receive_small() {
            obey(order, command).into_iter().for_each(&reply);
        }
        process::exit(KILLED);
    })?;

    // Orphans come to process 1, which has to reap them.
    let mut code = loop {
        match rustix::io::retry_on_intr(|| rustix::process::wait(WaitOptions::UNTRACED))? {
            Some((pid, status)) if pid == command => match status.stopping_signal() {
                Some(signal) => {
                    tell(News::Stopped { for_the_terminal: matches!(signal, libc::SIGTTIN | libc::SIGTTOU) })
                }
                None => break exit_code(status),
            },
            _ => {}
        }
    };
    sys::kill_all_others();
    if let Some(error) = relays.finish() {
        tell(News::OutputLost(error.to_string()));
        // The command's last writes fitted in the pipe, so it never saw the pipe break.
        if code == 0 {
            code = BROKEN_PIPE;
        }
    }
    if let Some(path) = exposed.get() {
        tell(News::Exposed(path.clone()));
    }
    Ok(code)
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
