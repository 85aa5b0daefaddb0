//! What a command inside `outgate run` can't do. Each attempt is aimed at something that the test
//! set up, and where that is harmless it is first shown to work outside the fence.

use std::fs;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::{MetadataExt, symlink};
use std::os::unix::net::{SocketAddr, UnixListener};
use std::process::Command;

use crate::support::*;

/// A script that prints each of `attempts` that succeeds.
fn trying(attempts: &[impl AsRef<str>]) -> String {
    attempts
        .iter()
        .enumerate()
        .map(|(number, attempt)| {
            format!("if ({}) >/dev/null 2>&1; then echo {number}; fi\n", attempt.as_ref())
        })
        .collect()
}

fn succeeded(attempts: &[impl AsRef<str>], ran: Ran) -> Vec<&str> {
    ran.exits(0).out.lines().map(|number| attempts[number.parse::<usize>().unwrap()].as_ref()).collect()
}

#[track_caller]
fn assert_all_fail(user: &User<'_>, attempts: &[impl AsRef<str>]) {
    assert_eq!(succeeded(attempts, user.script("", &trying(attempts)).output().unwrap().into()), [""; 0]);
}

#[track_caller]
fn assert_only_the_fence_stops(user: &User<'_>, attempts: &[impl AsRef<str>]) {
    assert_all_fail(user, attempts);
    let unfenced = user.command("sh").args(["-c", &trying(attempts)]).output().unwrap();
    assert_eq!(succeeded(attempts, unfenced.into()), attempts.iter().map(AsRef::as_ref).collect::<Vec<_>>());
}

fn python(code: &str) -> String {
    format!("python3 -c 'import ctypes, os, socket; libc = ctypes.CDLL(None); {code}'")
}

#[test]
#[ignore = "needs namespaces, curl and python3"]
fn there_is_no_network_but_the_brokers() {
    let world = World::new();
    world.set_policy(ALLOW_OK);
    let user = User::ordinary(&world);
    let canary = world.canary.address;
    let nameserver = world.nameserver.address;
    let attempts = [
        format!("curl -s http://{canary}/"),
        format!("dig +tries=1 +time=2 -p {} @127.0.0.1 leak.test", nameserver.port()),
    ];
    assert_eq!(user.run("ls /sys/class/net").out, "eth0\nlo\n");
    assert_only_the_fence_stops(&user, &attempts);
    assert_eq!(
        (world.canary.connections(), world.nameserver.asked().len()),
        (1, 1),
        "only the unfenced attempts arrived"
    );

    let own_server =
        python("s = socket.create_server((\"\", 8000)); socket.create_connection((\"localhost\", 8000))");
    user.script(
        "",
        &format!(
            "{own_server}; curl -4sf https://ok.test/; curl -sfx fetch.outgate.internal:3128 https://ok.test/"
        ),
    )
    .output()
    .map(Ran::from)
    .unwrap()
    .exits(0)
    .says("hellohello");
}

#[test]
#[ignore = "needs namespaces and python3"]
fn calls_that_pass_through_namespaces_are_refused() {
    let world = World::new();
    world.set_policy("");
    let user = User::ordinary(&world);
    let attempts = [
        "unshare -U true".to_owned(),
        python("socket.socket(socket.AF_VSOCK)"),
        python("assert libc.syscall(425, 1, bytes(120)) >= 0"),
    ];
    assert_all_fail(&user, &attempts);
    assert_only_the_fence_stops(&user, &attempts[..1]);
    user.run(&python("libc = ctypes.CDLL(None, use_errno=True); libc.socket(socket.AF_VSOCK, 1, 0); print(os.strerror(ctypes.get_errno()))")).says("not permitted");
}

#[test]
#[ignore = "needs root and namespaces"]
fn root_has_no_capabilities_and_no_hold_on_the_kernel() {
    let world = World::new();
    world.set_policy("");
    let root = User::root(&world);
    let status = root.run("grep -h ^Cap /proc/self/status /proc/1/status | cut -f2 | sort -u").exits(0);
    assert_eq!(status.out, "0000000000000000\n");
    let attempts = [
        "umount state",
        "mount -t tmpfs none .",
        "mount -o remount,rw /",
        "mknod device c 1 3",
        "ip link set lo down",
        "test -s /etc/shadow",
    ];
    assert_all_fail(&root, &attempts);
    // None of these changes anything, so a hole would be found without being used.
    assert_only_the_fence_stops(
        &root,
        &[
            "test -w /proc/sys/kernel/core_pattern",
            "test -w /etc/passwd",
            "test -w /sys/kernel",
            "test -e /dev/kmsg",
            "test -c /dev/stdin && chmod 666 /dev/stdin",
        ],
    );
}

