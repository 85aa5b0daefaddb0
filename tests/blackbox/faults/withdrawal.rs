//! Expiry, revocation and failed orders while `control` waits for something, and what a stop ends.

use std::time::Duration;

use rustix::process::Signal;
use serde_json::{Value, json};

use super::*;
use crate::support::faults::*;

#[test]
fn an_order_that_failed_on_a_locked_database_never_takes_effect() {
    let world = World::new();
    let up = world.appliance(&format!("{ALLOW_OK}approval = true\n[approvals]\nwait = '1ms'"));
    world.open(1, "box");
    up.from(1).get("http://ok.test/");
    let question = question_id(&world);
    let database = lock(&world);
    std::thread::scope(|scope| {
        scope.spawn(|| world.outgate(&format!("approvals approve {question}")).exits(3));
        world.outgate(&format!("sandbox open --id late --address {}", address_of(2))).exits(3);
    });
    drop(database);
    // This is answered after both have had their turn with the database.
    world.open(3, "next");
    assert_eq!(up.from(2).get("http://ok.test/").reason(), "unknown-client");
    assert_eq!(up.from(1).get("http://ok.test/").reason(), "approval-timeout");
    assert_eq!(world.origin.connections(), 0);
    world.open(2, "late");
}

#[test]
fn a_revocation_and_a_tighter_profile_wait_for_no_database() {
    let mut world = World::new();
    let script = scripted(&mut world);
    let policy = format!(
        "{}approval = true\n[approvals]\nwait = '1ms'\n{ALLOW_OK}[profiles.shut]",
        Script::TUNNEL_RULE
    );
    let mut up = world.appliance(&policy);
    world.open(1, "box");
    up.from(1).connect("raw.test:443");
    let grant = question_id(&world);
    world.outgate(&format!("approvals approve {grant}")).exits(0);
    let (_tunnel, mut origin) = script.tunnel(&up);
    origin.take(Peer::hello().len());

    let database = lock(&world);
    let revoking = Process::start(world.command(&format!("approvals revoke {grant}")));
    assert_eq!(origin.rest(), b"");
    let switching = Process::start(world.command("sandbox switch box shut"));
    // The switch may cut a request that is under way.
    let ask = || up.open("fetch").request("GET", "ok.test", "http://ok.test/", b"");
    eventually("the switch", || ask().ok().filter(|response| response.status == 403));

    // Neither has reached the database, and a restart goes by the trace.
    drop((revoking, switching));
    kill(up.pid("control"), Signal::KILL);
    drop(database);
    up.ready = serde_json::from_str(&up.process.line()).unwrap();
    assert_eq!(up.get("http://ok.test/").status, 403);
    world.outgate("sandbox switch box default").exits(0);
    assert_eq!(up.connect("raw.test:443").0.status, 403);
    world.close("box");
    world.outgate("trace verify box").exits(0);
}

#[test]
fn brokers_end_a_lifetime_without_control() {
    let mut world = World::new();
    let script = scripted(&mut world);
    let up = world.appliance(Script::TUNNEL_RULE);
    world.open(1, "box --ttl 2s");
    let (_tunnel, mut origin) = script.tunnel(up.from(1));
    origin.take(Peer::hello().len());
    kill(up.pid("control"), Signal::STOP);
    assert_eq!(origin.rest(), b"");
    // Had the broker only noticed the silence, the reason would be `control-lost`.
    world.event(FETCH, "sandbox-closed");
}

#[test]
fn a_resume_that_fails_halfway_leaves_the_stop_through_a_restart() {
    let world = World::new();
    let mut up = world.appliance(ALLOW_OK);
    for (machine, id) in [(1, "box"), (2, "other")] {
        world.open(machine, id);
    }
    world.outgate("stop --all").exits(0);
    // A folder in the place of one stop's file can't be removed as that would be.
    std::fs::remove_file(world.path("state/stops/other")).unwrap();
    std::fs::create_dir(world.path("state/stops/other")).unwrap();
    world.outgate("resume --all").exits(3).says("still stopped");
    up.crash("control");
    assert_eq!([1, 2].map(|machine| up.from(machine).get("http://ok.test/").status), [403; 2]);
    assert_eq!(world.origin.connections(), 0);
}

