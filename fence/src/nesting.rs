//! Refuses a program's attempt to make a user namespace, and notes which program it was.
//!
//! A user namespace would hand capabilities back. It is also the first step of the sandboxes that
//! Codex, Claude Code and Chromium start for themselves, so the summary says what to do about it.

use std::fs;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Mutex;

use libc::*;

use crate::sys;

/// How many names are kept.
const MAX_PROGRAMS: usize = 32;

/// Makes the kernel ask this process about each attempt. It fails where another process is asked already.
pub(crate) fn listen() -> io::Result<OwnedFd> {
    const FIRST_ARGUMENT: u32 = if cfg!(target_endian = "little") { 16 } else { 20 };
    let step = |code: u32, k, jt, jf| sock_filter { code: code as u16, jt, jf, k };
    sys::install_seccomp_listener(&[
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0, 0),
        step(BPF_JMP | BPF_JEQ | BPF_K, SYS_unshare as u32, 1, 0),
        step(BPF_JMP | BPF_JEQ | BPF_K, SYS_clone as u32, 0, 3),
        step(BPF_LD | BPF_W | BPF_ABS, FIRST_ARGUMENT, 0, 0),
        step(BPF_JMP | BPF_JSET | BPF_K, CLONE_NEWUSER as u32, 0, 1),
        step(BPF_RET | BPF_K, SECCOMP_RET_USER_NOTIF, 0, 0),
        step(BPF_RET | BPF_K, SECCOMP_RET_ALLOW, 0, 0),
    ])
}

/// Answers every attempt with "not permitted", and adds its program and that one's ancestors to `programs`.
pub(crate) fn refuse_all(listener: &OwnedFd, programs: &Mutex<Vec<String>>) {
    loop {
        let attempt = match sys::next_seccomp_call(listener.as_fd()) {
            Ok(attempt) => attempt,
            // The caller was interrupted or killed, or this thread was.
            Err(error) if matches!(error.raw_os_error(), Some(ENOENT | EINTR)) => continue,
            Err(_) => return,
        };
        if let Ok(mut programs) = programs.lock() {
            for name in ancestry(attempt.pid) {
                if programs.len() < MAX_PROGRAMS && !programs.contains(&name) {
                    programs.push(name);
                }
            }
        }
        // It fails only if the caller has gone.
        _ = sys::fail_seccomp_call(listener.as_fd(), attempt.id, EPERM);
    }
}

/// The names of a process and of those above it.
fn ancestry(mut pid: u32) -> Vec<String> {
    let mut names = Vec::new();
    while pid > 1 && names.len() < MAX_PROGRAMS {
        let status = fs::read(format!("/proc/{pid}/status")).unwrap_or_default();
        let status = String::from_utf8_lossy(&status);
        let field = |name: &str| status.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
        names.extend(field("Name:").map(str::to_owned));
        pid = field("PPid:").and_then(|parent| parent.parse().ok()).unwrap_or(0);
    }
    names
}
