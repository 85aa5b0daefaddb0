//! Opening, switching, closing and expiry on an `up` that serves many, and through restarts.

use rustix::process::Signal;

use super::*;

const PROFILES: &str = "
    [upload]\nmax_files = 2
    [[profiles.grading.fetch.allow]]\nhost = 'a.ok.test'
    [[profiles.grading.fetch.allow]]\nhost = 'raw.test'\ninspect = false
    [profiles.sealed]\n";

#[test]
fn each_sandbox_has_its_own_profile_trace_and_receipt() {
    let world = World::new();
    let up = world.appliance(&format!("{ALLOW_OK}{PROFILES}"));
    world.open(1, "box --label task=7");
    world.open(2, "grader --profile grading");
    let verdicts = |machine| {
        ["ok.test", "a.ok.test"].map(|host| up.from(machine).get(&format!("http://{host}/")).status)
    };
    assert_eq!([verdicts(1), verdicts(2)], [[200, 403], [403, 200]]);
    assert_eq!([up.from(1).look_up("ok.test"), up.from(2).look_up("ok.test")], [0, 3]);
    assert_eq!([up.from(1).put("/a", b"x").status, up.from(2).put("/a", b"x").status], [201, 403]);
    assert!(!up.from(2).get("http://fetch.outgate.internal/why").text().contains("a.ok.test/"));

    let receipt = world.close("box");
    assert_eq!(
        json!([
            receipt["ending"],
            receipt["labels"],
            receipt["hosts"],
            receipt["counts"]["denials"],
            receipt["artifacts"][0]["verdict"]
        ]),
        json!(["closed", { "task": "7" }, ["ok.test"], 1, "clean"])
    );
    assert_eq!(world.close("box"), receipt, "closing twice gives the same receipt");
    world.outgate("trace verify box").exits(0).says("sealed");
    world.outgate("trace verify grader").exits(0).says("still open");
    assert_eq!(up.from(1).get("http://ok.test/").reason(), "unknown-client");
    let listed: Vec<_> =
        world.outgate("sandbox list --json").rows().iter().map(|row| row["status"].clone()).collect();
    assert_eq!(listed, ["closed", "open"]);
}

#[test]
fn what_cannot_be_opened_says_why_and_spends_nothing() {
    let world = World::new();
    world.outgate("sandbox open").exits(2).says("outgate up");
    let _up = world.appliance("");
    world.open(1, "box");
    world.outgate("sandbox open --id box").exits(2).says("is in use");
    world.outgate("sandbox open --id next --address 127.1.0.1").exits(2).says("belongs to box");
    world.outgate("sandbox open --id next --address ::ffff:127.1.0.1").exits(2).says("belongs to box");
    world.outgate("sandbox open --id next --address 0.0.0.0").exits(2);
    world.outgate("sandbox open --id next --profile defualt").exits(2).says("default");
    world.outgate("sandbox open --id next --lockfile gone.txt").exits(2).says("gone.txt");
    world.outgate("up --json").exits(2).says("already running");
    world.outgate("up --label a=b").exits(2).says("sandbox open");
    world.close("box");
    world.outgate("sandbox open --id box").exits(2).says("has been used");
    world.outgate("sandbox switch box default").exits(2).says("has been closed");
    world.open(1, "next");
}

