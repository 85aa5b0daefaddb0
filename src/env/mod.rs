//! `env`: the variables and files that point clients at the brokers of `up` or `attach`.

mod formats;

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use outgate_control::BadInput;
use outgate_fence::OWN_FOLDER;
use outgate_launcher::client_settings::{self, APT_CONFIG_NAME, Apt, BUNDLE_NAME};
use outgate_launcher::handover::{self, publish};
use outgate_launcher::settings::{PolicyFile, Settings, read_input};
use outgate_launcher::trust::{self, Roots};
use outgate_launcher::{config, network};
use outgate_link::{BROKERS_VARIABLE, Brokers};
use outgate_pkg_broker::Pins;
use outgate_policy::{Ecosystem, Host, Listen, Profile};
use outgate_trace::sha256_hex;
use serde_json::json;

use crate::cli::{Env, EnvFormat};
use crate::{CommandResult, output};

const CARGO_CONFIG_NAME: &str = "cargo-config.toml";
/// cargo reads this from any working folder, since it looks in every parent.
const CARGO_CONFIG_IN_CONTAINER: &str = "/.cargo/config.toml";

struct Setup {
    variables: Vec<(String, String)>,
    /// On the host, and where a container mounts it.
    files: Vec<(PathBuf, String)>,
    /// Only a resolver on port 53 can be named to a client.
    nameserver: Option<IpAddr>,
    has_no_network: bool,
}

pub(crate) fn run(settings: &Settings, options: &Env) -> Result<CommandResult> {
    let setup =
        if options.attach { prepare_for_attach(settings, options) } else { prepare(settings, options) }?;
    if let Some(folder) = &options.to {
        setup
            .nameserver
            .map(|ip| publish(folder, "resolv.conf", format!("nameserver {ip}\n")))
            .transpose()?;
        return handover::write(
            folder,
            &setup.variables.iter().cloned().chain(setup.cargo_config()).collect(),
        )
        .map(|()| CommandResult::Yes);
    }
    if settings.json {
        let files: Vec<_> =
            setup.files.iter().map(|(path, mount)| json!({ "path": path, "mount": mount })).collect();
        let variables: BTreeMap<_, _> = setup.variables.into_iter().collect();
        output::json(&json!({ "variables": variables, "files": files, "nameserver": setup.nameserver }))?;
        return Ok(CommandResult::Yes);
    }
    let lines = match options.format {
        EnvFormat::Shell => formats::shell(&setup),
        EnvFormat::Docker => formats::docker(&setup),
        EnvFormat::K8s => formats::kubernetes(&setup),
    };
    lines.iter().try_for_each(output::line).map(|()| CommandResult::Yes)
}

impl Setup {
    fn cargo_config(&self) -> Option<(String, String)> {
        let (path, _) = self.files.iter().find(|(path, _)| path.ends_with(CARGO_CONFIG_NAME))?;
        Some(("OUTGATE_CARGO_CONFIG".to_owned(), path.to_string_lossy().into_owned()))
    }
}

/// The files that clients are given, and the paths by which they will see them.
struct Files {
    folder: PathBuf,
    format: EnvFormat,
    written: Vec<(PathBuf, String)>,
}

impl Files {
    fn new(options: &Env, usual: PathBuf) -> Result<Self> {
        Ok(Self {
            folder: options.to.as_ref().map_or(Ok(usual), std::path::absolute)?,
            format: options.format,
            written: Vec::new(),
        })
    }

    fn add(&mut self, name: &str, contents: impl AsRef<[u8]>) -> Result<String> {
        self.add_at(name, &format!("{OWN_FOLDER}/{name}"), contents)
    }

    fn add_at(&mut self, name: &str, mount: &str, contents: impl AsRef<[u8]>) -> Result<String> {
        let path = publish(&self.folder, name, contents)?;
        let seen_as = if self.format == EnvFormat::Shell {
            path.to_string_lossy().into_owned()
        } else {
            mount.to_owned()
        };
        self.written.push((path, mount.to_owned()));
        Ok(seen_as)
    }

