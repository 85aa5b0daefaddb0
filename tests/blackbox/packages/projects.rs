//! Projects as people have them, for which `init`, the pinning that it names and `run` are all it takes.

use std::io::Write;
use std::process::{Command, Stdio};

use super::clients::{outgate, run, user};
use super::initialising::add_routes;
use super::more_clients::publish_tarballs;
use super::*;

/// Does what `init --pin` does, with the routes to the world's servers added between its two steps.
fn init_and_pin(world: &World, user: &User<'_>) {
    outgate(user, "init --force").exits(0).says("next: outgate pkg pin");
    add_routes(world);
    outgate(user, "pkg pin").exits(0);
}

/// Has a client write its lockfile, in a sandbox whose work is then accepted.
fn lock(world: &World, user: &User<'_>, script: &str) {
    world.set_policy(REGISTRIES);
    run(user, "lock --unpinned record --home fresh", script).exits(0);
    outgate(user, "pkg accept").exits(0);
}

#[test]
#[ignore = "needs namespaces, tests/install-clients and tests/fetch-packages"]
fn a_packaged_uv_project() {
    let mut world = World::new();
    for path in ["python", "backend"].into_iter().flat_map(|folder| entries(downloaded(folder))) {
        let file = path.file_name().unwrap().to_str().unwrap();
        let project = file.split('-').next().unwrap().replace('_', "-").to_lowercase();
        world.registry.add_python_file(&project, file, &fs::read(&path).unwrap());
    }
    let user = user(&world);
    world.write(
        "../home/.config/uv/uv.toml",
        "[[index]]\nurl = 'https://python.test/simple'\ndefault = true\n",
    );
    let project = "[project]\nname = 'app'\nversion = '1'\nrequires-python = '>=3.11'\ndependencies = ['requests']\n\
                   [build-system]\nrequires = ['hatchling']\nbuild-backend = 'hatchling.build'\n";
    world.write("pyproject.toml", project);
    world.write("src/app/__init__.py", "import requests; print('it works')");
    lock(&world, &user, "uv lock");
    init_and_pin(&world, &user);
    run(&user, "box --fail-on-refusal", "uv run --locked python -c 'import app'").exits(0).says("it works");
}

#[test]
#[ignore = "needs namespaces, tests/install-clients and tests/fetch-packages"]
fn pnpm_and_yarn_4_projects_that_name_their_package_manager() {
    for (manager, install) in [
        ("pnpm@9.15.9", "corepack pnpm install; corepack pnpm --version; node"),
        ("yarn@4.9.2", "corepack yarn install; corepack yarn --version; corepack yarn node"),
    ] {
        let mut world = World::new();
        publish_tarballs(&mut world, "npm-more");
        publish_tarballs(&mut world, "managers");
        let mut user = user(&world);
        // Under corepack, the host has no yarn that could be asked for its registry.
        let tools = user.elsewhere.path().join("bin");
        fs::create_dir(&tools).unwrap();
        std::os::unix::fs::symlink(format!("{TOOLS}/bin/corepack"), tools.join("corepack")).unwrap();
        user.path = format!("{}:/usr/local/bin:/usr/bin:/bin", tools.display());
        world.write("../home/.npmrc", "registry=https://npm.test/\n");
        let manifest = json!({ "name": "app", "packageManager": manager, "dependencies": { "debug": "^4" } });
        world.write("package.json", manifest.to_string());
        let script = format!(
            "rm -rf node_modules .yarn .pnp.* .pnpm-store; {install} -p 'require(\"debug\").humanize && \"it works\"'"
        );
        lock(&world, &user, &format!("export YARN_NPM_REGISTRY_SERVER=https://npm.test; {script}"));
        init_and_pin(&world, &user);
        run(&user, "box --fail-on-refusal", &script)
            .exits(0)
            .says("it works")
            .says(manager.split('@').nth(1).unwrap());
    }
}

#[test]
#[ignore = "needs namespaces, git and cargo"]
fn a_rust_project_with_a_git_dependency() {
    let world = World::new();
    world.write("../lib/Cargo.toml", "[package]\nname = 'lib'\nversion = '1.0.0'\n");
    world.write("../lib/src/lib.rs", "pub const TEXT: &str = \"it works\";");
    let repository = world.root().join("lib");
    shell(
        &repository,
        "git init -q; git add .; git -c user.name=a -c user.email=a@ok.test commit -qm first; git rev-parse HEAD > ../commit",
    );
    let upload_pack = move |flags: &[&str], input: &[u8]| {
        let mut git = Command::new("git");
        git.args(["-c", "safe.directory=*", "upload-pack", "--stateless-rpc"]).args(flags).arg(&repository);
        let mut child = git.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        child.stdin.take().unwrap().write_all(input).unwrap();
        child.wait_with_output().unwrap().stdout
    };
    let refs =
        [b"001e# service=git-upload-pack\n0000".to_vec(), upload_pack(&["--advertise-refs"], b"")].concat();
    let typed = |body: Vec<u8>, kind: &str| {
        Reply::ok(body).with("content-type", &format!("application/x-git-upload-pack-{kind}"))
    };
    world.origin.serve("/team/lib/info/refs", typed(refs, "advertisement"));
    world
        .origin
        .answer("/team/lib/git-upload-pack", move |seen| typed(upload_pack(&[], &seen.body), "result"));

    let commit = world.read("../commit").trim().to_owned();
    world.write("Cargo.toml", "[package]\nname = 'app'\nversion = '1.0.0'\nedition = '2021'\n[dependencies]\nlib = { git = 'https://ok.test/team/lib' }\n");
    world.write("src/main.rs", "fn main() { println!(\"{}\", lib::TEXT) }");
    let source = format!("git+https://ok.test/team/lib#{commit}");
    let packages = format!(
        "[[package]]\nname = 'app'\nversion = '1.0.0'\ndependencies = ['lib']\n[[package]]\nname = 'lib'\nversion = '1.0.0'\nsource = '{source}'\n"
    );
    world.write("Cargo.lock", format!("version = 4\n{packages}"));
    let mut user = User::ordinary(&world);
    let _rust = user.lend_rust();
    outgate(&user, "init --pin").exits(0).says("next: outgate run --state state -- COMMAND");
    add_routes(&world);
    run(&user, "box --fail-on-refusal", "cargo run --locked").exits(0).says("it works");
    outgate(&user, "pkg sbom box").exits(0).says(&commit);
}

