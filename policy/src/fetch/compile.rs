//! Checks `[fetch]` and fills in its defaults.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use super::compile_api::{GRAPHQL_PATHS, api_rule, meters_websocket};
use super::deny::{Denial, DeniedPath};
use super::table::{FetchTable, GitTable, List, Protocol, RuleTable, ValuePattern};
use super::{ApiRule, GitRule, JsonFilter, OnSecret, Rule};
use crate::compile::{Compiler, size};
use crate::file::{Spanned, Text};
use crate::host::HostIndex;
use crate::path::PathPattern;
use crate::{AllowedHost, Credential, Diagnostic, HostPattern, Packages, Size};

/// Each with its id.
#[derive(Debug, Clone)]
pub(crate) struct Denies {
    pub(crate) entries: Vec<(Denial, String)>,
    pub(crate) hosts: HostIndex<String>,
    pub(crate) paths: HostIndex<(DeniedPath, String)>,
}

impl Denies {
    fn new(entries: Vec<(Denial, String)>) -> Self {
        let whole = entries.iter().filter(|(denial, _)| denial.path.is_none());
        let paths = entries
            .iter()
            .filter_map(|(denial, id)| Some((denial.host.clone(), (denial.path.clone()?, id.clone()))));
        Self {
            hosts: HostIndex::new(whole.map(|(denial, id)| (denial.host.clone(), id.clone()))),
            paths: HostIndex::new(paths),
            entries,
        }
    }
}

/// `place` is the table's key, and `inherited` the top level's denies. `inspects` is the default for its rules.
pub(crate) fn compile(
    compiler: &mut Compiler,
    place: &str,
    table: FetchTable,
    inherited: Option<&Denies>,
    inspects: bool,
    packages: &Packages,
) -> Result<(Vec<Arc<Rule>>, Denies), Diagnostic> {
    let mut entries = match inherited {
        Some(denies) => denies.entries.clone(),
        None => std::mem::take(&mut compiler.tripwires).entries(packages)?,
    };
    for (key, list) in [("deny", table.deny), ("quiet", table.quiet)] {
        for (position, Text(denial)) in list.into_iter().enumerate() {
            let id = format!("{place}.{key}[{position}] {denial}");
            entries.push((denial, id));
        }
    }
    let denies = Denies::new(entries);

    let mut rules = Vec::new();
    let mut budgets = HashMap::new();
    let mut accounts = HashMap::new();
    for (position, table) in table.allow.into_iter().enumerate() {
        let span = table.host.span();
        let mut rule = rule(&compiler.credentials, format!("{place}.allow[{position}]"), table, inspects)?;
        if rule.max_bytes_out.is_some() {
            let rank: &mut u32 = budgets.entry(rule.host.clone()).or_default();
            *rank += 1;
            rule.budget_name = format!("{} #{rank}", rule.host);
        }
        if rule.meter().is_some() || rule.max_requests.is_some() {
            let rank: &mut u32 = accounts.entry(rule.host.clone()).or_default();
            *rank += 1;
            rule.account = Some(format!("{} #{rank}", rule.host));
        }
        let warning = pointless(&rule, &denies, packages).or_else(|| slip(&rule));
        compiler.warnings.extend(warning.map(|(message, fix)| Diagnostic::warning(span, message, fix)));
        rules.push(Arc::new(rule));
    }
    for file in packages.files.iter().filter(|file| file.is_served_at_url) {
        // A registry's own host leads to the package broker already.
        if !packages.registries.iter().any(|registry| registry.answers_to(&file.origin.destination.host)) {
            rules.push(Arc::new(rule_for_file(&file.origin)?));
        }
    }
    Ok((rules, denies))
}

/// The rule that admits a pinned file's own URL.
fn rule_for_file(origin: &crate::Registry) -> Result<Rule, Diagnostic> {
    let crate::Destination { host, port } = &origin.destination;
    let path = toml::Value::from(origin.url.path());
    let text = format!("host = '{host}'\nports = [{port}]\nmethods = ['GET']\npaths = [{path}]");
    let table = toml::from_str(&text).map_err(|error| {
        let why = error.message().lines().next().unwrap_or_default().to_owned();
        Diagnostic::error(
            0..0,
            format!("{} can't be served at its URL: {why}", origin.id),
            "remove its serve_at_url",
        )
    })?;
    let rule = rule(&[], String::new(), table, true)?;
    Ok(Rule { id: origin.id.clone(), pinned_file: Some(origin.name.clone()), ..rule })
}

