//! Reads and writes in a folder that a sandbox controls. No link in it can lead out of it.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt as _;
use std::path::{Path, PathBuf};

use cap_std::fs::{
    Dir, DirBuilder, DirBuilderExt, Metadata, OpenOptions, OpenOptionsExt, Permissions, PermissionsExt,
};
use outgate_trace::LogError;
use rustix::fs::OFlags;

/// What is added to the name of a file that is moved out of the way.
pub(crate) const SET_ASIDE: &str = ".from-sandbox";
/// The largest file that is read whole. git's index is this large at about five million files.
const MAX_READ_BYTES: u64 = 512 << 20;

/// An open folder. Every path is relative to it.
pub struct Folder(Dir);

impl Folder {
    pub fn open(path: &Path) -> io::Result<Self> {
        Dir::open_ambient_dir(path, cap_std::ambient_authority()).map(Self)
    }

    /// Opens a folder that only this user can enter, and makes it first if it is missing.
    pub fn create(path: &Path) -> io::Result<Self> {
        std::os::unix::fs::DirBuilderExt::mode(std::fs::DirBuilder::new().recursive(true), 0o700)
            .create(path)?;
        Self::open(path)
    }

    pub fn dir(&self) -> &Dir {
        &self.0
    }

    /// Of the entry itself, if it is a link.
    pub fn find(&self, path: impl AsRef<Path>) -> Option<Metadata> {
        self.0.symlink_metadata(path).ok()
    }

    /// Fails for anything but a regular file, and never waits, as it would on a named pipe.
    pub(crate) fn open_file(&self, path: impl AsRef<Path>) -> io::Result<File> {
        let flags = (OFlags::NONBLOCK | OFlags::NOFOLLOW).bits() as i32;
        let file = self.0.open_with(path, OpenOptions::new().read(true).custom_flags(flags))?.into_std();
        if file.metadata()?.is_file() { Ok(file) } else { Err(io::Error::other("it is not a regular file")) }
    }

    pub fn read(&self, path: impl AsRef<Path>) -> io::Result<Vec<u8>> {
        read_whole(&self.open_file(path)?)
    }

    /// Fails if there is anything at `path`. Missing folders are made.
    pub(crate) fn create_file(&self, path: impl AsRef<Path>, mode: u32) -> io::Result<File> {
        self.make_parent(path.as_ref())?;
        Ok(self.0.open_with(path, OpenOptions::new().write(true).create_new(true).mode(mode))?.into_std())
    }

    /// Puts a new file in the place of any old one, in one step.
    pub fn write(&self, path: impl AsRef<Path>, contents: &[u8]) -> io::Result<()> {
        self.replace(path.as_ref(), 0o666, |file| file.write_all(contents))
    }

    pub fn replace(
        &self,
        path: &Path,
        mode: u32,
        fill: impl FnOnce(&mut File) -> io::Result<()>,
    ) -> io::Result<()> {
        let staged = self.stage(mode, fill)?;
        staged.commit(path)
    }

