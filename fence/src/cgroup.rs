//! A control group for one sandbox, where the host lets this user make one.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};

const ROOT: &str = "/sys/fs/cgroup";
const PREFIX: &str = "outgate-run-";

/// The groups that limit a sandbox: one under version 2, and one for each controller under version 1.
/// Dropping it removes them.
#[derive(Default)]
pub struct ControlGroup {
    groups: Vec<Group>,
    pub limits_memory: bool,
    pub limits_processes: bool,
}

struct Group {
    folder: PathBuf,
    /// A process that writes `0` here joins the group.
    members: File,
    /// Held, so that no other run takes the group for a leftover.
    _lock: File,
}

impl ControlGroup {
    /// Sets whichever of the two limits it can.
    pub fn create(memory: u64, processes: u64) -> Self {
        let table = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        let own = |controller: &str| {
            table.lines().find_map(|line| {
                let (names, path) = line.split_once(':')?.1.split_once(':')?;
                let root = Path::new(ROOT).join(controller);
                names
                    .split(',')
                    .any(|name| name == controller)
                    .then(|| root.join(path.trim_start_matches('/')))
            })
        };
        let mut made = Self::default();
        if let Some(group) = own("memory").and_then(|parent| Group::create(&parent, "tasks").ok()) {
            made.limits_memory = group.set("memory.limit_in_bytes", memory);
            group.set("memory.memsw.limit_in_bytes", memory);
            made.groups.push(group);
        }
        if let Some(group) = own("pids").and_then(|parent| Group::create(&parent, "tasks").ok()) {
            made.limits_processes = group.set("pids.max", processes);
            made.groups.push(group);
        }
        if let Some(own) = own("").filter(|_| made.groups.is_empty()) {
            made.create_unified(&own, memory, processes);
        }
        made
    }

    /// Under version 2, a group with processes can't have limited children. So the new group is made
    /// beside our own, unless that would take the sandbox out of a limit that ours has.
    fn create_unified(&mut self, own: &Path, memory: u64, processes: u64) {
        let limit = |name: &str| {
            fs::read_to_string(own.join(name)).ok()?.split_whitespace().next()?.parse::<u64>().ok()
        };
        let is_limited =
            ["memory.max", "memory.high", "cpu.max"].into_iter().any(|name| limit(name).is_some());
        let parent = match own.parent() {
            _ if own == Path::new(ROOT) => own,
            Some(parent) if !is_limited => parent,
            _ => return,
        };
        let may_move = File::options().write(true).open(parent.join("cgroup.procs")).is_ok();
        if may_move && let Ok(group) = Group::create(parent, "cgroup.procs") {
            self.limits_memory = group.set("memory.max", memory);
            group.set("memory.swap.max", 0);
            self.limits_processes =
                group.set("pids.max", limit("pids.max").map_or(processes, |own| own.min(processes)));
            if self.limits_memory || self.limits_processes {
                self.groups.push(group);
            }
        }
    }

    /// The files to which the command writes `0` in order to join.
    pub(crate) fn join_files(&self) -> Vec<BorrowedFd<'_>> {
        self.groups.iter().map(|group| group.members.as_fd()).collect()
    }

    /// Whether the kernel killed a process for want of memory.
    pub fn ran_out_of_memory(&self) -> bool {
        self.has_counted("memory.events", "oom_kill") || self.has_counted("memory.oom_control", "oom_kill")
    }

    /// Whether the kernel refused a new process or thread.
    pub fn ran_out_of_processes(&self) -> bool {
        self.has_counted("pids.events", "max")
    }

    fn has_counted(&self, file: &str, counter: &str) -> bool {
        let texts = self.groups.iter().filter_map(|group| fs::read_to_string(group.folder.join(file)).ok());
        let is_positive =
            |line: &str| line.split_once(' ').is_some_and(|(name, count)| name == counter && count != "0");
        texts.into_iter().any(|text| text.lines().any(is_positive))
    }
}

impl Group {
    /// Also removes the empty groups that killed runs have left in `parent`.
    fn create(parent: &Path, members: &str) -> io::Result<Self> {
        let turn = File::open(parent)?;
        rustix::fs::access(parent, rustix::fs::Access::WRITE_OK)?;
        turn.lock()?;
        for entry in fs::read_dir(parent)?.flatten() {
            let is_ours = entry.file_name().to_string_lossy().starts_with(PREFIX);
            if is_ours && File::open(entry.path()).is_ok_and(|other| other.try_lock().is_ok()) {
                _ = fs::remove_dir(entry.path());
            }
        }
        let started = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros();
        let folder = parent.join(format!("{PREFIX}{}-{started}", std::process::id()));
        fs::create_dir(&folder)?;
        let lock = File::open(&folder)?;
        lock.lock()?;
        Ok(Self { members: File::options().write(true).open(folder.join(members))?, folder, _lock: lock })
    }

    /// Returns whether the group has that setting, and took the value.
    fn set(&self, name: &str, value: u64) -> bool {
        let file = File::options().write(true).open(self.folder.join(name));
        file.and_then(|mut file| io::Write::write_all(&mut file, value.to_string().as_bytes())).is_ok()
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        // If a process is still leaving it, the next run removes it.
        _ = fs::remove_dir(&self.folder);
    }
}
