//! No record, no traffic; and what a power loss leaves is survived.

use std::io::Write;

use rustix::process::Signal;

use super::*;

fn two_sandboxes() -> (World, Up) {
    let world = World::new();
    let up = world.appliance(ALLOW_OK);
    for (machine, id) in [(1, "box"), (2, "neighbour")] {
        world.open(machine, id);
        up.from(machine).get("http://ok.test/");
    }
    await_signatures(&world, "box");
    (world, up)
}

/// A request that is under way at that moment is cut.
fn await_refusal(up: &Up) {
    eventually("the refusal", || {
        let answered = up.from(1).open("fetch").request("GET", "ok.test", "http://ok.test/", b"");
        answered.ok().filter(|response| response.reason() == "trace-failed")
    });
}

fn is_refused_alone(world: &World, up: &mut Up) {
    await_refusal(up);
    let readiness = eventually("readiness", || {
        Some(up.call("GET /readyz", Value::Null)).filter(|(status, _)| *status == 503)
    });
    assert!(readiness.1["troubles"].to_string().contains("evidence of box is lost"), "{readiness:?}");
    eventually("every broker's refusal", || (up.look_up("ok.test") != 0).then_some(()));
    assert_eq!(up.get("http://ok.test/never").status, 503);
    assert_eq!(up.from(2).get("http://ok.test/").status, 200);
    await_signatures(world, "neighbour");
    world.outgate("trace verify box").exits(1);
    up.crash(FETCH);
    assert_eq!(up.from(1).get("http://ok.test/never").status, 503);

    world.outgate("sandbox close box").exits(3).says("not sealed");
    assert!(!world.path("state/receipts/box.json").exists());
    world.outgate("trace verify box").exits(1);
    assert_eq!(up.call("GET /readyz", Value::Null).0, 200);
    assert!(world.origin.requests().iter().all(|seen| seen.target != "/never"));
}

#[test]
fn a_sandbox_whose_file_is_removed_rotated_or_emptied_is_refused_alone() {
    for script in [
        "rm trace/fetch-broker/box.jsonl",
        "mv trace/fetch-broker/box.jsonl rotated; touch trace/fetch-broker/box.jsonl",
        ": > trace/fetch-broker/box.jsonl",
        "rm trace/control/box.jsonl",
        "rm heads/box.jsonl",
    ] {
        let (world, mut up) = two_sandboxes();
        shell(&world.path("state"), script);
        is_refused_alone(&world, &mut up);
    }
}

/// The process's flushes of this file fail, until what this returns is dropped.
fn fail_flushes(world: &World, pid: u32, file: &str) -> Process {
    let mut strace = std::process::Command::new("strace");
    strace.args(["-fqq", "-o", "/dev/null", "-etrace=fdatasync", "-einject=fdatasync:error=EIO"]);
    strace.args(["-p", &pid.to_string(), "-P"]).arg(world.path(file)).current_dir(world.path(""));
    Process::start(strace)
}

#[test]
#[ignore = "needs root and strace"]
fn a_flush_that_failed_once_is_never_tried_into_a_success() {
    for (role, file) in [(FETCH, "trace/fetch-broker"), ("control", "heads")] {
        let (world, mut up) = two_sandboxes();
        let tracer = fail_flushes(&world, up.pid(role), &format!("state/{file}/box.jsonl"));
        await_refusal(&up);
        drop(tracer);
        world.event("control", "evidence-lost");
        up.crash("control");
        is_refused_alone(&world, &mut up);
    }
}

#[test]
fn every_sandbox_is_refused_once_a_stop_could_no_longer_reach_it() {
    for script in ["rm control.db", "rm instances/default/control.sock"] {
        let (world, up) = two_sandboxes();
        shell(&world.path("state"), script);
        await_refusal(&up);
        assert_eq!(
            (up.from(2).get("http://ok.test/").status, up.call("GET /readyz", Value::Null).0),
            (503, 503)
        );
        up.stop();
        world.outgate("trace verify box --key state/keys/trace.pub").exits(0);
    }
}

