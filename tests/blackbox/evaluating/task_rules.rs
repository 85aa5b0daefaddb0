//! A sandbox's own rules, the rule for every host, and what a switch does about processes.

use super::*;

const CEILING: &str = "[fetch]\nmay_allow = ['*.ok.test', 'ok.test']\n";

fn gets(up: &Up, hosts: &[&str]) -> Vec<String> {
    hosts.iter().map(|host| outcome(up.get(&format!("https://{host}/")))).collect()
}

#[test]
fn a_rule_holds_for_its_own_sandbox_through_restarts_until_the_next_switch() {
    let world = World::new();
    let mut up = world.appliance(CEILING);
    world.open(1, "box --allow a.ok.test");
    world.open(2, "other");
    let hosts = ["a.ok.test", "b.ok.test"];
    assert_eq!(gets(up.from(2), &hosts), ["host-not-allowed"; 2]);
    assert_eq!(gets(up.from(1), &hosts), ["hello", "host-not-allowed"]);
    for role in [FETCH, "control"] {
        up.crash(role);
        assert_eq!(gets(&up, &hosts), ["hello", "host-not-allowed"]);
    }
    up.stop();
    let up = world.appliance(CEILING);
    assert_eq!(gets(&up, &hosts), ["hello", "host-not-allowed"]);
    assert_eq!([up.look_up("a.ok.test"), up.look_up("b.ok.test")].map(|code| code == 0), [true, false]);

    let read_only = json!([{ "host": "b.ok.test", "methods": ["GET"] }]);
    up.ask("POST /v1/sandboxes/box/switch", json!({ "profile": "default", "allow": read_only }));
    assert_eq!(gets(&up, &hosts), ["host-not-allowed", "hello"]);
    assert_eq!(up.fetch("POST", "https://b.ok.test/", b"x").reason(), "method-not-allowed");
    world.outgate("sandbox switch box default").exits(0);
    assert_eq!(gets(&up, &hosts), ["host-not-allowed"; 2]);

    let receipt = world.close(ID);
    let given = Vec::from_iter(receipt["allow"].as_array().unwrap().iter().map(|given| &given["rules"]));
    assert_eq!(given, [&json!([{ "host": "a.ok.test" }]), &read_only]);
    assert_eq!(receipt["rules"]["sandbox.allow[0] b.ok.test"]["requests"], 1);
    world.outgate("trace verify box").exits(0);
}

#[test]
fn a_rule_that_reaches_past_the_ceiling_is_refused_and_opens_nothing() {
    let world = World::new();
    world.write("key.txt", "a-secret-value");
    let up = world.appliance(&format!(
        "{CEILING}[credentials.key]\nfrom_file = 'key.txt'\n[profiles.shut.fetch]\nmay_allow = []"
    ));
    up.ask("POST /v1/sandboxes", json!({ "id": "box" }));
    for (rule, says) in [
        (json!({ "host": "no.test" }), "add \"no.test\" to fetch.may_allow"),
        (json!({ "host": "*" }), "may_allow"),
        (json!({ "host": "*.test" }), ""),
        (json!({ "host": "evilok.test" }), "may_allow"),
        (json!({ "host": "ok.test", "redirects": ["no.test"] }), "may_allow"),
        (json!({ "host": "ok.test", "credential": "key" }), "put this rule in the policy"),
        (json!({ "host": "ok.test", "addresses": ["127.0.0.0/8"] }), "private range"),
        (json!({ "host": "ok.test", "max_bytes_out": "1GiB" }), "add a budget"),
        (json!({ "host": "ok.test", "inspect": false }), "unread"),
        (json!({ "host": "ok.test", "secrets": "off" }), "secret"),
        (json!({ "host": "ok.test", "metods": ["GET"] }), "metods"),
    ] {
        let asked = json!({ "profile": "default", "allow": [rule] });
        for request in ["POST /v1/sandboxes", "POST /v1/sandboxes/box/switch"] {
            let (status, problem) = up.call(request, asked.clone());
            assert!(status == 400 && problem["detail"].as_str().unwrap().contains(says), "{rule}: {problem}");
        }
    }
    world
        .outgate("sandbox open --profile shut --allow ok.test")
        .exits(2)
        .says("profiles.shut.fetch.may_allow");
    world.outgate("sandbox open --allow https://ok.test/a").exits(2).says("ok.test");
    assert_eq!(world.outgate("sandbox list --json").rows().len(), 1);
}

