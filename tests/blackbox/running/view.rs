//! What the command sees: the system, the project and the toolchains, and nothing else.

use super::*;

#[test]
#[ignore = "needs namespaces and git"]
fn no_planted_secret_is_in_sight_and_the_settings_arrive_without_theirs() {
    let world = World::new();
    let developer = Developer::with_repository(&world);
    plant_secrets(&developer);
    let in_repository = format!(
        "git remote add origin https://me:{SECRET}@code.test/app; git config http.https://code.test/.extraheader 'Authorization: {SECRET}'"
    );
    developer.host(&in_repository).exits(0);
    assert!(developer.host(&search_for_secrets()).out.lines().count() >= 16);

    assert_eq!(developer.run(&search_for_secrets()).exits(0).out, "");
    let settings = "git config user.name; git remote get-url origin; git ls-remote --get-url code:a; cat ~/.npmrc ~/.config/pip/pip.conf";
    let expected = "Dev\nhttps://code.test/app\nhttps://code.test/a\nregistry=https://npm.test/\n[global]\nindex-url = https://python.test/simple\n";
    assert_eq!(developer.run(settings).exits(0).out, expected);
}

#[test]
#[ignore = "needs namespaces"]
fn a_data_folder_shows_only_by_read_and_no_state_folder_shows_even_then() {
    let world = World::new();
    let developer = Developer::new(&world);
    let data = developer.user.elsewhere.path().display();
    world.write(&format!("{data}/set/rows"), "rows\n");
    for state in ["nested/state", &format!("{data}/set/state")] {
        developer
            .host(&format!("outgate run --state {state} -- true; test -s {state}/keys/trace.key"))
            .exits(0);
    }
    developer.run(&format!("ls {data}")).exits(2);
    let script = format!(
        "cat {data}/set/rows; touch {data}/set/new && exit 1; find nested/state {data}/set/state -type f || true"
    );
    assert_eq!(developer.run_with(&format!("outgate run --read {data}/set"), &script).exits(0).out, "rows\n");
    developer.run_with("mkdir fixed; outgate run --read fixed", "touch fixed/new").exits(1).says("Read-only");

    for flags in ["--read ~", "--write ~", "--read /"] {
        developer.run_with(&format!("outgate run {flags}"), "true").exits(125).says("name the folders in it");
    }
    developer.run_with("cp outgate.toml ~; cd; outgate run", "true").exits(125).says("whole home folder");
}

