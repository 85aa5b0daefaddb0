use proptest::prelude::*;

use super::*;

const WILDCARD: &str = "[fetch]\ndeny = ['no.ok.test']\n[[fetch.allow]]\nhost = '*.ok.test'\n";

fn name_verdict(policy: &Policy, name: &str) -> &'static str {
    match policy.profiles[DEFAULT_PROFILE].decide_name(&Host::parse(name).unwrap()) {
        Ok(NameDecision::Allowed(_) | NameDecision::Fetch(_)) => "fetch",
        Ok(NameDecision::Packages(_)) => "packages",
        Ok(NameDecision::Upload) => "upload",
        Ok(NameDecision::Loopback) => "loopback",
        Err(refusal) => refusal.reason.code(),
    }
}

#[test]
fn names_below_localhost_are_the_sandbox_itself_unless_the_policy_says_otherwise() {
    let policy = policy("[fetch]\ndeny = ['no.localhost']\n[[fetch.allow]]\nhost = 'ok.localhost'");
    let names =
        ["localhost", "a.b.localhost", "ok.localhost", "no.localhost", "localhost.test", "mylocalhost"];
    let expected = ["loopback", "loopback", "fetch", "host-denied", "host-not-allowed", "host-not-allowed"];
    assert_eq!(names.map(|name| name_verdict(&policy, name)), expected);
}

#[test]
fn an_empty_policy_allows_nothing() {
    let policy = policy("");
    assert_eq!(get(&policy, "https://ok.test/"), "host-not-allowed");
    assert_eq!(name_verdict(&policy, "ok.test"), "host-not-allowed");
    assert_eq!(policy.profiles[DEFAULT_PROFILE].decide_upload().unwrap_err().reason, Reason::UploadsDisabled);
}

#[test]
fn a_wildcard_covers_whole_labels_below_its_name() {
    let policy = policy(WILDCARD);
    for (host, expected) in [
        ("a.ok.test", "allow"),
        ("a.b.OK.test.", "allow"),
        ("ok.test", "host-not-allowed"),
        ("evilok.test", "host-not-allowed"),
        ("a.ok.test.evil.test", "host-not-allowed"),
        ("no.test\0.ok.test", "host-invalid"),
        ("no.test%00.ok.test", "host-invalid"),
        ("a.ok.test@no.test", "host-invalid"),
        ("a..ok.test", "host-invalid"),
        ("no.ok.test..", "host-invalid"),
        ("a.ok.test:+443", "host-invalid"),
        ("NO.ok.test", "host-denied"),
        ("no.ok.test.", "host-denied"),
        ("ｎｏ.ok.test", "host-denied"),
        ("a.ok.test:9999", "port-not-allowed"),
    ] {
        assert_eq!(get(&policy, &format!("https://{host}/")), expected, "{host:?}");
    }
}

#[test]
fn advice_is_never_a_rule_that_could_not_work() {
    let policy = policy(&format!(
        "{WILDCARD}[[fetch.allow]]\nhost = 'no.ok.test'\n[[fetch.allow]]\nhost = '10.0.0.1'"
    ));
    let warnings: Vec<_> = policy.warnings.iter().map(|warning| warning.fix.as_str()).collect();
    assert_eq!(warnings, ["remove one of the two", "to reach it, add addresses = [\"10.0.0.1/32\"]"]);
    assert_eq!(get(&policy, "http://169.254.169.254/"), "address-forbidden");
    let refusal =
        policy.profiles[DEFAULT_PROFILE].decide_name(&Host::parse("10.0.0.2").unwrap()).unwrap_err();
    assert!(refusal.fix.ends_with("addresses = [\"10.0.0.2/32\"]"), "{refusal}");
}