#[test]
fn denies_hold_over_a_sandboxs_rule_and_a_lower_ceiling_takes_it_away() {
    let world = World::new();
    let deny = "deny = ['no.ok.test']\n";
    let up = world.appliance(&format!("{CEILING}{deny}"));
    world.open(1, "box --allow *.ok.test");
    assert_eq!(gets(up.from(1), &["a.ok.test", "no.ok.test"]), ["hello", "host-denied"]);
    world.set_policy(&format!("[fetch]\n{deny}"));
    world.outgate("policy reload").exits(0);
    assert_eq!(gets(&up, &["a.ok.test"]), ["host-not-allowed"]);
    assert_eq!(world.canary.connections(), 0);
}

#[test]
fn only_allowed_keeps_the_profiles_rules_for_the_named_hosts_alone() {
    let world = World::new();
    world.write("key.txt", "a-secret-value");
    let rules =
        "[[fetch.allow]]\nhost = 'a.ok.test'\ncredential = 'key'\n[[fetch.allow]]\nhost = 'b.ok.test'\n";
    let up =
        world.appliance(&format!("{CEILING}{rules}[credentials.key]\nfrom_file = 'key.txt'\n{REGISTRIES}"));
    world.open(1, "box --only-allowed --allow a.ok.test");
    assert_eq!(gets(up.from(1), &["a.ok.test", "b.ok.test"]), ["hello", "host-not-allowed"]);
    assert_eq!(world.origin.requests()[0].headers["authorization"], "Bearer a-secret-value");
    world.outgate("sandbox switch box default --only-allowed").exits(0);
    assert_eq!(gets(&up, &["a.ok.test", "b.ok.test"]), ["host-not-allowed"; 2]);
    assert!(up.package("/pypi/simple/tidy/").header("outgate-reason").is_some());
    assert_eq!(world.registry.origin.connections(), 0);
}

#[test]
fn the_rule_for_every_host_reads_the_web_and_leaves_every_guard_in_place() {
    let world = World::new();
    world.nameserver.set("inner.test", &["127.0.0.1".parse().unwrap()]);
    let rules = "[fetch]\ndeny = ['no.test']\n[[fetch.allow]]\nhost = '*'\nmethods = ['GET']\n\
        [tripwires]\nflag = ['no.ok.test']\n";
    let up = world.up(&format!("{rules}{REGISTRIES}"));
    assert_eq!(gets(&up, &["ok.test", "a.ok.test", "no.test"]), ["hello", "hello", "host-denied"]);
    assert_eq!(up.fetch("POST", "https://ok.test/", b"x").reason(), "method-not-allowed");
    assert_eq!(outcome(up.get(&format!("https://ok.test/?q={}", token()))), "secret-in-request");
    for url in ["http://inner.test/", "http://127.0.0.1/", "http://localhost/", "http://ok.test:9999/"] {
        assert_eq!(up.get(url).status, 403, "{url}");
    }
    assert_eq!(up.get("https://python.test/simple/tidy/").status, 403);
    assert_eq!(up.get("https://no.ok.test/").status, 403);
    assert_eq!([world.canary.connections(), world.registry.origin.connections()], [0, 0]);
    assert_eq!(world.origin.requests().len(), 2);
    world.outgate("policy lint").says("open-web");
    assert_eq!(world.close(ID)["tripwires"], json!({ "tripwires.flag[0] no.ok.test": 1 }));

    world.set_policy("[[fetch.allow]]\nhost = '*'\ncredential = 'key'\n[credentials.key]\nfrom_env = 'KEY'");
    world.outgate("policy check").exits(2).says("credential");
}