pub(super) fn rule(
    credentials: &[Credential],
    place: String,
    mut table: RuleTable,
    inspects: bool,
) -> Result<Rule, Diagnostic> {
    let is_tcp = table.protocol.as_ref().is_some_and(|protocol| *protocol.get_ref() == Protocol::Tcp);
    let inspecting = inspecting_keys(&table);
    check_host(&table, is_tcp)?;
    check_together(&table, is_tcp, &inspecting)?;

    let says_only_where = inspecting.iter().all(|(key, _)| matches!(*key, "inspect" | "secrets"));
    let implies_websocket = says_only_where && table.websocket.is_none();
    let is_inspected = !inspecting.is_empty() || (inspects && table.inspect.is_none());
    let usual_secrets = if table.credential.is_some() { OnSecret::Record } else { OnSecret::Refuse };
    let is_metered_websocket = meters_websocket(&table) && table.websocket.is_none();
    let api = api_rule(&mut table)?;
    let is_graphql = matches!(api, Some(ApiRule::Graphql(_)));
    let usual_paths =
        is_graphql.then(|| GRAPHQL_PATHS.map(|path| PathPattern::unchecked(path.to_owned())).into());
    let Text(AllowedHost(host)) = table.host.into_inner();
    Ok(Rule {
        id: format!("{place} {host}"),
        host,
        max_depth: table.max_depth.map(|depth| depth.into_inner().get().into()),
        ports: non_empty(table.ports, |port| port.0.0)?.unwrap_or(vec![80, 443]),
        is_tcp,
        methods: non_empty(table.methods, |method| method.0.0)?,
        paths: non_empty(table.paths, |path| path.0)?.or(usual_paths),
        git: table.git.map(git).transpose()?,
        credential: table
            .credential
            .map(|name| crate::credential::find(credentials, &name).cloned())
            .transpose()?,
        credential_over_http: if_set(&table.credential_over_http).is_some(),
        api,
        max_tokens: table.max_tokens.map(Spanned::into_inner),
        max_requests: table.max_requests.map(Spanned::into_inner),
        account: None,
        deny_json: table.deny_json.map(json_filter).transpose()?,
        secrets: table.secrets.map_or(usual_secrets, Spanned::into_inner),
        grants_websocket: implies_websocket || is_metered_websocket || if_set(&table.websocket).is_some(),
        implies_websocket,
        redirects: non_empty(table.redirects, |host| host.0)?.unwrap_or_default(),
        is_inspected,
        max_request: table.max_request.map(|size| size.into_inner().0),
        max_response: table.max_response.map(|size| size.into_inner().0),
        max_bytes_out: table.max_bytes_out.map(|size| size.0),
        budget_name: String::new(),
        max_rate: table.max_rate.map(|rate| rate.0),
        addresses: table.addresses.into_iter().map(|range| range.0.0).collect(),
        pinned_file: None,
        replay: table.replay,
        needs_approval: table.approval.unwrap_or(false),
    })
}

