//! The store: going offline, sharing, retries, ranges, its cap and `pkg purge`.

use super::*;

#[test]
fn offline_it_serves_the_store_and_can_not_dial() {
    let world = stocked();
    world.set_policy(&tables("unpinned = 'record'"));
    world.outgate("pkg stage").exits(0);
    world.outgate("pkg purge cargo:tidy").exits(0);
    let connections = world.registry.origin.connections();

    let up = Up::start(world.command("up --json --sandbox box --offline"));
    assert_eq!(FILES.map(|(path, ..)| verdict(&up.package(path))), ["offline", "served", "served"]);
    assert_eq!(
        ["/npm/@scope%2ftidy", "/npm/other"].map(|path| verdict(&up.package(path))),
        ["served", "package-not-pinned"]
    );
    assert_eq!(world.registry.origin.connections(), connections);
    let started = world.events("control").into_iter().find(|event| event["target"] == PKG).unwrap();
    assert_eq!(started["detail"]["confinement"]["dials"], false);
}

fn scripted_npm(world: &mut World) -> (Script, String) {
    (scripted(world), tables("").replace("https://npm.test/", "http://raw.test/"))
}

#[test]
fn sandboxes_in_different_processes_share_one_fetch() {
    let mut world = stocked();
    let (script, tables) = scripted_npm(&mut world);
    let first = world.up(&tables);
    let second = Up::start(world.command("up --json --sandbox second"));
    std::thread::scope(|scope| {
        let one = scope.spawn(|| second.package(FILES[2].0).text());
        let mut origin = script.accept();
        origin.head();
        let other = scope.spawn(|| first.package(FILES[2].0).text());
        world.event(PKG, "pinned");
        origin.send(format!("HTTP/1.1 200 OK\r\nContent-Length: 13\r\n\r\n{}", FILES[2].2));
        assert_eq!([one.join().unwrap(), other.join().unwrap()], [FILES[2].2; 2]);
    });
    assert_eq!(world.event(PKG, "served")["detail"]["from"], "store");
}

#[test]
fn a_body_that_breaks_off_is_fetched_again() {
    let mut world = stocked();
    let (script, tables) = scripted_npm(&mut world);
    let up = world.up(&tables);
    std::thread::scope(|scope| {
        let client = scope.spawn(|| up.package(FILES[2].0).text());
        for body in ["tarball", FILES[2].2] {
            let mut origin = script.accept();
            origin.head();
            assert_eq!(world.stored("store/sha256").len(), 0);
            origin.send(format!("HTTP/1.1 200 OK\r\nContent-Length: 13\r\n\r\n{body}"));
        }
        assert_eq!(client.join().unwrap(), FILES[2].2);
    });
}

#[test]
fn a_short_retry_after_is_waited_out_and_a_long_one_rests_the_whole_host() {
    let world = stocked();
    let registry = &world.registry.origin;
    let up = world.up(&tables(""));
    registry.serve_once(FILES[2].1, Reply::status(429).with("retry-after", "1"));
    assert_eq!((verdict(&up.package(FILES[2].0)).as_str(), fetches_of(&world, FILES[2].1)), ("served", 2));

    registry.serve_once(FILES[0].1, Reply::status(503).with("retry-after", "Fri, 01 Jan 2100 00:00:00 GMT"));
    for path in [FILES[0].0, "/cargo/ti/dy/tidy"] {
        assert!(up.package(path).phrase.contains("is not to be asked for another"), "{path}");
    }
    assert_eq!([fetches_of(&world, FILES[0].1), fetches_of(&world, "/index/ti/dy/tidy")], [1, 0]);
}

#[test]
fn a_range_is_cut_from_the_verified_file() {
    let world = stocked();
    let up = world.up(&tables(""));
    for (headers, status, range, body) in [
        ("Range: bytes=0-4", 206, Some("bytes 0-4/11"), "wheel"),
        ("Range: bytes=6-", 206, Some("bytes 6-10/11"), "1.0.0"),
        ("Range: bytes=-3", 206, Some("bytes 8-10/11"), "0.0"),
        ("Range: bytes=6-18446744073709551615", 206, Some("bytes 6-10/11"), "1.0.0"),
        ("Range: bytes=11-", 416, Some("bytes */11"), ""),
        ("Range: bytes=4-1", 200, None, FILES[1].2),
        ("Range: bytes=0-1,3-4", 200, None, FILES[1].2),
        ("Range: bytes=0-4\r\nIf-Range: \"other\"", 200, None, FILES[1].2),
    ] {
        let response =
            up.raw("packages", format!("GET {} HTTP/1.1\r\nHost: x\r\n{headers}\r\n\r\n", FILES[1].0));
        assert_eq!(
            (response.status, response.header("content-range"), response.text().as_str()),
            (status, range, body),
            "{headers}"
        );
    }
    assert!(world.registry.origin.requests().iter().all(|request| !request.headers.contains_key("range")));
}

