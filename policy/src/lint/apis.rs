//! Findings about the rules that judge an API's calls.

use super::{Finding, note, warning};
use crate::{ApiRule, NamePatterns, Profile, Rule};

pub(super) fn findings(profile: &Profile, rule: &Rule) -> Vec<Finding> {
    let mut findings = Vec::from_iter(plain_credential(rule));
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
