//! A network namespace that is not ours. A helper enters it, since only a process with one thread can
//! enter a user namespace.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use serde::{Deserialize, Serialize};

use crate::{Channel, Doing, Inside, Socket, covering, network, sys};

/// The argument with which the launcher starts itself, to run [`work_inside`].
pub const ENTER_COMMAND: &str = "fence-enter";
/// A kernel with these modules puts one of each in every namespace. They lead nowhere while they are down.
const IDLE_TUNNELS: [&str; 9] =
    ["tunl0", "sit0", "gre0", "gretap0", "erspan0", "ip_vti0", "ip6_vti0", "ip6tnl0", "ip6gre0"];

pub struct Namespace(pub(crate) File);

/// The namespace's list of interfaces, which stays up to date.
pub struct Interfaces {
    list: File,
    /// For asking whether one is up.
    socket: OwnedFd,
}

#[derive(Serialize, Deserialize)]
enum Job {
    ListInterfaces,
    RaiseLoopback,
    Bind(Vec<Socket>),
    /// With the mount namespace and the root, after the network namespace.
    Cover(Vec<(Vec<PathBuf>, String)>),
}

/// An error is whether it was for want of a privilege, and its text.
type Done = Result<(), (bool, String)>;

impl Namespace {
    pub fn at(path: &Path) -> io::Result<Self> {
        // It might be a pipe.
        let flags = rustix::fs::OFlags::RDONLY | rustix::fs::OFlags::NONBLOCK | rustix::fs::OFlags::CLOEXEC;
        let file = File::from(rustix::fs::open(path, flags, rustix::fs::Mode::empty())?);
        match sys::is_network_namespace(file.as_fd()) {
            true => Ok(Self(file)),
            false => Err(io::Error::new(io::ErrorKind::InvalidInput, "this is not a network namespace")),
        }
    }

    pub fn is_at(&self, path: &Path) -> bool {
        let identity = |facts: std::fs::Metadata| (facts.dev(), facts.ino());
        path.metadata().ok().map(identity) == self.0.metadata().ok().map(identity)
    }

    pub fn interfaces(&self) -> io::Result<Interfaces> {
        let mut opened = self.ask(&Job::ListInterfaces, &[], 2)?.into_iter();
        let mut next =
            || opened.next().transpose()?.flatten().ok_or(io::Error::from(io::ErrorKind::NotFound));
        Ok(Interfaces { list: next()?.into(), socket: next()? })
    }

    pub fn raise_loopback(&self) -> io::Result<()> {
        self.ask(&Job::RaiseLoopback, &[], 1)?.into_iter().try_for_each(|done| done.map(drop))
    }

    /// One fails if the sandbox is listening there itself.
    pub fn bind(&self, sockets: &[Socket]) -> io::Result<Vec<io::Result<OwnedFd>>> {
        if sockets.is_empty() {
            return Ok(Vec::new());
        }
        let bound = self.ask(&Job::Bind(sockets.to_vec()), &[], sockets.len())?.into_iter();
        Ok(bound.map(|socket| socket?.ok_or(io::ErrorKind::NotFound.into())).collect())
    }

    /// Mounts each text over those of its paths that exist, as `process` sees them. No file is written to.
    pub fn cover(&self, process: Inside, files: Vec<(Vec<PathBuf>, String)>) -> io::Result<()> {
        let own = Path::new("/proc").join(process.0.as_raw_pid().to_string());
        let (mounts, root) = (File::open(own.join("ns/mnt"))?, File::open(own.join("root"))?);
        if mounts.metadata()?.ino() == std::fs::metadata("/proc/self/ns/mnt")?.ino() {
            return Err(io::Error::other("its mounts are the host's"));
        }
        let table = File::open(own.join("mountinfo"))?;
        let done = self.ask(&Job::Cover(files), &[mounts.as_fd(), root.as_fd(), table.as_fd()], 1)?;
        done.into_iter().try_for_each(|done| done.map(drop))
    }

