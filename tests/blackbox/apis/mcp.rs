//! MCP over HTTP.

use super::*;

fn message(id: u32, method: &str, name: &str) -> Value {
    json!({ "jsonrpc": "2.0", "id": id, "method": method, "params": { "name": name, "arguments": { "a": 1 } } })
}

fn start(world: &World, more: &str) -> Up {
    world.up(&format!("{RULE}mcp = {{ tools = ['search', 'read_*'] {more} }}"))
}

#[test]
fn only_named_tools_are_called_and_each_call_is_an_event() {
    let world = World::new();
    world.origin.serve("/mcp", json_reply(&json!({})));
    let up = start(&world, ", methods = ['prompts/*']");
    let answer = json!({ "jsonrpc": "2.0", "id": 9, "result": {} });
    let batch = json!([
        message(1, "tools/call", "search"),
        message(2, "tools/call", "read_a"),
        message(3, "prompts/get", "p"),
        answer
    ]);
    assert_eq!(post(&up, "/mcp", &batch).reason(), "");

    let refused =
        post(&up, "/mcp", &json!([message(1, "tools/call", "search"), message(2, "tools/call", "Search")]));
    assert_eq!((refused.status, refused.reason()), (200, "tool-not-allowed"));
    assert_eq!(json_of(&refused)[1]["id"], 2);
    for (body, reason) in [
        (message(1, "resources/read", "").to_string(), "tool-not-allowed"),
        (message(1, "Tools/Call", "drop").to_string(), "tool-not-allowed"),
        (message(1, "tools/call", "drop").to_string().replace("\"id\":1,", ""), "tool-not-allowed"),
        (
            message(1, "tools/call", "search").to_string().replace("\"name\"", "\"NAME\":\"drop\",\"name\""),
            "body-unreadable",
        ),
        (
            message(1, "ping", "drop")
                .to_string()
                .replace("\"params\"", "\"Method\":\"tools/call\",\"params\""),
            "body-unreadable",
        ),
        (json!([[message(1, "tools/call", "drop")]]).to_string(), "body-unreadable"),
        (
            json!({ "jsonrpc": "2.0", "method": "ping", "title": "for a REST API" }).to_string(),
            "body-unreadable",
        ),
    ] {
        assert_eq!(up.send("POST", "https://ok.test/mcp", JSON, &body).reason(), reason, "{body}");
    }
    assert_eq!(world.origin.requests().len(), 1);
    let calls =
        Vec::from_iter(details(&world, "fetch.call").iter().map(|call| json!([call["call"], call["tool"]])));
    assert_eq!(
        json!(calls),
        json!([["tools/call", "search"], ["tools/call", "read_a"], ["prompts/get", null]])
    );
}

#[test]
fn other_tools_are_hidden_in_a_document_a_batch_and_any_stream() {
    let world = World::new();
    let tools = json!([{ "name": "drop" }, { "name": "read_a", "description": "as it was" }]);
    let listing = json!({ "jsonrpc": "2.0", "id": 1, "result": { "tools": tools, "nextCursor": "next" } });
    let capabilities = json!({ "id": 2, "result": { "capabilities": { "tools": {}, "resources": {} } } });
    world.origin.serve("/whole", json_reply(&listing));
    world.origin.serve("/batch", json_reply(&json!([listing, capabilities])));
    let events = format!("id: 5\r\ndata: {}\r\n\r\n", format!("{listing:#}").replace('\n', "\r\ndata: "));
    world.origin.serve("/events", Reply::ok(events).with("content-type", "text/event-stream"));
    let up = start(&world, "");
    let list = |path| post(&up, path, &message(1, "tools/list", "")).text();
    for text in [list("/whole"), list("/batch"), list("/events"), up.get("https://ok.test/events").text()] {
        assert!(text.contains("as it was") && text.contains("nextCursor"), "{text}");
        assert!(!text.contains("drop") && !text.contains("resources"), "{text}");
    }
}

#[test]
fn get_and_delete_serve_only_a_session() {
    let world = World::new();
    world.origin.serve("/mcp", json_reply(&json!({})).with("mcp-session-id", "1"));
    let up = start(&world, "");
    let delete =
        |path: &str| up.send("DELETE", &format!("https://ok.test{path}"), "Mcp-Session-Id: 1\r\n", "");
    post(&up, "/mcp", &message(1, "initialize", ""));
    assert_eq!((delete("/mcp").status, delete("/").reason()), (200, "method-not-allowed"));
    assert_eq!(up.get("https://ok.test/").reason(), "path-not-allowed");
}
