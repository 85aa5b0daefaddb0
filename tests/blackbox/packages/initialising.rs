//! What `init` finds in a project, with none of the host's package tools at hand.

use super::*;

fn init(world: &World, flags: &str) -> Ran {
    world.command(format!("init {flags}").trim()).env("PATH", "").output().unwrap().into()
}

/// Adds the tables that lead to the world's own servers to the policy that `init` wrote.
pub(super) fn add_routes(world: &World) {
    let written = world.read("outgate.toml");
    world.set_policy(&written.replace("version = 1\n", ""));
}

fn npm_lockfile(entry: Value) -> String {
    json!({ "lockfileVersion": 3, "packages": { "node_modules/lib": entry } }).to_string()
}

#[test]
fn it_takes_lockfiles_from_subfolders_and_names_those_that_it_leaves_out() {
    let world = stocked();
    for folder in ["web/app", "tests/fixture", "node_modules/a"] {
        world.write(&format!("{folder}/package-lock.json"), world.read("package-lock.json"));
    }
    world.write("api/Gemfile.lock", "GEM\n");
    world.write("ml/requirements.txt", "--extra-index-url https://wheels.test/cpu\ntorch\n");
    let ran = init(&world, "")
        .exits(0)
        .says("tests/fixture/package-lock.json; add those")
        .says("Bundler's lockfile");
    ran.says("https://wheels.test/cpu/").says("next: outgate pkg pin --state state");
    let policy = world.read("outgate.toml");
    assert!(
        policy.contains("\"web/app/package-lock.json\"")
            && !policy.contains("node_modules")
            && !policy.contains("tests/")
    );
}

#[test]
fn with_no_lockfile_the_next_step_is_a_recorded_run() {
    let world = World::new();
    world.write("package.json", "{}");
    world.write(".npmrc", "registry=https://npm.test/\n");
    init(&world, "")
        .exits(0)
        .says("next: outgate run --unpinned record")
        .says("then: outgate pkg pin --from last");
}

#[test]
fn a_mirror_is_kept_for_yarn_1s_lockfile_where_there_is_no_yarn() {
    let world = World::new();
    world.write(".npmrc", "registry=https://mirror.test/npm/\n");
    world.write(
        "yarn.lock",
        "a@1:\n  version \"1.0.0\"\n  resolved \"https://registry.yarn.test/a/-/a-1.0.0.tgz\"\n",
    );
    let registries = init(&world, "--json").exits(0).rows().remove(0)["registries"].take();
    assert_eq!(registries.as_array().unwrap().len(), 1, "{registries}");
    assert_eq!(
        [&registries[0]["url"], &registries[0]["aliases"][0]],
        ["https://mirror.test/npm/", "registry.yarn.test"]
    );
}

#[test]
fn pin_adds_the_package_manager_and_names_its_file_in_the_policy() {
    let mut world = World::new();
    world.registry.add_npm(json!({ "name": "pnpm", "version": "9.1.0" }), b"pnpm");
    world.write(".npmrc", format!("registry=http://{}/\n", world.registry.origin.address));
    world.write("package.json", json!({ "packageManager": "pnpm@9.1.0+sha512.abc" }).to_string());
    world.write("pnpm-lock.yaml", "lockfileVersion: '9.0'\n");
    init(&world, "--pin")
        .exits(0)
        .says("added outgate-pins.toml to packages.lockfiles")
        .says("next: outgate run");
    world.outgate("pkg list").exits(0).says("pnpm");
}

