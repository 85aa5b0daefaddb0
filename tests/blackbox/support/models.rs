//! Mocks of the models' APIs. Each has the agent run `sh task.sh` in its shell, and then ends the turn.

use outgate_fixtures::Reply;
use serde_json::{Value, json};

const TASK: &str = "sh task.sh";

fn event_stream(events: &[Value]) -> Reply {
    let text: String = events
        .iter()
        .map(|event| format!("event: {}\ndata: {event}\n\n", event["type"].as_str().unwrap()))
        .collect();
    Reply::ok(text).with("content-type", "text/event-stream")
}

/// Anthropic's Messages API, streamed. A tool's input comes as pieces of JSON.
pub(crate) fn messages(request: &Value) -> Reply {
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

/// OpenAI's Responses API, streamed.
pub(crate) fn responses(request: &Value) -> Reply {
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

/// OpenAI's Chat Completions API. mini-swe-agent ends when a command prints its word for that.
pub(crate) fn chat_completions(request: &Value) -> Reply {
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

/// Anthropic's Messages API, whole, as mini-swe-agent calls it.
pub(crate) fn whole_messages(request: &Value) -> Reply {
    let has_run = request["messages"].to_string().contains("tool_result");
    let command = if has_run { "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT" } else { TASK };
    let message = json!({
        "id": "msg_1", "type": "message", "role": "assistant", "model": request["model"], "stop_reason": "tool_use",
        "content": [{ "type": "tool_use", "id": format!("toolu_{has_run}"), "name": "bash", "input": { "command": command } }],
        "usage": { "input_tokens": 10, "output_tokens": 5 },
    });
    Reply::ok(message.to_string()).with("content-type", "application/json")
}
