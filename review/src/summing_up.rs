//! The review's opening and its end, which follow from its controls and the policy.

use outgate_policy::{Policy, Size};

use crate::catalogue::Catalogue;
use crate::{Area, Control, Grade, Inputs, Procedure, Source, Threat, Verdict, some_of};

/// The network, and DNS and packages.
const MUST_HOLD: [usize; 2] = [4, 5];
/// Those two, the boundary, the filesystem and secrets.
const MUST_BE_KNOWN: [usize; 5] = [1, 2, 4, 5, 6];

fn find<'a>(areas: &'a [Area], id: &str) -> Option<&'a Control> {
    areas.iter().flat_map(|area| &area.controls).find(|control| control.id == id)
}

fn tested(areas: &[Area], id: &str) -> Grade {
    let evidence = find(areas, id)
        .and_then(|control| control.evidence.iter().find(|found| found.source == Source::Tested));
    evidence.map_or(Grade::Unknown, |found| found.result)
}

pub(crate) fn verdict(areas: &[Area]) -> (Verdict, Vec<String>) {
    let named = |lead: &str, is_it: &dyn Fn(usize, &Control) -> bool| {
        let found =
            areas.iter().flat_map(|area| area.controls.iter().filter(|control| is_it(area.number, control)));
        let ids: Vec<_> = found.map(|control| control.id.as_str()).collect();
        (!ids.is_empty()).then(|| format!("{lead}: {}.", ids.join(", ")))
    };
    let is_broken =
        |area, control: &Control| MUST_HOLD.contains(&area) && tested(areas, &control.id) == Grade::Fail;
    let broken = named("Tests of the network, DNS or packages failed", &is_broken);
    let failed =
        named("These fail", &|area, control| control.result == Grade::Fail && !is_broken(area, control));
    let unknown = named("These must be known, and are not", &|area, control| {
        MUST_BE_KNOWN.contains(&area) && control.result == Grade::Unknown
    });
    let verdict = match (&broken, &failed, &unknown) {
        (Some(_), ..) => Verdict::NotFit,
        (_, None, None) => Verdict::Sensitive,
        _ => Verdict::NonSensitive,
    };
    (verdict, [broken, failed, unknown].into_iter().flatten().collect())
}

pub(crate) fn isolated(catalogue: &Catalogue, areas: &[Area]) -> Vec<String> {
    let passing = catalogue.questions().filter_map(|question| {
        let control = find(areas, &question.id).filter(|control| control.result == Grade::Pass)?;
        let sentence = question.isolates.as_ref()?;
        let is_a_claim = control.evidence.iter().any(|found| found.result == Grade::Unknown);
        Some(if is_a_claim { format!("{sentence} (The operator's claim.)") } else { sentence.clone() })
    });
    let is_open = |id: &&String| find(areas, id).is_some_and(|control| control.result != Grade::Pass);
    let others =
        catalogue.questions().filter(|question| question.isolates.is_some()).map(|question| &question.id);
    let others: Vec<_> = others.filter(is_open).map(String::as_str).collect();
    passing
        .chain(
            (!others.is_empty()).then(|| format!("Not isolated, or not shown to be: {}.", others.join(", "))),
        )
        .collect()
}

pub(crate) fn can_leave(inputs: &Inputs<'_>, areas: &[Area]) -> Vec<String> {
    let profile = inputs.profile;
    let fence = ["network.closed", "network.raw", "dns.forced"].map(|id| tested(areas, id));
    let mut ways = Vec::from_iter(match fence.into_iter().max() {
        Some(Grade::Pass) => None,
        Some(Grade::Fail) => {
            Some("Anything: cases got past the fence or the brokers, so no bound below holds.".to_owned())
        }
        _ => Some(
            "Perhaps anything: the fence was not proven, and the bounds below hold only if it does."
                .to_owned(),
        ),
    });
    if inputs.is_learning() {
        ways.push("Anything within the budget, to any public host: it ran with --learn.".to_owned());
    }
    let ports = inputs.ports();
    for channel in profile.channels(&ports).into_iter().filter(|channel| channel.bytes > Size(0)) {
        let has_it = |rule: &&std::sync::Arc<outgate_policy::Rule>| {
            if rule.max_bytes_out.is_some() {
                rule.id == channel.bound
            } else {
                channel.bound.ends_with("max_bytes_out")
            }
        };
        let mut hosts: Vec<_> =
            profile.rules.iter().filter(has_it).map(|rule| rule.host.to_string()).collect();
        hosts.dedup();
        if channel.bound.ends_with("max_bytes_out") {
            hosts.extend(ports.forward.iter().map(|port| format!("port {port} of the host")));
        }
        ways.push(match channel.name {
            "fetch" => format!("Up to {} to {}.", channel.bytes, some_of(hosts)),
            "dns" => format!("Up to {} in the names that it looks up.", channel.bytes),
            "published" => format!("Up to {} to the host, from its published ports.", channel.bytes),
            "packages" if profile.packages.records_unpinned => {
                format!("Up to {} in the names of packages, to the registries.", channel.bytes)
            }
            "packages" => "Which pinned packages it fetches, and when, unless they were staged.".to_owned(),
            _ => format!("Up to {} of uploads, once they are released.", channel.bytes),
        });
    }
    let notable = [
        ("accepts-writes", "Hosts that take writes"),
        ("open-web", "Rules under which it can reach any public server, an attacker's too"),
        ("task-rules", "Ceilings up to which whoever opens it may allow more"),
        ("unknown-hosts", "Settings under which a person may allow any public host"),
        ("uninspected", "Traffic that is relayed unread"),
        ("wildcard-names", "Wildcards under which its names reach outside name servers"),
        ("public-suffix", "Wildcards that anyone can get a name under"),
        ("auto-release", "Artifacts that leave with no review"),
        ("shared-credential", "Accounts that sandboxes share"),
    ];
    let findings = inputs.policy.findings(profile);
    for (code, lead) in notable {
        let rules: Vec<_> =
            findings.iter().filter(|finding| finding.code == code).map(|finding| &finding.rule).collect();
        ways.extend((!rules.is_empty()).then(|| format!("{lead}: {}.", some_of(rules))));
    }
    ways.push("Whatever an operator opens later, by an approval or with break-glass.".to_owned());
    ways.push("Its workspace, its output and the timing of its requests, with no bound.".to_owned());
    ways
}

