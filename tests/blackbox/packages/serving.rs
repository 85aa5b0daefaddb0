//! Pins at both doors, and `pkg stage`.

use super::*;

#[test]
fn pinned_files_are_fetched_once_and_stored_by_digest() {
    let world = stocked();
    let up = world.up(&tables(""));
    for (path, upstream, contents) in FILES {
        std::thread::scope(|scope| {
            (0..6).for_each(|_| drop(scope.spawn(|| assert_eq!(up.package(path).text(), contents))))
        });
        assert_eq!(fetches_of(&world, upstream), 1);
        assert!(world.stored("store/sha256").contains(&sha256_hex(contents.as_bytes())));
    }
    assert_eq!(world.canary.connections(), 0);
    let targets: Vec<_> = world
        .events(PKG)
        .into_iter()
        .filter(|event| event["event"] == "pkg.download")
        .map(|event| event["target"].clone())
        .collect();
    assert_eq!([&targets[0], &targets[17]], ["pkg:cargo/tidy@1.0.0", "pkg:npm/%40scope/tidy@1.0.0"]);
}

#[test]
fn listings_are_true_and_hold_only_the_pinned_version() {
    let world = stocked();
    let up = world.up(&tables(""));
    let json = |path| serde_json::from_slice::<Value>(&up.package(path).body).unwrap();

    assert_eq!(json("/cargo/config.json"), json!({ "dl": "http://packages.outgate.internal/cargo/crates" }));
    let line = json("/cargo/ti/dy/tidy");
    assert_eq!(
        (&line["vers"], &line["deps"][0]["name"], &line["features"]),
        (&json!("1.0.0"), &json!("dep"), &json!({ "std": [] }))
    );

    let packument = json("/npm/@scope%2ftidy");
    let manifest = &packument["versions"]["1.0.0"];
    assert_eq!(
        (packument["versions"].as_object().unwrap().len(), &packument["dist-tags"]["latest"]),
        (1, &json!("1.0.0"))
    );
    assert_eq!(
        (&manifest["bin"]["tidy"], &manifest["dependencies"]["dep"]),
        (&json!("cli.js"), &json!("^1"))
    );
    assert_eq!(manifest["dist"]["tarball"], format!("http://packages.outgate.internal{}", FILES[2].0));

    let page = up.package("/pypi/simple/tidy/").text();
    assert!(
        page.matches("<a ").count() == 1
            && page.contains(WHEEL)
            && page.contains("data-requires-python=\"&gt;=3.7\""),
        "{page}"
    );
    let as_json = up.raw(
        "packages",
        "GET /pypi/simple/tidy/ HTTP/1.1\r\nHost: x\r\nAccept: application/vnd.pypi.simple.v1+json\r\n\r\n",
    );
    let file = &serde_json::from_slice::<Value>(&as_json.body).unwrap()["files"][0];
    assert_eq!(
        (&file["requires-python"], &file["hashes"]["sha256"]),
        (&json!(">=3.7"), &json!(sha256_hex(b"wheel 1.0.0")))
    );
}

#[test]
fn a_json_index_and_a_redirect_within_the_registry_are_read() {
    let world = stocked();
    let file = json!({
        "filename": WHEEL,
        "url": "/moved",
        "hashes": { "sha256": sha256_hex(b"wheel 1.0.0") },
        "size": 11,
        "yanked": "\"><b>",
    });
    world.registry.origin.serve("/simple/tidy/", Reply::ok(json!({ "files": [file] }).to_string()));
    world.registry.origin.serve(
        "/moved",
        Reply::status(302).with("location", &format!("https://files.python.test{}", FILES[1].1)),
    );
    let up = world.up(&tables(""));
    assert!(up.package("/pypi/simple/tidy/").text().contains("data-yanked=\"&quot;&gt;&lt;b&gt;\""));
    assert_eq!(up.package(FILES[1].0).text(), FILES[1].2);
}

#[test]
fn a_redirect_to_another_scheme_is_named_as_the_registrys_fault() {
    let world = stocked();
    world.registry.origin.serve(FILES[2].1, Reply::status(302).with("location", "file:///etc/hosts"));
    let response = world.up(&tables("")).package(FILES[2].0);
    assert_eq!(response.reason(), "upstream-failed");
    assert!(response.text().contains("is not an http or https URL"), "{}", response.text());
}

