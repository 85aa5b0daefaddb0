//! `stop`, `resume` and tripwires.

use std::fs;
use std::io::Read;
use std::process::Command;

use rustix::process::Signal;

use crate::support::*;

fn start(world: &World, words: &str) -> Up {
    Up::start(world.command(&format!("up --json --sandbox {words}")))
}

#[test]
fn stop_returns_with_the_streams_cut_and_holds_until_resume() {
    let mut world = World::new();
    let script = scripted(&mut world);
    let policy = format!("{ALLOW_OK}{}[upload]", Script::TUNNEL_RULE);
    let mut up = world.up(&policy);
    let (mut tunnel, mut origin) = script.tunnel(&up);

    assert_eq!(world.outgate("stop box --note drill").exits(0).out, "box\n");
    let ends = world.events(FETCH);
    assert_eq!(
        ends.last().unwrap()["reason"],
        "sandbox-stopped",
        "the end is recorded before `stop` returns"
    );
    origin.rest();
    assert_eq!(tunnel.read(&mut [0]).unwrap_or(0), 0);
    assert!(
        world
            .events("control")
            .iter()
            .any(|event| event["event"] == "sandbox.stop" && event["detail"]["note"] == "drill")
    );

    let is_refused = |up: &Up| {
        assert_eq!([up.get("http://ok.test/").reason(), up.put("/a", b"x").reason()], ["sandbox-stopped"; 2])
    };
    for role in [FETCH, "control"] {
        up.crash(role);
        is_refused(&up);
    }
    up.stop();
    let up = world.up(&policy);
    is_refused(&up);
    assert_eq!(
        (world.origin.connections(), &world.outgate("sandbox list --json").rows()[0]["stopped"]),
        (0, &true.into())
    );

    // A connection that was opened while stopped is served after a resume, and cut by the next stop.
    let mut kept = up.open("fetch");
    let mut ask =
        || kept.request("GET", "ok.test", "http://ok.test/", b"").map(|response| response.status).ok();
    assert_eq!(ask(), Some(403));
    world.outgate("resume box").exits(0);
    assert_eq!(ask(), Some(200));
    world.outgate("stop box").exits(0);
    assert_eq!(ask(), None);
    up.stop();
    world.outgate("trace verify box").exits(0);
}

#[test]
fn labels_and_all_reach_every_instance_of_the_state_folder() {
    let world = World::new();
    world.set_policy(ALLOW_OK);
    start(&world, "ended --label team=a").stop();
    let ups = ["one --label team=a --label job=1", "two --label team=a", "three --label team=b"]
        .map(|words| start(&world, words));
    let statuses = || ups.each_ref().map(|up| up.get("http://ok.test/").status);

    assert_eq!(world.outgate("stop --label team=a --label job=1").exits(0).out, "one\n");
    assert_eq!(statuses(), [403, 200, 200]);
    assert_eq!(world.outgate("stop --label team=a").exits(0).out, "ended\none\ntwo\n");
    assert_eq!(statuses(), [403, 403, 200]);
    world.outgate("stop --all").exits(0);
    assert_eq!((statuses(), start(&world, "ended").get("http://ok.test/").status), ([403; 3], 403));
    world.outgate("resume --all").exits(0);
    assert_eq!(statuses(), [200; 3]);

    world.outgate("stop --label team=c").exits(1).says("stopped 0 sandboxes");
    world.outgate("stop --label team=a --label team=b").exits(2).says("two values");
    world.outgate("stop missing").exits(2).says("no sandbox missing");
    world.outgate("stop").exits(2);
}

#[test]
fn a_broker_that_does_not_answer_a_stop_is_killed() {
    let mut world = World::new();
    let script = scripted(&mut world);
    let up = world.up(Script::TUNNEL_RULE);
    let (_tunnel, mut origin) = script.tunnel(&up);
    kill(up.pid(FETCH), Signal::STOP);
    world.outgate("stop box").exits(0);
    // `stop` returns once the signal is sent, and the kernel removes the process a moment later.
    let process = format!("/proc/{}", up.pid(FETCH));
    eventually("the killed broker's removal", || (!fs::exists(&process).unwrap()).then_some(()));
    origin.rest();
    assert_eq!(up.connect("raw.test:443").0.reason(), "sandbox-stopped");
}

#[test]
fn a_stopped_sandboxs_artifacts_are_frozen() {
    let world = World::new();
    let up = world.up("[upload]\n[artifacts]\nretention = '1ms'");
    up.put("/a", b"evidence");
    world.outgate("stop box").exits(0);
    up.stop();
    for command in ["artifacts release box --to out --force", "artifacts purge box"] {
        world.outgate(command).exits(1).says("frozen until");
    }
    for command in ["artifacts purge --expired", "artifacts purge --older-than 1ms"] {
        world.outgate(command).exits(0).says("0 artifacts purged");
    }
    world.outgate("artifacts show box").exits(0).says("| evidence");
    world.outgate("resume box").exits(0);
    world.outgate("artifacts release box --to out").exits(0);
    world.outgate("artifacts purge --expired").exits(0).says("1 artifact purged");
}

