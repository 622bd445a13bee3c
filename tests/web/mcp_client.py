"""Lists and calls the tools with the official MCP client. The database must contain job 1."""

import asyncio
import json
import os

from mcp import Client, MCPError, StdioServerParameters


def create_client(*flags):
    arguments = ["mcp", "start", *flags]
    return Client(StdioServerParameters(command="shiftboss", args=arguments, env=dict(os.environ)))


async def call_tool(client, name, **arguments):
    result = await client.call_tool(name, arguments)
    text = result.content[0].text
    return text if result.is_error else json.loads(text)


async def main():
    async with create_client() as client:
        tools = (await client.list_tools()).tools
        assert all(tool.annotations.read_only_hint for tool in tools)
        assert {"status", "inspect", "dlq_summary"} <= {tool.name for tool in tools}
        assert (await call_tool(client, "inspect", id=1))["handler"] == "echo"
        assert await call_tool(client, "inspect", id=9) == "there is no job 9"
        assert "no field" in await call_tool(client, "list", stauts="buried")
        try:
            await call_tool(client, "cancel", ids=[1])
        except MCPError as error:
            assert "--allow-write" in str(error)
        assert (await call_tool(client, "status"))["queues"][0]["pending"] == 1

    async with create_client("--allow-write") as client:
        names = {tool.name for tool in (await client.list_tools()).tools}
        assert "dispatch" in names and "token_add" not in names
        precise_payload = {"z": 0.9856906946328695, "a": 2**100}
        assert (await call_tool(client, "dispatch", handler="echo", payload=precise_payload))[
            "id"
        ] == 2
        assert (await call_tool(client, "cancel", ids=[1]))[0]["status"] == "cancelled"


asyncio.run(main())
