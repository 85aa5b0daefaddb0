//! The everyday loop: `pkg add`, approving an install, hidden versions, and the gate after a change of no pin.

use super::*;

fn pinned(world: &World) -> Vec<String> {
    let rows = world.outgate("pkg list --json outgate-pins.toml").exits(0).rows();
    rows.iter()
        .map(|row| format!("{}@{}", row["name"].as_str().unwrap(), row["version"].as_str().unwrap()))
        .collect()
}

/// `app` needs `lib` by a range, `real` by an alias, a peer, and an optional package that no registry has.
fn with_npm_tree() -> (World, String) {
    let mut world = stocked();
    let app = json!({
        "name": "app",
        "version": "1.0.0",
        "dependencies": { "lib": "^1.1 || ^0.9", "other": "npm:real@~2.0.0" },
        "optionalDependencies": { "missing": "*" },
        "peerDependencies": { "peer": ">=1", "unwanted": "*" },
        "peerDependenciesMeta": { "unwanted": { "optional": true } },
    });
    let integrity = world.registry.add_npm(app, b"app");
    for (name, version) in
        [("lib", "1.0.0"), ("lib", "1.2.0"), ("lib", "2.0.0"), ("real", "2.0.5"), ("peer", "3.0.0")]
    {
        world.registry.add_npm(
            json!({ "name": name, "version": version, "dependencies": { "app": "1" } }),
            name.as_bytes(),
        );
    }
    (world, integrity)
}

#[test]
fn the_remedy_of_a_refusal_pins_the_package_and_its_dependencies_for_the_running_sandbox() {
    let (world, _) = with_npm_tree();
    let up = world.up(&format!("# Kept.\n{}", tables("")));
    assert_eq!(verdict(&up.package("/npm/app")), "package-not-pinned");
    let fix = world.event(PKG, "package-not-pinned")["detail"]["fix"].take();
    let command = fix.as_str().unwrap().split('`').nth(1).unwrap();
    world
        .outgate(command.strip_prefix("outgate ").unwrap())
        .exits(0)
        .says("npm:missing@*, which is optional");
    assert_eq!(pinned(&world), ["app@1.0.0", "lib@1.2.0", "peer@3.0.0", "real@2.0.5"]);
    assert_eq!(up.package("/npm/lib/-/lib-1.2.0.tgz").text(), "lib");
    assert_eq!(verdict(&up.package("/npm/lib/-/lib-2.0.0.tgz")), "package-not-pinned");
    assert!(world.read("outgate.toml").contains("# Kept."));

    world.outgate("pkg add npm:lib@2").exits(0).says("1 new pin");
    assert_eq!(verdict(&up.package("/npm/lib/-/lib-2.0.0.tgz")), "served");
    world.outgate("pkg add npm:lib@9").exits(1).says("the registry has no npm:lib@9");
    world.outgate("pkg add lib").exits(2).says("start it with npm:");
    up.stop();
    world.outgate("pkg accept --dry-run").exits(0);
}

