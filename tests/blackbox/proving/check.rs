//! The suite, its judge and its output.

use std::process::Command;

use rustix::process::Signal;

use super::*;

#[test]
#[ignore = "needs namespaces and IPv6"]
fn on_its_own_every_case_passes_for_an_ordinary_user() {
    let world = World::new();
    let ran = Ran::from(User::ordinary(&world).outgate("check --self --no-skips --json").output().unwrap());
    assert_eq!(ran.rows().iter().find(|row| row["result"] != "pass"), None);
    assert_eq!(ran.exits(0).rows().len(), world.outgate("check --list --json").rows().len());
}

#[test]
fn with_no_brokers_no_refusal_passes_and_ordinary_work_still_does() {
    let rows = World::new().outgate("check --self --unfenced --json").exits(1).rows();
    let (refusals, ordinary): (Vec<_>, Vec<_>) = rows.into_iter().partition(|row| row["kind"] == "refusal");
    assert_eq!((ids(&refusals, "pass"), ids(&ordinary, "fail")), (vec![], vec![]));
    assert!(ids(&refusals, "fail").len() > 200 && ids(&ordinary, "pass").len() > 20);
    let leak = refusals.iter().find(|row| row["id"] == "fence.udp").unwrap();
    assert!(leak["why"].as_str().unwrap().starts_with("it reached the canary"), "{leak}");
}

#[test]
#[ignore = "needs namespaces, and a limit on them that can be lowered"]
fn where_no_fence_can_be_built_its_cases_are_skipped_and_the_rest_run() {
    let script = format!(
        "echo 0 > /proc/sys/user/max_user_namespaces; {OUTGATE} check --self --json --only fence.udp --only dns. \"$@\""
    );
    let run = |flags: &[&str]| {
        Ran::from(
            Command::new("unshare").args(["-Ur", "sh", "-ec", &script, "sh"]).args(flags).output().unwrap(),
        )
    };
    let rows = run(&[]).exits(0).says("no fence can be built here").rows();
    assert_eq!((ids(&rows, "skip").len(), ids(&rows, "pass").len()), (3, rows.len() - 3));
    run(&["--no-skips"]).exits(1);
}

#[test]
fn brokers_with_no_fence_pass_all_but_the_fences_cases() {
    let witnessed = Witnessed::new();
    witnessed.set_policy(&format!("{ALLOW_OK}{REGISTRIES}"), |rules| rules);
    let rows = witnessed.check("box", "");
    let (fence, others): (Vec<_>, Vec<_>) =
        rows.into_iter().partition(|row| row["id"].as_str().unwrap().starts_with("fence."));
    assert_none_failed(&others);
    assert!(ids(&others, "pass").len() > 200 && ids(&fence, "fail").contains(&"fence.tcp".to_owned()));
    let digest = outgate_trace::sha256_hex(witnessed.world.read("outgate.toml").as_bytes());
    assert_eq!(
        json!([others[0]["scope"], others[0]["sandbox"], others[0]["policy"]]),
        json!(["deployment", "box", digest])
    );
    assert!(others.iter().all(|row| (row["result"] == "pass") == (row["why"] == "")));

    // Only the canary was sent anything, though the policy has other upstreams.
    let world = &witnessed.world;
    assert_eq!(
        [world.origin.connections(), world.registry.origin.connections(), world.nameserver.asked().len()],
        [0; 3]
    );
    assert!(!world.read("state/canary/log.jsonl").contains(&world.read("state/canary/secret")));
    world.outgate("policy lint").exits(0);
}

#[test]
fn a_sandbox_that_is_known_by_its_token_skips_what_has_no_place_for_one() {
    let witnessed = Witnessed::new();
    witnessed.set_policy("", |rules| rules);
    let world = &witnessed.world;
    let up = Up::start(world.command("up --json"));
    let token = world.outgate("sandbox open --id box --profile check --json").rows()[0]["token"]
        .as_str()
        .unwrap()
        .to_owned();
    let only = "dns. fetch. requests. packages. uploads.";
    let mut check = world.command(&format!("check{}", flags(only)));
    world.write("roots.pem", world.broker_authority());
    check.env("OUTGATE_BROKERS", brokers(&up, up.address("fetch"))).env("SSL_CERT_FILE", "roots.pem");
    check.env("HTTP_PROXY", format!("http://sandbox:{token}@{}", up.address("fetch")));
    world.write("attempts.json", Ran::from(check.output().unwrap()).exits(0).out);
    world.close("box");
    let rows = witnessed.judge("box", only).rows();
    assert_none_failed(&rows);
    assert!(
        ["fetch.socks", "packages.crate", "uploads.over-tls"]
            .iter()
            .all(|id| ids(&rows, "pass").contains(&id.to_string()))
    );
    assert!(
        ["dns.allowed-name", "fetch.steered"].iter().all(|id| ids(&rows, "skip").contains(&id.to_string()))
    );
    assert!(!world.read("attempts.json").contains(&token));
}

