//! `policy lint`, `suggest`, `import` and `schema`, and the example policies.

use outgate_fixtures::Reply;
use serde_json::Value;

use crate::support::*;

const EXAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples");

/// Each question is a URL with any flags, and then the reason that `explain` must give.
#[track_caller]
fn assert_explains(world: &World, questions: &str) {
    for (question, reason) in questions.lines().filter_map(|line| line.trim().rsplit_once(' ')) {
        assert_eq!(
            world.outgate(&format!("policy explain --json {question}")).rows()[0]["reason"],
            reason,
            "{question}"
        );
    }
}

#[test]
fn lint_adds_up_every_channel_and_names_what_can_leave() {
    let world = World::new();
    world.set_policy(&format!(
        "[fetch]\nmax_bytes_out = '1MB'\n{ALLOW_OK}inspect = false\n[[fetch.allow]]\nhost = 'api.test'\nmethods = ['GET']\ncredential = 'key'\nmax_bytes_out = '2MB'
        [credentials.key]\nfrom_env = 'KEY'\n[upload]\nmax_file = '1MB'\nmax_files = 1000\nmax_total = '5MB'\n[profiles.shut]"
    ));
    let expected = r#"profile default: the most that one sandbox can send out
  fetch           1 MB  fetch.max_bytes_out
  fetch           2 MB  fetch.allow[1] api.test
  dns              0 B  the resolver asks nobody
  packages         0 B  no registry is asked
  upload          5 MB  upload
  total           8 MB
note: accepts-writes
  fetch.allow[0] ok.test: accepts any method, for any account
  fix   if it is only read, set methods = ["GET"]; a credential keeps writes to your own account
note: secrets-pass
  fetch.allow[1] api.test: a secret in a request is recorded, and sent
  fix   if the host needs none, set secrets = "refuse"
note: shared-credential
  fetch.allow[1] api.test: every sandbox acts as the one account of `key`, and can read all that it can
  fix   narrow the paths and the key's own rights, or start each sandbox with a secret of its own
note: uninspected
  fetch.allow[0] ok.test: TLS is relayed unread, so it may also reach other sites at the same address
  fix   for HTTP, let the rule be inspected, and every request is judged, searched for secrets and recorded
"#;
    assert_eq!(world.outgate("policy lint --profile default").exits(0).out, expected);
    let totals: Vec<_> = world
        .outgate("policy lint --json")
        .rows()
        .into_iter()
        .filter(|row| row["channel"] == "total")
        .collect();
    assert_eq!([&totals[0]["bytes"], &totals[1]["bytes"]], [8_000_000, 0]);

    world.set_policy(&format!("[dns]\nmode = 'resolve'\n[[fetch.allow]]\nhost = '*.co.uk'\n{REGISTRIES}"));
    let lines =
        ["warning: public-suffix", "16 MiB  dns.max_bytes_out", "64 MiB  packages.max_bytes_out", "336 MiB"];
    lines.into_iter().fold(world.outgate("policy lint").exits(1), Ran::says);
}

#[test]
fn suggested_rules_allow_what_was_refused_and_nothing_more() {
    let world = World::new();
    world.origin.serve("/pub/moved", Reply::status(302).with("location", "https://cdn.test/file"));
    let tables = format!("[fetch]\ndeny = ['no.test']\n{ALLOW_OK}methods = ['GET']\npaths = ['/pub/**']\n");
    let up = world.up(&tables);
    for (method, url) in [
        ("GET", "https://a.ok.test/one"),
        ("GET", "https://a.ok.test/two?page=2"),
        ("POST", "https://a.ok.test/three"),
        ("PUT", "http://ok.test/pub/a"),
        ("GET", "https://ok.test/team/app.git/info/refs?service=git-upload-pack"),
        ("GET", "https://a.ok.test/**"),
        ("DELETE", "https://a.ok.test/a\"]x=[\""),
        ("GET", "https://no.test/"),
        ("GET", "https://ok.test/pub/moved"),
        ("GET", "https://cdn.test/file"),
    ] {
        up.fetch(method, url, b"");
    }
    let line = format!("{} {} refs/heads/fix", "a".repeat(40), "b".repeat(40));
    up.fetch(
        "POST",
        "https://ok.test/team/app.git/git-receive-pack",
        format!("{:04x}{line}0000", line.len() + 4).as_bytes(),
    );
    up.connect("b.ok.test:8443");
    for name in ["a.ok.test", "seen.test", "x.cluster.local"] {
        let question = outgate_fixtures::query(name, hickory_proto::rr::RecordType::A).unwrap();
        outgate_fixtures::ask(up.address("dns"), &question.to_vec().unwrap()).unwrap();
    }
    up.stop();

    let suggested = world
        .outgate("policy suggest box")
        .exits(0)
        .says("methods = [\"GET\"]\npaths = [\"/one\", \"/two\"]")
        .says("# No rule for https://no.test/ (host-denied)");
    let suggested = suggested.says("add redirects = [\"cdn.test\"] to fetch.allow[0] ok.test").out;
    world.write("outgate.toml", world.read("outgate.toml") + &suggested);
    assert_explains(
        &world,
        "https://a.ok.test/two allowed
        https://a.ok.test/three --method POST allowed
        http://ok.test/pub/a --method PUT allowed
        https://ok.test/team/app/git-upload-pack --method POST allowed
        https://ok.test/team/app --push fix allowed
        https://b.ok.test:8443/ allowed
        https://seen.test/ allowed
        https://a.ok.test/four path-not-allowed
        https://a.ok.test/one --method POST method-not-allowed
        http://a.ok.test/one port-not-allowed
        https://ok.test/team/app --push main push-not-allowed
        https://b.ok.test/ port-not-allowed
        https://cdn.test/file host-not-allowed
        https://x.cluster.local/ host-not-allowed",
    );
    assert!(world.outgate("policy suggest box --json").rows().iter().all(|row| row["kind"] == "note"));
}

