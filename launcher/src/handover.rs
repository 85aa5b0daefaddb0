//! Writes the clients' settings and the start gate into a volume, so that an agent's image needs no change.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use outgate_control::BadInput;
use outgate_trace::StagedFile;

use crate::console::quoted;
use crate::settings::read_input;

const PROGRAM: &str = "outgate";
const VARIABLES: &str = "variables.json";

/// Environment variables, by name.
pub type Variables = BTreeMap<String, String>;

/// Readable by all, since a container's user need not be ours.
pub fn publish(folder: &Path, name: &str, contents: impl AsRef<[u8]>) -> Result<PathBuf> {
    let path = folder.join(name);
    if folder.is_file() {
        anyhow::bail!(BadInput(format!("{} is a file; name a folder", folder.display())));
    }
    let written = StagedFile::put(folder, name, contents.as_ref())
        .and_then(|()| fs::set_permissions(&path, fs::Permissions::from_mode(0o644)));
    written.map_err(|error| BadInput(format!("{} can't be written: {error}", path.display())))?;
    Ok(path)
}

pub fn write(folder: &Path, variables: &Variables) -> Result<()> {
    copy_this_program(folder)
        .map_err(|error| BadInput(format!("{} can't be written: {error}", folder.join(PROGRAM).display())))?;
    // For a shell that is started beside the agent, and so doesn't come through the gate.
    let script: String =
        variables.iter().map(|(name, value)| format!("export {name}={}\n", quoted(value))).collect();
    publish(folder, "variables.sh", script)?;
    let for_compose: String =
        variables.iter().map(|(name, value)| format!("{name}={}\n", quoted(value))).collect();
    publish(folder, "variables.env", for_compose)?;
    publish(folder, VARIABLES, serde_json::to_string_pretty(variables)?).map(drop)
}

/// It is never held in memory whole, since an init container has little.
fn copy_this_program(folder: &Path) -> std::io::Result<()> {
    let mut copy = tempfile::NamedTempFile::new_in(folder)?;
    std::io::copy(&mut fs::File::open("/proc/self/exe")?, copy.as_file_mut())?;
    copy.as_file().set_permissions(fs::Permissions::from_mode(0o755))?;
    Ok(copy.persist(folder.join(PROGRAM)).map(drop)?)
}

pub fn read(folder: &Path) -> Result<Variables> {
    let path = folder.join(VARIABLES);
    let unreadable =
        |error| BadInput(format!("{}: {error}; write it with `outgate env --to`", path.display()));
    Ok(serde_json::from_str(&read_input("--settings", &path)?).map_err(unreadable)?)
}