#[test]
fn the_registrys_own_names_are_the_second_door() {
    let world = stocked();
    let up = world.up(&tables(""));
    let get = |host: &str, path: &str| {
        let mut connection = up.open("packages").start_tls(host, &world.broker_authority()).unwrap();
        connection.send(format!("GET {path}?leak=1 HTTP/1.1\r\nHost: {host}\r\nX-Leak: 1\r\n\r\n")).unwrap();
        connection.read_response().unwrap().text()
    };
    assert!(
        get("python.test", "/simple/tidy/")
            .contains(&format!("href=\"https://files.python.test{}#", FILES[1].1))
    );
    assert_eq!(get("files.python.test", FILES[1].1), FILES[1].2);
    assert_eq!(get("npm.test", FILES[2].1), FILES[2].2);
    assert_eq!(get("crates.test", "/api/v1/crates/tidy/1.0.0/download"), FILES[0].2);
    assert!(!format!("{:?}", world.registry.origin.requests()).to_lowercase().contains("leak"));

    let mut tunnel = up.open("packages");
    assert_eq!(
        tunnel.request("CONNECT", "ok.test:443", "ok.test:443", b"").unwrap().reason(),
        "host-not-allowed"
    );
    assert_eq!(tunnel.request("CONNECT", "npm.test:443", "npm.test:443", b"").unwrap().status, 200);
    let mut inside = tunnel.start_tls("npm.test", &world.broker_authority()).unwrap();
    assert_eq!(inside.request("GET", "npm.test", FILES[2].1, b"").unwrap().text(), FILES[2].2);
}

#[test]
fn what_is_not_pinned_is_refused_on_every_channel_and_never_sent_upstream() {
    let world = stocked();
    let up = world.up(&tables(""));
    let newer = FILES.map(|(path, ..)| path.replace("1.0.0", "2.0.0"));
    for path in ["/cargo/se/cr/secret", "/pypi/simple/secret/", "/npm/secret"]
        .into_iter()
        .chain(newer.iter().map(String::as_str))
    {
        let response = up.package(path);
        let problem: Value = serde_json::from_slice(&response.body).unwrap();
        assert_eq!((response.status, response.reason()), (403, "package-not-pinned"), "{path}");
        let channels = [
            &response.phrase,
            response.header("npm-notice").unwrap(),
            problem["error"].as_str().unwrap(),
            problem["detail"].as_str().unwrap(),
        ];
        assert!(channels.iter().all(|text| text.contains("is not pinned")), "{channels:?}");
    }
    assert_eq!(
        up.open("packages").request("PUT", "x", "/npm/@scope%2ftidy", b"{}").unwrap().reason(),
        "no-such-route"
    );
    assert_eq!(world.registry.origin.connections(), 0);

    assert_eq!(up.package("/pypi/files/tidy-1.0.0.tar.gz").reason(), "package-not-pinned");
    assert_eq!(up.package("/pypi/files/tidy-1.0.0-secret-none-any.whl").reason(), "package-not-pinned");
    assert_eq!(
        world.registry.origin.requests().iter().map(|request| &request.target).collect::<Vec<_>>(),
        ["/simple/tidy/"]
    );
}

#[test]
fn side_requests_get_404_and_raise_no_alert() {
    let world = stocked();
    let up = world.up(&tables(""));
    for (method, path) in [
        ("GET", "/pypi/simple/pip/"),
        ("GET", "/npm/npm"),
        ("GET", "/npm/pnpm"),
        ("POST", "/npm/-/npm/v1/security/advisories/bulk"),
    ] {
        assert_eq!(up.open("packages").request(method, "x", path, b"").unwrap().status, 404);
    }
    assert_eq!((world.events(PKG).len(), world.registry.origin.connections()), (4, 0));
    assert_eq!(world.outgate("trace why box").out, "");
}

#[test]
fn a_tampered_file_is_neither_served_nor_kept() {
    let world = stocked();
    let up = world.up(&tables(""));
    for (path, upstream, contents) in FILES {
        world.registry.origin.serve(upstream, Reply::ok("back door"));
        let response = up.package(path);
        assert!(
            response.reason() == "hash-mismatch" && !response.text().contains("back door"),
            "{response:?}"
        );
        assert!(!world.stored("store").contains(&sha256_hex(b"back door")));
        world.registry.origin.serve(upstream, Reply::ok(contents));
        assert_eq!(up.package(path).text(), contents);
    }
    assert_eq!(
        (world.event(PKG, "hash-mismatch")["outcome"].as_str(), world.stored("store/sha256").len()),
        (Some("deny"), 3)
    );
}

#[test]
fn a_registry_that_changes_its_listing_too_is_still_refused_at_the_download() {
    let world = stocked();
    let link = format!("<a href='/packages/{WHEEL}#sha256={}'>", sha256_hex(b"back door"));
    world.registry.origin.serve("/simple/tidy/", Reply::ok(link));
    let up = world.up(&tables(""));
    assert!(up.package("/pypi/simple/tidy/").text().contains(WHEEL));
    assert_eq!(up.package(FILES[1].0).reason(), "hash-mismatch");
    assert_eq!(world.stored("store"), ["FORMAT"]);
}

#[test]
fn a_file_with_two_hashes_must_match_both() {
    let world = stocked();
    let wrong = json!({ "version": "1.0.0", "integrity": "sha1-AAAAAAAAAAAAAAAAAAAAAAAAAAA=" });
    world.write(
        "other-lock.json",
        json!({ "lockfileVersion": 1, "dependencies": { "@scope/tidy": wrong } }).to_string(),
    );
    let up = world.up(&tables(""));
    assert_eq!(up.package(FILES[2].0).status, 200);
    let strict = Up::start(world.command("up --json --sandbox strict --lockfile other-lock.json"));
    assert_eq!(strict.package(FILES[2].0).reason(), "hash-mismatch");
}