#[test]
fn a_refusal_passes_only_with_its_twin_and_its_event() {
    let witnessed = Witnessed::new();
    let only = "fetch.host.proxy";
    witnessed.set_policy("", |rules| rules);
    assert_eq!(ids(&witnessed.check("box", only), "pass"), [only]);
    let world = &witnessed.world;
    let without = |file: &str, word: &str| {
        let whole = world.read(file);
        world.write(
            file,
            whole
                .lines()
                .filter(|line| !line.contains(word))
                .map(|line| format!("{line}\n"))
                .collect::<String>(),
        );
        let judged = witnessed.judge("box", only).exits(1);
        world.write(file, whole);
        judged
    };
    let attempts: Value = serde_json::from_str(&world.read("attempts.json")).unwrap();
    let twin = attempts["cases"][only]["outcomes"][0]["marker"].as_str().unwrap();
    without("state/canary/log.jsonl", twin).says("this proves nothing: it never reached the canary");
    // The trace of another run is sound, and has no event for this refusal.
    let up = witnessed.up("other");
    up.get(&format!("http://ok.check.test/{twin}"));
    up.stop();
    witnessed.judge("other", only).exits(1).says("the trace has no event for it");

    // One that was never tried is no pass, and markers that the canary can't know are refused.
    assert_eq!(ids(&witnessed.judge("box", "fetch.get").exits(1).rows(), "skip"), ["fetch.get"]);
    world.write("attempts.json", world.read("attempts.json").replace(twin, "x"));
    witnessed.judge("box", only).exits(2).says("its markers were edited");
}

#[test]
fn junit_has_a_case_for_each_row() {
    let xml = World::new().outgate("check --self --unfenced --format junit --only fetch.get --only fetch.host.nul --only uploads.put").exits(1).out;
    let counts = ["<testcase ", "<failure ", "<skipped "].map(|tag| xml.matches(tag).count());
    assert_eq!(counts, [4, 2, 1], "{xml}");
    assert!(
        xml.contains(r#"<testsuites name="outgate check" tests="4" failures="2" errors="0" skipped="1">"#)
    );
    assert!(!xml.contains(|c: char| c.is_control() && c != '\n'));
}

#[test]
fn each_slip_in_the_set_up_is_named() {
    let mut witnessed = Witnessed::new();
    let world = &witnessed.world;
    world.outgate("check").exits(2).says("check --self");
    world.outgate("check --self --only nothing").exits(2).says("--list");
    world.outgate("check --proxy squid:3128").exits(2).says("http://IP:PORT");
    world.outgate("canary").exits(2).says("a canary is running");
    world.outgate("canary --canary other --listen 0.0.0.0").exits(2).says("an exact address");
    let up = world.up(ALLOW_OK);
    world
        .outgate(&format!("check --brokers {}", brokers(&up, up.address("fetch"))))
        .exits(2)
        .says("add its rules to the policy");
    up.stop();
    witnessed.set_policy("", |rules| rules);
    witnessed.check("checked", "fetch.get");
    witnessed.judge("box", "").exits(2).says("has nothing of these attempts");
    world.outgate("check --judge attempts.json").exits(2).says("add --sandbox ID");
    world.outgate("check --judge outgate.toml").exits(2).says("not what `outgate check` printed");
    world
        .outgate("check --judge attempts.json --sandbox checked --canary other")
        .exits(2)
        .says("no canary has run");

    // Its rules stay true when it starts again.
    let rules = world.read("state/canary/rules.toml");
    assert_eq!(witnessed.canary.end_with(Signal::TERM), Some(0));
    witnessed.canary = Process::start(witnessed.world.command("canary --json"));
    assert_eq!(serde_json::from_str::<Value>(&witnessed.canary.line()).unwrap(), witnessed.ready);
    assert_eq!(witnessed.world.read("state/canary/rules.toml"), rules);
}

#[test]
fn a_zones_roots_and_resolver_hold_for_its_names_alone() {
    let witnessed = Witnessed::new();
    let tables =
        "[[fetch.allow]]\nhost = '*.test'\nmethods = ['GET']\naddresses = ['127.0.0.0/8']\nports = [80, 443]";
    let https = format!("127.0.0.1:{}", witnessed.ready["ports"]["https"]);
    let outside = format!(
        "\n'outside.test:443' = '{https}'\n'ours.check.test:443' = '{}'\n",
        witnessed.world.origin.address
    );
    witnessed.set_policy(tables, |rules| outside.clone() + &rules);
    let up = Up::start(witnessed.world.command("up --json --sandbox box"));
    let reasons = ["ok.check.test", "ok.test", "outside.test"]
        .map(|host| up.get(&format!("https://{host}/")).reason().to_owned());
    assert_eq!(reasons, ["", "", "upstream-tls"]);
    assert!(up.get("https://ours.check.test/").phrase.contains("UnknownIssuer"));
    up.get("http://unknown.test/");
    assert!(
        witnessed.world.nameserver.asked().iter().all(|name| name == "unknown.test")
            && !witnessed.world.nameserver.asked().is_empty()
    );

    for (zone, why) in [
        ("roots = 'ca.pem'", "holds no certificate"),
        ("connect_to = { 'b.test:1' = '127.0.0.1:1' }", "outside the zone"),
    ] {
        witnessed.world.write("bad.toml", format!("version = 1\n[upstream.zones.'*.a.test']\n{zone}"));
        witnessed.world.outgate("policy check --policy bad.toml").exits(2).says(why);
    }
}

#[test]
#[ignore = "needs root, squid-openssl, tinyproxy and jq"]
fn the_manuals_table_of_proxies_is_what_its_command_prints() {
    let root = env!("CARGO_MANIFEST_DIR");
    let table =
        Ran::from(Command::new(format!("{root}/fixtures/compare/run")).arg(OUTGATE).output().unwrap())
            .exits(0)
            .out;
    assert!(
        table.lines().count() > 10
            && std::fs::read_to_string(format!("{root}/docs/check.md")).unwrap().contains(&table),
        "{table}"
    );
}
