from dataclasses import replace

import pytest
from llguidance import LLMatcher

from beamsplit.engines import matchers
from beamsplit.generation import Grammar
from tests.suites.resume import ResumeContract, cutting
from tests.support.direct import engine_for, reply, request, words
from tests.tiny import tiny_checkpoint


@pytest.fixture(scope="module")
def endpoint():
    source = str(tiny_checkpoint("qwen2-vl"))
    model = {"source": source, "engine": "transformers", "engine_args": {"threads": 1}}
    with cutting(model) as endpoint:
        yield endpoint


class TestTinyQwen2VL(ResumeContract):
    takes_images = True


async def test_a_repeated_grammar_is_compiled_once_and_starts_afresh(monkeypatch):
    compiled = []

    def counting(vocabulary, grammar, **options):
        compiled.append(grammar)
        return LLMatcher(vocabulary, grammar, **options)

    monkeypatch.setattr(matchers, "LLMatcher", counting)
    engine = engine_for(tiny_checkpoint("text"))
    prompt = request(engine, words(0, 4), stop_token_ids=frozenset({2}))
    for word in ("yes", "no", "yes", "yes"):
        made = await reply(engine, replace(prompt, grammar=Grammar(f'start: "{word}"')))
        assert made.text == word
    assert len(compiled) == 2
