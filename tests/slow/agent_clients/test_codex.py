"""The Codex CLI from npm, with a throw-away home, against the real graph."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.servers import KEY, beamsplit_serve, free_port, write_config
from tests.slow.agent_clients.engine import agent_model
from tests.slow.clients.programs import node_folder
from tests.support.downloads import SMOLLM, downloaded
from tests.support.responses import THINKING_TEMPLATE, call

TASK = "Mend the greeting, and find the next high tide."
DONE = "The greeting is mended, and high tide is at noon."
KNOWN_NAME = "gpt-5.5"
"""Codex offers `apply_patch` as a custom tool, and `tool_search`, only for names that it knows."""
GREETING = 'print("Hello,\\tworld")\n'
PATCH = f"*** Begin Patch\n*** Update File: greet.py\n@@\n-helo\n+{GREETING}*** End Patch\n"
NO_CPU = {"resources": {"cpus": 0}}

RUN = ([TASK], "<think>Count first.</think>" + call("exec_command", cmd="expr 1200 + 34"))
RAN = ["<think>Count first.</think>", "1234\n"]
TIDE = call("mcp__tides__high_tide", port="Oban")
FINISH = (["High tide in Oban is at noon."], DONE)
WITH_THE_SHELL = [
    RUN,
    (RAN, call("exec_command", cmd=f"apply_patch <<'END'\n{PATCH}END")),
    (["M greet.py"], TIDE),
    FINISH,
]
WITH_A_CUSTOM_TOOL = [
    RUN,
    # Codex's grammar must refuse the first, which is a diff of the usual kind.
    (
        RAN,
        call("apply_patch", input="--- greet.py\n+++ greet.py\n"),
        call("apply_patch", input=PATCH),
    ),
    (["M greet.py"], call("tool_search", query="high tide")),
    (["can now call: mcp__tides__high_tide"], TIDE),
    FINISH,
]
CONFIG = """
model = "{model}"
model_provider = "beamsplit"
model_context_window = 32768
check_for_update_on_startup = false
analytics.enabled = false

[model_providers.beamsplit]
name = "Beamsplit"
base_url = "{url}/v1"
env_key = "BEAMSPLIT_API_KEY"
stream_max_retries = 0
request_max_retries = 0

[mcp_servers.tides]
command = "{python}"
args = ["{tides}"]
required = true
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    thinks = {"chat_template": THINKING_TEMPLATE}
    real = {"name": "real", "source": downloaded(SMOLLM), "engine": "transformers", **NO_CPU}
    models = [
        agent_model("coder", WITH_THE_SHELL, **thinks),
        agent_model("patcher", WITH_A_CUSTOM_TOOL, aliases=[KNOWN_NAME], **thinks),
        real | {"sampling": {"temperature": 0, "max_tokens": 200}},
    ]
    args = {"models": models, "ingress": NO_CPU | {"keep_alive_s": 0.5}, "media": NO_CPU}
    config = write_config(tmp_path_factory.mktemp("graph"), args)
    with beamsplit_serve("--config", config, BEAMSPLIT_API_KEYS=KEY) as endpoint:
        yield endpoint


@pytest.fixture
def codex(server, tmp_path):
    """Runs `codex exec` in the folder `work`, and returns its events."""
    program = node_folder() / "node_modules" / ".bin" / "codex"
    home, work, scratch = (tmp_path / name for name in ("home", "work", "scratch"))
    for folder in (home, work, scratch):
        folder.mkdir()
    # Whatever is not for the server goes to a proxy that is not there.
    nowhere = f"http://127.0.0.1:{free_port()}"
    variables = {"HTTPS_PROXY": nowhere, "HTTP_PROXY": nowhere, "NO_PROXY": "127.0.0.1"}
    variables |= {"PATH": os.environ["PATH"], "HOME": home, "CODEX_HOME": home, "TMPDIR": scratch}

    def run(model, task, *flags):
        tides = Path(__file__).with_name("tides_server.py")
        config = CONFIG.format(model=model, url=server.url, python=sys.executable, tides=tides)
        (home / "config.toml").write_text(config)
        done = subprocess.run(
            [program, "exec", "--json", "--skip-git-repo-check", *flags, task],
            env=variables | {"BEAMSPLIT_API_KEY": KEY},
            cwd=work,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=600,
        )
        print(done.stdout, done.stderr)
        return [json.loads(line) for line in done.stdout.splitlines()]

    return run


def items(events, kind):
    done = (event["item"] for event in events if event["type"] == "item.completed")
    return [item for item in done if item["type"] == kind]


@pytest.mark.parametrize("model", ["coder", KNOWN_NAME])
def test_it_runs_a_command_edits_a_file_and_calls_a_namespaced_tool(codex, tmp_path, model):
    (file := tmp_path / "work" / "greet.py").write_text("helo\n")
    # Every command is scripted above, and Codex's sandbox cannot start in some containers.
    events = codex(model, TASK, "--sandbox", "danger-full-access")
    assert [item["text"] for item in items(events, "agent_message")] == [DONE]
    assert items(events, "command_execution")[0]["aggregated_output"].endswith("1234\n")
    assert file.read_text() == GREETING
    assert [item["status"] for item in items(events, "file_change")] == ["completed"]
    assert [(i["server"], i["tool"]) for i in items(events, "mcp_tool_call")] == [
        ("tides", "high_tide")
    ]
    assert [item["text"] for item in items(events, "reasoning")] == ["Count first."] * (
        model == "coder"
    )
    assert events[-1]["type"] == "turn.completed"


def test_it_recognises_an_overflow(codex):
    """Its own instructions and tools take more than the 8,192 tokens that this model holds."""
    events = codex("real", "Hello.", "--sandbox", "read-only")
    assert "ran out of room in the model's context window" in events[-1]["error"]["message"]


def test_a_real_model_answers_its_first_request_while_keep_alives_hold_it(codex, tmp_path):
    (instructions := tmp_path / "instructions.md").write_text("Answer in one sentence.")
    events = codex(
        "real",
        "What is the capital of France?",
        *("--sandbox", "read-only", "--config", f'model_instructions_file="{instructions}"'),
        # Reading this prompt takes a CPU far longer.
        *("--config", "model_providers.beamsplit.stream_idle_timeout_ms=10000"),
    )
    assert events[-1]["type"] == "turn.completed"
    assert events[-1]["usage"]["input_tokens"] > 4000
    assert "Paris" in items(events, "agent_message")[-1]["text"]


def test_a_real_model_is_held_to_a_custom_tools_grammar(server):
    grammar = 'start: "BEGIN" LF "\\"" ("Oslo" | "Paris") "\\"" LF "END"\n%import common.LF'
    stated = {"type": "grammar", "syntax": "lark", "definition": grammar}
    response = server.client.responses.create(
        model="real",
        input="Note the capital of France.",
        tools=[{"type": "custom", "name": "note", "format": stated}],
        tool_choice={"type": "custom", "name": "note"},
    )
    assert response.output[0].input in ('BEGIN\n"Paris"\nEND', 'BEGIN\n"Oslo"\nEND')
