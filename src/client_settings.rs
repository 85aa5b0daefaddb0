//! The variables that `run` sets and `env` prints, whichever way the brokers are reached.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use outgate_pkg_broker::Pins;
use outgate_policy::{Ecosystem, FILES_MIRROR, PACKAGES_NAME, Profile, UPLOAD_NAME};

/// Each client has its own way to be told whom to trust. yarn 1 takes npm's, and must: yarn berry
/// stops at any `YARN_` variable that it doesn't know.
const TRUST: [&str; 12] = [
    "SSL_CERT_FILE",
    "CURL_CA_BUNDLE",
    "REQUESTS_CA_BUNDLE",
    "PIP_CERT",
    "CARGO_HTTP_CAINFO",
    "GIT_SSL_CAINFO",
    "npm_config_cafile",
    "NODE_EXTRA_CA_CERTS",
    "AWS_CA_BUNDLE",
    "DENO_CERT",
    "NIX_SSL_CERT_FILE",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
];

/// No byte of a package is served until all of it has matched, which for a large one takes longer
/// than these clients wait by default.
const PATIENCE: [&str; 4] =
    ["PIP_DEFAULT_TIMEOUT", "CARGO_HTTP_TIMEOUT", "UV_HTTP_TIMEOUT", "POETRY_REQUESTS_TIMEOUT"];
const PATIENCE_SECONDS: &str = "600";

/// A look for a newer client would spend one of the sandbox's names.
const NO_UPDATE_CHECKS: [(&str, &str); 2] =
    [("PIP_DISABLE_PIP_VERSION_CHECK", "1"), ("npm_config_update_notifier", "false")];

pub(crate) const APT_CONFIG_NAME: &str = "apt.conf";
pub(crate) const BUNDLE_NAME: &str = "ca-bundle.pem";

/// For a sandbox that has the brokers at loopback addresses, as under `run` and `attach`.
pub(crate) fn when_steered<'a>(
    bundle: &str,
    profile: &'a Profile,
    resolver: Ipv4Addr,
) -> Vec<(&'a str, String)> {
    let mut variables = common(bundle, &format!("http://{UPLOAD_NAME}/"));
    variables.extend(for_uploads(profile, &format!("http://{UPLOAD_NAME}"), None));
    variables.extend(for_packages(profile, &format!("http://{PACKAGES_NAME}")));
    variables.extend(placeholders(profile));
    variables.push((outgate_fixtures::BROKERS_VARIABLE, crate::network::brokers(resolver).to_string()));
    variables
}

/// `bundle` is the path of the trusted roots as the client sees it.
pub(crate) fn common(bundle: &str, upload_url: &str) -> Vec<(&'static str, String)> {
    let fixed = PATIENCE
        .into_iter()
        .map(|name| (name, PATIENCE_SECONDS))
        .chain(NO_UPDATE_CHECKS)
        .chain([("OUTGATE_UPLOAD_URL", upload_url)]);
    TRUST
        .into_iter()
        .map(|name| (name, bundle))
        .chain(fixed)
        .map(|(name, value)| (name, value.to_owned()))
        .collect()
}

/// `broker` is the upload broker's URL, with no final slash. It checks no signature, but clients need
/// a key to sign with, and would otherwise ask a cloud's metadata service for one.
pub(crate) fn for_uploads(
    profile: &Profile,
    broker: &str,
    token: Option<&str>,
) -> Vec<(&'static str, String)> {
    let Some(uploads) = &profile.upload else { return Vec::new() };
    let rclone = [
        ("RCLONE_CONFIG_OUTGATE_TYPE", "s3"),
        ("RCLONE_CONFIG_OUTGATE_PROVIDER", "Other"),
        ("RCLONE_CONFIG_OUTGATE_ENDPOINT", broker),
        ("RCLONE_CONFIG_OUTGATE_ACCESS_KEY_ID", token.unwrap_or("outgate")),
        ("RCLONE_CONFIG_OUTGATE_SECRET_ACCESS_KEY", "outgate"),
    ];
    let aws = [
        ("AWS_ENDPOINT_URL_S3", broker),
        ("AWS_ACCESS_KEY_ID", token.unwrap_or("outgate")),
        ("AWS_SECRET_ACCESS_KEY", "outgate"),
        ("AWS_REGION", "us-east-1"),
        ("AWS_DEFAULT_REGION", "us-east-1"),
        ("AWS_EC2_METADATA_DISABLED", "true"),
    ];
    let is_a_placeholder = |name: &str| placeholders(profile).any(|(known, _)| known == name);
    let aws = aws.into_iter().filter(|(name, _)| uploads.sets_aws_variables && !is_a_placeholder(name));
    rclone.into_iter().chain(aws).map(|(name, value)| (name, value.to_owned())).collect()
}

/// `broker` is the package broker's URL, with no final slash.
pub(crate) fn for_packages<'a>(profile: &'a Profile, broker: &str) -> Vec<(&'a str, String)> {
    let mut variables = Vec::new();
    let mut proxies: Vec<_> = profile.packages.registries_of(Ecosystem::Go).collect();
    if !proxies.is_empty() {
        // A private module's name then needn't go to a public proxy first.
        proxies.sort_by_key(|registry| registry.credential.is_none());
        let proxies: Vec<_> = proxies.iter().map(|registry| format!("{broker}/{}", registry.name)).collect();
        // go still checks go.sum. The broker does the checking of new modules.
        variables.extend([
            ("GOPROXY", proxies.join(",")),
            ("GONOPROXY", "none".to_owned()),
            ("GOSUMDB", "off".to_owned()),
        ]);
    }
    if !profile.packages.files.is_empty() {
        variables.push(("OUTGATE_FILES_URL", format!("{broker}/{FILES_MIRROR}/")));
    }
    variables
}

/// A project's settings, or an SDK, may insist on a key in these variables.
pub(crate) fn placeholders(profile: &Profile) -> impl Iterator<Item = (&str, String)> {
    let credentials = profile.fetch_credentials().chain(profile.registry_credentials());
    let by_name: BTreeMap<_, _> = credentials
        .filter_map(|known| Some((known.sandbox_env.as_deref()?, known.placeholder.clone())))
        .collect();
    by_name.into_iter()
}

/// For `APT_CONFIG`, if the profile has an archive. `proxy` is the package broker's URL, and is
/// `None` under `run`, where the archives' names are steered to it.
pub(crate) fn apt(profile: &Profile, pins: &Pins, proxy: Option<&str>) -> Option<String> {
    let archives: Vec<_> = profile.packages.registries_of(Ecosystem::Apt).collect();
    // Each SRV look-up would show as a refused name.
    let mut lines = vec!["Acquire::EnableSrvRecords \"false\";\n".to_owned()];
    // Under `run` there is only one user, so apt has no other to become.
    lines.extend(proxy.is_none().then(|| "APT::Sandbox::User \"root\";\n".to_owned()));
    for scheme in ["http", "https"] {
        lines.push(format!("Acquire::{scheme}::Timeout \"{PATIENCE_SECONDS}\";\n"));
        let hosts = archives.iter().flat_map(|archive| archive.hosts());
        lines
            .extend(hosts.map(|host| {
                format!("Acquire::{scheme}::Proxy::{host} \"{}\";\n", proxy.unwrap_or("DIRECT"))
            }));
    }
    // A frozen archive outlives the date that it was signed for.
    lines.extend(pins.freeze_apt().then(|| "Acquire::Check-Valid-Until \"false\";\n".to_owned()));
    (!archives.is_empty()).then(|| lines.concat())
}
