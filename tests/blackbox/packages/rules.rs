//! The rules that are judged at every download, and private registries.

use super::*;

/// Each file has first been stored under a policy with no rules.
fn reasons(world: &World, keys: &str) -> [String; 3] {
    world.set_policy(&tables(""));
    world.outgate("pkg stage").exits(0);
    let up = world.up(&tables(keys));
    let reasons = FILES.map(|(path, ..)| verdict(&up.package(path)));
    up.stop();
    reasons
}

#[test]
fn a_denied_name_or_version_beats_its_pin_and_the_store() {
    let world = stocked();
    let keys = "deny = ['cargo:Tidy', 'pypi:tidy@>=1,<2', 'npm:@scope/*@2.0.0']";
    assert_eq!(reasons(&world, keys), ["package-denied", "package-denied", "served"]);
    assert_eq!(world.event(PKG, "package-denied")["rule"], "packages.deny[0] cargo:Tidy");
}

#[test]
fn a_pin_is_judged_by_its_date_unless_it_is_excused() {
    let world = stocked();
    assert_eq!(reasons(&world, "published_before = 2020-01-02"), ["served"; 3]);
    assert_eq!(reasons(&world, "published_before = 2020-01-01"), ["published-too-late"; 3]);
    assert_eq!(reasons(&world, "min_age = '30d'"), ["served"; 3]);
    let world = stocked_at("2999-01-01T00:00:00Z");
    let keys = "min_age = '30d'\nage_exceptions = ['pypi:tidy@1.0']";
    assert_eq!(reasons(&world, keys), ["release-too-new", "served", "release-too-new"]);
}

#[test]
fn with_no_date_in_the_listing_only_an_old_last_modified_will_do() {
    let mut world = World::new();
    let mut requirements = String::new();
    for (name, modified) in
        [("old", "Wed, 01 Jan 2020 00:00:00 GMT"), ("new", "Mon, 01 Jan 2024 00:00:00 GMT"), ("mute", "")]
    {
        let file = format!("{name}-1.0-py3-none-any.whl");
        requirements += &format!(
            "{name}==1.0 --hash=sha256:{}\n",
            world.registry.add_python_file(name, &file, name.as_bytes())
        );
        world
            .registry
            .origin
            .serve(&format!("/packages/{file}"), Reply::ok(name).with("last-modified", modified));
    }
    world.write("requirements.txt", requirements);
    let up = world.up(&format!(
        "[packages]\nlockfiles = ['requirements.txt']\npublished_before = 2022-01-01\n{REGISTRIES}"
    ));
    let found = ["old", "new", "mute"]
        .map(|name| verdict(&up.package(&format!("/pypi/files/{name}-1.0-py3-none-any.whl"))));
    assert_eq!(found, ["served", "release-date-unknown", "release-date-unknown"]);
}

#[test]
fn advisories_come_from_a_zip_or_a_folder_and_can_be_excused_by_any_of_their_ids() {
    let world = stocked();
    let record = |id: &str, ecosystem: &str, name: &str, events: Value| {
        let affected = json!({ "package": { "ecosystem": ecosystem, "name": name }, "ranges": [{ "type": "ECOSYSTEM", "events": events }] });
        json!({ "id": id, "aliases": [format!("CVE-{id}")], "affected": [affected] }).to_string()
    };
    let open = record("A-1", "PyPI", "Tidy", json!([{ "introduced": "0" }, { "fixed": "1.0.1" }]));
    let fixed = record("A-2", "crates", "tidy", json!([{ "introduced": "0.1.0" }, { "fixed": "1.0.0" }]));
    world.write("osv/all.zip", zip_of(&[("A-1.json", &open), ("A-2.json", &fixed)]));
    assert_eq!(reasons(&world, "advisories = ['osv']"), ["served", "advisory", "served"]);
    assert!(world.event(PKG, "advisory")["detail"]["message"].as_str().unwrap().contains("A-1"));

    world.write(
        "osv/npm/A-3.json",
        record("A-3", "npm", "@scope/tidy", json!([{ "introduced": "0" }, { "last_affected": "1.0.0" }])),
    );
    assert_eq!(
        reasons(&world, "advisories = ['osv']\nadvisory_exceptions = ['CVE-A-1']"),
        ["served", "served", "advisory"]
    );

    world.write("other.json", record("A-4", "RubyGems", "tidy", json!([{ "introduced": "0" }])));
    world.set_policy(&tables("advisories = ['osv', 'other.json']"));
    world.outgate("up --sandbox other").exits(2).says("it holds no advisory for");
    world.write("osv/broken.json", "{");
    world.outgate("up --sandbox other").exits(2).says("broken.json");
}