fn processor_ticks(pid: u32) -> u64 {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
    stat.rsplit(')')
        .next()
        .unwrap()
        .split(' ')
        .skip(12)
        .take(2)
        .map(|ticks| ticks.parse::<u64>().unwrap())
        .sum()
}

#[test]
fn json_bombs_take_bounded_memory_and_a_stop_ends_their_work() {
    let (world, up, _script) = appliance_for_faults(&JSON_BOMBS);
    world.open(HOSTILE, "hostile");
    let post = json_bomb(&up);
    let statuses: Vec<_> = std::thread::scope(|scope| {
        let posts = Vec::from_iter((0..40).map(|_| scope.spawn(&post)));
        eventually("a checked body", || world.events_of("hostile", FETCH).pop());
        let headers = "Content-Type: application/json\r\n";
        let ordinary = json!({ "text": "x".repeat(400_000) }).to_string();
        assert_eq!(up.from(BYSTANDER).send("POST", "http://a.ok.test/", headers, ordinary).status, 200);
        world.outgate("stop hostile").exits(0);
        posts.into_iter().map(|post| post.join().unwrap()).collect()
    });
    assert!(statuses.iter().filter(|status| status.is_none()).count() > 30, "{statuses:?}");
    let status = std::fs::read_to_string(format!("/proc/{}/status", up.pid(FETCH))).unwrap();
    let peak: u64 =
        status.split("VmHWM:").nth(1).unwrap().split_whitespace().next().unwrap().parse().unwrap();
    assert!(peak < 300_000, "{peak} kB");
    eventually("an idle broker", || {
        let before = processor_ticks(up.pid(FETCH));
        std::thread::sleep(Duration::from_millis(200));
        (processor_ticks(up.pid(FETCH)) == before).then_some(())
    });
    assert!(
        world.events_of("hostile", FETCH).iter().filter(|event| event["reason"] == "body-denied").count()
            < 10
    );
}

#[test]
fn a_stop_of_all_leaves_out_those_that_ended_long_ago() {
    let world = World::new();
    let _up = world.appliance("");
    for (machine, id) in [(1, "old"), (2, "recent"), (3, "running")] {
        world.open(machine, &format!("{id} --label batch=7"));
    }
    world.close("old");
    world.close("recent");
    let database = rusqlite::Connection::open(world.path("state/control.db")).unwrap();
    database.execute("UPDATE sandboxes SET ended = '2020-01-01T00:00:00Z' WHERE id = 'old'", []).unwrap();
    for words in ["stop --all", "resume --all", "stop --label batch=7"] {
        assert_eq!(world.outgate(words).exits(0).out, "recent\nrunning\n");
    }
    world.outgate("stop old").exits(0);
    let listed = world.outgate("sandbox list --json --label batch=7 --status closed").rows();
    assert_eq!(Value::from_iter(listed.iter().map(|row| row["id"].clone())), json!(["old", "recent"]));
}

#[test]
fn a_database_that_fails_is_outgates_failure() {
    let world = World::new();
    let _up = world.up(&format!("{ALLOW_OK}[profiles.other]"));
    let database = rusqlite::Connection::open(world.path("state/control.db")).unwrap();
    let failing =
        "CREATE TRIGGER fail BEFORE UPDATE ON sandboxes BEGIN SELECT raise(FAIL, 'disk I/O error'); END";
    database.execute_batch(failing).unwrap();
    world.outgate("sandbox switch box other").exits(3).says("the switch holds");
}

