//! Adds Outgate's CA to a running container's system trust store, and takes it out again.

use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use cap_std::fs::{Dir, OpenOptions, OpenOptionsExt};
use outgate_fence::{Inside, Namespace};
use rustix::fs::OFlags;

use crate::trust::{Roots, SystemStore, pem_blocks};

/// Twenty times the size of a distribution's bundle.
const MAX_BUNDLE_BYTES: u64 = 8 << 20;
/// The name that the image's own bundle has meanwhile, in the same folder.
const ORIGINAL: &str = ".bundle-before-outgate";

/// What was added to a container's store. Its folders stay open, so it can be undone after the container has ended.
pub(super) struct TrustStoreEdit {
    roots: Roots,
    bundle_folder: Dir,
    bundle_name: &'static str,
    /// The bundle as it was written.
    bundle: Vec<u8>,
    anchors: Option<Dir>,
}

impl TrustStoreEdit {
    /// The CA goes into the bundle, and into the folder from which the distribution's tool makes the next one.
    pub(super) fn apply(namespace: &Namespace, process: Inside, roots: Roots) -> io::Result<Self> {
        let open_folder_of =
            |path: &Path| namespace.open_folder_of(process, path).map(|fd| Dir::from_std_file(fd.into()));
        let (store, original) = SystemStore::find(|path| process.open_file(Path::new(path)).ok());
        let bundle = roots.added_to(&original.map(read_bundle).transpose()?.unwrap_or_default());
        let bundle_folder = open_folder_of(Path::new(store.bundle))?;
        let bundle_name = store.bundle.rsplit('/').next().unwrap_or_default();
        match bundle_folder.hard_link(bundle_name, &bundle_folder, ORIGINAL) {
            // The image has no bundle, or an `attach` that was killed has kept it already.
            Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::AlreadyExists) => {}
            linked => linked?,
        }
        replace(&bundle_folder, bundle_name, &bundle)?;

        // A root that can't take the folder can't take the package of the tool either.
        let anchors = open_folder_of(&Path::new(store.anchors).join("outgate-0.crt")).ok();
        if let Some(folder) = &anchors {
            roots.anchors().iter().try_for_each(|(name, text)| replace(folder, name, text.as_bytes()))?;
        }
        Ok(Self { roots, bundle_folder, bundle_name, bundle, anchors })
    }

    /// Takes the CA out, so that an image that is made from the container doesn't trust it.
    pub(super) fn undo(self) -> io::Result<()> {
        // The engine may be removing the container.
        unless_gone(self.take_out())
    }

    fn take_out(&self) -> io::Result<()> {
        let Self { roots, bundle_folder: folder, bundle_name: name, .. } = self;
        if let Some(anchors) = &self.anchors {
            roots.anchors().iter().try_for_each(|(name, _)| unless_gone(anchors.remove_file(name)))?;
        }
        remove_links_to_anchors(folder)?;
        let mut options = OpenOptions::new();
        options.read(true).custom_flags(OFlags::PATH.union(OFlags::NOFOLLOW).bits() as i32);
        let read = || {
            let found = folder.open_with(name, &options)?.into_std();
            outgate_fence::reopen_regular_file(found.into()).and_then(read_bundle)
        };
        match read() {
            Ok(bundle) if bundle == self.bundle && folder.symlink_metadata(ORIGINAL).is_ok() => {
                folder.rename(ORIGINAL, folder, name)?;
            }
            Ok(bundle) if bundle == self.bundle => folder.remove_file(name)?,
            // The container has made a new bundle, which is kept.
            Ok(bundle) => {
                let text = String::from_utf8_lossy(&bundle).into_owned();
                let rest = pem_blocks(&roots.own).fold(text, |text, block| text.replace(block, ""));
                replace(folder, name, rest.as_bytes())?;
            }
            Err(error) => unless_gone(Err(error))?,
        }
        folder.remove_file(ORIGINAL)
    }
}

/// Removes the links that Debian's tool has made to Outgate's certificates, by name and by hash.
fn remove_links_to_anchors(folder: &Dir) -> io::Result<()> {
    for entry in folder.entries()? {
        let name = entry?.file_name();
        let target = folder.read_link_contents(&name).unwrap_or_default();
        let number = target.file_stem().and_then(|stem| stem.to_str()?.strip_prefix("outgate-"));
        if number.is_some_and(|number| number.parse::<u32>().is_ok()) {
            folder.remove_file(name)?;
        }
    }
    Ok(())
}

fn read_bundle(file: std::fs::File) -> io::Result<Vec<u8>> {
    let mut bundle = Vec::new();
    match file.take(MAX_BUNDLE_BYTES + 1).read_to_end(&mut bundle)? as u64 {
        ..=MAX_BUNDLE_BYTES => Ok(bundle),
        _ => Err(io::Error::other("its bundle of roots is over 8 MiB")),
    }
}

/// Puts a new file in the place of `name`, whatever is there.
fn replace(folder: &Dir, name: &str, contents: &[u8]) -> io::Result<()> {
    let temporary = format!(".outgate-{}", outgate_trace::random_hex(8)?);
    let mut file = folder.open_with(&temporary, OpenOptions::new().write(true).create_new(true))?.into_std();
    file.write_all(contents)?;
    file.set_permissions(std::fs::Permissions::from_mode(0o644))?;
    folder.rename(&temporary, folder, name)
}

fn unless_gone(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}