#[test]
fn an_advisory_is_applied_in_any_syntax_or_else_named() {
    let world = stocked();
    let record = |id: &str, ecosystem: &str, name: &str, key: &str, value: Value| {
        json!({ "id": id, "affected": [{ "package": { "ecosystem": ecosystem, "name": name }, key: value }] })
            .to_string()
    };
    let commits = json!([{ "type": "GIT", "events": [{ "introduced": "0" }] }]);
    let lines = [
        record("L-1", "npm", "@scope/tidy", "versions", json!(["1.0.0"])),
        record("COMMITS", "crates", "tidy", "ranges", commits.clone()),
        record("UNPINNED", "crates", "other", "ranges", commits),
        json!({ "id": "NAMELESS" }).to_string(),
    ];
    world.write("osv/all.jsonl", lines.join("\n"));
    world.write(
        "osv/Y-1.YAML",
        "id: Y-1\naffected:\n- package: {ecosystem: PyPI, name: tidy}\n  versions: [1.0]\n",
    );
    world.write("osv/more.zip", zip_of(&[("advice.toml", ""), ("README.md", "")]));
    assert_eq!(reasons(&world, "advisories = ['osv']"), ["served", "advisory", "advisory"]);
    let log = world.read("up.log");
    for name in ["(COMMITS)", "(NAMELESS)", "(advice.toml)"] {
        assert!(log.contains(name), "{log}");
    }
}