#[test]
#[ignore = "needs namespaces and python3"]
fn tools_work_wherever_their_installers_put_them_and_their_neighbours_stay_hidden() {
    let world = World::new();
    let developer = Developer::new(&world);
    let install = format!(
        r#"cd; tool() {{ mkdir -p $(dirname $1); printf '#!%s\n%s\n' "$2" "$3" > $1; chmod +x $1; }}
        tool .local/bin/plain /bin/sh 'echo plain'
        python3 -m venv --without-pip .local/share/pipx/venvs/a
        echo 'print("pipx")' > $(echo .local/share/pipx/venvs/a/lib/*/site-packages)/a.py
        tool .local/share/pipx/venvs/a/bin/a $HOME/.local/share/pipx/venvs/a/bin/python 'import a'
        ln -s ../share/pipx/venvs/a/bin/a .local/bin/a
        site=$(python3 -m site --user-site); mkdir -p $site; echo 'print("user site")' > $site/b.py
        tool .local/bin/b /usr/bin/python3 'import b'
        tool .nvm/versions/node/v1/lib/node_modules/c/cli /bin/sh 'echo nvm'
        mkdir .nvm/versions/node/v1/bin; ln -s ../lib/node_modules/c/cli .nvm/versions/node/v1/bin/c
        tool .pyenv/versions/3/bin/d /bin/sh 'echo pyenv'
        tool .pyenv/libexec/pyenv /bin/sh '"$HOME/.pyenv/versions/3/bin/$1"'
        tool .pyenv/shims/d /bin/sh "exec \"$HOME/.pyenv/libexec/pyenv\" d"
        tool conda/bin/e /bin/sh 'cat $HOME/conda/ssl/name'; mkdir conda/conda-meta conda/ssl conda/pkgs; echo conda > conda/ssl/name
        tool sdk/go1/bin/f /bin/sh 'cat $HOME/sdk/go1/VERSION'; mkdir -p sdk/go1/pkg/tool; echo go > sdk/go1/VERSION
        tool src/other/bin/g /bin/sh 'echo other'; tool src/third/h /bin/sh 'echo third'
        mkdir .nvm/versions/node/v1/etc go go/pkg
        for file in .nvm/versions/node/v1/etc/npmrc conda/pkgs/a conda/.condarc conda/conda-meta/state src/other/.env \
            src/other/bin/.env src/third/keys.json .local/share/pipx/log go/pkg/a; do echo {SECRET} > $file; done"#
    );
    developer.host(&install).exits(0);
    let path = "PATH=~/.local/bin:~/.nvm/versions/node/v1/bin:~/.pyenv/shims:~/conda/bin:~/sdk/go1/bin:~/src/other/bin:~/src/third:$PATH";
    let ran = developer.run_with(
        &format!("{path} outgate run"),
        &format!("plain; a; b; c; d; e; f; g; h; {}", search_for_secrets()),
    );
    assert_eq!(ran.exits(0).out, "plain\npipx\nuser site\nnvm\npyenv\nconda\ngo\nother\nthird\n");

    let own_tool =
        "echo 'echo own' > ~/.local/bin/own; chmod +x ~/.local/bin/own; ! echo >> ~/.local/bin/plain";
    developer.run_with(&format!("{path} outgate run"), own_tool).exits(0);
    let after_removal =
        developer.run_with(&format!("rm ~/.local/bin/plain; {path} outgate run"), "own; ls ~/.local/bin");
    assert_eq!(after_removal.exits(0).out, "own\na\nb\nown\n");
    assert!(!developer.has(".local/bin/own"));
}

/// With the toolchains of whoever runs the tests, wherever those are.
#[test]
#[ignore = "needs namespaces, a rustup or other cargo on the path, go and tests/install-clients"]
fn this_machines_own_toolchains_work_with_no_flag() {
    let world = World::new();
    world.set_policy("");
    world.write("main.rs", "fn main() { println!(\"rust\") }");
    world.write("main.go", "package main\nfunc main() { println(\"go\") }");
    let script =
        "rustc main.rs; ./main; cargo --version; go run main.go; uv venv -q; .venv/bin/python -V; python3 -V";
    let mut command = world.command("run -- sh -ec");
    command.arg(script).env("PATH", format!("{}:{TOOLS}/bin", std::env::var("PATH").unwrap()));
    Ran::from(command.output().unwrap()).exits(0).says("rust\ncargo 1.").says("go\n").says("Python 3");

    let mut in_conda = world.command("run -- aws --version");
    in_conda.env("PATH", format!("{TOOLS}/s3/bin:/usr/bin"));
    Ran::from(in_conda.output().unwrap()).exits(0).says("aws-cli/2");
}

#[test]
#[ignore = "needs root, namespaces and ssh"]
fn the_systems_secrets_are_hidden_from_root_and_ssh_starts_beside_roots_drop_in() {
    let world = World::new();
    world.set_policy("");
    let user = User::ordinary(&world);
    user.run("true").exits(0);
    let script = format!(
        "mount -t tmpfs -o mode=755 none /etc/ssh/ssh_config.d; mount -t tmpfs -o mode=755 none /etc/profile.d
        echo 'ServerAliveInterval 31' > /etc/ssh/ssh_config.d/site.conf
        setpriv --reuid daemon --regid daemon --clear-groups sh -c 'cd /tmp/own; HOME=/tmp/own/home ../outgate run -- ssh -TG code.test'
        echo 'export SITE_TOKEN={SECRET}' > /etc/profile.d/site.sh; (umask 077; echo {SECRET} > /etc/profile.d/key)
        cd /tmp/own; ../outgate --state /tmp/state run -- sh -c 'cat /etc/profile.d/*; test -e /etc/shadow || echo no shadow'"
    );
    let set_up = format!(
        "mount -t tmpfs none /tmp; cp {OUTGATE} /tmp; install -d -o daemon /tmp/own; echo version = 1 > /tmp/own/outgate.toml"
    );
    let ran = Ran::from(
        Command::new("unshare")
            .args(["-m", "sh", "-ec", &format!("{set_up}\n{script}")])
            .current_dir("/")
            .output()
            .unwrap(),
    );
    assert!(
        !ran.exits(0)
            .says("serveraliveinterval 31")
            .says("export SITE_TOKEN=\nno shadow")
            .out
            .contains(SECRET)
    );
}
