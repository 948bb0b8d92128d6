"""A reply that loses its replica equals its undisturbed twin. Needs `endpoint`, from `cutting`."""

import json
import re
from collections import defaultdict
from contextlib import aclosing
from dataclasses import dataclass, field

import pytest

from beamsplit.errors import ReplicaLost
from tests.inprocess import LocalBackend, serving
from tests.pictures import asking, image_part, scene
from tests.suites.tools import TOOL, WEATHER, Forecast

EVERY_TENTH = range(10, 1000, 10)
CHANT = [{"role": "user", "content": "Write 'the cat and the dog' ten times."}]
NOTE = {
    "type": "object",
    "properties": {
        "summary": {"type": "string", "minLength": 20, "maxLength": 40},
        "tags": {"type": "array", "items": {"enum": ["rain", "sun", "潮"]}, "maxItems": 3},
        "warm": {"type": "boolean"},
    },
    "required": ["summary", "tags", "warm"],
    "additionalProperties": False,
}
CALL = {"tools": [TOOL], "tool_choice": "required", "parallel_tool_calls": False}
JSON = {"response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": NOTE}}}


class CuttingBackend(LocalBackend):
    cuts = ()
    """A reply's replica is lost whenever it has made one of these numbers of tokens."""

    async def generate(self, model, generation, **options):
        count = len(generation.progress.token_ids)
        cut = min((cut for cut in self.cuts if cut > count), default=None)
        async with aclosing(super().generate(model, generation, **options)) as deltas:
            async for delta in deltas:
                yield delta
                count += len(delta.token_ids)
                if cut and count >= cut:
                    raise ReplicaLost("Lost.")


def cutting(model):
    args = {"models": [model | {"name": "text"}], "ingress": {"max_failovers": 1000}}
    return serving(args, CuttingBackend)


@dataclass
class Folded:
    text: str = ""
    """The content, or a call's name and then its arguments."""
    finish: str | None = None
    logprobs: list = field(default_factory=list)


def fold(events):
    """The choices and the token counts of a stream, which must have ended well."""
    *chunks, last, done = events
    assert (done, last.get("error")) == ("[DONE]", None)
    choices = defaultdict(Folded)
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        folded, delta = choices[choice["index"]], choice["delta"]
        assert folded.finish is None
        folded.text += delta.get("content") or ""
        for call in delta.get("tool_calls", []):
            folded.text += call["function"].get("name", "") + call["function"].get("arguments", "")
        folded.logprobs += (choice.get("logprobs") or {}).get("content", [])
        folded.finish = choice["finish_reason"]
    usage = last["usage"]["prompt_tokens"], last["usage"]["completion_tokens"]
    return [choices[index] for index in sorted(choices)], usage


