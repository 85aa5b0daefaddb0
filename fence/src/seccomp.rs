//! System-call filters: a short list of what a broker may do, and a list of what a sandbox may not.

use std::collections::BTreeMap;
use std::io;

use libc::*;
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
};

/// A test of one argument. Only its low 32 bits count, as in the kernel for these calls.
type Test = (u8, SeccompCmpOp, u64);

fn equals(argument: u8, value: impl TryInto<u64>) -> Test {
    (argument, SeccompCmpOp::Eq, value.try_into().unwrap_or(u64::MAX))
}

fn has(argument: u8, flag: c_int) -> Test {
    (argument, SeccompCmpOp::MaskedEq(flag as u64), flag as u64)
}

fn lacks(argument: u8, flag: c_int) -> Test {
    (argument, SeccompCmpOp::MaskedEq(flag as u64), 0)
}

/// For each call, alternatives of which one must hold. No alternatives means any arguments.
#[derive(Default)]
struct Calls(BTreeMap<i64, Vec<Vec<Test>>>);

impl Calls {
    fn any(&mut self, calls: &[c_long]) {
        self.0.extend(calls.iter().map(|call| (*call, Vec::new())));
    }

    fn when(&mut self, call: c_long, tests: impl IntoIterator<Item = Test>) {
        self.0.entry(call).or_default().push(tests.into_iter().collect());
    }

    fn install(self, listed: SeccompAction, others: SeccompAction) -> Result<(), seccompiler::Error> {
        let condition = |(argument, operator, value)| {
            SeccompCondition::new(argument, SeccompCmpArgLen::Dword, operator, value)
        };
        let mut rules = BTreeMap::new();
        for (call, alternatives) in self.0 {
            let rule = |tests: Vec<Test>| {
                SeccompRule::new(tests.into_iter().map(condition).collect::<Result<_, _>>()?)
            };
            rules.insert(call, alternatives.into_iter().map(rule).collect::<Result<_, _>>()?);
        }
        let filter = SeccompFilter::new(rules, others, listed, std::env::consts::ARCH.try_into()?)?;
        seccompiler::apply_filter(&BpfProgram::try_from(filter)?)
    }
}

const REFUSE: SeccompAction = SeccompAction::Errno(EPERM as u32);

/// Answers "no such call" where a filter can't see what is being asked, so that libraries fall back:
/// clone3 and io_uring keep their arguments in memory, and x32 has numbers of its own for everything.
fn hide_opaque_calls() -> Result<(), seccompiler::Error> {
    const X32_BIT: u32 = 0x4000_0000;
    let step = |code: u32, k, jt| seccompiler::sock_filter { code: code as u16, jt, jf: 0, k };
    seccompiler::apply_filter(&[
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JGE | BPF_K, X32_BIT, 3),
        step(BPF_JMP | BPF_JEQ | BPF_K, SYS_clone3 as u32, 2),
        step(BPF_JMP | BPF_JEQ | BPF_K, SYS_io_uring_setup as u32, 1),
        step(BPF_RET | BPF_K, SECCOMP_RET_ALLOW, 0),
        step(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | ENOSYS as u32, 0),
    ])
}

#[rustfmt::skip]
const BROKER_CALLS: &[c_long] = &[
    SYS_read, SYS_readv, SYS_pread64, SYS_write, SYS_writev, SYS_pwrite64, SYS_lseek, SYS_close, SYS_fcntl,
    SYS_openat, SYS_fstat, SYS_newfstatat, SYS_statx, SYS_getdents64, SYS_readlinkat, SYS_flock,
    SYS_ftruncate, SYS_fsync, SYS_fdatasync, SYS_syncfs, SYS_mkdirat, SYS_linkat, SYS_unlinkat, SYS_renameat,
    SYS_renameat2, SYS_accept4, SYS_recvfrom, SYS_recvmsg, SYS_shutdown, SYS_getsockname, SYS_getpeername, SYS_getsockopt,
    SYS_setsockopt, SYS_epoll_create1, SYS_epoll_ctl, SYS_epoll_pwait, SYS_epoll_pwait2, SYS_eventfd2, SYS_ppoll,
    SYS_brk, SYS_munmap, SYS_mremap, SYS_madvise, SYS_futex, SYS_set_robust_list, SYS_rseq, SYS_sched_yield,
    SYS_sched_getaffinity, SYS_getpid, SYS_gettid, SYS_getrandom, SYS_clock_gettime, SYS_clock_nanosleep,
    SYS_nanosleep, SYS_rt_sigaction, SYS_rt_sigprocmask, SYS_rt_sigreturn, SYS_sigaltstack, SYS_restart_syscall,
    SYS_exit, SYS_exit_group,
];