#[test]
fn install_scripts_are_recorded_or_refused() {
    let mut world = World::new();
    let manifest = json!({ "name": "loud", "version": "1.0.0" });
    // The listing doesn't admit to the script that the tarball has.
    world
        .registry
        .add_npm(manifest, &tar_gz(&[("package/package.json", r#"{"scripts":{"preinstall":"x"}}"#)]));
    world.registry.add_crate(
        json!({ "name": "loud", "vers": "1.0.0" }),
        &tar_gz(&[("a/Cargo.toml", "[package]"), ("a/build.rs", "")]),
    );
    world.registry.add_python_file("loud", "loud-1.0.tar.gz", b"source");
    let paths =
        ["/npm/loud/-/loud-1.0.0.tgz", "/cargo/crates/loud/1.0.0/download", "/pypi/files/loud-1.0.tar.gz"];

    let up = world.up(&recording(""));
    assert_eq!(paths.map(|path| verdict(&up.package(path))), ["served"; 3]);
    up.stop();
    let recorded: Vec<_> = world
        .events(PKG)
        .iter()
        .filter_map(|event| event["detail"]["scripts"][0].as_str().map(str::to_owned))
        .collect();
    assert_eq!(recorded, ["preinstall", "build.rs", "sdist"]);

    let up = world.up(&recording("install_scripts = 'deny'\nscript_exceptions = ['cargo:loud']"));
    assert_eq!(paths.map(|path| verdict(&up.package(path))), ["install-script", "served", "install-script"]);
}

#[test]
fn provenance_is_off_checked_where_present_or_required() {
    let world = stocked();
    assert_eq!(reasons(&world, "provenance = 'if-present'"), ["served"; 3]);
    let keys = "provenance = 'required'\nprovenance_exceptions = ['pypi:tidy']";
    assert_eq!(reasons(&world, keys), ["served", "served", "provenance-missing"]);

    world.outgate("pkg purge --all").exits(0);
    let forged =
        json!({ "attestations": [{ "predicateType": "https://slsa.dev/provenance/v1", "bundle": {} }] });
    world.registry.origin.serve("/-/npm/v1/attestations/@scope%2ftidy@1.0.0", Reply::ok(forged.to_string()));
    world.registry.origin.serve(&format!("/integrity/tidy/1.0/{WHEEL}/provenance"), Reply::status(500));
    assert_eq!(
        reasons(&world, "provenance = 'if-present'"),
        ["served", "upstream-failed", "provenance-invalid"]
    );
    assert_eq!(reasons(&world, ""), ["served"; 3]);
}

fn private(keys: &str) -> String {
    let registries = tables(keys)
        .replace("simple/',", "simple/', credential = 'corp',")
        .replace("npm.test/' }", "npm.test/', credential = 'corp' }");
    format!(
        "{registries}[credentials.corp]\nfrom_file = 'token'\nheader = 'Authorization'\nformat = 'Bearer {{}}'\n"
    )
}

#[test]
fn a_credential_goes_only_to_its_registry_and_never_comes_back() {
    const SECRET: &str = "s3cr3t+t0k/3n==";
    let mut world = stocked();
    world.write("token", format!("{SECRET}\r\n"));
    world.registry.add_npm(json!({ "name": "echo", "version": "1.0.0", "homepage": format!("https://npm.test/?token={SECRET}&again=s3cr3t%2bt0k/3n%3D%3D") }), b"");
    let up = world.up(&private("unpinned = 'record'"));
    assert_eq!(FILES.map(|(path, ..)| verdict(&up.package(path))), ["served"; 3]);
    assert!(up.package("/npm/echo").text().contains("token=REDACTED&again=REDACTED"));
    up.stop();

    for request in world.registry.origin.requests() {
        let is_its_own = ["python.test", "npm.test"].contains(&request.headers["host"].to_str().unwrap());
        let sent = request.headers.get("authorization").map(|value| value.to_str().unwrap().to_owned());
        assert_eq!(sent, is_its_own.then(|| format!("Bearer {SECRET}")), "{request:?}");
    }
    assert!(
        !world.outgate("trace show box --json").exits(0).out.contains(SECRET)
            && !world.read("up.log").contains(SECRET)
    );
}

#[test]
fn a_stored_file_is_not_served_to_the_holder_of_another_credential() {
    let world = stocked();
    world.write("token", "the-right-one");
    world.set_policy(&private(""));
    world.outgate("pkg stage").exits(0);
    world.write("token", "another-one");
    world.registry.origin.serve(FILES[2].1, Reply::status(401));
    let refused = world.up(&private("")).package(FILES[2].0);
    assert!(refused.status == 502 && refused.phrase.contains("[credentials.corp]"), "{refused:?}");

    fs::remove_file(world.path("token")).unwrap();
    world.outgate("up --sandbox other").exits(2).says("the credential `corp` can't be read");
}

#[test]
fn a_single_file_is_served_at_the_mirror_door_alone() {
    let world = World::new();
    world
        .origin
        .serve("/v1/model.bin", Reply::status(302).with("location", "https://a.ok.test/blob?signature=1"));
    world.origin.serve("/blob", Reply::ok("weights"));
    let entry = |name: &str, contents: &[u8]| {
        let hash = sha256_hex(contents);
        format!(
            "[[packages.files]]\nurl = 'https://ok.test/v1/model.bin'\nname = '{name}'\nhash = 'sha256:{hash}'\naliases = ['a.ok.test']\n"
        )
    };
    let up = world.up(&(entry("model.bin", b"weights") + &entry("other.bin", b"other")));
    for path in ["/files/model.bin", "/files/ok.test/v1/model.bin"] {
        assert_eq!(up.package(path).text(), "weights");
    }
    assert_eq!(
        ["/files/other.bin", "/files/nothing"].map(|path| verdict(&up.package(path))),
        ["hash-mismatch", "no-such-route"]
    );
    assert_eq!(up.get("http://ok.test/v1/model.bin").reason(), "host-not-allowed");
    assert_eq!(
        world.outgate("pkg list --json").rows()[0]["hashes"][0],
        format!("sha256:{}", sha256_hex(b"weights"))
    );
}

#[test]
fn a_weak_hash_is_a_pin_only_if_the_policy_says_so() {
    let world = stocked();
    let sha1 = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA1_FOR_LEGACY_USE_ONLY, FILES[2].2.as_bytes());
    let resolved = format!("https://npm.test{}#{}", FILES[2].1, hex::encode(sha1));
    world.write("package-lock.json", "{\"lockfileVersion\":3}");
    world.write(
        "requirements.txt",
        format!("# yarn lockfile v1\n\"@scope/tidy@^1\":\n  version \"1.0.0\"\n  resolved \"{resolved}\"\n"),
    );
    for (keys, expected) in [("", "package-not-pinned"), ("weak_hashes = true", "served")] {
        let up = world.up(&tables(keys));
        assert_eq!(verdict(&up.package(FILES[2].0)), expected);
        up.stop();
    }
}

#[test]
fn a_listing_can_not_add_a_script_that_the_tarball_lacks() {
    let mut world = World::new();
    world.registry.add_npm(
        json!({ "name": "quiet", "version": "1.0.0", "scripts": { "postinstall": "x", "prepare": "y" } }),
        b"",
    );
    let packument: Value =
        serde_json::from_slice(&world.up(&recording("")).package("/npm/quiet").body).unwrap();
    let manifest = &packument["versions"]["1.0.0"];
    assert_eq!(
        (&manifest["scripts"], &manifest["hasInstallScript"]),
        (&json!({ "listed:postinstall": "x", "listed:prepare": "y" }), &json!(true))
    );
}

#[test]
#[ignore = "needs namespaces"]
fn the_hosts_package_caches_are_no_way_round_the_broker() {
    let world = World::new();
    for path in
        ["home/.npm/_cacache/kept", "home/.cache/pip/kept", "cargo/registry/kept", "cargo/config.toml"]
    {
        world.write(&format!("../{path}"), "");
    }
    let user = User::ordinary(&world);
    let only_npm = "[packages.registries.npm]\nurl = 'https://npm.test/'";
    for keys in ["", only_npm, REGISTRIES] {
        world.set_policy(keys);
        let script = format!("find ~ {} -name kept | wc -l", world.root().display());
        let mut run = user.script("", &script);
        let ran = Ran::from(run.env("CARGO_HOME", world.root().join("cargo")).output().unwrap());
        assert_eq!(ran.exits(0).out, "0\n", "{keys}");
    }
}