class ResumeContract:
    takes_images = False
    keeps_seeds = True
    """Whether a seeded reply goes on as it would have."""
    masks_logprobs = False
    """Whether the engine applies its grammar before it reads the logprobs."""

    @pytest.fixture
    def ask(self, endpoint):
        def ask(cuts=(), **fields):
            endpoint.backend.cuts = cuts
            endpoint.backend.generations.clear()
            body = {"model": "text", "messages": WEATHER, "temperature": 0, "max_tokens": 160}
            body |= {"stream": True, "stream_options": {"include_usage": True}}
            answer = endpoint.chat(**body | fields)
            assert answer.status == 200, answer.text
            assert any(g.progress.token_ids for g in endpoint.backend.generations) == bool(cuts)
            return fold(answer.events)

        return ask

    def test_a_tool_call_cut_at_every_tenth_token_equals_its_twin(self, ask):
        twin = ask(**CALL)
        assert ask(EVERY_TENTH, **CALL) == twin
        (choice,), _ = twin
        assert choice.finish == "tool_calls"
        Forecast.model_validate_json(choice.text.removeprefix("forecast"))

    def test_json_cut_at_every_tenth_token_equals_its_twin(self, ask):
        twin = ask(**JSON)
        assert ask(EVERY_TENTH, **JSON) == twin
        assert json.loads(twin[0][0].text).keys() == NOTE["properties"].keys()

    def test_json_cut_once_runs_to_its_end(self, ask):
        assert ask([2], **JSON) == ask(**JSON)

    @pytest.mark.parametrize(
        "fields",
        [
            {"regex": r"[a-z]{12}: \d{4}-\d\d (潮汐|🌊) [^a-m]{6}"},
            {"regex": "Rain falls on the roofs of Paris|Sun shines on the river Seine"},
            {"tools": [TOOL], "max_tokens": 12},
            {"min_tokens": 7, "logit_bias": {"2": 100}},
        ],
        ids=["regex", "choice", "optional tool", "min_tokens"],
    )
    def test_a_reply_cut_at_every_other_token_equals_its_twin(self, ask, fields):
        assert ask(range(1, 1000, 2), **fields) == ask(**fields)

    @pytest.mark.parametrize(
        "penalties",
        [
            {"frequency_penalty": 1.5},
            {"presence_penalty": 2},
            {"presence_penalty": 1, "frequency_penalty": 0.5, "repetition_penalty": 1.2},
        ],
        ids=["frequency", "presence", "all"],
    )
    def test_penalties_count_the_tokens_before_the_cut(self, ask, penalties):
        # These tokens are favoured, so that random weights repeat themselves too.
        favoured = dict.fromkeys(map(str, range(1000, 1040)), 9)
        chant = {"messages": CHANT, "max_tokens": 24, "min_tokens": 24, "logit_bias": favoured}
        twin = ask(**chant, **penalties)
        assert ask([6, 16], **chant, **penalties) == twin != ask(**chant)

    def test_a_bad_word_that_spans_the_cut_is_not_written(self, ask, endpoint):
        pets = endpoint.backend.checkpoint("text").tokenizer.encode(" cat dog")
        fields = {"allowed_token_ids": pets, "logit_bias": {str(pets[0]): 50}, "max_tokens": 6}
        made = ask(range(1, 6), bad_words=["cat cat"], min_p=0.1, **fields)
        assert made[0][0].text.split() == ["cat", "dog"] * 3

    def test_a_stop_string_that_spans_the_cut_is_found(self, ask):
        (whole,), _ = ask(max_tokens=12, logprobs=True)
        stop = "".join(entry["token"] for entry in whole.logprobs[3:8])
        twin = ask(stop=stop)
        assert ask([5, 6], stop=stop) == twin
        assert twin[0][0].text == whole.text.partition(stop)[0] != whole.text

    def test_token_filters_hold_across_a_cut(self, ask):
        # Left alone it would write " a" for ever. The ban makes it alternate, which is a loop.
        a, b = 253, 278
        fields = {"allowed_token_ids": [a, b], "logit_bias": {a: 100}, "bad_words": ["a a"]}
        fields["repetition_detection"] = {"max_pattern_size": 2, "min_count": 3}
        (made,), _ = ask([1, 2, 3, 5], **fields)
        assert (made.text.strip(), made.finish) == ("a b a b a b", "repetition")

    def test_a_clients_grammar_holds_across_a_cut(self, ask):
        grammar = 'root ::= "[" item ", " item "]"\nitem ::= [0-9] [0-9] | "[" item "]" "!"'
        fields = {"ebnf": grammar, "max_tokens": 12}
        twin = ask(**fields)
        assert ask([1, 3, 4], **fields) == twin
        assert re.fullmatch(r"\[[][0-9, !]+", twin[0][0].text)

    @pytest.mark.parametrize("reply", [{"max_tokens": 24}, JSON], ids=["text", "json"])
    def test_each_token_has_its_logprobs_once(self, ask, reply):
        fields = {"logprobs": True, "top_logprobs": 2, **reply}
        ((made,), _), ((twin,), _) = ask(EVERY_TENTH, **fields), ask(**fields)
        assert [e["token"] for e in made.logprobs] == [e["token"] for e in twin.logprobs]
        got, expected = ([entry["logprob"] for entry in each.logprobs] for each in (made, twin))
        if reply is JSON and self.masks_logprobs:
            # The twin's are shares of what the grammar allows, and these of the whole vocabulary.
            assert all(own < other + 1e-2 for own, other in zip(got, expected, strict=True))
        else:
            assert got == pytest.approx(expected, abs=1e-2)

    def test_seeded_choices_stay_valid_and_apart(self, ask):
        fields = {"n": 2, "seed": 5, "temperature": 1.5, **JSON}
        made = ask(EVERY_TENTH, **fields)
        first, second = (json.loads(choice.text) for choice in made[0])
        assert first != second
        assert first.keys() == second.keys() == NOTE["properties"].keys()
        if self.keeps_seeds:
            assert made == ask(**fields)

    def test_a_reply_about_a_photo_equals_its_twin(self, ask):
        if not self.takes_images:
            pytest.skip("the model takes no images")
        first, other = (asking("Describe.", image_part(scene(n, (112, 112)))) for n in (1, 2))
        twin = ask(messages=first, **JSON)
        assert ask(EVERY_TENTH, messages=first, **JSON) == twin != ask(messages=other, **JSON)
