"""Loopback servers for the official clients: the two model APIs, a forge, and MCP servers made with the official SDK.

It prints the port of each on a line. The model APIs and the forge speak TLS, with the certificate in the working folder.
"""

import asyncio
import hashlib
import json
import socket
import ssl
from base64 import b64encode

import uvicorn
from mcp.server.mcpserver import MCPServer
from mcp.server.transport_security import TransportSecuritySettings
from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route, WebSocketRoute
from starlette.websockets import WebSocketDisconnect

KEY = "the-real-api-key"
calls = 0
objects = {}


def size():
    """Each call uses another number of tokens, so that no two totals agree by chance."""
    global calls
    calls += 1
    return calls * 100


def events(*items):
    async def lines():
        for item in items:
            name = f"event: {item['type']}\n" if isinstance(item, dict) and "type" in item else ""
            yield f"{name}data: {item if isinstance(item, str) else json.dumps(item)}\n\n"
            await asyncio.sleep(0.01)

    return StreamingResponse(lines(), media_type="text/event-stream")


async def messages(request):
    assert request.headers["x-api-key"] == KEY
    body = await request.json()
    used = size()
    usage = {"input_tokens": used, "cache_creation_input_tokens": 3, "cache_read_input_tokens": used // 2, "output_tokens": 1}
    message = {"id": "m", "type": "message", "role": "assistant", "model": body["model"], "content": [], "usage": usage}
    if not body.get("stream"):
        return JSONResponse(message)
    return events(
        {"type": "message_start", "message": message},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "hello"}},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": used // 10}},
        {"type": "message_stop"},
    )


async def completions(request):
    assert request.headers["authorization"] == f"Bearer {KEY}"
    body = await request.json()
    used = size()
    usage = {"prompt_tokens": used, "completion_tokens": 7, "total_tokens": used + 7, "prompt_tokens_details": {"cached_tokens": 9}}
    if not body.get("stream"):
        return JSONResponse({"choices": [{"index": 0, "message": {"role": "assistant", "content": "hello"}}], "usage": usage})
    last = [{"choices": [], "usage": usage}] if body.get("stream_options", {}).get("include_usage") else []
    return events({"choices": [{"index": 0, "delta": {"content": "hello"}}]}, *last, "[DONE]")


def response_events(body):
    assert all(tool["type"] == "function" for tool in body.get("tools", []))
    used = size()
    usage = {"input_tokens": used, "output_tokens": 11, "total_tokens": used + 11, "input_tokens_details": {"cached_tokens": 5}}
    response = {"id": "r", "object": "response", "status": "in_progress", "output": [], "usage": None}
    done = response | {"status": "completed", "usage": usage}
    return {"type": "response.created", "response": response}, {"type": "response.completed", "response": done}


async def responses(request):
    body = await request.json()
    both = response_events(body)
    return events(*both) if body.get("stream") else JSONResponse(both[1]["response"])


async def responses_socket(client):
    assert client.headers["authorization"] == f"Bearer {KEY}"
    await client.accept()
    try:
        while True:
            for event in response_events(await client.receive_json()):
                await client.send_json(event)
    except WebSocketDisconnect:
        pass


async def graphql(request):
    assert request.headers["authorization"] == f"Bearer {KEY}"
    query = (await request.json())["query"]
    if "addComment" in query:
        return JSONResponse({"data": {"addComment": {"commentEdge": {"node": {"url": "https://forge.test/comment"}}}}})
    issue = {"__typename": "Issue", "id": "I", "number": 1, "title": "first", "url": "https://forge.test/1", "state": "OPEN"}
    repository = {"hasIssuesEnabled": True, "issue": {key: value for key, value in issue.items() if key in query}}
    return JSONResponse({"data": {"repository": repository}})


async def lfs_batch(request):
    """GitLab repeats the request's own header, and Gitea issues a ticket."""
    assert request.headers["authorization"] == "Basic " + b64encode(f"agent:{KEY}".encode()).decode()
    body = await request.json()
    header = request.headers["authorization"] if request.path_params["name"] == "echoing" else "Bearer a-ticket"

    def action(item):
        href = str(request.url).replace("batch", item["oid"])
        return {body["operation"]: {"href": href, "header": {"Authorization": header}}}

    listed = [item | {"actions": action(item)} for item in body["objects"]]
    return JSONResponse({"objects": listed}, media_type="application/vnd.git-lfs+json")


async def lfs_object(request):
    is_echoing = request.path_params["name"] == "echoing"
    expected = "Basic " + b64encode(f"agent:{KEY}".encode()).decode() if is_echoing else "Bearer a-ticket"
    assert request.headers["authorization"] == expected
    if request.method == "PUT":
        data = await request.body()
        objects[hashlib.sha256(data).hexdigest()] = data
        return Response()
    return Response(objects.pop(request.path_params["oid"]))


def tools():
    server = MCPServer("tools")
    server.tool(name="search")(lambda words: f"found {words}")
    server.tool(name="delete_all")(lambda: "deleted")
    server.resource("file:///private", name="private")(lambda: "private")
    return server


async def main():
    routes = [
        Route("/v1/messages", messages, methods=["POST"]),
        Route("/v1/chat/completions", completions, methods=["POST"]),
        Route("/v1/responses", responses, methods=["POST"]),
        WebSocketRoute("/v1/responses", responses_socket),
        Route("/api/graphql", graphql, methods=["POST"]),
        Route("/{name}.git/info/lfs/objects/batch", lfs_batch, methods=["POST"]),
        Route("/{name}.git/info/lfs/objects/{oid}", lfs_object, methods=["GET", "PUT"]),
    ]
    any_host = TransportSecuritySettings(enable_dns_rebinding_protection=False)
    tls = {"ssl_certfile": "leaf.pem", "ssl_keyfile": "key.pem", "ssl_version": ssl.PROTOCOL_TLS_SERVER}
    serving = []
    for app, options in [
        (Starlette(routes=routes), tls),
        (tools().streamable_http_app(transport_security=any_host), {}),
        (tools().streamable_http_app(transport_security=any_host, json_response=True), {}),
        (tools().sse_app(transport_security=any_host), {}),
    ]:
        listener = socket.create_server(("127.0.0.1", 0))
        print(listener.getsockname()[1], flush=True)
        serving.append(uvicorn.Server(uvicorn.Config(app, log_level="error", **options)).serve([listener]))
    await asyncio.gather(*serving)


asyncio.run(main())