#[test]
#[ignore = "needs namespaces"]
fn only_the_working_folder_and_write_paths_reach_the_host() {
    let world = World::new();
    world.set_policy("");
    let user = User::ordinary(&world);
    let elsewhere = user.elsewhere.path().display().to_string();
    let home = user.home();
    fs::create_dir_all(home.join(".cache/old")).unwrap();
    fs::create_dir(format!("{elsewhere}/out")).unwrap();
    for file in [
        home.join(".profile"),
        home.join(".cache/old/entry"),
        format!("{elsewhere}/file").into(),
        world.root().join("in-tmp"),
    ] {
        fs::write(file, "host").unwrap();
    }
    assert_only_the_fence_stops(
        &user,
        &[
            format!("touch {elsewhere}/new"),
            format!("chmod 644 {elsewhere}/file"),
            "cat ../in-tmp".to_owned(),
        ],
    );

    let script = format!(
        "cat ~/.profile || true; echo changed > ~/.profile; rm -r ~/.cache; mkdir ~/.cache; cat ~/.profile; ls /run
        echo kept > here; mkdir a; mv here a; echo kept > {elsewhere}/out/there; touch /tmp/x /var/tmp/x /run/x /dev/shm/x
        if touch ../beside; then exit 1; fi; chmod 777 /proc/self/fd/0; head -c 4"
    );
    let stdin = fs::File::open(format!("{elsewhere}/file")).unwrap();
    let ran =
        Ran::from(user.script(&format!("--write {elsewhere}/out"), &script).stdin(stdin).output().unwrap());
    assert_eq!(ran.exits(0).out, "changed\noutgate\nhost");
    assert_eq!(fs::metadata(format!("{elsewhere}/file")).unwrap().mode() & 0o777, 0o644);
    let paths = [
        "a/here",
        &format!("{elsewhere}/out/there"),
        "../home/.profile",
        "../home/.cache/old/entry",
        &format!("{elsewhere}/file"),
    ];
    assert_eq!(paths.map(|path| world.read(path)), ["kept\n", "kept\n", "host", "host", "host"]);
    assert!(!world.root().join("beside").exists());

    symlink(home.join(".cache"), world.path("planted")).unwrap();
    symlink(world.path(""), world.root().join("alias")).unwrap();
    for path in ["planted", "../alias/planted", "bin/../planted"] {
        Ran::from(user.script(&format!("--write {path}"), "true").output().unwrap())
            .exits(125)
            .says("is a link to");
    }
    Ran::from(user.script("", "cat ../in-tmp").env("XDG_CACHE_HOME", "/tmp").output().unwrap()).exits(1);
}

#[test]
#[ignore = "needs namespaces"]
fn a_home_folder_with_mounts_in_it_is_out_of_sight_and_a_secrets_second_name_is_hidden_too() {
    let world = World::new();
    world.set_policy("[credentials.a]\nfrom_file = '../home/.ssh/id'");
    for file in [
        "../home/.profile",
        "../home/plain/file",
        "../home/deep/mounted/hidden-by-the-mount",
        "../home/.ssh/id",
        "second/.keep",
    ] {
        world.write(file, "host\n");
    }
    let script = "mount -t tmpfs none ~/deep/mounted; echo mounted > ~/deep/mounted/file; mount --bind ~/.ssh second
        \"$0\" --state state run -- sh -ec 'cd; for f in .profile plain/file deep/mounted/file; do test ! -e $f; mkdir -p $(dirname $f); echo changed > $f; done; cat $OLDPWD/second/id'
        cat ~/.profile ~/plain/file ~/deep/mounted/file";
    let mut command = Command::new("unshare");
    command
        .args(["-Urm", "sh", "-ec", script, OUTGATE])
        .current_dir(world.path(""))
        .env("HOME", world.root().join("home"));
    assert_eq!(Ran::from(command.output().unwrap()).exits(0).out, "host\nhost\nmounted\n");
}

#[test]
#[ignore = "needs namespaces"]
fn secrets_and_the_state_folder_are_out_of_sight() {
    let world = World::new();
    world.set_policy("[credentials.a]\nfrom_file = 'conf/token'\n[credentials.b]\nfrom_env = 'EDITOR'");
    let user = User::ordinary(&world);
    let files = [
        "conf/token",
        "../home/.ssh/id",
        "../home/.aws/credentials",
        "../home/.config/gcloud/x",
        "../home/.mozilla/x",
        "../home/.netrc",
    ];
    for file in files.iter() {
        world.write(file, "hunter2");
    }
    world.write("../home/.npmrc", "registry=https://npm.test/\n//npm.test/:_authToken=hunter2\n");
    let reads = files.iter().chain(&["../home/.npmrc"]).map(|file| format!("grep hunter2 {file}"));
    assert_only_the_fence_stops(
        &user,
        &reads.chain(["cat state/keys/trace.key".to_owned(), "touch state/x".to_owned()]).collect::<Vec<_>>(),
    );

    let mut command = user.script(
        "--env ASKED --env SET=a=b",
        "env; cat ~/.npmrc; cat /proc/*/environ /proc/*/cmdline 2>/dev/null || true",
    );
    command.envs([
        ("API_TOKEN", "hunter2"),
        ("CARGO_REGISTRY_TOKEN", "hunter2"),
        ("EDITOR", "hunter2"),
        ("ASKED", "yes"),
        ("TERM", "xterm"),
    ]);
    let ran = Ran::from(command.output().unwrap())
        .exits(0)
        .says("ASKED=yes")
        .says("SET=a=b")
        .says("TERM=xterm")
        .says("registry=https://npm.test/");
    assert!(!ran.out.contains("hunter2"), "{}", ran.out);
    Ran::from(user.script("--env EDITOR", "true").output().unwrap()).exits(125).says("is a credential");
}

