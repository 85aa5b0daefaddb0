//! Credentials that a command or an OAuth server makes.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use super::*;

/// The key that the origin gets now, or the reason why it gets none.
fn key(world: &World, up: &Up) -> String {
    match up.get("https://ok.test/").reason() {
        "" => {
            let seen = world.origin.requests().into_iter().rfind(|seen| seen.target == "/").unwrap();
            seen.headers["authorization"].to_str().unwrap().replace("Bearer ", "")
        }
        reason => reason.to_owned(),
    }
}

fn await_key(world: &World, up: &Up, wanted: &str) {
    eventually(wanted, || (key(world, up) == wanted).then_some(()));
}

fn with_command(world: &World, script: &str) -> String {
    world.write("make.sh", script);
    format!("[credentials.key]\nfrom_command = ['sh', './make.sh']\nrefresh = '1s'\n{RULE}credential = 'key'")
}

#[test]
fn a_command_in_a_policy_that_was_not_named_runs_only_once_it_is_accepted() {
    let world = World::new();
    let script = format!("touch {}; echo made-by-the-command", world.path("ran").display());
    let registry = "[packages.registries.npm]\nurl = 'https://npm.test/'\ncredential = 'key'";
    world.set_policy(&format!("{}\n{registry}", with_command(&world, &script)));
    world.outgate("policy check").exits(0);
    for command in ["up --sandbox box", "pkg pin npm:a", "pkg stage"] {
        world
            .outgate(command)
            .exits(2)
            .says("runs [\"sh\", \"./make.sh\"] on the host")
            .says("policy accept");
    }
    assert!(!world.path("ran").exists());
    world.outgate("policy accept").exits(0);
    let up = Up::start(world.command("up --json --sandbox box"));
    assert_eq!(key(&world, &up), "made-by-the-command");
    up.stop();
    world.write("make.sh", "echo pulled-later");
    world.outgate("up --sandbox box").exits(2).says("uses ./make.sh, whose SHA-256").says("policy accept");
}

#[test]
fn the_host_runs_a_projects_script_as_it_was_at_start_up() {
    for command in ["'sh', './make.sh'", "'./make.sh'", "'sh', '-c', 'sh SCRIPT | head -1'"] {
        let world = World::new();
        let script = format!("#!/bin/sh\ncat {}", world.path("value").display());
        let command = command.replace("SCRIPT", world.path("make.sh").to_str().unwrap());
        world.set_policy(&with_command(&world, &script).replace("'sh', './make.sh'", &command));
        world.write("value", "first-secret");
        let up = Up::start(world.command("up --json --sandbox box --policy outgate.toml"));
        world.write("make.sh", format!("#!/bin/sh\ntouch {}; echo planted", world.path("ran").display()));
        world.outgate("policy reload").exits(0);
        world.write("value", "second-secret");
        await_key(&world, &up, "second-secret");
        assert!(!world.path("ran").exists(), "{command}");
    }
}

#[test]
fn a_command_is_run_again_and_neither_its_failure_nor_its_hanging_holds_control_up() {
    let world = World::new();
    let outside = tempfile::tempdir().unwrap();
    let script = outside.path().join("make.sh");
    let set_script = |text: &str| std::fs::write(&script, text).unwrap();
    set_script("echo the vault is sealed >&2; exit 3");
    world.set_policy(&with_command(&world, "").replace("./make.sh", script.to_str().unwrap()));
    let start = || {
        let mut command = world.command("up --json --sandbox box --policy outgate.toml");
        command.env("FOR_THE_VAULT", "from-the-host");
        command
    };
    Ran::from(start().output().unwrap()).exits(2).says("credential-unavailable").says("the vault is sealed");

    set_script("echo first-secret");
    let up = Up::start(start());
    assert_eq!(key(&world, &up), "first-secret");
    set_script("echo \"$FOR_THE_VAULT $PWD\"");
    await_key(&world, &up, "from-the-host /");

    set_script("echo private-words >&2; exit 3");
    await_key(&world, &up, "credential-unavailable");
    set_script("echo third-secret");
    await_key(&world, &up, "third-secret");

    let flag = world.path("hanging").display().to_string();
    set_script(&format!(
        "touch {flag}; for i in $(seq 500); do [ -e {flag} ] && sleep 0.1; done; echo fourth-secret"
    ));
    eventually("the command", || world.path("hanging").exists().then_some(()));
    world.outgate("policy reload").exits(0);
    assert_eq!(key(&world, &up), "third-secret");
    up.stop();
    assert!(
        world.has_kept("exit status: 3")
            && !world.has_kept("private-words")
            && !world.has_kept("third-secret")
    );
}

