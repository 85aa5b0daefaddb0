//! Each control has evidence that makes it fail or warn, from each source that can make it pass.

use std::collections::BTreeSet;

use outgate_policy::DEFAULT_PROFILE;
use serde_json::{Value, json};

use super::*;
use crate::observe::Kernel;

const TIGHT_POLICY: &str = r#"version = 1
[trace]
signing_key = "key"
[scan]
clamd = "/run/clamd.sock"
[artifacts]
retention = "36h"
[artifacts.destinations.out]
folder = "out"
[credentials.key]
from_file = "secret"
[packages]
install_scripts = "deny"
[packages.registries.npm]
url = "https://npm.test/"
[upload]
types = ["text"]
[[fetch.allow]]
host = "ok.test"
methods = ["GET"]
"#;

/// Each with a text of the tight policy, and what takes its place.
const LOOSE_POLICIES: &[(&str, &str, &str)] = &[
    ("network.rules audit.transfers approval.actions", "methods = [\"GET\"]", "inspect = false"),
    ("network.private", "methods", "addresses = ['10.0.0.0/8']\nmethods"),
    ("network.rules network.private", "[scan]", "[run]\nforward = [5432]\n[scan]"),
    ("network.budget", "methods", "max_bytes_out = '100GiB'\nmethods"),
    ("dns.policy", "ok.test", "*.ok.test"),
    ("packages.pins packages.gate lifecycle.rerun", "[packages]", "[packages]\nunpinned = 'record'"),
    ("packages.scripts", "install_scripts = \"deny\"", ""),
    ("secrets.needed secrets.scoped", "methods", "credential = 'key'\nmethods"),
    ("secrets.lifetime", "methods", "credential = 'key'\nmethods"),
    (
        "incident.rotation",
        "[packages.registries.npm]",
        "[credentials.fixed]\nfrom_env = 'KEY'\n[packages.registries.npm]\ncredential = 'fixed'",
    ),
    ("resources.logs", "[trace]", "[trace]\nmax_bytes = '100GiB'"),
    ("audit.reach", "signing_key = \"key\"", ""),
    (
        "files.review files.uploads artifacts.chosen",
        "[upload]",
        "[upload]\nauto_release = { artifacts = 'out' }",
    ),
    ("artifacts.scanned", "clamd = \"/run/clamd.sock\"", ""),
    ("artifacts.scanned", "types = [\"text\"]", ""),
    ("artifacts.kept", "retention = \"36h\"", ""),
];

fn folder(path: &str, is_a_layer: bool) -> Value {
    json!({ "path": path, "is_writable": true, "is_read_only": false, "is_a_layer": is_a_layer, "identity": [0, 0] })
}

/// A sandbox under gVisor, on the kernel that this test runs on.
fn tight_observations() -> Value {
    json!({
        "outgate_observations": 1,
        "boundary": {
            "kernel": Kernel::here(), "is_gvisor": true, "capabilities": 0, "has_seccomp": true,
            "gains_no_privileges": true, "devices": [], "displays": [], "metadata_routes": [], "listening": [],
            "network": { "interfaces": [], "has_ipv6_route": false }, "has_a_real_interface": false, "nameservers": [],
        },
        "files": {
            "workspace": folder("/work", true), "home": folder("/home/agent", true), "caches": [], "mounts": [], "keys": [],
            "other_homes": [], "runtime_sockets": [], "agent_sockets": [], "links_out": [], "workspace_entries": 1,
            "is_partial": false,
        },
        "limits": {
            "cpu": { "at": 1000 }, "memory": { "at": 1 << 30 }, "processes": { "at": 100 }, "workspace_size": 1 << 30,
            "descriptors_each": 1024,
        },
        "secrets": { "variables": [], "histories": [], "processes": [] },
        "search": { "secrets": [], "keys": [], "state_folders": [], "is_complete": true },
    })
}