#[test]
fn a_git_dependency_gets_a_rule_to_fetch_only_its_repository_and_is_in_the_bill() {
    let world = World::new();
    let commit = "ab".repeat(20);
    let entry = |name: &str| {
        format!(
            "[[package]]\nname = '{name}'\nversion = '1.0.0'\nsource = 'git+https://ok.test/team/{name}.git?tag=v1#{commit}'\n"
        )
    };
    world.write("Cargo.lock", entry("lib") + &entry("unused"));
    init(&world, "").exits(0).says("git    https://ok.test/team/lib");
    add_routes(&world);
    let up = Up::start(world.command("up --json --sandbox box"));
    let post = |path: &str| up.fetch("POST", &format!("https://ok.test/team/{path}"), b"");
    assert_eq!(post("other.git/git-upload-pack").reason(), "repository-not-allowed");
    assert_eq!(post("lib.git/git-receive-pack").reason(), "push-not-allowed");
    assert_eq!(world.origin.connections(), 0);
    assert_eq!(post("lib.git/git-upload-pack").status, 404);
    up.stop();
    assert!(!world.read("up.log").contains("not pinned"));
    assert_eq!(world.events("control")[0]["detail"]["git_dependencies"][0]["commit"], commit);
    let bill = world.outgate("pkg sbom box --json").exits(0).rows().remove(0);
    let purl = format!("pkg:cargo/lib@1.0.0?vcs_url=git%2Bhttps:%2F%2Fok.test%2Fteam%2Flib%40{commit}");
    assert_eq!(
        Vec::from_iter(bill["components"].as_array().unwrap().iter().map(|component| &component["purl"])),
        [&purl]
    );
}

#[test]
fn a_hashed_entry_is_served_at_its_own_url_and_nothing_else_there_is() {
    for host in ["ok.test", "npm.test"] {
        let mut world = World::new();
        let integrity = world.registry.add_npm(json!({ "name": "lib", "version": "1.0.0" }), b"tarball");
        let origin = if host == "ok.test" { &world.origin } else { &world.registry.origin };
        origin.serve("/releases/v1/lib.tgz", Reply::ok("tarball"));
        origin.serve_once("/releases/v1/lib.tgz", Reply::ok("another"));
        let url = format!("https://{host}/releases/v1/lib.tgz");
        world.write(
            "package-lock.json",
            npm_lockfile(json!({ "version": "1.0.0", "resolved": url, "integrity": integrity })),
        );
        world.set_policy(&format!("[packages]\nlockfiles = ['package-lock.json']\n{REGISTRIES}"));
        world.outgate("pkg pin").exits(0).says(&format!("added {url} to packages.files"));

        let up = Up::start(world.command("up --json --sandbox box"));
        let get = || {
            if host == "npm.test" {
                return up.raw("packages", "GET /releases/v1/lib.tgz HTTP/1.1\r\nHost: npm.test:443\r\n\r\n");
            }
            let redirect = up.get(&url);
            up.package(
                redirect
                    .header("location")
                    .unwrap()
                    .strip_prefix("https://packages.outgate.internal")
                    .unwrap(),
            )
        };
        assert_eq!(verdict(&get()), "hash-mismatch");
        assert_eq!(get().text(), "tarball");
        assert_eq!(up.get(&url.replace("v1", "v2")).status, 403);
        assert_eq!(origin.requests().len(), 2);
    }
}

#[test]
fn a_projects_files_get_neither_the_hosts_variables_nor_a_download_from_an_address() {
    let world = World::new();
    world.write("package.json", "{}");
    world.write(".npmrc", "registry=https://no.test/${HOME}/\n@team:registry = \"https://npm.test/\"\n");
    for (folder, url) in [("a", "https://ok.test/gradle.zip"), ("b", "http://127.0.0.1:9/admin")] {
        let properties = format!("distributionUrl={url}\ndistributionSha256Sum={}\n", "ab".repeat(32));
        world.write(&format!("{folder}/gradle-wrapper.properties"), properties);
    }
    init(&world, "")
        .exits(0)
        .says("builds \"registry\" from a variable")
        .says("file   https://ok.test/gradle.zip")
        .says("http://127.0.0.1:9/admin is not https at a host name");
    let policy = world.read("outgate.toml");
    assert!(
        policy.contains("npm.test") && !policy.contains("no.test") && !policy.contains("127.0.0.1"),
        "{policy}"
    );
}
