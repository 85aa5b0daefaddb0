use outgate_policy::{Endpoint, Policy, Provider, Reason, Refusal};
use outgate_trace::Tokens;
use serde_json::{Value, json};

use super::*;

fn judged(keys: &str, endpoint: Endpoint, body: &str) -> Result<Call, Refusal> {
    let provider = if endpoint == Endpoint::Messages { "anthropic" } else { "openai" };
    let policy = Policy::parse(&format!(
        "version = 1\n[[fetch.allow]]\nhost = 'a.test'\nmeter = '{provider}'\n{keys}"
    ))
    .unwrap();
    judge(policy.profiles["default"].rules[0].meter().unwrap(), endpoint, body.as_bytes(), &|| false)
}

fn reason(keys: &str, endpoint: Endpoint, body: &Value) -> Option<Reason> {
    judged(keys, endpoint, &body.to_string()).err().map(|refusal| refusal.reason)
}

#[test]
fn the_providers_reach_is_found_wherever_it_stands() {
    let url = "https://no.test/";
    let image = json!({ "type": "image", "source": { "type": "url", "url": url } });
    let added =
        json!({ "type": "tool_addition", "tool": { "definition": { "type": "later_tool_20300101" } } });
    for (endpoint, body, can_be_stripped) in [
        (Endpoint::Messages, json!({ "tools": [{ "type": "web_fetch_20250910" }] }), true),
        (Endpoint::Messages, json!({ "mcp_servers": [{ "url": url }] }), true),
        (Endpoint::Messages, json!({ "container": { "skills": [] } }), true),
        (
            Endpoint::Messages,
            json!({ "messages": [{ "content": [{ "type": "tool_result", "content": [image] }] }] }),
            false,
        ),
        (Endpoint::Messages, json!({ "messages": [{ "content": [added] }] }), false),
        (Endpoint::Responses, json!({ "input": [{ "Tools": [{ "type": " Later_Tool" }] }] }), true),
        (Endpoint::Responses, json!({ "tools": { "type": "web_search" } }), false),
        (
            Endpoint::Responses,
            json!({ "tools": [{ "type": "shell", "environment": { "type": "container_auto" } }] }),
            true,
        ),
        (
            Endpoint::Responses,
            json!({ "input": [{ "tools": [{ "type": "namespace", "tools": [{ "type": "mcp" }] }] }] }),
            true,
        ),
        (Endpoint::Responses, json!({ "input": [{ "type": "web_search_preview" }] }), true),
        (
            Endpoint::Responses,
            json!({ "input": [{ "type": "tool_use", "input": [{ "file_url": url }] }] }),
            false,
        ),
        (Endpoint::Responses, json!({ "prompt": { "id": "stored" } }), false),
        (Endpoint::Counting, json!({ "input": [{ "output": [{ "image_url": url }] }] }), false),
        (
            Endpoint::Completions,
            json!({ "messages": [{ "content": [{ "image_url": { "url": url } }] }] }),
            false,
        ),
        (Endpoint::Completions, json!({ "web_search_options": {} }), true),
        (Endpoint::Completions, json!({ "tools": [{ "googleSearch": {} }] }), true),
        (Endpoint::Completions, json!({ "model": "small", "models": ["small:online"] }), false),
        (
            Endpoint::Completions,
            json!({ "messages": [{ "content": [{ "file": { "file_data": url } }] }] }),
            false,
        ),
        (Endpoint::Completions, json!({ "model": "small-search-preview" }), false),
    ] {
        assert_eq!(reason("", endpoint, &body), Some(Reason::BodyDenied), "{body}");
        assert_eq!(reason("allow_provider_reach = ['*']", endpoint, &body), None, "{body}");
        let stripped = judged("provider_reach = 'strip'", endpoint, &body.to_string());
        assert_eq!(stripped.is_ok(), can_be_stripped, "{body}");
        for call in stripped.into_iter() {
            assert!(
                call.stripped.len() == 1 && judged("", endpoint, &call.rewritten.unwrap()).is_ok(),
                "{body}"
            );
        }
    }
}