    /// Writes a file under a temporary name.
    pub fn stage(&self, mode: u32, fill: impl FnOnce(&mut File) -> io::Result<()>) -> io::Result<Staged<'_>> {
        let staged = Staged { folder: self, name: format!("outgate-{}.tmp", std::process::id()) };
        self.remove(&staged.name)?;
        fill(&mut self.create_file(&staged.name, mode)?)?;
        Ok(staged)
    }

    pub(crate) fn make_parent(&self, path: &Path) -> io::Result<()> {
        match path.parent().filter(|parent| !parent.as_os_str().is_empty()) {
            Some(parent) => self.0.create_dir_with(parent, DirBuilder::new().recursive(true).mode(0o777)),
            None => Ok(()),
        }
    }

    /// Gives the owner every right over a folder, which a sandbox may have taken away.
    pub(crate) fn unlock(&self, path: &Path) -> io::Result<()> {
        let mode = self.0.symlink_metadata(path)?.permissions().mode();
        if mode & 0o700 == 0o700 {
            Ok(())
        } else {
            self.0.set_permissions(path, Permissions::from_mode(mode | 0o700))
        }
    }

    /// Removes a file, a link or a whole folder. It is no error if there is none.
    pub fn remove(&self, path: impl AsRef<Path>) -> io::Result<()> {
        let path = path.as_ref();
        match self.find(path) {
            None => Ok(()),
            Some(found) if !found.is_dir() => self.0.remove_file(path),
            // Go makes the folders of its module cache read-only.
            Some(_) => self.0.remove_dir_all(path).or_else(|_| {
                let mut pending = vec![path.to_owned()];
                while let Some(folder) = pending.pop() {
                    self.unlock(&folder)?;
                    pending.extend(
                        self.entries(&folder)
                            .into_iter()
                            .filter(|(_, found)| found.is_dir())
                            .map(|(path, _)| path),
                    );
                }
                self.0.remove_dir_all(path)
            }),
        }
    }

    /// Renames an entry so that no program takes it for what it was.
    pub(crate) fn set_aside(&self, path: &Path) -> io::Result<()> {
        let mut name = path.as_os_str().to_owned();
        name.push(SET_ASIDE);
        if self.find(&name).is_some() {
            name.push(format!("-{}", std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos()));
        }
        self.0.rename(path, &self.0, name)
    }

    /// The entries of one folder, each with its path. An empty path is this folder itself.
    pub fn entries(&self, folder: &Path) -> Vec<(PathBuf, Metadata)> {
        let found = self.0.read_dir(Path::new(".").join(folder)).into_iter().flatten().flatten();
        found.filter_map(|entry| Some((folder.join(entry.file_name()), entry.metadata().ok()?))).collect()
    }

    /// Everything at any depth below `folder`, each folder before its contents, but for what `is_wanted` turns down.
    pub fn tree(&self, folder: &Path, is_wanted: impl Fn(&Path) -> bool) -> Vec<(PathBuf, Metadata)> {
        let mut all = Vec::new();
        let mut pending = vec![folder.to_owned()];
        while let Some(folder) = pending.pop() {
            for (path, found) in self.entries(&folder).into_iter().filter(|(path, _)| is_wanted(path)) {
                if found.is_dir() {
                    pending.push(path.clone());
                }
                all.push((path, found));
            }
        }
        all
    }

    /// Copies one file, link or empty folder to the same path in `other`. A file keeps its time and who may run it.
    pub(crate) fn copy_entry(&self, path: &Path, other: &Self) -> io::Result<()> {
        let found = self.0.symlink_metadata(path)?;
        if found.is_dir() {
            other.0.create_dir_all(path)
        } else if found.is_symlink() {
            other.remove(path)?;
            other.make_parent(path)?;
            other.0.symlink_contents(self.0.read_link_contents(path)?, path)
        } else if found.is_file() {
            let mut source = self.open_file(path)?;
            let facts = source.metadata()?;
            other.replace(path, facts.permissions().mode() & 0o777, |copy| {
                io::copy(&mut source, copy)?;
                copy.set_modified(facts.modified()?)
            })
        } else {
            Ok(())
        }
    }

    /// Copies all that is below `folder` to the same paths in `other`.
    pub(crate) fn copy_tree(&self, folder: &Path, other: &Self) -> io::Result<()> {
        self.tree(folder, |_| true).iter().try_for_each(|(path, _)| self.copy_entry(path, other))
    }
}

/// A file that is removed unless it is committed.
pub struct Staged<'a> {
    folder: &'a Folder,
    pub name: String,
}

impl Staged<'_> {
    pub fn commit(self, path: &Path) -> io::Result<()> {
        self.folder.make_parent(path)?;
        self.folder.0.rename(&self.name, &self.folder.0, path)
    }
}

impl Drop for Staged<'_> {
    fn drop(&mut self) {
        // After a commit there is none.
        outgate_trace::ignore_missing(self.folder.0.remove_file(&self.name))
            .or_log("a staged file was not removed");
    }
}

pub(crate) fn read_whole(file: &File) -> io::Result<Vec<u8>> {
    let mut contents = Vec::new();
    if file.metadata()?.len() > MAX_READ_BYTES {
        return Err(io::Error::other(format!("it is larger than {}", outgate_policy::Size(MAX_READ_BYTES))));
    }
    file.take(MAX_READ_BYTES).read_to_end(&mut contents)?;
    Ok(contents)
}

/// Removes a folder of Outgate's own that a sandbox has written in.
pub fn remove_tree(path: &Path) -> io::Result<()> {
    let (parent, name) = path.parent().zip(path.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
    Folder::open(parent)?.remove(name)
}

/// Whether `path` is one of `folders`, or is below one.
pub fn is_within(path: &Path, folders: &[PathBuf]) -> bool {
    folders.iter().any(|folder| path.starts_with(folder))
}

/// A short name that stands for a path, for a folder of the state.
pub(crate) fn key_of(path: &Path) -> String {
    format!("{:.24}", outgate_trace::sha256_hex(path.as_os_str().as_encoded_bytes()))
}

/// When a file or its name last changed, in nanoseconds since 1970. No process can set this time.
pub(crate) fn changed_at(found: &std::fs::Metadata) -> i64 {
    use std::os::unix::fs::MetadataExt;
    found.ctime().saturating_mul(1_000_000_000).saturating_add(found.ctime_nsec())
}

/// A time that no later change of a file is before. Files are stamped by a clock that lags by a tick.
pub(crate) fn file_clock() -> i64 {
    let now = rustix::time::clock_gettime(rustix::time::ClockId::RealtimeCoarse);
    now.tv_sec * 1_000_000_000 + now.tv_nsec
}

/// A time that is after every change so far, and that no later change is before. It waits for the clock's next tick.
pub(crate) fn next_file_time() -> i64 {
    let now = precise_clock();
    while (now - 1_000_000_000..=now).contains(&file_clock()) {
        std::thread::sleep(std::time::Duration::from_micros(250));
    }
    file_clock()
}

/// A time that no earlier change of a file is after.
pub fn precise_clock() -> i64 {
    std::time::UNIX_EPOCH.elapsed().map_or(0, |now| now.as_nanos() as i64)
}