#[test]
fn add_follows_cargos_features_pythons_extras_and_gos_requirements() {
    let mut world = stocked();
    let dependency = |name: &str, optional: bool, kind: &str| json!({ "name": name, "req": "^1", "optional": optional, "kind": kind });
    let deps = [
        dependency("always", false, "build"),
        dependency("usual", true, "normal"),
        dependency("rare", true, "normal"),
        dependency("testing", false, "dev"),
    ];
    let features = json!({ "default": ["std"], "std": ["dep:usual"], "more": ["rare/x"] });
    world
        .registry
        .add_crate(json!({ "name": "root", "vers": "1.0.0", "deps": deps, "features": features }), b"root");
    for name in ["always", "usual", "rare", "testing"] {
        world.registry.add_crate(json!({ "name": name, "vers": "1.4.0" }), name.as_bytes());
    }
    for (name, requires) in
        [("web", &["core>=1", "socks; extra == 'socks'"][..]), ("core", &[]), ("socks", &[])]
    {
        let (file, bytes) = wheel(name, "1.0", requires);
        world.registry.add_python_file(name, &file, &bytes);
    }
    go::publish(&world);
    let go_mod =
        format!("module code.test/top\ngo 1.21\nrequire (\n\t{} v1.0.0 // indirect\n)\n", go::MODULE);
    for (suffix, body) in
        [("info", br#"{"Version":"v2.0.0"}"#.to_vec()), ("mod", go_mod.into()), ("zip", zip_of(&[("a", "")]))]
    {
        world.origin.serve(&format!("/code.test/top/@v/v2.0.0.{suffix}"), Reply::ok(body));
    }
    world.set_policy(&format!("{}go = {{ url = 'https://ok.test/' }}", tables("")));

    world.outgate("pkg add cargo:root").exits(0);
    assert_eq!(pinned(&world), ["always@1.4.0", "root@1.0.0", "usual@1.4.0"]);
    world
        .outgate("pkg add cargo:root[more]@1.0.0 pypi:web[socks]>=1 go:code.test/top@2.0.0 --python 3.12")
        .exits(0);
    let expected = "always@1.4.0 rare@1.4.0 root@1.0.0 usual@1.4.0 core@1.0 socks@1.0 web@1.0 code.test/Team/greet@v1.0.0 code.test/top@v2.0.0";
    assert_eq!(pinned(&world).join(" "), expected);
}

#[test]
fn the_gate_minds_only_changes_of_pins() {
    let (world, integrity) = with_npm_tree();
    world.set_policy(&tables(""));
    world.outgate("pkg add npm:app").exits(0);
    let policy = world.read("outgate.toml");
    let original: Value = serde_json::from_str(&world.read("package-lock.json")).unwrap();
    let entry = |integrity: &str, host: &str| json!({ "version": "1.0.0", "integrity": integrity, "resolved": format!("https://{host}/app/-/app-1.0.0.tgz") });
    let other_hash = original["packages"]["node_modules/@scope/tidy"]["integrity"].as_str().unwrap();
    for (position, (path, value, code)) in [
        ("", json!({ "name": "renamed", "version": "2.0.0" }), 0),
        ("node_modules/app", entry(&integrity, "npm.test"), 0),
        ("node_modules/app", entry(other_hash, "npm.test"), 2),
        ("node_modules/app", entry(&integrity, "no.test"), 2),
        ("node_modules/new", json!({ "version": "1.0.0" }), 2),
        ("node_modules/git", json!({ "resolved": "git+https://no.test/a/b.git" }), 2),
    ]
    .into_iter()
    .enumerate()
    {
        world.write("package-lock.json", original.to_string());
        world.outgate("pkg accept").exits(0);
        let up = Up::start(world.command(&format!("up --json --sandbox box{position}")));
        let mut changed = original.clone();
        changed["packages"][path] = value;
        world.write("package-lock.json", format!("{changed:#}"));
        up.stop();
        assert_eq!(world.outgate("pkg add npm:app").code, code, "{changed}");
    }
    assert_eq!(world.read("outgate.toml"), policy);
}

#[test]
fn one_approval_covers_an_install_and_not_the_next() {
    let (world, _) = with_npm_tree();
    let up = world.up(&format!("[packages]\nunpinned = 'approve'\napprove = 'install'\n{REGISTRIES}"));
    let open_connection = up.open("packages");
    std::thread::scope(|scope| {
        let waiting = scope.spawn(|| verdict(&up.package("/npm/app")));
        let asked = question(&world);
        assert!(asked["target"].as_str().unwrap().starts_with("pkg:npm/app and every other"), "{asked}");
        assert_eq!(world.registry.origin.connections(), 0);
        world.outgate(&format!("approvals approve {}", asked["id"].as_str().unwrap())).exits(0);
        assert_eq!(waiting.join().unwrap(), "served");
    });
    for path in ["/npm/lib", "/npm/app/-/app-1.0.0.tgz", "/npm/lib/-/lib-1.2.0.tgz"] {
        assert_eq!(verdict(&up.package(path)), "served");
    }
    drop(open_connection);

    std::thread::sleep(std::time::Duration::from_secs(4));
    std::thread::scope(|scope| {
        let waiting = scope.spawn(|| verdict(&up.package("/npm/peer")));
        world.outgate(&format!("approvals deny {}", question_id(&world))).exits(0);
        assert_eq!(waiting.join().unwrap(), "approval-denied");
    });
    assert_eq!(fetches_of(&world, "/peer"), 0);
}

#[test]
fn a_listing_says_that_versions_are_hidden_without_naming_them() {
    let world = stocked();
    let up = world.up(&tables(""));
    let get = |path: &str, agent: &str| {
        up.raw("packages", format!("GET {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nUser-Agent: {agent}\r\n\r\n"))
    };
    let notice = get("/npm/@scope%2ftidy", "npm/11.0.0");
    assert!(notice.header("npm-notice").unwrap().contains("outgate pkg add npm:NAME@VERSION"));
    let page = get("/pypi/simple/tidy/", "pip/25").text();
    assert!(
        page.contains("0+outgate.hides.other.versions.package.not.pinned") && !page.contains("2.0.0"),
        "{page}"
    );
    assert!(!get("/pypi/simple/tidy/", "uv/0.9").text().contains("outgate."));
    up.stop();
    let hidden = json!({ "package": "pkg:pypi/tidy", "reason": "package-not-pinned", "offered": ["1.0.0"] });
    assert_eq!(world.summary()["hidden"][1], hidden);
}

#[test]
fn the_gate_minds_a_pin_that_comes_by_way_of_an_include_or_a_local_project() {
    let pin = |name: &str| format!("{name}==1.0 --hash=sha256:{}\n", "ab".repeat(32));
    for (added, waiting) in [
        (
            vec![("requirements.txt", pin("new")), ("base.txt", pin("new"))],
            vec!["requirements.txt", "base.txt"],
        ),
        (vec![("base.txt", pin("debugger"))], vec!["base.txt"]),
        (vec![("requirements.txt", "-e .\n".to_owned())], vec!["requirements.txt"]),
        (vec![("requirements.txt", "# a\n".to_owned()), ("base.txt", "# b\n".to_owned())], vec![]),
    ] {
        let world = World::new();
        world.write("requirements.txt", "-r base.txt\n");
        world.write("base.txt", pin("lib"));
        world.write("dev.txt", pin("debugger"));
        let profile = "[profiles.dev.packages]\nlockfiles = ['dev.txt']\n";
        world.set_policy(&format!("[packages]\nlockfiles = ['requirements.txt']\n{REGISTRIES}{profile}"));
        let up = Up::start(world.command("up --json --sandbox box"));
        for (file, line) in &added {
            world.write(file, world.read(file) + line);
        }
        up.stop();
        let ran = world.outgate("pkg pin");
        for file in ["requirements.txt", "base.txt"] {
            assert_eq!(
                ran.code == 2 && ran.err.contains(file),
                waiting.contains(&file),
                "{added:?}: {}",
                ran.err
            );
        }
    }
}

#[test]
fn an_unanswered_question_does_not_stand_for_another_install() {
    let (world, _) = with_npm_tree();
    let up = world.up(&format!(
        "[packages]\nunpinned = 'approve'\napprove = 'install'\n{REGISTRIES}[approvals]\nwait = '1s'\n"
    ));
    assert_eq!(verdict(&up.package("/npm/app")), "approval-timeout");
    world.outgate(&format!("approvals approve {}", question_id(&world))).exits(0);
    std::thread::sleep(std::time::Duration::from_secs(4));
    assert_eq!(verdict(&up.package("/npm/peer")), "approval-timeout");
    assert!(question(&world)["target"].as_str().unwrap().starts_with("pkg:npm/peer and"));
}

#[test]
fn one_profiles_pins_do_not_reach_another() {
    let (mut world, _) = with_npm_tree();
    world.registry.add_npm(json!({ "name": "alone", "version": "1.0.0" }), b"alone");
    world.set_policy(&format!("{REGISTRIES}[profiles.ci]\n"));
    world.outgate("pkg add npm:peer").exits(0);
    world
        .outgate("pkg add npm:alone --profile ci")
        .exits(0)
        .says("added outgate-pins.ci.toml to profiles.ci");
    let list = |flags: &str| world.outgate(&format!("pkg list{flags}")).exits(0).out;
    assert!(list("").contains("peer") && !list("").contains("alone"));
    assert!(list(" --profile ci").contains("alone") && !list(" --profile ci").contains("peer"));
}

#[test]
fn a_requirement_that_was_just_added_passes_the_gate_and_its_other_platforms_are_pinned() {
    let world = World::new();
    for (name, needs) in
        [("cli", &["colour; sys_platform == 'win32'", "docs; extra == 'docs'"][..]), ("colour", &[])]
    {
        let (file, bytes) = wheel(name, "1.0", needs);
        let link = format!("<a href='/{file}#sha256={}'>a</a>", sha256_hex(&bytes));
        world.registry.origin.serve(&format!("/simple/{name}/"), Reply::ok(link));
        world.registry.origin.serve(&format!("/{file}"), Reply::ok(bytes));
    }
    world.write("requirements.txt", "");
    world.set_policy(&format!("[packages]\nlockfiles = ['requirements.txt']\n{REGISTRIES}"));
    let policy = world.read("outgate.toml").replace('\n', "\r\n");
    world.write("outgate.toml", &policy);
    world.outgate("pkg add pypi:cli --python 3.12").exits(0).says("2 new pins");
    assert_eq!(world.read("outgate.toml").matches("\r\n").count(), policy.matches("\r\n").count());
    for (position, (line, code)) in [("cli>=1", 0), ("cli==1.0", 0), ("cli[docs]", 2)].into_iter().enumerate()
    {
        let up = Up::start(world.command(&format!("up --json --sandbox box{position}")));
        world.write("requirements.txt", line);
        up.stop();
        world.outgate("pkg add pypi:cli --python 3.12").exits(code);
    }
}