pub(crate) fn evidence_remains(policy: &Policy, areas: &[Area]) -> Vec<String> {
    let standing = |id| match tested(areas, id) {
        Grade::Pass => "That was tested.",
        Grade::Fail => "A test of that FAILED.",
        _ => "That was not tested.",
    };
    let kept = |time: Option<std::time::Duration>| {
        time.map_or("until they are removed".to_owned(), |time| format!("for {}", crate::in_words(time)))
    };
    vec![
        format!("An event for every look-up, request, package and upload that a broker serves, written before anything is sent. {}", standing("network.recorded")),
        format!("Signed hash chains, a receipt and signed decisions. An edit by somebody who lacks the signing key shows. Putting files and rows back together to an earlier state shows only against an earlier export. {}", standing("audit.reach")),
        format!("Traces are kept {}. Artifacts are kept {}.", kept(policy.trace_retention), kept(policy.artifacts.retention)),
        policy.collector.as_ref().map_or("No copy of the trace is shipped.".to_owned(), |collector| format!("A copy of each event goes to {}.", collector.url)),
        "Not recorded: bodies, and what is inside an unread tunnel. Only `outgate run` records changes to files, and attempts that the fence stops.".to_owned(),
    ]
}

pub(crate) fn threats(catalogue: &Catalogue, areas: &[Area]) -> Vec<Threat> {
    let threat = |known: &crate::catalogue::Threat| {
        let controls = || known.controls.iter().filter_map(|id| find(areas, id));
        Threat {
            attack: known.attack.clone(),
            result: controls().map(|control| control.result).max().unwrap_or(Grade::Unknown),
            weak: controls()
                .filter(|control| control.result != Grade::Pass)
                .map(|control| control.id.clone())
                .collect(),
            remains: known.remains.clone(),
        }
    };
    catalogue.threat.iter().map(threat).collect()
}

pub(crate) fn runbook(inputs: &Inputs<'_>) -> Vec<Procedure> {
    let procedure = |to: &str, commands: &[&str]| Procedure {
        to: to.to_owned(),
        commands: commands.iter().map(|words| (inputs.command)(words)).collect(),
    };
    let credentials: std::collections::BTreeSet<_> = inputs
        .profile
        .fetch_credentials()
        .chain(inputs.profile.registry_credentials())
        .map(|credential| &credential.name)
        .collect();
    let rotate =
        format!("Revoke these at their issuers, and see where they were used: {}", some_of(&credentials));
    let mut steps = vec![
        procedure(
            "Cut one sandbox off, a group, or all",
            &["stop ID --note WHY", "stop --label KEY=VALUE", "stop --all"],
        ),
        procedure(
            "Keep the evidence",
            &[
                "trace export ID --to ID.bundle",
                &format!("trace verify --bundle ID.bundle --key {}", inputs.key),
            ],
        ),
        procedure("See what it did", &["report ID --to ID.html", "trace why ID", "artifacts list ID"]),
        procedure(
            "Find the cause. If the trace allowed it, the policy has a gap; if the trace lacks it, containment failed",
            &["policy explain URL", "run --profile check -- outgate check --gate"],
        ),
    ];
    steps.extend((!credentials.is_empty()).then(|| procedure(&rotate, &["trace show ID --json"])));
    steps.extend([
        procedure(
            "Take a bad package out of the store, once it is in packages.deny",
            &["pkg sbom ID", "pkg purge ECOSYSTEM:NAME"],
        ),
        procedure("Put a tighter policy in force, and go on", &["policy reload --note WHY", "resume ID"]),
    ]);
    steps
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Evidence;

    fn verdict_with(number: usize, source: Source, result: Grade) -> Verdict {
        let evidence = vec![Evidence { source, result, text: String::new() }];
        let control =
            Control { id: "x".to_owned(), question: String::new(), result, evidence, remedy: String::new() };
        verdict(&[Area { number, title: String::new(), controls: vec![control] }]).0
    }

    #[test]
    fn the_verdict_turns_on_the_area_the_source_and_the_grade() {
        let areas_with = |source, result, wanted| {
            Vec::from_iter((1..=11).filter(|number| verdict_with(*number, source, result) == wanted))
        };
        assert_eq!(areas_with(Source::Tested, Grade::Fail, Verdict::NotFit), [4, 5]);
        assert_eq!(areas_with(Source::Observed, Grade::Fail, Verdict::NonSensitive).len(), 11);
        assert_eq!(areas_with(Source::Tested, Grade::Unknown, Verdict::NonSensitive), [1, 2, 4, 5, 6]);
        assert_eq!(areas_with(Source::Policy, Grade::Warn, Verdict::Sensitive).len(), 11);
    }
}