    fn ask(
        &self,
        job: &Job,
        more: &[BorrowedFd<'_>],
        answers: usize,
    ) -> io::Result<Vec<io::Result<Option<OwnedFd>>>> {
        let (channel, mut child) = Channel::spawn(&[ENTER_COMMAND])?;
        let receive = || {
            let (done, mut descriptor): (Done, _) = channel.receive()?;
            let kind =
                |is_denied| if is_denied { io::ErrorKind::PermissionDenied } else { io::ErrorKind::Other };
            io::Result::Ok(
                done.map(|()| descriptor.pop())
                    .map_err(|(is_denied, text)| io::Error::new(kind(is_denied), text)),
            )
        };
        let sent = channel.send(job, &[&[self.0.as_fd()], more].concat());
        let heard = sent.and_then(|()| receive()?).and_then(|_| (0..answers).map(|_| receive()).collect());
        drop(channel);
        child.wait().and(heard)
    }
}

impl Interfaces {
    pub fn here() -> io::Result<Self> {
        let socket =
            rustix::net::socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
        Ok(Self { list: File::open("/proc/self/net/dev")?, socket })
    }

    /// All but loopback, whether or not they are up.
    pub fn ways_out(&mut self) -> io::Result<Vec<String>> {
        let mut table = String::new();
        self.list.rewind().and_then(|()| self.list.read_to_string(&mut table))?;
        let names = table.lines().filter_map(|line| Some(line.split_once(':')?.0.trim()));
        let is_idle = |name: &str| IDLE_TUNNELS.contains(&name) && sys::is_down(self.socket.as_fd(), name);
        Ok(names.filter(|name| *name != "lo" && !is_idle(name)).map(str::to_owned).collect())
    }
}

/// It says whether it got in, and then how each part of its job went.
pub fn work_inside() -> io::Result<()> {
    let channel = Channel::inherited(ENTER_COMMAND)?;
    let (job, descriptors): (Job, _) = channel.receive()?;
    let tell = |done: io::Result<Option<OwnedFd>>| {
        let said: Done = done
            .as_ref()
            .map(drop)
            .map_err(|error| (error.kind() == io::ErrorKind::PermissionDenied, error.to_string()));
        channel.send(&said, &Vec::from_iter(done.iter().flatten().map(AsFd::as_fd)))
    };
    let (net, others) = descriptors.split_first().ok_or(io::ErrorKind::NotFound)?;
    if let Err(error) = enter(net.as_fd()).doing("enter the sandbox's network") {
        return tell(Err(error));
    }
    tell(Ok(None))?;
    match (job, others) {
        (Job::ListInterfaces, _) => Interfaces::here().and_then(|Interfaces { list, socket }| {
            tell(Ok(Some(list.into()))).and_then(|()| tell(Ok(Some(socket))))
        }),
        (Job::RaiseLoopback, _) => {
            tell(network::raise_loopback().doing("bring up the sandbox's loopback").map(|()| None))
        }
        (Job::Bind(sockets), _) => sockets.iter().try_for_each(|socket| tell(socket.bind().map(Some))),
        (Job::Cover(files), [mounts, root, table]) => {
            tell(covering::cover(&files, mounts.as_fd(), root.as_fd(), table).map(|()| None))
        }
        (Job::Cover(_), _) => Err(io::ErrorKind::InvalidInput.into()),
    }
}

/// Whoever made its user namespace has every right there, without being root.
fn enter(net: BorrowedFd<'_>) -> io::Result<()> {
    let join = || move_into_link_name_space(net, Some(LinkNameSpaceType::Network));
    match join() {
        Err(Errno::PERM) => {}
        joined => return Ok(joined?),
    }
    let as_owner = sys::owner_of(net)
        .and_then(|owner| Ok(move_into_link_name_space(owner.as_fd(), Some(LinkNameSpaceType::User))?));
    Ok(as_owner.map_or(Err(Errno::PERM), |()| join())?)
}