fn single_files(world: &World, files: &[(&str, Vec<u8>)]) -> String {
    let entry = |(name, bytes): &(&str, Vec<u8>)| {
        world.origin.serve(&format!("/{name}"), Reply::ok(bytes.clone()));
        format!("[[packages.files]]\nurl = 'http://ok.test/{name}'\nhash = 'sha256:{}'\n", sha256_hex(bytes))
    };
    files.iter().map(entry).collect()
}

#[test]
fn a_full_store_evicts_what_was_used_longest_ago() {
    let world = World::new();
    let files = [("a", 40_000), ("b", 40_001), ("c", 40_002), ("huge", 200_000)]
        .map(|(name, size)| (name, vec![0; size]));
    let tables = format!("[packages]\nmax_store = 100000\n{}", single_files(&world, &files));
    let get = |name: &str| {
        let up = world.up(&tables);
        let verdict = verdict(&up.package(&format!("/files/{name}")));
        up.stop();
        verdict
    };
    assert_eq!(
        ["a", "b", "a", "c", "huge"].map(get),
        ["served", "served", "served", "served", "package-too-large"]
    );
    let stored = world.stored("store/sha256");
    assert_eq!(
        files.each_ref().map(|(_, bytes)| stored.contains(&sha256_hex(bytes))),
        [true, false, true, false]
    );
    assert_eq!(get("b"), "served");
    world.set_policy(&format!("[packages]\nmax_store = 100000\n{}", single_files(&world, &files[..3])));
    world.outgate("pkg stage").exits(1).says("had to make room").says("raise packages.max_store");
}

#[test]
fn memory_does_not_grow_with_a_files_size() {
    const SIZE: usize = 192 << 20;
    let world = World::new();
    let up = world.up(&single_files(&world, &[("small", vec![7; 1 << 20]), ("big", vec![7; SIZE])]));
    let peak_kib = || -> usize {
        let status = fs::read_to_string(format!("/proc/{}/status", up.pid(PKG))).unwrap();
        status.split("VmHWM:").nth(1).unwrap().split_whitespace().next().unwrap().parse().unwrap()
    };
    // The peak includes the binary's own pages, most of which the first download brings in.
    assert_eq!(up.package("/files/small").body.len(), 1 << 20);
    let before = peak_kib();
    assert_eq!(up.package("/files/big").body.len(), SIZE);
    assert!(peak_kib().saturating_sub(before) << 10 < SIZE / 12, "from {before} to {} KiB", peak_kib());
}

#[test]
fn purge_takes_a_package_a_hash_or_everything() {
    let world = stocked();
    let up = world.up(&tables(""));
    world.outgate("pkg stage").exits(0);
    world.outgate("pkg purge npm:@scope/tidy@2.0.0").exits(1).says("removed 0 files");
    world.outgate("pkg purge sha256:12").exits(2).says("not a whole hash");
    assert_eq!(world.outgate("pkg purge npm:@scope/*").exits(0).out, "pkg:npm/%40scope/tidy@1.0.0\n");
    let by_hash = world
        .outgate(&format!("pkg purge --json sha256:{}", sha256_hex(FILES[0].2.as_bytes())))
        .exits(0)
        .rows();
    assert_eq!(by_hash[0]["package"], "pkg:cargo/tidy@1.0.0");
    assert_eq!(world.stored("store/sha256"), [sha256_hex(FILES[1].2.as_bytes())]);

    assert_eq!(up.package(FILES[1].0).text(), FILES[1].2);
    world.outgate("pkg purge --all").exits(0);
    assert_eq!(world.stored("store"), ["FORMAT", "usage"]);
    assert_eq!((up.package(FILES[1].0).text().as_str(), fetches_of(&world, FILES[1].1)), (FILES[1].2, 2));
}

#[test]
fn a_staged_pin_outlasts_a_withdrawn_sibling_and_a_rebuilt_namesake() {
    let mut world = stocked();
    world.write(
        "requirements.txt",
        format!("{}\ntidy==0.9 --hash=sha256:{}", world.read("requirements.txt"), "a".repeat(64)),
    );
    world.set_policy(&tables(""));
    world.outgate("pkg stage").exits(1).says("3 files staged");

    world.registry.forget();
    world.registry.add_python_file("tidy", WHEEL, b"rebuilt");
    world.write("requirements-new.txt", format!("tidy==1.0 --hash=sha256:{}", sha256_hex(b"rebuilt")));
    let up = world.up(&tables("").replace("requirements.txt", "requirements-new.txt"));
    assert_eq!(up.package(FILES[1].0).text(), "rebuilt");
    up.stop();

    let up = world.up(&tables("offline = true"));
    assert_eq!(
        (up.package("/pypi/simple/tidy/").status, up.package(FILES[1].0).text().as_str()),
        (200, FILES[1].2)
    );
}
