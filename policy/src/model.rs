//! A policy that has been checked, with every default filled in.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use outgate_secrets::Detector;
use serde::{Deserialize, Serialize};

use crate::Credential;
use crate::fetch::Denies;
use crate::host::HostIndex;
use crate::{
    Api, Approvals, Artifacts, Diagnostic, GitleaksFiles, Host, HostPattern, Kind, Packages, PlantedValue,
    Recipient, Registry, Rule, RunSettings, Scan, Size, Uploads, Upstream,
};

/// The name of the profile that the top level of the file describes.
pub const DEFAULT_PROFILE: &str = "default";

/// A checked policy. Its paths are as written, and so relative to the policy file.
#[derive(Debug)]
pub struct Policy {
    /// SHA-256 of the text, in hex.
    pub digest: String,
    pub profiles: BTreeMap<String, Arc<Profile>>,
    pub credentials: Vec<Credential>,
    pub run: RunSettings,
    pub listen: Listen<Vec<SocketAddr>>,
    /// What the resolver answers. Empty means the listening address.
    pub advertise: Listen<Vec<IpAddr>>,
    /// Where `up` takes plain TCP for each host.
    pub tcp_addresses: Vec<(Host, IpAddr)>,
    pub token_file: Option<PathBuf>,
    pub tls_listeners: Option<TlsListeners>,
    /// Beside its own user, those who may use the credentials of `up --sandbox`.
    pub other_users: Vec<u32>,
    pub upstream: Upstream,
    pub scan: Scan,
    /// The built-in rules, and the policy's own.
    pub detector: Detector,
    pub planted_values: Vec<PlantedValue>,
    pub gitleaks: GitleaksFiles,
    pub artifacts: Artifacts,
    pub limits: Limits,
    pub max_trace_bytes: Size,
    pub signing_key: Option<PathBuf>,
    pub trace_retention: Option<Duration>,
    pub max_recording: Size,
    pub recording_retention: Option<Duration>,
    pub collector: Option<Recipient>,
    pub shutdown_grace: Option<Duration>,
    pub approvals: Approvals,
    pub api: Api,
    pub warnings: Vec<Diagnostic>,
}

/// The rules and limits that one sandbox runs under.
#[derive(Debug, Clone)]
pub struct Profile {
    pub name: String,
    pub rules: Vec<Arc<Rule>>,
    pub max_bytes_out: Size,
    /// Whether the resolver gives real addresses, where there is a route to them.
    pub resolves: bool,
    pub(crate) max_names: Option<usize>,
    pub max_dns_bytes_out: Size,
    pub packages: Packages,
    /// `None` refuses every upload.
    pub upload: Option<Arc<Uploads>>,
    /// The ceiling for a sandbox's own rules.
    pub may_allow: Vec<HostPattern>,
    pub unknown_hosts: crate::UnknownHosts,
    /// Under `unknown = "ask"`: the rule for the hosts that no other names.
    pub(crate) asking_rule: Option<Arc<Rule>>,
    /// If a sandbox's own rules are exclusive: their hosts, outside which no rule applies.
    pub(crate) task_hosts: Option<HostIndex<()>>,
    /// The registries that such rules leave out. Their hosts stay closed to the fetch broker.
    pub(crate) withheld_registries: Vec<Arc<Registry>>,
    pub(crate) has_task_rules: bool,
    pub(crate) inspects_by_default: bool,
    pub(crate) allow: HostIndex<Arc<Rule>>,
    /// The rules by the hosts that they may redirect to.
    pub(crate) redirects: HostIndex<Arc<Rule>>,
    pub(crate) denies: Denies,
    pub(crate) search_suffixes: Vec<Host>,
}

/// The ports that take only TLS.
#[derive(Debug, Clone, PartialEq)]
pub struct TlsListeners {
    pub name: Host,
    pub addresses: Listen<Option<SocketAddr>>,
    /// The files of the certificate and of its key. Without them, Outgate's CA issues one.
    pub files: Option<(PathBuf, PathBuf)>,
}

/// One value for each broker.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Listen<T> {
    pub dns: T,
    pub fetch: T,
    pub packages: T,
    pub upload: T,
}

/// What one sandbox may hold of one broker.
#[derive(Debug, Clone, Copy)]
pub struct Limits {
    pub max_connections: u32,
    pub header_timeout: Duration,
    pub body_timeout: Duration,
    pub idle_timeout: Duration,
    pub redirect_timeout: Duration,
    pub lease_timeout: Duration,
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
    pub fn kind(&self, profile: &str, name: &str) -> Option<&Kind> {
        self.profiles.get(profile)?.upload.as_ref()?.kind(name)
    }

    /// The error names the profiles that exist.
    pub fn profile(&self, name: &str) -> Result<&Arc<Profile>, String> {
        self.profiles.get(name).ok_or_else(|| {
            let known: Vec<_> = self.profiles.keys().map(String::as_str).collect();
            format!("the policy has no profile {name:?}; {}", crate::error::suggest(name, &known))
        })
    }
}

pub(crate) fn by_host(rules: &[Arc<Rule>]) -> HostIndex<Arc<Rule>> {
    HostIndex::new(rules.iter().map(|rule| (rule.host.clone(), rule.clone())))
}

pub(crate) fn by_redirect(rules: &[Arc<Rule>]) -> HostIndex<Arc<Rule>> {
    HostIndex::new(
        rules.iter().flat_map(|rule| rule.redirects.iter().map(|host| (host.clone(), rule.clone()))),
    )
}

impl Profile {
    /// How many names under wildcards a sandbox may use. One page of the open web can need a hundred.
    pub fn max_names(&self) -> usize {
        let has_open_web = || self.rules.iter().any(|rule| rule.host == HostPattern::Any);
        self.max_names.unwrap_or_else(|| if has_open_web() { 10_000 } else { 256 })
    }

    /// The ports on which steered clients reach the fetch broker.
    pub fn fetch_ports(&self) -> BTreeSet<u16> {
        let web = self.rules.iter().filter(|rule| !rule.is_tcp);
        web.flat_map(|rule| rule.ports.iter().copied()).chain([80, 443]).collect()
    }

    /// The names that have a plain TCP rule, and those rules' ports.
    pub fn tcp_hosts(&self) -> BTreeMap<&Host, BTreeSet<u16>> {
        let mut hosts = BTreeMap::<_, BTreeSet<_>>::new();
        for rule in self.rules.iter().filter(|rule| rule.is_tcp) {
            if let HostPattern::Exact(host) = &rule.host
                && host.name().is_some()
            {
                hosts.entry(host).or_default().extend(&rule.ports);
            }
        }
        hosts
    }

    /// Whether a sandbox that replays a recording still needs the fetch broker to connect.
    pub fn has_live_rule(&self) -> bool {
        self.rules.iter().any(|rule| rule.replay.live)
    }

    pub fn fetch_credentials(&self) -> impl Iterator<Item = &Credential> {
        self.rules.iter().filter_map(|rule| rule.credential.as_ref())
    }

    pub fn registry_credentials(&self) -> impl Iterator<Item = &Credential> {
        self.packages.sources().filter_map(|source| source.credential.as_ref())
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
