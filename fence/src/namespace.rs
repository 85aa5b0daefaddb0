//! A network namespace that is not ours. A [helper or a holder](crate::helper) does the work in it.

use std::fs::File;
use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use crate::helper::{ENTER_COMMAND, Job, StepResult};
use crate::{Channel, Inside, Interfaces, Socket, sys};

/// A network namespace that something else made.
pub struct Namespace {
    file: File,
    /// With none, each job starts a helper.
    holder: Option<Arc<Mutex<Channel>>>,
}

/// The result of each step of a job, with the descriptor that it opened.
type Steps = Vec<io::Result<Option<OwnedFd>>>;

impl From<OwnedFd> for Namespace {
    fn from(descriptor: OwnedFd) -> Self {
        Self { file: descriptor.into(), holder: None }
    }
}

impl Namespace {
    pub fn at(path: &Path) -> io::Result<Self> {
        // It might be a pipe.
        let flags = rustix::fs::OFlags::RDONLY | rustix::fs::OFlags::NONBLOCK | rustix::fs::OFlags::CLOEXEC;
        let descriptor = rustix::fs::open(path, flags, rustix::fs::Mode::empty())?;
        match sys::is_network_namespace(descriptor.as_fd()) {
            true => Ok(descriptor.into()),
            false => Err(io::Error::new(io::ErrorKind::InvalidInput, "this is not a network namespace")),
        }
    }

    /// The namespace of the holder at the other end of `stream`, which exits when this is dropped.
    pub fn of_holder(stream: UnixStream) -> io::Result<Self> {
        let channel = Channel::from(stream);
        let ((), mut descriptors) = channel.receive()?;
        let file = descriptors.pop().ok_or(io::ErrorKind::NotFound)?.into();
        Ok(Self { file, holder: Some(Arc::new(Mutex::new(channel))) })
    }

    pub fn is_at(&self, path: &Path) -> bool {
        let identity = |facts: std::fs::Metadata| (facts.dev(), facts.ino());
        path.metadata().ok().map(identity) == self.file.metadata().ok().map(identity)
    }

    pub fn interfaces(&self) -> io::Result<Interfaces> {
        let mut steps = self.ask(&Job::ListInterfaces, &[], 2)?.into_iter();
        Ok(Interfaces { list: opened(steps.next())?.into(), socket: opened(steps.next())? })
    }

    pub fn raise_loopback(&self) -> io::Result<()> {
        self.perform(&Job::RaiseLoopback, &[])
    }

    /// Links it to a new gateway namespace, for the brokers' sockets, and routes their addresses there.
    pub fn make_gateway(
        &self,
        broker_ranges: Vec<(IpAddr, u8)>,
        has_default_route: bool,
    ) -> io::Result<Self> {
        let gateway = self.open(&Job::MakeGateway { broker_ranges, has_default_route }, &[])?;
        Ok(Self { file: gateway.into(), holder: self.holder.clone() })
    }

    pub fn remove_gateway(&self) -> io::Result<()> {
        self.perform(&Job::RemoveGateway, &[])
    }

    /// One fails if the sandbox is listening there itself.
    pub fn bind(&self, sockets: &[Socket]) -> io::Result<Vec<io::Result<OwnedFd>>> {
        if sockets.is_empty() {
            return Ok(Vec::new());
        }
        let steps = self.ask(&Job::Bind(sockets.to_vec()), &[], sockets.len())?;
        Ok(steps.into_iter().map(|step| opened(Some(step))).collect())
    }

    /// Has the holder pass on the clients of these listeners. Returns the descriptor for [`Socket::Visits`].
    pub fn publish(&self, listeners: &[OwnedFd]) -> io::Result<OwnedFd> {
        self.open(&Job::Publish, &Vec::from_iter(listeners.iter().map(AsFd::as_fd)))
    }

    /// Mounts `text` over the file that `process` has at `path`.
    pub fn cover(&self, process: Inside, path: &Path, text: String) -> io::Result<()> {
        let files = mounts_of(process)?;
        self.perform(&Job::Cover(path.to_owned(), text), &files.each_ref().map(AsFd::as_fd))
    }

    /// Opens the folder of the file that `process` has, or is to have, at `path`. No write there reaches
    /// the host's files: unless the folder is in the container's own layer, a copy is mounted over it.
    pub fn open_folder_of(&self, process: Inside, path: &Path) -> io::Result<OwnedFd> {
        let files = mounts_of(process)?;
        self.open(&Job::OpenFolderOf(path.to_owned()), &files.each_ref().map(AsFd::as_fd))
    }

    fn perform(&self, job: &Job, more: &[BorrowedFd<'_>]) -> io::Result<()> {
        self.ask(job, more, 1)?.into_iter().try_for_each(|step| step.map(drop))
    }

    fn open(&self, job: &Job, more: &[BorrowedFd<'_>]) -> io::Result<OwnedFd> {
        opened(self.ask(job, more, 1)?.pop())
    }

    fn ask(&self, job: &Job, more: &[BorrowedFd<'_>], steps: usize) -> io::Result<Steps> {
        let descriptors = [&[self.file.as_fd()], more].concat();
        if let Some(holder) = &self.holder {
            return exchange(
                &holder.lock().unwrap_or_else(PoisonError::into_inner),
                job,
                &descriptors,
                steps,
            );
        }
        let (channel, mut child) = Channel::spawn(&[ENTER_COMMAND])?;
        let heard = exchange(&channel, job, &descriptors, steps);
        drop(channel);
        child.wait().and(heard)
    }
}

fn exchange(channel: &Channel, job: &Job, descriptors: &[BorrowedFd<'_>], steps: usize) -> io::Result<Steps> {
    let receive = || {
        let (result, mut descriptor): (StepResult, _) = channel.receive()?;
        io::Result::Ok(result.map(|()| descriptor.pop()).map_err(|(is_denied, text)| {
            let kind = if is_denied { io::ErrorKind::PermissionDenied } else { io::ErrorKind::Other };
            io::Error::new(kind, text)
        }))
    };
    channel.send(job, descriptors)?;
    // The first step is entering the namespace.
    receive()??;
    (0..steps).map(|_| receive()).collect()
}

fn opened(step: Option<io::Result<Option<OwnedFd>>>) -> io::Result<OwnedFd> {
    step.transpose()?.flatten().ok_or(io::ErrorKind::NotFound.into())
}

/// A process's mount namespace, root and table of mounts.
fn mounts_of(process: Inside) -> io::Result<[File; 3]> {
    let open = |name: &str| File::open(format!("/proc/{}/{name}", process.0.as_raw_pid()));
    let mounts = open("ns/mnt")?;
    if mounts.metadata()?.ino() == std::fs::metadata("/proc/self/ns/mnt")?.ino() {
        return Err(io::Error::other("its mounts are the host's"));
    }
    Ok([mounts, open("root")?, open("mountinfo")?])
}
