//! apt archives, along their chain of hashes.

use super::*;

const DEB: &str = "pool/main/t/tidy/tidy_1.0+b1_all.deb";
const RELEASE: &str = "dists/stable/InRelease";
const INDEX: &str = "dists/stable/main/binary-all/Packages.gz";

/// Returns the Release file and the index.
fn publish(world: &World, deb: &'static str, year: u32) -> (String, Vec<u8>) {
    let index = gzip(
        format!(
            "Package: tidy\nVersion: 1:1.0+b1\nFilename: {DEB}\nSHA256: {}\n",
            sha256_hex(deb.as_bytes())
        )
        .as_bytes(),
    );
    let release = format!(
        "Version: 12.10\nDate: Mon, 01 Jan {year} 00:00:00 UTC\nSHA256:\n {} {} main/binary-all/Packages.gz\n",
        sha256_hex(&index),
        index.len()
    );
    world.origin.serve(&format!("/debian/{RELEASE}"), Reply::ok(release.clone()));
    world.origin.serve(&format!("/debian/{INDEX}"), Reply::ok(index.clone()));
    world.origin.serve(&format!("/debian/{}", DEB.replace('+', "%2B")), Reply::ok(deb));
    (release, index)
}

pub(super) fn policy(keys: &str) -> String {
    format!("[packages]\n{keys}\n[packages.registries.apt]\nurl = 'http://ok.test/debian/'\n")
}

/// As apt asks a proxy.
fn get(up: &Up, path: &str) -> Response {
    up.open("packages")
        .request("GET", "ok.test", &format!("http://ok.test/debian/{}", path.replace('+', "%2b")), b"")
        .unwrap()
}

#[test]
fn indexes_pass_unchanged_and_each_deb_is_checked_against_them() {
    let world = World::new();
    let (release, index) = publish(&world, "deb", 2020);
    let mut up = world.up(&policy("unpinned = 'record'"));
    assert!(get(&up, DEB).phrase.contains("apt-get update"));
    assert_eq!(get(&up, RELEASE).text(), release);
    let by_hash = INDEX.replace("Packages.gz", &format!("by-hash/SHA256/{}", sha256_hex(&index)));
    assert_eq!([&by_hash, INDEX].map(|path| get(&up, path).body), [index.clone(), index]);
    for (path, expected) in [
        ("pool/main/t/tidy/tidy_1.0.orig.tar.gz", "source-package"),
        ("pool/main/t/tidy/tidy_1.0.dsc", "source-package"),
        ("pool/main/s/secret/secret_1_all.deb", "package-not-pinned"),
        ("dists/stable/secret", "404"),
    ] {
        assert_eq!(verdict(&get(&up, path)), expected, "{path}");
    }
    assert!(!format!("{:?}", world.origin.requests()).contains("secret"));

    // The archive moves on, but the sandbox keeps the moment that it first saw.
    publish(&world, "back door", 2024);
    up.crash(PKG);
    assert_eq!((get(&up, RELEASE).text(), verdict(&get(&up, DEB)).as_str()), (release, "hash-mismatch"));
    publish(&world, "deb", 2020);
    assert_eq!(get(&up, DEB).text(), "deb");
}

#[test]
fn the_rules_know_a_deb_by_its_name_and_its_archives_date() {
    for (keys, year, expected) in [
        ("deny = ['apt:tidy@>=1:1']", 2020, "package-denied"),
        ("published_before = 2022-01-01", 2020, "served"),
        ("published_before = 2022-01-01", 2024, "release-date-unknown"),
    ] {
        let world = World::new();
        publish(&world, "deb", year);
        let up = world.up(&policy(&format!("unpinned = 'record'\n{keys}")));
        assert_eq!([RELEASE, DEB].map(|path| verdict(&get(&up, path))), ["served", expected], "{keys}");
    }
}

