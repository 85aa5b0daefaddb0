//! The sandbox's root folder while it is being built, and the mount calls that build it.

use std::ffi::CString;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{self, CWD, FileType, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;
use rustix::mount::{self, MountFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags};

use crate::{Doing, sys};

pub(crate) const WRITABLE: u64 = libc::MOUNT_ATTR_NOSUID | libc::MOUNT_ATTR_NODEV;
pub(crate) const READ_ONLY: u64 = WRITABLE | libc::MOUNT_ATTR_RDONLY;
pub(crate) const INERT: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV);

/// Where the new root is mounted at first: a folder that every host has, and that no plan shows.
const STAGE: &str = "/proc/fs";

/// The new root. No path in it is followed through a link, since a sandbox may have made that link.
pub(crate) struct Root {
    top: OwnedFd,
    /// The in-memory folders that become read-only at the end.
    unsealed: Vec<OwnedFd>,
}

impl Root {
    pub(crate) fn new() -> io::Result<Self> {
        mount::mount("outgate", STAGE, "tmpfs", INERT, c"mode=755").doing("make a new root")?;
        let top = open_path(CWD, Path::new(STAGE))?;
        Ok(Self { unsealed: vec![top.try_clone()?], top })
    }

    pub(crate) fn open(&self, path: &Path) -> io::Result<OwnedFd> {
        open_path(&self.top, &Path::new(".").join(path.strip_prefix("/").unwrap_or(path)))
    }

    /// Opens a folder, and makes it first if it is missing.
    pub(crate) fn folder(&self, path: &Path) -> io::Result<OwnedFd> {
        self.open_or_make(path, |parent, name| fs::mkdirat(parent, name, Mode::from(0o755)))
    }

    fn open_or_make(
        &self,
        path: &Path,
        make: impl FnOnce(&OwnedFd, &Path) -> Result<(), Errno>,
    ) -> io::Result<OwnedFd> {
        match self.open(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            opened => return opened,
        }
        let (parent, name) = self.parent_of(path)?;
        match make(&parent, name) {
            Ok(()) | Err(Errno::EXIST) => open_path(&parent, name),
            Err(error) => Err(error.into()),
        }
    }

    fn parent_of<'a>(&self, path: &'a Path) -> io::Result<(OwnedFd, &'a Path)> {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
        Ok((self.folder(parent)?, Path::new(name)))
    }

    pub(crate) fn attach(&self, tree: &OwnedFd, target: &Path) -> io::Result<()> {
        let point = match is_folder(tree)? {
            true => self.folder(target)?,
            false => self.open_or_make(target, |parent, name| {
                fs::mknodat(parent, name, FileType::RegularFile, Mode::from(0o644), 0)
            })?,
        };
        let by_descriptor = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
        Ok(mount::move_mount(tree, "", point, "", by_descriptor)?)
    }

    /// Mounts a new file system, such as `proc` or `tmpfs`.
    pub(crate) fn mount_new(
        &self,
        kind: &str,
        target: &Path,
        flags: MountFlags,
        options: &str,
    ) -> io::Result<()> {
        let point = self.folder(target)?;
        Ok(mount::mount(kind, by_descriptor(&point), kind, flags, CString::new(options)?.as_c_str())?)
    }

    /// Makes a folder in which the sandbox will be able to create nothing.
    pub(crate) fn empty_folder(&mut self, target: &Path) -> io::Result<()> {
        let device = fs::fstat(self.folder(target)?)?.st_dev;
        if !self.unsealed.iter().any(|own| fs::fstat(own).is_ok_and(|own| own.st_dev == device)) {
            self.mount_new("tmpfs", target, INERT, "mode=755")?;
            self.unsealed.push(self.open(target)?);
        }
        Ok(())
    }

    pub(crate) fn link(&self, text: &Path, target: &Path) -> io::Result<()> {
        let (parent, name) = self.parent_of(target)?;
        Ok(fs::symlinkat(text, parent, name)?)
    }

    pub(crate) fn write(&self, target: &Path, contents: &[u8]) -> io::Result<()> {
        let (parent, name) = self.parent_of(target)?;
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        File::from(fs::openat(parent, name, flags, Mode::from(0o644))?).write_all(contents)
    }

    /// Makes this the process's root, and lets go of the host's.
    pub(crate) fn enter(self) -> io::Result<()> {
        for folder in &self.unsealed {
            sys::restrict_mount(folder.as_fd(), READ_ONLY)?;
        }
        rustix::process::fchdir(&self.top)?;
        rustix::process::pivot_root(".", ".")?;
        mount::unmount(".", UnmountFlags::DETACH)?;
        Ok(rustix::process::chdir("/")?)
    }
}

/// If the last part of the path is a link, this opens the link itself.
fn open_path(base: impl AsFd, path: &Path) -> io::Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(fs::openat2(base, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)?)
}

pub(crate) fn is_folder(file: &OwnedFd) -> io::Result<bool> {
    Ok(FileType::from_raw_mode(fs::fstat(file)?.st_mode).is_dir())
}

pub(crate) fn by_descriptor(file: &impl AsRawFd) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// A detached copy of the mounts at and below a host's path, with `MOUNT_ATTR_*` flags added.
pub(crate) fn clone_host(path: &Path, flags: u64) -> io::Result<OwnedFd> {
    clone_tree(&open_path(CWD, path)?, flags)
}

pub(crate) fn clone_tree(source: &OwnedFd, flags: u64) -> io::Result<OwnedFd> {
    let how = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_RECURSIVE
        | OpenTreeFlags::AT_EMPTY_PATH;
    let tree = mount::open_tree(source, "", how)?;
    sys::restrict_mounts(tree.as_fd(), flags)?;
    Ok(tree)
}
