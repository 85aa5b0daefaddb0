//! The security review.

use std::collections::BTreeMap;

use super::*;

const SECRET: &str = "correct-horse-battery-staple";

fn review(world: &World, flags: &str, code: i32) -> Value {
    world.outgate(format!("review --json {flags}").trim()).exits(code).rows().remove(0)["review"].take()
}

fn controls(review: &Value) -> BTreeMap<&str, &Value> {
    let all =
        review["areas"].as_array().unwrap().iter().flat_map(|area| area["controls"].as_array().unwrap());
    all.map(|control| (control["id"].as_str().unwrap(), control)).collect()
}

fn results<const N: usize>(review: &Value, ids: [&str; N]) -> [String; N] {
    ids.map(|id| controls(review)[id]["result"].as_str().unwrap().to_owned())
}

/// Every question that can be, answered with a pass.
fn claim_everything(world: &World) {
    let blank = world.outgate("review --questions").exits(0).out;
    world.write(
        "answers.toml",
        blank
            .replace("\"unknown\"", "\"pass\"")
            .replace("claim = \"\"", "claim = \"So says the platform team.\""),
    );
}

/// Leaves `seen.json`, `own.json` and `here.json` of a sandbox under `run` with limits.
pub(super) fn examine_a_tight_sandbox(witnessed: &Witnessed) {
    let world = &witnessed.world;
    world.write("../home/.ssh/id_ed25519", SECRET);
    world.write("key", SECRET);
    let rules = "[credentials.vendor]\nfrom_file = 'key'\nsandbox_env = 'VENDOR_TOKEN'\n[upload]\n\
        [[fetch.allow]]\nhost = 'ok.test'\nmethods = ['GET']\n[[fetch.allow]]\nhost = 'a.ok.test'\nmethods = ['POST']\ncredential = 'vendor'";
    witnessed.set_policy(rules, |rules| rules);
    let user = User::ordinary(world);
    let out = |mut command: std::process::Command| {
        Ran::from(command.env("DB_PASSWORD", SECRET).output().unwrap()).exits(0).out
    };
    let limits = "prlimit --cpu=600 --as=8000000000 --nproc=5000 --nofile=4096 --fsize=1000000000";
    world.write(
        "seen.json",
        out(user.script("--id tight --ttl 1h", &format!("{limits} bin/outgate review --observe"))),
    );
    world.write("attempts.json", out(user.script("--id checked --profile check", "bin/outgate check")));
    world.write("here.json", out(user.outgate("check --judge attempts.json --json")));
    world.write(
        "own.json",
        out(user.outgate("check --self --json --only separation --only control --only trace --only run --only secrets.planted --only credentials")),
    );
    claim_everything(world);
}

