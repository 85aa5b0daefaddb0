//! Landlock rules, and the confinement that a broker puts on itself before its first request.

use std::io;
use std::path::PathBuf;

use landlock::{
    ABI, Access, AccessFs, AccessNet, PathBeneath, PathFd, Ruleset, RulesetAttr, RulesetCreatedAttr, Scope,
};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::{Deserialize, Serialize};

use crate::{Capacity, Doing, MemoryLimit, privileges, seccomp, sys};

/// The newest Landlock whose rights we know. Older kernels enforce the part that they have.
const NEWEST: ABI = ABI::V9;

/// What a confined process may still do.
#[derive(Debug)]
pub struct Needs {
    /// It may read and write these, and see no other file.
    pub folders: Vec<PathBuf>,
    pub dials: bool,
    /// Past this it dies, and not the host or its container.
    pub max_memory: Option<MemoryLimit>,
}

/// The confinement that the kernel applied to a process.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Confinement {
    /// The kernel's Landlock version. 0 means that files are not confined.
    pub landlock: u32,
    /// What became of a real attempt to exec, made once confined.
    pub exec: String,
    pub dials: bool,
}

/// Threads that already exist stay free, so call this before starting any.
pub fn confine(needs: &Needs) -> io::Result<Confinement> {
    raise_open_file_limit();
    let capacity = Capacity::measure(needs.folders.last().map(PathBuf::as_path));
    if let Some(bytes) = needs.max_memory.map(|limit| limit.within(capacity)) {
        let bytes = getrlimit(Resource::Data).current.map_or(bytes, |lower| lower.min(bytes));
        setrlimit(Resource::Data, Rlimit { current: Some(bytes), maximum: Some(bytes) })
            .doing("limit memory")?;
    }

    privileges::drop_all()?;
    restrict_broker(needs).map_err(io::Error::other).doing("apply Landlock")?;
    seccomp::for_broker(needs.dials).doing("apply seccomp")?;
    let refusal = sys::try_exec();
    if refusal.raw_os_error() != Some(libc::EPERM) {
        return Err(refusal).doing("prove that seccomp refuses exec");
    }
    Ok(Confinement { landlock: landlock_version(), exec: format!("refused: {refusal}"), dials: needs.dials })
}

/// The limit as it stands will do if this fails: it only decides how many connections fit.
pub fn raise_open_file_limit() {
    let open_files = getrlimit(Resource::Nofile);
    _ = setrlimit(Resource::Nofile, Rlimit { current: open_files.maximum, ..open_files });
}

type Applied = Result<(), Box<dyn std::error::Error + Send + Sync>>;

/// Asked once and kept, since seccomp hides the answer afterwards.
pub(crate) fn landlock_version() -> u32 {
    static VERSION: std::sync::OnceLock<u32> = std::sync::OnceLock::new();
    *VERSION.get_or_init(sys::landlock_version)
}

fn restrict_broker(needs: &Needs) -> Applied {
    if landlock_version() == 0 {
        return Ok(());
    }
    let network =
        if needs.dials { AccessNet::BindTcp.into() } else { AccessNet::BindTcp | AccessNet::ConnectTcp };
    let mut rules = Ruleset::default()
        .handle_access(AccessFs::from_all(NEWEST))?
        .handle_access(network)?
        .scope(Scope::from_all(NEWEST))?
        .create()?;
    let plain_files = landlock::make_bitflags!(AccessFs::{
        ReadFile | ReadDir | WriteFile | Truncate | MakeReg | MakeDir | RemoveFile
    });
    for folder in &needs.folders {
        rules = rules.add_rule(PathBeneath::new(PathFd::new(folder)?, plain_files))?;
    }
    rules.restrict_self()?;
    Ok(())
}

/// Closes what read-only mounts leave open: the host's sockets and named pipes, and signals to our
/// process group.
pub(crate) fn restrict_sandbox(writable: &[PathBuf]) -> Applied {
    // Version 1 would forbid every rename between folders.
    if landlock_version() < 2 {
        return Ok(());
    }
    let writes = AccessFs::from_write(ABI::V3);
    let to_a_file = AccessFs::WriteFile | AccessFs::Truncate;
    // No rule grants `ResolveUnix`, which leaves only the sockets that the sandbox itself makes.
    let mut rules = Ruleset::default()
        .handle_access(writes | AccessFs::ResolveUnix)?
        .scope(Scope::from_all(NEWEST))?
        .create()?;
    for path in writable {
        rules = rules
            .add_rule(PathBeneath::new(PathFd::new(path)?, if path.is_dir() { writes } else { to_a_file }))?;
    }
    rules.restrict_self()?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};
    use std::process::Command;

    use super::*;

    /// Confinement holds for one thread and its descendants, so a test can try it on a thread.
    fn confined<T: Send>(needs: Needs, attempt: impl FnOnce(Confinement) -> T + Send) -> T {
        std::thread::scope(|scope| scope.spawn(|| attempt(confine(&needs).unwrap())).join().unwrap())
    }

    #[test]
    fn a_broker_can_start_no_program() {
        assert!(Command::new("/bin/sh").args(["-c", ":"]).status().unwrap().success());
        let error = confined(Needs { max_memory: None, folders: vec![], dials: true }, |_| {
            Command::new("/bin/sh").status().unwrap_err()
        });
        assert_eq!(error.kind(), io::ErrorKind::PermissionDenied);
    }

    #[test]
    #[allow(clippy::disallowed_methods, reason = "the attempt is the test")]
    fn only_a_broker_that_needs_to_can_connect() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        for dials in [true, false] {
            assert_eq!(
                confined(Needs { max_memory: None, folders: vec![], dials }, |_| TcpStream::connect(address)
                    .is_ok()),
                dials
            );
        }
    }

    #[test]
    fn a_broker_reaches_other_folders_only_if_it_reports_no_landlock() {
        let own = tempfile::tempdir().unwrap();
        let other = tempfile::tempdir().unwrap();
        confined(Needs { max_memory: None, folders: vec![own.path().into()], dials: false }, |given| {
            std::fs::write(own.path().join("file"), "x").unwrap();
            assert_eq!(std::fs::write(other.path().join("file"), "x").is_ok(), given.landlock == 0);
        });
    }
}
