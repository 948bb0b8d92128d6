"""Claude Code, unmodified, works through a task with a scripted engine and a real chat template."""

import json
import os
import subprocess

import pytest

from tests.inprocess import serving
from tests.pictures import disc
from tests.scripted import scripted_model
from tests.servers import KEY, free_port
from tests.slow.clients.programs import node_folder
from tests.support.templates import real_templates
from tests.tiny import tiny_checkpoint

CONTEXT = 200_000


@pytest.fixture(scope="module")
def claude():
    return min(node_folder().glob("node_modules/@anthropic-ai/claude-code-*/claude"))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    (keys := tmp_path_factory.mktemp("keys") / "keys").write_text(KEY)
    model = scripted_model(
        "text",
        source=str(tiny_checkpoint("qwen2.5-vl")),
        chat_template=real_templates()["qwen3_6"],
        engine_args={"max_model_len": CONTEXT},
    )
    with serving({"models": [model], "ingress": {"api_keys_file": keys}}) as endpoint:
        yield endpoint


def calls(*made):
    """What makes the scripted engine think, and then call tools as Qwen3.6 does."""
    written = [
        f"<tool_call>\n<function={name}>\n"
        + "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
        + "</function>\n</tool_call>"
        for name, arguments in made
    ]
    return "SAY(Next step.\n</think>\n\n" + "\n".join(written) + ")END"


def test_it_runs_commands_sees_an_image_and_writes_a_file(claude, server, tmp_path):
    (home := tmp_path / "home").mkdir()
    (work := tmp_path / "work").mkdir()
    disc("red", (112, 112)).save(work / "disc.png")
    # Each command prints the script of the next turn.
    (work / "second").write_text(
        calls(
            ("Read", {"file_path": work / "disc.png"}),
            ("Write", {"file_path": work / "colour.txt", "content": "red"}),
            ("Bash", {"command": "cat third"}),
        )
    )
    (work / "third").write_text("SAY(That is all.\n</think>\n\nIt is red.)END")
    environment = {
        "ANTHROPIC_BASE_URL": server.url,
        "ANTHROPIC_AUTH_TOKEN": KEY,
        "ANTHROPIC_MODEL": "text",
        "ANTHROPIC_DEFAULT_HAIKU_MODEL": "text",
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(CONTEXT),
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        # Anything else that it tries to reach goes to a closed port on this machine.
        "HTTPS_PROXY": f"http://127.0.0.1:{free_port()}",
        "NO_PROXY": "127.0.0.1",
        "HOME": str(home),
        "PATH": os.environ["PATH"],
    }
    flags = ["--output-format", "json", "--max-turns", "5", "--allowedTools", "Bash,Read,Write"]
    task = calls(("Bash", {"command": "cat second"}))
    done = subprocess.run(
        [claude, "-p", *flags],
        input=task,
        cwd=work,
        env=environment,
        capture_output=True,
        text=True,
        timeout=180,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert json.loads(done.stdout)["result"] == "It is red."
    assert (work / "colour.txt").read_text() == "red"

    turns = [each for each in server.backend.generations if each.grammar]
    assert [len(each.media) for each in turns] == [0, 0, 1]
    decode = server.backend.checkpoint("text").tokenizer.decode
    first, second, third = (decode(list(each.token_ids)) for each in turns)
    assert second.startswith(first)
    assert third.startswith(second)
    assert "x-anthropic-billing-header" not in first
