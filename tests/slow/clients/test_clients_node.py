"""OpenAI's Node SDK, unmodified, against a real model."""

import json
from pathlib import Path

from tests.slow.clients.programs import node_folder, output_of


def test_the_node_sdk_and_its_helpers_work(client_environment):
    program = Path(__file__).with_name("node_client.mjs").read_text()
    command = ["node", "--input-type=module"]
    seen = json.loads(output_of(command, client_environment, input=program, cwd=node_folder()))
    assert "Paris" in seen["chat"]
    assert seen == {
        "chat": seen["chat"],
        "response": seen["chat"],
        "parsed": [{"city": "Paris"}] * 2,
        "call": {"city": "Rome"},
        "completion": " Paris",
        "refusal": [400, "n"],
    }