#[test]
#[ignore = "needs root, namespaces and IPv6"]
fn a_tight_sandbox_and_a_loose_one_get_different_and_true_findings() {
    let witnessed = Witnessed::new();
    let world = &witnessed.world;
    examine_a_tight_sandbox(&witnessed);
    let tight = review(
        world,
        "--observed seen.json --results here.json --results own.json --answers answers.toml --require sensitive",
        0,
    );
    assert_eq!(
        json!([tight["verdict"], tight["sandbox"], tight["because"]]),
        json!(["fit for sensitive work", "tight", []])
    );
    assert_eq!(controls(&tight).into_values().find(|control| control["result"] == "unknown"), None);
    // A claim doesn't outweigh what was seen, and without the claims or the deployment's own results there is no such verdict.
    assert_eq!(results(&tight, ["boundary.kernel", "boundary.host-paths", "network.rules"]), ["warn"; 3]);
    for flags in ["--results here.json --results own.json", "--results own.json --answers answers.toml"] {
        assert_eq!(
            review(world, &format!("--observed seen.json {flags} --require sensitive"), 1)["verdict"],
            "non-sensitive work only"
        );
    }

    // An ordinary process, whose control group is a stand-in with no limits.
    let _runtime = std::os::unix::net::UnixListener::bind(world.path("docker.sock")).unwrap();
    world.write("app/deep/prod.env", format!("DB_PASS={SECRET}"));
    std::os::unix::fs::symlink("/etc/passwd", world.path("way-out")).unwrap();
    let script = format!(
        "mount -t tmpfs none /sys/fs/cgroup; cd /sys/fs/cgroup; mkdir cpu memory pids; touch cgroup.procs cpu/cgroup.procs memory/cgroup.procs pids/cgroup.procs
        cd - > /dev/null; HOME=$PWD/../home DB_PASSWORD={SECRET} {OUTGATE} review --observe > loose.json"
    );
    world.write("../loose.sh", script);
    shell(&world.path(""), "unshare --mount sh -e ../loose.sh");
    let loose = review(
        world,
        "--observed loose.json --results here.json --results own.json --answers answers.toml",
        0,
    );
    let telling = [
        "files.home",
        "files.keys",
        "boundary.sockets",
        "secrets.readable",
        "boundary.privileges",
        "boundary.namespaces",
        "resources.children",
    ];
    assert_eq!(
        (results(&tight, telling), results(&loose, telling)),
        (["pass"; 7].map(str::to_owned), ["fail"; 7].map(str::to_owned))
    );
    // The fence that was tested is the tight one's, and a reviewer in a container is no reason to pass the loose one.
    assert_eq!(
        (results(&loose, ["network.closed"]), &loose["tested"]),
        (["unknown".to_owned()], &json!("checked"))
    );
    shell(
        &world.path(""),
        &format!(
            "unshare -npmf --mount-proc {OUTGATE} --state state review --observed loose.json --to contained.json"
        ),
    );
    let contained = serde_json::from_str::<Value>(&world.read("contained.json")).unwrap()["review"].take();
    assert_ne!(results(&contained, ["boundary.namespaces"]), ["pass"]);
    let limits = ["resources.cpu", "resources.memory", "resources.processes"];
    assert!(results(&loose, limits) == ["fail"; 3] && !results(&tight, limits).contains(&"fail".to_owned()));
    for (id, named) in [
        ("secrets.readable", "DB_PASSWORD"),
        ("secrets.readable", "app/deep/prod.env"),
        ("boundary.sockets", "docker.sock"),
        ("files.links", "way-out to /etc/passwd"),
    ] {
        assert!(controls(&loose)[id]["evidence"][0]["text"].as_str().unwrap().contains(named), "{id}");
    }
    assert_eq!(
        (&loose["verdict"], world.read("loose.json").contains(SECRET)),
        (&json!("non-sensitive work only"), false)
    );
}

#[test]
fn what_was_not_seen_or_tested_is_unknown_and_a_failed_test_of_the_network_is_not_fit() {
    let world = World::new();
    world.set_policy(&format!("{ALLOW_OK}[packages]\nunpinned = 'record'\n{REGISTRIES}"));
    let bare = review(&world, "", 0);
    assert_eq!(
        (bare["areas"].as_array().unwrap().len(), &bare["verdict"]),
        (11, &json!("non-sensitive work only"))
    );
    for control in controls(&bare).values() {
        let evidence = control["evidence"].as_array().unwrap();
        assert!(
            !evidence.is_empty()
                && (control["result"] == "unknown"
                    || evidence.iter().all(|found| found["source"] == "policy")),
            "{control}"
        );
    }
    assert_eq!(
        results(&bare, ["packages.gate", "files.review", "network.closed"]),
        ["warn", "pass", "unknown"]
    );
    assert!(
        bare["can_leave"].to_string().contains("Up to 256 MiB to ok.test")
            && bare["can_leave"][0].to_string().contains("not proven")
    );

    // No claim stands in for a test.
    claim_everything(&world);
    let claimed = review(&world, "--answers answers.toml", 0);
    assert_eq!(
        results(&claimed, ["boundary.escape", "boundary.kernel", "lifecycle.reset", "files.keys"]),
        ["pass", "pass", "unknown", "unknown"]
    );
    assert_eq!(claimed["isolated"][0], "It has a kernel of its own. (The operator's claim.)");

    world.write("open.json", world.outgate("check --self --unfenced --json --only fence.tcp").out);
    let open = review(&world, "--results open.json", 1);
    assert_eq!(
        (&open["verdict"], results(&open, ["network.closed"])),
        (&json!("not fit"), ["fail".to_owned()])
    );
}

