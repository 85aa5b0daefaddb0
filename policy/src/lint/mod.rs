//! What can still leave under a profile, and the rules that don't do what they seem to.

mod apis;
mod overlap;

pub(crate) use self::overlap::covers;
use crate::{
    ApiRule, Destination, GraphqlRule, Host, HostPattern, McpRule, OnSecret, Policy, Profile, Rule,
    RunSettings, Size, Uploads,
};

const NARROW_THE_KEY: &str =
    "narrow the paths and the key's own rights, or start each sandbox with a secret of its own";

/// One way out, and the most that a sandbox can send through it in its life.
#[derive(Debug)]
pub struct Channel {
    pub name: &'static str,
    pub bytes: Size,
    /// The key or rule that sets the bound, or why the channel is shut.
    pub bound: String,
}

/// One thing that `policy lint` reports.
#[derive(Debug)]
pub struct Finding {
    /// Stable: users script against it.
    pub code: &'static str,
    /// Probably a mistake, where the others are only facts that a reviewer should know.
    pub is_warning: bool,
    pub rule: String,
    pub message: String,
    pub fix: &'static str,
}

impl Profile {
    /// `run` has the ports that `outgate run` joins to the host's.
    pub fn channels(&self, run: &RunSettings) -> Vec<Channel> {
        let channel = |name, limit: Option<Size>, key: &str, shut: &str| Channel {
            name,
            bytes: limit.unwrap_or(Size(0)),
            bound: if limit.is_some() { self.key(key) } else { shut.to_owned() },
        };
        let live: Vec<_> =
            self.rules.iter().filter(|rule| overlap::beaten_by(self, rule).is_none()).collect();
        let is_shared = !run.forward.is_empty()
            || !self.may_allow.is_empty()
            || self.asking_rule.is_some()
            || live.iter().any(|rule| rule.max_bytes_out.is_none());
        let shared = is_shared.then_some(self.max_bytes_out);
        let own = live.iter().filter_map(|rule| {
            Some(Channel { name: "fetch", bytes: rule.max_bytes_out?, bound: rule.id.clone() })
        });
        let names = (self.resolves && !(live.is_empty() && self.may_allow.is_empty()))
            .then_some(self.max_dns_bytes_out);
        let packages = &self.packages;
        let asks_registries = packages.sources().next().is_some() && !packages.offline;
        let uploads = self.upload.as_ref().map(|caps| {
            let labels = (Uploads::MAX_NAME_BYTES + Uploads::MAX_METADATA_BYTES) as u64;
            caps.max_total.min(Size((caps.max_file.0 + labels).saturating_mul(caps.max_files)))
        });
        let shared = Some(channel("fetch", shared, "fetch.max_bytes_out", "no rule allows a host"));
        let unresolved = match live.iter().any(|rule| rule.host.is_wildcard()) {
            true => "a name under a wildcard is looked up when it is fetched, and counts under fetch",
            false => "the resolver asks nobody",
        };
        let published = (!run.publish.is_empty()).then(|| Channel {
            name: "published",
            bytes: RunSettings::PUBLISHED_BUDGET,
            bound: "run.publish".to_owned(),
        });
        let others = [
            channel("dns", names, "dns.max_bytes_out", unresolved),
            channel(
                "packages",
                asks_registries.then_some(packages.max_bytes_out),
                "packages.max_bytes_out",
                "no registry is asked",
            ),
            channel("upload", uploads, "upload", "uploads are refused"),
        ];
        shared
            .filter(|shared| shared.bytes.0 > 0 || live.is_empty())
            .into_iter()
            .chain(own)
            .chain(others)
            .chain(published)
            .collect()
    }
}