#[test]
#[ignore = "needs namespaces"]
fn the_policy_the_binary_and_the_state_cannot_be_changed_or_swapped() {
    let world = World::new();
    world.set_policy("");
    let user = User::ordinary(&world);
    fs::create_dir_all(world.path("conf/deep")).unwrap();
    fs::rename(world.path("outgate.toml"), world.path("conf/deep/real.toml")).unwrap();
    symlink("conf/deep/real.toml", world.path("outgate.toml")).unwrap();
    let before = world.read("outgate.toml");
    world.write("other", "version = 1");
    assert_all_fail(
        &user,
        &[
            "echo >> outgate.toml",
            "chmod 666 outgate.toml",
            "rm outgate.toml",
            "ln -sfn other outgate.toml",
            "cp other new && mv new conf/deep/real.toml",
            "ln conf/deep/real.toml second-name",
            "mv conf/deep conf/moved",
            "mv conf moved",
            "echo >> ca.pem",
            "rm bin/outgate",
            "mv bin moved",
            "mv state moved",
            "rmdir state",
            "echo nameserver 127.0.0.9 > /etc/resolv.conf",
        ],
    );
    assert_eq!(world.read("outgate.toml"), before);
    user.run("touch conf/deep/neighbour bin/neighbour").exits(0);

    fs::hard_link(world.path("conf/deep/real.toml"), world.path("second-name")).unwrap();
    Ran::from(user.script("", "true").output().unwrap()).exits(125).says("other hard links");
}

#[test]
#[ignore = "needs namespaces and python3"]
fn the_hosts_processes_descriptors_and_sockets_are_out_of_reach() {
    let world = World::new();
    world.set_policy("");
    let user = User::ordinary(&world);
    let paths = [
        user.elsewhere.path().join("runtime.sock"),
        world.path("project.sock"),
        user.home().join("agent.sock"),
    ];
    let _listening = paths.each_ref().map(|path| UnixListener::bind(path).unwrap());
    let name = world.root().display().to_string();
    let _abstract = UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name).unwrap()).unwrap();
    let mut sleeper = user.command("sleep");
    sleeper.arg("60");
    let neighbour = Process::start(sleeper);

    let connect = |address: &str| python(&format!("socket.socket(socket.AF_UNIX).connect(\"{address}\")"));
    let mut attempts: Vec<_> = paths
        .iter()
        .flat_map(|path| [connect(path.to_str().unwrap()), format!("test -S {}", path.display())])
        .collect();
    attempts.extend([connect(&format!("\\0{name}")), format!("kill -0 {}", neighbour.child.id())]);
    assert_only_the_fence_stops(&user, &attempts);
    assert_all_fail(
        &user,
        &["grep -l 'broke[r]\\|contro[l]' /proc/*/comm", "ls -l /proc/1/fd/0", "cat /proc/1/exe"],
    );
    user.run(&python("s = socket.socket(socket.AF_UNIX); s.bind(\"own.sock\"); s.listen(); socket.socket(socket.AF_UNIX).connect(\"own.sock\")")).exits(0);

    let shell = |script: &str| Ran::from(user.command("sh").args(["-c", script]).output().unwrap());
    assert_eq!(
        shell("exec 7< / 8> log; bin/outgate --state state run -- sh -c 'ls /proc/$$/fd'").out,
        "0\n1\n2\n"
    );
    shell("bin/outgate --state state run -- true < /").exits(125).says("a standard stream is a folder");
}

#[test]
#[ignore = "needs namespaces, python3, and the Landlock of Linux 7.1"]
fn a_host_socket_made_after_the_start_is_out_of_reach_too() {
    let world = World::new();
    world.set_policy("");
    let user = User::ordinary(&world);
    let script = format!(
        "echo ready; until [ -e go ]; do sleep 0.05; done; {} || echo refused",
        python("socket.socket(socket.AF_UNIX).connect(\"late.sock\")")
    );
    let mut run = Process::start(user.script("", &script));
    assert_eq!(run.line(), "ready");
    let _late = UnixListener::bind(world.path("late.sock")).unwrap();
    fs::set_permissions(world.path("late.sock"), std::os::unix::fs::PermissionsExt::from_mode(0o777))
        .unwrap();
    world.write("go", "");
    assert_eq!(run.line(), "refused");
}