#[test]
fn freezing_pins_the_release_file_and_only_the_debs_that_were_used() {
    let world = World::new();
    let (release, index) = publish(&world, "deb", 2020);
    let up = world.up(&policy(""));
    assert!(get(&up, RELEASE).phrase.contains("--unpinned record"));
    up.stop();
    let up = world.up(&policy("unpinned = 'record'"));
    assert_eq!([RELEASE, INDEX, DEB].map(|path| get(&up, path).status), [200; 3]);
    up.stop();
    world.outgate("pkg pin --from box").exits(0).says("3 new pins");
    assert_eq!(world.outgate("pkg sbom box --json").rows()[0]["components"].as_array().unwrap().len(), 1);

    publish(&world, "newer", 2024);
    world.set_policy(&policy("lockfiles = ['outgate-pins.toml']"));
    let asked = world.origin.requests().len();
    let up = Up::start(world.command("up --json --sandbox replay"));
    assert_eq!(
        [RELEASE, INDEX, DEB].map(|path| get(&up, path).body),
        [release.into_bytes(), index, b"deb".to_vec()]
    );
    assert_eq!(verdict(&get(&up, "pool/main/o/other/other_1_all.deb")), "package-not-pinned");
    assert_eq!(world.origin.requests().len(), asked);
    world.set_policy(&(policy("lockfiles = ['outgate-pins.toml']") + "[listen]\n"));
    world.outgate("env").exits(0).says("APT_CONFIG");
    assert!(world.read("state/client/apt.conf").contains("Check-Valid-Until \"false\""));
}

#[test]
fn a_flat_archive_an_odd_file_name_and_a_component_that_the_mirror_lacks_are_served() {
    for (folder, index) in [
        ("./", "Packages"),
        ("dists/s/", "main/binary-amd64/Packages"),
        ("dists/s/", "main/binary-arm64/Packages"),
    ] {
        let world = World::new();
        let name = if index.contains("arm64") { "es-1.0.0-arm64.deb" } else { "es-1.0.0-amd64.deb" };
        let listing =
            format!("Package: es\nVersion: 1\nFilename: ./{name}\nSHA256: {}\n", sha256_hex(b"deb"));
        let release = format!(
            "SHA256:\n {0} 1 absent/binary-all/Packages\n {0} 1 absent/Packages\n {1} 1 {index}\n",
            "a".repeat(64),
            sha256_hex(listing.as_bytes())
        );
        let upstream = format!("/debian/{}", folder.trim_start_matches("./"));
        world.origin.serve(&format!("{upstream}InRelease"), Reply::ok(release));
        world.origin.serve(&format!("{upstream}{index}"), Reply::ok(listing));
        world.origin.serve(&format!("/debian/{name}"), Reply::ok("deb"));
        let up = world.up(&policy("unpinned = 'record'"));
        assert_eq!(
            [format!("{folder}InRelease"), format!("./{name}")].map(|path| verdict(&get(&up, &path))),
            ["served"; 2],
            "{index}"
        );
    }
}

#[test]
fn debians_advisories_hold_for_the_archives_own_release() {
    for (ecosystem, fixed, expected) in [
        ("Debian:12", "1:1.1", "advisory"),
        ("Debian:12", "1:1.0", "served"),
        ("Debian:13", "1:1.1", "served"),
    ] {
        let world = World::new();
        publish(&world, "deb", 2020);
        let range = json!({ "type": "ECOSYSTEM", "events": [{ "introduced": "0" }, { "fixed": fixed }] });
        let affected = json!({ "package": { "ecosystem": ecosystem, "name": "tidy" }, "ranges": [range] });
        world.write("osv.json", json!({ "id": "DSA-1", "affected": [affected] }).to_string());
        let up = world.up(&policy("unpinned = 'record'\nadvisories = ['osv.json']"));
        get(&up, RELEASE);
        assert_eq!(verdict(&get(&up, DEB)), expected, "{ecosystem} {fixed}");
    }
}