impl Policy {
    /// Warnings first, and findings of one code together.
    pub fn findings(&self, profile: &Profile) -> Vec<Finding> {
        let mut findings = Vec::new();
        for rule in &profile.rules {
            if let Some(finding) = overlap::shadowed(profile, rule) {
                findings.push(finding);
                continue;
            }
            findings.extend(overlap::bypassed(profile, rule));
            findings.extend(
                [&rule.host].into_iter().chain(&rule.redirects).filter_map(|host| public_suffix(rule, host)),
            );
            findings.extend(
                [
                    accepts_writes(rule),
                    open_web(profile, rule).or_else(|| wildcard_names(rule)),
                    uninspected(profile, rule),
                    private_addresses(rule),
                    secrets_pass(rule),
                ]
                .into_iter()
                .flatten(),
            );
            findings.extend(credential(rule));
            findings.extend(apis::findings(profile, rule));
        }
        if !profile.may_allow.is_empty() {
            let hosts = Vec::from_iter(profile.may_allow.iter().map(ToString::to_string)).join(", ");
            findings.push(Finding {
                code: "task-rules",
                is_warning: false,
                rule: profile.key("fetch.may_allow"),
                message: format!("whoever opens or switches a sandbox may let it read and write at {hosts}"),
                fix: "list only the hosts that tasks need",
            });
        }
        findings.extend(profile.asking_rule.as_ref().map(|rule| Finding {
            code: "unknown-hosts",
            is_warning: false,
            rule: rule.id.clone(),
            message: "whoever answers its questions may let it read and write at any public host".to_owned(),
            fix: "remove this key once the policy has the hosts that the work needs",
        }));
        let private = profile
            .packages
            .sources()
            .filter_map(|registry| Some((&registry.id, registry.credential.as_ref()?)));
        findings.extend(private.map(|(id, credential)| Finding {
            code: "shared-credential",
            is_warning: false,
            rule: id.clone(),
            message: format!("every sandbox downloads as the one account of `{}`", credential.name),
            fix: NARROW_THE_KEY,
        }));
        let kinds = profile.upload.iter().flat_map(|uploads| &uploads.kinds);
        findings.extend(kinds.filter(|kind| !kind.needs_approval).filter_map(|kind| {
            Some(Finding {
                code: "auto-release",
                is_warning: false,
                rule: profile.key(&format!("upload.auto_release.{}", kind.name)),
                message: format!(
                    "clean `{}` go to `{}` with no review, and no scan stops a determined encoder",
                    kind.name,
                    kind.auto_release.as_ref()?.name
                ),
                fix: "treat what arrives there as the sandbox's own words, and keep it from outsiders",
            })
        }));
        findings.extend(self.run.forward.iter().map(|port| Finding {
            code: "forwarded-port",
            is_warning: false,
            rule: format!("run.forward {port}"),
            message: "plain TCP is relayed unread to a server on the host, which may pass it on".to_owned(),
            fix: "forward only a server that can reach no more than the sandbox may",
        }));
        if self.upstream.parent.as_ref().is_some_and(|parent| !parent.is_given_addresses) {
            findings.push(Finding {
                code: "parent-resolves",
                is_warning: false,
                rule: "upstream.proxy".to_owned(),
                message: "the parent proxy resolves names itself, and may get other addresses than the guard judged"
                    .to_owned(),
                fix: "have the parent refuse private addresses, or set upstream.proxy_by_address",
            });
        }
        findings.sort_by_key(|finding| (!finding.is_warning, finding.code));
        findings
    }
}

fn note(code: &'static str, rule: &Rule, message: String, fix: &'static str) -> Finding {
    Finding { code, is_warning: false, rule: rule.id.clone(), message, fix }
}

fn warning(code: &'static str, rule: &Rule, message: String, fix: &'static str) -> Finding {
    Finding { is_warning: true, ..note(code, rule, message, fix) }
}

/// A host that `pattern` matches, and that no other rule is likely to name.
fn sample(pattern: &HostPattern) -> Option<Host> {
    match pattern {
        HostPattern::Exact(host) => Some(host.clone()),
        HostPattern::Below(name) => Host::parse(&format!("_.{name}")),
        HostPattern::Any => Host::parse("_._"),
    }
}

/// How the rule lets a sandbox store something at its host, if it does.
fn writes(rule: &Rule) -> Option<String> {
    match (&rule.git, &rule.methods) {
        _ if rule.is_tcp => Some("anything, over plain TCP".to_owned()),
        _ if let Some(ApiRule::Graphql(GraphqlRule { mutations })) = &rule.api => {
            (!mutations.patterns().is_empty()).then(|| format!("the mutations {mutations}"))
        }
        _ if let Some(ApiRule::Mcp(McpRule { tools, .. })) = &rule.api => {
            Some(format!("calls of the tools {tools}"))
        }
        _ if rule.meter().is_some() => Some("calls of a model".to_owned()),
        (Some(git), _) => {
            let refs: Vec<_> = git.pushable.iter().map(|pattern| pattern.0.as_str()).collect();
            (!refs.is_empty()).then(|| format!("pushes to {}", refs.join(", ")))
        }
        (None, None) => Some("any method".to_owned()),
        (None, Some(methods)) => {
            let mut writing: Vec<_> = methods
                .iter()
                .map(String::as_str)
                .filter(|method| !matches!(*method, "GET" | "HEAD"))
                .collect();
            writing.extend(rule.grants_websocket.then_some("WebSocket messages"));
            (!writing.is_empty()).then(|| writing.join(", "))
        }
    }
}

fn accepts_writes(rule: &Rule) -> Option<Finding> {
    let whose = if rule.credential.is_some() || rule.git.is_some() { "" } else { ", for any account" };
    let fix = match rule.api {
        Some(_) => "allow only the calls that it needs; a credential keeps them to your own account",
        None => "if it is only read, set methods = [\"GET\"]; a credential keeps writes to your own account",
    };
    writes(rule).map(|what| note("accepts-writes", rule, format!("accepts {what}{whose}"), fix))
}