    /// Adds Java's, Chromium's and apt's files, and returns their variables.
    ///
    /// `bundle` is as clients see it. `proxy` is the package broker's URL, where it isn't steered to.
    fn add_for_tools(
        &mut self,
        (file, profile): (&PolicyFile, &Profile),
        roots: &Roots,
        bundle: &str,
        proxy: Option<&str>,
    ) -> Result<[(&'static str, String); 2]> {
        let java_store = self.add(trust::JAVA_STORE_NAME, trust::java_store(&roots.all))?;
        self.add(trust::NSS_DATABASE_NAME, trust::nss_database(&roots.own)?)?;
        // The lockfiles may be on another machine than this command.
        let pins = Pins::new(&file.listing(profile, &[]).unwrap_or_default(), &profile.packages);
        let is_private = |folder: &Path| folder.metadata().is_ok_and(|facts| facts.mode() & 0o001 == 0);
        let stays_root = self.format == EnvFormat::Shell && self.folder.ancestors().any(is_private);
        let apt_config =
            self.add(APT_CONFIG_NAME, Apt { bundle, proxy, stays_root }.config(profile, &pins))?;
        Ok(client_settings::for_tools(&java_store, &apt_config))
    }

    fn with(self, variables: Vec<(&str, String)>, nameserver: Option<IpAddr>) -> Setup {
        let variables = variables.into_iter().map(|(name, value)| (name.to_owned(), value)).collect();
        Setup { variables, files: self.written, nameserver, has_no_network: false }
    }
}

fn prepare_for_attach(settings: &Settings, options: &Env) -> Result<Setup> {
    let file = settings.read_policy()?;
    let state = settings.create_state()?;
    let profile = file.profile(&options.choice)?;
    let roots = Roots::read(&file, &state)?;
    let mut files = Files::new(options, state.client_files().join("attach"))?;
    let bundle = files.add(BUNDLE_NAME, &roots.all)?;
    let mut variables = client_settings::when_steered(&bundle, profile, network::ATTACHED_RESOLVER);
    variables.extend(files.add_for_tools((&file, profile), &roots, &bundle, None)?);
    // Docker takes no --dns for some networks, and a file works with every runtime.
    let is_docker = options.format == EnvFormat::Docker;
    if is_docker {
        files.add_at("resolv.conf", "/etc/resolv.conf", network::resolv_conf(network::ATTACHED_RESOLVER))?;
    }
    Ok(Setup {
        has_no_network: true,
        ..files.with(variables, (!is_docker).then_some(network::ATTACHED_RESOLVER.into()))
    })
}

fn prepare(settings: &Settings, options: &Env) -> Result<Setup> {
    let file = settings.read_policy()?;
    let state = settings.create_state()?;
    let policy = &file.policy;
    let profile = file.profile(&options.choice)?;
    if policy.listen.all().any(|address| address.port() == 0) {
        bail!(BadInput("clients need fixed ports; replace each port 0 in [listen]".to_owned()));
    }
    let addresses = config::advertised(&policy.advertise, &policy.listen);
    let first = |ips: &[IpAddr], listening: &[SocketAddr]| {
        Some(SocketAddr::new(*ips.first()?, listening.first()?.port()))
    };
    let brokers = Brokers {
        dns: first(&addresses.dns, &policy.listen.dns),
        fetch: first(&addresses.fetch, &policy.listen.fetch),
        packages: first(&addresses.packages, &policy.listen.packages),
        upload: first(&addresses.upload, &policy.listen.upload),
        login: None,
    };
    let url =
        |address: Option<SocketAddr>| address.map(|address| format!("http://{address}")).unwrap_or_default();

    let token = options.token_file.as_deref().map(read_token).transpose()?;
    let folder = token
        .as_ref()
        .map_or(state.client_files(), |token| state.client_files_for(&sha256_hex(token.as_bytes())));
    let logged_in = |url: &str, token: Option<&String>| {
        token.map_or(url.to_owned(), |token| url.replacen("://", &format!("://sandbox:{token}@"), 1))
    };
    let mut files = Files::new(options, folder)?;
    let roots = Roots::read(&file, &state)?;
    let seen_as = files.add(BUNDLE_NAME, &roots.all)?;

    let nameserver = addresses
        .dns
        .first()
        .copied()
        .filter(|_| token.is_none() && policy.listen.dns.iter().any(|address| address.port() == 53));
    // Where registries' names can be steered, clients need no mirror, and their lockfiles stay as they are.
    let is_steered =
        nameserver.is_some() && policy.listen.packages.iter().any(|address| address.port() == 443);
    // A sandbox with a token may be anywhere, so it gets the TLS port where there is one.
    let tls = policy.tls_listeners.as_ref().filter(|_| token.is_some() || policy.token_file.is_some());
    let tls_urls = tls
        .map(|tls| {
            tls.addresses.map(|address| address.map(|at| format!("https://{}:{}", tls.name, at.port())))
        })
        .unwrap_or_default();
    let proxy = tls_urls.fetch.unwrap_or_else(|| url(brokers.fetch));
    let broker = tls_urls.packages.unwrap_or_else(|| url(brokers.packages));
    let proxy = logged_in(&proxy, token.clone().or(file.token()?).as_ref());
    let mirror_root = token.as_ref().map_or(broker.clone(), |token| format!("{broker}/{token}"));

    let mut variables = Vec::from(
        ["HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"].map(|name| (name, proxy.clone())),
    );
    variables.extend(
        ["NO_PROXY", "no_proxy"].map(|name| (name, no_proxy(profile, &addresses, tls.map(|tls| &tls.name)))),
    );
    let sink = tls_urls.upload.unwrap_or_else(|| url(brokers.upload));
    variables.extend(client_settings::common(&seen_as, &format!("{}/", logged_in(&sink, token.as_ref()))));
    variables.extend(profile.upload_variables(&sink, token.as_deref()));
    variables.extend(profile.package_variables(&mirror_root));
    variables.extend(profile.placeholders());
    variables.push((BROKERS_VARIABLE, brokers.to_string()));
    if proxy.starts_with("https:") {
        // curl has no variable for the CA of a proxy.
        let config = files.add(".curlrc", format!("proxy-cacert = {seen_as:?}\n"))?;
        variables.push(("CURL_HOME", config.trim_end_matches("/.curlrc").to_owned()));
        variables.push(("GIT_PROXY_SSL_CAINFO", seen_as.clone()));
    }
    // Node's own fetch reads the proxy variables only with this.
    variables.push(("NODE_USE_ENV_PROXY", "1".to_owned()));
    variables.extend(files.add_for_tools(
        (&file, profile),
        &roots,
        &seen_as,
        Some(&logged_in(&broker, token.as_ref())),
    )?);
    if !is_steered {
        variables.extend(mirrors(profile, &mirror_root));
        if let Some(mirror) = mirror(profile, &mirror_root, Ecosystem::Cargo) {
            let config = format!(
                "[source.crates-io]\nreplace-with = \"outgate\"\n\n[source.outgate]\nregistry = \"sparse+{mirror}\"\n"
            );
            files.add_at(CARGO_CONFIG_NAME, CARGO_CONFIG_IN_CONTAINER, config)?;
        }
    }
    Ok(files.with(variables, nameserver))
}

fn read_token(path: &Path) -> Result<String> {
    let bad = |why: &dyn std::fmt::Display| {
        BadInput(format!(
            "--token-file {}: {why}; give it the token that `sandbox open` printed",
            path.display()
        ))
    };
    let text = read_input("--token-file", path)?;
    let mut words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    Ok(words.rfind(|word| outgate_link::is_token(word)).ok_or_else(|| bad(&"it holds no token"))?.to_owned())
}

/// apt's archives are left out, since apt has the package broker as their proxy.
fn no_proxy(profile: &Profile, addresses: &Listen<Vec<IpAddr>>, tls_name: Option<&Host>) -> String {
    let registries = profile
        .packages
        .registries
        .iter()
        .filter(|registry| registry.ecosystem != Ecosystem::Apt)
        .flat_map(|registry| registry.hosts())
        .filter_map(Host::name)
        .map(str::to_owned);
    let brokers = addresses
        .packages
        .iter()
        .chain(&addresses.upload)
        .map(IpAddr::to_string)
        .chain(tls_name.map(Host::to_string));
    let own = ["localhost", "127.0.0.1", ".outgate.internal"].map(str::to_owned);
    let names: std::collections::BTreeSet<_> = own.into_iter().chain(brokers).chain(registries).collect();
    Vec::from_iter(names).join(",")
}

fn mirror(profile: &Profile, broker: &str, ecosystem: Ecosystem) -> Option<String> {
    profile
        .packages
        .registries_of(ecosystem)
        .min_by_key(|registry| registry.name != ecosystem.name())
        .map(|registry| format!("{broker}/{}/", registry.name))
}

fn mirrors(profile: &Profile, broker: &str) -> Vec<(&'static str, String)> {
    let authority = broker.split('/').nth(2).unwrap_or_default();
    let mut variables = Vec::new();
    if let Some(mirror) = mirror(profile, broker, Ecosystem::Pypi) {
        variables.push(("PIP_INDEX_URL", mirror + "simple/"));
        // For an https mirror, this would turn the check of its certificate off.
        variables.extend(broker.starts_with("http:").then(|| ("PIP_TRUSTED_HOST", authority.to_owned())));
    }
    if let Some(mirror) = mirror(profile, broker, Ecosystem::Npm) {
        variables.extend(
            ["npm_config_registry", "pnpm_config_registry", "YARN_NPM_REGISTRY_SERVER"]
                .map(|name| (name, mirror.clone())),
        );
        variables.extend([
            // Without this, npm follows the addresses in its lockfile past the mirror.
            ("npm_config_replace_registry_host", "always".to_owned()),
            (
                "YARN_UNSAFE_HTTP_WHITELIST",
                authority.rsplit_once(':').map_or(authority, |(host, _)| host).to_owned(),
            ),
        ]);
    }
    variables
}
