//! Finds what in a package would run while it is installed or built.

use std::collections::BTreeSet;
use std::io::{self, BufRead, Read};

use outgate_policy::Ecosystem;

use super::{decompressed, manifest, walk_tar};
use crate::naming::FileId;
use crate::protocol::apt;

/// Stands for whatever an archive holds that couldn't be read to its end within the bounds.
const UNINSPECTED: &str = "uninspected";

type Found = BTreeSet<&'static str>;

pub(crate) fn install_scripts(package: &FileId, reader: impl BufRead) -> Vec<String> {
    let mut found = Found::new();
    let inspected = match package.ecosystem {
        Ecosystem::Npm => in_npm(reader, &mut found),
        Ecosystem::Cargo => in_crate(reader, &mut found),
        Ecosystem::Apt if apt::is_binary(&package.file) => in_deb(reader, &mut found),
        // Whatever a source archive holds, a build backend runs on it.
        Ecosystem::Pypi if !package.file.ends_with(".whl") => return vec!["sdist".to_owned()],
        _ => Ok(()),
    };
    found.extend(inspected.err().map(|_| UNINSPECTED));
    found.into_iter().map(str::to_owned).collect()
}

/// Every entry is read, since the last of two with one name is the one that a client keeps.
fn in_npm(reader: impl BufRead, found: &mut Found) -> io::Result<()> {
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

fn in_crate(reader: impl BufRead, found: &mut Found) -> io::Result<()> {
    let (mut has_usual_file, mut settings) = (false, Vec::new());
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

/// A .deb is an `ar` archive, with its scripts in a tar near the start.
fn in_deb(mut reader: impl BufRead, found: &mut Found) -> io::Result<()> {
    const MOST_MEMBERS: usize = 8;
    let malformed = || io::Error::other("it is not a .deb");
    let (mut magic, mut header) = ([0; 8], [0; 60]);
    reader.read_exact(&mut magic)?;
    for _ in (0..MOST_MEMBERS).filter(|_| magic == *b"!<arch>\n") {
        reader.read_exact(&mut header)?;
        let field = |range| {
            str::from_utf8(header.get(range).unwrap_or_default())
                .unwrap_or_default()
                .trim_end_matches([' ', '/'])
        };
        let (name, size): (_, u64) = (field(0..16), field(48..58).parse().map_err(|_| malformed())?);
        if name.starts_with("control.tar") {
            return walk_tar(decompressed(name, reader.take(size))?, |path, _| {
                found.extend(
                    ["config", "preinst", "postinst"].into_iter().find(|script| path.last() == Some(script)),
                );
                Ok(())
            });
        }
        io::copy(&mut reader.by_ref().take(size + size % 2), &mut io::sink())?;
    }
    Err(malformed())
}
