//! The trace: its form, what it survives, and what happens when it can't be written.

use std::fs;
use std::process::Command;

use hickory_proto::op::ResponseCode;
use hickory_proto::rr::RecordType;
use outgate_fixtures::{ask, query};
use outgate_trace::sha256_hex;
use rustix::process::Signal;
use serde_json::Value;

use crate::support::*;

const ROLES: [&str; 5] = ["control", "dns-resolver", "pkg-broker", "fetch-broker", "upload-broker"];
const CHAIN: &str = "state/trace/fetch-broker/box.jsonl";

fn look_up(up: &Up) -> ResponseCode {
    ask(up.address("dns"), &query("ok.test", RecordType::A).unwrap().to_vec().unwrap()).unwrap().response_code
}

fn use_every_broker(world: &World) -> Up {
    let up = world.up(&format!("{ALLOW_OK}[upload]"));
    look_up(&up);
    _ = (up.get("http://ok.test/"), up.get("http://no.test/"), up.package("/npm/x"), up.put("/a", b"x"));
    up
}

fn status(world: &World) -> Value {
    world.outgate("trace verify box --json").rows().remove(0)
}

#[test]
fn every_role_writes_the_same_chained_event() {
    const FIELDS: &str = "broker bytes_in bytes_out detail event outcome policy prev profile reason request rule sandbox seq step target time v";
    let world = World::new();
    use_every_broker(&world).stop();
    let digest = world.outgate("policy check --json").rows()[0]["digest"].clone();
    for role in ROLES {
        let text = world.read(&format!("state/trace/{role}/box.jsonl"));
        let mut previous = "0".repeat(64);
        assert!(!text.is_empty(), "{role}");
        for (line, seq) in text.lines().zip(1..) {
            let event: Value = serde_json::from_str(line).unwrap();
            assert_eq!(event.as_object().unwrap().keys().cloned().collect::<Vec<_>>().join(" "), FIELDS);
            assert!(
                event["seq"] == seq
                    && event["prev"] == previous
                    && event["broker"] == role
                    && event["policy"] == digest,
                "{line}"
            );
            previous = sha256_hex(line.as_bytes());
        }
    }
    let shown = world.outgate("trace show box --json").exits(0).rows();
    assert!(shown.is_sorted_by_key(|event| event["time"].as_str().unwrap()));
    assert_eq!(
        (&status(&world)["status"], &status(&world)["events"]),
        (&"sealed".into(), &shown.len().into())
    );
}

#[test]
fn verify_fails_and_says_where() {
    let world = World::new();
    use_every_broker(&world).stop();
    let whole = world.read(CHAIN);
    let lines: Vec<_> = whole.split_inclusive('\n').collect();
    for (altered, place) in [
        (whole.replacen("ok.test", "ko.test", 1), "box.jsonl:2: "),
        ([lines[0], lines[2]].concat(), "box.jsonl:2: "),
        ([lines[1], lines[0], lines[2]].concat(), "box.jsonl:1: "),
        (lines[..2].concat(), "box.jsonl:3: "),
    ] {
        world.write(CHAIN, altered);
        world.outgate("trace verify box").exits(1).says(&format!("fetch-broker/{place}"));
    }
    world.outgate("trace show box").exits(1).says("this trace was altered");
    world.outgate("up --sandbox box").exits(2).says("was altered");
    fs::remove_file(world.path(CHAIN)).unwrap();
    world.outgate("trace verify box").exits(1).says("the file is gone");

    world.write(CHAIN, whole);
    world.outgate("trace verify box --key state/keys/trace.pub").exits(0);
    world.outgate(&format!("trace verify box --key {}", "11".repeat(32))).exits(1).says("signature is wrong");
    world.outgate("trace verify nobody").exits(2).says("there is no sandbox");
}

