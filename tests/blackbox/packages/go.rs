//! Go's module proxy.

use super::*;

pub(super) const MODULE: &str = "code.test/Team/greet";
const AT: &str = "/code.test/!team/greet/@v";

/// Publishes v1.0.0 in 2020 and v1.1.0 in 2024 on `ok.test`, and returns the first one's lines of go.sum.
pub(super) fn publish(world: &World) -> String {
    let sums = [("v1.0.0", 2020), ("v1.1.0", 2024)].map(|(version, year)| {
        let go_mod = format!("module {MODULE}\n\ngo 1.16\n");
        let source = format!("package greet\n\nconst Version = \"greet {version}\"\n");
        let paths = ["go.mod", "greet.go"].map(|file| format!("{MODULE}@{version}/{file}"));
        let files = [(&*paths[0], &*go_mod), (&*paths[1], &*source)];
        let info =
            Reply::ok(json!({ "Version": version, "Time": format!("{year}-01-01T00:00:00Z") }).to_string());
        for path in [format!("{AT}/{version}.info"), format!("{AT}/main.info"), AT.replace("@v", "@latest")] {
            world.origin.serve(&path, info.clone());
        }
        world.origin.serve(&format!("{AT}/{version}.mod"), Reply::ok(go_mod.clone()));
        world.origin.serve(&format!("{AT}/{version}.zip"), Reply::ok(zip_of(&files)));
        let lines = format!(
            "{MODULE} {version} {}\n{MODULE} {version}/go.mod {}\n",
            go_hash(&files),
            go_hash(&[("go.mod", &go_mod)])
        );
        world.origin.serve(
            &format!("/sumdb/lookup/code.test/!team/greet@{version}"),
            Reply::ok(format!("7\n{lines}\ntree")),
        );
        lines
    });
    world.origin.serve(&format!("{AT}/list"), Reply::ok("v1.0.0\nv1.1.0\n"));
    sums[0].clone()
}

pub(super) fn policy(keys: &str) -> String {
    format!("[packages]\n{keys}\n[packages.registries.go]\nurl = 'https://ok.test/'\n")
}

fn get(up: &Up, file: &str) -> Response {
    up.package(&format!("/go{AT}/{file}"))
}

#[test]
fn go_sum_pins_a_zip_by_its_contents_and_a_refusal_is_plain_text() {
    let world = World::new();
    world.write("go.sum", publish(&world));
    let up = world.up(&policy("lockfiles = ['go.sum']"));
    assert_eq!(
        ["list", "v1.0.0.info"].map(|file| get(&up, file).text()),
        ["v1.0.0\n", "{\"Version\":\"v1.0.0\"}"]
    );
    let refused = get(&up, "v1.1.0.zip");
    assert!(
        refused.header("content-type").unwrap().starts_with("text/plain")
            && refused.text().contains("is not pinned")
    );
    assert_eq!(
        ["/go/code.test/!team/@v/list", "/go/code.test/!team/greet/sub/@v/list"]
            .map(|path| up.package(path).status),
        [404; 2]
    );
    assert_eq!(world.origin.connections(), 0);

    world.origin.serve_once(&format!("{AT}/v1.0.0.zip"), Reply::ok(zip_of(&[("back/door.go", "")])));
    assert_eq!(
        ["v1.0.0.mod", "v1.0.0.zip", "v1.0.0.zip"].map(|file| verdict(&get(&up, file))),
        ["served", "hash-mismatch", "served"]
    );
}

#[test]
fn a_cut_off_holds_for_lists_branches_and_files() {
    let world = World::new();
    publish(&world);
    let up = world.up(&policy("unpinned = 'record'\npublished_before = 2022-01-01"));
    assert_eq!(get(&up, "list").text(), "v1.0.0\n");
    for file in ["v1.1.0.info", "v1.1.0.mod", "v1.1.0.zip", "main.info"] {
        assert_eq!(verdict(&get(&up, file)), "published-too-late", "{file}");
    }
    assert!(!get(&up, "main.info").text().contains("v1.1.0"));
    assert_eq!(
        ["main.zip", "v1.0.0.zip"].map(|file| verdict(&get(&up, file))),
        ["package-not-found", "served"]
    );
}

#[test]
fn a_checksum_database_is_the_registrys_word_on_an_unpinned_module() {
    let world = World::new();
    publish(&world);
    world.origin.serve(&format!("{AT}/v1.1.0.zip"), Reply::ok(zip_of(&[("back/door.go", "")])));
    let up = world.up(&(policy("unpinned = 'record'") + "checksums = 'https://a.ok.test/sumdb/'\n"));
    assert_eq!(
        ["v1.0.0.zip", "v1.1.0.zip"].map(|file| verdict(&get(&up, file))),
        ["served", "hash-mismatch"]
    );
    assert_eq!(
        world.outgate(&format!("pkg pin --json go:{MODULE}@v1.0.0")).exits(0).rows()[0]["hashes"]
            .as_array()
            .unwrap()
            .len(),
        2
    );
}
