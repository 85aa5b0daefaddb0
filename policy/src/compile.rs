//! Checks a policy file and fills in its defaults.

use std::collections::{BTreeMap, HashMap};
use std::net::{IpAddr, SocketAddr};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use toml::Spanned;

use crate::error::suggest;
use crate::file::{self, File, OneOrMany, ProfileTable, Text};
use crate::host::HostIndex;
use crate::model::*;
use crate::{Destination, Diagnostic, Host, HostPattern, Packages, Size};

const FORMAT_VERSION: i64 = 1;

impl Policy {
    /// `text` comes from [`crate::decode_text`].
    pub fn parse(text: &str) -> Result<Self, Diagnostic> {
        check_version(text)?;
        let file: File = toml::from_str(text).map_err(|error| Diagnostic::from_toml(&error, text))?;
        let credentials = file.credentials.into_iter().map(credential).collect::<Result<_, _>>()?;
        let mut compiler = Compiler { credentials, warnings: Vec::new(), top: None };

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

        let (listen, advertise) = listen(file.listen)?;
        let timeout = |value: Option<Text<file::Timeout>>, seconds| {
            value.map_or(Duration::from_secs(seconds), |v| v.0.0)
        };
        Ok(Self {
            digest: hex::encode(aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, text.as_bytes())),
            profiles,
            credentials: compiler.credentials,
            listen,
            advertise,
            upstream: upstream(file.upstream)?,
            limits: Limits {
                max_connections: file.limits.max_connections.map_or(1024, Into::into),
                header_timeout: timeout(file.limits.header_timeout, 20),
                body_timeout: timeout(file.limits.body_timeout, 60),
                idle_timeout: timeout(file.limits.idle_timeout, 15 * 60),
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
    credentials: Vec<Credential>,
    pub(crate) warnings: Vec<Diagnostic>,
    /// The top-level profile and its denies, once compiled. They hold in every other profile.
    top: Option<(Arc<Profile>, Denies)>,
}

/// Each with its id.
type Denies = Vec<(HostPattern, String)>;

impl Compiler {
    fn profile(&mut self, name: &str, table: ProfileTable) -> Result<Arc<Profile>, Diagnostic> {
        let (top, mut denies) =
            self.top.clone().map_or((None, Vec::new()), |(top, denies)| (Some(top), denies));
        let top = top.as_deref();
        let prefix = if top.is_some() { format!("profiles.{name}.") } else { String::new() };

        for (position, Text(pattern)) in table.fetch.deny.into_iter().enumerate() {
            let id = format!("{prefix}fetch.deny[{position}] {pattern}");
            denies.push((pattern, id));
        }
        let deny = HostIndex::new(denies.clone());
        let packages = crate::packages::compile(
            self,
            &format!("{prefix}packages"),
            table.packages,
            top.map(|top| &top.packages),
        )?;
        let (mut rules, mut budgets) = (Vec::new(), HashMap::new());
        for (position, rule) in table.fetch.allow.into_iter().enumerate() {
            let span = rule.host.span();
            let mut rule = self.rule(format!("{prefix}fetch.allow[{position}]"), rule, &packages)?;
            if rule.max_bytes_out.is_some() {
                let rank: &mut u32 = budgets.entry(rule.host.clone()).or_default();
                *rank += 1;
                rule.budget_name = format!("{} #{rank}", rule.host);
            }
            if let HostPattern::Exact(host) = &rule.host {
                self.warnings.extend(
                    pointless(host, &rule, &deny)
                        .map(|(message, fix)| Diagnostic::warning(span, message, fix)),
                );
            }
            rules.push(Arc::new(rule));
        }
        if let Some(mode) = table.dns.mode.filter(|mode| *mode.get_ref() == file::DnsMode::Resolve) {
            self.unsupported(mode.span(), "mode = \"resolve\"", "the resolver steers, and asks nobody");
        }
        let search_suffixes = match (table.dns.search, top) {
            (Some(suffixes), _) => suffixes.into_iter().map(|suffix| suffix.0).collect(),
            (None, Some(top)) => top.search_suffixes.clone(),
            (None, None) => Host::parse("cluster.local").into_iter().collect(),
        };

        let profile = Arc::new(Profile {
            name: name.to_owned(),
            allow: HostIndex::new(rules.iter().map(|rule| (rule.host.clone(), rule.clone()))),
            deny,
            rules,
            max_bytes_out: size(
                table.fetch.max_bytes_out,
                top.map_or(Size::mib(256), |top| top.max_bytes_out),
            ),
            max_names: table.dns.max_names.unwrap_or(top.map_or(256, |top| top.max_names)),
            search_suffixes,
            packages,
            upload: table.upload.map(|upload| UploadCaps {
                max_file: size(upload.max_file, Size::mib(100)),
                max_total: size(upload.max_total, Size::mib(1024)),
                max_files: upload.max_files.unwrap_or(1000),
            }),
        });
        self.top.get_or_insert_with(|| (profile.clone(), denies));
        Ok(profile)
    }

    fn rule(
        &mut self,
        place: String,
        table: file::RuleTable,
        packages: &Packages,
    ) -> Result<Rule, Diagnostic> {
        let (span, Text(host)) = (table.host.span(), table.host.into_inner());
        if let HostPattern::Exact(host) = &host {
            if host.address().is_some_and(|ip| crate::address::is_forbidden(ip.into())) {
                let message = format!("{host} is link-local, metadata, multicast or unspecified");
                return Err(Diagnostic::error(span, message, "remove the rule: no policy can open it"));
            }
            if packages.registries.iter().any(|registry| registry.answers_to(host)) || host.is_internal() {
                let message = format!("this rule has no effect: {host} belongs to a broker");
                self.warnings.push(Diagnostic::warning(span, message, "remove the rule"));
            }
        }
        let mut unsupported = None;
        if let Some(name) = table.credential {
            self.credential(&name)?;
            unsupported =
                Some(self.unsupported(name.span(), "credential", "the rule refuses what it matches"));
        }
        if let Some(approval) = table.approval.filter(|approval| *approval.get_ref()) {
            unsupported =
                Some(self.unsupported(approval.span(), "approval", "the rule refuses what it matches"));
        }
        Ok(Rule {
            id: format!("{place} {host}"),
            host,
            ports: non_empty(table.ports, |port| port.0)?.unwrap_or(vec![80, 443]),
            methods: non_empty(table.methods, |method| method.0)?,
            paths: non_empty(table.paths, |path| path)?,
            max_bytes_out: table.max_bytes_out.map(|size| size.0),
            budget_name: String::new(),
            max_rate: table.max_rate.map(|rate| rate.0),
            addresses: table.addresses.into_iter().map(|range| range.0.0).collect(),
            unsupported,
        })
    }

    pub(crate) fn credential(&self, name: &Spanned<String>) -> Result<&Credential, Diagnostic> {
        self.credentials.iter().find(|credential| credential.name == *name.get_ref()).ok_or_else(|| {
            let known: Vec<_> = self.credentials.iter().map(|credential| credential.name.as_str()).collect();
            let message = format!("there is no [credentials.{}] table", name.get_ref());
            Diagnostic::error(name.span(), message, suggest(name.get_ref(), &known))
        })
    }

    /// Ignoring such a key would let through more than its author meant, so its subject is refused.
    fn unsupported(&mut self, span: Range<usize>, key: &'static str, effect: &str) -> &'static str {
        let message = format!("this version doesn't support `{key}`, so {effect}");
        self.warnings.push(Diagnostic::warning(span, message, "remove it if that is not what you want"));
        key
    }
}

/// Why a rule for `host` can allow nothing, and what to do about that.
fn pointless(host: &Host, rule: &Rule, deny: &HostIndex<String>) -> Option<(String, String)> {
    if let Some(entry) = deny.matching(host).next() {
        return Some((
            format!("this rule has no effect: {entry} beats it"),
            "remove one of the two".to_owned(),
        ));
    }
    let range = crate::address::range_needed(host).filter(|_| rule.addresses.is_empty())?;
    Some((format!("{host} is not a public address"), format!("to reach it, add addresses = [\"{range}\"]")))
}

pub(crate) fn size(value: Option<Text<Size>>, default: Size) -> Size {
    value.map_or(default, |size| size.0)
}

/// An empty list could be read as "none" or as "any", so it is an error.
fn non_empty<T, U>(
    list: Option<Spanned<Vec<Text<T>>>>,
    unwrap: fn(T) -> U,
) -> Result<Option<Vec<U>>, Diagnostic> {
    let Some(list) = list else { return Ok(None) };
    if list.get_ref().is_empty() {
        return Err(Diagnostic::error(
            list.span(),
            "this list is empty",
            "list what is allowed, or remove the key",
        ));
    }
    Ok(Some(list.into_inner().into_iter().map(|item| unwrap(item.0)).collect()))
}

pub(crate) fn check_name(name: &Spanned<String>, what: &str) -> Result<(), Diagnostic> {
    let text = name.get_ref();
    let is_plain = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '_' | '.');
    if text.starts_with(|c: char| c.is_ascii_alphanumeric()) && text.chars().all(is_plain) {
        return Ok(());
    }
    let fix = "use letters, digits, `.`, `-` and `_`, starting with a letter or digit";
    Err(Diagnostic::error(name.span(), format!("{text:?} can't be a {what}'s name"), fix))
}

fn credential((name, table): (Spanned<String>, file::CredentialTable)) -> Result<Credential, Diagnostic> {
    let source = match (table.from_env, table.from_file) {
        (Some(variable), None) => SecretSource::Variable(variable),
        (None, Some(path)) => SecretSource::File(path),
        _ => {
            let fix = "give either `from_env` or `from_file`";
            return Err(Diagnostic::error(name.span(), "a credential has one source", fix));
        }
    };
    let header = table.header.map_or("authorization".to_owned(), |header| header.0.0);
    let usual = match (&table.username, header.as_str()) {
        (Some(_), _) => "Basic {}",
        (None, "authorization") => "Bearer {}",
        (None, _) => "{}",
    };
    let format = table.format.map_or(usual.to_owned(), |format| format.0.0);
    Ok(Credential { name: name.into_inner(), source, header, format, username: table.username })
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
        Ok(addresses)
    };
    let listen = Listen {
        dns: addresses(table.dns, 5353)?,
        fetch: addresses(table.fetch, 3128)?,
        packages: addresses(table.packages, 3141)?,
        upload: addresses(table.upload, 3900)?,
    };
    Ok((listen, advertise))
}

fn upstream(table: file::UpstreamTable) -> Result<Upstream, Diagnostic> {
    let mut connect_to = HashMap::new();
    for (key, address) in table.connect_to {
        let destination = Destination::parse(key.get_ref().trim(), None).map_err(|_| {
            Diagnostic::error(
                key.span(),
                "this is not a host and port",
                "write both, such as \"api.vendor.test:443\"",
            )
        })?;
        if connect_to.insert(destination, address.0.0).is_some() {
            return Err(Diagnostic::error(
                key.span(),
                "this host and port are listed twice",
                "keep one of the two",
            ));
        }
    }
    Ok(Upstream {
        dns: table.dns.0.into_iter().map(|server| server.0).collect(),
        ca_files: table.ca_files,
        connect_to,
    })
}
