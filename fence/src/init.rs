//! The sandbox's first process. It builds the fence from inside, starts the command and waits.
//! When it exits, the kernel kills whatever is left.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{self, Command};

use rustix::process::{Pid, Signal};

use crate::guard::Guard;
use crate::mounts::View;
use crate::network::Namespaces;
use crate::publish::Publisher;
use crate::sandbox::{Caller, Step, forbidden};
use crate::streams::{self, Relays};
use crate::supervise::Supervisor;
use crate::{Channel, Doing, Plan, Report, Socket, Start, confine, nesting, privileges, seccomp, sys, usage};

const NOT_STARTED: u8 = 125;
/// The first Landlock that keeps signals inside its domain.
const SCOPED_SIGNALS: u32 = 6;

/// Returns the exit code for the process.
pub fn init() -> io::Result<u8> {
    if process::id() != 1 {
        return Err(io::Error::other("only `outgate run` starts this command"));
    }
    let channel = Channel::from(UnixStream::from(sys::take_channel()?));
    match start(&channel) {
        Ok((supervisor, command, relays)) => supervisor.wait_for(command, relays),
        Err(error) => {
            // A launcher that has gone has its own error to report.
            _ = channel.send(&Step::<()>::Err(error.to_string()), &[]);
            Ok(NOT_STARTED)
        }
    }
}

fn start(channel: &Channel) -> io::Result<(Supervisor, Pid, Relays)> {
    rustix::thread::set_name(c"outgate-init")?;
    let ((plan, caller), published): ((Plan, Caller), _) = channel.receive()?;
    streams::check()?;
    let network = map_identity(&caller).and_then(|()| Namespaces::create(&plan.broker_ranges));
    let network = network.map_err(|error| match error.kind() {
        io::ErrorKind::Unsupported => error,
        _ => forbidden(&error),
    })?;

    // glibc would take the rest of the name for a domain to search.
    if let Some((first_label, _)) = rustix::system::uname().nodename().to_string_lossy().split_once('.') {
        rustix::system::sethostname(first_label.as_bytes()).doing("set the host name")?;
    }

    // In a script or a pipeline on a terminal, the command stays in our process group, so that Ctrl-C
    // reaches them all.
    let shares_group = !caller.lends_terminal && File::open("/dev/tty").is_ok();
    if caller.lends_terminal {
        rustix::process::setpgid(None, None).doing("start a process group")?;
    } else if !shares_group {
        rustix::process::setsid().doing("start a session")?;
    }

    let publisher = hand_out_sockets(channel, network, &plan.sockets, published)?;
    let mut view = View::build(&plan.files, &plan.limits)?;
    let (start, control_groups): (Start, _) = channel.receive()?;
    let writable = std::mem::take(&mut view.writable);
    let guarded = std::mem::take(&mut view.guarded);
    view.enter(&start)?;
    let guard = Guard::over(guarded)?;
    std::env::set_current_dir(&plan.folder).doing(format_args!("enter {}", plan.folder.display()))?;

    let landlock = confine::landlock_version();
    privileges::drop_for_good()?;
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    confine::restrict_sandbox(&writable).map_err(io::Error::other).doing("apply Landlock")?;
    let nesting = nesting::listen().ok();
    seccomp::for_sandbox(shares_group && landlock < SCOPED_SIGNALS, nesting.is_some())
        .doing("apply seccomp")?;

    // Every thread starts before the command, which could otherwise leave no room for them.
    let (relays, streams) = Relays::start()?;
    let supervisor = Supervisor::start(channel, guard, plan.limits, start.ttl)?;
    supervisor.watch_nesting(nesting)?;
    if publisher.is_needed() {
        std::thread::Builder::new().spawn(move || publisher.serve())?;
    }
    let command = spawn(start, streams, plan.limits.processes + usage::own_threads(), control_groups)?;
    supervisor.follow(command);
    channel.send(&Step::Ok(Report { landlock }), &[])?;
    Ok((supervisor, command, relays))
}

/// The command keeps its user and group, so files in its folder get the right owner.
fn map_identity(Caller { user, group, .. }: &Caller) -> io::Result<()> {
    fs::write("/proc/self/setgroups", "deny")?;
    fs::write("/proc/self/uid_map", format!("{user} {user} 1"))?;
    fs::write("/proc/self/gid_map", format!("{group} {group} 1"))
}

/// Sends the launcher the brokers' sockets, and after them the gateway's namespace.
fn hand_out_sockets(
    channel: &Channel,
    network: Namespaces,
    sockets: &[Socket],
    published: Vec<OwnedFd>,
) -> io::Result<Publisher> {
    let (publisher, visits) = Publisher::new(published)?;
    let open = |socket: &Socket| match socket {
        Socket::Tcp(_) | Socket::Udp(_) | Socket::Tls(_) => network.in_gateway(|| socket.bind()),
        Socket::Forwarded(_) | Socket::Rejections(_) => socket.bind(),
        Socket::Visits => visits.try_clone(),
    };
    let opened = sockets.iter().map(open).collect::<io::Result<Vec<_>>>()?;
    let descriptors: Vec<_> = opened.iter().chain([&network.gateway]).map(AsFd::as_fd).collect();
    channel.send(&Step::Ok(()), &descriptors)?;
    Ok(publisher)
}

fn spawn(
    start: Start,
    [input, output, errors]: [OwnedFd; 3],
    max_processes: u64,
    control_groups: Vec<OwnedFd>,
) -> io::Result<Pid> {
    let (program, arguments) =
        start.command.split_first().ok_or_else(|| io::Error::other("there is no command"))?;
    let mut command = Command::new(program);
    command.args(arguments).env_clear().envs(start.variables).stdin(input).stdout(output).stderr(errors);
    sys::limit_child(&mut command, max_processes, control_groups);
    let child = command.spawn().map_err(|error| {
        let advice = match error.kind() {
            io::ErrorKind::NotFound => {
                "; check PATH, and if it needs files outside the project, add --read PATH"
            }
            _ => "",
        };
        io::Error::other(format!("could not start {program:?}: {error}{advice}"))
    })?;
    Ok(Pid::from_child(&child))
}
