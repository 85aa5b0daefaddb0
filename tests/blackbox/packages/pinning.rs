//! `pkg pin`.

use super::*;

fn policy(lockfiles: &str, keys: &str) -> String {
    format!("[packages]\nlockfiles = [{lockfiles}, 'outgate-pins.toml']\n{keys}\n{REGISTRIES}")
}

/// `name version reason` for each new pin.
fn pin(world: &World, words: &str) -> Vec<String> {
    let text = |row: &Value| ["name", "version", "reason"].map(|key| row[key].as_str().unwrap()).join(" ");
    world
        .outgate(format!("pkg pin --json --python 3.12 {words}").trim())
        .exits(0)
        .rows()
        .iter()
        .map(text)
        .collect()
}

fn add_wheel(world: &mut World, name: &str, version: &str, requires: &[&str]) {
    let (file, bytes) = wheel(name, version, requires);
    world.registry.add_python_file(name, &file, &bytes);
}

#[test]
fn unhashed_and_berry_entries_get_the_registrys_hashes() {
    let mut world = stocked();
    world.registry.add_npm(json!({ "name": "bare", "version": "1.0.0" }), b"bare");
    let berry = format!(
        "__metadata:\n  version: 8\n\"@scope/tidy@npm:^1\":\n  resolution: \"@scope/tidy@npm:1.0.0\"\n  checksum: {}\n",
        "a".repeat(128)
    );
    world.write("yarn.lock", berry);
    let packages = json!({
        "node_modules/bare": { "version": "1.0.0" },
        "node_modules/forked": { "version": "1.0.0", "resolved": "git+https://no.test/forked.git#0123" },
    });
    world.write("package-lock.json", json!({ "lockfileVersion": 3, "packages": packages }).to_string());
    let tables = policy("'yarn.lock', 'package-lock.json'", "");
    world.set_policy(&tables);
    world.outgate("pkg pin").exits(0).says("2 new pins").says("left out forked: from git");
    let written = world.read("outgate-pins.toml");

    world.outgate("pkg list").says("2 pinned, 1 unpinned");
    let up = world.up(&tables);
    assert_eq!(
        [FILES[2].0, "/npm/bare/-/bare-1.0.0.tgz"].map(|path| verdict(&up.package(path))),
        ["served"; 2]
    );
    // A registry that later changes its mind can't move a pin.
    world.registry.forget();
    world.registry.add_npm(json!({ "name": "bare", "version": "1.0.0" }), b"republished");
    world.outgate("pkg pin").exits(0).says("0 new pins");
    assert_eq!((world.read("outgate-pins.toml"), world.canary.connections()), (written, 0));
}

#[test]
fn a_weak_hash_is_made_strong_only_for_the_file_that_matches_it() {
    let world = stocked();
    let locked = json!({ "version": "1.0.0", "integrity": "sha1-AAAAAAAAAAAAAAAAAAAAAAAAAAA=" });
    world.write(
        "package-lock.json",
        json!({ "lockfileVersion": 1, "dependencies": { "@scope/tidy": locked } }).to_string(),
    );
    world.set_policy(&policy("'package-lock.json'", ""));
    world.outgate("pkg pin").exits(1).says("could not pin npm:@scope/tidy@1.0.0: hash-mismatch");
}

#[test]
fn plain_requirements_are_resolved_with_markers_extras_constraints_and_the_rules() {
    let mut world = World::new();
    world.registry.published = Some("2020-01-01T00:00:00Z");
    add_wheel(&mut world, "app", "2.0", &["lib>=2"]);
    add_wheel(
        &mut world,
        "app",
        "1.0",
        &["lib", "fast ; extra == 'fast'", "winonly ; sys_platform == 'win32'", "slow ; extra == 'slow'"],
    );
    for (name, version) in
        [("lib", "1.0"), ("lib", "1.5"), ("lib", "2.0"), ("fast", "1.0"), ("fast", "1.1"), ("fast", "2.0rc1")]
    {
        add_wheel(&mut world, name, version, &[]);
    }
    world.registry.published = Some("2024-01-01T00:00:00Z");
    add_wheel(&mut world, "lib", "1.9", &[]);
    world.write("requirements.txt", "app[fast]\n-c constraints.txt");
    world.write("constraints.txt", "lib<2\nunused==1");
    world
        .set_policy(&policy("'requirements.txt'", "published_before = 2022-01-01\ndeny = ['pypi:fast@1.1']"));

    assert_eq!(
        pin(&world, ""),
        ["app 1.0 required", "fast 1.0 needed by app[fast]", "lib 1.5 needed by app"]
    );
    world.outgate("pkg list").says("3 pinned, 0 unpinned");

    world.registry.published = Some("2024-01-01T00:00:00Z");
    add_wheel(&mut world, "lib", "3.0", &[]);
    world.write("requirements.txt", "lib>=3");
    world.outgate("pkg pin --python 3.12").exits(1).says("pypi:lib@3.0 was not published before");
    world.write("requirements.txt", "app==2.0\nlib<2");
    world.outgate("pkg pin --python 3.12").exits(1).says("no versions fit together").says("lib");
}

