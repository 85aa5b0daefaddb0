//! Merges the flags of `run` with the policy's `[run]` table. Lists add up, and a flag's value wins.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use outgate_control::BadInput;
use outgate_link::HostPorts;
use outgate_policy::{HomeKind, Size};

use super::project::{Project, homes, is_too_wide};
use crate::folder::is_within;
use crate::options::Run;
use crate::settings::PolicyFile;

const DEFAULT_MAX_PROCESSES: u64 = 8192;

pub(super) struct Choices {
    /// Real paths. The project is the first that is writable, except under `--image`.
    pub(super) writable: Vec<PathBuf>,
    pub(super) readable: Vec<PathBuf>,
    /// The same paths as they were named, which may be through links.
    pub(super) named: Vec<PathBuf>,
    pub(super) variables: Vec<OsString>,
    pub(super) home: HomeKind,
    pub(super) max_memory: u64,
    pub(super) is_memory_chosen: bool,
    pub(super) max_processes: u64,
    pub(super) ports: HostPorts,
}

impl Choices {
    pub(super) fn new(options: &Run, file: &PolicyFile, project: &Project) -> Result<Self> {
        let table = &file.policy.run;
        let named = |key: &'static str, in_table: &[PathBuf], flags: &[PathBuf]| {
            let from_table = in_table.iter().map(|path| (format!("run.{key}"), file.resolve(path)));
            from_table.chain(flags.iter().map(|path| (format!("--{key}"), path.clone()))).collect::<Vec<_>>()
        };
        let to_write = named("write", &table.write, &options.writable);
        let to_read = named("read", &table.read, &options.readable);
        let real = |paths: &[(String, PathBuf)], access: &str| {
            let real_path = |(option, path): &(String, PathBuf)| {
                let missing =
                    |error| BadInput(format!("{option} {}: {error}; create it first", path.display()));
                let real = path.canonicalize().map_err(missing)?;
                check_narrow(&real, access, "name the folders in it that the command needs").map(|()| real)
            };
            paths.iter().map(real_path).collect::<Result<Vec<_>>>()
        };
        let mut writable = Vec::from_iter(options.image.is_none().then(|| project.root.clone()));
        writable.extend(real(&to_write, "writable")?);
        let readable = real(&to_read, "shown")?;
        let mut named = Vec::new();
        for (option, path) in to_write.iter().chain(&to_read) {
            check_not_planted(option, path, &writable)?;
            named.push(std::path::absolute(path)?);
        }

        let published: BTreeSet<_> = table.publish.iter().chain(&options.publish).copied().collect();
        let forwarded: BTreeSet<_> = table.forward.iter().chain(&options.forward).copied().collect();
        if let Some(port) = published.intersection(&forwarded).next() {
            bail!(BadInput(format!(
                "port {port} is both published and forwarded; publish a server of the sandbox's, and forward to one of the host's"
            )));
        }
        if let Some(port) =
            published.union(&forwarded).find(|port| outgate_policy::CONSOLE_PORTS.contains(port))
        {
            bail!(BadInput(format!(
                "port {port} is kept for Outgate's console, which no sandbox may reach or imitate; use another"
            )));
        }
        let max_memory = options.max_memory.or(table.max_memory);
        let system = rustix::system::sysinfo();
        let ram = Size(system.totalram as u64 * u64::from(system.mem_unit));
        Ok(Self {
            writable,
            readable,
            named,
            variables: table
                .env
                .iter()
                .map(OsString::from)
                .chain(options.variables.iter().cloned())
                .collect(),
            home: options.home_kind(table.home),
            max_memory: max_memory.unwrap_or(Size::mib((ram.0 >> 20) * 3 / 4)).0,
            is_memory_chosen: max_memory.is_some(),
            max_processes: options
                .max_processes
                .or(table.max_processes)
                .map_or(DEFAULT_MAX_PROCESSES, |count| count.get().into()),
            ports: HostPorts { published, ever_forwarded: forwarded.clone(), forwarded },
        })
    }

    /// The size of the in-memory folders together, in whole MiB. They count as the command's memory too.
    pub(super) fn max_folder_bytes(&self) -> u64 {
        Size::mib((self.max_memory / 3) >> 20).0
    }
}

pub(super) fn check_narrow(path: &Path, access: &str, advice: &str) -> Result<()> {
    let why = match path.to_str() {
        None => "its name is not UTF-8",
        _ if is_too_wide(path) => "the fence depends on it, or it holds other people's files",
        _ if homes().iter().any(|home| home == path) => {
            "it is a whole home folder, with every key and token in it"
        }
        _ => return Ok(()),
    };
    bail!(BadInput(format!("{} can't be {access}: {why}; {advice}", path.display())))
}

/// An earlier sandbox could have put a link in a writable folder, where `option` expects a folder.
pub(super) fn check_not_planted(option: &str, path: &Path, writable: &[PathBuf]) -> Result<()> {
    let real = path.canonicalize()?;
    let leads_out = |link: &PathBuf| {
        is_within(link, writable)
            && !writable.iter().any(|root| link.starts_with(root) && real.starts_with(root))
    };
    if outgate_fence::links_on_the_way(&std::path::absolute(path)?).iter().any(leads_out) {
        let path = path.display();
        let real = real.display();
        bail!(BadInput(format!("{option} {path} is a link to {real}; if you mean that, name it directly")));
    }
    Ok(())
}