#[test]
fn a_switch_cuts_only_what_the_new_profile_refuses_and_refills_nothing() {
    let mut world = World::new();
    let script = scripted(&mut world);
    let up = world
        .appliance(&format!("[fetch]\nmax_bytes_out = '64KiB'\n{ALLOW_OK}{}{PROFILES}", Script::TUNNEL_RULE));
    world.open(1, "box");
    let mut ends = script.tunnel(up.from(1));
    let mut kept = up.open("fetch");
    let mut ask = |host: &str| kept.request("GET", host, &format!("http://{host}/"), b"").unwrap().status;
    assert_eq!([ask("ok.test"), ask("a.ok.test")], [200, 403]);
    assert_eq!([up.put("/1", b"x").status, up.put("/2", b"x").status], [201, 201]);
    assert_eq!(up.fetch("POST", "http://ok.test/", &[0; 40 << 10]).status, 200);

    world.outgate("sandbox switch box grading").exits(0);
    assert_eq!([ask("ok.test"), ask("a.ok.test")], [403, 200], "on a connection from before");
    assert!(still_carries(&mut ends));
    assert_eq!(up.fetch("POST", "http://a.ok.test/", &[0; 40 << 10]).reason(), "budget-exhausted");
    assert_eq!(up.put("/3", b"x").reason(), "uploads-disabled");

    world.outgate("sandbox switch box sealed").exits(0);
    let end = world.events(FETCH).pop().unwrap();
    assert_eq!([&end["event"], &end["reason"], &end["profile"]], ["fetch.end", "rule-withdrawn", "sealed"]);
    assert!(is_cut(&mut ends.0));
    world.outgate("sandbox switch box default").exits(0);
    assert_eq!(up.put("/3", b"x").reason(), "too-many-files");
    assert_eq!(world.close("box")["profiles"], json!(["default", "grading", "sealed", "default"]));
}

#[test]
fn the_one_sandbox_of_an_up_can_be_switched_and_closed_too() {
    let world = World::new();
    world.write("key", "a-secret-for-grading");
    let policy = format!(
        "{ALLOW_OK}[credentials.key]\nfrom_file = 'key'\n{PROFILES}[[profiles.keyed.fetch.allow]]\nhost = 'b.ok.test'\ncredential = 'key'"
    );
    let mut up = world.up(&policy);
    world.outgate("sandbox switch box keyed").exits(0);
    up.crash("control");
    up.stop();
    let mut up = world.up(&policy);
    assert_eq!([up.get("http://ok.test/").status, up.get("https://b.ok.test/").status], [403, 200]);
    assert_eq!(world.origin.requests()[0].headers["authorization"], "Bearer a-secret-for-grading");

    assert_eq!(world.close("box")["ending"], "closed");
    assert_eq!(up.process.child.wait().unwrap().code(), Some(0));
    world.outgate("up --sandbox box").exits(2).says("has been used");
}

#[test]
fn a_reused_address_inherits_nothing_after_a_close_or_a_lapsed_lease() {
    for lapses in [false, true] {
        let mut world = World::new();
        let script = scripted(&mut world);
        let held = "[[fetch.allow]]\nhost = 'a.ok.test'\napproval = true\n[approvals]\nwait = '1ms'\n";
        let up = world.appliance(&format!(
            "[fetch]\nmax_bytes_out = '64KiB'\n{ALLOW_OK}{}{held}[upload]",
            Script::TUNNEL_RULE
        ));
        world.open(1, if lapses { "box --ttl 6s" } else { "box" });
        let mut ends = script.tunnel(up.from(1));
        let mut idle = up.open("upload");
        assert_eq!(idle.request("PUT", "x", "/mine", b"x").unwrap().status, 201);
        assert_eq!(up.fetch("POST", "http://ok.test/", &[0; 40 << 10]).status, 200);
        up.get("http://a.ok.test/");
        up.ask(
            &format!("POST /v1/approvals/{}/approve", question(&world)["id"].as_str().unwrap()),
            Value::Null,
        );
        assert_eq!(up.get("http://a.ok.test/").status, 200);
        if lapses {
            eventually("the expiry", || {
                (up.ask("GET /v1/sandboxes/box", Value::Null)["status"] == "closed").then_some(())
            });
        }
        assert_eq!(world.close("box")["timed_out"], lapses);

        world.open(1, "next");
        assert!(is_cut(&mut ends.0) && is_cut(&mut idle));
        assert_eq!(up.get("http://a.ok.test/").reason(), "approval-timeout");
        assert_eq!(up.fetch("POST", "http://ok.test/", &[0; 40 << 10]).status, 200);
        assert_eq!(up.open("upload").request("HEAD", "x", "/artifacts/mine", b"").unwrap().status, 404);
        world.outgate("trace verify box").exits(0).says("sealed");
    }
}