/// Each with a place in the tight observations, and what is found there instead.
fn loose_observations() -> Vec<(&'static str, &'static str, Value)> {
    let host_folder = json!([crate::observe::Folder::at("/usr".as_ref())]);
    vec![
        (
            "boundary.kind boundary.kernel boundary.namespaces resources.children",
            "/boundary/is_gvisor",
            json!(false),
        ),
        ("boundary.privileges", "/boundary/capabilities", json!(1 << 21)),
        ("boundary.privileges", "/boundary/gains_no_privileges", json!(false)),
        ("boundary.sockets", "/files/runtime_sockets", json!(["/run/docker.sock"])),
        ("boundary.sockets", "/files/agent_sockets", json!(["/tmp/agent"])),
        ("boundary.host-paths", "/files/mounts", host_folder),
        ("boundary.host-paths", "/files/mounts", json!([crate::observe::Folder::at("/usr/bin".as_ref())])),
        ("boundary.devices", "/boundary/devices", json!(["/dev/kvm"])),
        ("boundary.metadata", "/boundary/metadata_routes", json!(["default"])),
        ("boundary.desktop", "/boundary/displays", json!([":0"])),
        ("files.writable", "/files/mounts", json!([folder("/data", false)])),
        ("files.home", "/files/home", folder("/home/me", false)),
        ("files.keys", "/files/keys", json!(["/home/me/.ssh"])),
        ("files.keys", "/search/keys", json!(["/mnt/me/.aws"])),
        ("files.caches", "/files/caches", json!([folder("/home/me/.npm", false)])),
        ("files.links", "/files/links_out", json!(["a to /etc"])),
        ("files.links", "/files/is_partial", json!(true)),
        ("files.others", "/files/other_homes", json!(["/home/other"])),
        ("files.others", "/search/state_folders", json!(["/srv/state"])),
        ("files.keys files.others secrets.readable", "/search/is_complete", json!(false)),
        ("resources.cpu", "/limits/cpu", json!("none")),
        ("resources.memory", "/limits/memory", json!("none")),
        ("resources.processes", "/limits/processes", json!({ "at": 4_000_000 })),
        ("resources.disk", "/limits/workspace_size", Value::Null),
        ("resources.descriptors", "/limits/descriptors_each", Value::Null),
        ("resources.ports", "/boundary/listening", json!(["0.0.0.0:80"])),
        ("dns.forced", "/boundary/nameservers", json!(["192.0.2.1"])),
        ("secrets.readable", "/secrets/variables", json!(["TOKEN"])),
        ("secrets.readable", "/secrets/histories", json!([".bash_history"])),
        ("secrets.readable", "/secrets/processes", json!(["/proc/1"])),
        ("secrets.readable", "/search/secrets", json!(["/srv/.env"])),
    ]
}

struct Deployment {
    policy: String,
    observed: Value,
    /// The detail of `sandbox.open`.
    opening: Value,
    results: Vec<Row>,
    answers: String,
}

impl Deployment {
    /// Every case has passed.
    fn tight() -> Self {
        let passed = |case: outgate_fixtures::Case| {
            let scope = if case.self_only {
                outgate_fixtures::Scope::OwnSetUp
            } else {
                outgate_fixtures::Scope::Deployment
            };
            serde_json::from_value(json!({
                "id": case.id, "result": "pass", "why": "", "kind": "", "shows": "", "control": case.control,
                "scope": scope, "moot": false, "network": { "interfaces": [], "has_ipv6_route": false },
            }))
            .unwrap()
        };
        Self {
            policy: TIGHT_POLICY.to_owned(),
            observed: tight_observations(),
            opening: json!({ "command": ["agent"], "ttl_ms": 1000 }),
            results: outgate_fixtures::cases(&[]).unwrap().into_iter().map(passed).collect(),
            answers: Answers::blank()
                .unwrap()
                .replace("\"unknown\"", "\"pass\"")
                .replace("claim = \"\"", "claim = \"So.\""),
        }
    }

    fn review(&self) -> Review {
        let policy = Policy::parse(&self.policy).unwrap();
        let opening = json!({
            "v": 1, "seq": 1, "prev": "", "time": "", "sandbox": "s", "broker": "control", "request": "", "profile": "",
            "policy": "", "event": "sandbox.open", "target": "", "outcome": "allow", "reason": "", "bytes_out": 0,
            "bytes_in": 0, "detail": self.opening,
        });
        review(&Inputs {
            policy: &policy,
            profile: &policy.profiles[DEFAULT_PROFILE],
            observed: Some(&serde_json::from_value(self.observed.clone()).unwrap()),
            results: &self.results,
            answers: &Answers::parse(&self.answers).unwrap(),
            opening: Some(&serde_json::from_value(opening).unwrap()),
            key: String::new(),
            command: &str::to_owned,
        })
        .unwrap()
    }
}

