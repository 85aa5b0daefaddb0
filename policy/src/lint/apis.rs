//! Findings about the rules that judge an API's calls.

use super::{Finding, note, warning};
use crate::{ApiRule, NamePatterns, Profile, Rule, SecretSource};

pub(super) fn findings(profile: &Profile, rule: &Rule) -> Vec<Finding> {
    let mut findings = Vec::from_iter(
        [plain_credential(rule), made_credential(rule), wide_signature(rule)].into_iter().flatten(),
    );
    let Some(api) = &rule.api else { return findings };
    let admits_all = |names: &NamePatterns| names.patterns().iter().any(|pattern| pattern == "*");
    match api {
        ApiRule::Meter(meter) => {
            if rule.max_tokens.is_none() {
                findings.push(note(
                    "no-token-cap",
                    rule,
                    "tokens are counted, with no limit".to_owned(),
                    "set max_tokens",
                ));
            }
            if !meter.allowed_reach.patterns().is_empty() {
                let message = format!(
                    "the provider's servers may act for the sandbox, outside the trace: {}",
                    meter.allowed_reach
                );
                findings.push(warning("provider-reach", rule, message, "remove allow_provider_reach"));
            }
        }
        ApiRule::Mcp(mcp) => {
            if admits_all(&mcp.tools) || admits_all(&mcp.methods) {
                let message = "admits whatever tool or method the server gains".to_owned();
                findings.push(note("any-call", rule, message, "list them by name"));
            }
            if rule.paths.is_none() && rule.credential.is_some() {
                let message =
                    "an MCP message and the credential can be posted to any path of the host".to_owned();
                findings.push(warning("mcp-any-path", rule, message, "set `paths` to the server's endpoint"));
            }
        }
        ApiRule::Graphql(graphql) if admits_all(&graphql.mutations) => {
            findings.push(note("any-call", rule, "admits every mutation".to_owned(), "list them by name"));
        }
        ApiRule::Graphql(_) => {}
    }
    findings.extend(unjudged(profile, rule, api));
    findings
}

/// Another rule that posts with the same credential, or with none where this has none, and judges no call.
fn unjudged(profile: &Profile, rule: &Rule, api: &ApiRule) -> Option<Finding> {
    let is_rival = |other: &&std::sync::Arc<Rule>| {
        other.host.covers(&rule.host)
            && other.api.is_none()
            && other.git.is_none()
            && other.credential == rule.credential
            && other.admits_method("POST")
            && other.ports.iter().any(|port| rule.ports.contains(port))
    };
    let other = profile.rules.iter().find(is_rival)?;
    let message =
        format!("{} takes other POSTs to the same account, which `{}` doesn't judge", other.id, api.key());
    let finding = if other.paths.is_none() { warning } else { note };
    Some(finding("unjudged-calls", rule, message, "give the other rule only the paths that it needs"))
}

fn plain_credential(rule: &Rule) -> Option<Finding> {
    let message = "the credential goes unencrypted to whatever listens on that port of the host's loopback";
    rule.credential_over_http
        .then(|| note("credential-over-http", rule, message.to_owned(), "serve it over TLS"))
}

/// What the host does to make the rule's credential, and which may not last.
fn made_credential(rule: &Rule) -> Option<Finding> {
    let credential = rule.credential.as_ref()?;
    for part in [credential].into_iter().chain(credential.parts()) {
        match &part.source {
            SecretSource::Command(words) => {
                let message =
                    format!("the host runs {words:?}, with the operator's rights, to make `{}`", part.name);
                return Some(note(
                    "host-command",
                    rule,
                    message,
                    "keep all that it reads out of the sandbox's reach",
                ));
            }
            SecretSource::Oauth(client)
                if client
                    .refresh_token
                    .as_ref()
                    .is_some_and(|token| !matches!(token.source, SecretSource::File(_))) =>
            {
                let message = format!(
                    "if the server replaces the refresh token of `{}`, the new one is lost at exit",
                    part.name
                );
                return Some(warning(
                    "refresh-token-not-kept",
                    rule,
                    message,
                    "keep that token in a `from_file`",
                ));
            }
            _ => {}
        }
    }
    None
}

/// A signature is as strong as its key wherever the rule doesn't narrow it.
fn wide_signature(rule: &Rule) -> Option<Finding> {
    let keys = rule.credential.as_ref()?.aws()?;
    let message = match keys.service.as_str() {
        _ if rule.paths.is_none() && rule.api.is_none() => {
            format!("any request to {} is signed", keys.service)
        }
        "s3" if rule.admits_method("PUT") => {
            "a signed PUT can copy from any object that the key may read".to_owned()
        }
        _ => return None,
    };
    Some(note("wide-signature", rule, message, "narrow the key's own rights"))
}
