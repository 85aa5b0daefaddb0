//! Messages and descriptors between two of Outgate's own processes.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, SendAncillaryBuffer, SendAncillaryMessage,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::capacity::VOLUME_SIZE_VARIABLE;

/// The variable that says which diagnostics are written.
pub const LOG_VARIABLE: &str = "OUTGATE_LOG";
/// The variable that says whether they are text or JSON.
pub const LOG_FORMAT_VARIABLE: &str = "OUTGATE_LOG_FORMAT";
/// The only variables that Outgate's own processes are given.
const INHERITED_VARIABLES: [&str; 3] = [VOLUME_SIZE_VARIABLE, LOG_VARIABLE, LOG_FORMAT_VARIABLE];
/// Linux takes at most 253 descriptors in one message.
const BATCH: usize = 250;

/// One end of a Unix stream. Only one thread may send on it at a time, and only one receive.
#[derive(Debug)]
pub struct Channel(UnixStream);

impl Channel {
    /// Starts this very program again with `args`, only Outgate's own variables, and the other end
    /// as its standard input. `/proc/self/exe` names the running image even if the file has been replaced.
    pub fn spawn(args: &[&str]) -> io::Result<(Self, Child)> {
        let (ours, theirs) = UnixStream::pair()?;
        let mut command = Command::new("/proc/self/exe");
        command
            .arg0("outgate")
            .args(args)
            .env_clear()
            .envs(INHERITED_VARIABLES.into_iter().filter_map(|name| Some((name, std::env::var_os(name)?))))
            .current_dir("/")
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null());
        // Its own group keeps it clear of Ctrl-C, and of a sandbox's `kill 0`.
        Ok((Self(ours), command.process_group(0).spawn()?))
    }

    /// The other end of [`Channel::spawn`]. Also gives this process a `name` better than "exe".
    pub fn inherited(name: &str) -> io::Result<Self> {
        rustix::thread::set_name(&std::ffi::CString::new(name)?)?;
        let stream = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
        stream.local_addr().map(|_| Self(stream))
    }

    pub fn try_clone(&self) -> io::Result<Self> {
        self.0.try_clone().map(Self)
    }

    pub fn stream(&self) -> &UnixStream {
        &self.0
    }

    pub fn send(&self, message: &impl Serialize, descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
        let body = serde_json::to_vec(message)?;
        let count = |n: usize| u32::try_from(n).map(u32::to_le_bytes).map_err(io::Error::other);
        (&self.0).write_all(
            &[&count(body.len())?[..], &count(descriptors.len().div_ceil(BATCH))?, &body].concat(),
        )?;
        for batch in descriptors.chunks(BATCH) {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(BATCH))];
            let mut ancillary = SendAncillaryBuffer::new(&mut space);
            ancillary.push(SendAncillaryMessage::ScmRights(batch));
            rustix::io::retry_on_intr(|| {
                net::sendmsg(&self.0, &[IoSlice::new(&[0])], &mut ancillary, net::SendFlags::NOSIGNAL)
            })?;
        }
        Ok(())
    }

    /// Waits until there is something to receive, and fails if the peer is silent for this many seconds.
    ///
    /// The seconds are counted one by one, so that a pause of the whole machine counts as one.
    pub fn await_message(&self, seconds: u32) -> io::Result<()> {
        self.await_message_or(None, seconds).map(drop)
    }

    /// The same, but it also returns, with `false`, if only `other` has something to read.
    pub fn await_message_or(&self, other: Option<BorrowedFd<'_>>, seconds: u32) -> io::Result<bool> {
        let second = Timespec { tv_sec: 1, tv_nsec: 0 };
        let own = self.0.as_fd();
        let mut both = [own, other.unwrap_or(own)].map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        for _ in 0..seconds {
            if rustix::io::retry_on_intr(|| poll(&mut both, Some(&second)))? > 0 {
                return Ok(!both[0].revents().is_empty());
            }
        }
        Err(io::Error::new(io::ErrorKind::TimedOut, format!("it was silent for {seconds} seconds")))
    }

    /// From a peer that is trusted.
    pub fn receive<T: DeserializeOwned>(&self) -> io::Result<(T, Vec<OwnedFd>)> {
        let (message, batches) = self.body(u32::MAX)?;
        let mut descriptors = Vec::new();
        for _ in 0..batches {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(BATCH))];
            let mut ancillary = RecvAncillaryBuffer::new(&mut space);
            let received = rustix::io::retry_on_intr(|| {
                net::recvmsg(
                    &self.0,
                    &mut [IoSliceMut::new(&mut [0])],
                    &mut ancillary,
                    net::RecvFlags::CMSG_CLOEXEC,
                )
            })?;
            if received.bytes == 0 || received.flags.contains(net::ReturnFlags::CTRUNC) {
                return Err(io::Error::other(
                    "descriptors were lost on the way; is the open-file limit too low?",
                ));
            }
            for message in ancillary.drain() {
                if let RecvAncillaryMessage::ScmRights(batch) = message {
                    descriptors.extend(batch);
                }
            }
        }
        Ok((message, descriptors))
    }

    /// From a peer that may have been taken over: a short message, and no descriptors.
    pub fn receive_small<T: DeserializeOwned>(&self) -> io::Result<T> {
        self.receive_within(64 << 10)
    }

    pub fn receive_within<T: DeserializeOwned>(&self, max_bytes: u32) -> io::Result<T> {
        self.body(max_bytes).map(|(message, _)| message)
    }

    fn body<T: DeserializeOwned>(&self, max_bytes: u32) -> io::Result<(T, u32)> {
        let mut header = [[0; 4]; 2];
        (&self.0).read_exact(header.as_flattened_mut())?;
        let [length, batches] = header.map(u32::from_le_bytes);
        if length > max_bytes {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "the message is too long"));
        }
        let mut body = vec![0; length as usize];
        (&self.0).read_exact(&mut body)?;
        Ok((serde_json::from_slice(&body)?, batches))
    }
}

impl From<UnixStream> for Channel {
    fn from(stream: UnixStream) -> Self {
        Self(stream)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn more_descriptors_arrive_than_fit_in_one_message() {
        let (a, b) = UnixStream::pair().unwrap();
        let a = Channel::from(a);
        let b = Channel::from(b);
        let file = tempfile::tempfile().unwrap();
        a.send(&"first", &[file.as_fd(); 300]).unwrap();
        a.send(&"second", &[]).unwrap();
        let (first, descriptors) = b.receive::<String>().unwrap();
        assert_eq!((first.as_str(), descriptors.len()), ("first", 300));
        assert_eq!(b.receive_small::<String>().unwrap(), "second");
    }
}
