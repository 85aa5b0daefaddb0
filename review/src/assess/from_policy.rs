//! What the policy says of a control.

use outgate_policy::{Policy, Profile, SecretSource, Size};

use super::{Finding, Inputs};
use crate::Grade::{Fail, Pass, Unknown, Warn};
use crate::{in_words, some_of};

/// Above these, a budget for the network or a limit on the trace bounds little.
const MOST_THAT_BOUNDS_TRAFFIC: Size = Size::mib(4 << 10);
const MOST_THAT_BOUNDS_LOGS: Size = Size::mib(16 << 10);

pub(super) fn finding(id: &str, inputs: &Inputs<'_>) -> Option<Finding> {
    let Inputs { policy, profile, .. } = *inputs;
    let ports = inputs.ports();
    let findings = policy.findings(profile);
    let packages = &profile.packages;
    let linted = |codes: &[&str], otherwise: &str| {
        let found = findings.iter().filter(|finding| codes.contains(&finding.code));
        unless(
            found.map(|finding| format!("{} ({})", finding.rule, finding.message)).collect(),
            "",
            otherwise,
        )
    };
    let either = |is_good: bool, good: &str, bad: &str| {
        if is_good { (Pass, good.to_owned()) } else { (Warn, bad.to_owned()) }
    };
    let credentials = || profile.fetch_credentials().chain(profile.registry_credentials());
    let takes_anything = packages.records_unpinned && !packages.holds_unpinned;
    Some(match id {
        "network.closed" | "network.rules" | "dns.policy" if inputs.is_learning() => (Fail, "this sandbox ran with --learn, which admits every public host".to_owned()),
        "network.closed" => (Pass, format!("all is refused but what the profile's rules allow, of which it has {}", profile.rules.len())),
        "network.rules" | "network.private" if !ports.forward.is_empty() => (Warn, format!("these ports of the host's loopback are forwarded, and relayed unread: {}", some_of(ports.forward.iter().map(u16::to_string)))),
        "network.rules" => linted(&["shadowed", "bypassed", "public-suffix", "uninspected", "accepts-writes", "open-web", "task-rules", "unknown-hosts"], "every allowed host is inspected, and only read"),
        "network.private" => linted(&["private-addresses", "parent-resolves"], "no rule opens a private range"),
        "network.budget" => {
            let channels = profile.channels(&ports);
            let sum = |is_counted: &dyn Fn(&str) -> bool| Size(channels.iter().filter(|channel| is_counted(channel.name)).fold(0, |sum: u64, channel| sum.saturating_add(channel.bytes.0)));
            let is_bounded = sum(&|name| !["upload", "published"].contains(&name)) <= MOST_THAT_BOUNDS_TRAFFIC;
            (if is_bounded { Pass } else { Warn }, format!("the policy lets up to {} leave in a sandbox's life", sum(&|_| true)))
        }
        "dns.policy" => linted(&["wildcard-names", "open-web"], if profile.resolves { "only the exact names in the rules are looked up outside" } else { "names are steered, and only the exact names in the rules are looked up when they are fetched" }),
        "packages.pins" | "packages.gate" | "lifecycle.rerun" if packages.sources().next().is_none() => (Pass, "the profile has no registry".to_owned()),
        "packages.pins" => either(!takes_anything && !packages.weak_hashes, "a package needs a strong pin, or a person's approval", "unpinned packages, or weak hashes, are taken"),
        "packages.gate" => either(!takes_anything, "a lockfile that a sandbox changed stops the next one until it is accepted", "any package can be installed, though a changed lockfile must be accepted"),
        "lifecycle.rerun" => either(!packages.records_unpinned, "only pinned files are served", "what isn't pinned may resolve differently"),
        "packages.scripts" => either(packages.denies_scripts() || packages.registries.is_empty(), "no install script comes in, but by exception", "install scripts are recorded, and run"),
        "secrets.needed" | "secrets.scoped" | "secrets.lifetime" | "incident.rotation" if credentials().next().is_none() => (Pass, "the profile uses no credential".to_owned()),
        "secrets.needed" => {
            let wide = profile.rules.iter().filter(|rule| rule.credential.is_some() && rule.has_every_path());
            unless(wide.map(|rule| rule.id.clone()).collect(), "these add one for every path of their host: ", "each is added only for named paths, repositories or a registry")
        }
        "secrets.scoped" => linted(&["wide-credential", "shared-credential"], "each goes to one exact host"),
        "secrets.lifetime" => (Unknown, format!("the policy doesn't say how long these last: {}", some_of(credentials().map(|credential| &credential.name)))),
        "incident.rotation" => {
            let fixed = credentials().flat_map(|credential| credential.held_by_sender()).filter(|credential| match &credential.source { SecretSource::Variable(_) => true, SecretSource::File(path) => path.starts_with("/dev"), _ => false });
            unless(fixed.map(|credential| credential.name.clone()).collect(), "these are read once, from a variable or a pipe: ", "each is renewed, or read again when its file changes")
        }
        "resources.logs" => (if policy.max_trace_bytes <= MOST_THAT_BOUNDS_LOGS { Pass } else { Warn }, format!("each broker records up to {} for a sandbox, and then refuses it", policy.max_trace_bytes)),
        "audit.transfers" => linted(&["uninspected"], "no key of the policy turns the trace off, and no tunnel hides its requests"),
        "audit.reach" => either(policy.signing_key.is_some() || policy.collector.is_some(), "the signing key is the operator's, or events are shipped", "the signing key lies beside the trace, and no copy of the events is shipped"),
        "audit.retention" => (Unknown, format!("traces are kept {}; the policy doesn't say who may read them", policy.trace_retention.map_or("for ever".to_owned(), |time| format!("for {}", in_words(time))))),
        "files.review" | "files.uploads" | "artifacts.chosen" | "artifacts.scanned" | "artifacts.kept" if profile.upload.is_none() => (Pass, "the profile takes no uploads".to_owned()),
        "files.review" | "artifacts.chosen" => linted(&["auto-release"], "no artifact is released without a person"),
        "files.uploads" => linted(&["auto-release"], "they are kept under their digests, never unpacked to disk, and read only by a confined worker"),
        "artifacts.scanned" => {
            let any_type = profile.upload.iter().flat_map(|uploads| &uploads.kinds).any(|kind| kind.types.is_none());
            let gaps = [("malware", policy.scan.clamd.is_none()), ("unsafe types", any_type)].into_iter().filter(|(_, is_a_gap)| *is_a_gap);
            unless(gaps.map(|(what, _)| what.to_owned()).collect(), "nothing looks for: ", "clamd is set, and every kind has its allowed types")
        }
        "artifacts.kept" => policy.artifacts.retention.map_or((Warn, "they are kept until somebody purges them".to_owned()), |time| (Pass, format!("they are purged after {}", in_words(time)))),
        "lifecycle.store" => (Unknown, "a sandbox can't write to the store, and a file is served only under its pin; images and templates are out of sight".to_owned()),
        "approval.actions" => approvals(policy, profile),
        _ => return None,
    })
}

fn unless(found: Vec<String>, lead: &str, otherwise: &str) -> Finding {
    if found.is_empty() { (Pass, otherwise.to_owned()) } else { (Warn, format!("{lead}{}", some_of(found))) }
}

fn approvals(policy: &Policy, profile: &Profile) -> Finding {
    let mut held: Vec<_> =
        profile.rules.iter().filter(|rule| rule.holds_any()).map(|rule| rule.id.clone()).collect();
    let writes = policy
        .findings(profile)
        .into_iter()
        .filter(|finding| finding.code == "accepts-writes" && !held.contains(&finding.rule));
    let (grade, writes) = unless(
        writes.map(|finding| finding.rule).collect(),
        "these write with no approval: ",
        "no rule writes without one",
    );
    held.extend(profile.packages.holds_unpinned.then(|| "new packages".to_owned()));
    let kinds = profile.upload.iter().flat_map(|uploads| &uploads.kinds);
    held.extend(kinds.filter(|kind| kind.needs_approval).map(|kind| format!("the release of {}", kind.name)));
    let held = if held.is_empty() { "nothing".to_owned() } else { some_of(held) };
    (grade, format!("held for a person: {held}; {writes}"))
}
