//! `unpinned = "record"`, the cut-off date, freezing, and the bill of materials.

use super::*;

const CUT_OFF: &str = "published_before = 2022-01-01";
const LISTINGS: [&str; 4] =
    ["/cargo/ti/dy/tidy", "/pypi/simple/tidy/", "/npm/@scope%2ftidy", "/pypi/pypi/tidy/json"];

#[test]
fn nothing_tells_of_a_release_after_the_cut_off_and_no_route_serves_it() {
    let world = stocked();
    // Another sandbox has already put the newer files in the store.
    let newer = FILES.map(|(path, ..)| path.replace("1.0.0", "2.0.0"));
    let up = world.up(&recording(""));
    assert_eq!(newer.each_ref().map(|path| verdict(&up.package(path))), ["served"; 3]);
    up.stop();

    world.set_policy(&format!("[[fetch.allow]]\nhost = '*.python.test'\n{}", recording(CUT_OFF)));
    let up = Up::start(world.command("up --json --sandbox later"));
    for path in LISTINGS {
        let listing = up.package(path).text();
        assert!(
            listing.contains("1.0.0") && !listing.contains("2.0.0") && !listing.contains("2024-"),
            "{listing}"
        );
    }
    assert_eq!(FILES.map(|(path, ..)| verdict(&up.package(path))), ["served"; 3]);
    for path in newer
        .iter()
        .map(String::as_str)
        .chain(["/pypi/files/tidy-2.0.0.tar.gz", "/pypi/pypi/tidy/2.0.0/json"])
    {
        assert_eq!(verdict(&up.package(path)), "published-too-late", "{path}");
    }
    let at_its_own_door = FILES[1].1.replace("1.0.0", "2.0.0");
    let response = up.open("packages").request("GET", "files.python.test", &at_its_own_door, b"").unwrap();
    assert_eq!(response.reason(), "published-too-late");
    assert_eq!(up.get(&format!("http://files.python.test{at_its_own_door}")).reason(), "registry-host");
    assert_eq!(verdict(&up.package("/npm/@scope/tidy/2.0.0")), "published-too-late");
    assert!(up.package("/npm/@scope/tidy/latest").text().contains("tidy-1.0.0.tgz"));
}

#[test]
fn a_file_is_checked_against_the_registrys_hash() {
    let world = stocked();
    world.registry.origin.serve(FILES[2].1, Reply::ok("back door"));
    world.registry.origin.serve("/simple/tidy/", Reply::ok(format!("<a href='/packages/{WHEEL}'>")));
    let up = world.up(&recording(""));
    assert_eq!(
        FILES.map(|(path, ..)| verdict(&up.package(path))),
        ["served", "package-not-pinned", "hash-mismatch"]
    );
    let pins: Vec<_> = world.events(PKG).into_iter().filter(|event| event["event"] == "pkg.pin").collect();
    assert_eq!(
        (pins.len(), &pins[0]["detail"]["hashes"][0]),
        (1, &json!(format!("sha256:{}", sha256_hex(FILES[0].2.as_bytes()))))
    );
}

#[test]
fn names_and_first_pins_outlive_a_crash() {
    let mut world = stocked();
    let mut up = world.up(&recording("max_names = 2\ndeny = ['npm:denied']"));
    let asked = ["/npm/denied", "/npm/bad%20name", FILES[0].0, "/npm/missing", "/npm/secret"];
    assert_eq!(
        asked.map(|path| verdict(&up.package(path))),
        ["package-denied", "name-invalid", "served", "package-not-found", "too-many-names"]
    );

    world.registry.forget();
    world.registry.add_crate(json!({ "name": "tidy", "vers": "1.0.0" }), b"republished");
    world.outgate("pkg purge --all").exits(0);
    up.crash(PKG);
    assert_eq!(
        [FILES[0].0, "/npm/secret"].map(|path| verdict(&up.package(path))),
        ["hash-mismatch", "too-many-names"]
    );
    let sent = format!("{:?}", world.registry.origin.requests());
    assert!(["denied", "bad", "secret"].iter().all(|name| !sent.contains(name)), "{sent}");
}

