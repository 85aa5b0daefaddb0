//! The gate on lockfiles and policies that a sandbox changed.

use rustix::process::Signal;

use super::*;

fn pin(name: &str, digit: &str) -> String {
    format!("{name}==1 --hash=sha256:{}\n", digit.repeat(64))
}

fn world() -> World {
    let world = World::new();
    world.write("requirements.txt", pin("kept", "a") + &pin("swapped", "b") + &pin("dropped", "c"));
    world.set_policy(&format!("[packages]\nlockfiles = ['requirements.txt']\n{REGISTRIES}"));
    world
}

fn start(world: &World, id: &str) -> Up {
    Up::start(world.command(&format!("up --json --sandbox {id}")))
}

#[test]
fn a_change_is_shown_and_stops_every_command_that_would_trust_it_until_it_is_accepted() {
    let world = world();
    let before = world.read("requirements.txt");
    let after = pin("kept", "a") + &pin("swapped", "d") + &pin("evil", "e");
    let up = start(&world, ID);
    world.write("requirements.txt", &after);
    up.stop();
    let digests: Vec<_> = world
        .events("control")
        .iter()
        .filter_map(|event| event["detail"]["lockfiles"].as_object()?.values().next().cloned())
        .collect();
    assert_eq!(digests, [sha256_hex(before.as_bytes()), sha256_hex(after.as_bytes())]);
    assert_eq!(
        world.events("control").last().unwrap()["detail"]["policy_sha256"],
        sha256_hex(world.read("outgate.toml").as_bytes())
    );

    for words in ["up --sandbox next", "pkg stage", "pkg pin"] {
        world
            .outgate(words)
            .exits(2)
            .says("  ! pypi swapped 1 (other hashes)\n  + pypi evil 1\n  - pypi dropped 1\n")
            .says("pkg accept");
    }
    assert_eq!(
        world.outgate("pkg accept --dry-run --json").exits(1).rows()[0]["difference"]["added"][0]["name"],
        "evil"
    );
    assert_eq!(world.registry.origin.connections(), 0);
    world.outgate("pkg accept").exits(0).says("+ pypi evil 1").says("accepted");
    world.outgate("pkg accept --dry-run").exits(0);
    start(&world, "next").stop();
}

#[test]
fn undoing_the_change_opens_the_gate_and_editing_on_top_of_it_does_not() {
    let world = world();
    let before = world.read("requirements.txt");
    let after = before.clone() + &pin("evil", "e");
    let up = start(&world, ID);
    world.write("requirements.txt", &after);
    up.stop();
    world.write("requirements.txt", after.clone() + &pin("mine", "f"));
    world.outgate("up --sandbox next").exits(2).says("+ pypi evil 1");

    for (id, contents) in [("reverted", before.clone()), ("edited", before + &pin("mine", "f"))] {
        world.write("requirements.txt", contents);
        start(&world, id).stop();
    }
    world.write("requirements.txt", after);
    world.outgate("up --sandbox again").exits(2).says("+ pypi evil 1");
}

#[test]
fn a_sandbox_that_is_still_running_or_was_killed_is_watched_too() {
    let world = world();
    let mut up = start(&world, ID);
    world.write("requirements.txt", "--index-url https://no.test/\n\x1b[2J");
    assert!(!world.outgate("pkg accept").exits(0).says("+ --index-url").out.contains('\x1b'));
    world.write("requirements.txt", pin("evil", "e"));
    world.outgate("up --sandbox next").exits(2).says("was changed while sandbox box could write it");
    up.process.end_with(Signal::KILL);
    world.outgate("up --sandbox next").exits(2).says("pkg accept");
}

#[test]
#[ignore = "needs namespaces and curl"]
fn run_does_not_start_on_what_an_earlier_run_wrote() {
    let world = world();
    let user = User::ordinary(&world);
    let script = format!(
        "echo '{}' >> requirements.txt; curl -s https://python.test/simple/evil/; echo 'outgate_pins = 1' > outgate-pins.toml",
        pin("evil", "e").trim()
    );
    user.run(&script).says("package-not-pinned").says("requirements.txt was changed while the sandbox ran");
    let next = || Ran::from(user.script("", "echo started").output().unwrap());
    assert_eq!(next().exits(125).says("+ pypi evil 1").out, "");
    let outgate = |words| Ran::from(user.outgate(words).output().unwrap());
    outgate("pkg accept requirements.txt").exits(0);
    next().exits(0).says("started");
    outgate("pkg pin npm:a").exits(2).says("outgate-pins.toml was changed");
    assert_eq!(world.registry.origin.connections(), 0);
}

