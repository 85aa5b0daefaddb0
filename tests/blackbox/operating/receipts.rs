//! Receipts, and bundles that verify with only the public key.

use std::fs;

use outgate_trace::sha256_hex;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::*;

/// With no state folder, as on another machine.
fn verify(world: &World, flag: &str, contents: impl AsRef<[u8]>) -> Ran {
    world.write("elsewhere/file", contents);
    world.write("elsewhere/key.pub", world.read("state/keys/trace.pub"));
    let mut command = std::process::Command::new(OUTGATE);
    command.args(["trace", "verify", "--json", "--state", "none", flag, "file", "--key", "key.pub"]);
    command.current_dir(world.path("elsewhere")).output().unwrap().into()
}

fn status(world: &World, bundle: &str) -> Value {
    verify(world, "--bundle", bundle).rows()[0]["status"].clone()
}

#[test]
fn a_receipt_tells_misbehaviour_from_an_outage() {
    let mut world = World::new();
    let closed = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    world.routes = format!("'down.test:80' = '{closed}'\n");
    world.set_policy(&format!("[fetch]\nmax_bytes_out = '10kB'\n{ALLOW_OK}[[fetch.allow]]\nhost = 'down.test'\nmax_bytes_out = '5kB'\n[upload]"));
    let mut up = Up::start(world.command("up --json --sandbox box --label task=7"));
    let statuses = [
        up.get("http://ok.test/"),
        up.get("http://no.test/"),
        up.get("http://no.test/"),
        up.get("http://down.test/"),
    ];
    assert_eq!(statuses.map(|response| response.status), [200, 403, 403, 502]);
    assert_eq!(up.fetch("POST", "http://ok.test/", &[0; 20_000]).reason(), "budget-exhausted");
    up.put("/diffs/a", b"+ok");
    up.crash("pkg-broker");
    world.outgate("sandbox receipt box").exits(1).says("still running");
    up.stop();

    let text = world.outgate("sandbox receipt box").exits(0).out;
    let receipt = &serde_json::from_str::<Value>(&text).unwrap()["receipt"];
    let expected = json!({ "denials": 2, "budgets_exhausted": 1, "upstream_failures": 1, "broker_failures": 1, "client_errors": 0, "holds": 0, "origin_errors": 0, "quiet": 0, "secrets": 0 });
    assert_eq!(
        [&receipt["counts"], &receipt["hosts"], &receipt["labels"]],
        [&expected, &json!(["ok.test"]), &json!({ "task": "7" })]
    );
    assert_eq!(
        [&receipt["ending"], &receipt["policy"]],
        [&json!("paused"), &json!(sha256_hex(world.read("outgate.toml").as_bytes()))]
    );
    assert_eq!(
        [&receipt["artifacts"][0]["sha256"], &receipt["artifacts"][0]["verdict"]],
        [&sha256_hex(b"+ok"), "clean"]
    );
    let sent = |host: &str| -> u64 {
        let events =
            world.events(FETCH).into_iter().filter(|event| event["target"].as_str().unwrap().contains(host));
        events.map(|event| event["bytes_out"].as_u64().unwrap()).sum()
    };
    let channels: Vec<_> = receipt["channels"]
        .as_array()
        .unwrap()
        .iter()
        .map(|row| json!([row["bytes_out"], row["limit"]]))
        .collect();
    assert_eq!(
        channels[2..],
        [json!([4, 1 << 30]), json!([sent("ok.test"), 10_000]), json!([sent("down.test"), 5000])]
    );

    verify(&world, "--receipt", &text).exits(0);
    let doubled = text.replacen('{', "{\"receipt\":{\"sandbox\":\"other\"},", 1);
    for forged in [text.replace("\"denials\":2", "\"denials\":0"), doubled, String::new()] {
        verify(&world, "--receipt", forged).exits(1);
    }
    Up::start(world.command("up --json --sandbox box")).stop();
    world.write("state/receipts/box.json", text);
    world.outgate("trace verify box").exits(1).says("another end of it");
}

