"""LlamaIndex and Haystack, whose default chunks are longer than all-MiniLM-L6-v2 holds."""

import json
import sys
from pathlib import Path

import pytest

from tests.slow.clients.programs import output_of
from tests.slow.retrieval.engines import SOURCES, served
from tests.support.downloads import downloaded

SENTENCES = [
    "Sourdough batch {n}: 1,250 g rye, 78% hydration, proofed overnight (4 °C), baked at 230 °C.",
    "Night ferry {n}: leaves Ærøskøbing's harbour at 23:15, docks (berth 7-B) by 05:40.",
    "Telescope log {n}: Jupiter's moons, 4 x 90 s exposures, seeing 1.8 arcsec (cloudless).",
]
TEXTS = [" ".join(sentence.format(n=n) for n in range(100)) for sentence in SENTENCES]
OFFLINE = {"OPENAI_API_KEY": "unused", "HAYSTACK_TELEMETRY_ENABLED": "False"}


def search(framework, harness, **settings):
    model = {"name": "embed", "source": downloaded(SOURCES["minilm"]), **settings}
    with served("transformers", [model]) as server:
        program = Path(__file__).with_name("indexing_client.py")
        command = [
            sys.executable,
            program,
            framework,
            f"{server.url}/v1",
            "When does the boat sail?",
        ]
        output = output_of(command, harness | OFFLINE, input=json.dumps(TEXTS))
    return json.loads(output.splitlines()[-1])


@pytest.mark.parametrize("framework", ["llama-index", "haystack"])
def test_long_documents_are_indexed_with_one_line_of_config(framework, harness):
    assert "Night ferry" in search(framework, harness, truncate=True)
    with pytest.raises(AssertionError, match="holds 256 tokens"):
        search(framework, harness)
