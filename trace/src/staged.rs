//! A file that has no name until it is whole, so that not even SIGKILL leaves half of one.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Mode, OFlags};
use rustix::io::Errno;
use tempfile::TempPath;

const PREFIX: &str = ".partial-";

/// A file that gets its name only once it is whole.
pub struct StagedFile {
    file: File,
    folder: PathBuf,
    /// Only on a file system without nameless files, such as NFS.
    name: Option<TempPath>,
}

impl StagedFile {
    pub fn create(folder: &Path) -> io::Result<Self> {
        let mode = crate::file_mode(folder);
        let (file, name) = match rustix::fs::open(
            folder,
            OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC,
            Mode::from_raw_mode(mode),
        ) {
            Ok(nameless) => (nameless.into(), None),
            Err(Errno::OPNOTSUPP) => {
                let (file, name) = tempfile::Builder::new()
                    .prefix(PREFIX)
                    .permissions(std::os::unix::fs::PermissionsExt::from_mode(mode))
                    .tempfile_in(folder)?
                    .into_parts();
                (file, Some(name))
            }
            Err(error) => return Err(error.into()),
        };
        Ok(Self { file, folder: folder.to_owned(), name })
    }

    pub fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all(bytes)
    }

    /// For reading back what has been written.
    pub fn as_file(&self) -> &File {
        &self.file
    }

    /// Gives the file its name in one step, in place of any other.
    pub fn commit(self, name: &str) -> io::Result<File> {
        let target = self.folder.join(name);
        let source = format!("/proc/self/fd/{}", self.file.as_raw_fd());
        let link = |path: &Path| Ok(rustix::fs::linkat(CWD, &source, CWD, path, AtFlags::SYMLINK_FOLLOW)?);
        let temporary = match self.name {
            Some(temporary) => temporary,
            None if link(&target).is_ok() => return Ok(self.file),
            // A link can't replace a file, but a rename can.
            None => tempfile::Builder::new().prefix(PREFIX).make_in(&self.folder, link)?.into_temp_path(),
        };
        temporary.persist(target)?;
        Ok(self.file)
    }

    /// Waits until the contents are on the disk.
    pub fn sync(&self) -> io::Result<()> {
        self.file.sync_data()
    }

    /// Writes a small file whole.
    pub fn put(folder: &Path, name: &str, contents: &[u8]) -> io::Result<()> {
        fs::create_dir_all(folder)?;
        let mut staged = Self::create(folder)?;
        staged.write(contents)?;
        staged.commit(name).map(drop)
    }
}
