"""An MCP server on standard input and output. Codex offers its tool in a namespace."""

import json
import sys

TOOL = {
    "name": "high_tide",
    "description": "Get the time of high tide in a port.",
    "inputSchema": {"type": "object", "properties": {"port": {"type": "string"}}},
    "annotations": {"readOnlyHint": True},
}


def result(method, params):
    if method == "initialize":
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "tides", "version": "1"}}
        return {"protocolVersion": params["protocolVersion"], **about}
    if method == "tools/call":
        text = f"High tide in {params['arguments']['port']} is at noon."
        return {"content": [{"type": "text", "text": text}]}
    return {"tools": [TOOL]} if method == "tools/list" else {}


if __name__ == "__main__":
    for request in map(json.loads, sys.stdin):
        if "id" in request:
            answer = result(request["method"], request.get("params"))
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": answer}), flush=True)