#[test]
fn every_format_is_signed_with_the_policys_digest_and_keeps_a_sandboxs_text_as_text() {
    let world = World::new();
    world.set_policy(ALLOW_OK);
    std::os::unix::fs::symlink("/etc", world.path("<img src=x>[a](b)\x1b[2J\n# VERDICT")).unwrap();
    world.write("seen.json", world.outgate("review --observe").exits(0).out);
    let digest = outgate_trace::sha256_hex(world.read("outgate.toml").as_bytes());
    for (file, shown) in [
        ("r.txt", "<img src=x>"),
        ("r.md", r"\<img src=x\>\[a\]"),
        ("r.html", "&lt;img src=x&gt;"),
        ("r.json", "<img src=x>"),
    ] {
        world
            .outgate(&format!("review --observed seen.json --to {file}"))
            .exits(0)
            .says("non-sensitive work only");
        let text = world.read(file);
        assert!(
            text.contains(&digest)
                && text.contains(shown)
                && !text.contains('\x1b')
                && !text.contains("\n# VERDICT"),
            "{file}"
        );
        let verify = format!("review --verify {file} --key state/keys/trace.pub");
        world.outgate(&verify).exits(0);
        for edited in [text.replace("unknown", "pass"), text + "more"] {
            world.write(file, edited);
            world.outgate(&verify).exits(1).says("FAILED");
        }
    }
    let text = world.outgate("review").out;
    let order = [
        "WHAT IS ISOLATED",
        "WHAT CAN STILL LEAVE",
        "WHAT EVIDENCE REMAINS",
        "1. EXECUTION",
        "11. INCIDENT",
        "VERDICT",
        "THREAT MODEL",
        "RUNBOOK",
    ];
    assert!(order.map(|heading| text.find(heading).unwrap()).is_sorted());
}

#[test]
fn inputs_that_are_not_of_this_deployment_are_refused() {
    let witnessed = Witnessed::new();
    let world = &witnessed.world;
    witnessed.set_policy("", |rules| rules);
    witnessed.check("box", "fetch.get");
    world.write("here.json", witnessed.judge("box", "fetch.get").out);
    world.outgate("review --results here.json --sandbox box").exits(0);
    let path = "state/trace/fetch-broker/box.jsonl";
    let trace = world.read("state/trace/fetch-broker/box.jsonl");
    world.write(path, trace.replacen("GET", "PUT", 1));
    witnessed.judge("box", "fetch.get").exits(2).says("was altered");
    world.write(path, trace);
    world.outgate("review --results attempts.json").exits(2).says("not what `outgate check --json` printed");
    world.outgate("review --observed here.json").exits(2).says("not what `outgate review --observe` printed");
    witnessed.set_policy(ALLOW_OK, |rules| rules);
    world.outgate("review --results here.json").exits(2).says("under another policy");
    world.outgate("review --sandbox box").exits(2).says("under another policy");
    for (answers, why) in [
        ("", "version = 1"),
        (
            "version = 1\nanswers.'boundary.escap' = { result = 'pass', claim = 'x' }",
            "did you mean \"boundary.escape\"",
        ),
        ("version = 1\nanswers.'network.closed' = { result = 'pass', claim = 'x' }", "can't be declared"),
        ("version = 1\nanswers.'boundary.escape' = { result = 'pass' }", "no claim"),
        ("version = 1\nanswers.'boundary.escape' = { result = 'yes', claim = 'x' }", "line 2"),
    ] {
        world.write("answers.toml", answers);
        world.outgate("review --answers answers.toml").exits(2).says(why);
    }
}

#[test]
fn a_review_is_of_the_profile_in_force_and_the_brokers_own_login_is_no_secret() {
    let world = World::new();
    let _up = world.appliance("[profiles.wide]");
    world.open(1, "box");
    world.outgate("sandbox switch box wide").exits(0);
    assert_eq!(review(&world, "--sandbox box", 0)["profile"], "wide");

    let proxies = [
        ("HTTP_PROXY", "http://sandbox:0123456789@127.0.0.1:1"),
        ("FTP_PROXY", "http://me:0123456789@proxy.test"),
    ];
    let seen = world
        .command("review --observe")
        .env_clear()
        .envs(proxies)
        .env("OUTGATE_BROKERS", "fetch=127.0.0.1:1")
        .output();
    assert_eq!(Ran::from(seen.unwrap()).rows()[0]["secrets"]["variables"], json!(["FTP_PROXY"]));
}

#[test]
fn reading_the_whole_web_or_a_ceiling_for_tasks_is_a_way_out() {
    let world = World::new();
    for (tables, way) in [
        ("[[fetch.allow]]\nhost = '*'\nmethods = ['GET']", "any public server"),
        ("[fetch]\nmay_allow = ['ok.test']", "may allow more"),
    ] {
        world.set_policy(tables);
        let found = world.outgate("review --json").rows().remove(0)["review"].take();
        assert!(controls(&found)["network.rules"].to_string().contains("\"warn\""));
        assert!(found.to_string().contains(way));
    }
}