#[test]
fn a_tripwire_flags_or_stops_and_no_deny_hides_it() {
    let world = World::new();
    let tripwires = "[tripwires]\nflag = ['*.ok.test']\nstop = ['ok.test/team/benchmark']\n";
    let up =
        world.up(&format!("[fetch]\ndeny = ['no.ok.test', 'ok.test/team']\n{ALLOW_OK}{tripwires}[upload]"));
    assert_eq!(up.get("http://no.ok.test/").header("outgate-rule"), Some("tripwires.flag[0] *.ok.test"));
    assert_eq!(
        [up.get("http://ok.test/team/other").status, up.get("http://ok.test/a/../b").status],
        [403; 2]
    );
    assert_eq!(up.get("http://ok.test/").status, 200);

    // The refusal may be cut off with its connection.
    _ = up.open("fetch").request("GET", "ok.test", "http://ok.test/Team/benchmark.git/info/refs", b"");
    assert_eq!(world.event("control", "tripwire")["rule"], "tripwires.stop[0] ok.test/team/benchmark");
    world.outgate("stop box").exits(0);
    assert_eq!([up.get("http://ok.test/").reason(), up.put("/a", b"x").reason()], ["sandbox-stopped"; 2]);
    assert_eq!((world.origin.requests().len(), world.canary.connections()), (1, 0));
    up.stop();
    let receipt = &world.outgate("sandbox receipt box").rows()[0]["receipt"];
    assert_eq!((receipt["tripwires"].as_object().unwrap().len(), &receipt["stops"]), (2, &1.into()));
}

#[test]
#[ignore = "needs namespaces, to mount a small disk"]
fn a_stop_works_and_holds_on_a_full_disk() {
    let mut world = World::new();
    let script = scripted(&mut world);
    world.set_policy(&format!("{ALLOW_OK}{}", Script::TUNNEL_RULE));
    let mount = "mkdir state; mount -t tmpfs -o size=2m tmpfs state; exec \"$0\" --state state up --json --sandbox box";
    let mut command = Command::new("unshare");
    command.args(["-Urm", "sh", "-ec", mount, OUTGATE]).current_dir(world.path(""));
    let mut up = Up::start(command);
    let pid = up.process.child.id().to_string();
    let (_tunnel, mut origin) = script.tunnel(&up);

    let filler = format!("/proc/{pid}/cwd/state/filler");
    assert!(fs::write(&filler, vec![0; 3 << 20]).is_err());
    let inside = ["-U", "-m", "--preserve-credentials", "-t", &pid, OUTGATE, "stop", "--all", "--state"];
    Ran::from(Command::new("nsenter").args(inside).arg(world.path("state")).output().unwrap()).exits(0);
    origin.rest();
    fs::remove_file(filler).unwrap();
    up.crash("control");
    assert_eq!(up.get("http://ok.test/").reason(), "sandbox-stopped");
}

#[test]
#[ignore = "needs user namespaces"]
fn a_run_can_be_stopped_and_cannot_resume_itself() {
    let world = World::new();
    world.set_policy(ALLOW_OK);
    let user = User::ordinary(&world);
    let script = "curl -sSf http://ok.test/; echo; until [ -e go ]; do sleep 0.05; done
        bin/outgate --state state resume --all > /dev/null || true
        curl -s -o /dev/null -w '%header{outgate-reason}\\n' -x 127.0.0.2:3128 http://ok.test/";
    let mut run = Process::start(user.script("--id box", script));
    assert_eq!(run.line(), "hello");
    Ran::from(user.outgate("stop box").output().unwrap()).exits(0);
    world.write("go", "");
    assert_eq!(run.line(), "sandbox-stopped");
}

#[test]
fn what_a_slow_origin_has_not_taken_goes_with_the_stop() {
    let mut world = World::new();
    let script = scripted(&mut world);
    let up = world.up(Script::TUNNEL_RULE);
    let (mut tunnel, mut origin) = script.tunnel(&up);
    tunnel.socket.set_write_timeout(Some(std::time::Duration::from_millis(500))).unwrap();
    assert!((0..1000).any(|_| tunnel.send([0; 64 << 10]).is_err()), "every queue is full");
    world.outgate("stop box").exits(0);
    // The origin's own kernel had taken some already.
    let charged = world.event(FETCH, "sandbox-stopped")["bytes_out"].as_u64().unwrap();
    let arrived = origin.rest().len() as u64;
    assert!(arrived < charged / 2, "{arrived} of {charged}");
}

#[test]
fn a_tripwire_cuts_at_once_and_outlives_a_control_that_never_heard_of_it() {
    let mut world = World::new();
    let script = scripted(&mut world);
    let mut up = world.up(&format!("{ALLOW_OK}{}[tripwires]\nstop = ['no.test']", Script::TUNNEL_RULE));
    let (_tunnel, mut origin) = script.tunnel(&up);
    kill(up.pid("control"), Signal::STOP);
    _ = up.open("fetch").request("GET", "no.test", "http://no.test/", b"");
    origin.rest();
    up.crash("control");
    assert_eq!(up.get("http://ok.test/").reason(), "sandbox-stopped");
    world.event("control", "tripwire");

    up.stop();
    world.outgate("resume box").exits(0);
    assert_eq!(start(&world, "box").get("http://ok.test/").status, 200);
}
