//! The commands that start no sandbox.

use std::fs;

use serde_json::json;

use crate::support::*;

#[test]
fn the_demo_tells_its_whole_story() {
    let world = World::new();
    let rows = world.outgate("demo --json").exits(0).rows();
    let outcomes: Vec<_> = rows.iter().map(|row| row["outcome"].as_str().unwrap()).collect();
    assert_eq!(
        outcomes,
        ["served", "refused", "allowed", "refused", "refused", "kept", "refused", "verified", "caught"]
    );
    world.outgate("demo").exits(0).says("403 hash-mismatch");
}

#[test]
fn a_bad_policy_stops_every_command_at_its_line() {
    let world = World::new();
    world.outgate("policy check").exits(2).says("outgate init");
    world.write("outgate.toml", "version = 1\n[fetch]\ndenny = []\n");
    for (command, code) in [
        ("policy check", 2),
        ("up --sandbox box", 2),
        ("env", 2),
        ("pkg stage", 2),
        ("run -- touch ran", 125),
    ] {
        world.outgate(command).exits(code).says("outgate.toml:3:1").says("did you mean `deny`?");
    }
    assert!(!world.path("ran").exists());
    world.outgate("run --ttl soon -- true").exits(125).says("not a duration");
}

#[test]
fn check_warns_of_what_would_stop_a_sandbox() {
    let world = World::new();
    world.set_policy("[packages]\nlockfiles = ['absent.lock']");
    world.outgate("policy check").exits(0).says("a sandbox would not start").says("absent.lock");
    world.outgate("up --sandbox box").exits(2).says("absent.lock");
}

#[test]
fn explain_gives_the_decision_and_its_rule() {
    let world = World::new();
    world.write("outgate.toml", "version = 1\n[[fetch.allow]]\nhost = 'BÜCHER.test'\nmethods = ['GET']\n[[fetch.allow]]\nhost = '127.0.0.1'\n[profiles.grading]");
    for (words, code, reason) in [
        ("https://bücher.test/x?y", 0, "allowed"),
        ("xn--bcher-kva.test --address 8.8.8.8", 0, "allowed"),
        ("bücher.test --method post", 1, "method-not-allowed"),
        ("bücher.test --address ::ffff:10.0.0.1", 1, "address-not-allowed"),
        ("bücher.test --address 169.254.169.254", 1, "address-forbidden"),
        ("http://0x7f000001/", 1, "address-not-allowed"),
        ("bücher.test --profile grading", 1, "host-not-allowed"),
    ] {
        assert_eq!(
            world.outgate(&format!("policy explain {words} --json")).exits(code).rows()[0]["reason"],
            reason,
            "{words}"
        );
    }
    let expected = "deny GET https://no.test/\n  why   host-not-allowed: no rule allows no.test\n  fix   on the host, run `outgate allow no.test --get`\n";
    assert_eq!(world.outgate("policy explain no.test").out, expected);
    world.outgate("policy explain ftp://no.test").exits(2);
}

#[test]
fn init_writes_a_working_policy_from_the_lockfiles_and_the_tools() {
    let world = World::new();
    let hash = "a".repeat(64);
    let source = "registry+https://github.com/rust-lang/crates.test-index";
    world.write(
        "Cargo.lock",
        format!("[[package]]\nname = 'a'\nversion = '1.0.0'\nsource = '{source}'\nchecksum = '{hash}'"),
    );
    world.write(
        ".cargo/config.toml",
        "[source.crates-io]\nreplace-with = 'm'\n[source.m]\nregistry = 'sparse+https://cargo.test/index/'",
    );
    world.write(
        "cargo-home/registry/index/cargo.test-0123/config.json",
        r#"{"dl":"https://files.cargo.test/{crate}"}"#,
    );
    world.write(
        "requirements.txt",
        format!("-i https://me:hunter2@python.test/simple\nb==1 --hash=sha256:{hash}\nc"),
    );
    world.write("yarn.lock", "# yarn lockfile v1\n<<<<<<< HEAD");
    let init = |words| {
        Ran::from(
            world
                .command(words)
                .env_clear()
                .env("PATH", "/nowhere")
                .env("CARGO_HOME", world.path("cargo-home"))
                .output()
                .unwrap(),
        )
    };

    init("init")
        .exits(0)
        .says("2 pins from 2 lockfiles")
        .says("1 package without a pin")
        .says("left out yarn.lock:2");
    let policy = world.read("outgate.toml");
    for expected in [
        "url = \"https://cargo.test/index/\"",
        "\"files.cargo.test\"",
        "\"index.crates.test\"",
        "url = \"https://python.test/simple/\"",
    ] {
        assert!(policy.contains(expected) && !policy.contains("hunter2"), "{policy}");
    }
    world.outgate("policy check").exits(0).says("0 fetch rules; 2 pins from cargo, pypi; no uploads");
    init("init").exits(2).says("--force");

    fs::create_dir(world.path("elsewhere")).unwrap();
    init("init --policy elsewhere/p.toml").exits(0);
    world.outgate("policy check --policy elsewhere/p.toml").says("2 pins");
}

