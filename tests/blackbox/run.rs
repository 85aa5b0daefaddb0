//! `outgate run` as an ordinary user: what the command keeps, and how it ends.

use std::fs;
use std::io::Write;
use std::process::{Command, Stdio};

use rustix::process::Signal;

use crate::support::*;

fn world() -> World {
    let world = World::new();
    world.set_policy(&format!("{ALLOW_OK}[upload]"));
    world
}

#[test]
#[ignore = "needs namespaces"]
fn the_command_keeps_its_folder_streams_and_exit_code_and_they_are_recorded() {
    let world = world();
    let user = User::ordinary(&world);
    let mut command = user.script("--id box --label task=7", "pwd; cat > from-stdin; echo aside >&2; exit 7");
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(b"input").unwrap();
    Ran::from(child.wait_with_output().unwrap()).exits(7).says("aside").says(world.root().to_str().unwrap());
    assert_eq!(world.read("from-stdin"), "input");

    let ran = Ran::from(
        user.script("--id two", "curl -s http://ok.test/; curl -s http://no.test/ || exit 7")
            .output()
            .unwrap(),
    )
    .exits(7);
    assert_eq!(ran.out, "hello");
    ran.says("allowed  1 request to ok.test")
        .says("refused  no.test (host-not-allowed)")
        .says("outgate allow no.test --state state")
        .says("trace why two --state state");

    let events = world.outgate("trace show two --json").rows();
    let open = &events[0]["detail"];
    let close = &events[events.len() - 1]["detail"];
    assert_eq!(
        (open["command"][0].as_str(), open["folder"].as_str()),
        (Some("sh"), world.root().join("project").to_str())
    );
    assert!(close["exit_code"] == 7 && close["duration_ms"].is_u64(), "{close}");
    assert_eq!(world.events("control")[0]["detail"]["labels"]["task"], "7");
}

#[test]
#[ignore = "needs namespaces"]
fn output_that_its_file_would_not_take_is_not_a_success() {
    let world = world();
    world.write("log", "");
    let user = User::ordinary(&world);
    let into_read_only_file = |script| {
        let log = fs::File::open(world.path("log")).unwrap();
        Ran::from(user.script("", script).stdout(log).output().unwrap())
    };
    into_read_only_file("echo result").exits(141).says("output was lost").says("Bad file descriptor");
    into_read_only_file("echo result; exit 7").exits(7).says("output was lost");
    into_read_only_file("true").exits(0);
}

#[test]
#[ignore = "needs namespaces"]
fn output_follows_what_others_wrote_to_the_same_file() {
    let world = world();
    let mut log = fs::File::create(world.path("log")).unwrap();
    let user = User::ordinary(&world);
    let mut command = user.script("", "touch started; cat");
    command.stdin(Stdio::piped()).stdout(log.try_clone().unwrap()).stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    eventually("the command to start", || world.path("started").exists().then_some(()));
    log.write_all(b"from the host\n").unwrap();
    child.stdin.take().unwrap().write_all(b"inside\n").unwrap();
    Ran::from(child.wait_with_output().unwrap()).exits(0);
    assert_eq!(world.read("log"), "from the host\ninside\n");
}

#[test]
#[ignore = "needs namespaces"]
fn a_command_that_cannot_start_gives_125_and_an_id_is_used_once() {
    let world = world();
    let user = User::ordinary(&world);
    let run = |words: &str| Ran::from(user.outgate(words).output().unwrap());
    run("run --id box -- no-such-program").exits(125).says("check PATH");
    run("run --id box -- touch ran").exits(125).says("has been used");
    run("up --sandbox box").exits(2).says("has been used");
    run("run --write absent -- touch ran").exits(125).says("create it first");
    run("run --write / -- touch ran").exits(125).says("can't be writable");
    assert!(!world.path("ran").exists());
    user.script("", "kill -SEGV $$").output().map(Ran::from).unwrap().exits(139);
}

#[test]
#[ignore = "needs namespaces"]
fn where_namespaces_are_forbidden_the_command_is_not_run() {
    let world = world();
    let script = "echo 0 > /proc/sys/user/max_user_namespaces; exec \"$0\" --state state run -- touch ran";
    let ran = Command::new("unshare")
        .args(["-Ur", "sh", "-ec", script, OUTGATE])
        .current_dir(world.path(""))
        .output()
        .unwrap();
    Ran::from(ran).exits(125).says("sysctl user.max_user_namespaces");
    assert!(!world.path("ran").exists());
}

#[test]
#[ignore = "needs namespaces"]
fn signals_reach_the_command() {
    let world = world();
    let user = User::ordinary(&world);
    for (signal, name) in
        [(Signal::TERM, "TERM"), (Signal::INT, "INT"), (Signal::HUP, "HUP"), (Signal::USR1, "USR1")]
    {
        let mut run =
            Process::start(user.script("", &format!("trap 'exit 42' {name}; echo ready; sleep 60 & wait")));
        assert_eq!(run.line(), "ready");
        assert_eq!(run.end_with(signal), Some(42), "{name}");
    }
}

