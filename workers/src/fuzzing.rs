//! What `fuzz/` calls. It panics if the scan does.

use std::fs::{self, File};
use std::io;
use std::sync::{Arc, LazyLock};

use outgate_policy::{DEFAULT_PROFILE, Policy};

use crate::Subject;
use crate::scan::{Contents, Scanner};

/// Scans the bytes as an artifact, by way of a file in the working folder.
pub fn fuzz_artifact(bytes: &[u8]) -> io::Result<()> {
    static SCANNER: LazyLock<Option<Scanner>> = LazyLock::new(|| {
        let policy = Policy::parse("version = 1\nscan.max_expanded = '1MiB'").ok()?;
        Some(Scanner::new(Arc::new(policy)))
    });
    let scanner = SCANNER.as_ref().ok_or_else(|| io::Error::other("the policy is not valid"))?;
    fs::write("artifact", bytes)?;
    let subject = Subject {
        name: "artifact".into(),
        profile: DEFAULT_PROFILE.into(),
        kind: "artifacts".into(),
        sha256: None,
    };
    scanner.scan(&subject, &Contents::new(File::open("artifact")?)?, None);
    Ok(())
}
