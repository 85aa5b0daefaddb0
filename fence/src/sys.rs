//! Every `unsafe` line in Outgate: the system calls that have no safe wrapper.

use std::ffi::CString;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::ptr;

use libc::{c_char, c_int, c_long, c_ulong};
use rustix::process::{Pid, Resource, Rlimit};

/// Where the sandbox's first process finds its channel.
const CHANNEL_FD: c_int = 3;

fn check(result: impl Into<c_long>) -> io::Result<c_long> {
    match result.into() {
        -1 => Err(io::Error::last_os_error()),
        value => Ok(value),
    }
}

/// Makes sure that no child inherits what this process inherited, beyond the standard streams.
pub fn keep_descriptors_private() -> io::Result<()> {
    for entry in std::fs::read_dir("/proc/self/fd")? {
        if let Some(fd @ 3..) = entry?.file_name().to_str().and_then(|name| name.parse::<c_int>().ok()) {
            // SAFETY: this only sets a flag, and fails harmlessly if the number is no longer open.
            unsafe { libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC) };
        }
    }
    Ok(())
}

/// Starts this program again as process 1 of new namespaces, with `argument` and no variables.
///
/// It must exec: a mere fork would keep our variables readable in `/proc/1/environ`.
pub(crate) fn spawn_in_namespaces(argument: &str, channel: BorrowedFd<'_>) -> io::Result<Pid> {
    const NAMESPACES: c_int = libc::CLONE_NEWUSER
        | libc::CLONE_NEWNS
        | libc::CLONE_NEWNET
        | libc::CLONE_NEWPID
        | libc::CLONE_NEWIPC
        | libc::CLONE_NEWUTS;
    let argument = CString::new(argument)?;
    let argv = [c"outgate".as_ptr(), argument.as_ptr(), ptr::null()];
    let channel = rustix::io::fcntl_dupfd_cloexec(channel, CHANNEL_FD + 1)?;

    // SAFETY: with no stack given, clone behaves as fork. The child allocates nothing, takes no
    // lock and makes only system calls until it execs or exits, so other threads don't matter.
    let pid = check(unsafe {
        libc::syscall(
            libc::SYS_clone,
            (NAMESPACES | libc::SIGCHLD) as c_ulong,
            0usize,
            0usize,
            0usize,
            0usize,
        )
    })?;
    if pid == 0 {
        // A failure here shows as EPERM in the first step that needs a capability.
        _ = crate::privileges::keep_across_exec();
        // SAFETY: both arrays end in null and outlive the calls, and `_exit` never returns.
        unsafe {
            libc::dup2(channel.as_raw_fd(), CHANNEL_FD);
            libc::execve(c"/proc/self/exe".as_ptr(), argv.as_ptr(), [ptr::null()].as_ptr());
            libc::_exit(127);
        }
    }
    Pid::from_raw(pid as i32).ok_or_else(|| io::Error::other("clone returned no process"))
}

/// The channel that [`spawn_in_namespaces`] left open. Call it once, before anything is opened.
pub(crate) fn take_channel() -> io::Result<OwnedFd> {
    // SAFETY: fcntl proves that the descriptor is open, and nothing else in this process owns it.
    unsafe {
        check(libc::fcntl(CHANNEL_FD, libc::F_SETFD, libc::FD_CLOEXEC))
            .map(|_| OwnedFd::from_raw_fd(CHANNEL_FD))
    }
}

/// Sets `MOUNT_ATTR_*` flags on a mount and on everything below it.
pub(crate) fn restrict_mounts(mount: BorrowedFd<'_>, flags: u64) -> io::Result<()> {
    set_mount_flags(mount, flags, libc::AT_EMPTY_PATH | libc::AT_RECURSIVE)
}

/// Sets `MOUNT_ATTR_*` flags on one mount alone.
pub(crate) fn restrict_mount(mount: BorrowedFd<'_>, flags: u64) -> io::Result<()> {
    set_mount_flags(mount, flags, libc::AT_EMPTY_PATH)
}

