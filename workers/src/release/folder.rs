//! Release to a folder. Nothing in it is replaced, and no link in it is followed.

use std::fs::{self, File};
use std::io::{self, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use crate::ReleaseFile;
use crate::verified::Verified;

const SHORT_DIGEST: usize = 12;

/// Returns the copy's path within `root`.
pub(crate) fn release(root: &Path, release_file: &ReleaseFile, contents: File) -> io::Result<PathBuf> {
    let mut folder = root.to_owned();
    for name in &release_file.folders {
        folder.push(name);
        let made = fs::create_dir(&folder);
        if !fs::symlink_metadata(&folder).map_err(|error| made.err().unwrap_or(error))?.is_dir() {
            return Err(io::Error::other(format!("{} is a file or a link; move it away", folder.display())));
        }
    }
    let mut copy = tempfile::Builder::new()
        .prefix(".partial-")
        .permissions(fs::Permissions::from_mode(0o666))
        .tempfile_in(&folder)?;
    let verified =
        |file| BufReader::with_capacity(256 << 10, Verified::new(file, Some(&release_file.sha256)));
    io::copy(&mut verified(contents), &mut copy)?;
    // The artifact may be purged as soon as this returns.
    copy.as_file().sync_data()?;

    let name = super::file_name(&release_file.name);
    let is_equal = |path: &Path| {
        fs::symlink_metadata(path).is_ok_and(|found| found.is_file())
            && File::open(path).and_then(|file| io::copy(&mut verified(file), &mut io::sink())).is_ok()
    };
    let with_digest =
        [&release_file.sha256[..SHORT_DIGEST], &release_file.sha256].map(|digest| format!("{digest}-{name}"));
    for name in [name].into_iter().chain(with_digest).filter(|name| !release_file.reserved.contains(name)) {
        let path = folder.join(&name);
        match copy.persist_noclobber(&path) {
            Err(failed) if failed.error.kind() != io::ErrorKind::AlreadyExists => return Err(failed.error),
            Err(failed) if !is_equal(&path) => copy = failed.file,
            _ => {
                return File::open(&folder)?
                    .sync_all()
                    .map(|()| release_file.folders.iter().chain([&name]).collect());
            }
        }
    }
    Err(io::Error::other("other files have every name that it could take; use an empty folder"))
}
