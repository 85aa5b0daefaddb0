//! The home folder that is kept for each project, and what becomes of other writes.

use super::*;

#[test]
#[ignore = "needs namespaces"]
fn a_projects_home_is_kept_for_it_alone_until_it_is_cleared() {
    let world = World::new();
    let developer = Developer::new(&world);
    developer.run("mkdir -p ~/.agent/a; echo session > ~/.agent/a/log; mv ~/.agent/a ~/.agent/b; rm -r ~/.cache; mkdir sub").exits(0);
    assert_eq!(developer.run_with("cd sub; outgate run", "cat ~/.agent/b/log").exits(0).out, "session\n");
    assert!(!developer.has(".agent"));
    developer
        .run_with("mkdir ../two; cp outgate.toml ../two; cd ../two; outgate run", "test -e ~/.agent")
        .exits(1);

    let fresh = |script| developer.run_with("outgate run --home fresh", script).exits(0);
    assert!(!fresh("test ! -e ~/.agent").err.contains("discarded"));
    fresh("echo x > ~/.config").says("discarded with the sandbox").says("/home/.config");
    fresh("test ! -e ~/.config");

    let listed = developer.host("outgate home list --json").exits(0).rows();
    assert_eq!(
        listed
            .iter()
            .map(|row| row["project"].as_str().unwrap().rsplit('/').next().unwrap())
            .collect::<Vec<_>>(),
        ["app", "two"]
    );
    assert_eq!(world.read(&format!("{}/.agent/b/log", listed[0]["home"].as_str().unwrap())), "session\n");
    let running = developer.start("", PAUSE);
    developer.host("outgate home clear").exits(2).says("a run is using");
    running.finish().exits(0);
    developer
        .host("rm -r ../two; outgate home clear --gone; outgate home clear; outgate home clear")
        .exits(1)
        .says("no such home");
    assert_eq!(developer.host("outgate home list --json").out, "");
    developer.run("test -e ~/.agent").exits(1);
}

#[test]
#[ignore = "needs namespaces"]
fn a_package_cache_starts_empty_even_beside_another_run_or_after_it_was_replaced() {
    let world = World::new();
    let developer = Developer::new(&world);
    let moved =
        format!("CARGO_HOME={0}/cargo UV_CACHE_DIR={0}/uv", developer.user.elsewhere.path().display());
    let caches = "~/.npm ~/.cache/pip ~/.bun/install/cache ~/go/pkg/mod ~/.cargo/git";
    let fill = format!("for cache in {caches}; do mkdir $cache/package; chmod 500 $cache; done");
    let look = format!("for cache in {caches}; do ls -A $cache; done");
    let first = developer.start("", &format!("{fill}; {PAUSE}; rm ~/.npm; mkdir -p ~/.npm/package"));
    assert_eq!(developer.run(&look).exits(0).out, "");
    first.finish().exits(0);
    assert_eq!(developer.run(&look).exits(0).out, "");

    let elsewhere = |script| developer.run_with(&format!("{moved} outgate run"), script).exits(0).out;
    elsewhere("touch $CARGO_HOME/registry/a $UV_CACHE_DIR/a; echo kept > $CARGO_HOME/own");
    assert_eq!(elsewhere("ls $CARGO_HOME/registry/; ls $UV_CACHE_DIR/; cat $CARGO_HOME/own"), "kept\n");
    assert_eq!(developer.host("find ~/.local/state/outgate/homes/*/runs -mindepth 1").out, "");
}

#[test]
#[ignore = "needs namespaces"]
fn any_other_write_fails_or_the_summary_says_where_it_went() {
    let world = World::new();
    let developer = Developer::new(&world);
    developer.write("src/out/old", "");
    for place in [
        "../result",
        "../out/result",
        "/result",
        "/var/result",
        "/dev/result",
        "/etc/result",
        "/run/outgate/result",
    ] {
        developer
            .run(&format!("mkdir -p $(dirname {place}) && touch {place}"))
            .exits(1)
            .says("Read-only file system");
    }
    developer.run("echo x > ~/result.txt").exits(0).says("result.txt in its own home");
    developer.run("echo x > /tmp/result.txt").exits(0).says("discarded with the sandbox: /tmp/result.txt");
}

#[test]
#[ignore = "needs namespaces, git, tests/install-clients and tests/fetch-packages"]
fn poetry_installs_in_one_run_and_tests_in_the_next_and_pre_commit_keeps_its_hook() {
    let mut world = World::new();
    for path in entries(downloaded("pytest")) {
        let name = path.file_name().unwrap().to_str().unwrap();
        world.registry.add_python_file(name.split('-').next().unwrap(), name, &fs::read(&path).unwrap());
    }
    let mut developer = Developer::with_repository(&world);
    developer.user.path += &format!(":{TOOLS}/bin");
    let project = "[project]\nname = 'app'\nversion = '1'\nrequires-python = '>=3.11'\ndependencies = ['pytest']
        [tool.poetry]\npackage-mode = false\n[[tool.poetry.source]]\nname = 'test'\nurl = 'https://python.test/simple/'";
    developer.write("src/app/pyproject.toml", project);
    developer.write("src/app/test_app.py", "def test_sum():\n    assert 1 + 1 == 2\n");
    developer.set_policy(&format!("[packages]\nunpinned = 'record'\n{REGISTRIES}"));
    developer.run("poetry lock").exits(0).says("poetry.lock was changed");
    developer.set_policy(&format!("[packages]\nlockfiles = ['poetry.lock']\n{REGISTRIES}"));
    developer
        .run_with("outgate pkg accept; outgate run --fail-on-refusal", "poetry install")
        .exits(0)
        .says("Installing pytest");
    developer.run("poetry run pytest").exits(0).says("1 passed").says("nothing came in or went out");

    let hook = "repos: [{ repo: local, hooks: [{ id: a, name: a, entry: touch hook-ran, language: system, always_run: true, pass_filenames: false }] }]";
    developer.write("src/app/.pre-commit-config.yaml", hook);
    developer.run("git add .pre-commit-config.yaml; pre-commit install").exits(0).says("hooks/pre-commit");
    developer.host("git commit -qm host; test ! -e hook-ran").exits(0);
    developer.run("git commit -qm inside --allow-empty; test -e hook-ran").exits(0);
}