#[test]
fn no_receipt_is_signed_over_a_chain_that_was_edited_in_place() {
    let (world, _up) = two_sandboxes();
    let chain = "state/trace/fetch-broker/box.jsonl";
    world.write(chain, world.read(chain).replacen("ok.test", "no.test", 1));
    world.outgate("sandbox close box").exits(3).says("not sealed");
    assert!(!world.path("state/receipts/box.json").exists());
}

#[test]
fn a_paused_sandbox_whose_trace_is_gone_gets_no_new_budgets() {
    let world = World::new();
    world.up(ALLOW_OK).stop();
    shell(&world.path("state"), "rm trace/*/box.jsonl heads/box.jsonl receipts/box.json");
    world.outgate("up --sandbox box").exits(2);
}

#[test]
fn a_damaged_end_after_a_power_loss_is_set_aside_recorded_and_survived() {
    let world = World::new();
    let mut up = world.appliance(ALLOW_OK);
    let ends =
        [vec![0; 8192], br#"{"v":1,"seq":9"#.to_vec(), [&[0; 4096][..], b"of a later line\"}}\n"].concat()];
    let files = ["trace/fetch-broker", "trace/control", "heads"];
    let cases =
        Vec::from_iter((1..).zip(files.iter().flat_map(|file| ends.iter().map(move |end| (file, end)))));
    for (machine, _) in &cases {
        world.open(*machine, &format!("s{machine}"));
        up.from(*machine).get("http://ok.test/");
    }
    await_signatures(&world, "s9");
    kill(up.process.child.id(), Signal::STOP);
    kill(up.pid("control"), Signal::KILL);
    up.process.end_with(Signal::KILL);
    assert_eq!(up.process.line(), "");
    eventually("the brokers' end", || {
        let is_running = |role| {
            fs::read_to_string(format!("/proc/{}/stat", up.pid(role))).is_ok_and(|stat| !stat.contains(") Z"))
        };
        (!is_running(FETCH)).then_some(())
    });
    for (machine, (file, end)) in &cases {
        let path = world.path(&format!("state/{file}/s{machine}.jsonl"));
        fs::File::options().append(true).open(path).unwrap().write_all(end).unwrap();
        assert_eq!(verification(&world, &format!("s{machine}"))["status"], "torn");
    }

    let up = world.appliance(ALLOW_OK);
    for (machine, (file, end)) in &cases {
        let id = format!("s{machine}");
        assert_eq!(up.from(*machine).get("http://ok.test/").status, 200);
        world.close(&id);
        world.outgate(&format!("trace show {id}")).exits(0).says("trace.repair");
        assert_eq!(verify_export(&world, &id), 0);
        let kept =
            entries(world.path(&format!("state/{}/{id}.damaged", file.replace("heads", "trace/control"))))
                .remove(0);
        assert_eq!(fs::read(&kept).unwrap(), **end);
        fs::remove_file(kept).unwrap();
        world.outgate(&format!("trace verify {id}")).exits(1);
    }
}

#[test]
#[ignore = "needs root, to mount a small disk"]
fn what_was_refused_on_a_full_disk_never_ends_as_allowed() {
    let world = World::new();
    world.write("state/.keep", "");
    shell(&world.path(""), "mount -t tmpfs -o size=4m,mode=700 none state");
    let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
        let up = world.up(ALLOW_OK);
        let mut held = up.open("fetch");
        held.request("GET", "ok.test", "http://ok.test/", b"").unwrap();
        shell(&world.path(""), "cat /dev/zero > state/filler || true");
        let urls = (0..40).map(|number| format!("http://ok.test/{number}/{}", "x".repeat(1500)));
        let refused = Vec::from_iter(urls.filter(|url| up.get(url).status == 503));
        fs::remove_file(world.path("state/filler")).unwrap();
        assert_eq!(up.get("http://ok.test/").status, 200);
        assert!(world.close("box")["counts"]["broker_failures"].as_u64() > Some(0) && !refused.is_empty());
        for url in &refused {
            let last = world
                .events(FETCH)
                .into_iter()
                .rfind(|event| event["target"].as_str().unwrap().starts_with(&url[..20]));
            assert!(last.is_none_or(|event| event["outcome"] == "error"), "{url:.20}");
        }
        world.outgate("trace verify box").exits(0);
    }));
    shell(&world.path(""), "umount --lazy state");
    result.unwrap();
}