#[test]
fn heads_are_signed_while_the_sandbox_runs_and_outlive_a_crash_of_everything() {
    let world = World::new();
    let mut up = use_every_broker(&world);
    eventually("every event signed", || {
        Some(status(&world)).filter(|status| status["unsigned"] == 0 && status["status"] == "open")
    });
    assert_eq!(up.get("http://ok.test/last").status, 404);

    let pids = ROLES.map(|role| up.pid(role));
    for pid in pids.iter() {
        kill(*pid, Signal::STOP);
    }
    up.process.end_with(Signal::KILL);
    // Stopped processes whose parent dies are hung up by the kernel, so some may be gone already.
    for pid in pids.iter() {
        _ = rustix::process::kill_process(rustix::process::Pid::from_raw(*pid as i32).unwrap(), Signal::KILL);
    }
    eventually("the crash", || (status(&world)["status"] == "torn").then_some(()));
    world.outgate("trace verify box").exits(1).says("not sealed");
    world.outgate("trace show box").says("http://ok.test/last");

    world.up(ALLOW_OK).stop();
    assert_eq!(status(&world)["status"], "sealed");
}

#[test]
fn bytes_sent_before_a_crash_stay_spent() {
    let mut world = World::new();
    let script = scripted(&mut world);
    let tables = format!("[fetch]\nmax_bytes_out = '1MB'\n{ALLOW_OK}{}", Script::TUNNEL_RULE);
    let mut up = world.up(&tables);
    let mut tunnel = up.tunnel("raw.test:443");
    let sent = [Peer::hello(), vec![0; 600_000]].concat();
    std::thread::scope(|scope| {
        scope.spawn(|| tunnel.send(&sent).unwrap());
        let mut origin = script.accept();
        origin.take(sent.len());
        up.crash("fetch-broker");
    });
    let post = |up: &Up, size| up.fetch("POST", "http://ok.test/", &vec![0; size]).status;
    assert_eq!([post(&up, 400_000), post(&up, 100_000)], [403, 200]);
    up.stop();
    assert_eq!(post(&world.up(&tables), 300_000), 403);
}

#[test]
fn a_finished_stream_gives_its_unused_lease_back() {
    let world = World::new();
    let mut up = world.up(&format!("[fetch]\nmax_bytes_out = '50kB'\n{ALLOW_OK}"));
    assert_eq!(up.get("http://ok.test/").status, 200);
    world.event("fetch-broker", "complete");
    up.crash("fetch-broker");
    assert_eq!(up.fetch("POST", "http://ok.test/", &[0; 49_000]).status, 200);
}

#[test]
fn a_full_trace_refuses_the_sandbox() {
    let world = World::new();
    let up = world.up(&format!("{ALLOW_OK}[trace]\nmax_bytes = '4KiB'"));
    let served = (0..20).take_while(|_| up.get("http://ok.test/").status == 200).count();
    assert!((1..20).contains(&served));
    assert_eq!([(); 5].map(|()| up.get("http://ok.test/").reason().to_owned()), ["trace-full"; 5]);
    assert!((0..20).any(|_| look_up(&up) == ResponseCode::ServFail));
    up.stop();
    assert_eq!(world.origin.requests().len(), served);
    assert_eq!(world.events("fetch-broker").iter().filter(|event| event["event"] == "trace.full").count(), 1);
    world.outgate("trace verify box").exits(0);
}

#[test]
fn follow_prints_new_events_until_the_sandbox_ends() {
    let world = World::new();
    let up = world.up("");
    let mut follower = Process::start(world.command("trace show box --follow"));
    assert!(follower.line().contains("sandbox.open"));
    up.get("http://no.test/later");
    up.stop();
    let rest: Vec<_> =
        std::iter::repeat_with(|| follower.line()).take_while(|line| !line.is_empty()).collect();
    assert!(
        ["no.test/later", "sandbox.pause"].iter().all(|text| rest.iter().any(|line| line.contains(text))),
        "{rest:#?}"
    );
}

