//! The variables with which a sandbox's clients find what its profile gives them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::{Ecosystem, FILES_MIRROR, PACKAGES_NAME, Profile, Registry, UPLOAD_NAME};

/// The name and the public key of the checksum database in which the package broker lists pinned Go toolchains.
pub const GO_CHECKSUM_DATABASE: &str =
    "outgate.internal+bc877b70+Aa7XZ8Hk0aSyBvJDzG0CsIU2aH7Ejq9kUGskotaLs1XI";

impl Profile {
    /// All of them, for a sandbox whose resolver steers the brokers' names.
    pub fn steered_variables(&self) -> Vec<(&str, String)> {
        let mut variables = self.upload_variables(&format!("http://{UPLOAD_NAME}"), None);
        variables.extend(self.package_variables(&format!("http://{PACKAGES_NAME}")));
        variables.extend(self.placeholders());
        variables
    }

    /// Those for S3 clients. `broker` is the upload broker's URL, with no final slash.
    ///
    /// It checks no signature, but clients need a key to sign with, and would otherwise ask
    /// a cloud's metadata service for one.
    pub fn upload_variables(&self, broker: &str, token: Option<&str>) -> Vec<(&'static str, String)> {
        let Some(uploads) = &self.upload else { return Vec::new() };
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
        let is_a_placeholder = |name: &str| self.placeholders().any(|(known, _)| known == name);
        let aws = aws.into_iter().filter(|(name, _)| uploads.sets_aws_variables && !is_a_placeholder(name));
        rclone.into_iter().chain(aws).map(|(name, value)| (name, value.to_owned())).collect()
    }

    /// Those for Go, for corepack and for single files. `broker` is the package broker's URL, with no final slash.
    pub fn package_variables(&self, broker: &str) -> Vec<(&'static str, String)> {
        let mut variables = Vec::new();
        let mut proxies: Vec<_> = self.packages.registries_of(Ecosystem::Go).collect();
        if !proxies.is_empty() {
            // A private module's name then needn't go to a public proxy first.
            proxies.sort_by_key(|registry| registry.credential.is_none());
            let urls: Vec<_> = proxies.iter().map(|registry| format!("{broker}/{}", registry.name)).collect();
            // go still checks go.sum. The broker does the checking of new modules.
            // It looks up only toolchains then, which it won't run without a checksum database's word.
            variables.push(("GOPROXY", urls.join(",")));
            variables.extend([("GOSUMDB", GO_CHECKSUM_DATABASE.to_owned()), ("GONOSUMDB", "*".to_owned())]);
            variables.extend(go_direct_modules(&proxies).map(|patterns| ("GONOPROXY", patterns)));
        }
        let of_npm =
            self.packages.registries_of(Ecosystem::Npm).min_by_key(|registry| registry.name != "npm");
        if let Some(registry) = of_npm {
            // corepack then takes every package manager as an npm package. Its pin stands for the registry's signature.
            variables.push(("COREPACK_NPM_REGISTRY", format!("{broker}/{}", registry.name)));
            variables.push(("COREPACK_INTEGRITY_KEYS", "0".to_owned()));
        }
        if !self.packages.files.is_empty() {
            variables.push(("OUTGATE_FILES_URL", format!("{broker}/{FILES_MIRROR}/")));
        }
        variables
    }

    /// Each credential's variable and placeholder. A project's settings, or an SDK, may insist on a key in these variables.
    pub fn placeholders(&self) -> impl Iterator<Item = (&str, String)> {
        let credentials = self.fetch_credentials().chain(self.registry_credentials());
        let mut by_name = BTreeMap::new();
        for credential in credentials {
            // AWS's clients send nothing until they have found keys to sign with.
            if let Some(keys) = credential.aws() {
                by_name.insert("AWS_ACCESS_KEY_ID", keys.access_key.placeholder.clone());
                by_name.insert("AWS_SECRET_ACCESS_KEY", keys.secret_key.placeholder.clone());
            }
            for known in credential.held_by_sender() {
                by_name.extend(known.sandbox_env.as_deref().map(|name| (name, known.placeholder.clone())));
            }
        }
        by_name.into_iter()
    }
}

/// The value of `GONOPROXY`: the modules that go fetches from their repositories, since no proxy may be asked for them.
/// With `None`, the user's own `GOPRIVATE` decides.
fn go_direct_modules(proxies: &[&Arc<Registry>]) -> Option<String> {
    let patterns = proxies.iter().flat_map(|registry| &registry.exclude);
    let everywhere = patterns.filter(|pattern| proxies.iter().all(|registry| registry.excludes(pattern)));
    let direct: BTreeSet<_> = everywhere.map(String::as_str).collect();
    if !direct.is_empty() {
        return Some(Vec::from_iter(direct).join(","));
    }
    // A private name can go to any proxy here without being published.
    proxies.iter().all(|registry| registry.may_learn_private_names()).then(|| "none".to_owned())
}
