//! Finds and kills the processes of a sandbox from outside it, by its network namespace.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use rustix::time::{ClockId, clock_gettime};

/// The unit of the times in `/proc`, on every architecture that Outgate runs on.
const TICK: Duration = Duration::from_millis(10);
/// Processes that fork faster than they can be killed get this many rounds.
const MAX_ROUNDS: usize = 100;

/// One process of a sandbox.
#[derive(Debug, Clone)]
pub struct SandboxProcess {
    /// As this machine numbers it.
    pub pid: i32,
    /// The process chose this itself.
    pub name: String,
    /// The machine's uptime when it started, rounded down to a tick.
    pub started: Duration,
    parent: i32,
}

/// The time since the machine started.
pub fn uptime() -> Duration {
    Duration::try_from(clock_gettime(ClockId::Boottime)).unwrap_or_default()
}

/// The number that tells a process's network namespace from any other that exists.
pub fn network_namespace_of(pid: Pid) -> io::Result<u64> {
    Ok(fs::metadata(format!("/proc/{}/ns/net", pid.as_raw_pid()))?.ino())
}

/// The processes in a network namespace that this user may look at, and their descendants. One that has moved to a
/// namespace of its own still has the connections that it had opened.
pub fn processes_in(namespace: u64) -> io::Result<Vec<SandboxProcess>> {
    let mut children = BTreeMap::<i32, Vec<SandboxProcess>>::new();
    let mut found = Vec::new();
    for entry in fs::read_dir("/proc")? {
        let pid = entry?.file_name().to_str().and_then(|name| name.parse().ok());
        let Some(process) = pid.and_then(read_process) else { continue };
        match is_in(process.pid, namespace) {
            Some(true) => found.push(process),
            Some(false) => children.entry(process.parent).or_default().push(process),
            None => {}
        }
    }
    let mut next = 0;
    while let Some(parent) = found.get(next) {
        found.extend(children.remove(&parent.pid).unwrap_or_default());
        next += 1;
    }
    found.sort_by_key(|process| (process.started, process.pid));
    Ok(found)
}

/// `None` if it has ended, or is another user's. Its first thread can end before the others do.
fn is_in(pid: i32, namespace: u64) -> Option<bool> {
    let is_there =
        |folder: &std::path::Path| fs::metadata(folder.join("ns/net")).map(|found| found.ino() == namespace);
    match is_there(format!("/proc/{pid}").as_ref()) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            let threads = fs::read_dir(format!("/proc/{pid}/task")).ok()?.flatten();
            threads.filter_map(|thread| is_there(&thread.path()).ok()).max()
        }
        found => found.ok(),
    }
}

fn read_process(pid: i32) -> Option<SandboxProcess> {
    let stat = String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/stat")).ok()?).into_owned();
    let (name, rest) = stat.split_once('(')?.1.rsplit_once(')')?;
    let fields = Vec::from_iter(rest.split_whitespace());
    let ticks: u64 = fields.get(19)?.parse().ok()?;
    let started = Duration::from_millis(ticks * TICK.as_millis() as u64);
    Some(SandboxProcess { pid, name: name.to_owned(), started, parent: fields.get(1)?.parse().ok()? })
}

/// Kills those that started at the uptime `since` or later, until a search finds no more. Returns them.
///
/// A process that keeps forking and exiting can slip between searches, unless its container is paused meanwhile.
pub fn kill_processes_since(namespace: u64, since: Duration) -> io::Result<Vec<SandboxProcess>> {
    let mut killed = Vec::new();
    let mut signalled = BTreeSet::new();
    for _ in 0..MAX_ROUNDS {
        let mut new = processes_in(namespace)?;
        new.retain(|process| {
            process.started + TICK > since && signalled.insert((process.pid, process.started))
        });
        if new.is_empty() {
            return Ok(killed);
        }
        new.iter().try_for_each(kill)?;
        killed.append(&mut new);
    }
    Err(io::Error::other("new processes keep starting"))
}

fn kill(process: &SandboxProcess) -> io::Result<()> {
    let killed = Pid::from_raw(process.pid).ok_or(Errno::SRCH).and_then(|pid| {
        let handle = pidfd_open(pid, PidfdFlags::empty())?;
        // Its number may have gone to another process since it was found.
        let is_same = read_process(process.pid).is_some_and(|now| now.started == process.started);
        if is_same { pidfd_send_signal(handle, Signal::KILL) } else { Ok(()) }
    });
    Ok(killed.or_else(|error| if error == Errno::SRCH { Ok(()) } else { Err(error) })?)
}