fn set_mount_flags(mount: BorrowedFd<'_>, flags: u64, lookup: c_int) -> io::Result<()> {
    let attributes = libc::mount_attr { attr_set: flags, attr_clr: 0, propagation: 0, userns_fd: 0 };
    // SAFETY: the kernel only reads the path and `attributes`, whose size is given.
    check(unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            mount.as_raw_fd(),
            c"".as_ptr(),
            lookup,
            &raw const attributes,
            size_of_val(&attributes),
        )
    })
    .map(drop)
}

/// Has the command join its control groups, and lower its limit on processes, just before it execs.
pub(crate) fn limit_child(command: &mut Command, processes: u64, control_groups: Vec<OwnedFd>) {
    let inherited = rustix::process::getrlimit(Resource::Nproc).maximum;
    let processes = Some(inherited.map_or(processes, |lower| lower.min(processes)));
    let apply = move || {
        for group in &control_groups {
            rustix::io::write(group, b"0")?;
        }
        Ok(rustix::process::setrlimit(Resource::Nproc, Rlimit { current: processes, maximum: processes })?)
    };
    // SAFETY: the closure allocates nothing, takes no lock and makes only system calls.
    unsafe { command.pre_exec(apply) };
}

fn program_of(steps: &[libc::sock_filter]) -> libc::sock_fprog {
    libc::sock_fprog { len: steps.len() as u16, filter: steps.as_ptr().cast_mut() }
}

/// Lets the socket receive only the packets that this classic BPF program keeps.
pub(crate) fn attach_socket_filter(socket: BorrowedFd<'_>, steps: &[libc::sock_filter]) -> io::Result<()> {
    let program = program_of(steps);
    let size = size_of_val(&program) as libc::socklen_t;
    // SAFETY: the kernel only reads `program` and the steps that it points at, which outlive the call.
    check(unsafe {
        libc::setsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_ATTACH_FILTER,
            (&raw const program).cast(),
            size,
        )
    })
    .map(drop)
}

/// How many bytes wait in the socket's receive queue, and how many it may hold.
pub(crate) fn receive_queue(socket: BorrowedFd<'_>) -> io::Result<[u32; 2]> {
    let mut counters = [0; 2];
    let mut size = size_of_val(&counters) as libc::socklen_t;
    // SAFETY: the kernel writes at most `size` bytes to `counters`, and any bytes are valid there.
    check(unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_MEMINFO,
            counters.as_mut_ptr().cast(),
            &raw mut size,
        )
    })
    .map(|_| counters)
}

/// Installs a seccomp filter, and returns the descriptor on which its notifications arrive.
pub(crate) fn install_seccomp_listener(steps: &[libc::sock_filter]) -> io::Result<OwnedFd> {
    let program = program_of(steps);
    let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER;
    // SAFETY: the kernel only reads `program` and its steps, and returns a descriptor that nothing else owns.
    unsafe {
        check(libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &raw const program))
            .map(|fd| OwnedFd::from_raw_fd(fd as c_int))
    }
}

/// Waits for a system call that the listener's filter has held.
pub(crate) fn next_seccomp_call(listener: BorrowedFd<'_>) -> io::Result<libc::seccomp_notif> {
    let data = libc::seccomp_data { nr: 0, arch: 0, instruction_pointer: 0, args: [0; 6] };
    let mut call = libc::seccomp_notif { id: 0, pid: 0, flags: 0, data };
    // SAFETY: the request's number has the size of `call` in it, and the kernel writes no more than that.
    check(unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut call) })?;
    Ok(call)
}

/// Makes a held system call fail with `errno`.
pub(crate) fn fail_seccomp_call(listener: BorrowedFd<'_>, id: u64, errno: c_int) -> io::Result<()> {
    let answer = libc::seccomp_notif_resp { id, val: 0, error: -errno, flags: 0 };
    // SAFETY: the kernel only reads `answer`, whose size is in the request's number.
    check(unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &raw const answer) })
        .map(drop)
}

fn interface_request(interface: &str) -> libc::ifreq {
    let mut request = libc::ifreq {
        ifr_name: [0; libc::IFNAMSIZ],
        ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_flags: 0 },
    };
    for (place, byte) in request.ifr_name.iter_mut().zip(interface.bytes()) {
        *place = byte as c_char;
    }
    request
}

