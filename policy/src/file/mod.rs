//! The policy file as it is written. `compile` turns it into the model that decisions use.
//!
//! The comments on the tables and their keys are what `policy schema` gives to editors.

mod schema;
mod values;

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, de};

pub use self::schema::schema;
pub(crate) use self::values::*;
use crate::control::{ApiTable, ApprovalsTable, PostUrl};
use crate::credential::CredentialTable;
use crate::fetch::{FetchTable, TripwiresTable};
use crate::packages::PackagesTable;
use crate::run::RunTable;
use crate::uploads::{Age, ArtifactsTable, ScanTable, UploadTable};
use crate::{Host, HostPattern, Size};

#[derive(Deserialize)]
pub(crate) struct VersionOnly {
    pub(crate) version: Option<Spanned<toml::Value>>,
}

/// What a sandbox may reach. Nothing is allowed unless it is named here.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(title = "Outgate policy", extend("required" = ["version"]))]
pub(crate) struct File {
    /// The version of this format.
    #[schemars(with = "u8", extend("const" = 1))]
    version: de::IgnoredAny,
    pub(crate) fetch: FetchTable,
    /// Secrets that the brokers send and the sandbox never holds, under any names.
    pub(crate) credentials: BTreeMap<Spanned<String>, CredentialTable>,
    pub(crate) dns: DnsTable,
    pub(crate) packages: PackagesTable,
    pub(crate) upload: Option<UploadTable>,
    pub(crate) tripwires: TripwiresTable,
    pub(crate) scan: ScanTable,
    pub(crate) artifacts: ArtifactsTable,
    /// Other sets of rules, chosen with --profile. They inherit denies and no allow.
    pub(crate) profiles: BTreeMap<Spanned<String>, ProfileTable>,
    pub(crate) run: RunTable,
    pub(crate) listen: ListenTable,
    pub(crate) upstream: UpstreamTable,
    pub(crate) trace: TraceTable,
    pub(crate) limits: LimitsTable,
    pub(crate) approvals: ApprovalsTable,
    pub(crate) api: ApiTable,
    #[schemars(skip)]
    pub(crate) included_files: Vec<IncludedFile>,
}

/// The text of a file that the policy names, which is appended to the policy when that is read.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct IncludedFile {
    pub(crate) path: PathBuf,
    pub(crate) text: String,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct ProfileTable {
    pub(crate) fetch: FetchTable,
    pub(crate) dns: DnsTable,
    pub(crate) packages: PackagesTable,
    pub(crate) upload: Option<UploadTable>,
}

/// The resolver.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct DnsTable {
    /// "steer" answers with a broker's address and asks nobody. "resolve" gives real addresses.
    pub(crate) mode: Option<DnsMode>,
    /// Distinct names under wildcards that each broker may look up for a sandbox. Default: 256, or 10,000 with host = "*".
    pub(crate) max_names: Option<usize>,
    /// A budget for the names that "resolve" sends upstream. Default: 16 MiB.
    pub(crate) max_bytes_out: Option<Amount<Size>>,
    /// The sandbox's search suffixes, which no wildcard answers. Default: cluster.local.
    pub(crate) search: Option<Vec<Text<Host>>>,
}

#[derive(Deserialize, JsonSchema, PartialEq)]
#[serde(rename_all = "lowercase")]
pub(crate) enum DnsMode {
    Steer,
    Resolve,
}

type Addresses = Option<Spanned<OneOrMany<ListenAddress>>>;

/// Where `up` and `serve` listen: an address and port for each broker, or a list of them.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct ListenTable {
    pub(crate) dns: Addresses,
    pub(crate) fetch: Addresses,
    pub(crate) packages: Addresses,
    pub(crate) upload: Addresses,
    pub(crate) advertise: AdvertiseTable,
    /// An address of this machine for each host that has a plain TCP rule.
    pub(crate) hosts: BTreeMap<Spanned<String>, Text<Address>>,
    /// A file with a token that the fetch broker's clients must give as their proxy password.
    pub(crate) token_file: Option<PathBuf>,
    /// The IDs of other users of this machine who may use the credentials of `up --sandbox`.
    pub(crate) users: Vec<u32>,
    pub(crate) tls: Option<Spanned<TlsTable>>,
}

