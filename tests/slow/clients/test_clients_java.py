"""Java's own HTTP client, on its default settings."""

import json
import shutil
from pathlib import Path

import pytest

from tests.scripted import say
from tests.slow.clients.programs import output_of


@pytest.mark.skipif(not shutil.which("javac"), reason="it needs a JDK, version 11 or later")
def test_a_whole_reply_and_a_stream_are_answered(client_environment):
    whole = {"model": "scripted", "messages": say("Hello")}
    bodies = map(json.dumps, [whole, whole | {"stream": True}])
    program = Path(__file__).with_name("JavaClient.java")
    first, _, stream = output_of(["java", program, *bodies], client_environment).partition("\n")
    assert json.loads(first)["choices"][0]["message"]["content"] == "Hello"
    assert '"content":"Hello"' in stream
    assert stream.strip().endswith("[DONE]")