#[test]
fn everything_survives_a_restart_of_any_process() {
    let mut world = World::new();
    let sha256 = world.registry.add_python_file("tidy", "tidy-1.0.tar.gz", b"source");
    world.write("own.txt", format!("tidy==1.0 --hash=sha256:{sha256}"));
    let held = "[[profiles.work.fetch.allow]]\nhost = 'ok.test'\napproval = true\n[profiles.work.upload]\nmax_files = 1\n";
    let policy = format!("{held}[approvals]\nwait = '1ms'\n{REGISTRIES}");
    let mut up = world.appliance(&policy);
    world.open(1, "box --lockfile own.txt");
    world.open(2, "halted");
    std::fs::remove_file(world.path("own.txt")).unwrap();
    for words in ["sandbox switch box work", "sandbox mark box solve", "stop halted"] {
        world.outgate(words).exits(0);
    }
    assert_eq!(up.from(1).put("/a", b"x").status, 201);
    up.get("http://ok.test/");
    world
        .outgate(&format!("approvals approve {} --uses 7", question(&world)["id"].as_str().unwrap()))
        .exits(0);

    let is_as_before = |up: &Up| {
        assert_eq!(up.from(1).get("http://ok.test/").status, 200);
        assert_eq!(up.package("/pypi/files/tidy-1.0.tar.gz").text(), "source");
        assert_eq!((up.put("/b", b"x").reason(), up.look_up("ok.test")), ("too-many-files", 0));
        assert_eq!(up.from(2).package("/pypi/simple/tidy/").reason(), "package-not-pinned");
        assert_eq!(up.package("/cargo/config.json").reason(), "sandbox-stopped");
    };
    for role in ["dns-resolver", "pkg-broker", FETCH, "upload-broker", "control"] {
        up.crash(role);
        is_as_before(&up);
    }
    up.stop();
    world.outgate("trace verify box").exits(0).says("sealed");
    world.outgate("sandbox close box").exits(2).says("start its `up`");
    let mut up = world.appliance(&policy);
    is_as_before(&up);

    kill(up.process.child.id(), Signal::STOP);
    kill(up.pid("control"), Signal::KILL);
    up.process.end_with(Signal::KILL);
    world.outgate("trace verify box").exits(1).says("not sealed");
    let up = world.appliance(&policy);
    is_as_before(&up);
    assert_eq!(up.from(1).get("http://ok.test/").reason(), "approval-timeout", "all seven uses are spent");
    assert_eq!(world.events(FETCH).last().unwrap()["step"], "solve");
    assert_eq!(world.close("box")["counts"]["broker_failures"], 6);
    world.outgate("trace verify box").exits(0).says("sealed");
}

#[test]
fn a_close_that_meets_a_crash_is_finished_and_a_damaged_chain_harms_no_neighbour() {
    let world = World::new();
    let mut up = world.appliance(ALLOW_OK);
    for (machine, id) in [(1, "box"), (2, "damaged"), (3, "sound")] {
        world.open(machine, id);
        up.from(machine).get("http://ok.test/");
    }
    eventually("both ends", || (world.events_of("damaged", FETCH).len() == 2).then_some(()));
    let chain = "state/trace/fetch-broker/damaged.jsonl";
    world.write(chain, world.read(chain).replacen("ok.test", "no.test", 1));

    kill(up.pid("upload-broker"), Signal::STOP);
    let mut closing = Process::start(world.command("sandbox close box"));
    eventually("the cut", || (up.from(1).look_up("ok.test") != 0).then_some(()));
    let frozen = up.pid("upload-broker");
    kill(up.pid("control"), Signal::KILL);
    kill(frozen, Signal::KILL);
    up.ready = serde_json::from_str(&up.process.line()).unwrap();
    assert!(closing.line().contains("\"ending\":\"closed\""));

    assert_eq!([2, 3].map(|machine| up.from(machine).get("http://ok.test/").status), [503, 200]);
    world.outgate("sandbox close damaged").exits(3).says("not sealed");
    world.outgate("trace verify damaged").exits(1);
    world.open(2, "next");
}