/// Further ports that take only TLS, for a sandbox on another machine that is known by its token.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct TlsTable {
    /// The name or address by which clients reach these ports.
    pub(crate) name: Text<Host>,
    pub(crate) fetch: Option<Text<ListenAddress>>,
    pub(crate) packages: Option<Text<ListenAddress>>,
    pub(crate) upload: Option<Text<ListenAddress>>,
    /// A certificate for that name, with its chain, in PEM. Default: one from Outgate's CA.
    pub(crate) certificate: Option<PathBuf>,
    /// Its private key, in PEM.
    pub(crate) key: Option<PathBuf>,
}

/// The addresses that the resolver and `env` give to clients. Default: the listening ones.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct AdvertiseTable {
    pub(crate) dns: OneOrMany<Address>,
    pub(crate) fetch: OneOrMany<Address>,
    pub(crate) packages: OneOrMany<Address>,
    pub(crate) upload: OneOrMany<Address>,
}

/// How the brokers reach the outside.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct UpstreamTable {
    /// Who resolves allowed names. Default: the host's resolvers.
    pub(crate) dns: OneOrMany<Nameserver>,
    /// PEM roots to trust beside the host's.
    pub(crate) ca_files: Vec<PathBuf>,
    /// The address to dial for a "host:port", with no look-up and no parent proxy.
    pub(crate) connect_to: BTreeMap<Spanned<String>, Text<DialAddress>>,
    /// A parent proxy for every outgoing connection, such as "http://proxy.test:3128".
    pub(crate) proxy: Option<Text<ProxyUrl>>,
    /// The credential that the parent proxy asks for.
    pub(crate) proxy_credential: Option<Spanned<String>>,
    /// Resolve names here, and give the parent proxy only addresses that passed the guard.
    pub(crate) proxy_by_address: Option<Spanned<bool>>,
    /// Hosts that are dialled directly.
    pub(crate) no_proxy: Vec<Text<HostPattern>>,
    /// For a host or a wildcard, how its names are reached instead.
    pub(crate) zones: BTreeMap<Spanned<String>, ZoneTable>,
}

/// Names that are dialled directly, with resolvers or roots of their own.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct ZoneTable {
    /// Who resolves these names. Default: the same as for any other.
    pub(crate) dns: OneOrMany<Nameserver>,
    /// Certificates in PEM. They are the only roots for these names, and for no others.
    pub(crate) roots: Option<Spanned<String>>,
    /// As upstream.connect_to, for these names.
    pub(crate) connect_to: BTreeMap<Spanned<String>, Text<DialAddress>>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct TraceTable {
    /// For each sandbox and broker. Past it, the sandbox is refused. Default: 256 MiB.
    pub(crate) max_bytes: Option<Amount<Size>>,
    /// An Ed25519 key in PEM. Default: one made in the state folder.
    pub(crate) signing_key: Option<PathBuf>,
    /// How long after a sandbox closes its trace is removed. Its receipt stays. Default: never.
    pub(crate) retention: Option<Text<Age>>,
    /// The most that --record keeps for a sandbox, of the web and of packages each. Default: 8 GiB.
    pub(crate) max_recording: Option<Amount<Size>>,
    /// How long after a sandbox closes its recording is removed. Default: when its trace is.
    pub(crate) recording_retention: Option<Text<Age>>,
    /// A collector that takes the events as OTLP logs over HTTP, such as "https://collector.test:4318".
    pub(crate) otlp: Option<Spanned<Text<PostUrl>>>,
    /// The credential that the collector asks for.
    pub(crate) otlp_credential: Option<Spanned<String>>,
}

/// What one sandbox may hold of one broker.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct LimitsTable {
    /// Default: 1024.
    pub(crate) max_connections: Option<NonZeroU32>,
    /// To send a request's head. Default: 20 s.
    pub(crate) header_timeout: Option<Amount<Timeout>>,
    /// The longest pause in a request's body. Default: 60 s.
    pub(crate) body_timeout: Option<Amount<Timeout>>,
    /// With no byte either way. Default: 15 min.
    pub(crate) idle_timeout: Option<Amount<Timeout>>,
    /// How long a redirect may be followed. Default: 60 s.
    pub(crate) redirect_timeout: Option<Amount<Timeout>>,
    /// How long a sandbox outlasts its last word from `outgate lease` or `outgate attach`. Default: 15 s.
    pub(crate) lease_timeout: Option<Amount<Timeout>>,
    /// How long open streams get to finish once `up` is told to stop. Default: 10 s, or none with --sandbox.
    pub(crate) shutdown_grace: Option<Amount<Timeout>>,
}