#[test]
fn build_dependencies_are_read_from_a_source_archive_that_is_never_run() {
    let mut world = World::new();
    let marker = world.path("ran");
    let sdist = tar_gz(&[
        ("old-1.0/setup.py", &format!("open('{}', 'w')", marker.display())),
        ("old-1.0/pyproject.toml", "[build-system]\nrequires = ['backend>=1']\nbuild-backend = 'backend'"),
    ]);
    let sha256 = world.registry.add_python_file("old", "old-1.0.tar.gz", &sdist);
    let backend = tar_gz(&[("backend-1.0/PKG-INFO", "Metadata-Version: 2.2\nRequires-Dist: helper\n")]);
    world.registry.add_python_file("backend", "backend-1.0.tar.gz", &backend);
    for name in ["helper", "setuptools", "wheel"].iter() {
        add_wheel(&mut world, name, "70.0", &[]);
    }
    world.write("requirements.txt", format!("old==1.0 --hash=sha256:{sha256}"));
    world.set_policy(&policy("'requirements.txt'", ""));
    let expected = [
        "backend 1.0 builds old 1.0",
        "helper 70.0 needed by backend",
        "setuptools 70.0 builds backend 1.0",
        "wheel 70.0 builds backend 1.0",
    ];
    assert_eq!(pin(&world, ""), expected);
    assert!(!marker.exists());
}

#[test]
fn a_project_that_installs_itself_has_its_own_needs_pinned() {
    let mut world = World::new();
    for name in ["flit", "lib", "pytest"].iter() {
        add_wheel(&mut world, name, "1.0", &[]);
    }
    let project = "[project]\nname = 'app'\ndependencies = ['lib']\noptional-dependencies = { test = ['pytest'], all = ['app[test]'] }";
    world.write(
        "pyproject.toml",
        format!("[build-system]\nrequires = ['flit']\nbuild-backend = 'flit'\n{project}"),
    );
    world.write("requirements.txt", "-e .");
    world.set_policy(&policy("'requirements.txt'", ""));
    for words in ["-o -", "-o - pyproject.toml"] {
        assert_eq!(
            pin(&world, words),
            ["flit 1.0 builds pyproject.toml", "lib 1.0 required", "pytest 1.0 required"]
        );
    }
}

#[test]
fn one_package_is_pinned_by_name_under_the_rules() {
    let world = stocked();
    world.set_policy(&recording("published_before = 2022-01-01"));
    let named = "named in `pkg pin`";
    let expected =
        [format!("tidy 1.0.0 {named}"), format!("tidy 1.0.0 {named}"), format!("@scope/tidy 1.0.0 {named}")];
    assert_eq!(pin(&world, "cargo:tidy@1.0.0 pypi:Tidy@1.0 npm:@scope/tidy"), expected);
    world.outgate("pkg pin cargo:tidy@2.0.0").exits(1).says("published-too-late");
    world.outgate("pkg pin cargo:tidy@3.0.0").exits(1).says("package-not-found");
    world.outgate("pkg pin tidy@1.0.0").exits(1).says("start it with cargo:");
    world.outgate("pkg pin requirement.txt").exits(2).says("there is no file");
}

#[test]
fn a_name_that_two_registries_have_is_never_taken_from_either_by_chance() {
    let world = stocked();
    let private = json!({ "versions": { "9.0.0": { "dist": { "integrity": format!("sha512-{}==", "A".repeat(86)) } } } });
    world.registry.origin.serve("/corp/@scope%2ftidy", Reply::ok(private.to_string()));
    let tables = format!(
        "{}corp = {{ ecosystem = 'npm', url = 'https://npm.test/corp/' }}",
        policy("'Cargo.lock'", "")
    );
    world.set_policy(&tables);
    world
        .outgate("pkg pin npm:@scope/tidy")
        .exits(1)
        .says("several registries have @scope/tidy")
        .says("--registry");
    assert_eq!(pin(&world, "npm:@scope/tidy --registry corp"), ["@scope/tidy 9.0.0 named in `pkg pin`"]);
    let up = world.up(&tables);
    assert_eq!(["/corp/@scope%2ftidy", "/npm/@scope%2ftidy"].map(|path| up.package(path).status), [200, 404]);
}

