//! `policy explain`: the fetch broker's decision, made by the same function and with no network.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use anyhow::Result;
use outgate_apis::graphql;
use outgate_control::BadInput;
use outgate_launcher::settings::{PolicyFile, Settings};
use outgate_policy::{
    ApiRule, Credential, Destination, FetchAttempt, Guard, Hold, NameDecision, OwnAddresses, Policy, Profile,
    Push, Reason, RefUpdate, Refusal, Request, Rule, Scheme, SecretSource, Target, needs_tls,
};
use serde_json::json;

use crate::cli::Explain;
use crate::{CommandResult, output};

/// What the URL's scheme asks for.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Http,
    WebSocket,
    Tcp,
}

struct Question<'a> {
    kind: Kind,
    target: Target,
    method: &'a str,
    query: Option<&'a str>,
    push: Option<Push>,
    address: Option<IpAddr>,
}

pub(super) fn run(settings: &Settings, file: &PolicyFile, options: &Explain) -> Result<CommandResult> {
    let profile = file.profile(&options.choice)?;
    let method =
        if options.pushed.is_empty() { options.method.to_ascii_uppercase() } else { "POST".to_owned() };
    let own = outgate_control::own_addresses(file.policy.listen.all().collect())?;
    let question = match Question::read(options, &method) {
        Err(refusal) if refusal.reason == Reason::BadRequest => {
            return Err(
                BadInput(format!("{}; write an http, https, ws, wss or tcp URL", refusal.message)).into()
            );
        }
        question => question,
    };
    let shown = question.as_ref().map_or_else(|_| options.url.clone(), Question::shown);
    match question.as_ref().map(|question| profile.decide_name(&question.target.destination.host)) {
        Ok(Ok(NameDecision::Packages(_))) => output::note(
            "this is the fetch broker's answer; the package broker serves that name, for pinned packages",
        ),
        Ok(Ok(NameDecision::Upload)) => output::note(
            "this is the fetch broker's answer; the upload broker serves that name, under [upload]",
        ),
        _ => {}
    }
    let mut held = None;
    let decision = question.and_then(|question| {
        let (rule, hold) = question.decide(&file.policy, profile, &own)?;
        held = hold;
        Ok((rule, profile.inspects_at(&question.target.destination)))
    });
    let waits = held
        .as_ref()
        .map(|hold| format!("it waits for a person to approve the {} {}", hold.kind.name(), hold.target));

    let (outcome, reason, rule, message, fix) = match &decision {
        Ok((rule, _)) if held.is_some() => ("hold", "approval-pending", Some(&rule.id), waits.as_ref(), None),
        Ok((rule, _)) => ("allow", "allowed", Some(&rule.id), None, None),
        Err(refusal) => {
            ("deny", refusal.reason.code(), refusal.rule.as_ref(), Some(&refusal.message), Some(&refusal.fix))
        }
    };
    let allowing = decision.as_ref().ok();
    let credential = allowing.and_then(|(rule, _)| Some(&rule.credential.as_ref()?.name));
    let printed = if settings.json {
        output::json(&json!({
            "target": shown,
            "method": method,
            "profile": profile.name,
            "outcome": outcome,
            "reason": reason,
            "rule": rule,
            "message": message,
            "fix": fix,
            "inspected": allowing.map(|(_, is_inspected)| is_inspected),
            "credential": credential,
            "api": allowing.and_then(|(rule, _)| Some(rule.api.as_ref()?.key())),
            "max_tokens": allowing.and_then(|(rule, _)| rule.max_tokens),
            "max_requests": allowing.and_then(|(rule, _)| rule.max_requests),
        }))
    } else {
        let why = message.map(|message| format!("{reason}: {message}")).unwrap_or_default();
        output::line(format_args!("{outcome} {method} {shown}"))
            .and_then(|()| {
                output::explanation(&why, rule.map_or("", String::as_str), fix.map_or("", String::as_str))
            })
            .and_then(|()| {
                allowing
                    .iter()
                    .flat_map(|(rule, inspected)| terms(rule, *inspected))
                    .try_for_each(output::line)
            })
    };
    if decision.is_ok() && held.is_none() {
        printed.map(|()| CommandResult::Yes)
    } else {
        Ok(CommandResult::No)
    }
}

/// What else happens to an allowed request.
fn terms(rule: &Rule, is_inspected: bool) -> Option<String> {
    let terms = [
        is_inspected.then(|| "TLS inspected".to_owned()),
        rule.credential.as_ref().map(credential_term),
        rule.deny_json.as_ref().map(|_| "its body checked by deny_json".to_owned()),
        rule.api.as_ref().map(ToString::to_string),
        rule.max_tokens.map(|limit| format!("at most {limit} tokens")),
        rule.max_requests.map(|limit| format!("at most {limit} requests")),
        rule.credential_over_http.then(|| "plain HTTP only to the host's loopback".to_owned()),
    ];
    let terms: Vec<_> = terms.into_iter().flatten().collect();
    (!terms.is_empty()).then(|| format!("  with  {}", terms.join(", ")))
}