pub(crate) fn is_down(socket: BorrowedFd<'_>, interface: &str) -> bool {
    let mut request = interface_request(interface);
    // SAFETY: the ioctl reads the name of one `ifreq`, and writes the member that is then read.
    unsafe {
        libc::ioctl(socket.as_raw_fd(), libc::SIOCGIFFLAGS as _, &raw mut request) == 0
            && c_int::from(request.ifr_ifru.ifru_flags) & libc::IFF_UP == 0
    }
}

pub(crate) fn hardware_address(socket: BorrowedFd<'_>, interface: &str) -> Option<[u8; 6]> {
    let mut request = interface_request(interface);
    // SAFETY: the ioctl reads the name of one `ifreq`, and writes the member that is then read.
    let address = unsafe {
        check(libc::ioctl(socket.as_raw_fd(), libc::SIOCGIFHWADDR as _, &raw mut request)).ok()?;
        request.ifr_ifru.ifru_hwaddr.sa_data
    };
    Some(address.first_chunk::<6>()?.map(|byte| byte.to_ne_bytes()[0]))
}

pub(crate) fn is_network_namespace(file: BorrowedFd<'_>) -> bool {
    let is_a_namespace =
        rustix::fs::fstatfs(file).is_ok_and(|facts| i128::from(facts.f_type) == i128::from(libc::NSFS_MAGIC));
    // SAFETY: on a namespace, this request takes no argument and only returns a number.
    is_a_namespace && unsafe { libc::ioctl(file.as_raw_fd(), libc::NS_GET_NSTYPE) } == libc::CLONE_NEWNET
}

/// The user namespace in which `namespace` was made.
pub(crate) fn owner_of(namespace: BorrowedFd<'_>) -> io::Result<OwnedFd> {
    // SAFETY: the request takes no argument, and returns a new descriptor that nothing else owns.
    unsafe {
        check(libc::ioctl(namespace.as_raw_fd(), libc::NS_GET_USERNS))
            .map(|fd| OwnedFd::from_raw_fd(fd as c_int))
    }
}

/// Moves this thread to a new namespace of one kind: `CLONE_NEWNS` or `CLONE_NEWNET`.
pub(crate) fn leave_namespace(kind: c_int) -> io::Result<()> {
    // SAFETY: these two flags leave descriptors and memory as they are.
    check(unsafe { libc::unshare(kind & (libc::CLONE_NEWNS | libc::CLONE_NEWNET)) }).map(drop)
}

/// The kernel's Landlock version, or 0 if it has none.
pub(crate) fn landlock_version() -> u32 {
    const ASK_VERSION: u32 = 1;
    // SAFETY: with this flag the call takes no memory and changes nothing.
    let version =
        unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, ptr::null::<u8>(), 0usize, ASK_VERSION) };
    u32::try_from(version).unwrap_or(0)
}

/// Really tries to become `outgate --version`, and returns only if the kernel refused.
pub(crate) fn try_exec() -> io::Error {
    let argv = [c"outgate".as_ptr(), c"--version".as_ptr(), ptr::null()];
    // SAFETY: both arrays end in null and outlive the call.
    unsafe { libc::execve(c"/proc/self/exe".as_ptr(), argv.as_ptr(), [ptr::null()].as_ptr()) };
    io::Error::last_os_error()
}

/// Lets this process take the terminal back from the background without being stopped for it.
pub(crate) fn ignore_terminal_stop() {
    // SAFETY: ignoring a signal installs no handler.
    unsafe { libc::signal(libc::SIGTTOU, libc::SIG_IGN) };
}

/// Kills every process of the sandbox but its first. Anywhere else, it does nothing.
pub(crate) fn kill_all_others() {
    if std::process::id() == 1 {
        // SAFETY: sending a signal touches no memory.
        unsafe { libc::kill(-1, libc::SIGKILL) };
    }
}

/// Has the allocator give each large block back to the kernel once it is freed, as musl's always does.
///
/// glibc otherwise raises that threshold up to 32 MiB, and keeps the freed blocks in each thread's arena.
pub fn return_large_blocks() {
    #[cfg(target_env = "gnu")]
    // SAFETY: mallopt only sets a parameter of the allocator, under the allocator's own lock.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 512 << 10);
        libc::mallopt(libc::M_ARENA_MAX, 4);
    }
}