#[test]
fn the_output_is_never_written_through_a_link_or_over_another_kind_of_file() {
    let world = stocked();
    world.set_policy(&recording(""));
    std::os::unix::fs::symlink("target", world.path("outgate-pins.toml")).unwrap();
    world.outgate("pkg pin cargo:tidy").exits(2).says("name a plain file");
    let before = world.read("Cargo.lock");
    world.outgate("pkg pin cargo:tidy -o Cargo.lock").exits(2);
    assert!(!world.path("target").exists() && world.read("Cargo.lock") == before);
}

#[test]
fn a_wheel_that_came_after_the_cut_off_does_not_spare_the_build() {
    let mut world = World::new();
    world.registry.published = Some("2020-01-01T00:00:00Z");
    world.registry.add_python_file("old", "old-1.0.tar.gz", &tar_gz(&[("old-1.0/setup.py", "")]));
    for name in ["setuptools", "wheel"].iter() {
        add_wheel(&mut world, name, "70.0", &[]);
    }
    world.registry.published = Some("2024-01-01T00:00:00Z");
    add_wheel(&mut world, "old", "1.0", &[]);
    world.set_policy(&recording("published_before = 2022-01-01"));
    assert_eq!(pin(&world, "pypi:old@1.0")[1], "setuptools 70.0 builds old 1.0");
}

#[test]
fn a_malformed_requirement_is_a_failure_and_no_crash() {
    let mut world = World::new();
    add_wheel(&mut world, "a", "1.0", &["x- (>=1)"]);
    world.set_policy(&policy("'requirements.txt'", ""));
    for line in ["a".to_owned(), "a[b-]>=1".to_owned(), format!("a ; {}", "(".repeat(50_000))] {
        world.write("requirements.txt", line);
        world.outgate("pkg pin --python 3.12").exits(1).says("valid");
    }
}

#[test]
fn no_program_from_the_project_is_run_to_learn_its_python() {
    let world = stocked();
    world.set_policy(&recording(""));
    shell(
        &world.path(""),
        "mkdir bin; printf '#!/bin/sh\\n: > %s/ran' \"$PWD\" > bin/python3; chmod +x bin/python3",
    );
    for words in ["pkg pin cargo:tidy", "init --policy new.toml"] {
        Ran::from(world.command(words).env("PATH", world.path("bin")).output().unwrap()).exits(0);
    }
    assert!(!world.path("ran").exists());
}

#[test]
fn what_can_not_be_read_or_is_for_another_platform_is_not_passed_over() {
    let mut world = World::new();
    for name in ["setuptools", "wheel", "colorama"].iter() {
        add_wheel(&mut world, name, "70.0", &[]);
    }
    world.write("requirements.txt", "colorama ; sys_platform == 'win32'");
    world.set_policy(&policy("'requirements.txt'", ""));
    assert_eq!(pin(&world, ""), ["colorama 70.0 required on other platforms"]);
    world.outgate("pkg list").says("1 pinned, 0 unpinned");

    world.write("setup.py", "");
    world.write("requirements.txt", "-e .");
    world
        .outgate("pkg pin --python 3.12")
        .exits(1)
        .says("could not pin all that setup.py needs")
        .says("2 new pins");
    world.write("pyproject.toml", "[project]\nname = 'app'\ndynamic = ['dependencies']");
    world.outgate("pkg pin --python 3.12 pyproject.toml").exits(1).says("unpinned = \"record\"");
}

#[test]
fn an_active_environment_gives_the_python_and_another_platforms_line_widens_nothing() {
    let mut world = World::new();
    for (name, version) in [("backport", "1.0"), ("lib", "1.0"), ("lib", "2.0")].iter() {
        add_wheel(&mut world, name, version, &[]);
    }
    world
        .write("requirements.txt", "backport ; python_version < '3.8'\nlib ; os_name == 'nt'\n-c limits.txt");
    world.write("limits.txt", "lib<2");
    world.write(".venv/pyvenv.cfg", "home = /usr/bin\nversion_info = 3.7.1.final.0\n");
    world.set_policy(&policy("'requirements.txt'", ""));
    let ran =
        Ran::from(world.command("pkg pin --json").env("VIRTUAL_ENV", world.path(".venv")).output().unwrap());
    let rows = ran.exits(0).says("resolved for Python 3.7").rows();
    assert_eq!((rows.len(), &rows[0]["reason"], &rows[1]["version"]), (2, &json!("required"), &json!("1.0")));
}
