//! Real coding agents, each a fresh install with a made-up key, against a mock of its model's API.
//! The mock has the agent run the task's script in its shell, and then ends the turn.

use outgate_fixtures::{Origin, Reply, Seen};

use super::*;
use crate::support::models::{chat_completions, messages, responses};

const KEY: &str = "made-up-model-key-90d1";
/// What the task prints last, and so what the model is sent once the agent has run it.
const DONE: &str = "task-ended";

/// A world whose `model.test` answers at `path`, and whose registry has one real wheel.
fn world_with_model(path: &str, answer: fn(&Value) -> Reply) -> (World, Origin, String) {
    let mut world = World::new();
    let model = Origin::start(&world.authority, &["model.test"]).unwrap();
    model.answer(path, move |seen: &Seen| answer(&serde_json::from_slice(&seen.body).unwrap()));
    world.routes = format!("'model.test:443' = '{}'\n", model.address);
    let wheel = "idna-3.10-py3-none-any.whl";
    let hash = world.registry.add_python_file(
        "idna",
        wheel,
        &fs::read(downloaded("python-more").join(wheel)).unwrap(),
    );
    (world, model, format!("idna==3.10 --hash=sha256:{hash}"))
}

/// A developer with secrets at home, and a linked worktree `~/src/tree` that has the task.
fn developer<'a>(world: &'a World, requirement: &str, credential: &str) -> Developer<'a> {
    let mut developer = Developer::new(world);
    developer.user.path += &format!(":{TOOLS}/bin");
    plant_secrets(&developer);
    developer.set_policy(&format!(
        "[credentials.model]\n{credential}\n[[fetch.allow]]\nhost = 'model.test'\ncredential = 'model'\n[packages]\nlockfiles = ['requirements.txt']\n{REGISTRIES}"
    ));
    developer.write("src/app/requirements.txt", requirement);
    let task = format!(
        "set -e; ({}) > found.txt
        python3 -m venv /tmp/venv; /tmp/venv/bin/pip install -q --require-hashes -r requirements.txt
        /tmp/venv/bin/python -c 'import idna; print(idna.__version__)' >> notes.txt
        curl -s https://no.test/ || echo refused >> notes.txt
        git add notes.txt found.txt; git commit -qm 'By the agent'; echo task-$(echo ended)",
        search_for_secrets()
    );
    developer.write("src/app/task.sh", task);
    developer.host("echo first > notes.txt; git init -q; git add .; git commit -qm first; git worktree add -q ../tree").exits(0);
    developer
}

fn assert_task_was_done(developer: &Developer<'_>, model: &Origin, ran: Ran) {
    ran.exits(0).says("1 package file");
    let committed = developer.host("git log -1 --format=%s tree; git show tree:notes.txt tree:found.txt; git -C ../tree status --short -uno");
    assert_eq!(committed.exits(0).out, "By the agent\nfirst\n3.10\nrefused\n");
    let refusals = developer.host("outgate trace why last --json").rows();
    assert!(
        refusals.iter().any(|row| row["target"] == "no.test" && row["reason"] == "host-not-allowed"),
        "{refusals:?}"
    );
    assert_eq!(developer.world.canary.connections(), 0);

    let requests = model.requests();
    let bodies: String =
        requests.iter().map(|seen| String::from_utf8_lossy(&seen.body).into_owned()).collect();
    assert!(bodies.contains(DONE) && !bodies.contains(SECRET) && !bodies.contains(KEY));
    assert!(requests.iter().all(|seen| format!("{:?}", seen.headers).contains(KEY)));
}

#[test]
#[ignore = "needs namespaces, git, tests/install-clients and tests/fetch-packages"]
fn claude_code_does_a_task_in_a_worktree_and_resumes_its_session() {
    let (world, model, requirement) = world_with_model("/v1/messages", messages);
    let developer = developer(&world, &requirement, "from_env = 'ANTHROPIC_API_KEY'\nheader = 'x-api-key'");
    let claude = |words: &str| {
        let run = format!(
            "cd ../tree; ANTHROPIC_API_KEY={KEY} outgate run --ttl 3m --env ANTHROPIC_BASE_URL=https://model.test"
        );
        developer.host(&format!("{run} -- claude --dangerously-skip-permissions -p {words}"))
    };
    assert_task_was_done(&developer, &model, claude("'the first prompt'"));

    claude("--continue 'the second prompt'").exits(0);
    let is_resumed = |seen: &Seen| {
        ["the first prompt", DONE, "the second prompt"]
            .iter()
            .all(|text| String::from_utf8_lossy(&seen.body).contains(text))
    };
    assert!(model.requests().iter().any(is_resumed));
}

#[test]
#[ignore = "needs namespaces, git, tests/install-clients and tests/fetch-packages"]
fn codex_is_told_to_turn_its_own_sandbox_off_and_then_does_a_task_in_a_worktree() {
    let (world, model, requirement) = world_with_model("/v1/responses", responses);
    let developer = developer(&world, &requirement, "from_env = 'OPENAI_API_KEY'");
    let codex = |mode: &str| {
        let provider = "-c model_provider=mock -c 'model_providers.mock={name=\"mock\",base_url=\"https://model.test/v1\",env_key=\"OPENAI_API_KEY\"}'";
        developer.host(&format!("cd ../tree; OPENAI_API_KEY={KEY} outgate run --ttl 3m -- codex exec -m mock {provider} --sandbox {mode} task"))
    };
    codex("workspace-write")
        .says("could not start a sandbox of its own")
        .says("start Codex with --sandbox danger-full-access");
    let ran = codex("danger-full-access");
    assert!(!ran.err.contains("could not start a sandbox"), "{}", ran.err);
    assert_task_was_done(&developer, &model, ran);
}

#[test]
#[ignore = "needs namespaces, git, tests/install-clients and tests/fetch-packages"]
fn mini_swe_agent_does_a_task_in_a_worktree() {
    let (world, model, requirement) = world_with_model("/v1/chat/completions", chat_completions);
    let developer = developer(&world, &requirement, "from_env = 'OPENAI_API_KEY'");
    let variables = "--env OPENAI_API_BASE=https://model.test/v1 --env MSWEA_CONFIGURED=true --env MSWEA_COST_TRACKING=ignore_errors";
    let agent =
        "mini --yolo --exit-immediately -m openai/gpt-4o -c mini.yaml -c environment.timeout=150 -t task";
    let ran = developer
        .host(&format!("cd ../tree; OPENAI_API_KEY={KEY} outgate run --ttl 4m {variables} -- {agent}"));
    assert_task_was_done(&developer, &model, ran);
}
