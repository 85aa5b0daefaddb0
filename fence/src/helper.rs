//! The processes that do jobs inside a sandbox's network namespace, for a [`crate::Namespace`].
//!
//! A helper does one job and exits: only a process with one thread can enter a user namespace, and it
//! can't come back. A holder is the first process of a container. It does every job for that
//! container's network, so that the launcher needs no privilege of its own.

use std::fs::File;
use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use rustix::io::Errno;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use serde::{Deserialize, Serialize};

use crate::container_files::Container;
use crate::network::{self, Namespaces};
use crate::publish::Publisher;
use crate::{Channel, Doing, Interfaces, Socket, sys};

/// The argument with which the launcher starts itself, to run [`work_inside`].
pub const ENTER_COMMAND: &str = "fence-enter";
/// The argument that runs [`hold_network`].
pub const HOLD_COMMAND: &str = "fence-hold";

/// One request. Its first descriptor is the network namespace to do it in.
#[derive(Serialize, Deserialize)]
pub(crate) enum Job {
    ListInterfaces,
    RaiseLoopback,
    MakeGateway {
        broker_ranges: Vec<(IpAddr, u8)>,
        has_default_route: bool,
    },
    RemoveGateway,
    Bind(Vec<Socket>),
    /// For a holder. The other descriptors are listeners on the host.
    Publish,
    /// The other descriptors are a process's mount namespace, root and table of mounts.
    Cover(PathBuf, String),
    /// Likewise.
    OpenFolderOf(PathBuf),
}

/// How one step went. An error is whether it was for want of a privilege, and its text.
pub(crate) type StepResult = Result<(), (bool, String)>;

/// The life of a helper.
pub fn work_inside() -> io::Result<()> {
    let channel = Channel::inherited(ENTER_COMMAND)?;
    let (job, descriptors) = channel.receive()?;
    perform(&channel, job, descriptors)
}

/// The life of a holder, which ends when the launcher at `socket` hangs up.
pub fn hold_network(socket: &Path) -> io::Result<()> {
    let channel = Channel::from(UnixStream::connect(socket).doing("reach the launcher")?);
    channel.send(&(), &[File::open("/proc/self/ns/net")?.as_fd()])?;
    while let Ok((job, descriptors)) = channel.receive() {
        // The engine gives other containers the namespace of this process's first thread, so that one never moves.
        let performed =
            std::thread::scope(|scope| scope.spawn(|| perform(&channel, job, descriptors)).join());
        performed.map_err(|_| io::Error::other("a job panicked"))??;
    }
    Ok(())
}

/// Reports whether it got into the namespace, and then how each step of the job went.
fn perform(channel: &Channel, job: Job, mut descriptors: Vec<OwnedFd>) -> io::Result<()> {
    let report = |done: io::Result<Option<OwnedFd>>| {
        let result: StepResult = done
            .as_ref()
            .map(drop)
            .map_err(|error| (error.kind() == io::ErrorKind::PermissionDenied, error.to_string()));
        channel.send(&result, &Vec::from_iter(done.iter().flatten().map(AsFd::as_fd)))
    };
    let others = descriptors.split_off(descriptors.len().min(1));
    let net = descriptors.pop().ok_or(io::ErrorKind::NotFound)?;
    if let Err(error) = enter(net.as_fd()).doing("enter the sandbox's network") {
        return report(Err(error));
    }
    report(Ok(None))?;
    match job {
        Job::ListInterfaces => {
            let Interfaces { list, socket } = Interfaces::here()?;
            report(Ok(Some(list.into())))?;
            report(Ok(Some(socket)))
        }
        Job::RaiseLoopback => {
            report(network::raise_loopback().doing("bring up the sandbox's loopback").map(|()| None))
        }
        Job::MakeGateway { broker_ranges, has_default_route } => {
            let made = Namespaces::create_for_container(&broker_ranges, has_default_route);
            report(made.doing("link the sandbox to the brokers").map(|made| Some(made.gateway)))
        }
        Job::RemoveGateway => report(network::remove_container_link().map(|()| None)),
        Job::Bind(sockets) => sockets.iter().try_for_each(|socket| report(socket.bind().map(Some))),
        Job::Publish => report(Publisher::new(others).and_then(|(publisher, visits)| {
            std::thread::Builder::new().spawn(|| publisher.serve()).map(|_| Some(visits))
        })),
        Job::Cover(path, text) => {
            report(Container::new(others).and_then(|container| container.cover(&path, &text)).map(|()| None))
        }
        Job::OpenFolderOf(path) => {
            report(Container::new(others).and_then(|container| container.open_folder_of(&path)).map(Some))
        }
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