#[test]
#[ignore = "needs namespaces and tests/install-clients"]
fn a_go_module_that_needs_a_newer_toolchain() {
    let world = World::new();
    let processor = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
    for release in ["1.98.0", "1.99.0"] {
        let version = format!("v0.0.1-go{release}.linux-{processor}");
        let paths = ["bin/go", "pkg/tool/x", "lib/x", "bin/gofmt"]
            .map(|file| format!("golang.org/toolchain@{version}/{file}"));
        let zip = zip_of(&[
            (&paths[0], &format!("#!/bin/sh\necho switched to {release}\n")),
            (&paths[1], ""),
            (&paths[2], ""),
            (&paths[3], ""),
        ]);
        let info = json!({ "Version": version }).to_string();
        for (suffix, body) in
            [("zip", zip), ("mod", b"module golang.org/toolchain\n".to_vec()), ("info", info.into())]
        {
            world.origin.serve(&format!("/golang.org/toolchain/@v/{version}.{suffix}"), Reply::ok(body));
        }
    }
    world.write("go.sum", go::publish(&world));
    world.write("go.mod", "module app.test/app\n\ngo 1.99\ntoolchain go1.99.0\n");
    world.set_policy(&go::policy("lockfiles = ['go.sum']"));
    let mut user = user(&world);
    user.path = format!("{TOOLS}/conda/bin:{}", user.path);
    let script = "GOTOOLCHAIN=auto go version";
    run(&user, "before", script).exits(1).says("outgate pkg add go:golang.org/toolchain@v0.0.1-go1.99.0");
    outgate(&user, "pkg pin").exits(0).says("1 new pin");
    run(&user, "after", script).exits(0).says("switched to 1.99.0");
    let both = format!("{script}; GOTOOLCHAIN=go1.98.0 go version");
    run(&user, "both --unpinned record", &both).exits(0).says("switched to 1.98.0");
}

#[test]
#[ignore = "needs namespaces, npm and tests/fetch-packages"]
fn npm_is_told_of_hidden_versions_and_an_install_is_approved_once() {
    let mut world = World::new();
    publish_tarballs(&mut world, "npm-more");
    world.write("../home/.npmrc", "registry=https://npm.test/\n");
    world.write("package.json", "{}");
    world.set_policy(REGISTRIES);
    let user = User::ordinary(&world);
    outgate(&user, "pkg add npm:ms@2.1.2").exits(0);
    let refused =
        run(&user, "hidden", "npm install ms@2.1.3").exits(1).says("Outgate lists only pinned versions");
    refused.says("left versions out of npm:ms, which had 2.1.2").says("outgate pkg add npm:ms@VERSION");

    let mut command = user.script("--id box --unpinned approve", "npm install debug @sindresorhus/is");
    let mut child = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let lines = std::io::BufRead::lines(std::io::BufReader::new(child.stderr.take().unwrap()));
    let mut questions = 0;
    for line in lines.map(Result::unwrap).filter(|line| line.contains("waiting for approval")) {
        let id = line.split("approvals approve ").nth(1).unwrap().split(' ').next().unwrap();
        outgate(&user, &format!("approvals approve {id}")).exits(0);
        questions += 1;
    }
    assert!(child.wait().unwrap().success());
    assert_eq!(questions, 1);
}

#[test]
#[ignore = "needs namespaces and tests/install-clients"]
fn the_last_run_is_this_projects_and_its_pins_go_to_its_profile() {
    let world = stocked();
    world.set_policy(&format!("{REGISTRIES}[profiles.ci]\n"));
    for project in ["a", "b"] {
        for file in ["outgate.toml", "ca.pem"] {
            world.write(&format!("{project}/{file}"), world.read(file));
        }
    }
    let user = user(&world);
    let in_project = |project: &str, mut command: Command| {
        Ran::from(command.current_dir(world.path(project)).output().unwrap())
    };
    for (project, (path, ..)) in [("a", FILES[2]), ("b", FILES[1])] {
        let script = format!("curl -sf http://packages.outgate.internal{path}");
        in_project(
            project,
            user.script(&format!("--id in-{project} --profile ci --unpinned record"), &script),
        )
        .exits(0);
    }
    in_project("a", user.outgate("pkg pin --from last"))
        .exits(0)
        .says("from sandbox in-a")
        .says("to profiles.ci");
    assert!(world.read("a/outgate-pins.ci.toml").contains("@scope/tidy"));
}
