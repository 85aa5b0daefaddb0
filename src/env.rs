//! `env`: the variables and files that point clients at the brokers of `up`.

use std::collections::BTreeMap;
use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use outgate_brokers::StagedFile;
use outgate_control::BadInput;
use outgate_fence::OWN_FOLDER;
use outgate_policy::{Ecosystem, Host, Listen, Profile};
use serde_json::json;

use crate::cli::{Env, EnvFormat};
use crate::client_settings::{self, BUNDLE_NAME};
use crate::output::{self, quoted};
use crate::settings::Settings;
use crate::{Answer, opening};

const CARGO_CONFIG_NAME: &str = "cargo-config.toml";
/// cargo reads this from any working folder, since it looks in every parent.
const CARGO_CONFIG_IN_CONTAINER: &str = "/.cargo/config.toml";

struct Setup {
    variables: Vec<(&'static str, String)>,
    /// On the host, and where a container mounts it.
    files: Vec<(PathBuf, String)>,
    /// Only a resolver on port 53 can be named to a client.
    nameserver: Option<IpAddr>,
}

pub(crate) fn run(settings: &Settings, options: &Env) -> Result<Answer> {
    let setup = prepare(settings, options)?;
    if settings.json {
        let files: Vec<_> =
            setup.files.iter().map(|(path, mount)| json!({ "path": path, "mount": mount })).collect();
        let variables: BTreeMap<_, _> = setup.variables.into_iter().collect();
        output::json(&json!({ "variables": variables, "files": files, "nameserver": setup.nameserver }))?;
        return Ok(Answer::Yes);
    }
    let lines = match options.format {
        EnvFormat::Shell => shell(&setup),
        EnvFormat::Docker => docker(&setup),
        EnvFormat::K8s => kubernetes(&setup),
    };
    lines.iter().try_for_each(output::line).map(|()| Answer::Yes)
}

fn prepare(settings: &Settings, options: &Env) -> Result<Setup> {
    let (file, state) = (settings.read_policy()?, settings.create_state()?);
    let (policy, profile) = (&file.policy, file.profile(&options.choice)?);
    if policy.listen.all().any(|address| address.port() == 0) {
        bail!(BadInput("clients need fixed ports; replace each port 0 in [listen]".to_owned()));
    }
    let addresses = opening::advertised(&policy.advertise, &policy.listen);
    let url = |ips: &[IpAddr], listening: &[SocketAddr]| {
        ips.first()
            .zip(listening.first())
            .map(|(ip, address)| format!("http://{}", SocketAddr::new(*ip, address.port())))
            .unwrap_or_default()
    };

    let folder = state.client_files();
    let roots = outgate_control::survey(policy, file.folder(), Vec::new())?.roots;
    let bundle = publish(
        &folder,
        BUNDLE_NAME,
        &(outgate_control::lasting_authority(&state)?.certificate_pem().to_owned() + &roots),
    )?;
    let in_container = format!("{OWN_FOLDER}/{BUNDLE_NAME}");
    let seen_as = if options.format == EnvFormat::Shell {
        bundle.to_string_lossy().into_owned()
    } else {
        in_container.clone()
    };

    let (proxy, direct) = (url(&addresses.fetch, &policy.listen.fetch), no_proxy(profile, &addresses));
    let mut variables = Vec::from(
        ["HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"].map(|name| (name, proxy.clone())),
    );
    variables.extend([("NO_PROXY", direct.clone()), ("no_proxy", direct)]);
    variables
        .extend(client_settings::common(&seen_as, &(url(&addresses.upload, &policy.listen.upload) + "/")));
    let nameserver = addresses
        .dns
        .first()
        .copied()
        .filter(|_| policy.listen.dns.iter().any(|address| address.port() == 53));
    let mut setup = Setup { variables, files: vec![(bundle, in_container)], nameserver };

    // Where registries' names can be steered, clients need no mirror, and their lockfiles stay as they are.
    if nameserver.is_none() || !policy.listen.packages.iter().any(|address| address.port() == 443) {
        add_mirrors(&mut setup, profile, &url(&addresses.packages, &policy.listen.packages), &folder)?;
    }
    Ok(setup)
}

fn no_proxy(profile: &Profile, addresses: &Listen<Vec<IpAddr>>) -> String {
    let registries = profile
        .packages
        .registries
        .iter()
        .flat_map(|registry| registry.hosts())
        .filter_map(Host::name)
        .map(str::to_owned);
    let brokers = addresses.packages.iter().chain(&addresses.upload).map(IpAddr::to_string);
    let own = ["localhost", "127.0.0.1", ".outgate.internal"].map(str::to_owned);
    let names: std::collections::BTreeSet<_> = own.into_iter().chain(brokers).chain(registries).collect();
    Vec::from_iter(names).join(",")
}

fn add_mirrors(setup: &mut Setup, profile: &Profile, broker: &str, folder: &Path) -> Result<()> {
    let mirror = |ecosystem: Ecosystem| {
        let candidates =
            profile.packages.registries.iter().filter(|registry| registry.ecosystem == ecosystem);
        candidates
            .min_by_key(|registry| registry.name != ecosystem.name())
            .map(|registry| format!("{broker}/{}/", registry.name))
    };
    if let Some(mirror) = mirror(Ecosystem::Pypi) {
        let host = broker.trim_start_matches("http://").to_owned();
        setup.variables.extend([("PIP_INDEX_URL", mirror + "simple/"), ("PIP_TRUSTED_HOST", host)]);
    }
    if let Some(mirror) = mirror(Ecosystem::Npm) {
        // Without the last, npm follows the addresses in its lockfile past the mirror.
        setup.variables.extend([
            ("npm_config_registry", mirror.clone()),
            ("pnpm_config_registry", mirror),
            ("npm_config_replace_registry_host", "always".to_owned()),
        ]);
    }
    if let Some(mirror) = mirror(Ecosystem::Cargo) {
        let config = format!(
            "[source.crates-io]\nreplace-with = \"outgate\"\n\n[source.outgate]\nregistry = \"sparse+{mirror}\"\n"
        );
        setup
            .files
            .push((publish(folder, CARGO_CONFIG_NAME, &config)?, CARGO_CONFIG_IN_CONTAINER.to_owned()));
    }
    Ok(())
}

/// Readable by all, since a container's user need not be ours.
fn publish(folder: &Path, name: &str, contents: &str) -> Result<PathBuf> {
    StagedFile::put(folder, name, contents.as_bytes())?;
    fs::set_permissions(folder.join(name), fs::Permissions::from_mode(0o644))?;
    Ok(folder.join(name))
}

fn shell(setup: &Setup) -> Vec<String> {
    let mut lines: Vec<_> =
        setup.variables.iter().map(|(name, value)| format!("export {name}={}", quoted(value))).collect();
    if let Some((path, _)) = setup.files.iter().find(|(path, _)| path.ends_with(CARGO_CONFIG_NAME)) {
        lines.push(format!("export OUTGATE_CARGO_CONFIG={}", quoted(&path.to_string_lossy())));
        lines.push(
            "# cargo takes a mirror only from a file: cargo --config \"$OUTGATE_CARGO_CONFIG\" build"
                .to_owned(),
        );
    }
    lines.extend(
        setup.nameserver.map(|ip| format!("# The sandbox's /etc/resolv.conf should say: nameserver {ip}")),
    );
    lines
}

fn docker(setup: &Setup) -> Vec<String> {
    let variables =
        setup.variables.iter().map(|(name, value)| format!("--env {}", quoted(&format!("{name}={value}"))));
    let mounts = setup
        .files
        .iter()
        .map(|(path, mount)| format!("--volume {}", quoted(&format!("{}:{mount}:ro", path.display()))));
    variables.chain(mounts).chain(setup.nameserver.map(|ip| format!("--dns {ip}"))).collect()
}

/// A JSON string is also a YAML string.
fn kubernetes(setup: &Setup) -> Vec<String> {
    let sources: Vec<_> = setup
        .files
        .iter()
        .map(|(path, _)| format!("--from-file {}", quoted(&path.to_string_lossy())))
        .collect();
    let mut lines = vec![format!("# First: kubectl create configmap outgate-client {}", sources.join(" "))];
    lines.extend(["containers:", "  - name: sandbox", "    env:"].map(str::to_owned));
    lines.extend(
        setup
            .variables
            .iter()
            .map(|(name, value)| format!("      - {{ name: {name}, value: {} }}", json!(value))),
    );
    lines.push("    volumeMounts:".to_owned());
    for (path, mount) in &setup.files {
        let key = path.file_name().unwrap_or_default().display();
        lines.push(format!(
            "      - {{ name: outgate-client, mountPath: {mount}, subPath: {key}, readOnly: true }}"
        ));
    }
    lines.extend(
        ["volumes:", "  - { name: outgate-client, configMap: { name: outgate-client } }"].map(str::to_owned),
    );
    lines.extend(
        setup.nameserver.iter().flat_map(|ip| {
            ["dnsPolicy: None".to_owned(), format!("dnsConfig: {{ nameservers: [\"{ip}\"] }}")]
        }),
    );
    lines
}
