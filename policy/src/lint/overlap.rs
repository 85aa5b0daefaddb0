//! Rules that another rule or a deny entry makes void.

use std::sync::Arc;

use super::{Finding, sample, warning};
use crate::fetch::{DeniedPath, GitRule, fold};
use crate::path::PathPattern;
use crate::{HostPattern, Profile, Rule};

/// The usual one, and those that forges use beside it.
const SSH_PORTS: [u16; 5] = [22, 443, 2222, 7999, 29418];

/// The deny entry or registry that leaves the rule nothing.
pub(super) fn beaten_by<'a>(profile: &'a Profile, rule: &Rule) -> Option<&'a str> {
    let has_every_path = |denied: &DeniedPath| {
        let is_denied = |path: &PathPattern| fold(path.as_str()).is_some_and(|path| denied.covers(&path));
        rule.is_tcp || rule.paths.as_ref().is_some_and(|paths| paths.iter().all(is_denied))
    };
    let mut entries = profile.denies.entries.iter().filter(|(denial, _)| denial.host.covers(&rule.host));
    let entry = entries.find(|(denial, _)| denial.path.as_ref().is_none_or(has_every_path));
    let registry = match &rule.host {
        HostPattern::Exact(host) if host.name().is_some() => profile.registry_at(host),
        _ => None,
    };
    entry.map(|(_, id)| id.as_str()).or(registry.map(|registry| registry.id.as_str()))
}

/// A rule that no request is ever charged to.
pub(super) fn shadowed(profile: &Profile, rule: &Arc<Rule>) -> Option<Finding> {
    let earlier = || {
        neighbours(profile, rule)
            .0
            .into_iter()
            // What it holds waits whichever rule admits it.
            .filter(|_| !rule.holds_any())
            .find(|other| covers(other, rule) && rule.ports.iter().all(|port| other.ports.contains(port)))
            .map(|other| other.id.as_str())
    };
    let message =
        format!("never applies: {} takes all that it would", beaten_by(profile, rule).or_else(earlier)?);
    Some(warning("shadowed", rule, message, "remove one of the two, or narrow the other"))
}

/// A rule whose limits another rule lets the sandbox go round.
pub(super) fn bypassed(profile: &Profile, rule: &Arc<Rule>) -> Option<Finding> {
    let (earlier, later) = neighbours(profile, rule);
    // Without the same credential, another rule opens nothing of that account.
    let is_rival = |other: &&&Rule| {
        let name = |rule: &Rule| rule.credential.as_ref().map(|credential| credential.name.clone());
        other.ports.iter().any(|port| rule.ports.contains(port))
            && (name(rule).is_none() || name(rule) == name(other))
    };
    let is_narrowed = !rule.checks_bodies()
        && rule.max_requests.is_none()
        && !rule.holds_any()
        && (rule.methods.is_some() || rule.paths.is_some() || rule.git.is_some());
    let others = || earlier.iter().chain(&later);
    let wider =
        others().filter(is_rival).find(|other| is_narrowed && covers(other, rule) && !covers(rule, other));
    let takes_pushes =
        others().filter(is_rival).find(|other| rule.git.as_ref().is_some_and(|git| posts_to(other, git)));
    let has_ssh = |other: &&&Rule| other.is_tcp && other.ports.iter().any(|port| SSH_PORTS.contains(port));
    let message = match (wider, takes_pushes, others().find(has_ssh).filter(|_| rule.git.is_some())) {
        (Some(other), ..) => {
            format!("restricts nothing on a port that it shares with {}: rules add up", other.id)
        }
        (_, Some(other), _) => {
            format!("{} admits a push of any ref to its repositories: rules add up", other.id)
        }
        (.., Some(other)) => format!("{} lets git go round it, over SSH", other.id),
        _ => return None,
    };
    Some(warning("bypassed", rule, message, "narrow or remove the other rule"))
}

/// Whether `rule`, which checks no ref, admits the request that makes a push.
fn posts_to(rule: &Rule, git: &GitRule) -> bool {
    let pushes = git
        .repositories
        .iter()
        .flat_map(|name| ["", ".git"].map(|end| format!("{}{end}/git-receive-pack", name.0.as_str())));
    let has_path =
        |push: String| rule.paths.as_ref().is_none_or(|paths| paths.iter().any(|path| path.matches(&push)));
    rule.git.is_none()
        && !rule.checks_bodies()
        && rule.admits_method("POST")
        && pushes.into_iter().any(has_path)
}

/// The rules for the same hosts that are tried before `rule`, and after it.
fn neighbours<'a>(profile: &'a Profile, rule: &Arc<Rule>) -> (Vec<&'a Rule>, Vec<&'a Rule>) {
    let Some(host) = sample(&rule.host) else { return Default::default() };
    let mut earlier: Vec<_> = profile.rules_in_order(&host).map(|other| &**other).collect();
    let position = earlier.iter().position(|other| std::ptr::eq(*other, &**rule)).unwrap_or(0);
    let later = earlier.drain(position..).skip(1).collect();
    (earlier, later)
}

/// Whether `wide` admits every request that `narrow` does, on a port that both have. In doubt, it says no.
pub(crate) fn covers(wide: &Rule, narrow: &Rule) -> bool {
    let is_as_deep = match (wide.max_depth, &narrow.host) {
        (Some(depth), HostPattern::Below(_)) => {
            wide.host == narrow.host && narrow.max_depth.is_some_and(|other| other <= depth)
        }
        _ => true,
    };
    if !wide.host.covers(&narrow.host) || !is_as_deep {
        return false;
    }
    if wide.is_tcp || narrow.is_tcp {
        return wide.is_tcp;
    }
    let has_methods = match (&narrow.methods, &narrow.git) {
        (Some(methods), _) => methods.iter().all(|method| wide.admits_method(method)),
        (None, Some(_)) => wide.admits_method("GET") && wide.admits_method("POST"),
        (None, None) => wide.methods.is_none(),
    };
    let has_paths = wide.paths.as_ref().is_none_or(|wider| {
        narrow
            .paths
            .as_ref()
            .is_some_and(|paths| paths.iter().all(|path| wider.iter().any(|other| other.covers(path))))
    });
    let has_git =
        wide.git.as_ref().is_none_or(|wider| narrow.git.as_ref().is_some_and(|git| covers_git(wider, git)));
    let has_plain_http = wide.credential.is_none() || narrow.credential.is_some() || narrow.ports == [443];
    // A meter admits only the calls that it can read.
    let has_calls =
        wide.meter().is_none_or(|wider| narrow.meter().is_some_and(|meter| meter.provider == wider.provider));
    has_methods
        && has_calls
        && has_paths
        && has_git
        && has_plain_http
        && (wide.grants_websocket || !narrow.grants_websocket)
}

fn covers_git(wide: &GitRule, narrow: &GitRule) -> bool {
    narrow.repositories.iter().all(|name| wide.repositories.iter().any(|other| other.0.covers(&name.0)))
        && narrow.pushable.iter().all(|name| wide.pushable.iter().any(|other| other.matches(&name.0)))
        && (wide.may_fetch || !narrow.may_fetch)
        && (wide.may_delete || !narrow.may_delete)
}