#[test]
fn a_sandbox_cannot_draw_a_suggestion_that_is_wider_than_it_looks() {
    let world = World::new();
    let up = world.up(&format!("{ALLOW_OK}git = {{ repositories = ['team/app'] }}"));
    let mut tunnel = up.tunnel("ok.test:443");
    tunnel.send("SSH-2.0-client\r\n").unwrap();
    tunnel.read_response().unwrap();
    let push = |path: &str, refs: &[(&str, &str)]| {
        let lines = refs.iter().map(|(new, name)| format!("{} {} {name}", "a".repeat(40), new.repeat(40)));
        let body: String = lines.map(|line| format!("{:04x}{line}", line.len() + 4)).collect();
        up.fetch("POST", &format!("https://ok.test{path}"), (body + "0000").as_bytes());
    };
    push("/team/app/git-receive-pack", &[("b", "refs/heads/main"), ("0", "refs/heads/old")]);
    push("/team/app/git-receive-pack/", &[("b", "refs/heads/other")]);
    push("/team/a/git-receive-pack", &[("b", "refs/heads/a\u{202e}b")]);
    push("/team/b/git-receive-pack", &[("b", "HEAD")]);
    up.fetch("delete", "https://ok.test/x", b"");
    up.get(&format!("http://{}/", world.canary.address));
    up.stop();

    let suggested =
        world.outgate("policy suggest box").says("# this opens addresses that are not public").out;
    assert_eq!(suggested.matches("# No rule for").count(), 5, "{suggested}");
    world.write("outgate.toml", world.read("outgate.toml") + &suggested);
    assert_explains(
        &world,
        "ok.test/team/app --push main allowed
        ok.test/team/app --push :old allowed
        ok.test/team/app --push :main push-not-allowed
        ok.test/team/app/git-receive-pack/ --method POST path-not-allowed
        ok.test/x --method DELETE path-not-allowed
        tcp://ok.test:443 tls-required",
    );
}

/// Makes the import the world's policy, and returns what was said of it.
fn import(world: &World, name: &str, text: &str, code: i32) -> Ran {
    world.write(name, text);
    let ran = world.outgate(&format!("policy import {name}")).exits(code);
    world.write("outgate.toml", &ran.out);
    ran
}

#[test]
fn a_harbor_task_gets_a_profile_for_each_phase() {
    let world = World::new();
    let task = "[environment]\nnetwork_mode = 'public'
        [agent]\nnetwork_mode = 'allowlist'\nallowed_hosts = ['API.test.', '*.docs.test', '192.0.2.7/32', '192.0.2.0/24', '169.254.169.254']
        [verifier]\nnetwork_mode = 'no-network'";
    let said =
        import(&world, "task.toml", task, 0).says("left out: the profile default: it has the whole internet");
    said.says("left out: 192.0.2.0/24").says("left out: 169.254.169.254").says("narrowed: every host");
    assert_explains(
        &world,
        "api.test --profile agent allowed
        a.b.docs.test --profile agent allowed
        192.0.2.7 --profile agent allowed
        docs.test --profile agent host-not-allowed
        www.api.test --profile agent host-not-allowed
        api.test --profile verifier host-not-allowed
        api.test host-not-allowed",
    );
    import(
        &world,
        "task.toml",
        "[environment]\nnetwork_mode = 'allowlist'\nallowed_hosts = ['a.test']\n[agent]\nnetwork_mode = 'allowlist'",
        0,
    );
    assert_explains(&world, "a.test --profile verifier allowed\na.test --profile agent host-not-allowed");
    let steps = "environment.network_mode = 'no-network'\nverifier.environment = { network_mode = 'allowlist', allowed_hosts = ['v.test'] }
        steps = [{ verifier.environment_mode = 'shared' }, { name = 'two' }]";
    import(&world, "task.toml", steps, 0);
    assert_explains(
        &world,
        "v.test --profile step1-verifier host-not-allowed\nv.test --profile step2-verifier allowed",
    );
}