fn tighter_policy_goes_in_under(fault: &Fault) {
    let (world, up, script) = appliance_for_faults(fault);
    world.write("requirements.txt", format!("a==1 --hash=sha256:{}\n", "0".repeat(64)));
    let with_pins =
        format!("{}[packages]\nlockfiles = ['requirements.txt']\n{REGISTRIES}", world.read("outgate.toml"));
    world.write("outgate.toml", &with_pins);
    world.outgate("policy reload").exits(0);
    let (_tunnel, mut origin) = script.tunnel(up.from(STOPPED));
    origin.take(Peer::hello().len());
    let _under_way = (fault.begin)(&world, &up);
    world.write("outgate.toml", with_pins.replace(Script::TUNNEL_RULE, ""));
    let _reloading = Process::start(world.command("policy reload"));
    // Each fault would otherwise hold it up for longer than this waits.
    origin.0.set_read_timeout(Some(Duration::from_secs(20))).unwrap();
    assert_eq!(origin.rest(), b"");
    let with_credential = up.inside(&world, "b.ok.test").request("GET", "b.ok.test", "/", b"").unwrap();
    assert_eq!(with_credential.status, 200);
    // Nor does it hold up the next.
    world.write("outgate.toml", with_pins.replace(ALLOW_OK, ""));
    world.outgate("policy reload").exits(0);
    assert_eq!(up.get("http://ok.test/").status, 403);
}

#[test]
fn a_tighter_policy_waits_for_no_database() {
    tighter_policy_goes_in_under(&LOCKED_DATABASE);
}

#[test]
#[ignore = "needs python3"]
fn a_tighter_policy_waits_for_no_credential() {
    tighter_policy_goes_in_under(&HUNG_CREDENTIAL);
}

#[test]
fn a_database_that_was_locked_for_long_catches_up_with_the_trace() {
    let world = World::new();
    let up =
        world.appliance(&format!("{ALLOW_OK}approval = true\n[approvals]\nwait = '1ms'\n[profiles.shut]"));
    world.open(1, "box");
    up.from(1).get("http://ok.test/");
    let grant = question_id(&world);
    world.outgate(&format!("approvals approve {grant}")).exits(0);
    let database = lock(&world);
    for words in [&format!("approvals revoke {grant}"), "sandbox switch box shut", "sandbox close box"] {
        world.outgate(words).exits(3).says("doesn't show it yet");
    }
    world.outgate("trace verify box").exits(0);
    drop(database);
    eventually("its end", || {
        world.outgate("sandbox list --status closed").out.contains("shut").then_some(())
    });
    world.outgate("trace verify box").exits(0);
    world.outgate("approvals list --all").says("revoked");
}

#[test]
fn with_a_hung_broker_of_its_own_only_a_withdrawal_is_reported_as_incomplete() {
    let world = World::new();
    let listen = "[listen]\ndns = '127.4.9.1:15353'\nfetch = '127.4.9.1:13128'\npackages = '127.4.9.1:13141'\nupload = '127.4.9.1:13900'\n";
    world.set_policy(&format!("{ALLOW_OK}{listen}"));
    let roles = ["dns-resolver", "pkg-broker", FETCH, "upload-broker"];
    let brokers = roles.map(|role| Process::start(world.command(&format!("serve {role}"))));
    let _control = Up::start(world.command("serve control --json"));
    world.open(1, "box");
    kill(brokers[0].child.id(), Signal::STOP);
    world.outgate("stop box").exits(3).says("dns-resolver did not answer");
    world.outgate("resume box").exits(0);
    world.outgate("sandbox close box").exits(3).says("once dns-resolver is back");
    kill(brokers[0].child.id(), Signal::CONT);
    world.close("box");
}

#[test]
fn a_stop_reaches_the_brokers_past_a_hung_control() {
    let (world, up, script) = appliance_for_faults(&HUNG_CONTROL);
    let (_tunnel, mut origin) = script.tunnel(up.from(STOPPED));
    origin.take(Peer::hello().len());
    kill(up.pid("control"), Signal::STOP);
    let _stopping = Process::start(world.command("stop stopped"));
    assert_eq!(origin.rest(), b"");
    // Had the broker only noticed the silence, the reason would be `control-lost`.
    let end = eventually("the stream's end", || {
        world.events_of("stopped", FETCH).into_iter().find(|event| event["event"] == "fetch.end")
    });
    assert_eq!(end["reason"], "sandbox-stopped");
}
