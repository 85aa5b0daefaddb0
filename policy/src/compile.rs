//! Checks a policy file and fills in its defaults.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use outgate_secrets::Detector;

use crate::Credential;
use crate::detector::gitleaks_rules;
use crate::fetch::TripwiresTable;
use crate::file::{self, Amount, File, OneOrMany, ProfileTable, Spanned, Text};
use crate::model::*;
use crate::{Diagnostic, Host, ReleaseDestination, Size};

const FORMAT_VERSION: i64 = 1;

impl Policy {
    /// `text` comes from [`crate::decode_text`].
    pub fn parse(text: &str) -> Result<Self, Diagnostic> {
        check_version(text)?;
        let mut file: File = toml::from_str(text).map_err(|error| diagnose(&error, text))?;
        let (planted_values, mut rules): (Vec<_>, Vec<_>) = file.tripwires.take_values()?.into_iter().unzip();
        let texts = file.included_files.into_iter().map(|file| (file.path, file.text)).collect();
        let (gitleaks_rules, gitleaks) = gitleaks_rules(std::mem::take(&mut file.scan.gitleaks), &texts)?;
        let (scan, patterns) = crate::uploads::scan(file.scan)?;
        rules.extend(patterns.into_iter().chain(gitleaks_rules));
        let credentials = crate::credential::compile(file.credentials)?;
        let mut compiler = Compiler {
            credentials,
            warnings: Vec::new(),
            top: None,
            release_destinations: Vec::new(),
            tripwires: file.tripwires,
        };
        let artifacts = crate::uploads::artifacts(file.artifacts, &compiler)?;
        compiler.release_destinations.clone_from(&artifacts.release_destinations);

        let top =
            ProfileTable { fetch: file.fetch, dns: file.dns, packages: file.packages, upload: file.upload };
        let mut profiles =
            BTreeMap::from([(DEFAULT_PROFILE.to_owned(), compiler.profile(DEFAULT_PROFILE, top)?)]);
        for (name, table) in file.profiles {
            check_name(&name, "profile")?;
            if name.get_ref() == DEFAULT_PROFILE {
                let fix = "move these tables to the top level, or pick another name";
                return Err(Diagnostic::error(
                    name.span(),
                    "the top level is the profile named `default`",
                    fix,
                ));
            }
            profiles.insert(name.get_ref().clone(), compiler.profile(name.get_ref(), table)?);
        }

        let mut listening = file.listen;
        let tcp_addresses = tcp_addresses(std::mem::take(&mut listening.hosts), &profiles)?;
        let token_file = listening.token_file.take();
        let other_users = std::mem::take(&mut listening.users);
        let tls_listeners = listening.tls.take().map(tls_listeners).transpose()?;
        let (listen, advertise) = listen(listening)?;
        let timeout = |value: Option<Amount<file::Timeout>>, seconds| {
            value.map_or(Duration::from_secs(seconds), |v| v.0.0)
        };
        Ok(Self {
            digest: hex::encode(aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, text.as_bytes())),
            profiles,
            api: crate::control::api(file.api, &listen)?,
            approvals: crate::control::approvals(file.approvals, &compiler)?,
            collector: crate::control::recipient(file.trace.otlp, file.trace.otlp_credential, &compiler)?,
            trace_retention: file.trace.retention.map(|retention| retention.0.0),
            max_recording: size(file.trace.max_recording, Size::mib(8 << 10)),
            recording_retention: file.trace.recording_retention.map(|retention| retention.0.0),
            shutdown_grace: file.limits.shutdown_grace.map(|grace| grace.0.0),
            run: crate::run::compile(file.run)?,
            listen,
            advertise,
            tcp_addresses,
            token_file,
            tls_listeners,
            other_users,
            upstream: crate::upstream::compile(file.upstream, &compiler)?,
            scan,
            detector: Detector::with(rules),
            planted_values,
            gitleaks,
            artifacts,
            credentials: compiler.credentials,
            limits: Limits {
                max_connections: file.limits.max_connections.map_or(1024, Into::into),
                header_timeout: timeout(file.limits.header_timeout, 20),
                body_timeout: timeout(file.limits.body_timeout, 60),
                idle_timeout: timeout(file.limits.idle_timeout, 15 * 60),
                redirect_timeout: timeout(file.limits.redirect_timeout, 60),
                lease_timeout: timeout(file.limits.lease_timeout, 15),
            },
            max_trace_bytes: size(file.trace.max_bytes, Size::mib(256)),
            signing_key: file.trace.signing_key,
            warnings: compiler.warnings,
        })
    }
}