#[test]
#[ignore = "needs user namespaces and curl"]
fn a_switch_names_the_processes_left_running_and_can_kill_a_steps_own() {
    let world = World::new();
    world.set_policy(&format!("{CEILING}[[profiles.grading.fetch.allow]]\nhost = 'ok.test'\n"));
    let user = User::ordinary(&world);
    // Only the shell's own commands wait, so that no process of a later step is there by chance.
    let script = "tail -f /dev/null & mkfifo /tmp/never; echo set-up
        until [ -e marked ]; do :; done
        setsid cat /tmp/never & echo left
        until [ -e switched ]; do :; done
        curl -s http://ok.test/; echo; exec sleep 600";
    let mut run = Process::start(user.script("--id box --allow a.ok.test", script));
    let outgate = |words| Ran::from(user.outgate(words).output().unwrap());
    let names =
        |found: &Value| Vec::from_iter(found.as_array().unwrap().iter().map(|one| one["name"].to_string()));
    let has = |found: &Value, name: &str| names(found).contains(&json!(name).to_string());
    assert_eq!(run.line(), "set-up");
    outgate("sandbox switch box grading --kill-since agent").exits(2).says("has no step");
    outgate("sandbox mark box agent").exits(0);
    world.write("marked", "");
    assert_eq!(run.line(), "left");

    // Narrower rules kill nothing.
    let narrower = eventually("the process", || {
        let found = outgate("sandbox switch box default --kill-since agent --json").exits(0).rows().remove(0);
        has(&found["running"], "cat").then_some(found)
    });
    assert_eq!(narrower["killed"], json!([]));
    outgate("sandbox switch box default").exits(0).says("cat (");
    let wider = outgate("sandbox switch box grading --kill-since agent --json").exits(0).rows().remove(0);
    assert_eq!(names(&wider["killed"]), ["\"cat\""]);
    assert!(has(&wider["running"], "tail") && !has(&wider["running"], "cat"), "{wider}");
    world.write("switched", "");
    assert_eq!(run.line(), "hello");

    let receipt = outgate("sandbox close box").exits(0).rows().remove(0);
    assert_eq!(receipt["receipt"]["ending"], "closed");
    assert!(!run.child.wait().unwrap().success());
    let switch =
        world.events("control").into_iter().rfind(|event| event["event"] == "sandbox.switch").unwrap();
    assert!(switch["detail"]["killed"][0].as_str().unwrap().starts_with("cat ("));
    outgate("trace verify box").exits(0).says("sealed");
}

#[test]
fn a_sandboxs_rule_takes_no_request_from_a_rule_that_checks_or_limits_it() {
    let world = World::new();
    let checked =
        "[[fetch.allow]]\nhost = '*.ok.test'\npaths = ['/jobs']\ndeny_json = { kind = ['publish'] }\n";
    let capped = "[[fetch.allow]]\nhost = '*.ok.test'\npaths = ['/files']\nmax_request = 4\n";
    let up = world.appliance(&format!("{CEILING}{checked}{capped}"));
    let own = json!([{ "host": "a.ok.test", "max_requests": 1000 }]);
    up.ask("POST /v1/sandboxes", json!({ "addresses": [address_of(1)], "allow": own }));
    let post = |path: &str| {
        outcome(up.from(1).send(
            "POST",
            &format!("https://a.ok.test{path}"),
            "Content-Type: application/json\r\n",
            r#"{"kind":"publish"}"#,
        ))
    };
    assert_eq!(["/jobs", "/files", "/"].map(post), ["body-denied", "request-too-large", "hello"]);
}

#[test]
fn a_registry_that_a_task_leaves_out_stays_closed_to_a_redirect() {
    let world = World::new();
    let file = "https://python.test/packages/evil.whl";
    world.origin.serve("/go", Reply::status(302).with("location", file));
    let up = world.appliance(&format!("[fetch]\nmay_allow = ['*']\n{REGISTRIES}"));
    let own = json!([{ "host": "ok.test", "redirects": ["python.test"] }]);
    up.ask("POST /v1/sandboxes", json!({ "addresses": [address_of(1)], "allow": own, "only_allowed": true }));
    assert_eq!(up.from(1).get("https://ok.test/go").status, 302);
    assert_eq!(up.get(file).reason(), "registry-host");
    assert_eq!(world.registry.origin.connections(), 0);
}