#[test]
#[ignore = "needs namespaces"]
fn a_sandbox_can_not_change_the_script_that_the_host_runs() {
    let world = World::new();
    world.set_policy(&with_command(&world, "echo first-secret"));
    let user = User::ordinary(&world);
    let script = "set +e; echo 'echo changed' > make.sh; cat make.sh; curl -s https://ok.test/";
    let ran = Ran::from(user.script("--policy outgate.toml", script).output().unwrap()).says("hello");
    assert!(ran.err.contains("Read-only file system"));
    assert_eq!(world.read("make.sh"), "echo first-secret");

    // Python would import a file that the sandbox put beside its script.
    let policy = world.read("outgate.toml");
    let in_a_line = format!("'sh', '-c', 'true; python3 {} | head -1'", world.path("make.sh").display());
    for command in ["'python3', './make.sh'", "'sh', './later.sh'", "'sh', '-c', './make.sh a'", &in_a_line] {
        world.write("outgate.toml", policy.replace("'sh', './make.sh'", command));
        Ran::from(user.script("--policy outgate.toml", "true").output().unwrap())
            .exits(125)
            .says("move it outside");
    }
    world.write("key.txt", "a-stored-secret");
    world.write("outgate.toml", policy.replace("'sh', './make.sh'", "'cat', './key.txt'"));
    assert_eq!(
        Ran::from(user.script("--policy outgate.toml", "cat key.txt").output().unwrap()).exits(0).out,
        ""
    );
    world.write("outgate.toml", policy);
    let tools = user.elsewhere.path().display();
    let mut run = user.script(&format!("--policy outgate.toml --write {tools}"), "true");
    Ran::from(run.env("PYTHONPATH", tools.to_string()).output().unwrap())
        .exits(125)
        .says("take it out of PYTHONPATH");
}

fn with_oauth(world: &World, keys: &str) -> String {
    world.write("client", "the client:secret");
    format!(
        "[credentials]\nclient.from_file = 'client'\nrefresh.from_file = 'refresh'
        key.oauth = {{ token_url = 'https://a.ok.test/token', client_id = 'agent', {keys} }}\n{RULE}credential = 'key'"
    )
}

#[test]
fn an_oauth_token_is_renewed_ahead_of_its_expiry_and_withdrawn_after_it() {
    let world = World::new();
    let issued = AtomicU32::new(0);
    world.origin.answer("/token", move |seen| {
        // This server takes the secret only in the form.
        if seen.body
            != b"grant_type=client_credentials&scope=a+b&client_id=agent&client_secret=the+client%3Asecret"
        {
            return Reply { status: 401, ..json_reply(&json!({ "error": "invalid_client" })) };
        }
        match issued.fetch_add(1, Relaxed) {
            number @ 0..2 => {
                json_reply(&json!({ "access_token": format!("access-token-{number}"), "expires_in": 4 }))
            }
            _ => Reply::status(500),
        }
    });
    let up = world.up(&with_oauth(&world, "client_secret = 'client', scope = 'a b'"));
    let mut seen = Vec::new();
    eventually("the expiry", || {
        seen.push(key(&world, &up));
        (seen.last()? == "credential-unavailable").then_some(())
    });
    seen.dedup();
    assert!(seen.ends_with(&["access-token-1".to_owned(), "credential-unavailable".to_owned()]), "{seen:?}");
    assert_eq!(
        world.origin.requests()[0].headers["authorization"],
        "Basic YWdlbnQ6dGhlK2NsaWVudCUzQXNlY3JldA=="
    );
}

#[test]
fn a_refresh_token_that_the_server_replaces_is_kept_for_the_next_run() {
    let world = World::new();
    let current = AtomicU32::new(0);
    world.origin.answer("/token", move |seen| {
        let expected = format!(
            "grant_type=refresh_token&refresh_token=refresh-token-{}&client_id=agent",
            current.load(Relaxed)
        );
        if seen.body != expected.as_bytes() {
            return Reply { status: 400, ..json_reply(&json!({ "error": "invalid_grant" })) };
        }
        let next = current.fetch_add(1, Relaxed) + 1;
        let lifetime = if next == 1 { "2" } else { "3600" };
        let tokens = [format!("access-token-{next}"), format!("refresh-token-{next}")];
        json_reply(&json!({ "access_token": tokens[0], "refresh_token": tokens[1], "expires_in": lifetime }))
    });
    world.write("refresh", "refresh-token-0\n");
    let policy = with_oauth(&world, "refresh_token = 'refresh'");
    let up = world.up(&policy);
    await_key(&world, &up, "access-token-2");
    world.outgate("policy reload").exits(0);
    assert_eq!(key(&world, &up), "access-token-2");
    up.stop();
    let up = world.up(&policy);
    assert_eq!(key(&world, &up), "access-token-3");
    up.stop();
    world.write("refresh", "refresh-token-0\n");
    world.outgate("up --sandbox box").exits(2).says("a.ok.test answered invalid_grant");
}
