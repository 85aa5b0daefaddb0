//! `attach`, to a process that stands in for a container with no network.

use rustix::process::Signal;
use serde_json::{Value, json};

use super::*;

const RULES: &str = "[upload]\n[[fetch.allow]]\nhost = 'ok.test'\nmethods = ['GET']\n";

/// It runs each line of the pipe `orders`, and prints its output and then its exit code.
struct Container {
    process: Process,
    orders: std::fs::File,
}

impl Container {
    /// `unshare` has its flags already. `prelude` runs inside, and ends with the start of a command.
    fn start(world: &World, mut unshare: Command, prelude: &str) -> Self {
        shell(&world.path(""), "rm -f orders; mkfifo -m 666 orders");
        let obeying =
            "sh -c 'echo up; while read -r line; do eval \"$line\" 2>&1; echo \"exit $?\"; done < orders'";
        unshare.args(["sh", "-ec", &format!("{prelude} {obeying}")]).current_dir(world.path(""));
        let mut process = Process::start(unshare);
        assert_eq!(process.line(), "up", "{}", world.read("up.log"));
        Self { process, orders: std::fs::File::options().write(true).open(world.path("orders")).unwrap() }
    }

    fn as_root(world: &World, prelude: &str) -> Self {
        let mut unshare = Command::new("unshare");
        unshare.args(["--net", "--mount"]);
        Self::start(world, unshare, prelude)
    }

    fn pid(&self) -> u32 {
        self.process.child.id()
    }

    fn run(&mut self, line: &str) -> String {
        std::io::Write::write_all(&mut self.orders, format!("{line}\n").as_bytes()).unwrap();
        let mut said = String::new();
        while !said.contains("exit ") {
            said += &self.process.line();
        }
        said
    }
}

fn attach(command: Command) -> Process {
    let mut process = Process::start(command);
    assert_eq!(
        serde_json::from_str::<Value>(&process.line()).expect("attach never got ready")["ready"],
        true
    );
    process
}

#[test]
#[ignore = "needs root, namespaces, curl, Python's requests and Node"]
fn with_the_flags_for_docker_a_root_process_in_a_clean_environment_is_served_until_it_ends() {
    let world = World::new();
    world.set_policy(RULES);
    let flags = world.outgate("env --attach --format docker").exits(0).says("--network none").out;
    let having = |flag: &'static str| flags.lines().filter_map(move |line| line.strip_prefix(flag));
    let mount = |volume: &str| {
        let [source, target, _] = volume.trim_matches('\'').split(':').collect::<Vec<_>>()[..] else {
            panic!("{volume}")
        };
        format!("test -e {target} || install -D /dev/null {target}; mount --bind {source} {target}\n")
    };
    let mounts: String = having("--volume ").map(mount).collect();
    let variables: Vec<_> = having("--env ").collect();
    let mut container = Container::as_root(
        &world,
        &format!("mount -t tmpfs none /run\n{mounts}exec env -i {}", variables.join(" ")),
    );
    assert_eq!(container.run("curl -s https://ok.test/"), "exit 6");

    let mut attached = attach(
        world.command(&format!("attach --json --id box --pid {} --receipt receipt.json", container.pid())),
    );
    for client in [
        "curl -s https://ok.test/",
        "/usr/bin/python3 -c 'import requests; print(requests.get(\"https://ok.test/\").text)'",
        "node -e 'fetch(\"https://ok.test/\").then(async answer => console.log(await answer.text()))'",
    ] {
        assert_eq!(container.run(client), "helloexit 0", "{client}");
    }
    assert!(container.run("echo result | curl -sf -T - ${OUTGATE_UPLOAD_URL}result.txt").ends_with("exit 0"));
    assert_eq!(
        (container.run("curl -s https://no.test/"), world.canary.connections()),
        ("exit 6".to_owned(), 0)
    );
    world.outgate(&format!("attach --pid {}", container.pid())).exits(2).says("it is attached already");

    drop(container);
    assert_eq!(attached.child.wait().unwrap().code(), Some(0));
    world.outgate("trace verify --receipt receipt.json --key state/keys/trace.pub").exits(0);
    assert_eq!(world.event("dns-resolver", "host-not-allowed")["target"], "no.test");
}