#[test]
fn pip_is_shown_a_stand_in_whose_download_gives_the_reason() {
    let world = stocked();
    let up = world.up(&recording("published_before = 2019-01-01"));
    let page = up
        .raw("packages", "GET /pypi/simple/tidy/ HTTP/1.1\r\nHost: x\r\nUser-Agent: pip/25.0\r\n\r\n")
        .text();
    let file = "/pypi/files/tidy-0+outgate.published.too.late-py3-none-any.whl";
    assert!(page.contains(file), "{page}");
    assert_eq!(
        [file, "/pypi/simple/tidy/"].map(|path| verdict(&up.package(path))),
        ["published-too-late"; 2]
    );
}

#[test]
fn what_a_sandbox_used_is_frozen_and_replays_with_no_registry() {
    let mut world = stocked();
    world.registry.add_crate(json!({ "name": "winapi", "vers": "0.3.0" }), b"only read about");
    let paths = || LISTINGS.into_iter().chain(FILES.map(|file| file.0)).chain(["/cargo/wi/na/winapi"]);
    let up = world.up(&recording(CUT_OFF));
    assert!(paths().all(|path| up.package(path).status == 200));
    up.stop();
    world
        .outgate("pkg pin --from box")
        .exits(0)
        .says("3 new pins in outgate-pins.toml, from sandbox box; review it")
        .says("added outgate-pins.toml to packages.lockfiles");
    world.outgate("pkg pin --from box").exits(0).says("0 new pins");

    let connections = world.registry.origin.connections();
    let frozen = format!("[packages]\nlockfiles = ['outgate-pins.toml']\n{CUT_OFF}\n{REGISTRIES}");
    world.set_policy(&frozen);
    let up = Up::start(world.command("up --json --sandbox replay"));
    assert!(paths().all(|path| up.package(path).status == 200));
    for path in ["/pypi/files/tidy-1.0.0.tar.gz", "/cargo/crates/winapi/0.3.0/download"] {
        assert_eq!(verdict(&up.package(path)), "package-not-pinned");
    }
    assert_eq!(world.registry.origin.connections(), connections);

    // The pins alone are enough for a machine with an empty store.
    world.outgate("pkg purge --all").exits(0);
    world.outgate("pkg stage").exits(0).says("3 files staged");
    let up = Up::start(world.command("up --json --sandbox elsewhere --offline"));
    assert!(paths().all(|path| up.package(path).status == 200));
}

#[test]
fn the_bill_of_materials_holds_what_was_served_and_needs_a_sound_trace() {
    let world = stocked();
    let up = world.up(&tables("deny = ['cargo:tidy']"));
    for path in [FILES[0].0, FILES[2].0, FILES[2].0, "/pypi/simple/tidy/"] {
        up.package(path);
    }
    let mut head = up.open("packages");
    head.send(format!("HEAD {} HTTP/1.1\r\nHost: x\r\n\r\n", FILES[1].0)).unwrap();
    assert_eq!(head.read_head().unwrap().header("content-length"), Some("11"));
    up.stop();
    let bill: Value = serde_json::from_str(&world.outgate("pkg sbom box").exits(0).out).unwrap();
    let [only] = &bill["components"].as_array().unwrap()[..] else { panic!("{bill}") };
    assert_eq!(
        (&only["purl"], &only["hashes"][0]["content"]),
        (&json!("pkg:npm/%40scope/tidy@1.0.0"), &json!(sha256_hex(FILES[2].2.as_bytes())))
    );

    let trace = format!("state/trace/{PKG}/box.jsonl");
    world.write(&trace, world.read(&trace).replace("tidy@1", "tidy@9"));
    for words in ["pkg sbom box", "pkg pin --from box -o -"] {
        assert_eq!(world.outgate(words).exits(1).says("was altered").out, "");
    }
}

