//! The variables that `run` sets and `env` prints, whichever way the brokers are reached.

use std::net::Ipv4Addr;

use anyhow::{Result, anyhow};
use outgate_pkg_broker::Pins;
use outgate_policy::{Ecosystem, Policy, Profile, UPLOAD_NAME};

use crate::trust;

/// Each client has its own way to be told whom to trust. yarn 1 takes npm's, and must: yarn berry
/// stops at any `YARN_` variable that it doesn't know.
const TRUST: [&str; 14] = [
    "SSL_CERT_FILE",
    "CURL_CA_BUNDLE",
    "REQUESTS_CA_BUNDLE",
    "PIP_CERT",
    "CARGO_HTTP_CAINFO",
    "GIT_SSL_CAINFO",
    "npm_config_cafile",
    "NODE_EXTRA_CA_CERTS",
    "AWS_CA_BUNDLE",
    "CONDA_SSL_VERIFY",
    "MAMBA_SSL_VERIFY",
    "DENO_CERT",
    "NIX_SSL_CERT_FILE",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
];

/// No byte of a package is served until all of it has matched, which for a large one takes longer
/// than these clients wait by default.
const TIMEOUT: [&str; 4] =
    ["PIP_DEFAULT_TIMEOUT", "CARGO_HTTP_TIMEOUT", "UV_HTTP_TIMEOUT", "POETRY_REQUESTS_TIMEOUT"];
const TIMEOUT_SECONDS: &str = "600";

/// A look for a newer client would spend one of the sandbox's names.
const NO_UPDATE_CHECKS: [(&str, &str); 3] = [
    ("PDM_CHECK_UPDATE", "false"),
    ("PIP_DISABLE_PIP_VERSION_CHECK", "1"),
    ("npm_config_update_notifier", "false"),
];

pub const APT_CONFIG_NAME: &str = "apt.conf";
pub const BUNDLE_NAME: &str = "ca-bundle.pem";

/// For a sandbox that has the brokers at loopback addresses, as under `run` and `attach`.
pub fn when_steered<'a>(bundle: &str, profile: &'a Profile, resolver: Ipv4Addr) -> Vec<(&'a str, String)> {
    let mut variables = common(bundle, &format!("http://{UPLOAD_NAME}/"));
    variables.extend(profile.steered_variables());
    variables.push((outgate_link::BROKERS_VARIABLE, crate::network::brokers(resolver).to_string()));
    variables
}

/// `bundle` is the path of the trusted roots as the client sees it.
pub fn common(bundle: &str, upload_url: &str) -> Vec<(&'static str, String)> {
    let fixed = TIMEOUT
        .into_iter()
        .map(|name| (name, TIMEOUT_SECONDS))
        .chain(NO_UPDATE_CHECKS)
        .chain([("OUTGATE_UPLOAD_URL", upload_url)]);
    TRUST
        .into_iter()
        .map(|name| (name, bundle))
        .chain(fixed)
        .map(|(name, value)| (name, value.to_owned()))
        .collect()
}

/// The variables that name the Java trust store and apt's settings.
pub fn for_tools(java_store: &str, apt_config: &str) -> [(&'static str, String); 2] {
    [(trust::JAVA_VARIABLE, trust::java_option(java_store)), ("APT_CONFIG", apt_config.to_owned())]
}

/// What goes into the file that `APT_CONFIG` names.
pub struct Apt<'a> {
    /// The path of the trusted roots, as apt sees it. It reads no variable for them.
    pub bundle: &'a str,
    /// The package broker's URL. `None` where the archives' names are steered to it.
    pub proxy: Option<&'a str>,
    /// Whether apt must not download as its own user, who doesn't exist or can't read the roots.
    pub stays_root: bool,
}

impl Apt<'_> {
    pub fn config(&self, profile: &Profile, pins: &Pins) -> String {
        let mut lines = vec![
            // Each SRV look-up would show as a refused name.
            "Acquire::EnableSrvRecords \"false\";\n".to_owned(),
            format!("Acquire::https::CaInfo \"{}\";\n", self.bundle),
        ];
        lines.extend(self.stays_root.then(|| "APT::Sandbox::User \"root\";\n".to_owned()));
        let proxy = self.proxy.unwrap_or("DIRECT");
        for scheme in ["http", "https"] {
            lines.push(format!("Acquire::{scheme}::Timeout \"{TIMEOUT_SECONDS}\";\n"));
            let hosts = profile.packages.registries_of(Ecosystem::Apt).flat_map(|archive| archive.hosts());
            lines.extend(hosts.map(|host| format!("Acquire::{scheme}::Proxy::{host} \"{proxy}\";\n")));
        }
        // A frozen archive outlives the date that it was signed for.
        lines.extend(pins.freeze_apt().then(|| "Acquire::Check-Valid-Until \"false\";\n".to_owned()));
        lines.concat()
    }
}

/// The names and contents of the files that [`for_steered_files`] points at, for a container
/// that will have them in `folder`.
pub fn steered_files(
    folder: &str,
    roots: &str,
    profile: &Profile,
    pins: &Pins,
) -> [(&'static str, Vec<u8>); 3] {
    let apt = Apt { bundle: &format!("{folder}/{BUNDLE_NAME}"), proxy: None, stays_root: false };
    [
        (BUNDLE_NAME, roots.into()),
        (trust::JAVA_STORE_NAME, trust::java_store(roots)),
        (APT_CONFIG_NAME, apt.config(profile, pins).into()),
    ]
}

/// The variables that name those files, and the others that are the same under every profile.
pub fn for_steered_files(folder: &str) -> Vec<(&'static str, String)> {
    let path = |name: &str| format!("{folder}/{name}");
    let mut variables = common(&path(BUNDLE_NAME), &format!("http://{UPLOAD_NAME}/"));
    variables.extend(for_tools(&path(trust::JAVA_STORE_NAME), &path(APT_CONFIG_NAME)));
    variables
}

/// The policy to assume where the real one is out of reach: it allows only uploads.
pub fn plain_policy() -> Result<Policy> {
    Policy::parse("version = 1\n[upload]").map_err(|error| anyhow!(error.message))
}