fn uninspected(profile: &Profile, rule: &Rule) -> Option<Finding> {
    let message = match rule.is_tcp {
        true => "plain TCP is relayed unread",
        false => "TLS is relayed unread, so it may also reach other sites at the same address",
    };
    let host = sample(&rule.host)?;
    let is_unread = rule.is_tcp
        || rule
            .ports
            .iter()
            .any(|port| !profile.inspects_at(&Destination { host: host.clone(), port: *port }));
    let fix =
        "for HTTP, let the rule be inspected, and every request is judged, searched for secrets and recorded";
    is_unread.then(|| note("uninspected", rule, message.to_owned(), fix))
}

fn secrets_pass(rule: &Rule) -> Option<Finding> {
    let message = match rule.secrets {
        OnSecret::Refuse => return None,
        OnSecret::Record => "a secret in a request is recorded, and sent",
        OnSecret::Off => "a secret in a request is sent, and not recorded",
    };
    Some(note("secrets-pass", rule, message.to_owned(), "if the host needs none, set secrets = \"refuse\""))
}

/// A GET to a server of the sandbox's choice carries data out as well as a POST does, only more slowly.
fn open_web(profile: &Profile, rule: &Rule) -> Option<Finding> {
    if rule.host != HostPattern::Any {
        return None;
    }
    let budget = rule.max_bytes_out.unwrap_or(profile.max_bytes_out);
    let (finding, parts): (fn(_, _, _, _) -> _, _) = match writes(rule) {
        Some(_) => (warning, "bodies, names, URLs and headers"),
        None => (note, "names, URLs and headers"),
    };
    let message = format!("up to {budget} can leave for any public server, an attacker's too, in {parts}");
    let fix =
        "keep what must not leak out of the sandbox; set methods = [\"GET\"], and a small max_bytes_out";
    Some(finding("open-web", rule, message, fix))
}

fn wildcard_names(rule: &Rule) -> Option<Finding> {
    // An origin that redirects to where it is told leaves the choice of a name to the sandbox too.
    let wildcard = [&rule.host].into_iter().chain(&rule.redirects).find(|host| host.is_wildcard())?;
    let message =
        format!("a name that the sandbox makes up under {wildcard} can reach that domain's name servers");
    let fix = "name the exact hosts, or lower dns.max_names";
    Some(note("wildcard-names", rule, message, fix))
}

fn private_addresses(rule: &Rule) -> Option<Finding> {
    let ranges: Vec<_> = rule.addresses.iter().map(ToString::to_string).collect();
    let fix = "keep each range as small as the host allows";
    (!ranges.is_empty())
        .then(|| note("private-addresses", rule, format!("may reach {}", ranges.join(", ")), fix))
}

fn credential(rule: &Rule) -> Vec<Finding> {
    let Some(name) = rule.credential.as_ref().map(|credential| &credential.name) else { return Vec::new() };
    let reach =
        if writes(rule).is_some() { "can read what another wrote there" } else { "can read all that it can" };
    let shared = format!("every sandbox acts as the one account of `{name}`, and {reach}");
    let mut findings = vec![note("shared-credential", rule, shared, NARROW_THE_KEY)];
    if rule.host.is_wildcard() {
        let message = format!("`{name}` goes to whoever controls any name under {}", rule.host);
        findings.push(warning("wide-credential", rule, message, "name the exact host"));
    }
    findings
}

fn public_suffix(rule: &Rule, pattern: &HostPattern) -> Option<Finding> {
    // The list can be asked about a name but not walked, so these stand for the clouds' shared zones.
    const SHARED_ZONES: &[&str] = &[
        "",
        "app.",
        "blob.core.",
        "compute.",
        "freetls.",
        "lambda-url.us-east-1.",
        "members.",
        "s3.",
        "storage.",
        "web.core.",
    ];
    let HostPattern::Below(name) = pattern else { return None };
    let zones =
        SHARED_ZONES.iter().filter(|zone| zone.matches('.').count() < rule.max_depth.unwrap_or(usize::MAX));
    let suffix = zones.map(|zone| format!("x.{zone}{name}")).find_map(|probe| {
        psl::suffix_str(&probe)
            .filter(|suffix| suffix.len() >= name.len())
            .map(|suffix| suffix.trim_start_matches("x.").to_owned())
    })?;
    let message = format!("{pattern} covers the public suffix {suffix}, under which anyone can get a name");
    Some(warning(
        "public-suffix",
        rule,
        message,
        "name the exact hosts; for a download host, use `redirects` with its exact name",
    ))
}
