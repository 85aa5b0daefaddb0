//! Looks into a sandbox that is running, for a file or for the process that has a socket.

use std::fs::{self, File};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{FileType, Mode, OFlags, ResolveFlags};
use rustix::process::Pid;

use crate::Socket;

/// A running sandbox's view of the machine, reached through one of its processes. Whoever holds this knows
/// when that one has ended.
#[derive(Debug, Clone, Copy)]
pub struct Inside(pub Pid);

impl Inside {
    /// Opens the regular file that the process has at `path`. No link leads out of its root.
    pub fn open_file(self, path: &Path) -> io::Result<File> {
        let root = File::open(format!("/proc/{}/root", self.0.as_raw_pid()))?;
        let within = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
        reopen_regular_file(rustix::fs::openat2(
            root,
            path,
            OFlags::PATH | OFlags::CLOEXEC,
            Mode::empty(),
            within,
        )?)
    }

    /// The ID, as the sandbox numbers it, and the executable of a process that has `client` open to `server`.
    pub fn process_behind(self, client: Socket, server: SocketAddr) -> Option<(u32, PathBuf)> {
        let own = format!("/proc/{}", self.0.as_raw_pid());
        let protocol = if matches!(client, Socket::Tcp(_)) { "tcp" } else { "udp" };
        let is = |listed: SocketAddr, wanted: SocketAddr| {
            // A datagram socket need be neither bound to one address nor connected.
            let is_open = listed.ip().is_unspecified() && protocol == "udp";
            (listed.port() == wanted.port() || (is_open && listed.port() == 0))
                && (is_open || listed.ip().to_canonical() == wanted.ip().to_canonical())
        };
        let inode = ["", "6"].iter().find_map(|family| {
            fs::read_to_string(format!("{own}/net/{protocol}{family}")).ok()?.lines().find_map(|line| {
                let fields: Vec<_> = line.split_whitespace().collect();
                let local = listed_address(fields.get(1)?)?;
                let remote = listed_address(fields.get(2)?)?;
                let is_it = is(local, client.address()?) && is(remote, server);
                fields.get(9).filter(|_| is_it).map(|inode| format!("socket:[{inode}]"))
            })
        })?;

        let entries = fs::read_dir(format!("{own}/root/proc")).ok()?.flatten();
        let mut processes: Vec<(u32, _)> = entries
            .filter_map(|entry| Some((entry.file_name().to_str()?.parse().ok()?, entry.path())))
            .collect();
        // A child that inherited the socket is more likely to be using it than its parent.
        processes.sort_unstable_by(|a, b| b.cmp(a));
        processes.into_iter().find_map(|(pid, folder)| {
            let mut open = fs::read_dir(folder.join("fd")).ok()?.flatten();
            open.find(|entry| {
                fs::read_link(entry.path()).is_ok_and(|target| target.as_os_str() == inode.as_str())
            })?;
            Some((pid, fs::read_link(folder.join("exe")).ok()?))
        })
    }
}

/// Opens for reading what `found` was opened on with `O_PATH`. Anything but a regular file counts as
/// missing, since opening a sandbox's device or pipe could block, or act on the host.
pub fn reopen_regular_file(found: OwnedFd) -> io::Result<File> {
    match FileType::from_raw_mode(rustix::fs::fstat(&found)?.st_mode) {
        FileType::RegularFile => File::open(format!("/proc/self/fd/{}", found.as_raw_fd())),
        _ => Err(io::ErrorKind::NotFound.into()),
    }
}

/// The kernel prints each 32 bits of an address as a number of its own.
fn listed_address(text: &str) -> Option<SocketAddr> {
    let (address, port) = text.split_once(':')?;
    let word = |digits| Some(u32::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()?.to_ne_bytes());
    let bytes = address.as_bytes().chunks(8).map(word).collect::<Option<Vec<_>>>()?.concat();
    let ip = <[u8; 4]>::try_from(&bytes[..])
        .map(IpAddr::from)
        .or(<[u8; 16]>::try_from(&bytes[..]).map(IpAddr::from));
    Some(SocketAddr::new(ip.ok()?, u16::from_str_radix(port, 16).ok()?))
}
