"""Uses each MCP server with the official SDK, in the current protocol and in the one with a handshake."""

import asyncio

from mcp import Client, MCPError
from mcp.client.sse import sse_client


async def use(client, shows_refusals=True):
    async with client:
        assert [tool.name for tool in (await client.list_tools()).tools] == ["search"]
        assert client.server_capabilities.resources is None
        for call in [lambda: client.call_tool("delete_all"), lambda: client.read_resource("file:///private")] * shows_refusals:
            try:
                await call()
                raise AssertionError("it was not refused")
            except MCPError as error:
                assert "tool-not-allowed" in str(error), error
        print((await client.call_tool("search", {"words": "it"})).content[0].text)


async def main():
    for host in ["streams", "documents"]:
        for mode in ["auto", "legacy"]:
            await use(Client(f"http://{host}.test/mcp", mode=mode))
    await use(Client(sse_client("http://events.test/sse"), mode="legacy"), shows_refusals=False)


asyncio.run(asyncio.wait_for(main(), 120))