/// The controls for which `source` has evidence that passes, or with `false`, that doesn't.
fn graded(review: &Review, source: Source, passes: bool) -> BTreeSet<String> {
    let has_it = |control: &&Control| {
        control.evidence.iter().any(|found| found.source == source && (found.result == Grade::Pass) == passes)
    };
    review.controls().filter(has_it).map(|control| control.id.clone()).collect()
}

/// Each deployment must take the pass from its controls, and together they must take every pass of this source.
fn assert_each_can_fail(source: Source, loose: Vec<(&str, Deployment)>, always_true: &[&str]) {
    let passing = graded(&Deployment::tight().review(), source, true);
    let mut shown = BTreeSet::from_iter(always_true.iter().map(|id| (*id).to_owned()));
    for (ids, deployment) in loose {
        let failing = graded(&deployment.review(), source, false);
        for id in ids.split(' ') {
            assert!(passing.contains(id) && failing.contains(id), "{id}");
            shown.insert(id.to_owned());
        }
    }
    assert_eq!(shown, passing);
}

#[test]
fn the_tight_deployment_passes_everything() {
    let review = Deployment::tight().review();
    let others = Vec::from_iter(
        review.controls().filter(|control| control.result != Grade::Pass).map(|control| &control.id),
    );
    assert_eq!((others, review.verdict), (Vec::new(), crate::Verdict::Sensitive));
    assert!(review.evidence_remains.iter().any(|line| line.contains("for 1day 12h")));
}

#[test]
fn every_pass_that_is_read_from_the_policy_can_be_lost() {
    let loosen = |(ids, text, instead): &(&'static str, &str, &str)| {
        (*ids, Deployment { policy: TIGHT_POLICY.replace(text, instead), ..Deployment::tight() })
    };
    // No policy can allow by default. The cases show whether the deployment keeps to that.
    assert_each_can_fail(Source::Policy, LOOSE_POLICIES.iter().map(loosen).collect(), &["network.closed"]);
}

#[test]
fn every_pass_that_is_observed_can_be_lost() {
    let loosen = |(ids, place, instead): (&'static str, &str, Value)| {
        let mut deployment = Deployment::tight();
        *deployment.observed.pointer_mut(place).unwrap() = instead;
        (ids, deployment)
    };
    let mut loose = Vec::from_iter(loose_observations().into_iter().map(loosen));
    let by_hand = Deployment { opening: json!({}), ..Deployment::tight() };
    loose.push(("resources.time lifecycle.lifetime audit.command audit.files", by_hand));
    assert_each_can_fail(Source::Observed, loose, &[]);
}

#[test]
fn every_control_fails_by_a_case_or_a_claim_and_then_claims_no_isolation() {
    let mut deployment = Deployment::tight();
    deployment.answers = deployment.answers.replace("\"pass\"", "\"fail\"");
    for row in deployment.results.iter_mut() {
        row.result = outgate_fixtures::Verdict::Fail;
    }
    let review = deployment.review();
    let observed_or_read = BTreeSet::from_iter(
        loose_observations()
            .into_iter()
            .map(|(ids, ..)| ids)
            .chain(LOOSE_POLICIES.iter().map(|(ids, ..)| *ids))
            .flat_map(|ids| ids.split(' ')),
    );
    for control in review.controls() {
        assert!(
            control.result == Grade::Fail || observed_or_read.contains(control.id.as_str()),
            "{}",
            control.id
        );
    }
    for question in Catalogue::read().unwrap().questions() {
        let passes =
            review.controls().any(|control| control.id == question.id && control.result == Grade::Pass);
        assert!(
            question.isolates.as_ref().is_none_or(|sentence| review.isolated.contains(sentence) == passes)
        );
    }
    assert_eq!(review.verdict, crate::Verdict::NotFit);
    assert!(review.can_leave[0].starts_with("Anything"));
    assert!(review.evidence_remains[..2].iter().all(|line| line.ends_with("FAILED.")));
}

#[test]
fn the_ports_that_a_run_was_given_by_flags_are_ways_out() {
    let opening = json!({ "command": [], "forwarded": [5432], "published": [5173] });
    let ways = Deployment { opening, ..Deployment::tight() }.review().can_leave.join("\n");
    assert!(ways.contains("port 5432 of the host") && ways.contains("from its published ports"), "{ways}");
}