#[test]
fn an_operator_can_supply_the_signing_key() {
    let world = World::new();
    let pem = outgate_trace::SigningKey::generate_pem().unwrap();
    world.write("operator.pem", &pem);
    world.up("[trace]\nsigning_key = 'operator.pem'").stop();
    let public = outgate_trace::SigningKey::from_pem(&pem).unwrap().public();
    fs::remove_file(world.path("state/control.db")).unwrap();
    world.outgate(&format!("trace verify box --key {public}")).exits(0);
    world.outgate("up --sandbox box").exits(2).says("has been used");
    assert_eq!(world.stored("keys"), ["authority.json"]);
}

#[test]
#[ignore = "needs namespaces, to mount a small disk"]
fn on_a_full_disk_nothing_leaves_and_service_returns_with_room() {
    let world = World::new();
    // By default, the quarantine's cap would be reached before the disk is full.
    world.set_policy(&format!("{ALLOW_OK}[upload]\n[artifacts]\nmax_disk = '1GiB'"));
    let script = "mkdir state; mount -t tmpfs -o size=2m tmpfs state; exec \"$0\" --state state up --json --sandbox box";
    let mut command = Command::new("unshare");
    command.args(["-Urm", "sh", "-ec", script, OUTGATE]).current_dir(world.path(""));
    let up = Up::start(command);
    let state = format!("/proc/{}/cwd/state", up.process.child.id());
    eventually("the first heads", || {
        fs::metadata(format!("{state}/heads/box.jsonl")).ok().filter(|found| found.len() > 0)
    });

    assert_eq!(up.put("/big", &vec![0; 3 << 20]).reason(), "storage-failed");
    assert!(fs::write(format!("{state}/filler"), vec![0; 3 << 20]).is_err());
    let refused = up.get("http://ok.test/");
    assert_eq!(
        (refused.status, refused.reason(), look_up(&up)),
        (503, "trace-failed", ResponseCode::ServFail)
    );
    assert_eq!((up.connect("ok.test:443").0.status, world.origin.connections()), (503, 0));

    fs::remove_file(format!("{state}/filler")).unwrap();
    assert_eq!([up.get("http://ok.test/").status, up.put("/small", b"x").status], [200, 201]);

    // Beside an open stream, a decision waits to share a write, and its request must wait for that write.
    let _tunnel = up.tunnel("ok.test:443");
    assert!(fs::write(format!("{state}/filler"), vec![0; 3 << 20]).is_err());
    let refused = (0..100)
        .map(|number| up.get(&format!("http://ok.test/?{number}")))
        .find(|response| response.status != 200);
    assert_eq!(refused.unwrap().reason(), "trace-failed");
    let trace = fs::read_to_string(format!("{state}/trace/fetch-broker/box.jsonl")).unwrap();
    assert_eq!(trace.matches("\"fetch.request\"").count(), world.origin.requests().len());
    fs::remove_file(format!("{state}/filler")).unwrap();
    assert_eq!(up.get("http://ok.test/").status, 200);

    let key = format!("{state}/keys/trace.pub");
    let verify = [
        "-U",
        "-m",
        "--preserve-credentials",
        "-t",
        &up.process.child.id().to_string(),
        OUTGATE,
        "trace",
        "verify",
        "box",
        "--key",
        &key,
        "--state",
    ];
    Ran::from(Command::new("nsenter").args(verify).arg(world.path("state")).output().unwrap())
        .exits(0)
        .says("still open");
}

#[test]
fn editing_a_rule_does_not_refill_its_budget() {
    let world = World::new();
    let post = |keys: &str| {
        let up = world.up(&format!("{ALLOW_OK}max_bytes_out = '10kB'\n{keys}"));
        let status = up.fetch("POST", "http://ok.test/", &[0; 9000]).status;
        up.stop();
        status
    };
    assert_eq!([post(""), post("ports = [443, 80]\nmethods = ['POST']")], [200, 403]);
}
