//! What the sandboxes of one broker share, and what they must not learn of each other by it.

use super::*;

const LISTING: &str = "/npm/large";

/// A listing of a few megabytes, which is confirmed to whoever has its entity tag.
fn publish_large(world: &World, latest: usize) {
    let manifest = |minor: usize| {
        let dist = json!({ "shasum": "0".repeat(40), "tarball": "https://npm.test/x.tgz" });
        (format!("1.{minor}.0"), json!({ "name": "large", "description": "x".repeat(20_000), "dist": dist }))
    };
    let listing = json!({ "versions": serde_json::Map::from_iter((0..=latest).map(manifest)) }).to_string();
    let tag = format!("\"{latest}\"");
    world.registry.origin.answer("/large", move |seen| match seen.headers.get("if-none-match") {
        Some(known) if *known == *tag => Reply::status(304),
        _ => Reply::ok(listing.clone()).with("etag", &tag),
    });
}

fn versions(response: &Response) -> usize {
    serde_json::from_str::<Value>(&response.text()).unwrap()["versions"].as_object().unwrap().len()
}

#[test]
fn a_listing_is_fetched_once_and_each_sandbox_gets_it_current_and_under_its_own_rules() {
    let world = World::new();
    publish_large(&world, 99);
    let strict = "[profiles.strict.packages]\nunpinned = 'record'\ndeny = ['npm:large@>=1.50.0']\n";
    let up = world.appliance(&(recording("") + strict));
    for (machine, words) in [(1, "a"), (2, "b"), (3, "c --profile strict"), (4, "d"), (5, "e --offline")] {
        world.open(machine, words);
    }
    assert_eq!(versions(&up.from(1).package(LISTING)), 100);
    assert_eq!(versions(&up.from(2).package(LISTING)), 100);
    assert_eq!(versions(&up.from(3).package(LISTING)), 50);
    assert_eq!(versions(&up.from(1).package(LISTING)), 100);
    let requests = world.registry.origin.requests();
    assert_eq!(requests.iter().filter(|seen| !seen.headers.contains_key("if-none-match")).count(), 1);
    assert_eq!(verdict(&up.from(5).package(LISTING)), "package-not-pinned");

    publish_large(&world, 100);
    assert_eq!(versions(&up.from(4).package(LISTING)), 101);
}

#[test]
fn one_sandboxs_failure_is_not_anothers() {
    let world = stocked();
    let closed = "[profiles.closed.packages]\nunpinned = 'record'\n[profiles.closed.fetch]\ndeny = ['files.python.test']\n";
    let up = world.appliance(&(recording("") + closed));
    world.open(1, "a --profile closed");
    world.open(2, "b");
    assert_eq!(verdict(&up.from(1).package(FILES[1].0)), "host-denied");
    assert_eq!(up.from(2).package(FILES[1].0).text(), FILES[1].2);
}

#[test]
fn sandboxes_with_nearly_equal_lockfiles_each_get_only_their_own_pins_through_restarts() {
    let mut world = stocked();
    for name in ["a", "b"] {
        let mut lockfile: Value = serde_json::from_str(&world.read("package-lock.json")).unwrap();
        let integrity = world.registry.add_npm(json!({ "name": name, "version": "1.0.0" }), name.as_bytes());
        lockfile["packages"][format!("node_modules/{name}")] =
            json!({ "version": "1.0.0", "integrity": integrity });
        world.write(&format!("{name}.json"), lockfile.to_string());
    }
    let mut up = world.appliance(&format!("[packages]\nlockfiles = ['Cargo.lock']\n{REGISTRIES}"));
    world.open(1, "a --lockfile a.json");
    world.open(2, "b --lockfile b.json");
    let check = |up: &Up| {
        for (machine, own, other) in [(1, "a", "b"), (2, "b", "a")] {
            let get = |path: &str| verdict(&up.from(machine).package(path));
            assert_eq!([get(FILES[0].0), get(FILES[2].0)], ["served", "served"]);
            assert_eq!(get(&format!("/npm/{own}/-/{own}-1.0.0.tgz")), "served");
            assert_eq!(get(&format!("/npm/{other}/-/{other}-1.0.0.tgz")), "package-not-pinned");
        }
    };
    check(&up);
    world.outgate("policy reload").exits(0);
    check(&up);
    up.crash(PKG);
    check(&up);
    assert_eq!(fetches_of(&world, FILES[2].1), 1);
}
