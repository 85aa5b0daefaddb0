//! A policy that has been checked, with every default filled in.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::host::HostIndex;
use crate::path::PathPattern;
use crate::{Destination, Diagnostic, Host, HostPattern, Packages, Rate, Registry, Size};

/// The name of the profile that the top level of the file describes.
pub const DEFAULT_PROFILE: &str = "default";

/// Paths are as written, so relative to the policy file.
#[derive(Debug)]
pub struct Policy {
    /// SHA-256 of the text, in hex.
    pub digest: String,
    pub profiles: BTreeMap<String, Arc<Profile>>,
    pub credentials: Vec<Credential>,
    pub listen: Listen<Vec<SocketAddr>>,
    /// What the resolver answers. Empty means the listening address.
    pub advertise: Listen<Vec<IpAddr>>,
    pub upstream: Upstream,
    pub limits: Limits,
    pub max_trace_bytes: Size,
    pub signing_key: Option<PathBuf>,
    pub warnings: Vec<Diagnostic>,
}

#[derive(Debug)]
pub struct Profile {
    pub name: String,
    pub rules: Vec<Arc<Rule>>,
    pub max_bytes_out: Size,
    pub max_names: usize,
    pub packages: Packages,
    /// `None` refuses every upload.
    pub upload: Option<UploadCaps>,
    pub(crate) allow: HostIndex<Arc<Rule>>,
    /// The value is the entry's id.
    pub(crate) deny: HostIndex<String>,
    pub(crate) search_suffixes: Vec<Host>,
}

#[derive(Debug)]
pub struct Rule {
    /// Its place in the file and its host, as refusals and events name it.
    pub id: String,
    pub host: HostPattern,
    pub ports: Vec<u16>,
    /// A budget apart from the profile's shared one.
    pub max_bytes_out: Option<Size>,
    /// Its host, and its rank among that host's budgets, so that no edit of the rule refills it.
    pub budget_name: String,
    pub max_rate: Option<Rate>,
    pub(crate) methods: Option<Vec<String>>,
    pub(crate) paths: Option<Vec<PathPattern>>,
    pub(crate) addresses: Vec<IpNet>,
    /// A key that this version can't enforce, which makes the rule refuse.
    pub(crate) unsupported: Option<&'static str>,
}

#[derive(Debug, Clone, Copy)]
pub struct UploadCaps {
    pub max_file: Size,
    pub max_total: Size,
    pub max_files: u64,
}

/// Where a secret lives, and how it is sent. The secret itself is never here.
#[derive(Debug, Clone)]
pub struct Credential {
    pub name: String,
    pub source: SecretSource,
    /// In lower case.
    pub header: String,
    /// The header's value, with `{}` for the secret.
    pub format: String,
    /// With one, `{}` stands for it and the secret as HTTP Basic encodes them.
    pub username: Option<String>,
}

#[derive(Debug, Clone)]
pub enum SecretSource {
    Variable(String),
    File(PathBuf),
}

/// One value for each broker.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Listen<T> {
    pub dns: T,
    pub fetch: T,
    pub packages: T,
    pub upload: T,
}

#[derive(Debug)]
pub struct Upstream {
    pub dns: Vec<SocketAddr>,
    pub ca_files: Vec<PathBuf>,
    pub(crate) connect_to: HashMap<Destination, SocketAddr>,
}

/// What one sandbox may hold of one broker.
#[derive(Debug, Clone, Copy)]
pub struct Limits {
    pub max_connections: u32,
    pub header_timeout: Duration,
    pub body_timeout: Duration,
    pub idle_timeout: Duration,
}

impl<T> Listen<T> {
    pub fn each(&self) -> [&T; 4] {
        [&self.dns, &self.packages, &self.fetch, &self.upload]
    }

    pub fn each_mut(&mut self) -> [&mut T; 4] {
        [&mut self.dns, &mut self.packages, &mut self.fetch, &mut self.upload]
    }

    pub fn map<U>(&self, mut change: impl FnMut(&T) -> U) -> Listen<U> {
        Listen {
            dns: change(&self.dns),
            packages: change(&self.packages),
            fetch: change(&self.fetch),
            upload: change(&self.upload),
        }
    }
}

impl<T: Copy> Listen<Vec<T>> {
    /// In the order of [`Listen::each`].
    pub fn all(&self) -> impl Iterator<Item = T> {
        self.each().into_iter().flatten().copied()
    }
}

impl Policy {
    /// The error names the profiles that exist.
    pub fn profile(&self, name: &str) -> Result<&Arc<Profile>, String> {
        self.profiles.get(name).ok_or_else(|| {
            let known: Vec<_> = self.profiles.keys().map(String::as_str).collect();
            format!("the policy has no profile {name:?}; {}", crate::error::suggest(name, &known))
        })
    }
}

impl Profile {
    /// The ports on which steered clients reach the fetch broker.
    pub fn fetch_ports(&self) -> BTreeSet<u16> {
        self.rules.iter().flat_map(|rule| rule.ports.iter().copied()).chain([80, 443]).collect()
    }

    /// The ports on which steered clients reach the package broker.
    pub fn registry_ports(&self) -> BTreeSet<u16> {
        let named =
            self.packages.registries.iter().filter(|registry| registry.destination.host.name().is_some());
        named.map(|registry| registry.destination.port).chain([80, 443]).collect()
    }

    pub fn registry_at(&self, host: &Host) -> Option<&Arc<Registry>> {
        self.packages.registries.iter().find(|registry| registry.answers_to(host))
    }
}

impl Rule {
    /// Whether judging a request needs more than its host and port.
    pub fn needs_inspection(&self) -> bool {
        self.methods.is_some() || self.paths.is_some()
    }
}