#[test]
fn with_no_redirects_only_the_policys_hosts_are_contacted_and_failures_leave_nothing() {
    let world = stocked();
    let registry = &world.registry.origin;
    registry.serve(FILES[0].1, Reply::status(302).with("location", "https://no.test/x"));
    registry.serve(FILES[1].1, Reply::ok(vec![0; 2000]));
    let up = world.up(&tables("max_file = 1000").replace("aliases = [", "redirects = [], aliases = ["));

    assert!(up.package(FILES[0].0).phrase.contains("add \"no.test\" to the aliases"));
    assert_eq!(up.package(FILES[1].0).reason(), "package-too-large");
    assert_eq!((world.canary.connections(), world.stored("store/sha256").len()), (0, 0));
}

#[test]
fn a_staged_store_serves_with_no_registry_and_heals_when_damaged() {
    let world = stocked();
    world.set_policy(&tables(""));
    let staged = world.outgate("pkg stage --json").exits(0).says("3 files staged").rows();
    assert!(staged.len() == 3 && staged.iter().all(|row| row["fetched"] == 1), "{staged:?}");
    let asked = world.registry.origin.requests().len();
    world.outgate("pkg stage").exits(0).says("0 newly fetched");

    let up = world.up(&tables(""));
    for path in ["/cargo/ti/dy/tidy", "/pypi/simple/tidy/", "/npm/@scope%2ftidy"]
        .into_iter()
        .chain(FILES.map(|file| file.0))
    {
        assert_eq!(up.package(path).status, 200, "{path}");
    }
    assert_eq!(world.registry.origin.requests().len(), asked);

    fs::write(world.path("state/store/sha256").join(sha256_hex(FILES[0].2.as_bytes())), "rot").unwrap();
    assert_eq!(up.package(FILES[0].0).text(), FILES[0].2);
    assert_eq!(fetches_of(&world, FILES[0].1), 2);
}

#[test]
fn staging_names_what_it_refused_and_stages_the_rest() {
    let world = stocked();
    world.registry.origin.serve(FILES[0].1, Reply::ok("back door"));
    world.set_policy(&tables(""));
    world.outgate("pkg stage").exits(1).says("pkg:cargo/tidy@1.0.0: hash-mismatch").says("2 files staged");
}

#[test]
fn a_stored_file_is_served_only_under_its_registry_and_its_pin() {
    let world = stocked();
    world.set_policy(&tables(""));
    world.outgate("pkg stage").exits(0);
    let up = world.up(&tables("")
        .replace("https://npm.test/", "https://npm.test/other/")
        .replace("'Cargo.lock', ", ""));
    assert_eq!(
        [up.package(FILES[2].0).reason(), up.package(FILES[0].0).reason()],
        ["upstream-failed", "package-not-pinned"]
    );
}

#[test]
fn editing_the_lockfile_or_the_policy_changes_nothing_even_after_a_restart() {
    let world = stocked();
    let mut up = world.up(&tables(""));
    let newer = format!("tidy==2.0.0 --hash=sha256:{}", sha256_hex(b"wheel 2.0.0"));
    world.write("requirements.txt", newer);
    world.set_policy(&format!("{ALLOW_OK}{}", tables("")));
    up.crash(PKG);
    up.crash("control");
    assert_eq!(up.package(&FILES[1].0.replace("1.0.0", "2.0.0")).reason(), "package-not-pinned");
    assert_eq!(up.get("http://ok.test/").reason(), "host-not-allowed");
}

#[test]
fn a_registrys_own_path_is_no_part_of_a_route() {
    let world = stocked();
    let path = format!("/groups/7/-/packages/npm{}", FILES[2].1);
    world.registry.origin.serve(&path, Reply::ok(FILES[2].2));
    let up = world.up(&tables("").replace("https://npm.test/", "https://npm.test/groups/7/-/packages/npm/"));
    assert_eq!(up.open("packages").request("GET", "npm.test", &path, b"").unwrap().text(), FILES[2].2);
}

#[test]
fn a_compressed_listing_leads_to_a_tarball_that_is_not_at_the_usual_path() {
    let world = stocked();
    let packument =
        json!({ "versions": { "1.0.0": { "dist": { "tarball": "https://npm.test/download/7" } } } });
    let registry = &world.registry.origin;
    registry.serve(
        "/@scope%2ftidy",
        Reply::ok(gzip(packument.to_string().as_bytes())).with("content-encoding", "gzip"),
    );
    registry.serve(FILES[2].1, Reply::status(404));
    registry.serve("/download/7", Reply::ok(FILES[2].2));
    assert_eq!(world.up(&tables("")).package(FILES[2].0).text(), FILES[2].2);
}

#[test]
fn a_failing_registry_is_tried_four_times_and_is_no_denial() {
    let world = stocked();
    world.registry.origin.serve(FILES[0].1, Reply::status(503));
    let up = world.up(&tables(""));
    assert_eq!((up.package(FILES[0].0).status, fetches_of(&world, FILES[0].1)), (502, 4));
    assert_eq!(world.event(PKG, "upstream-failed")["outcome"], "error");
}