#[test]
fn init_asks_cargo_for_its_default_index_and_takes_no_other_from_the_cache() {
    let world = World::new();
    world.write("Cargo.toml", "[package]\nname = 'a'\n");
    world
        .write("cargo-home/registry/index/index.corp.test-1/config.json", r#"{"dl":"https://dl.corp.test"}"#);
    Ran::from(world.command("init").env("CARGO_HOME", world.path("cargo-home")).output().unwrap()).exits(0);
    let policy = world.read("outgate.toml");
    assert!(policy.contains("[packages.registries.cargo]\nurl = \"https://index."), "{policy}");
    assert!(!policy.contains("corp.test"), "{policy}");
}

#[test]
fn pkg_list_needs_no_policy() {
    let world = World::new();
    world.write("r.txt", format!("a==1 --hash=sha256:{}\nb\n./here", "A".repeat(64)));
    let rows = world.outgate("pkg list r.txt --json").exits(0).rows();
    let pinned = json!({
        "ecosystem": "pypi",
        "name": "a",
        "version": "1",
        "source": null,
        "hashes": [format!("sha256:{}", "a".repeat(64))],
        "status": "pinned",
        "note": null,
    });
    assert_eq!(
        (&rows[0]["status"], &rows[1], &rows[2]["status"]),
        (&json!("local"), &pinned, &json!("unpinned"))
    );
    world.outgate("pkg list r.txt").says("1 pinned, 1 unpinned, 1 local").says("no exact version");
}

#[test]
fn env_names_the_brokers_in_each_format() {
    let world = World::new();
    world.set_policy(&format!("{REGISTRIES}[listen]\nfetch = '0.0.0.0:8080'\nadvertise.fetch = '127.0.0.9'"));
    let setup = world.outgate("env --json").exits(0).rows().remove(0);
    let variable = |name: &str| setup["variables"][name].as_str().unwrap();
    assert_eq!(
        [variable("HTTPS_PROXY"), variable("PIP_INDEX_URL")],
        ["http://127.0.0.9:8080", "http://127.0.0.1:3141/pypi/simple/"]
    );
    assert!(variable("NO_PROXY").split(',').any(|name| name == "files.python.test"));
    let bundle = fs::read_to_string(variable("SSL_CERT_FILE")).unwrap();
    assert!(
        bundle.contains(&world.broker_authority())
            && bundle.contains(world.authority.pem())
            && !bundle.contains("PRIVATE")
    );

    world.outgate("env").says("export npm_config_registry=http://127.0.0.1:3141/npm/");
    world.outgate("env --format docker").says("ca-bundle.pem:/run/outgate/ca-bundle.pem:ro");
    world.outgate("env --format k8s").says("{ name: SSL_CERT_FILE, value: \"/run/outgate/ca-bundle.pem\" }");
}

#[test]
fn state_from_a_newer_release_is_left_alone() {
    let world = World::new();
    world.set_policy("");
    world.write("state/store/FORMAT", "2\n");
    world.outgate("up --sandbox box").exits(2).says("upgrade Outgate");
    assert_eq!(world.stored(""), ["FORMAT"]);
}

#[test]
fn every_reason_is_in_the_manual() {
    let manual = include_str!("../../docs/refusals.md");
    let missing: Vec<_> = outgate_policy::Reason::ALL
        .iter()
        .map(|reason| reason.code())
        .filter(|code| !manual.contains(&format!("| `{code}` |")))
        .collect();
    assert_eq!(missing, [""; 0]);
}
