//! Which policies and lockfiles a run will use.

use super::*;

const WIDER: &str = "printf 'version = 1\\n[[fetch.allow]]\\nhost = \"no.test\"\\n'";

#[test]
#[ignore = "needs namespaces"]
fn what_a_sandbox_wrote_waits_at_any_depth_under_any_name_and_after_a_rename_or_a_copy() {
    let world = World::new();
    let developer = Developer::new(&world);
    for folder in ["service", "a/b/c", "untouched", "removed"] {
        developer.write(&format!("src/app/{folder}/outgate.toml"), format!("version = 1 # {folder}"));
    }
    developer.write("src/app/pins/outgate.toml", "version = 1\npackages.lockfiles = ['deps.txt']");
    developer.write("src/app/pins/deps.txt", "");
    let script = format!(
        "{WIDER} > service/outgate.toml; ({WIDER}; echo '# deep') > a/b/c/outgate.toml; ({WIDER}; echo '# odd') > rules.conf
        mkdir -p node_modules/x; ({WIDER}; echo '# hidden') > node_modules/x/outgate.toml; rm removed/outgate.toml
        echo evil==1 --hash=sha256:{} > pins/deps.txt; touch untouched/outgate.toml; cp untouched/outgate.toml outgate-copy.toml; {PAUSE}",
        "e".repeat(64)
    );
    let start = |before: &str| developer.host(&format!("{before} -- true"));
    let assert_waiting = |before: &str| {
        let ran = start(before);
        assert!(ran.code == 125 && ran.err.contains("has not been accepted"), "{before}: {}", ran.err);
    };
    let places = [
        "cd service; outgate run",
        "cd a/b/c; outgate run",
        "outgate run --policy rules.conf",
        "cd node_modules/x; outgate run",
        "cd pins; outgate run",
        "cd removed; outgate run",
    ];
    let run = developer.start("", &script);
    places.into_iter().for_each(assert_waiting);
    run.finish().exits(0).says("policy accept");
    places.into_iter().for_each(assert_waiting);
    start("cd untouched; outgate run").exits(0);

    assert_waiting("cp -r service ~/copy; cd ~/copy; outgate run");
    assert_waiting("cp -r pins ~/pins; cd ~/pins; outgate run");
    assert_waiting("cp rules.conf ~/copy/; cd ~/copy; outgate run --policy rules.conf");
    assert_waiting("cp -r ../app ../renamed; mv ../renamed/a ../renamed/d; cd ../renamed/d/b/c; outgate run");
    assert_waiting("mv node_modules modules; cd modules/x; outgate run");
    assert_waiting("cd service; echo '# mine' >> outgate.toml; outgate run");

    developer
        .host("outgate pkg accept")
        .exits(0)
        .says("+ pypi evil 1")
        .says("a changed policy is waiting too");
    start("cd ~/pins; outgate run").exits(0);
    developer.host("cd service; outgate policy accept --dry-run").exits(1).says("+ host = \"no.test\"");
    assert_waiting("cd service; outgate run");
    for folder in ["service", "~/copy", "modules/x"] {
        start(&format!("cd {folder}; outgate policy accept; outgate policy accept --dry-run; outgate run"))
            .exits(0);
    }
}

#[test]
#[ignore = "needs namespaces, curl and git"]
fn a_run_goes_on_under_its_snapshot_when_the_policy_is_saved_or_a_branch_is_checked_out() {
    let world = World::new();
    let developer = Developer::with_repository(&world);
    developer.set_policy(ALLOW_OK);
    developer.host("git add .; git commit -q --amend -m open").exits(0);
    let mut run = developer.start(
        "",
        &format!("{PAUSE}; while :; do curl -s https://ok.test/ || printf refused; {PAUSE}; done"),
    );
    let mut outcome_after = |script: &str| {
        developer.host(script).exits(0);
        run.resume().await_pause()
    };
    // The file that the fence made read-only is still there, so the edit can only be the operator's.
    assert_eq!(outcome_after("echo '# in place' >> outgate.toml; outgate policy reload"), "hello");
    assert_eq!(
        outcome_after(
            "git checkout -qb closed; sed -i s/\"host = 'ok\"/\"host = 'b.ok\"/ outgate.toml; git commit -qam closed; git checkout -q main; git checkout -q closed"
        ),
        "hello"
    );
    assert_eq!(outcome_after("outgate policy reload 2>&1 | grep 'policy accept'"), "hello");
    assert_eq!(outcome_after("outgate policy accept; outgate policy reload"), "refused");
    kill(run.child().id(), Signal::TERM);
    run.wait().exits(143);
    developer.run("true").exits(0);
}

