//! What `fuzz/` calls. It panics if a parser does.

use std::io::Cursor;

use outgate_policy::Ecosystem;

use crate::archive;
use crate::ecosystem::apt::protocol::{Suite, read_packages};
use crate::naming::FileId;

/// The same bytes as each kind of package, and as apt's two indexes.
pub fn fuzz_packages(bytes: &[u8]) {
    for (ecosystem, file) in [
        (Ecosystem::Apt, "a_1_all.deb"),
        (Ecosystem::Cargo, "a-1.crate"),
        (Ecosystem::Conda, "a-1-0.conda"),
        (Ecosystem::Conda, "a-1-0.tar.bz2"),
        (Ecosystem::Npm, "a-1.tgz"),
        (Ecosystem::Pypi, "a-1-py3-none-any.whl"),
    ] {
        archive::install_scripts(&FileId::new(ecosystem, "a", "1", file), Cursor::new(bytes));
    }
    _ = archive::manifest(bytes);
    _ = read_packages(bytes);
    Suite::read("dists/a/Release", &String::from_utf8_lossy(bytes)).indexes_for("pool/main/a/a_1_all.deb");
}
