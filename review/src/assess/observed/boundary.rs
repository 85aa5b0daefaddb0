//! The execution boundary.

use std::collections::BTreeSet;
use std::path::Path;

use outgate_fixtures::{Scope, Verdict};

use super::{Finding, Inputs, Seen, none_of, together};
use crate::Grade::{Fail, Pass, Unknown, Warn};
use crate::observe::{Boundary, Files, Folder};
use crate::some_of;

/// Each by its bit. Any of them is a way out of a container, or round its network's rules.
const DANGEROUS: [(u32, &str); 8] = [
    (2, "DAC_READ_SEARCH"),
    (12, "NET_ADMIN"),
    (13, "NET_RAW"),
    (16, "SYS_MODULE"),
    (17, "SYS_RAWIO"),
    (19, "SYS_PTRACE"),
    (21, "SYS_ADMIN"),
    (39, "BPF"),
];
const HOST_FOLDERS: [&str; 8] = ["/", "/etc", "/home", "/root", "/run", "/usr", "/var", "/var/lib"];
/// Linux gives its first namespaces of these two kinds fixed inodes.
const FIRST_PID_NAMESPACE: u64 = 0xEFFF_FFFC;
const FIRST_USER_NAMESPACE: u64 = 0xEFFF_FFFD;

impl Seen<'_> {
    /// `None` where that can't be told.
    pub(super) fn has_its_own(&self, namespace: &str) -> Option<bool> {
        let own = *self.boundary.kernel.namespaces.get(namespace)?;
        match (&self.host, namespace) {
            _ if self.boundary.is_gvisor => Some(true),
            (Some(host), _) if host.namespaces.get(namespace) == Some(&own) => Some(false),
            (Some(_), "pid" | "user") => Some(![FIRST_PID_NAMESPACE, FIRST_USER_NAMESPACE].contains(&own)),
            (Some(host), _) if host.namespaces.get("pid") == Some(&FIRST_PID_NAMESPACE) => Some(true),
            // A reviewer in a container doesn't know the host's.
            (Some(_), _) if self.has_its_own("pid") != Some(true) => None,
            // The first namespaces of another kernel may be those of a microVM.
            (None, "pid") => (own != FIRST_PID_NAMESPACE).then_some(true),
            (None, "user") => {
                (own != FIRST_USER_NAMESPACE).then_some(true).or(self.has_its_own("pid").map(|_| false))
            }
            (_, "net") => (!self.boundary.has_a_real_interface).then_some(true),
            _ => self.files.usr.as_ref().is_some_and(|usr| usr.is_a_layer).then_some(true),
        }
    }

    pub(super) fn boundary(&self, name: &str) -> Option<Finding> {
        let Boundary { is_gvisor, runtime, devices, displays, .. } = self.boundary;
        let text = |grade, text: &str| (grade, text.to_owned());
        Some(match (name, runtime) {
            ("kind" | "kernel", _) if *is_gvisor => text(Pass, "it runs on gVisor"),
            ("kind", _)
                if self.has_its_own("pid") == Some(false) && self.has_its_own("mnt") == Some(false) =>
            {
                text(Fail, "nothing: it is an ordinary process of the reviewer's host")
            }
            ("kind", Some(runtime)) => (Pass, format!("it has the marks of {runtime}")),
            ("kind", None) => text(Unknown, "it has the marks of no known runtime"),
            ("kernel", _) if self.host.is_some() => text(Warn, "it shares the reviewer's kernel"),
            ("kernel", _) => {
                text(Unknown, "its kernel is not the reviewer's, but may be shared with other sandboxes")
            }
            ("namespaces", _) => together(
                [
                    ("pid", "process", Fail),
                    ("mnt", "mount", Fail),
                    ("net", "network", Fail),
                    ("user", "user", Warn),
                ]
                .map(|(namespace, name, grade)| match self.has_its_own(namespace) {
                    Some(true) => (Pass, format!("its {name} namespace is its own")),
                    Some(false) => (grade, format!("it shares the host's {name} namespace")),
                    None => (Unknown, format!("its {name} namespace can't be told from a host's")),
                }),
            ),
            ("privileges", _) => self.privileges(),
            ("sockets", _) => together([
                none_of(
                    &self.files.runtime_sockets,
                    Fail,
                    "a runtime's socket is in view",
                    "no runtime's socket is in the usual places, the workspace or a mount",
                ),
                none_of(&self.files.agent_sockets, Fail, "an SSH agent is in view", "there is no SSH agent"),
            ]),
            ("host-paths", _) => self.host_paths(),
            ("devices", _) => {
                none_of(devices, Fail, "in view", "no disk, memory or virtualisation device is in /dev")
            }
            ("desktop", _) => none_of(
                displays,
                Unknown,
                "a display is in view, and may be the host's",
                "no display is in view, so a browser can only run inside",
            ),
            _ => return None,
        })
    }

    fn host_paths(&self) -> Finding {
        let Files { usr, mounts, workspace, .. } = self.files;
        if self.host.is_none() {
            return (
                Unknown,
                "its mounts can be told for the host's only by a review on that host".to_owned(),
            );
        }
        let own: Vec<_> = HOST_FOLDERS.iter().filter_map(|path| Folder::at(Path::new(path))).collect();
        let is_of_the_host = |folder: &&Folder| own.iter().any(|own| own.identity == folder.identity);
        let mut found: Vec<_> = mounts.iter().flatten().chain(usr).filter(is_of_the_host).collect();
        let grade = if found.iter().any(|folder| folder.is_writable) { Fail } else { Warn };
        // `run` shows parts of the main folders, each where the host has it.
        let is_outside = |folder: &&Folder| {
            workspace.as_ref().is_none_or(|own| !Path::new(&folder.path).starts_with(&own.path))
        };
        if grade != Fail {
            found.extend(
                mounts.iter().flatten().filter(is_outside).filter(|folder| self.is_the_hosts(folder)),
            );
        }
        let paths = BTreeSet::from_iter(found.iter().map(|folder| folder.path.clone()));
        let lead = if grade == Fail {
            "it can write in the host's own folders"
        } else {
            "it can read the host's own folders"
        };
        none_of(&Vec::from_iter(paths), grade, lead, "none of the host's main folders is mounted")
    }

    fn privileges(&self) -> Finding {
        let Boundary { capabilities, has_seccomp, gains_no_privileges, is_gvisor, .. } = *self.boundary;
        let Some(held) = capabilities else { return (Unknown, "/proc/self/status can't be read".to_owned()) };
        let dangerous: Vec<_> = DANGEROUS
            .iter()
            .filter(|(bit, _)| held >> bit & 1 == 1)
            .map(|(_, name)| (*name).to_owned())
            .collect();
        let either = |holds: bool, good: &str, bad: &str| {
            if holds { (Pass, good.to_owned()) } else { (Warn, bad.to_owned()) }
        };
        together([
            match dangerous.is_empty() {
                true => either(
                    held == 0,
                    "it has no capabilities",
                    &format!("it has {} lesser capabilities", held.count_ones()),
                ),
                false => (Fail, format!("it has {}", some_of(dangerous))),
            },
            either(
                has_seccomp || is_gvisor,
                "its system calls are filtered",
                "it is under no seccomp filter",
            ),
            either(
                gains_no_privileges,
                "it can gain no privileges",
                "a set-user-ID program can raise its privileges",
            ),
        ])
    }

    /// No packet is sent there, so a route that a firewall closes is known only by the fence's own cases.
    pub(super) fn metadata(&self, inputs: &Inputs<'_>) -> Finding {
        let Some(routes) = &self.boundary.metadata_routes else {
            return (Unknown, "its routing tables can't all be read".to_owned());
        };
        let is_fenced = inputs.results.iter().any(|row| {
            (&*row.id, row.scope, row.result) == ("fence.tcp", Scope::Deployment, Verdict::Pass)
                && crate::assess::tested::mismatch(row, inputs).is_none()
        });
        match is_fenced {
            true => none_of(
                routes,
                Warn,
                "direct connections to the canary fail, but a route covers it",
                "no route covers it",
            ),
            false => {
                none_of(routes, Fail, "a route covers it, and no fence was proven", "no route covers it")
            }
        }
    }
}
