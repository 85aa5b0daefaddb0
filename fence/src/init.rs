//! The sandbox's first process. It builds the fence from inside, starts the command and waits.
//! When it exits, the kernel kills whatever is left.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::process::{self, Command};
use std::thread;

use rustix::fs::FileType;
use rustix::net::{AddressFamily, sockopt::socket_domain};
use rustix::process::{Pid, Signal, WaitOptions};
use rustix::stdio;

use crate::mounts::View;
use crate::sandbox::{Step, exit_code, forbidden};
use crate::{Channel, Doing, Plan, Report, Start, confine, network, privileges, seccomp, sys};

const NOT_STARTED: u8 = 125;
const KILLED: i32 = 128 + libc::SIGKILL;
/// The first Landlock that keeps signals inside its domain.
const SCOPED_SIGNALS: u32 = 6;

/// Returns the exit code for the process.
pub fn init() -> io::Result<u8> {
    if process::id() != 1 {
        return Err(io::Error::other("only `outgate run` starts this command"));
    }
    let channel = Channel::from(UnixStream::from(sys::take_channel()?));
    match start(&channel) {
        Ok(command) => supervise(channel, command),
        Err(error) => {
            // A launcher that has gone has its own error to report.
            _ = channel.send(&Step::<()>::Err(error.to_string()), &[]);
            Ok(NOT_STARTED)
        }
    }
}

fn start(channel: &Channel) -> io::Result<Pid> {
    rustix::thread::set_name(c"outgate-init")?;
    let ((plan, user, group), _): ((Plan, u32, u32), _) = channel.receive()?;
    let streams = [stdio::stdin(), stdio::stdout(), stdio::stderr()];
    streams.into_iter().try_for_each(check_stream)?;
    map_identity(user, group).and_then(|()| network::raise_loopback()).map_err(|error| forbidden(&error))?;

    let sockets = plan.sockets.iter().map(|socket| socket.bind()).collect::<io::Result<Vec<_>>>()?;
    channel.send(&Step::Ok(()), &sockets.iter().map(AsFd::as_fd).collect::<Vec<_>>())?;
    drop(sockets);

    // With a terminal, the command stays in our process group, so that job control works as ever.
    let shares_group = File::open("/dev/tty").is_ok();
    if !shares_group {
        rustix::process::setsid().doing("start a session")?;
    }
    let view = View::build(&plan)?;
    let (start, _): (Start, _) = channel.receive()?;
    let (writable, read_only) = view.finish(&start.files)?;
    std::env::set_current_dir(&plan.folder).doing(format_args!("enter {}", plan.folder.display()))?;

    let landlock = confine::landlock_version();
    privileges::drop_for_good()?;
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    confine::restrict_sandbox(&writable, streams).map_err(io::Error::other).doing("apply Landlock")?;
    seccomp::for_sandbox(shares_group && landlock < SCOPED_SIGNALS).doing("apply seccomp")?;

    // Kept here and not in the launcher, which Ctrl-Z can stop.
    if let Some(ttl) = start.ttl {
        thread::Builder::new().spawn(move || {
            thread::sleep(ttl);
            process::exit(KILLED);
        })?;
    }
    let command = spawn(start)?;
    channel.send(&Step::Ok(Report { landlock, read_only }), &[])?;
    Ok(command)
}

/// The standard streams are the only descriptors that cross the fence, so they must lead nowhere else.
fn check_stream(stream: BorrowedFd<'_>) -> io::Result<()> {
    let what = match FileType::from_raw_mode(rustix::fs::fstat(stream)?.st_mode) {
        FileType::Directory => "a folder",
        FileType::Socket if socket_domain(stream)? != AddressFamily::UNIX => "a network socket",
        _ => return Ok(()),
    };
    Err(io::Error::other(format!(
        "a standard stream is {what}, which would lead out of the sandbox; pass it through a pipe"
    )))
}

/// The command keeps its user and group, so files in its folder get the right owner.
fn map_identity(user: u32, group: u32) -> io::Result<()> {
    fs::write("/proc/self/setgroups", "deny")?;
    fs::write("/proc/self/uid_map", format!("{user} {user} 1"))?;
    fs::write("/proc/self/gid_map", format!("{group} {group} 1"))
}

fn spawn(start: Start) -> io::Result<Pid> {
    let (program, arguments) =
        start.command.split_first().ok_or_else(|| io::Error::other("there is no command"))?;
    let child =
        Command::new(program).args(arguments).env_clear().envs(start.variables).spawn().map_err(|error| {
            let advice = match error.kind() {
                io::ErrorKind::NotFound => {
                    "; check PATH, and note that the sandbox has its own /tmp and /run"
                }
                _ => "",
            };
            io::Error::other(format!("could not start {program:?}: {error}{advice}"))
        })?;
    Ok(Pid::from_child(&child))
}

fn supervise(channel: Channel, command: Pid) -> io::Result<u8> {
    thread::Builder::new().spawn(move || {
        while let Ok(signal) = channel.receive_small() {
            _ = Signal::from_named_raw(signal).map(|signal| rustix::process::kill_process(command, signal));
        }
        process::exit(KILLED);
    })?;
    // Orphans come to process 1, which has to reap them.
    loop {
        match rustix::io::retry_on_intr(|| rustix::process::wait(WaitOptions::empty()))? {
            Some((pid, status)) if pid == command => return Ok(exit_code(status)),
            _ => {}
        }
    }
}
