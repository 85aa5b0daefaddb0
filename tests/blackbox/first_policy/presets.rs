//! The presets of `init --agent`. Their real host names lead to mocks, in a network namespace that has only loopback.

use std::os::fd::AsFd;
use std::process::Command;

use outgate_fixtures::Seen;

use super::asking::Terminal;
use super::*;
use crate::support::models::{chat_completions, messages, responses, whole_messages};

const KEY: &str = "made-up-key-90d1c4";

/// Moves this thread, and so all that it starts, into a namespace with no route out.
fn leave_the_network() {
    let mut holder = Command::new("unshare");
    holder
        .args(["--net", "sh", "-c", "ip link set lo up; echo; exec sleep 60"])
        .current_dir(env!("CARGO_TARGET_TMPDIR"));
    let mut holder = Process::start(holder);
    holder.line();
    let namespace = std::fs::File::open(format!("/proc/{}/ns/net", holder.child.id())).unwrap();
    rustix::thread::move_into_link_name_space(
        namespace.as_fd(),
        Some(rustix::thread::LinkNameSpaceType::Network),
    )
    .unwrap();
}

/// A world whose `hosts` lead to one mock.
fn world_with(hosts: &[&str]) -> (World, Origin) {
    leave_the_network();
    let mut world = World::new();
    let mock = Origin::start(&world.authority, hosts).unwrap();
    world.routes = hosts.iter().map(|host| format!("'{host}:443' = '{}'\n", mock.address)).collect();
    world.set_policy("");
    world.write("task.sh", "echo done > result.txt");
    (world, mock)
}

fn answering(mock: &Origin, path: &str, answer: fn(&Value) -> Reply) {
    mock.answer(path, move |seen: &Seen| answer(&serde_json::from_slice(&seen.body).unwrap()));
}

/// A fresh user who has added the preset, with a key in `variable`.
fn user_with<'a>(world: &'a World, preset: &str, variable: &str) -> User<'a> {
    let mut user = User::ordinary(world);
    user.path += &format!(":{TOOLS}/bin");
    Ran::from(user.outgate(&format!("init --agent {preset}")).env(variable, KEY).output().unwrap()).exits(0);
    Ran::from(user.command("git").args(["init", "-q"]).output().unwrap()).exits(0);
    user
}

/// The script must succeed with no denial, and the mock must have had the key.
fn run_cleanly(user: &User<'_>, mock: &Origin, variable: &str, script: &str) -> Ran {
    let mut run = user.script("--id box --ttl 3m --fail-on-refusal", script);
    let ran = Ran::from(run.env(variable, KEY).stdin(std::process::Stdio::null()).output().unwrap()).exits(0);
    assert!(mock.requests().iter().any(|seen| format!("{:?}", seen.headers).contains(KEY)));
    ran
}

fn assert_task_done(world: &World, ran: Ran) {
    assert_eq!(world.read("result.txt"), "done\n", "{ran:?}");
    assert!(!ran.says(" tokens").err.contains("worst case"));
}

/// Starts the agent's full-screen interface, takes it past the question of trusting the folder, and gives it the task.
fn assert_works_interactively(
    world: &World,
    user: &User<'_>,
    command: &str,
    [question, keys, prompt]: [&str; 3],
) {
    std::fs::remove_file(world.path("result.txt")).unwrap();
    let terminal = Terminal::start(user, command);
    terminal.await_text(question);
    std::thread::sleep(std::time::Duration::from_secs(1));
    keys.split(' ').for_each(|key| terminal.press(key));
    terminal.await_text(prompt);
    terminal.press("go-ahead");
    terminal.await_text("go-ahead");
    std::thread::sleep(std::time::Duration::from_secs(1));
    terminal.press("Enter");
    terminal.await_text("Finished.");
    let receipt = Ran::from(user.outgate("sandbox close last").output().unwrap()).rows().remove(0);
    assert_eq!((world.read("result.txt").as_str(), &receipt["receipt"]["refused"]), ("done\n", &json!([])));
}

#[test]
#[ignore = "needs root, git, tmux and tests/install-clients"]
fn claude_code_works_from_its_preset_alone() {
    let (world, mock) = world_with(&["api.anthropic.com"]);
    answering(&mock, "/v1/messages", messages);
    let user = user_with(&world, "claude", "ANTHROPIC_API_KEY");
    assert_task_done(
        &world,
        run_cleanly(&user, &mock, "ANTHROPIC_API_KEY", "claude --allowedTools=Bash -p task"),
    );
    let command = format!("ANTHROPIC_API_KEY={KEY} outgate run -- claude --allowedTools=Bash");
    assert_works_interactively(&world, &user, &command, ["trust", "Down Enter", "shortcuts"]);
}

#[test]
#[ignore = "needs root, git, tmux and tests/install-clients"]
fn codex_works_from_its_preset_alone() {
    let (world, mock) = world_with(&["api.openai.com"]);
    answering(&mock, "/v1/responses", responses);
    let user = user_with(&world, "codex", "OPENAI_API_KEY");
    assert_task_done(&world, run_cleanly(&user, &mock, "OPENAI_API_KEY", "codex exec task"));
    let command = format!("OPENAI_API_KEY={KEY} outgate run -- codex");
    assert_works_interactively(&world, &user, &command, ["rust", "Enter", "shortcuts"]);
}

