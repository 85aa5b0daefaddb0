//! The standard streams are the only descriptors that cross the fence, so they must lead nowhere
//! else. A descriptor for a host's file belongs to the host's writable mount: its holder could
//! change that file's mode, or open it again for more than it was given.

use std::fs::File;
use std::io::{self, PipeReader, Read, Seek, Write};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::thread::{self, JoinHandle};

use rustix::fs::{FileType, Mode, OFlags, fstat};
use rustix::net::{AddressFamily, sockopt::socket_domain};
use rustix::stdio;

const BLOCK_BYTES: usize = 64 << 10;

pub(crate) fn check() -> io::Result<()> {
    for stream in [stdio::stdin(), stdio::stdout(), stdio::stderr()] {
        let what = match kind(stream)? {
            FileType::Directory => "a folder",
            FileType::BlockDevice => "a disk",
            FileType::Socket if socket_domain(stream)? != AddressFamily::UNIX => "a network socket",
            _ => continue,
        };
        return Err(io::Error::other(format!(
            "a standard stream is {what}, which would lead out of the sandbox; pass it through a pipe"
        )));
    }
    Ok(())
}

fn kind(stream: BorrowedFd<'_>) -> io::Result<FileType> {
    Ok(FileType::from_raw_mode(fstat(stream)?.st_mode))
}

/// The threads that copy the command's output to files. They end when its last process has.
#[derive(Default)]
pub(crate) struct Relays(Vec<JoinHandle<io::Result<()>>>);

impl Relays {
    /// The command's streams: pipes in place of files, and devices from the sandbox's own /dev.
    pub(crate) fn start() -> io::Result<(Self, [OwnedFd; 3])> {
        let identity = |stream| fstat(stream).map(|found| (found.st_dev, found.st_ino));
        let mut relays = Self::default();
        let output = relays.output(stdio::stdout())?;
        // One pipe for both keeps the order of `2>&1`.
        let is_shared = kind(stdio::stdout())? == FileType::RegularFile
            && identity(stdio::stdout()) == identity(stdio::stderr());
        let errors = if is_shared { output.try_clone()? } else { relays.output(stdio::stderr())? };
        Ok((relays, [input()?, output, errors]))
    }

    fn output(&mut self, stream: BorrowedFd<'_>) -> io::Result<OwnedFd> {
        if kind(stream)? != FileType::RegularFile {
            return as_it_is(stream);
        }
        let (file, (reader, writer)) = (File::from(stream.try_clone_to_owned()?), io::pipe()?);
        self.0.push(thread::Builder::new().spawn(move || relay(reader, file))?);
        Ok(writer.into())
    }

    /// Waits for every relay, and returns the first error.
    pub(crate) fn finish(self) -> Option<io::Error> {
        self.0.into_iter().fold(None, |first, relay| first.or(relay.join().ok().and_then(Result::err)))
    }
}

/// Not `io::copy`: its splice(2) takes the file's position before it waits for output, and then
/// overwrites what others have added to the file.
fn relay(mut reader: PipeReader, mut file: File) -> io::Result<()> {
    let mut block = vec![0; BLOCK_BYTES];
    loop {
        match reader.read(&mut block) {
            Ok(0) => return Ok(()),
            Ok(length) => file.write_all(&block[..length])?,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
}

fn input() -> io::Result<OwnedFd> {
    if kind(stdio::stdin())? != FileType::RegularFile {
        return as_it_is(stdio::stdin());
    }
    let (mut file, (reader, mut writer)) = (File::from(stdio::stdin().try_clone_to_owned()?), io::pipe()?);
    // By position, so that a loop that reads its own lines from the same file loses none.
    let mut position = file.stream_position()?;
    let mut block = vec![0; BLOCK_BYTES];
    thread::Builder::new().spawn(move || {
        while let Ok(length @ 1..) = file.read_at(&mut block, position) {
            writer.write_all(&block[..length])?;
            position += length as u64;
        }
        io::Result::Ok(())
    })?;
    Ok(reader.into())
}

/// A device is opened again from its read-only mount, if it has one and we may.
fn as_it_is(stream: BorrowedFd<'_>) -> io::Result<OwnedFd> {
    let given = fstat(stream)?;
    let access = rustix::fs::fcntl_getfl(stream)? & OFlags::ACCMODE;
    let is_same = |path: &std::path::PathBuf| {
        rustix::fs::stat(path).is_ok_and(|own| (own.st_dev, own.st_ino) == (given.st_dev, given.st_ino))
    };
    let own = crate::mounts::DEVICES
        .iter()
        .chain(&["console"])
        .map(|name| Path::new("/dev").join(name))
        .find(is_same);
    let reopened = own.and_then(|path| {
        rustix::fs::open(path, access | OFlags::NOCTTY | OFlags::CLOEXEC, Mode::empty()).ok()
    });
    reopened.map_or_else(|| stream.try_clone_to_owned(), Ok)
}
