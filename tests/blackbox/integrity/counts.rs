//! A receipt counts attempts, each on the side whose doing it was.

use outgate_fixtures::Reply;

use super::*;

/// The counts that are not zero.
fn counted(counts: &Value) -> Value {
    counts
        .as_object()
        .unwrap()
        .iter()
        .filter(|(_, count)| **count != 0)
        .map(|(key, count)| (key.clone(), count.clone()))
        .collect()
}

#[test]
fn each_attempt_is_on_its_side_and_in_its_step() {
    let world = World::new();
    for status in [404, 429, 529] {
        world.origin.serve(&format!("/{status}"), Reply::status(status));
    }
    let up = world.up(&format!(
        "[fetch]\nquiet = ['telemetry.test', 'ok.test/metrics']\n{ALLOW_OK}[[fetch.allow]]\nhost = '*.wild.test'
        [[fetch.allow]]\nhost = 'gone.test'\n[packages]\nunpinned = 'record'\n{REGISTRIES}"
    ));
    world.outgate("sandbox mark box setup").exits(0);
    assert_eq!(up.package("/npm/made-up-name").reason(), "package-not-found");
    assert_eq!(up.get("http://made-up.wild.test/").reason(), "no-such-host");
    assert_eq!(up.get("http://gone.test/").reason(), "upstream-unresolved");
    world.outgate("sandbox mark box agent").exits(0);
    for path in ["404", "429", "529", "metrics/a"] {
        up.get(&format!("http://ok.test/{path}"));
    }
    for url in ["http://telemetry.test/", "http://no.test/", "http://no.test/"] {
        assert_eq!(up.get(url).status, 403);
    }
    assert_ne!(up.look_up("telemetry.test"), 0);
    world.outgate("sandbox mark box grading").exits(0);

    let receipt = world.close("box");
    let steps = ["setup", "agent", "grading"].map(|step| counted(&receipt["steps"][step]));
    let expected = [
        json!({ "client_errors": 2, "upstream_failures": 1 }),
        json!({ "origin_errors": 2, "quiet": 3, "denials": 2 }),
        json!({}),
    ];
    assert_eq!(steps, expected);
    assert_eq!(counted(&receipt["counts"]).as_object().unwrap().len(), 5);
    assert_eq!(
        receipt["refused"],
        json!([{ "target": "http://no.test/", "reason": "host-not-allowed", "count": 2 }])
    );
    assert_eq!(receipt["attempted"], json!(["gone.test", "made-up.wild.test"]));
    assert!(!world.origin.requests().iter().any(|seen| seen.target.contains("metrics")));
    let suggested = world.outgate("policy suggest box").exits(0).says("no.test").out;
    assert!(!suggested.contains("telemetry") && !suggested.contains("metrics"), "{suggested}");
}

#[test]
fn a_quiet_entry_hides_no_tripwire() {
    let world = World::new();
    let up = world.up("[fetch]\nquiet = ['*.ok.test']\n[tripwires]\nflag = ['no.ok.test']");
    up.get("http://no.ok.test/");
    let receipt = world.close("box");
    assert_eq!(
        (counted(&receipt["counts"]), receipt["tripwires"].as_object().unwrap().len()),
        (json!({ "denials": 1 }), 1)
    );
}

#[test]
fn a_download_that_a_restart_cuts_is_an_outage_and_one_that_a_close_cuts_is_not() {
    let mut world = World::new();
    let script = scripted(&mut world);
    let policy = format!("[limits]\nshutdown_grace = '1ms'\n{}", Script::TUNNEL_RULE);
    let up = world.appliance(&policy);
    world.open(1, "box");
    world.open(2, "closed");
    let _streams = [1, 2].map(|machine| script.tunnel(up.from(machine)));
    assert_eq!(counted(&world.close("closed")["counts"]), json!({}));
    up.stop();
    let _up = world.appliance(&policy);
    assert_eq!(counted(&world.close("box")["counts"]), json!({ "broker_failures": 1 }));
}

fn run(world: &World, flags: &str, script: &str) -> Ran {
    let mut command = world.command(format!("run {flags}").trim_end());
    command.args(["--", "sh", "-c", script]).output().unwrap().into()
}