fn credential_term(credential: &Credential) -> String {
    let name = &credential.name;
    let place = credential.query.as_ref().map(|parameter| format!(" as ?{parameter}=")).unwrap_or_default();
    match &credential.source {
        SecretSource::Aws(keys) => format!("a signature for {} in {} by `{name}`", keys.service, keys.region),
        SecretSource::Oauth(client) => {
            format!("the credential `{name}` added{place} (a token from {})", client.token_url)
        }
        SecretSource::Command(_) => format!("the credential `{name}` added{place} (made by a command)"),
        SecretSource::Variable(_) | SecretSource::File(_) => format!("the credential `{name}` added{place}"),
    }
}

impl<'a> Question<'a> {
    fn read(options: &'a Explain, method: &'a str) -> Result<Self, Refusal> {
        let url = options.url.trim().split('#').next().unwrap_or_default();
        let (scheme, rest) = url.split_once("://").unwrap_or(("https", url));
        let (kind, scheme) = match scheme.to_ascii_lowercase().as_str() {
            "ws" => (Kind::WebSocket, "http"),
            "wss" => (Kind::WebSocket, "https"),
            "tcp" => (Kind::Tcp, "https"),
            _ => (Kind::Http, scheme),
        };
        if kind == Kind::Tcp {
            Destination::parse(rest, None)?;
        }
        let update = |name: &String| {
            let bare = name.trim_start_matches(':');
            let whole =
                if bare.starts_with("refs/") { bare.to_owned() } else { format!("refs/heads/{bare}") };
            RefUpdate { name: whole, commit: "a commit".to_owned(), is_delete: name.starts_with(':') }
        };
        let push = Push { updates: options.pushed.iter().map(update).collect(), has_options: false };
        Ok(Self {
            kind,
            target: Target::parse(&format!("{scheme}://{rest}"))?,
            method,
            query: rest.split_once('?').map(|(_, query)| query),
            push: Some(push).filter(|push| !push.updates.is_empty()),
            address: options.address,
        })
    }

    fn shown(&self) -> String {
        match self.kind {
            Kind::Http => self.target.to_string(),
            Kind::WebSocket => self.target.to_string().replacen("http", "ws", 1),
            Kind::Tcp => format!("tcp://{}", self.target.destination),
        }
    }

    fn decide<'p>(
        &self,
        policy: &Policy,
        profile: &'p Profile,
        own: &OwnAddresses,
    ) -> Result<(&'p Arc<Rule>, Option<Hold>), Refusal> {
        let Target { scheme, destination, path } = &self.target;
        let tunnel = profile.decide_fetch(destination, FetchAttempt::Tunnel);
        let is_tls = *scheme == Scheme::Https;
        let is_unread = is_tls && tunnel.is_ok() && !profile.inspects_at(destination);
        let as_a_tunnel = |rule: &'p Arc<Rule>| (rule, profile.hold(rule, destination, FetchAttempt::Tunnel));
        let (rule, hold) = match self.kind {
            Kind::Tcp => tunnel.and_then(|rule| {
                if rule.is_tcp { Ok(as_a_tunnel(rule)) } else { Err(needs_tls(destination).by(&rule.id)) }
            })?,
            _ if self.method == "CONNECT" || is_unread => as_a_tunnel(tunnel?),
            _ => {
                let push_path = format!(
                    "{}/git-receive-pack",
                    path.trim_end_matches('/').trim_end_matches("/git-receive-pack")
                );
                let method = self.method;
                let path = if self.push.is_some() { &push_path } else { path };
                let query = self.query;
                let push = self.push.as_ref();
                let is_websocket = self.kind == Kind::WebSocket;
                let request = Request {
                    method,
                    path,
                    query,
                    is_tls,
                    has_body: matches!(method, "POST" | "PUT" | "PATCH"),
                    is_websocket,
                    push,
                };
                let rule = profile.decide_fetch(destination, FetchAttempt::Request(request))?;
                let query = query.unwrap_or_default();
                let added = rule.credential.as_ref();
                profile.keys_at(&destination.host).map(|keys| keys.check_query(query, added)).transpose()?;
                policy.distinctive_placeholders().check_url(path, query, added)?;
                // With no query, the operation would be in a body, which `explain` doesn't have.
                if let Some(ApiRule::Graphql(allowed)) =
                    rule.api.as_ref().filter(|_| !query.is_empty() && !request.has_body)
                {
                    graphql::judge(allowed, query, &graphql::Body::None, &|| false)
                        .map_err(|refusal| refusal.by(&rule.id))?;
                }
                (rule, profile.hold(rule, destination, FetchAttempt::Request(request)))
            }
        };
        let guard = Guard::for_rule(profile, rule, own);
        guard.without_lookup(policy, destination).transpose()?;
        self.address
            .map(|ip| guard.vet(SocketAddr::new(ip, destination.port)))
            .transpose()
            .map(|_| (rule, hold))
    }
}
