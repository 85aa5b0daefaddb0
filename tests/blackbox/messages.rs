//! The main messages, pinned word for word. `INSTA_UPDATE=always cargo test messages` rewrites the snapshots.

use insta::assert_snapshot;

use crate::support::*;

const POLICY: &str = "version = 1\n[[fetch.allow]]\nhost = 'docs.test'\nmethods = ['GET']\n";

/// Each command as a terminal would show it, with its exit code.
fn session(world: &World, commands: &[&str]) -> String {
    let mut text = String::new();
    for words in commands {
        let output = world.command(words).output().unwrap();
        text += &format!("$ outgate {words}\n");
        text += &String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        text += &format!("[exit {}]\n\n", output.status.code().unwrap());
    }
    text.replace(world.root().to_str().unwrap(), "PROJECT")
}

#[test]
fn mistakes_in_a_policy() {
    let world = World::new();
    world.write("key.toml", "version = 1\n[[fetch.allow]]\nhots = 'docs.test'\n");
    world.write("host.toml", "version = 1\n[[fetch.allow]]\nhost = 'https://docs.test/guide'\n");
    world.write("size.toml", "version = 1\nfetch.max_bytes_out = 'lots'\n");
    world.write("newer.toml", "version = 2\n");
    let commands =
        ["key", "host", "size", "newer", "missing"].map(|name| format!("policy check --policy {name}.toml"));
    assert_snapshot!(session(&world, &commands.each_ref().map(String::as_str)));
}

#[test]
fn decisions_explained() {
    let world = World::new();
    world.write("outgate.toml", POLICY);
    let commands = [
        "policy check",
        "policy explain https://docs.test/guide",
        "policy explain https://docs.test/guide --method POST",
        "policy explain https://docs.test:8443/",
        "policy explain https://other.test/",
    ];
    assert_snapshot!(session(&world, &commands));
}

#[test]
fn mistakes_in_a_lockfile() {
    let world = World::new();
    world.write("conflict.txt", "a==1\n<<<<<<< HEAD\n");
    world.write("pyproject.toml", "[project]\nname = 'a'\n");
    world.write("Gemfile.lock", "GEM\n");
    world.write("loose.txt", "a==1\nb>=2\n");
    let commands =
        ["pkg list conflict.txt", "pkg list pyproject.toml", "pkg list Gemfile.lock", "pkg list loose.txt"];
    assert_snapshot!(session(&world, &commands));
}

#[test]
fn a_sandbox_that_does_not_exist() {
    let world = World::new();
    world.write("outgate.toml", POLICY);
    assert_snapshot!(session(&world, &["trace why nobody", "stop nobody", "sandbox close nobody"]));
}

#[test]
fn refusals_as_a_client_reads_them() {
    let world = World::new();
    let up = world.up("[[fetch.allow]]\nhost = 'ok.test'\nmethods = ['GET']\n");
    let responses = [
        up.get("http://other.test/"),
        up.fetch("POST", "http://ok.test/", b"data"),
        up.package("/npm/left-pad"),
        up.put("/results/a.txt", b"data"),
    ];
    let shown = responses.map(|response| format!("{} {}\n", response.status, response.phrase));
    assert_snapshot!(shown.concat());
}
