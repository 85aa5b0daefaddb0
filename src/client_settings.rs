//! The variables that `run` sets and `env` prints, whichever way the brokers are reached.

/// Each client has its own way to be told whom to trust.
const TRUST: [&str; 13] = [
    "SSL_CERT_FILE",
    "CURL_CA_BUNDLE",
    "REQUESTS_CA_BUNDLE",
    "PIP_CERT",
    "CARGO_HTTP_CAINFO",
    "GIT_SSL_CAINFO",
    "npm_config_cafile",
    "NODE_EXTRA_CA_CERTS",
    "YARN_CAFILE",
    "AWS_CA_BUNDLE",
    "DENO_CERT",
    "NIX_SSL_CERT_FILE",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
];

/// No byte of a package is served until all of it has matched, which for a large one takes longer
/// than these clients wait by default.
const PATIENCE: [(&str, &str); 3] =
    [("PIP_DEFAULT_TIMEOUT", "600"), ("CARGO_HTTP_TIMEOUT", "600"), ("UV_HTTP_TIMEOUT", "600")];

pub(crate) const BUNDLE_NAME: &str = "ca-bundle.pem";

/// `bundle` is the path of the trusted roots as the client sees it.
pub(crate) fn common(bundle: &str, upload_url: &str) -> Vec<(&'static str, String)> {
    let fixed = PATIENCE.into_iter().chain([("OUTGATE_UPLOAD_URL", upload_url)]);
    TRUST
        .into_iter()
        .map(|name| (name, bundle))
        .chain(fixed)
        .map(|(name, value)| (name, value.to_owned()))
        .collect()
}
