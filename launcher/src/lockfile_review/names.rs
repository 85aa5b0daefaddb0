//! Which of the files in a sandbox's folder a later command could take for a policy or a lockfile.

use std::ffi::OsStr;
use std::path::Path;

use outgate_policy::{Policy, decode_text};

use crate::workspace::is_generated;

/// The names by which lockfiles are found.
pub const LOCKFILES: &str = "Cargo.lock package-lock.json npm-shrinkwrap.json pnpm-lock.yaml yarn.lock uv.lock \
    bun.lock poetry.lock pdm.lock Pipfile.lock go.sum go.work.sum pixi.lock conda-lock.yml verification-metadata.xml";

const MANIFESTS: [&str; 2] = ["Cargo.toml", "pyproject.toml"];
/// The largest file of another name that is read to see what it is.
const MAX_SNIFFED_BYTES: u64 = 1 << 20;

/// A quick test of a file's name, which every file that [`is_gated_by_name`] passes.
pub(crate) fn may_be_gated(name: &OsStr) -> bool {
    let extension = Path::new(name).extension().unwrap_or_default();
    ["toml", "txt", "lock", "json", "yaml", "yml", "xml", "sum"].iter().any(|known| extension == *known)
}

/// Whether a file is named like a policy or a lockfile, and is not among installed packages or build output.
/// `path` is relative to a writable folder.
pub(crate) fn is_gated_by_name(path: &Path) -> bool {
    has_gated_name(path) && !is_generated(path)
}

/// Whether a file has a name that policies and lockfiles usually have.
pub(crate) fn has_gated_name(path: &Path) -> bool {
    let Some(name) = path.file_name().and_then(OsStr::to_str) else { return false };
    let is_requirements = (name.ends_with(".txt") || name.ends_with(".lock"))
        && (name.contains("requirements")
            || name.contains("constraints")
            || path.parent().is_some_and(|folder| folder.ends_with("requirements")));
    let is_ours = name.ends_with(".toml") && (name.contains("outgate") || name.starts_with("pylock."));
    is_requirements || is_ours || LOCKFILES.split_whitespace().any(|known| known == name)
}

/// Whether a file of another name holds a policy or pins.
pub(crate) fn is_gated_by_content(path: &Path) -> bool {
    const PIN_MARKS: [&str; 7] = [
        "--hash=",
        "outgate_pins",
        "lockfileVersion",
        "pipfile-spec",
        "[[package]]",
        "[[packages]]",
        "@EXPLICIT",
    ];
    let is_small = path.metadata().is_ok_and(|found| found.is_file() && found.len() <= MAX_SNIFFED_BYTES);
    let is_code = path.extension().is_some_and(|extension| {
        ["rs", "py", "js", "ts", "go", "md", "sh", "log"].iter().any(|code| extension == *code)
    });
    if !is_small || is_code || MANIFESTS.iter().any(|name| path.ends_with(name)) {
        return false;
    }
    let text = decode_text(&std::fs::read(path).unwrap_or_default());
    PIN_MARKS.iter().any(|mark| text.contains(mark)) || is_policy(&text)
}

pub fn is_policy(text: &str) -> bool {
    text.contains("version") && Policy::parse(text).is_ok()
}