#[test]
fn methods_and_paths_narrow_a_rule() {
    let policy =
        policy("[[fetch.allow]]\nhost = 'ok.test'\nmethods = ['get']\npaths = ['/pub/**', '/v/*.json']");
    for (method, path, expected) in [
        ("GET", "/pub/a/b", "allow"),
        ("HEAD", "/pub", "allow"),
        ("GET", "/pub/@scope%2Fname", "allow"),
        ("GET", "/v/a.json?x=1", "allow"),
        ("POST", "/pub/a", "method-not-allowed"),
        ("GET", "/public", "path-not-allowed"),
        ("GET", "/v/a/b.json", "path-not-allowed"),
        ("GET", "/v/a%2fb.json", "path-not-allowed"),
        ("GET", "/pub/../x", "path-ambiguous"),
        ("GET", "/pub/%2E%2e/x", "path-ambiguous"),
        ("GET", "/pub/..%2fx", "path-ambiguous"),
        ("GET", "/pub/..;/x", "path-ambiguous"),
        ("GET", "/pub/..\\x", "path-ambiguous"),
    ] {
        assert_eq!(
            verdict(&policy, DEFAULT_PROFILE, method, &format!("ok.test{path}")),
            expected,
            "{method} {path}"
        );
    }
}

#[test]
fn a_profile_inherits_denies_and_registries_but_no_allow() {
    let policy = policy(&format!(
        "{WILDCARD}[[fetch.allow]]\nhost = 'top.test'\n[upload]\n[packages]\nlockfiles = ['Cargo.lock']\n\
         [packages.registries.npm]\nurl = 'https://npm.ok.test'\n\
         [[profiles.grading.fetch.allow]]\nhost = '*.ok.test'"
    ));
    for (host, expected) in [
        ("top.test", "host-not-allowed"),
        ("a.ok.test", "allow"),
        ("no.ok.test", "host-denied"),
        ("npm.ok.test", "registry-host"),
    ] {
        assert_eq!(verdict(&policy, "grading", "GET", host), expected, "{host}");
    }
    let grading = &policy.profiles["grading"];
    assert!(grading.upload.is_none() && grading.packages.lockfiles.is_empty());
    assert!(policy.profile("gradng").unwrap_err().contains("did you mean `grading`?"));
}

#[test]
fn names_are_steered_to_their_broker() {
    let policy = policy(
        "[[fetch.allow]]\nhost = '*.local'\n[[fetch.allow]]\nhost = '*.internal'\n\
         [[fetch.allow]]\nhost = 'db.svc.cluster.local'\n\
         [packages.registries.pypi]\nurl = 'https://python.test/simple'\naliases = ['files.python.test']",
    );
    for (name, expected) in [
        ("printer.local", "fetch"),
        ("files.python.test", "packages"),
        ("upload.outgate.internal", "upload"),
        ("other.outgate.internal", "host-not-allowed"),
        ("printer.local.svc.cluster.local", "search-suffix"),
        ("db.svc.cluster.local", "fetch"),
    ] {
        assert_eq!(name_verdict(&policy, name), expected, "{name}");
    }
    assert_eq!(get(&policy, "http://upload.outgate.internal/"), "own-address");
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn the_quick_reading_of_a_host_is_the_url_parsers(
        names in prop::collection::vec("((xn--|XN--|0x|ab--)?[a-fx0-9_A-]{0,4}\\.){0,3}(xn--|0x|[a-z]{60})?[a-fx0-9_-]{0,5}", 30),
    ) {
        for name in names {
            prop_assert_eq!(Host::parse(&name), Host::parse_any(&name), "{}", name);
        }
    }

    #[test]
    fn only_names_below_the_wildcard_are_allowed(text in "([a-cA-C0-9._@:%\\x00é-]|ok|test|no|\\.ok\\.test){1,6}") {
        if get(&policy(WILDCARD), &format!("https://{text}/")) == "allow" {
            let name = Target::parse(&text).unwrap().destination.host.to_string();
            prop_assert!(name.ends_with(".ok.test") && name != "no.ok.test", "{name}");
            prop_assert_eq!(Host::parse(&name).unwrap().to_string(), name);
        }
    }
}