#[test]
#[ignore = "needs namespaces"]
fn the_files_behind_the_rules_can_not_be_written_and_a_credential_is_a_placeholder() {
    let world = World::new();
    world.write("osv/a.json", r#"{"id":"A-1","affected":[{"package":{"ecosystem":"npm","name":"a"}}]}"#);
    let credential =
        "[credentials.corp]\nfrom_env = 'NPM_TOKEN'\nheader = 'Authorization'\nformat = 'Bearer {}'";
    world.set_policy(&format!("[packages]\nadvisories = ['osv']\n[packages.registries.npm]\nurl = 'https://npm.test/'\ncredential = 'corp'\n{credential}"));
    let script = "! rm osv/a.json && ! touch osv/b.json && ! mv osv gone && echo $NPM_TOKEN; cat /proc/*/environ 2> /dev/null || true";
    let ran =
        Ran::from(User::ordinary(&world).script("", script).env("NPM_TOKEN", "s3cr3t").output().unwrap());
    assert!(!ran.exits(0).says("outgate-placeholder\n").out.contains("s3cr3t"));
}

#[test]
fn an_include_is_watched_though_it_is_missing_a_link_or_beside_a_missing_lockfile() {
    for include in ["plain.txt", "missing.txt", "link.txt"] {
        let world = World::new();
        world.write("plain.txt", "");
        std::os::unix::fs::symlink("plain.txt", world.path("link.txt")).unwrap();
        world.write("top.txt", format!("-r unwritten.txt\n-r plain.txt\n-r {include}"));
        world.set_policy("[profiles.later.packages]\nlockfiles = ['unwritten.txt', 'top.txt']");
        let up = start(&world, ID);
        _ = fs::remove_file(world.path(include));
        world.write(include, pin("evil", "e"));
        up.stop();
        world.write("unwritten.txt", "");
        world.outgate("up --sandbox next --profile later").exits(2).says(&format!("{include} was changed"));
    }
}

#[test]
fn a_change_outlasts_its_folders_absence_and_a_pins_file_is_shown_whole() {
    let world = World::new();
    world.write("sub/pins.toml", "outgate_pins = 1");
    world.set_policy("[packages]\nlockfiles = ['sub/pins.toml']");
    let up = start(&world, ID);
    let listing = "[[listing]]\necosystem = 'npm'\nname = 'answers'\nsource = 'https://npm.test/'";
    world.write(
        "sub/pins.toml",
        format!(
            "outgate_pins = 1\n[[pin]]\necosystem = 'npm'\nname = 'a'\nversion = '1'\nhashes = []\n{listing}"
        ),
    );
    up.stop();
    fs::rename(world.path("sub"), world.path("away")).unwrap();
    world.outgate("pkg accept outgate.toml").exits(0);
    world.outgate("pkg accept --dry-run typo.txt").exits(2).says("there is no");
    fs::rename(world.path("away"), world.path("sub")).unwrap();
    world.outgate("up --sandbox next").exits(2).says("+ npm a 1").says("+ name = 'answers'");
}

#[test]
fn an_added_option_and_a_removed_file_are_shown_too() {
    let world = world();
    let up = start(&world, ID);
    world.write(
        "requirements.txt",
        world.read("requirements.txt") + "evil\n--extra-index-url https://no.test/",
    );
    world
        .outgate("pkg accept --dry-run")
        .exits(1)
        .says("+ pypi evil")
        .says("+ --extra-index-url https://no.test/");
    fs::remove_file(world.path("requirements.txt")).unwrap();
    up.stop();
    world
        .outgate("up --sandbox next")
        .exits(2)
        .says("while sandbox box could write it")
        .says("- pypi kept 1");
}

#[test]
fn resuming_a_sandbox_does_not_forget_what_it_did_to_another_profiles_lockfile() {
    let world = World::new();
    world.write("grading.txt", "");
    world.set_policy("[profiles.grading.packages]\nlockfiles = ['grading.txt']");
    let up = start(&world, ID);
    world.write("grading.txt", pin("evil", "e"));
    up.stop();
    start(&world, ID).stop();
    world.outgate("pkg stage --profile grading").exits(2).says("+ pypi evil 1");

    // Nor if the change was undone, and has come back.
    world.write("grading.txt", "");
    world.outgate("pkg stage --profile grading").exits(0);
    world.write("grading.txt", pin("evil", "e"));
    start(&world, ID).stop();
    world.outgate("pkg stage --profile grading").exits(2).says("+ pypi evil 1");

    world.outgate("pkg accept").exits(0);
    start(&world, ID).stop();
    world.outgate("pkg accept --dry-run").exits(0);
}