/// Read before the rest, so that a newer file is named as such and not by its first new key.
fn check_version(text: &str) -> Result<(), Diagnostic> {
    let file: file::VersionOnly =
        toml::from_str(text).map_err(|error| Diagnostic::from_toml(&error, text))?;
    let Some(version) = file.version else {
        let fix = "put `version = 1` on the first line, above every table";
        return Err(Diagnostic::error(0..0, "the policy has no `version`", fix));
    };
    match version.get_ref().as_integer() {
        Some(FORMAT_VERSION) => Ok(()),
        Some(newer) if newer > FORMAT_VERSION => Err(Diagnostic::error(
            version.span(),
            format!("this Outgate reads policy version {FORMAT_VERSION}, not {newer}"),
            "upgrade Outgate, or write `version = 1`",
        )),
        _ => Err(Diagnostic::error(
            version.span(),
            "this is not a policy version",
            "write `version = 1`, with no quotes",
        )),
    }
}

pub(crate) struct Compiler {
    pub(crate) credentials: Vec<Credential>,
    pub(crate) release_destinations: Vec<ReleaseDestination>,
    /// Until the top level takes them among its denies.
    pub(crate) tripwires: TripwiresTable,
    pub(crate) warnings: Vec<Diagnostic>,
    /// The top-level profile, once compiled. Its denies hold in every other.
    top: Option<Arc<Profile>>,
}

impl Compiler {
    fn profile(&mut self, name: &str, table: ProfileTable) -> Result<Arc<Profile>, Diagnostic> {
        let top = self.top.clone();
        let top = top.as_deref();
        let prefix = if top.is_some() { format!("profiles.{name}.") } else { String::new() };
        let ProfileTable { mut fetch, dns, packages, upload } = table;

        let packages = crate::packages::compile(
            self,
            &format!("{prefix}packages"),
            packages,
            top.map(|top| &top.packages),
        )?;
        let max_bytes_out =
            size(fetch.max_bytes_out.take(), top.map_or(Size::mib(256), |top| top.max_bytes_out));
        let inspects_by_default = fetch.inspect.unwrap_or(top.is_none_or(|top| top.inspects_by_default));
        let may_allow = match fetch.may_allow.take() {
            Some(hosts) => hosts.into_iter().map(|host| host.0.0).collect(),
            None => top.map(|top| top.may_allow.clone()).unwrap_or_default(),
        };
        let unknown_hosts = fetch.unknown.unwrap_or_default();
        let (rules, denies) = crate::fetch::compile(
            self,
            &format!("{prefix}fetch"),
            fetch,
            top.map(|top| &top.denies),
            inspects_by_default,
            &packages,
        )?;
        let search_suffixes = match (dns.search, top) {
            (Some(suffixes), _) => suffixes.into_iter().map(|suffix| suffix.0).collect(),
            (None, Some(top)) => top.search_suffixes.clone(),
            (None, None) => Host::parse("cluster.local").into_iter().collect(),
        };
        let profile = Profile {
            name: name.to_owned(),
            allow: by_host(&rules),
            redirects: by_redirect(&rules),
            may_allow,
            unknown_hosts,
            asking_rule: None,
            task_hosts: None,
            withheld_registries: Vec::new(),
            has_task_rules: false,
            denies,
            rules,
            inspects_by_default,
            max_bytes_out,
            resolves: dns
                .mode
                .map_or(top.is_some_and(|top| top.resolves), |mode| mode == file::DnsMode::Resolve),
            max_names: dns.max_names.or(top.and_then(|top| top.max_names)),
            max_dns_bytes_out: size(
                dns.max_bytes_out,
                top.map_or(Size::mib(16), |top| top.max_dns_bytes_out),
            ),
            search_suffixes,
            packages,
            upload: upload.map(|table| crate::uploads::uploads(table, self).map(Arc::new)).transpose()?,
        };
        let profile = Arc::new(profile.with_rule_for_unknown());
        self.top.get_or_insert_with(|| profile.clone());
        Ok(profile)
    }

    /// A credential that is sent in a header, as everything but a fetch rule needs.
    pub(crate) fn credential(&self, name: &Spanned<String>) -> Result<&Credential, Diagnostic> {
        let credential = crate::credential::find(&self.credentials, name)?;
        if credential.query.is_none() && credential.aws().is_none() {
            return Ok(credential);
        }
        let message = "only a fetch rule can use a credential that has `query` or `aws`";
        Err(Diagnostic::error(name.span(), message, "name one that goes in a header"))
    }
}

pub(crate) fn size(value: Option<Amount<Size>>, default: Size) -> Size {
    value.map_or(default, |size| size.0)
}

pub(crate) fn check_name(name: &Spanned<String>, what: &str) -> Result<(), Diagnostic> {
    let text = name.get_ref();
    if file::is_word(text, "-_.") {
        return Ok(());
    }
    let fix = "use letters, digits, `.`, `-` and `_`, starting with a letter or digit";
    Err(Diagnostic::error(name.span(), format!("{text:?} can't be a {what}'s name"), fix))
}