type Key = (&'static str, Range<usize>);

fn inspecting_keys(table: &RuleTable) -> Vec<Key> {
    let looks_for_secrets = table.secrets.as_ref().is_some_and(|mode| *mode.get_ref() != OnSecret::Off);
    let keys = [
        ("methods", span(&table.methods)),
        ("paths", span(&table.paths)),
        ("git", span(&table.git)),
        ("credential", span(&table.credential)),
        ("deny_json", span(&table.deny_json)),
        ("meter", span(&table.meter)),
        ("mcp", span(&table.mcp)),
        ("graphql", span(&table.graphql)),
        ("max_requests", span(&table.max_requests)),
        ("redirects", span(&table.redirects)),
        ("max_request", span(&table.max_request)),
        ("max_response", span(&table.max_response)),
        ("secrets", span(&table.secrets).filter(|_| looks_for_secrets)),
        ("inspect", if_set(&table.inspect)),
    ];
    keys.into_iter().filter_map(|(key, span)| Some((key, span?))).collect()
}

pub(super) fn span<T>(key: &Option<Spanned<T>>) -> Option<Range<usize>> {
    key.as_ref().map(Spanned::span)
}

fn if_set(flag: &Option<Spanned<bool>>) -> Option<Range<usize>> {
    flag.as_ref().filter(|flag| *flag.get_ref()).map(Spanned::span)
}

fn check_host(table: &RuleTable, is_tcp: bool) -> Result<(), Diagnostic> {
    let here = |message: String, fix| Err(Diagnostic::error(table.host.span(), message, fix));
    match &table.host.get_ref().0.0 {
        HostPattern::Exact(host)
            if host.address().is_some_and(|ip| crate::address::is_forbidden(ip.into())) =>
        {
            here(
                format!("{host} is link-local, metadata, multicast or unspecified"),
                "remove the rule: no policy can open it",
            )
        }
        HostPattern::Exact(host) if table.max_depth.is_some() => {
            here(format!("`max_depth` limits a wildcard, and {host} is none"), "remove `max_depth`")
        }
        HostPattern::Any if table.credential.is_some() => {
            here("a credential would go to every host".to_owned(), "give it a rule that names its host")
        }
        HostPattern::Any if !table.addresses.is_empty() => {
            here("`*` is for public hosts alone".to_owned(), "give the private host a rule of its own")
        }
        HostPattern::Any if table.max_depth.is_some() => {
            here("`max_depth` limits a wildcard below a name".to_owned(), "remove `max_depth`")
        }
        HostPattern::Below(_) | HostPattern::Any if is_tcp => here(
            "plain TCP carries no name, so its rule can't have a wildcard".to_owned(),
            "name the exact host",
        ),
        _ if is_tcp && table.ports.is_none() => {
            here("a plain TCP rule has no default ports".to_owned(), "add them, as in ports = [22]")
        }
        _ => Ok(()),
    }
}

/// A key that another makes void would allow more than its author meant.
fn check_together(table: &RuleTable, is_tcp: bool, inspecting: &[Key]) -> Result<(), Diagnostic> {
    if let Some(span) = if_set(&table.credential_over_http).filter(|_| table.credential.is_none()) {
        return Err(Diagnostic::error(
            span,
            "this rule has no credential",
            "add `credential`, or remove this key",
        ));
    }
    let websocket = if_set(&table.websocket).map(|span| ("websocket", span));
    let among = |names: &[&str]| inspecting.iter().chain(&websocket).find(|(key, _)| names.contains(key));
    let apart = "give each a rule of its own";
    let (key, why, fix) = if is_tcp {
        (inspecting.iter().chain(&websocket).next(), "plain TCP is relayed unread", apart)
    } else if table.inspect.as_ref().is_some_and(|inspect| !inspect.get_ref()) {
        (inspecting.first(), "`inspect = false` leaves requests unread", "remove one of the two")
    } else if table.git.is_some() {
        (
            among(&["methods", "paths", "deny_json", "meter", "mcp", "graphql", "websocket"]),
            "`git` admits only git's own requests",
            apart,
        )
    } else {
        (
            among(&["deny_json", "meter", "mcp", "graphql"])
                .filter(|_| websocket.is_some() && !meters_websocket(table)),
            "a WebSocket's messages are not checked as JSON",
            apart,
        )
    };
    key.map_or(Ok(()), |(key, span)| {
        Err(Diagnostic::error(span.clone(), format!("{why}, so `{key}` can't apply"), fix))
    })
}

fn git(table: Spanned<GitTable>) -> Result<GitRule, Diagnostic> {
    let span = table.span();
    let table = table.into_inner();
    let rule = GitRule {
        repositories: non_empty(Some(table.repositories), |pattern| pattern.0)?.unwrap_or_default(),
        may_fetch: table.fetch.unwrap_or(true),
        pushable: table.push.map(|refs| refs.0).unwrap_or_default(),
        may_delete: table.delete.unwrap_or(false),
        needs_approval: table.approval.unwrap_or(false),
        max_pack: size(table.max_pack, Size::mib(2048)),
    };
    if rule.pushable.is_empty() && (rule.may_delete || rule.needs_approval || !rule.may_fetch) {
        return Err(Diagnostic::error(span, "no ref may be pushed", "list them, as in push = [\"agent/*\"]"));
    }
    Ok(rule)
}

fn json_filter(
    fields: Spanned<std::collections::BTreeMap<String, Vec<ValuePattern>>>,
) -> Result<JsonFilter, Diagnostic> {
    let text = |value| match value {
        ValuePattern::Text(text) => text,
        ValuePattern::Number(number) => number.to_string(),
        ValuePattern::Flag(flag) => flag.to_string(),
    };
    let span = fields.span();
    let fields = fields
        .into_inner()
        .into_iter()
        .map(|(field, values)| (field, values.into_iter().map(text).collect()));
    JsonFilter::new(fields).map_err(|field| {
        let fix = "join keys with dots, give a list no index, and list the values, as in { \"tools.type\" = [\"web_search*\"] }";
        Diagnostic::error(span, format!("{field:?} would match nothing"), fix)
    })
}

/// Why a rule can allow nothing, and what to do about that.
fn pointless(rule: &Rule, denies: &Denies, packages: &Packages) -> Option<(String, String)> {
    let HostPattern::Exact(host) = &rule.host else { return None };
    if packages.registries.iter().any(|registry| registry.answers_to(host)) || host.is_internal() {
        return Some((
            format!("this rule has no effect: {host} belongs to a broker"),
            "remove the rule".to_owned(),
        ));
    }
    let hidden = denies.paths.matching(host).map(|(_, id)| id).filter(|_| rule.is_tcp);
    if let Some(entry) = denies.hosts.matching(host).chain(hidden).next() {
        return Some((
            format!("this rule has no effect: {entry} beats it"),
            "remove one of the two".to_owned(),
        ));
    }
    let range = crate::address::range_needed(host).filter(|_| rule.addresses.is_empty())?;
    Some((format!("{host} is not a public address"), format!("to reach it, add addresses = [\"{range}\"]")))
}

/// Something that is valid, but that its author can hardly have meant.
fn slip(rule: &Rule) -> Option<(String, String)> {
    const METHODS: [&str; 7] = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"];
    let methods = rule.methods.iter().flatten().filter(|method| !METHODS.contains(&method.as_str()));
    let misspelt = methods.filter_map(|method| {
        let meant = METHODS.iter().find(|known| strsim::damerau_levenshtein(method, known) == 1)?;
        Some((format!("{method} is no common method"), format!("did you mean {meant}?")))
    });
    let templates = rule.paths.iter().flatten().filter(|path| path.as_str().contains('{'));
    let templates = templates.map(|path| {
        (
            format!("the braces in {} match only braces", path.as_str()),
            "write * for any one segment".to_owned(),
        )
    });
    let repositories = rule.git.iter().flat_map(|git| &git.repositories);
    let with_host = repositories.filter_map(|name| name.0.as_str().strip_prefix(&format!("/{}/", rule.host)));
    let with_host = with_host.map(|rest| {
        ("a repository's path doesn't start with its host".to_owned(), format!("write \"{rest}\""))
    });
    let others = [
        (
            rule.grants_websocket && rule.api.is_none() && !rule.admits_method("GET"),
            "a WebSocket begins with a GET",
            "add GET to the rule's methods",
        ),
        (
            rule.meter().is_some() && rule.max_request.is_some_and(|size| size.0 < 10_000),
            "`max_request` is a size in bytes, and this is too small for a model's calls",
            "for a number of requests, write `max_requests`",
        ),
        (
            rule.credential.is_some() && !rule.credential_over_http && rule.ports == [80],
            "a credential is sent only over TLS",
            "use the host's https port",
        ),
    ];
    let others = others
        .into_iter()
        .filter(|(holds, ..)| *holds)
        .map(|(_, message, fix)| (message.to_owned(), fix.to_owned()));
    misspelt.chain(templates).chain(with_host).chain(others).next()
}

/// An empty list could be read as "none" or as "any", so it is an error.
fn non_empty<T, U>(list: List<T>, unwrap: fn(T) -> U) -> Result<Option<Vec<U>>, Diagnostic> {
    let Some(list) = list else { return Ok(None) };
    if list.get_ref().is_empty() {
        return Err(Diagnostic::error(
            list.span(),
            "this list is empty",
            "list what is allowed, or remove the key",
        ));
    }
    Ok(Some(list.into_inner().into_iter().map(unwrap).collect()))
}