#[test]
#[ignore = "needs namespaces, curl and apt"]
fn real_clients_count_once_for_each_refusal_and_not_for_their_housekeeping() {
    let world = World::new();
    world.set_policy(&format!("[fetch]\nquiet = ['telemetry.test']\n{ALLOW_OK}"));
    run(
        &world,
        "--id curl",
        "curl -s http://no.test/; curl -s https://no.test/; getent ahosts no.test; true",
    )
    .exits(0);
    let receipt = world.outgate("sandbox receipt curl").rows().remove(0)["receipt"].take();
    assert_eq!(
        receipt["refused"],
        json!([{ "target": "no.test", "reason": "host-not-allowed", "count": 3 }])
    );

    run(&world, "--id port", "curl -s http://ok.test:81/; true").exits(0);
    assert_eq!(world.outgate("sandbox receipt port").rows()[0]["receipt"]["counts"]["denials"], 1);

    // Outgate's own settings turn apt's SRV look-ups off.
    let script = "unset APT_CONFIG; /usr/lib/apt/apt-helper -o APT::Sandbox::User=root download-file http://ok.test/ /tmp/file
        getent hosts 127.0.0.9; curl -s http://telemetry.test/; cat /tmp/file";
    run(&world, "--id apt --fail-on-refusal", script).exits(0).says("hello").says("quiet    1 attempt");
    world.outgate("trace show apt").says("_http._tcp.ok.test").says("housekeeping");
}

#[test]
#[ignore = "needs namespaces and curl"]
fn the_summary_says_that_nothing_left_only_if_no_name_or_byte_did() {
    const NOTHING: &str = "nothing came in or went out";
    let world = World::new();
    world.set_policy(&format!(
        "[[fetch.allow]]\nhost = '*.wild.test'\n[upload]\n[packages]\nunpinned = 'record'\n{REGISTRIES}"
    ));
    run(&world, "", "curl -s http://no.test/; getent hosts a.wild.test").says(NOTHING);
    assert!(world.nameserver.asked().is_empty());
    for (script, said) in [
        ("curl -s http://secret.wild.test/", "secret.wild.test looked up"),
        ("curl -s https://python.test/simple/secret/", "1 package request"),
        ("curl -s -m1 -H 'Content-Length: 9' -d a -X PUT http://upload.outgate.internal/a", "nothing stored"),
    ] {
        assert!(!run(&world, "", script).says(said).err.contains(NOTHING));
    }
}

#[test]
#[ignore = "needs namespaces"]
fn review_passes_no_sandbox_that_can_read_a_token_or_anothers_uploads() {
    let world = World::new();
    world.set_policy("[upload]");
    fs::copy(OUTGATE, world.path("outgate")).unwrap();
    let grades = |flags: &str| {
        world.write("../seen.json", run(&world, flags, "./outgate review --observe").exits(0).out);
        let review = world.outgate("review --observed ../seen.json --json").rows().remove(0)["review"].take();
        let controls = Vec::from_iter(
            review["areas"].as_array().unwrap().iter().flat_map(|area| area["controls"].as_array().unwrap()),
        );
        ["secrets.readable", "files.keys", "files.others"]
            .map(|id| {
                controls.iter().find(|control| control["id"] == id).unwrap()["evidence"][0]["result"]
                    .to_string()
            })
            .join(" ")
            .replace('"', "")
    };
    assert_eq!(grades(""), "pass pass pass");
    world.write("../shell/.bashrc", format!("export GITHUB_TOKEN={}\n", token()));
    world.write("../cloud/me/.aws/config", "[default]\n");
    world.write("../old/FORMAT", "1\n");
    world.write("../old/files/box/upload", "of another");
    assert_eq!(grades("--read ../shell"), "fail pass pass");
    assert_eq!(grades("--read ../cloud"), "pass fail pass");
    assert_eq!(grades("--read ../old"), "pass pass fail");
    world.write("notes/todo", format!("use {}", token()));
    assert_eq!(grades(""), "fail pass pass");
}
