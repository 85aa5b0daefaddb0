//! Finds what in an npm package's tarball would run while it is installed or built.

use std::io::{self, BufRead};

use crate::archive::{Scripts, decompressed, manifest, walk_tar};

/// Every entry is read, since the last of two with one name is the one that a client keeps.
pub(super) fn find(reader: impl BufRead, found: &mut Scripts) -> io::Result<()> {
    let mut has_manifest = false;
    walk_tar(decompressed("gz", reader)?, |path, contents| {
        // A bundled package is installed with its parent, scripts and all.
        let name = match path {
            [_, name] | [.., "node_modules", _, name] => *name,
            [.., "node_modules", scope, _, name] if scope.starts_with('@') => *name,
            _ => return Ok(()),
        };
        if name == "package.json" {
            let manifest: serde_json::Value = serde_json::from_str(&manifest(contents)?)?;
            let is_set = |script: &&str| manifest["scripts"].get(script).is_some_and(|command| command != "");
            found.extend(["preinstall", "install", "postinstall"].into_iter().filter(is_set));
            has_manifest = true;
        }
        // npm runs node-gyp on any such file.
        found.extend(name.ends_with(".gyp").then_some("binding.gyp"));
        Ok(())
    })?;
    has_manifest.then_some(()).ok_or_else(|| io::Error::other("it has no package.json"))
}