/// The daemon holds the output pipe, so the pipe's end proves that it is gone.
#[test]
#[ignore = "needs namespaces"]
fn nothing_outlives_the_command_its_ttl_or_a_killed_launcher() {
    const DAEMON: &str = "setsid sh -c 'trap \"\" TERM HUP; sleep 40; echo survived' & echo ready";
    let world = world();
    let user = User::ordinary(&world);
    assert_eq!(user.run(DAEMON).exits(0).out, "ready\n");

    let timed = Ran::from(user.script("--id timed --ttl 1s", &format!("{DAEMON}; wait")).output().unwrap());
    assert_eq!(timed.exits(137).says("killed at its --ttl").out, "ready\n");

    let mut run = Process::start(user.script("--id killed", &format!("{DAEMON}; wait")));
    assert_eq!(run.line(), "ready");
    run.end_with(Signal::KILL);
    assert_eq!(run.line(), "");
    eventually("the seal", || {
        world.outgate("trace verify killed").out.contains("verified and sealed").then_some(())
    });
    eventually("no instance left", || world.stored("instances").is_empty().then_some(()));
}

/// From a script, which shares its process group with the sandbox and must outlive its signals.
const DRIVE_TERMINAL: &str = r#"
import os, pty, sys
pid, terminal = pty.fork()
if pid == 0:
    os.execvp("sh", ["sh", "-c", "trap : INT; bin/outgate --state state run -- python3 inside.py; exit $?"])
seen = b""
for prompt, keys in [(b"name?", b"typed\n"), (b"waiting", b"\x03"), (b"details", b"")]:
    while prompt not in seen:
        seen += os.read(terminal, 4096)
    os.write(terminal, keys)