#[test]
fn what_an_agent_really_sends_passes_unchanged() {
    let schema = json!({ "properties": { "type": { "type": "url" }, "image_url": { "type": "string" } } });
    let history = json!([
        { "type": "tool_use", "input": { "type": "url", "tools": [{ "type": "web_search" }], "Type": 1 } },
        { "type": "web_search_tool_result", "content": [{ "type": "web_search_result", "url": "https://a.test/" }] },
        { "type": "image", "source": { "type": "base64", "media_type": "image/png", "data": "AAAA" } },
        { "type": "text", "text": "{\"type\": \"web_search\"}" },
    ]);
    let anthropic = json!({
        "tools": [{ "name": "WebSearch", "input_schema": schema }, { "type": "bash_20250124" }],
        "messages": [{ "content": history }],
        "mcp_servers": [],
    });
    let openai = json!({
        "tools": [{ "type": "function", "parameters": schema }, { "type": "shell" }, { "type": "custom", "format": { "type": "grammar" } }],
        "input": [{ "content": [{ "image_url": "data:image/png;base64,AAAA" }] }, { "type": "web_search_call" }],
        "text": { "format": { "type": "json_schema", "schema": schema } },
    });
    for (endpoint, body) in [(Endpoint::Messages, anthropic), (Endpoint::Responses, openai)] {
        // A tool's output that was cut in the middle of a character leaves half a surrogate pair.
        let call = judged("", endpoint, &body.to_string().replace("AAAA", "\\ud83d")).unwrap();
        assert!(call.rewritten.is_none() && call.ceiling.unwrap().input < 10_000, "{call:?}");
    }
}