#[test]
#[ignore = "needs root, namespaces and curl"]
fn an_ordinary_user_attaches_to_a_rootless_container_and_is_told_what_another_would_take() {
    let world = World::new();
    world.set_policy(RULES);
    world.write("up.log", "");
    let user = User::ordinary(&world);
    let before = std::fs::read("/etc/resolv.conf").unwrap();
    let mut unshare = user.command("unshare");
    unshare.args(["--map-root-user", "--net", "--mount"]);
    let mut container = Container::start(&world, unshare, "exec");
    let _attached =
        attach(user.outgate(&format!("attach --json --id box --processes --pid {}", container.pid())));
    // With no variable at all: the resolver and the system's roots were replaced.
    assert_eq!(container.run("curl -s https://ok.test/"), "helloexit 0");
    assert!(world.events(FETCH).iter().any(|event| event.to_string().contains("/usr/bin/curl")));
    assert_eq!(std::fs::read("/etc/resolv.conf").unwrap(), before);

    let roots = Container::as_root(&world, "exec");
    Ran::from(user.outgate(&format!("attach --pid {}", roots.pid())).output().unwrap())
        .exits(2)
        .says("CAP_SYS_ADMIN");
}

#[test]
#[ignore = "needs root, namespaces and ip"]
fn a_sandbox_with_another_way_out_is_refused_and_one_that_gains_it_is_let_go() {
    let world = World::new();
    world.set_policy(RULES);
    let mut container = Container::as_root(&world, "exec");
    let words = format!("attach --json --netns /proc/{}/ns/net", container.pid());
    let mut attached = attach(world.command(&format!("{words} --id box")));
    assert_eq!(container.run("ip link add gre0 type veth peer name erspan0; ip link set gre0 up"), "exit 0");
    assert_eq!(attached.child.wait().unwrap().code(), Some(1));
    assert!(world.events("control").iter().any(|event| event["detail"]["exposed"] == "gre0"));
    world.outgate(&words).exits(2).says("has another way out, by gre0");
}

#[test]
fn what_is_no_sandbox_is_refused() {
    let world = World::new();
    world.set_policy("");
    world.outgate("attach --netns outgate.toml").exits(2).says("not a network namespace");
    world.outgate("attach --netns /proc/self/ns/net").exits(2).says("Outgate's own network");
    world.outgate("attach --pid 2147483647").exits(2).says("name a process");
}

#[test]
#[ignore = "needs root, namespaces and curl"]
fn through_an_up_each_container_is_its_own_sandbox_across_restarts_until_it_or_attach_ends() {
    let world = World::new();
    let mut up = world.appliance(&format!("{RULES}[limits]\nlease_timeout = '5s'\n"));
    let mut pairs = ["first", "second"].map(|id| {
        let container = Container::as_root(&world, "exec");
        let attached = attach(
            world.command(&format!("attach --json --instance default --id {id} --pid {}", container.pid())),
        );
        (container, attached)
    });
    let get = |container: &mut Container, word: &str| {
        container.run(&format!("curl -s -o /dev/null https://ok.test/?{word}"))
    };
    for role in [FETCH, "control"] {
        up.crash(role);
        for (container, _) in pairs.iter_mut() {
            assert_eq!(get(container, role), "exit 0");
        }
    }
    up.stop();
    let _up = Up::start(world.command("up --json"));
    let [(mut first, mut ending), (mut second, mut killed)] = pairs;
    assert_eq!([get(&mut first, "again"), get(&mut second, "again")], ["exit 0"; 2]);
    world.outgate("stop first").exits(0);
    assert_eq!([get(&mut first, "stopped"), get(&mut second, "going")], ["exit 6", "exit 0"]);

    drop(first);
    assert_eq!(ending.child.wait().unwrap().code(), Some(0));
    killed.end_with(Signal::KILL);
    let ends = ["first", "second"].map(|id| {
        let closing =
            || world.events_of(id, "control").into_iter().find(|event| event["event"] == "sandbox.close");
        eventually("the close", closing)["detail"]["lease"].take()
    });
    assert_eq!((json!(ends), get(&mut second, "lapsed")), (json!([null, "lapsed"]), "exit 6".to_owned()));
}
