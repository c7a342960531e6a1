"""An MCP server that can be made to fail. With a port as its argument, it serves HTTP."""

import os
import sys
import time

from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("test", log_level="CRITICAL")
notes = []


@server.tool(name="add-note")
def add_note(text: str) -> int:
    """Keep a note."""
    if not text:
        raise ToolError("The note is empty.")
    notes.append(text)
    return len(notes)


@server.tool()
def read() -> str:
    return "".join(notes)


@server.tool()
def pid() -> int:
    return os.getpid()


@server.tool()
def picture():
    return ["A cat:", Image(data=b"cat", format="png")]


@server.tool()
def photo(path: str):
    return ["A photo:", Image(path)]


@server.tool()
def key(context: Context) -> str:
    return os.environ.get("KEY") or context.request_context.request.headers["key"]


@server.tool()
def die() -> None:
    os._exit(1)


@server.tool()
async def hang() -> None:
    time.sleep(600)


if len(sys.argv) > 1:
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
else:
    server.run()
    time.sleep(float(os.environ.get("LINGER", 0)))