#[test]
#[ignore = "needs root, git and tests/install-clients"]
fn mini_swe_agent_works_from_its_preset_alone_with_either_key() {
    for (host, variable) in [("api.anthropic.com", "ANTHROPIC_API_KEY"), ("api.openai.com", "OPENAI_API_KEY")]
    {
        let (world, mock) = world_with(&[host]);
        answering(&mock, "/v1/messages", whole_messages);
        answering(&mock, "/v1/chat/completions", chat_completions);
        let user = user_with(&world, "mini-swe-agent", variable);
        assert_task_done(
            &world,
            run_cleanly(&user, &mock, variable, "mini --yolo --exit-immediately -t task"),
        );
    }
}

#[test]
#[ignore = "needs root, git, gh and curl"]
fn the_github_preset_reads_with_git_gh_and_curl_and_writes_nothing() {
    let assets = "release-assets.githubusercontent.com";
    let (world, mock) = world_with(&["github.com", "api.github.com", "raw.githubusercontent.com", assets]);
    serve_repository(&world, &mock);
    mock.serve(Origin::ANY_OTHER_PATH, Reply::ok("{\"data\":{}}").with("content-type", "application/json"));
    mock.serve(
        "/team/app/releases/download/v1/tool",
        Reply::status(302).with("location", &format!("https://{assets}/1/2?sig=3")),
    );
    let user = user_with(&world, "github", "GH_TOKEN");
    let reads = "git clone -q https://github.com/team/app.git copy; gh api repos/team/app; gh api graphql -f query='{ viewer { login } }'
        curl -sSf https://raw.githubusercontent.com/team/app/main/README; curl -sSfL https://github.com/team/app/releases/download/v1/tool";
    run_cleanly(&user, &mock, "GH_TOKEN", reads);
    let before = mock.requests().len();
    let writes = "cd copy; ! git push origin HEAD:refs/heads/new; ! gh api repos/team/app/issues -f title=a; ! gh api graphql -f query='mutation { a }'";
    Ran::from(user.script("", writes).env("GH_TOKEN", KEY).output().unwrap()).exits(0);
    assert_eq!(mock.requests().len(), before);
}

#[test]
#[ignore = "needs root, git and tests/install-clients"]
fn the_hugging_face_preset_lets_the_hubs_own_client_download_a_model() {
    let storage = "cas-bridge.xethub.hf.co";
    let (world, mock) = world_with(&["huggingface.co", storage]);
    let commit = "c".repeat(40);
    let files = json!([{ "rfilename": "config.json" }, { "rfilename": "model.bin" }]);
    mock.serve(
        "/api/models/team/tiny/revision/main",
        Reply::ok(json!({ "id": "team/tiny", "sha": commit, "siblings": files }).to_string()),
    );
    let file = |path: &str, size: u32, oid: &str| json!({ "type": "file", "path": path, "size": size, "oid": oid.repeat(40) });
    mock.serve(
        &format!("/api/models/team/tiny/tree/{commit}"),
        Reply::ok(json!([file("config.json", 2, "a"), file("model.bin", 7, "b")]).to_string()),
    );
    // As the hub does, it sends a small file to its own cache, and a large one to its storage.
    let cached = format!("/api/resolve-cache/models/team/tiny/{commit}/config.json");
    let redirect =
        |status, to: &str| Reply::status(status).with("location", to).with("x-repo-commit", &commit);
    mock.serve(&format!("/team/tiny/resolve/{commit}/config.json"), redirect(307, &cached));
    mock.serve(&cached, Reply::ok("{}").with("etag", "\"aaaa\"").with("x-repo-commit", &commit));
    let large = redirect(302, &format!("https://{storage}/xet-bridge-us/1/2?X-Amz-Signature=3&Expires=4"));
    mock.serve(
        &format!("/team/tiny/resolve/{commit}/model.bin"),
        large.with("x-linked-etag", "\"bbbb\"").with("x-linked-size", "7"),
    );
    mock.serve("/xet-bridge-us/1/2", Reply::ok("weights"));
    let mut user = user_with(&world, "huggingface", "HF_TOKEN");
    user.path = format!("{TOOLS}/python-agents/bin:{}", user.path);
    let ran = run_cleanly(
        &user,
        &mock,
        "HF_TOKEN",
        "hf download --quiet team/tiny --local-dir tiny > /dev/null; cat tiny/config.json tiny/model.bin",
    );
    assert_eq!(ran.out, "{}weights");
}

#[test]
fn every_preset_is_valid_alone_and_together_with_no_warning_and_is_added_once() {
    let names = ["claude", "codex", "mini-swe-agent", "github", "huggingface"];
    for has_keys in [false, true] {
        for chosen in names.chunks(1).chain([&names[..]]) {
            let world = World::new();
            let outgate = |words: &str| {
                let mut command = world.command(words);
                command.env_clear().envs(
                    ["OPENAI_API_KEY", "GITHUB_TOKEN", "HF_TOKEN"]
                        .map(|name| (name, KEY))
                        .into_iter()
                        .filter(|_| has_keys),
                );
                Ran::from(command.output().unwrap()).exits(0)
            };
            let init = format!("init --agent {}", chosen.join(" --preset "));
            outgate(&init);
            let first = world.read("outgate.toml");
            assert!(!outgate("policy lint").err.contains("warning") && !first.contains(KEY));
            outgate(&init).says("has that already");
            assert_eq!(world.read("outgate.toml"), first);
            let edited = first.replace("[443]", "[8443]");
            world.write("outgate.toml", &edited);
            outgate(&init);
            assert_eq!(world.read("outgate.toml"), edited);
        }
    }
}
