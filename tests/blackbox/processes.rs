//! One process for each role: confined, replaced when it dies, and refusing while `control` is away.

use std::collections::BTreeSet;
use std::fs;
use std::io::Read;
use std::process::Command;

use rustix::process::Signal;

use crate::support::*;

const BROKERS: [&str; 4] = ["dns-resolver", "pkg-broker", "fetch-broker", "upload-broker"];

fn is_running(pid: u32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

#[test]
fn each_broker_is_its_own_confined_process_that_cannot_exec() {
    let world = World::new();
    let up = world.up("");
    assert_eq!(
        BROKERS
            .map(|role| up.pid(role))
            .into_iter()
            .chain([up.pid("control")])
            .collect::<BTreeSet<_>>()
            .len(),
        5
    );
    for role in BROKERS {
        for thread in fs::read_dir(format!("/proc/{}/task", up.pid(role))).unwrap() {
            let status = fs::read_to_string(thread.unwrap().path().join("status")).unwrap();
            assert!(
                ["Seccomp:\t2", "NoNewPrivs:\t1", "CapEff:\t0000000000000000"]
                    .iter()
                    .all(|line| status.contains(line)),
                "{status}"
            );
        }
        let started = world.events("control").into_iter().find(|event| event["target"] == role).unwrap();
        let confinement = &started["detail"]["confinement"];
        assert!(confinement["exec"].as_str().unwrap().contains("Operation not permitted"), "{confinement}");
        assert_eq!(confinement["dials"], role == "pkg-broker" || role == "fetch-broker");
    }
}

/// Makes a running process call execve, as code injected into it would, and prints what it returned.
const INJECT_EXEC: &str = r#"
import ctypes, os, sys
libc, pid = ctypes.CDLL(None, use_errno=True), int(sys.argv[1])
def ptrace(request, data=None):
    assert libc.ptrace(request, pid, None, data) == 0, os.strerror(ctypes.get_errno())
ATTACH, GETREGS, SETREGS, STEP = 16, 12, 13, 9
RAX, RDX, RSI, RDI, ORIG_RAX, RIP, RSP = 10, 12, 13, 14, 15, 16, 19
ptrace(ATTACH); os.waitpid(pid, 0)
regs = (ctypes.c_long * 27)(); ptrace(GETREGS, regs)
with open(f"/proc/{pid}/mem", "r+b", buffering=0) as memory:
    memory.seek(regs[RSP] - 512); memory.write(b"/bin/true\0")
    memory.seek(regs[RIP]); memory.write(b"\x0f\x05")
regs[RAX], regs[ORIG_RAX], regs[RDI], regs[RSI], regs[RDX] = 59, -1, regs[RSP] - 512, 0, 0
ptrace(SETREGS, regs); ptrace(STEP); os.waitpid(pid, 0); ptrace(GETREGS, regs)
print(regs[RAX], os.path.basename(os.readlink(f"/proc/{pid}/exe")), len(open(f"/proc/{pid}/environ").read()))
os.kill(pid, 9)
"#;

#[test]
#[cfg(target_arch = "x86_64")]
#[ignore = "needs root and python3, to trace the broker"]
fn code_injected_into_the_package_broker_cannot_exec() {
    let world = World::new();
    let up = world.up("");
    let inject = |pid: u32| {
        Ran::from(Command::new("python3").args(["-c", INJECT_EXEC, &pid.to_string()]).output().unwrap())
            .exits(0)
            .out
    };
    assert_eq!(
        inject(up.pid("pkg-broker")),
        "-1 outgate 0\n",
        "EPERM, still the same program, and no variables"
    );
    assert_eq!(
        inject(up.process.child.id()),
        "0 true 0\n",
        "the same injection works on the unconfined launcher"
    );
}

#[test]
fn any_role_that_dies_is_replaced_and_the_trace_still_seals() {
    let world = World::new();
    let mut up = world.up(&format!("{ALLOW_OK}[upload]"));
    for role in BROKERS.into_iter().chain(["control"]) {
        let before = up.pid(role);
        up.crash(role);
        assert_ne!(up.pid(role), before);
        assert_eq!(
            [up.get("http://ok.test/").status, up.put("/a", b"x").status, up.package("/why").status],
            [200, 201, 200]
        );
    }
    // Killed at the last moment, with events that control has not heard of.
    kill(up.pid("fetch-broker"), Signal::KILL);
    let pids = BROKERS.map(|role| up.pid(role));
    up.stop();
    assert!(!pids.into_iter().any(is_running));
    assert_eq!(world.events("control").iter().filter(|event| event["event"] == "broker.exit").count(), 6);
    world.outgate("trace verify box").exits(0).says("sealed");
}

#[test]
fn a_killed_launcher_takes_its_brokers_and_their_streams_along() {
    let mut world = World::new();
    let script = scripted(&mut world);
    let mut up = world.up(Script::TUNNEL_RULE);
    let (mut tunnel, mut origin) = script.tunnel(&up);
    up.process.end_with(Signal::KILL);
    origin.rest();
    assert_eq!(tunnel.read(&mut [0]).unwrap_or(0), 0);
    eventually("every process gone", || {
        (!BROKERS.iter().chain(&["control"]).any(|role| is_running(up.pid(role)))).then_some(())
    });
    world.outgate("trace verify box").exits(0).says("verified and sealed");
}

#[test]
fn a_sandbox_has_one_live_owner() {
    let world = World::new();
    let _up = world.up("");
    world.outgate("up --sandbox box").exits(2).says("is in use");
    world.outgate("up --sandbox ../box").exits(2).says("an ID is");
    assert_eq!(world.outgate("sandbox list --json").rows()[0]["status"], "open");
}

#[test]
fn roles_started_one_by_one_refuse_while_control_is_away() {
    let mut world = World::new();
    let script = scripted(&mut world);
    // Fixed ports can't clash on a loopback address that only this test uses.
    let [_, a, b, c] = std::process::id().to_be_bytes();
    let listen = ["dns", "fetch", "packages", "upload"]
        .iter()
        .zip(5001..)
        .map(|(key, port)| format!("{key} = '127.{}.{b}.{}:{port}'\n", a + 100, c.max(1)));
    world.set_policy(&format!("{ALLOW_OK}{}[listen]\n{}", Script::TUNNEL_RULE, listen.collect::<String>()));
    let _brokers = BROKERS.map(|role| Process::start(world.command(&format!("serve {role}"))));
    let control = || Up::start(world.command("serve control --json --sandbox box"));

    let mut first = control();
    world.outgate("serve fetch-broker").exits(2).says("already running");
    let (_tunnel, mut origin) = script.tunnel(&first);
    first.process.end_with(Signal::KILL);
    origin.rest();
    let refused = first.get("http://ok.test/");
    assert_eq!((refused.status, refused.reason(), world.origin.connections()), (503, "control-lost", 0));

    let second = control();
    assert_eq!(second.get("http://ok.test/").text(), "hello");
    second.stop();
    assert_eq!(first.get("http://ok.test/").reason(), "sandbox-closed");
    world.outgate("trace verify box").exits(0).says("verified and sealed");
}