#[test]
#[ignore = "needs namespaces and git"]
fn git_inside_can_stash_an_edited_policy_and_what_it_commits_waits_when_it_is_checked_out() {
    let world = World::new();
    let developer = Developer::with_repository(&world);
    developer.run("echo >> outgate.toml").exits(2).says("Read-only");
    developer
        .run_with(
            "echo '# mine' >> outgate.toml; outgate run",
            "git stash -q; git stash pop -q; git commit -qam mine",
        )
        .exits(0);

    let script = format!(
        "git checkout -qb wider; git update-index --cacheinfo 100644,$({WIDER} | git hash-object -w --stdin),outgate.toml; git commit -qm wider; git symbolic-ref HEAD refs/heads/main; git reset -q"
    );
    developer.run(&script).exits(0);
    developer.run("true").exits(0);
    developer.run_with("git merge -q wider; outgate run", "true").exits(125).says("+ host = \"no.test\"");
}

#[test]
#[ignore = "needs namespaces"]
fn a_run_table_that_reaches_outside_the_project_is_accepted_once() {
    let world = World::new();
    let developer = Developer::new(&world);
    developer.write("data/rows", "rows\n");
    developer.write("src/out/old", "");
    let set = |keys: &str| developer.write("src/app/outgate.toml", format!("version = 1\n[run]\n{keys}\n"));
    set("env = ['MODE=test']\nread = ['sub']\nhome = 'fresh'\nmax_processes = 300");
    let from_below = developer.run_with(
        "mkdir -p sub/deep; cd sub/deep; outgate run",
        "echo $MODE; touch ../../top ~/x; test ! -w .",
    );
    assert_eq!(from_below.exits(0).says("discarded").out, "test\n");

    for (keys, said) in [
        ("read = ['~/data']", "run.read"),
        ("write = ['../out']", "run.write"),
        ("env = ['LANG']", "host's LANG"),
        ("forward = [5432]", "5432"),
        ("publish = [5173]", "5173"),
    ] {
        set(keys);
        developer.run("touch ran").exits(125).says(said).says("outgate policy accept");
    }
    assert!(!developer.has("src/app/ran"));
    let keys = "read = ['~/data']\nwrite = ['../out']";
    set(keys);
    let script = "cat ~/data/rows > ../out/result";
    developer.run_with("outgate run --policy outgate.toml", script).exits(0);
    developer.run(script).exits(125);
    developer.run_with("outgate policy accept; outgate run", script).exits(0).says("run.write opens");
    set(&format!("{keys}\n{ALLOW_OK}"));
    developer.run(script).exits(0);
    set(&format!("{keys}\nenv = ['TOKEN']"));
    developer.run(script).exits(125).says("host's TOKEN");
    assert_eq!(developer.read("src/out/result"), "rows\n");
}

#[test]
#[ignore = "needs namespaces and git"]
fn a_cloned_policy_gets_no_credential_until_it_is_accepted() {
    let world = World::new();
    let developer = Developer::with_repository(&world);
    developer.write(
        "src/app/outgate.toml",
        "version = 1\ncredentials.a.from_env = 'LANG'\n[[fetch.allow]]\nhost = 'no.test'\ncredential = 'a'",
    );
    developer.run_with("git commit -qam key; outgate run", "true").exits(0);
    developer
        .run_with("git clone -q . ../clone; cd ../clone; outgate run", "true")
        .exits(125)
        .says("credentials.a is sent to no.test");
    developer.run_with("cd ../clone; outgate policy accept; outgate run", "true").exits(0);
}

#[test]
fn a_policy_is_found_from_a_subfolder_and_last_is_the_newest_sandbox() {
    let world = World::new();
    world.write("deep/er/file", "");
    world.up(ALLOW_OK).stop();
    let from_below =
        |words| Ran::from(world.command(words).current_dir(world.path("deep/er")).output().unwrap());
    from_below("policy explain https://ok.test/").exits(0);
    from_below("init").exits(0);
    from_below("policy explain https://ok.test/").exits(1);

    let newest = || world.outgate("sandbox receipt last").exits(0).rows()[0]["receipt"]["sandbox"].clone();
    for (id, meant) in [("second", "second"), ("last", "last"), ("fourth", "last")] {
        Up::start(world.command(&format!("up --json --sandbox {id}"))).stop();
        assert_eq!(newest(), meant);
    }
}

#[test]
fn a_bad_run_table_is_an_error_that_says_what_to_write() {
    let world = World::new();
    for (keys, said) in [
        ("max_memory = 4096", "with its unit"),
        ("read = ['$HOME/data']", "with ~ for the home folder"),
        ("env = ['MODE = test']", "no space before the ="),
        ("publish = [80]\nforward = [80]", "both published and forwarded"),
        ("forward = [70000]", "from 1 to 65535"),
        ("home = 'kept'", "project"),
        ("writes = []", "write"),
    ] {
        world.write("outgate.toml", format!("version = 1\n[run]\n{keys}"));
        world.outgate("policy check").exits(2).says(said);
    }
}
