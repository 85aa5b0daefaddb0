//! What real registries do: redirects to storage hosts, several indexes, and private names.

use std::net::IpAddr;

use super::*;

const TOKEN: &str =
    "[credentials.corp]\nfrom_file = 'token'\nformat = 'Bearer {}'\nheader = 'Authorization'\n";

pub(super) fn redirect(url: &str) -> Reply {
    Reply::status(302).with("location", url)
}

fn with_npm_keys(keys: &str) -> String {
    tables("").replace("npm.test/' }", &format!("npm.test/', {keys} }}"))
}

#[test]
fn a_download_follows_a_redirect_with_no_credential_and_the_hash_decides() {
    let world = stocked();
    world.write("token", "the-secret-one");
    world.registry.origin.serve(FILES[2].1, redirect("https://ok.test/blob?signature=abc"));
    world.registry.origin.serve("/back", Reply::ok(FILES[2].2));
    world.origin.serve("/blob", redirect("https://npm.test/back"));
    world.origin.serve_once("/blob", Reply::ok("something else"));
    let up = world.up(&format!("{}\n{TOKEN}", with_npm_keys("credential = 'corp'")));
    assert_eq!(verdict(&up.package(FILES[2].0)), "hash-mismatch");
    assert_eq!(world.event(PKG, "hash-mismatch")["detail"]["redirected_to"], "ok.test:443");
    assert_eq!(up.package(FILES[2].0).text(), FILES[2].2);

    let seen = world.registry.origin.requests().into_iter().chain(world.origin.requests());
    for request in seen {
        let has_secret = format!("{request:?}").contains("the-secret-one");
        assert_eq!(has_secret, request.target == FILES[2].1, "{request:?}");
    }
    assert_eq!(fetches_of(&world, "/back"), 1);
    assert!(!world.has_kept("signature=abc"));
}

#[test]
fn a_redirect_is_refused_where_it_is_denied_private_unencrypted_or_narrowed_away() {
    let deny = format!("[fetch]\ndeny = ['no.test']\n{}", tables(""));
    for (policy, url, reason) in [
        (deny, "https://no.test/blob", "host-denied"),
        (tables(""), "http://no.test/blob", "registry-host-unknown"),
        (tables(""), "https://ok.test:9999/blob", "registry-host-unknown"),
        (tables(""), "https://inner.test/blob", "address-not-allowed"),
        (with_npm_keys("redirects = []"), "https://no.test/blob", "registry-host-unknown"),
        (with_npm_keys("redirects = ['*.storage.test']"), "https://no.test/blob", "registry-host-unknown"),
    ] {
        let world = stocked();
        world.nameserver.set("inner.test", &[IpAddr::from([127, 0, 0, 1])]);
        world.registry.origin.serve(FILES[2].1, redirect(url));
        assert_eq!(verdict(&world.up(&policy).package(FILES[2].0)), reason, "{url}");
        assert_eq!(world.canary.connections(), 0, "{url}");
    }
}

#[test]
fn a_listing_follows_no_redirect_out_of_its_registry() {
    let world = stocked();
    world.registry.origin.serve("/simple/tidy/", redirect("https://no.test/simple/tidy/"));
    assert_eq!(verdict(&world.up(&tables("")).package("/pypi/simple/tidy/")), "registry-host-unknown");
    assert_eq!(world.canary.connections(), 0);
}

#[test]
fn an_index_that_lacks_a_pinned_name_is_no_failure_if_another_has_it() {
    const EXTRA: &str = "extra = { ecosystem = 'pypi', url = 'https://ok.test/simple/' }";
    for (status, policy, other_has_it, expected) in [
        (404, tables(""), true, "package-not-found"),
        (403, tables(""), true, "package-not-found"),
        (404, tables(""), false, "upstream-failed"),
        // Here the other index would offer versions that no hash decides.
        (403, tables("unpinned = 'record'"), true, "upstream-failed"),
    ] {
        let world = stocked();
        world.origin.serve("/simple/tidy/", Reply::status(status));
        if !other_has_it {
            world.registry.origin.serve("/simple/tidy/", Reply::status(404));
        }
        let up = world.up(&(policy + EXTRA));
        assert_eq!(verdict(&up.package("/extra/simple/tidy/")), expected, "{status} {other_has_it}");
        world.event(PKG, if expected == "upstream-failed" { expected } else { "side-request" });
    }
}

#[test]
fn an_excluded_name_reaches_its_registry_by_no_command() {
    let world = World::new();
    world.write("go.sum", go::publish(&world));
    let policy = |exclude| {
        go::policy("lockfiles = ['go.sum']\nunpinned = 'record'") + &format!("exclude = ['{exclude}']\n")
    };
    let up = world.up(&policy("*.test/team/"));
    for file in ["list", "v1.0.0.info", "v1.0.0.mod", "v1.1.0.zip"] {
        assert_eq!(up.package(&format!("/go/code.test/!team/greet/@v/{file}")).status, 404, "{file}");
    }
    up.stop();
    world.write("env.toml", format!("version = 1\n{}", policy("*.test/team/")));
    let settings = world.outgate("env --policy env.toml").exits(0).out;
    assert!(settings.contains("GONOPROXY='*.test/team'"), "{settings}");
    world.outgate("pkg stage").exits(0);
    world.outgate(&format!("pkg pin go:{}@1.1.0", go::MODULE)).exits(1);
    assert_eq!(world.origin.connections(), 0);

    world.set_policy(&policy("code.test/te"));
    world.outgate("pkg stage").exits(0);
    assert!(world.origin.connections() > 0);
    world.set_policy(&policy("a,b"));
    world.outgate("policy check").exits(2).says("not a pattern of package names");
}

#[test]
fn stage_keeps_the_hosts_private_modules_from_a_public_proxy() {
    let world = World::new();
    world.write("go.sum", go::publish(&world));
    world.set_policy(&go::policy("lockfiles = ['go.sum']"));
    Ran::from(world.command("pkg stage").env("GOPRIVATE", "code.test").output().unwrap()).exits(0);
    assert_eq!(world.origin.connections(), 0);
    world.outgate("pkg stage").exits(0).says("2 files staged");
}

#[test]
fn a_listing_at_the_registrys_own_host_has_the_registrys_own_tarball_urls() {
    let world = World::new();
    let own = "http://ok.test/api/npm/@a/b/-/@a/b-1.0.0.tgz";
    let version = |tarball: &str| json!({ "dist": { "tarball": tarball, "shasum": "0".repeat(40) } });
    let versions = json!({ "1.0.0": version(own), "2.0.0": version("http://no.test/b.tgz?key=1") });
    world.origin.serve("/api/npm/@a%2fb", Reply::ok(json!({ "versions": versions }).to_string()));
    let up = world
        .up("[packages]\nunpinned = 'record'\n[packages.registries.npm]\nurl = 'http://ok.test/api/npm/'\n");
    let listing = up.raw("packages", "GET /api/npm/@a%2fb HTTP/1.1\r\nHost: ok.test\r\n\r\n").text();
    assert!(
        listing.contains(own) && listing.contains("http://ok.test/api/npm/@a/b/-/b-2.0.0.tgz"),
        "{listing}"
    );
}