fn tcp_addresses(
    hosts: BTreeMap<Spanned<String>, Text<file::Address>>,
    profiles: &BTreeMap<String, Arc<Profile>>,
) -> Result<Vec<(Host, IpAddr)>, Diagnostic> {
    let mut known: Vec<(Host, IpAddr)> = Vec::new();
    for (name, Text(file::Address(ip))) in hosts {
        let has_rule = |host: &Host| profiles.values().any(|profile| profile.tcp_hosts().contains_key(host));
        let (message, fix) = match Host::parse(name.get_ref().trim()).filter(has_rule) {
            None => {
                ("this host has no plain TCP rule", "remove it, or give it a rule with protocol = \"tcp\"")
            }
            Some(_) if ip.is_unspecified() || known.iter().any(|(_, taken)| *taken == ip) => {
                ("only its address tells one plain TCP host from another", "give each an address of its own")
            }
            Some(host) => {
                known.push((host, ip));
                continue;
            }
        };
        return Err(Diagnostic::error(name.span(), message, fix));
    }
    Ok(known)
}

fn tls_listeners(table: Spanned<file::TlsTable>) -> Result<TlsListeners, Diagnostic> {
    let span = table.span();
    let file::TlsTable { name, fetch, packages, upload, certificate, key } = table.into_inner();
    let [fetch, packages, upload] =
        [fetch, packages, upload].map(|address| address.map(|address| address.0.0));
    if fetch.or(packages).or(upload).is_none() {
        return Err(Diagnostic::error(
            span,
            "this table has no port",
            "add one, as in fetch = \"0.0.0.0:3129\"",
        ));
    }
    if certificate.is_some() != key.is_some() {
        return Err(Diagnostic::error(span, "`certificate` and `key` go together", "give both, or neither"));
    }
    Ok(TlsListeners {
        name: name.0,
        addresses: Listen { dns: None, fetch, packages, upload },
        files: certificate.zip(key),
    })
}

type Listening = (Listen<Vec<SocketAddr>>, Listen<Vec<IpAddr>>);

fn listen(table: file::ListenTable) -> Result<Listening, Diagnostic> {
    let ips =
        |list: OneOrMany<file::Address>| list.0.into_iter().map(|address| address.0).collect::<Vec<_>>();
    let file::AdvertiseTable { dns, fetch, packages, upload } = table.advertise;
    let advertise = Listen { dns: ips(dns), fetch: ips(fetch), packages: ips(packages), upload: ips(upload) };

    let mut taken = Vec::new();
    let mut addresses = |list: Option<Spanned<OneOrMany<file::ListenAddress>>>, default_port| {
        let Some(list) = list else { return Ok(vec![SocketAddr::from(([127, 0, 0, 1], default_port))]) };
        let addresses: Vec<_> = list.get_ref().0.iter().map(|address| address.0).collect();
        if addresses.is_empty() {
            return Err(Diagnostic::error(
                list.span(),
                "this list is empty",
                "give an address, or remove the key",
            ));
        }
        for address in addresses.iter().filter(|address| address.port() != 0) {
            if taken.contains(address) {
                let fix = "give each broker its own address or port";
                return Err(Diagnostic::error(list.span(), format!("{address} is listed twice"), fix));
            }
            taken.push(*address);
        }
        // A listener on `::` takes IPv4 as well, and would clash with one on `0.0.0.0`.
        let takes_both = |port| addresses.contains(&SocketAddr::from(([0u8; 16], port))) && port != 0;
        let is_covered = |address: &SocketAddr| {
            address.is_ipv4() && address.ip().is_unspecified() && takes_both(address.port())
        };
        Ok(addresses.iter().copied().filter(|address| !is_covered(address)).collect())
    };
    let listen = Listen {
        dns: addresses(table.dns, 5353)?,
        fetch: addresses(table.fetch, 3128)?,
        packages: addresses(table.packages, 3141)?,
        upload: addresses(table.upload, 3900)?,
    };
    Ok((listen, advertise))
}

/// For `secrets = false` the parser doesn't say which words the key takes, as it does for a wrong word.
fn diagnose(error: &toml::de::Error, text: &str) -> Diagnostic {
    let diagnostic = Diagnostic::from_toml(error, text);
    let Some(span) = error.span().filter(|_| error.message() == "wanted string or table") else {
        return diagnostic;
    };
    let with_a_word = [&text[..span.start], "''", &text[span.end..]].concat();
    match toml::from_str::<File>(&with_a_word) {
        Err(other) => Diagnostic::error(
            span,
            "this key takes a word in quotes",
            Diagnostic::from_toml(&other, &with_a_word).fix,
        ),
        Ok(_) => diagnostic,
    }
}