print(seen.decode())
sys.exit(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
"#;

const ON_TERMINAL: &str = r#"
import ctypes, os, signal, termios, time
print("terminal", os.ttyname(0), open("/dev/tty").isatty())
for request in (termios.TIOCSTI, termios.TIOCSTI | 1 << 32):
    print("injected", ctypes.CDLL(None).ioctl(0, ctypes.c_ulong(request), b"x"))
print("read", input("name?"))
interrupts = []
signal.signal(signal.SIGINT, lambda *_: interrupts.append(1))
signal.signal(signal.SIGTERM, signal.SIG_IGN)
try:
    os.kill(0, signal.SIGTERM)
except PermissionError:
    pass
print("waiting", flush=True)
while not interrupts:
    time.sleep(0.01)
time.sleep(0.3)
print("interrupts", len(interrupts))
"#;

#[test]
#[ignore = "needs namespaces and python3"]
fn the_terminal_works_but_cannot_be_typed_into() {
    let world = world();
    world.write("inside.py", ON_TERMINAL);
    let user = User::ordinary(&world);
    let ran = Ran::from(user.command("python3").args(["-c", DRIVE_TERMINAL]).output().unwrap()).exits(0);
    assert_eq!(ran.out.matches("injected -1").count(), 2, "{}", ran.out);
    ran.says("terminal /dev/console True").says("read typed").says("interrupts 1");
}

#[test]
#[ignore = "needs namespaces and curl"]
fn many_runs_share_a_new_state_folder() {
    let world = world();
    let user = User::ordinary(&world);
    let script = "echo $OUTGATE_SANDBOX | curl -sSf -T - http://upload.outgate.internal/$OUTGATE_SANDBOX; curl -sSf https://ok.test/";
    let commands: Vec<_> = (0..12).map(|number| user.script(&format!("--id run{number}"), script)).collect();
    let runs: Vec<_> = commands
        .into_iter()
        .map(|mut command| command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap())
        .collect();
    for (number, run) in runs.into_iter().enumerate() {
        Ran::from(run.wait_with_output().unwrap()).exits(0).says("hello");
        world.outgate(&format!("trace verify run{number} --key state/keys/trace.pub")).exits(0);
        let names: Vec<_> = world
            .outgate(&format!("artifacts list run{number} --json"))
            .rows()
            .iter()
            .map(|row| row["name"].clone())
            .collect();
        assert_eq!(names, [format!("run{number}")]);
    }
}

#[test]
#[ignore = "needs namespaces and curl"]
fn the_sandbox_keeps_its_network_and_its_trust_when_control_is_replaced() {
    let world = world();
    let user = User::ordinary(&world);
    let script = "echo ready; until [ -e go ]; do sleep 0.05; done; echo x | curl -sSf -T - https://upload.outgate.internal/after";
    let mut run = Process::start(user.script("--id box", script));
    assert_eq!(run.line(), "ready");
    kill(child_named(run.child.id(), "control"), Signal::KILL);
    eventually("a new control", || {
        world.events("control").into_iter().find(|event| event["event"] == "sandbox.resume")
    });
    world.write("go", "");
    assert!(run.line().contains("sha256") && run.child.wait().unwrap().success());
    world.outgate("trace verify box").exits(0).says("verified and sealed");
}

#[test]
#[ignore = "needs namespaces, python3 and strace"]
fn without_landlock_it_warns_and_still_guards_the_process_group() {
    let world = world();
    world.write(
        "inside.py",
        ON_TERMINAL.replace("os.kill(0, signal.SIGTERM)", "os.kill(0, 0); print('signalled')"),
    );
    let hide_landlock = "-f -qq -o /dev/null -e signal=none -e trace=landlock_create_ruleset -e inject=landlock_create_ruleset:error=ENOSYS";
    let user = User::ordinary(&world);
    let ran = user
        .command("strace")
        .args(hide_landlock.split(' '))
        .args(["python3", "-c", DRIVE_TERMINAL])
        .output()
        .unwrap();
    assert!(!Ran::from(ran).exits(0).says("has no Landlock").says("interrupts 1").out.contains("signalled"));
}

#[test]
#[ignore = "needs namespaces"]
fn another_profiles_lockfile_changed_by_a_killed_run_stops_the_next_under_any_name() {
    let world = World::new();
    world.write("sub/grading.txt", "");
    world.set_policy("[profiles.grading.packages]\nlockfiles = ['sub/grading.txt']");
    let user = User::ordinary(&world);
    let mut run =
        Process::start(user.script("--id box", "echo mine==1 > sub/grading.txt; echo ready; sleep 60"));
    assert_eq!(run.line(), "ready");
    run.end_with(Signal::KILL);
    let mut next = user.command(world.path("bin/outgate"));
    next.args("--state ../state --policy ../outgate.toml run --profile grading -- true".split(' '))
        .current_dir(world.path("sub"));
    Ran::from(next.output().unwrap())
        .exits(125)
        .says("grading.txt was changed while sandbox box could write it");
}

#[test]
#[ignore = "needs namespaces and curl"]
fn the_summary_names_a_port_with_no_listener_and_has_fields_for_scripts() {
    let world = world();
    let user = User::ordinary(&world);
    user.run("curl -s https://ok.test:8443/").exits(7).says("ok.test was looked up, but no connection");
    let ran = Ran::from(user.script("--json", "curl -s http://db.cluster.local/").output().unwrap());
    let summary: serde_json::Value = serde_json::from_str(&ran.err).unwrap();
    assert!(summary["exit_code"] == 6 && summary["refusals"][0]["target"] == "db.cluster.local", "{summary}");
}

/// Types at an interactive bash, waiting each time for what the last keys should bring.
const DRIVE_SHELL: &str = r##"
import os, pty, signal
pid, terminal = pty.fork()
if pid == 0:
    os.execvpe("bash", ["bash", "--norc"], {**os.environ, "PS1": "outer> ", "RUN": "bin/outgate --state state run"})
seen = ""
def step(keys, *expected):
    global seen
    signal.alarm(30)
    os.write(terminal, keys.encode())
    for text in expected:
        while text not in seen:
            new = os.read(terminal, 4096).decode()
            print(new, end="", flush=True)
            seen += new
        seen = seen[seen.index(text) + len(text):]
step("", "outer> ")
step("$RUN -- dash; echo code $?\n", "dash;", "$ " if os.getuid() else "# ")
step("exit 7\n", "code 7", "outer> ")
for stop, keys in [("kill -TSTP 0", ""), (":", "\x1a")]:
    step(f"$RUN -- sh -c 'echo waiting$((1)); {stop}; read word; echo got $word'\n", "waiting1")
    step(keys, "Stopped", "outer> ")
    step("fg\n", "read word")
    step("typed\n", "got typed", "outer> ")
step("for i in 1 2; do $RUN -- sh -c 'echo round$0; exec sleep 20' $i; echo went on $i; done\n", "round1")
step("\x03", "details", "outer> ")
step("$RUN --ttl 1s -- sh -c 'stty -echo; sleep 20' | cat; stty -a | tr ' ' '\\n' | grep -x -- '-\\?echo' | sed s/^/is:/\n", "is:echo", "outer> ")
"##;

#[test]
#[ignore = "needs namespaces, python3, bash and dash"]
fn job_control_works_as_for_any_other_command() {
    let world = world();
    let ran =
        Ran::from(User::ordinary(&world).command("python3").args(["-c", DRIVE_SHELL]).output().unwrap())
            .exits(0);
    assert!(!ran.out.contains("went on 1") && !ran.out.contains("Cannot set tty"), "{}", ran.out);
}
