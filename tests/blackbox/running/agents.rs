//! Real coding agents, each a fresh install with a made-up key, against a mock of its model's API.
//! The mock has the agent run the task's script in its shell, and then ends the turn.

use outgate_fixtures::{Origin, Reply, Seen};

use super::*;

const KEY: &str = "made-up-model-key-90d1";
const TASK: &str = "sh task.sh";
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

fn event_stream(events: &[Value]) -> Reply {
    let text: String = events
        .iter()
        .map(|event| format!("event: {}\ndata: {event}\n\n", event["type"].as_str().unwrap()))
        .collect();
    Reply::ok(text).with("content-type", "text/event-stream")
}

/// Anthropic's Messages API, streamed. A tool's input comes as pieces of JSON.
fn messages(request: &Value) -> Reply {
    let calls_tool = request["tools"].to_string().contains("\"Bash\"")
        && !request["messages"].to_string().contains("tool_result");
    let (block, delta, stop) = match calls_tool {
        true => (
            json!({ "type": "tool_use", "id": "toolu_1", "name": "Bash", "input": {} }),
            json!({ "type": "input_json_delta", "partial_json": json!({ "command": TASK }).to_string() }),
            "tool_use",
        ),
        false => (
            json!({ "type": "text", "text": "" }),
            json!({ "type": "text_delta", "text": "Finished." }),
            "end_turn",
        ),
    };
    let usage = json!({ "input_tokens": 10, "output_tokens": 1 });
    let id = format!("msg_{}", request["messages"].as_array().unwrap().len());
    let message = json!({ "id": id, "type": "message", "role": "assistant", "model": request["model"], "content": [], "usage": usage });
    event_stream(&[
        json!({ "type": "message_start", "message": message }),
        json!({ "type": "content_block_start", "index": 0, "content_block": block }),
        json!({ "type": "content_block_delta", "index": 0, "delta": delta }),
        json!({ "type": "content_block_stop", "index": 0 }),
        json!({ "type": "message_delta", "delta": { "stop_reason": stop }, "usage": { "output_tokens": 5 } }),
        json!({ "type": "message_stop" }),
    ])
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

/// OpenAI's Responses API, streamed.
fn responses(request: &Value) -> Reply {
    let item = match request["input"].to_string().contains("function_call_output") {
        false => {
            let arguments = json!({ "cmd": TASK, "yield_time_ms": 120_000 }).to_string();
            json!({ "type": "function_call", "call_id": "call_1", "name": "exec_command", "arguments": arguments })
        }
        true => {
            json!({ "type": "message", "role": "assistant", "id": "msg_1", "content": [{ "type": "output_text", "text": "Finished." }] })
        }
    };
    let usage = json!({ "input_tokens": 10, "output_tokens": 5, "total_tokens": 15 });
    event_stream(&[
        json!({ "type": "response.created", "response": { "id": "resp_1" } }),
        json!({ "type": "response.output_item.done", "output_index": 0, "item": item }),
        json!({ "type": "response.completed", "response": { "id": "resp_1", "usage": usage } }),
    ])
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

/// OpenAI's Chat Completions API. mini-swe-agent ends when a command prints its word for that.
fn chat_completions(request: &Value) -> Reply {
    let has_run = request["messages"].as_array().unwrap().iter().any(|message| message["role"] == "tool");
    let command = if has_run { "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT" } else { TASK };
    let function = json!({ "name": "bash", "arguments": json!({ "command": command }).to_string() });
    let message = json!({ "role": "assistant", "content": "Next.", "tool_calls": [{ "id": "call_1", "type": "function", "function": function }] });
    let completion = json!({
        "id": "chat_1", "object": "chat.completion", "created": 1, "model": request["model"],
        "choices": [{ "index": 0, "message": message, "finish_reason": "tool_calls" }],
        "usage": { "prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15 },
    });
    Reply::ok(completion.to_string()).with("content-type", "application/json")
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