#[test]
fn a_trace_that_grew_while_it_was_paused_is_not_taken_up_again() {
    let world = World::new();
    let up = world.appliance(ALLOW_OK);
    world.open(1, "box");
    world.open(2, "sound");
    up.stop();
    world.write("state/trace/fetch-broker/box.jsonl", "{}\n");
    let up = world.appliance(ALLOW_OK);
    assert_eq!([1, 2].map(|machine| up.from(machine).get("http://ok.test/").status), [407, 200]);
    assert!(world.read("up.log").contains("altered while it was paused"));
    world.outgate("trace verify box").exits(1);
}

#[test]
fn a_lockfile_that_one_sandbox_changed_does_not_open_the_next() {
    let world = World::new();
    let _up = world.appliance(REGISTRIES);
    let pin = |digit: &str| format!("tidy==1.0 --hash=sha256:{}", digit.repeat(64));
    world.write("own.txt", pin("a"));
    world.open(1, "first --lockfile own.txt");
    world.close("first");
    // Between sandboxes, the change is the operator's.
    world.write("own.txt", pin("b"));
    world.open(1, "box --lockfile own.txt");
    world.write("own.txt", pin("c"));
    world.close("box");
    world.outgate("sandbox open --lockfile own.txt").exits(2).says("was changed while sandbox box");
    world.outgate("pkg accept own.txt").exits(0);
    world.open(1, "next --lockfile own.txt");
}

#[test]
fn on_sigterm_open_streams_finish_and_new_ones_are_refused() {
    let mut world = World::new();
    let script = scripted(&mut world);
    let mut up =
        world.appliance(&format!("{ALLOW_OK}{}[limits]\nshutdown_grace = '60s'", Script::TUNNEL_RULE));
    world.open(1, "box");
    let mut ends = script.tunnel(up.from(1));
    kill(up.process.child.id(), Signal::TERM);
    eventually("the refusal", || (up.get("http://ok.test/").reason() == "shutting-down").then_some(()));
    assert_eq!(up.call("GET /readyz", Value::Null).0, 503);
    world.outgate("sandbox open").exits(2).says("is stopping");
    assert!(still_carries(&mut ends));
    drop(ends);
    assert_eq!(up.process.child.wait().unwrap().code(), Some(0));
    world.outgate("trace verify box").exits(0).says("sealed");
}

#[test]
fn retention_removes_a_trace_but_not_its_receipt_nor_evidence_that_is_still_needed() {
    let world = World::new();
    let up = world.appliance("[upload]\n[trace]\nretention = '1ms'");
    for (machine, id) in (1..).zip(["box", "halted", "uploader", "running"]) {
        world.open(machine, id);
    }
    up.from(3).put("/a", b"x");
    world.outgate("stop halted").exits(0);
    for id in ["box", "halted", "uploader"] {
        drop(world.close(id));
    }
    assert_eq!(world.outgate("trace purge").exits(0).out, "box\n");
    assert!(!world.stored("trace").contains(&"box.jsonl".to_owned()));
    world.outgate("trace verify box").exits(2).says("trace.retention removed");
    world.outgate("sandbox receipt box").exits(0).says("\"signature\"");
    world.outgate("sandbox open --id box").exits(2).says("has been used");

    world.outgate("artifacts purge uploader").exits(0);
    world.outgate("resume halted").exits(0);
    up.stop();
    let _up = world.appliance("[upload]");
    eventually("the sweep", || {
        (!world.stored("heads").iter().any(|name| name.starts_with(['h', 'u']) && !name.starts_with("up-")))
            .then_some(())
    });
    world.outgate("trace verify running").exits(0);
}
