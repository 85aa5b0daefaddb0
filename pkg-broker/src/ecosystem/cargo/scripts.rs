//! Finds what in a crate would run while it is installed or built.

use std::io::{self, BufRead};

use crate::archive::{Scripts, decompressed, manifest, walk_tar};

pub(super) fn find(reader: impl BufRead, found: &mut Scripts) -> io::Result<()> {
    let mut has_usual_file = false;
    let mut settings = Vec::new();
    walk_tar(decompressed("gz", reader)?, |path, contents| {
        match path {
            [_, "build.rs"] => has_usual_file = true,
            [_, "Cargo.toml"] => {
                let manifest: toml::Table = manifest(contents)?.parse().map_err(io::Error::other)?;
                let package = manifest.get("package").or(manifest.get("project"));
                settings.push(
                    package
                        .and_then(|package| package.get("build"))
                        .map(|build| build.as_bool() != Some(false)),
                );
            }
            _ => {}
        }
        Ok(())
    })?;
    found.extend(settings.iter().any(|builds| builds.unwrap_or(has_usual_file)).then_some("build.rs"));
    (!settings.is_empty()).then_some(()).ok_or_else(|| io::Error::other("it has no Cargo.toml"))
}