#[test]
fn a_frozen_listing_shows_what_was_shown_whatever_the_registry_or_the_rules_are_later() {
    let mut world = stocked();
    let tagged = |version| json!({ "name": "tagged", "version": version });
    let integrity = world.registry.add_npm(tagged("3.0.0-rc.1"), b"next");
    let mut next = tagged("3.0.0-rc.1");
    next["dist"] = json!({ "integrity": integrity });
    let versions = json!({ "3.0.0-rc.1": next });
    let time = json!({ "3.0.0-rc.1": "2020-01-01T00:00:00Z" });
    let packument = json!({ "versions": versions, "time": time, "dist-tags": { "next": "3.0.0-rc.1" } });
    world.registry.origin.serve("/tagged", Reply::ok(packument.to_string()));
    let listings = [LISTINGS[0], LISTINGS[2], "/npm/tagged"];
    let up = world.up(&recording(CUT_OFF));
    let shown = listings.map(|path| up.package(path).text());
    assert_eq!(up.package("/npm/tagged/-/tagged-3.0.0-rc.1.tgz").text(), "next");
    assert!(up.package("/npm/tagged/next").text().contains("tagged-3.0.0-rc.1.tgz"));
    up.stop();
    world.outgate("pkg pin --from box").exits(0);

    world.registry.forget();
    world.registry.published = None;
    world.registry.add_crate(json!({ "name": "tidy", "vers": "1.5.0" }), b"undated");
    world.set_policy(&recording(""));
    assert!(
        Up::start(world.command("up --json --sandbox other")).package(LISTINGS[0]).text().contains("1.5.0")
    );
    world.set_policy(&format!("[packages]\nlockfiles = ['outgate-pins.toml']\n{REGISTRIES}"));
    let up = Up::start(world.command("up --json --sandbox replay --offline"));
    assert_eq!(listings.map(|path| up.package(path).text()), shown);
}

#[test]
fn a_name_has_one_spelling_and_a_refused_listing_names_no_version() {
    let world = stocked();
    let up = world.up(&recording(""));
    assert_eq!(verdict(&up.package("/cargo/crates/TiDy/1.0.0/download")), "package-not-found");
    assert!(!format!("{:?}", world.registry.origin.requests()).contains("TiDy"));
    up.stop();
    let refused = world.up(&recording("published_before = 2019-01-01")).package(LISTINGS[2]);
    assert!(refused.reason() == "published-too-late" && !refused.text().contains(".0.0"), "{refused:?}");
}

#[test]
fn a_version_that_npm_resolved_but_did_not_download_is_listed_in_the_replay() {
    let world = stocked();
    let up = world.up(&recording(""));
    let shown = up.package(LISTINGS[2]).text();
    assert_eq!(verdict(&up.package(FILES[2].0)), "served");
    up.stop();
    world.outgate("pkg pin --from box").exits(0);
    let up =
        world.up(&format!("[packages]\nlockfiles = ['outgate-pins.toml']\noffline = true\n{REGISTRIES}"));
    assert!(shown.contains("2.0.0") && up.package(LISTINGS[2]).text() == shown);
    assert_eq!(verdict(&up.package(&FILES[2].0.replace("1.0.0", "2.0.0"))), "package-not-pinned");
}

#[test]
fn a_registry_that_withholds_a_made_up_name_has_had_no_outage() {
    const CREDENTIAL: &str =
        "[credentials.corp]\nfrom_file = 'token'\nheader = 'Authorization'\nformat = 'Bearer {}'\n";
    let world = stocked();
    world.write("token", "the-right-one");
    for (path, status) in [
        ("/index/ma/de/made-up", 401),
        ("/simple/made-up/", 403),
        ("/simple/tidy/", 403),
        ("/made-up", 403),
        ("/expired", 401),
    ] {
        world.registry.origin.serve(path, Reply::status(status));
    }
    for path in ["/made.test/up/@v/v1.0.0.info", "/debian/dists/made-up/InRelease"] {
        world.origin.serve(path, Reply::status(403));
    }
    let policy = tables("unpinned = 'record'").replace("npm.test/' }", "npm.test/', credential = 'corp' }");
    let others = "go = { url = 'https://a.ok.test/' }\napt = { url = 'http://ok.test/debian/' }";
    let up = world.up(&format!("{policy}{others}\n{CREDENTIAL}"));
    for (path, expected) in [
        ("/cargo/ma/de/made-up", "package-withheld"),
        ("/pypi/simple/made-up/", "package-withheld"),
        ("/npm/made-up", "package-withheld"),
        ("/npm/made-up/-/made-up-1.0.0.tgz", "package-withheld"),
        ("/go/made.test/up/@v/v1.0.0.info", "package-withheld"),
        ("/apt/dists/made-up/InRelease", "package-withheld"),
        // The registry turns down the policy's credential, or a name that the operator pinned.
        ("/npm/expired", "upstream-failed"),
        ("/pypi/simple/tidy/", "upstream-failed"),
    ] {
        let refused = up.package(path);
        assert_eq!((refused.status, refused.reason()), (502, expected), "{path}");
    }
    let counts = world.close("box")["counts"].take();
    assert_eq!((&counts["client_errors"], &counts["upstream_failures"]), (&json!(6), &json!(2)));
}
