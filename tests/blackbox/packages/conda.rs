//! conda's channels and lockfiles.

use super::*;

const CHANNEL: &str = "https://ok.test/forge";
const OLD: &str = "noarch/tool-1.0-h1_0.conda";
const NEW: &str = "noarch/tool-2.0-h1_0.tar.bz2";

pub(super) fn policy(keys: &str) -> String {
    format!("[packages]\n{keys}\n[packages.registries.conda]\nurl = '{CHANNEL}'\n")
}

/// Each file holds its own path. The older is from 2020, with its time in seconds, and the newer from 2024.
fn with_channel() -> World {
    let world = World::new();
    let record = |path: &str, timestamp: u64| {
        world.origin.serve(&format!("/forge/{path}"), Reply::ok(path.to_owned()));
        json!({ &path[7..]: { "name": "tool", "sha256": sha256_hex(path.as_bytes()), "timestamp": timestamp } })
    };
    let index = json!({ "packages": record(NEW, 1_704_067_200_000), "packages.conda": record(OLD, 1_577_836_800), "removed": [] });
    world.origin.serve("/forge/noarch/repodata.json", Reply::ok(format!("{index:#}")));
    world.origin.serve("/forge/noarch/repodata.json.zst", Reply::status(403));
    world
}

fn listed(up: &Up) -> Vec<String> {
    let index: Value = serde_json::from_str(&up.package("/conda/noarch/repodata.json").text()).unwrap();
    ["packages", "packages.conda"]
        .iter()
        .flat_map(|key| index[key].as_object().unwrap().keys())
        .map(|name| format!("noarch/{name}"))
        .collect()
}

#[test]
fn an_install_as_of_a_date_is_frozen_and_replays_offline() {
    let world = with_channel();
    let up = world.up(&policy("unpinned = 'record'\npublished_before = 2022-01-01"));
    assert_eq!(listed(&up), [OLD]);
    assert_eq!(up.package(&format!("/conda/{OLD}")).text(), OLD);
    assert_eq!(verdict(&up.package(&format!("/conda/{NEW}"))), "published-too-late");
    assert_eq!(verdict(&up.package("/conda/noarch/repodata_shards.msgpack.zst")), "404");
    let other_channel =
        up.raw("packages", "GET /other/noarch/repodata.json HTTP/1.1\r\nHost: ok.test\r\n\r\n");
    assert_eq!(verdict(&other_channel), "no-such-route");
    up.stop();

    world.set_policy(&policy(""));
    world.outgate("pkg pin --from box").exits(0);
    let asked = world.origin.requests().len();
    let up = Up::start(world.command("up --json --sandbox replay --offline"));
    assert_eq!(listed(&up), [OLD]);
    assert_eq!(up.package(&format!("/conda/{OLD}")).text(), OLD);
    assert_eq!(world.origin.requests().len(), asked);
}

#[test]
fn each_lockfile_pins_its_very_files() {
    let hash = sha256_hex(OLD.as_bytes());
    let python = format!("name: A_b\n  version: 1.10\n  sha256: {hash}");
    for (name, text, pins) in [
        ("spec.txt", format!("# platform: linux-64\n@EXPLICIT\n{CHANNEL}/{OLD}#sha256:{hash}\n"), 1),
        ("token.txt", format!("@EXPLICIT\nhttps://ok.test/t/SECRET/forge/{OLD}#{hash}\n"), 1),
        (
            "pixi.lock",
            format!(
                "version: 6\npackages:\n- conda: {CHANNEL}/{OLD}\n  sha256: {hash}\n- pypi: https://f.test/a.whl\n  {python}\n- pypi: ./\n  name: app"
            ),
            2,
        ),
        (
            "pixi.lock",
            format!("version: 5\npackages:\n- kind: conda\n  url: {CHANNEL}/{OLD}\n  sha256: {hash}"),
            1,
        ),
        (
            "conda-lock.yml",
            format!(
                "version: 1\npackage:\n- manager: conda\n  url: {CHANNEL}/{OLD}\n  hash:\n    sha256: {hash}"
            ),
            1,
        ),
    ] {
        let world = with_channel();
        world.write(name, &text);
        let ran =
            world.outgate(&format!("pkg list {name}")).exits(0).says(&format!("{pins} pinned, 0 unpinned"));
        assert_eq!(ran.out.contains("a-b") && ran.out.contains("1.10"), pins == 2, "{}", ran.out);
        assert!(!world.outgate(&format!("pkg list --json {name}")).out.contains("SECRET"));
        let up = world.up(&policy(&format!("lockfiles = ['{name}']")));
        for other in [NEW, "noarch/tool-1.0-leak_0.conda"] {
            assert_eq!(verdict(&up.package(&format!("/conda/{other}"))), "package-not-pinned", "{text}");
        }
        assert_eq!(world.origin.connections(), 0);
        assert_eq!(up.package(&format!("/conda/{OLD}")).text(), OLD, "{text}");
        assert_eq!(listed(&up), [OLD]);
    }
}

#[test]
fn a_list_with_md5_or_no_hash_is_pinned_by_the_file_that_matches() {
    let world = with_channel();
    world.write("spec.txt", format!("@EXPLICIT\n{CHANNEL}/{OLD}\n{CHANNEL}/{NEW}#{}\n", "0".repeat(32)));
    world.set_policy(&policy("lockfiles = ['spec.txt']"));
    world.outgate("pkg pin").exits(1).says("1 new pin").says("doesn't match its pinned hash");
    world.outgate("pkg stage").exits(0).says("1 file staged");
}