#[test]
fn stripping_keeps_all_else_as_it_came() {
    let strip =
        |body| judged("provider_reach = 'strip'", Endpoint::Responses, body).unwrap().rewritten.unwrap();
    assert_eq!(
        strip(r#"{"z":1.50,"tools":[{"type":"web_search"},{"type":"function", "b":1e3,"a":"\u00e9"}]}"#),
        r#"{"z":1.50,"tools":[{"type":"function", "b":1e3,"a":"\u00e9"}]}"#
    );
    assert_eq!(strip(r#"{"tools":[{"type":"mcp"}],"tool_choice":"auto","input":"a"}"#), r#"{"input":"a"}"#);
}

#[test]
fn every_model_that_could_answer_must_be_allowed() {
    let keys = "models = ['small-*']\nallow_provider_reach = ['advisor*']";
    assert_eq!(
        reason(
            keys,
            Endpoint::Messages,
            &json!({ "model": "small-1", "fallbacks": [{ "model": "small-2" }] })
        ),
        None
    );
    for body in [
        json!({}),
        json!({ "model": "xsmall-1" }),
        json!({ "model": "small-1", "fallbacks": [{ "model": "large" }] }),
        json!({ "model": "small-1", "fallbacks": "default" }),
        json!({ "model": "small-1", "models": ["large"] }),
        json!({ "model": "small-1", "tools": [{ "type": "advisor_20260301", "model": "large" }] }),
    ] {
        assert_eq!(reason(keys, Endpoint::Messages, &body), Some(Reason::ModelNotAllowed), "{body}");
    }
    let deep = format!("{{\"model\":\"small-1\",\"a\":{}{}}}", "[".repeat(9000), "]".repeat(9000));
    for body in
        [r#"{"model":"small-1","model":"large"}"#, r#"{"model":["small-1"]}"#, "[]", "", "{}{}", &deep]
    {
        assert_eq!(
            judged(keys, Endpoint::Messages, body).unwrap_err().reason,
            Reason::BodyUnreadable,
            "{body:.40}"
        );
    }
}

#[test]
fn the_worst_case_covers_what_the_body_does_not_show() {
    let ceiling = |endpoint, body: Value| judged("", endpoint, &body.to_string()).unwrap().ceiling.unwrap();
    assert_eq!(ceiling(Endpoint::Messages, json!({ "max_tokens": 10 })).total(), 17 + 10);
    assert_eq!(ceiling(Endpoint::Completions, json!({ "max_tokens": 10, "n": 3 })).output, 30);
    assert_eq!(ceiling(Endpoint::Embeddings, json!({})).output, 0);
    for body in [
        json!({}),
        json!({ "max_tokens": 1 }),
        json!({ "max_output_tokens": -1 }),
        json!({ "max_output_tokens": "9" }),
    ] {
        assert_eq!(ceiling(Endpoint::Responses, body).output, 128_000);
    }
    assert!(ceiling(Endpoint::Responses, json!({ "input": [{ "file_id": "f" }] })).input > 1_000_000);
    let with_earlier = |body: Value| {
        let call = judged("", Endpoint::Responses, &body.to_string()).unwrap();
        call.whole_ceiling(|id| id.starts_with("own").then_some(500)).unwrap().input
            - call.ceiling.unwrap().input
    };
    assert_eq!(with_earlier(json!({ "previous_response_id": "own" })), 500);
    assert_eq!(with_earlier(json!({ "previous_response_id": "other" })), 1_050_000);
    let items = |id: &str| json!({ "input": [{ "id": "own-1" }, { "type": "item_reference", "id": id }] });
    assert_eq!([with_earlier(items("own-2")), with_earlier(items("other"))], [1000, 1_050_000]);
    let falling_back =
        json!({ "max_tokens": 1, "fallbacks": [{ "model": "a", "max_tokens": 900 }, { "model": "b" }] });
    assert_eq!(ceiling(Endpoint::Messages, falling_back).output, 902);
}

/// The cost is the same in pieces of any size. The call's ceiling is 1,000 in and 100 out.
fn cost(provider: Provider, response: &str, has_ended: bool) -> Cost {
    let costs = [1, 7, usize::MAX].map(|size| {
        let mut reader = UsageReader::new(provider, !response.starts_with('{'));
        response.as_bytes().chunks(size).for_each(|piece| reader.push(piece));
        if has_ended {
            reader.end();
        }
        reader.cost(Ceiling { input: 1000, output: 100 })
    });
    assert!(costs.iter().all(|cost| *cost == costs[0]), "{costs:?}");
    costs[0]
}

fn exact(input: u64, output: u64, cached: u64, charged: u64) -> Cost {
    Cost { tokens: Tokens { input, output, cached }, charged, is_worst_case: false }
}

#[test]
fn anthropics_usage_is_read_whole_and_streamed() {
    let usage = json!({ "input_tokens": 10, "cache_creation_input_tokens": 2, "cache_read_input_tokens": 30, "output_tokens": 1 });
    let start = format!(
        "event: message_start\ndata: {}\n\n",
        json!({ "type": "message_start", "message": { "usage": usage } })
    );
    let end = json!({ "type": "message_delta", "usage": { "input_tokens": null, "output_tokens": 9 } });
    assert_eq!(
        cost(Provider::Anthropic, &format!("{start}data: {end}\r\n\r\n"), false),
        exact(12, 9, 30, 51)
    );
    for has_ended in [false, true] {
        assert_eq!(
            cost(Provider::Anthropic, &start, has_ended),
            Cost { is_worst_case: true, ..exact(12, 1, 30, 142) }
        );
    }
    let iterations =
        json!([{ "input_tokens": 500, "output_tokens": 50 }, { "input_tokens": 5, "output_tokens": 6 }]);
    let compacted = json!({ "usage": { "input_tokens": 5, "output_tokens": 6, "iterations": iterations } });
    assert_eq!(cost(Provider::Anthropic, &compacted.to_string(), false), exact(505, 56, 0, 561));
}

#[test]
fn what_the_model_or_the_sandbox_writes_is_never_taken_for_usage() {
    let fake = json!({ "usage": { "input_tokens": 1, "output_tokens": 1 } });
    let text = format!("\\\"}}]}} {fake}\n\ndata: {fake}\n\n").repeat(3000);
    let usage =
        json!({ "input_tokens": 40, "output_tokens": 5, "input_tokens_details": { "cached_tokens": 32 } });
    let mut response =
        json!({ "instructions": text, "output": [fake, { "text": text }], "usage": usage, "vars": fake });
    assert_eq!(cost(Provider::OpenAi, &response.to_string(), true), exact(40, 5, 32, 45));
    let event = json!({ "type": "response.completed", "response": response });
    assert_eq!(cost(Provider::OpenAi, &format!("data: {event}\n\n"), false), exact(40, 5, 32, 45));

    let worst = Cost { charged: 1100, is_worst_case: true, ..Cost::default() };
    response["status"] = "queued".into();
    for unread in [
        response.to_string(),
        "{\"usage\":{\"input_tokens\":1}}".to_owned(),
        fake.to_string().replace("}}", "}"),
    ] {
        assert_eq!(cost(Provider::OpenAi, &unread, true), worst);
    }
}

#[test]
fn a_chat_streams_usage_counts_only_once_the_stream_has_ended() {
    let chunk = "data: {\"choices\":[],\"usage\":{\"prompt_tokens\":4,\"completion_tokens\":2}}\n\n";
    assert_eq!(cost(Provider::OpenAi, &format!("{chunk}data: [DONE]\n\n"), false), exact(4, 2, 0, 6));
    assert_eq!(cost(Provider::OpenAi, chunk, false).charged, 104);
}