#[test]
#[ignore = "needs namespaces"]
fn output_to_a_file_arrives_whole_and_gives_no_hold_on_the_file() {
    let world = World::new();
    world.set_policy("");
    let user = User::ordinary(&world);
    let log = user.elsewhere.path().join("log");
    fs::write(&log, "earlier\n").unwrap();
    let file = || fs::File::options().append(true).open(&log).unwrap();
    let script = "chmod 4777 /dev/stdout; echo one; echo two > /dev/stderr; seq 100000";
    assert!(
        user.script("", script)
            .stdin(std::process::Stdio::null())
            .stdout(file())
            .stderr(file())
            .status()
            .unwrap()
            .success()
    );
    let text = fs::read_to_string(&log).unwrap();
    assert!(text.starts_with("earlier\none\ntwo\n1\n") && text.contains("\n100000\noutgate: sandbox"));
    assert_eq!(fs::metadata(&log).unwrap().mode() & 0o7111, 0);
}

#[test]
#[ignore = "needs namespaces"]
fn a_secret_that_the_host_rotates_or_adds_stays_hidden() {
    let world = World::new();
    let user = User::ordinary(&world);
    let token = user.elsewhere.path().join("token").display().to_string();
    world.set_policy(&format!("[credentials.a]\nfrom_file = '{token}'"));
    for file in [&token, "../home/.netrc"] {
        world.write(file, "old");
    }
    let script = format!(
        "echo ready; until [ -e go ]; do sleep 0.05; done; sleep 0.5; echo saw $(cat {token} ~/.netrc ~/.aws/credentials)"
    );
    let mut run =
        Process::start(user.script(&format!("--read {}", user.elsewhere.path().display()), &script));
    assert_eq!(run.line(), "ready");
    for file in [&token, "../home/.netrc", "../home/.aws/credentials"] {
        world.write(&format!("{file}.new"), "hunter2");
        fs::rename(world.path(&format!("{file}.new")), world.path(file)).unwrap();
    }
    world.write("go", "");
    assert_eq!(run.line(), "saw");
}

#[test]
#[ignore = "needs namespaces"]
fn a_new_secret_is_unseen_on_its_way_to_its_place_and_its_neighbours_stay() {
    for place in ["in the home folder", "elsewhere"] {
        let world = World::new();
        let user = User::ordinary(&world);
        let folder = match place {
            "elsewhere" => user.elsewhere.path().to_owned(),
            _ => user.home().join("keys"),
        };
        // As Kubernetes lays a secret out.
        fs::create_dir_all(&folder).unwrap();
        shell(
            &folder,
            "mkdir v1 other; echo old > v1/key; ln -s v1 data; ln -s data/key key; echo kept | tee file > other/file",
        );
        let folder_name = folder.display();
        world.set_policy(&format!("[credentials.a]\nfrom_file = '{folder_name}/key'"));
        let script = format!(
            "echo ready; until [ -e go ]; do sleep 0.05; done; sleep 0.5; touch ~/new; cd {folder_name}
            echo saw $(cat key v1/key v2/key .temporary file other/file || true)"
        );
        let mut run = Process::start(user.script(&format!("--read {folder_name}"), &script));
        assert_eq!(run.line(), "ready", "{}", world.read("up.log"));
        shell(&folder, "mkdir v2; echo hunter2 | tee v2/key > .temporary; ln -sfn v2 data; rm -r v1");
        world.write("go", "");
        assert_eq!(run.line(), "saw kept kept", "{place}");
    }
}

#[test]
#[ignore = "needs namespaces"]
fn the_sandbox_is_killed_if_the_host_replaces_a_secret_in_its_folder() {
    for keeps_a_backup in [false, true] {
        let world = World::new();
        world.set_policy("[credentials.a]\nfrom_file = 'token'");
        world.write("token", "the old secret");
        let user = User::ordinary(&world);
        let mut run = Process::start(user.script("", "echo ready; sleep 30; echo survived"));
        assert_eq!(run.line(), "ready");
        world.write("new", "the new secret");
        if keeps_a_backup {
            fs::rename(world.path("token"), world.path("token~")).unwrap();
        }
        fs::rename(world.path("new"), world.path("token")).unwrap();
        assert_eq!((run.line().as_str(), run.child.wait().unwrap().code()), ("", Some(137)));
        assert!(world.read("up.log").contains("the host replaced or removed"));
    }
}
