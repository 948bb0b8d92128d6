"""vLLM's fields that an engine must act on. Needs `endpoint`, whose `text` is SmolLM2-135M."""

import json
import re

import pytest

from tests.support import oracle
from tests.support.downloads import SMOLLM

CAPITAL = "The capital of France is"
PARIS, COMMA, END = 7042, 28, 2


class FieldsContract:
    @pytest.fixture
    def complete(self, endpoint):
        def complete(prompt=CAPITAL, **fields):
            body = {"model": "text", "prompt": prompt, "temperature": 0, "max_tokens": 4, **fields}
            answer = endpoint.send("/v1/completions", body)
            assert answer.status == 200, answer.text
            return answer.json["choices"][0] | {"usage": answer.json["usage"]}

        return complete

    def test_min_p_of_1_is_greedy(self, complete):
        hot = {"temperature": 2, "seed": 3}
        assert complete(min_p=1, **hot)["text"] == complete()["text"] != complete(**hot)["text"]

    def test_only_allowed_tokens_are_picked(self, complete):
        allowed = [1000, 2000, 3000]
        made = complete(allowed_token_ids=allowed, return_token_ids=True)["token_ids"]
        assert len(made) == 4
        assert set(made) <= set(allowed)

    def test_a_bad_word_is_never_completed(self, complete):
        assert complete()["text"].startswith(" Paris.")
        assert "Paris" not in complete(bad_words=["Paris"])["text"]
        text = complete(bad_words=["Paris."], max_tokens=2)["text"]
        assert text.startswith(" Paris")
        assert text != " Paris."

    def test_a_prompt_is_scored_as_transformers_scores_it(self, complete):
        # It is longer than a block of the prefix cache, which holds no logprobs.
        prompt = "The tide rose and fell. " * 24 + CAPITAL + " Rome"
        complete(prompt, max_tokens=1)
        choice = complete(prompt, echo=True, logprobs=1, prompt_logprobs=2, max_tokens=0)
        expected = oracle.prompt_logprobs(SMOLLM, prompt)
        first, *scores = choice["logprobs"]["token_logprobs"]
        assert (choice["text"], first) == (prompt, None)
        assert choice["usage"]["completion_tokens"] == 0
        assert scores == pytest.approx([logprob for _, logprob, _ in expected], abs=0.01)
        token_id, _, rank = expected[-1]
        last = choice["prompt_logprobs"][-1]
        assert last[str(token_id)]["rank"] == rank > 2
        assert (len(last), last[str(PARIS)]["rank"]) == (3, 1)

    def test_an_echo_has_a_logprob_for_the_token_that_ends_it(self, complete):
        choice = complete(echo=True, logprobs=0, logit_bias={END: 100})
        assert (choice["text"], choice["logprobs"]["tokens"][-1]) == (CAPITAL, "<|im_end|>")

    def test_chosen_tokens_are_scored_in_place_of_the_likeliest(self, complete):
        fields = {"logprobs": 1, "max_tokens": 1, "return_tokens_as_token_ids": True}
        (scores,) = complete(logprob_token_ids=[COMMA, 1000], **fields)["logprobs"]["top_logprobs"]
        assert scores.keys() == {f"token_id:{token_id}" for token_id in (COMMA, 1000, PARIS)}
        *_, (_, comma, _) = oracle.prompt_logprobs(SMOLLM, CAPITAL + ",")
        assert scores[f"token_id:{COMMA}"] == pytest.approx(comma, abs=0.01)

    def test_only_prompts_with_one_salt_share_a_prefix(self, complete):
        def cached(**salt):
            usage = complete("Salt keeps prompts apart. " * 28, max_tokens=1, **salt)["usage"]
            return usage["prompt_tokens_details"]["cached_tokens"]

        assert [cached(cache_salt="a"), cached(cache_salt="b"), cached()] == [0, 0, 0]
        assert cached(cache_salt="a") >= 128

    @pytest.mark.parametrize(
        ("fields", "pattern"),
        [
            ({"structured_outputs": {"choice": ["Y.S", "(no)"]}}, r"Y\.S|\(no\)"),
            ({"regex": r" \d{2}"}, r" \d\d"),
            ({"ebnf": 'root ::= "[" [x-z] "]"'}, r"\[[x-z]\]"),
            ({"guided_json": json.dumps({"enum": ["north"]})}, '"north"'),
        ],
    )
    def test_a_raw_prompts_continuation_has_the_format(self, complete, fields, pattern):
        choice = complete(max_tokens=8, **fields)
        assert re.fullmatch(pattern, choice["text"])
        assert choice["finish_reason"] == "stop"