#[test]
fn a_bundle_tells_open_sealed_torn_and_altered_apart() {
    let world = World::new();
    let export = || world.outgate("trace export box").exits(0).out;
    let up = world.up(ALLOW_OK);
    up.get("http://no.test/");
    eventually("the first heads", || world.read("state/heads/box.jsonl").ends_with('\n').then_some(()));
    assert_eq!(status(&world, &export()), "open");
    up.stop();
    world.outgate("trace export box --to bundle").exits(0);
    let sealed = world.read("bundle");
    assert!(status(&world, &sealed) == "sealed" && sealed.contains("{\"receipt\":"));

    let without =
        |word: &str| String::from_iter(sealed.split_inclusive('\n').filter(|line| !line.contains(word)));
    for altered in [
        sealed.replace("no.test", "ok.test"),
        sealed.replace("\"expected\":\"sealed\"", "\"expected\":\"abandoned\""),
        without("\"sealed\":true"),
        without("{\"bundle\":"),
        sealed[..sealed.len() - 9].to_owned(),
        format!("{sealed}{{}}\n"),
    ] {
        assert_eq!(verify(&world, "--bundle", altered).exits(1).rows()[0]["status"], "altered");
    }

    let mut up = world.up(ALLOW_OK);
    kill(up.process.child.id(), Signal::STOP);
    kill(up.pid("control"), Signal::KILL);
    up.process.end_with(Signal::KILL);
    assert_eq!(
        eventually("its end", || Some(status(&world, &export())).filter(|status| status != "open")),
        "torn"
    );
    world.outgate("sandbox receipt box").exits(1).says("never sealed");

    fs::remove_file(world.path("state/trace/fetch-broker/box.jsonl")).unwrap();
    let damaged = world.outgate("trace export box").exits(1).says("was altered").out;
    assert_eq!(status(&world, &damaged), "altered");
}

#[test]
#[ignore = "needs user namespaces"]
fn run_writes_its_receipt_where_it_was_told_whatever_the_command_does() {
    let world = World::new();
    world.set_policy(ALLOW_OK);
    world.write("out/keep", "");
    let user = User::ordinary(&world);
    let script = "curl -sSf http://ok.test/; ln -s \"$HOME/victim\" out/receipt.json; mv out moved; ln -s \"$HOME\" out; exit 4";
    Ran::from(user.script("--id box --receipt out/receipt.json", script).output().unwrap())
        .exits(4)
        .says("is not its receipt");
    assert_eq!(entries(user.home()).len(), 0);
    let receipt: Value = serde_json::from_str(&world.read("moved/receipt.json")).unwrap();
    assert_eq!(json!([receipt["receipt"]["exit_code"], receipt["receipt"]["ending"]]), json!([4, "closed"]));
    Ran::from(user.script("--receipt missing/r.json", "true").output().unwrap())
        .exits(125)
        .says("a folder that exists");
}

#[test]
fn a_receipt_hides_no_host_behind_a_crash_and_no_tripwire_behind_a_full_trace() {
    let mut world = World::new();
    let script = scripted(&mut world);
    let mut up = world
        .up(&format!("{}[tripwires]\nflag = ['no.test']\n[trace]\nmax_bytes = '4kB'", Script::TUNNEL_RULE));
    let (_tunnel, _origin) = script.tunnel(&up);
    up.crash(FETCH);
    assert!((0..50).any(|_| up.get("http://other.test/").reason() == "trace-full"));
    up.get("http://no.test/");
    up.stop();
    let receipt = &world.outgate("sandbox receipt box").rows()[0]["receipt"];
    assert_eq!(
        json!([receipt["hosts"], receipt["tripwires"]]),
        json!([["raw.test"], { "tripwires.flag[0] no.test": 1 }])
    );
}