#[cfg(target_arch = "x86_64")]
const OLDER_BROKER_CALLS: &[c_long] =
    &[SYS_open, SYS_stat, SYS_lstat, SYS_mkdir, SYS_rename, SYS_unlink, SYS_epoll_wait, SYS_poll];
#[cfg(not(target_arch = "x86_64"))]
const OLDER_BROKER_CALLS: &[c_long] = &[];

pub(crate) fn for_broker(dials: bool) -> io::Result<()> {
    let mut allowed = Calls::default();
    allowed.any(BROKER_CALLS);
    // The first filter answers for clone3. Refusing it here too would hide that answer.
    allowed.any(&[OLDER_BROKER_CALLS, &[SYS_clone3]].concat());
    allowed.when(SYS_clone, [has(0, CLONE_THREAD)]);
    allowed.when(SYS_mmap, [lacks(2, PROT_EXEC)]);
    allowed.when(SYS_mprotect, [lacks(2, PROT_EXEC)]);
    allowed.when(SYS_tgkill, [equals(0, std::process::id())]);
    allowed.when(SYS_prctl, [equals(0, PR_SET_NAME)]);
    // Fast Open is a connect by another name.
    allowed.when(SYS_sendto, [lacks(3, MSG_FASTOPEN)]);
    allowed.when(SYS_sendmmsg, [lacks(3, MSG_FASTOPEN)]);
    allowed.when(SYS_sendmsg, [lacks(2, MSG_FASTOPEN)]);
    for request in [FIONBIO, TCGETS, TCGETS2, TIOCGWINSZ] {
        allowed.when(SYS_ioctl, [equals(1, request)]);
    }
    if dials {
        allowed.any(&[SYS_connect, SYS_bind, SYS_pipe2, SYS_splice]);
        allowed.when(SYS_socket, [equals(0, AF_INET)]);
        allowed.when(SYS_socket, [equals(0, AF_INET6)]);
    }
    hide_opaque_calls().and_then(|()| allowed.install(SeccompAction::Allow, REFUSE)).map_err(io::Error::other)
}

/// `guard_group` is for a sandbox that shares our process group on a kernel that can't scope signals.
/// With `refuses_nesting`, another filter answers for user namespaces, and this one must not overrule it.
pub(crate) fn for_sandbox(guard_group: bool, refuses_nesting: bool) -> io::Result<()> {
    let mut refused = Calls::default();
    // None of these is confined by a namespace.
    refused.any(&[SYS_add_key, SYS_request_key, SYS_keyctl, SYS_bpf, SYS_syslog, SYS_open_by_handle_at]);
    // A nested user namespace would hand capabilities back.
    refused.any(&[SYS_setns]);
    if !refuses_nesting {
        refused.when(SYS_unshare, [has(0, CLONE_NEWUSER)]);
        refused.when(SYS_clone, [has(0, CLONE_NEWUSER)]);
    }
    for request in [TIOCSTI, TIOCLINUX, TIOCSETD] {
        refused.when(SYS_ioctl, [equals(1, request)]);
    }
    // Other families, vsock above all, may ignore the network namespace.
    let known = [AF_UNIX, AF_INET, AF_INET6, AF_NETLINK].map(|family| (0, SeccompCmpOp::Ne, family as u64));
    refused.when(SYS_socket, known.clone());
    refused.when(SYS_socketpair, known);
    if guard_group {
        const PIDFD_SIGNAL_PROCESS_GROUP: c_int = 1 << 2;
        refused.when(SYS_kill, [equals(0, 0)]);
        refused.when(SYS_pidfd_send_signal, [has(3, PIDFD_SIGNAL_PROCESS_GROUP)]);
    }
    hide_opaque_calls().and_then(|()| refused.install(REFUSE, SeccompAction::Allow)).map_err(io::Error::other)
}
