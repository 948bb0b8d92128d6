"""Every field of vLLM's requests is honoured, refused, or listed as harmless."""

import pytest

from beamsplit.api.http.spelling import list_declared_names
from beamsplit.api.openai.completions import CompletionRequest
from beamsplit.api.openai.fields.formats import StructuredOutputs
from beamsplit.api.openai.fields.unsupported import REFUSED
from beamsplit.api.openai.wire import StreamOptions
from beamsplit.errors import InvalidRequest
from tests.servers import ROOT
from tests.support.field_lists import HARMLESS, fields_in, ignored_in_silence, source_of


def test_no_field_of_the_newest_vllm_is_ignored_in_silence():
    assert ignored_in_silence("vllm") == set()


@pytest.mark.parametrize(
    ("file", "name", "ours"),
    [
        ("sampling_params.py", "StructuredOutputsParams", StructuredOutputs),
        ("entrypoints/generate/base/protocol.py", "StreamOptions", StreamOptions),
    ],
)
def test_no_option_inside_a_field_is_ignored_in_silence(file, name, ours):
    assert fields_in(source_of("vllm") / file, name) == list_declared_names(ours)


@pytest.mark.parametrize("name", sorted(REFUSED.keys() - list_declared_names(CompletionRequest)))
def test_a_refused_field_is_named_unless_it_asks_for_nothing(name):
    with pytest.raises(InvalidRequest, match=f"^{name} is not supported") as refusal:
        CompletionRequest.model_validate({"prompt": "a", name: "something"})
    assert refusal.value.param == name
    for nothing in (None, False, 0, "", [], {}):
        CompletionRequest.model_validate({"prompt": "a", name: nothing})


def test_the_manual_lists_every_field_that_is_refused_or_ignored():
    manual = (ROOT / "docs" / "api.md").read_text()
    assert {name for name in (*REFUSED, *HARMLESS) if f"`{name}`" not in manual} == set()