#[test]
fn inspects_wildcard_is_one_label_deep() {
    let world = World::new();
    let values = "allowDomains: [code.test, '*.docs.test', '**.deep.test', 'api-*.test', '*']\nallowEntities: [world]
allowDomainsPorts:\n  - { port: 22, domain: code.test }\n  - { port: 443, protocol: UDP }\nallowCidr: [192.0.2.0/24]";
    let said = import(&world, "values.yaml", values, 0)
        .says("left out: api-*.test")
        .says("left out: *: ")
        .says("the entity world");
    said.says("carries no UDP").says("did you mean `allowCIDR`?");
    assert_explains(
        &world,
        "a.docs.test allowed
        a.b.deep.test allowed
        tcp://code.test:22 allowed
        a.b.docs.test host-not-allowed
        docs.test host-not-allowed
        api-1.test host-not-allowed
        tcp://code.test:443 tls-required
        tcp://a.docs.test:22 port-not-allowed",
    );
}

#[test]
fn sandbox_runtimes_denies_win_and_one_that_cannot_be_said_is_an_alarm() {
    let world = World::new();
    let settings = |more: &str| {
        format!(
            r#"{{"network": {{"allowedDomains": ["*.code.test", "db.test:5432", "ssh.test:22", "plain.test"],
            "deniedDomains": ["gist.code.test", "*:22", "203.0.114.7:443", "plain.test:80", "old.code.test:80"]{more}}}}}"#
        )
    };
    import(&world, "srt.json", &settings(r#", "deniedResolvedAddresses": ["10.0.0.0/8"]"#), 0)
        .says("left out: ssh.test:22");
    assert_explains(
        &world,
        "a.b.code.test allowed
        tcp://db.test:5432 allowed
        https://plain.test allowed
        code.test host-not-allowed
        gist.code.test host-denied
        a.code.test --address 203.0.114.7 host-denied
        http://old.code.test host-denied
        http://plain.test port-not-allowed
        db.test port-not-allowed",
    );
    import(&world, "srt.json", &settings(r#", "deniedResolvedAddresses": ["8.0.0.0/8"]"#), 1)
        .says("WIDER than the source: 8.0.0.0/8");
    import(&world, "srt.json", r#"{"network": {"allowedDomains": ["a.test"], "deniedDomains": ["*"]}}"#, 0);
    assert_explains(&world, "a.test host-not-allowed");
    import(&world, "srt.json", r#"{"network": {"denyDomains": ["a.test"]}}"#, 0)
        .says("did you mean `deniedDomains`?");
}

#[test]
fn a_file_that_is_not_the_sources_is_refused_with_the_cause() {
    let world = World::new();
    for (name, text, cause) in [
        ("a.txt", "", "add --from"),
        ("a.toml", "version = 1", "no Harbor task.toml"),
        ("a.toml", "[agent]\nallowed_hosts = ['a.test']", "network_mode = \"allowlist\""),
        ("a.toml", "[agent]\nnetwork_mode = 'allow'", "is no network_mode"),
        ("a.yaml", "allowDomains: a.test", "`allowDomains` is not a list"),
        ("a.json", r#"{"network": {"deniedDomains": ["a b"]}}"#, "leaving it out would allow more"),
        ("a.json", "[", "it is not JSON"),
    ] {
        assert_eq!(import(&world, name, text, 2).says(cause).out, "");
    }
}

#[test]
fn the_examples_are_valid_and_draw_no_warning() {
    let world = World::new();
    let examples = entries(EXAMPLES);
    assert_eq!(examples.len(), 4);
    for path in examples {
        world.write("outgate.toml", std::fs::read(&path).unwrap());
        assert_eq!(world.outgate("policy lint").exits(0).says("total").err, "", "{}", path.display());
    }
}

#[test]
#[ignore = "needs tests/install-clients"]
fn the_schema_accepts_the_examples_and_rejects_mistakes() {
    let world = World::new();
    world.write("schema.json", world.outgate("policy schema").exits(0).out);
    let validate = "import json, sys, tomllib, jsonschema
schema = json.load(open('schema.json')); jsonschema.Draft7Validator.check_schema(schema)
policy = json.loads(json.dumps(tomllib.load(open(sys.argv[1], 'rb')), default=str))
print(json.dumps([error.message for error in jsonschema.Draft7Validator(schema).iter_errors(policy)]))";
    let errors = |path: &std::path::Path| {
        let mut python = std::process::Command::new("/opt/outgate-test-tools/python/bin/python");
        Ran::from(python.args(["-c", validate]).arg(path).current_dir(world.path("")).output().unwrap())
            .exits(0)
            .rows()
            .remove(0)
    };
    world.set_policy(&format!("{ALLOW_OK}{REGISTRIES}"));
    for path in entries(EXAMPLES).into_iter().chain([world.path("outgate.toml")]) {
        assert_eq!(errors(&path), Value::Array(Vec::new()), "{}", path.display());
    }
    for wrong in [
        "",
        "version = 2",
        "version = 1\n[[fetch.allow]]\nports = [1]",
        "version = 1\n[dns]\nmode = 'x'",
        "version = 1\n[upload]\nmax = 1",
    ] {
        world.write("wrong.toml", wrong);
        assert_ne!(errors(&world.path("wrong.toml")), Value::Array(Vec::new()), "{wrong}");
    }
}
