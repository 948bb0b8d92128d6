"""The engine contract, checked through HTTP. Needs `endpoint`, whose `text` is SmolLM2-135M."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import oracle
from tests.support.downloads import SMOLLM

STORY = [{"role": "user", "content": "Tell me a long story about a lighthouse."}]
CAPITAL = [{"role": "user", "content": "What is the capital of France?"}]
COMMA = 28


class EngineContract:
    unsupported = frozenset()
    """Fields that the engine declares it cannot honour. Each must get a 400 instead."""

    @pytest.fixture
    def ask(self, endpoint):
        def ask(messages=STORY, **fields):
            body = {"model": "text", "temperature": 0, "max_tokens": 12, **fields}
            answer = endpoint.chat(messages=messages, **body)
            if refused := self.unsupported & fields.keys():
                assert (answer.status, answer.error["param"] in refused) == (400, True)
                pytest.skip(f"the engine refuses {answer.error['param']}, as it declares")
            assert answer.status == 200, answer.text
            return answer

        return ask

    @pytest.fixture
    def text(self, ask):
        return lambda *args, **fields: ask(*args, **fields).json["choices"][0]["message"]["content"]

    def test_answers_a_question_and_stops_by_itself(self, ask):
        reply = ask(CAPITAL, max_tokens=200).json
        assert "Paris" in reply["choices"][0]["message"]["content"]
        assert reply["choices"][0]["finish_reason"] == "stop"

    def test_greedy_text_and_usage_are_transformers_own(self, ask):
        history = [*CAPITAL, {"role": "assistant", "content": "Paris."}, *STORY]
        expected = oracle.greedy(SMOLLM, history, vision=False, tokens=12)
        reply = ask(history).json
        assert reply["choices"][0]["message"]["content"] == expected.text
        assert reply["usage"]["prompt_tokens"] == len(expected.prompt_ids)

    def test_greedy_tokens_are_transformers_own_after_a_long_prompt(self, ask, endpoint):
        ask(logprobs=True, max_tokens=1)
        messages = [{"role": "user", "content": "The tide rose and fell. " * 100 + "Go on."}]
        expected = oracle.greedy(SMOLLM, messages, vision=False)
        oracle.assert_same_reply(endpoint, "text", SMOLLM, messages, expected)

    def test_max_completion_tokens_cuts_the_reply(self, ask):
        reply = ask(max_completion_tokens=10).json
        assert reply["usage"]["completion_tokens"] == 10
        assert reply["choices"][0]["finish_reason"] == "length"

    def test_a_stream_joins_up_to_the_whole_reply(self, ask, text):
        *chunks, done = ask(stream=True).events
        assert "".join(c["choices"][0]["delta"].get("content", "") for c in chunks) == text()
        assert done == "[DONE]"

    def test_a_stop_string_that_ends_inside_a_token_cuts_before_it(self, ask, text):
        whole = text()
        stop = whole[12:23]
        *chunks, _ = ask(stop=[stop], stream=True).events
        sent = "".join(c["choices"][0]["delta"].get("content", "") for c in chunks)
        assert sent == text(stop=stop) == whole[: whole.index(stop)]
        assert chunks[-1]["choices"][0]["finish_reason"] == "stop"

    def test_a_stop_token_ends_the_reply_and_is_not_shown(self, text):
        whole = text(max_tokens=24)
        assert text(max_tokens=24, stop_token_ids=[COMMA]) == whole[: whole.index(",")]

    def test_min_tokens_holds_off_the_end(self, ask):
        natural = ask(CAPITAL, max_tokens=200).json["usage"]["completion_tokens"]
        longer = ask(CAPITAL, max_tokens=natural + 4, min_tokens=natural + 3).json
        assert longer["usage"]["completion_tokens"] >= natural + 3

    def test_ignore_eos_runs_to_the_limit(self, ask):
        reply = ask(CAPITAL, logit_bias={"2": 100}, ignore_eos=True).json
        assert reply["usage"]["completion_tokens"] == 12
        assert reply["choices"][0]["message"]["content"] == ""

    def test_a_seed_repeats_and_another_differs(self, text):
        first, again, other = (text(temperature=1.5, seed=seed) for seed in (1, 1, 2))
        assert first == again != other

    @pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 0.001}])
    def test_narrow_sampling_is_greedy(self, text, narrow):
        assert text(temperature=2, seed=3, **narrow) == text()

    def test_n_gives_distinct_choices_and_counts_them_all(self, ask):
        reply = ask(n=3, temperature=1.5, seed=7, max_tokens=8).json
        assert [choice["index"] for choice in reply["choices"]] == [0, 1, 2]
        assert len({choice["message"]["content"] for choice in reply["choices"]}) == 3
        assert reply["usage"]["completion_tokens"] == 24

    def test_logit_bias_forces_a_token(self, text):
        assert text(logit_bias={str(COMMA): 100}, max_tokens=4) == ",,,,"

    @pytest.mark.parametrize(
        "penalty", [{"frequency_penalty": 2}, {"presence_penalty": 2}, {"repetition_penalty": 2}]
    )
    def test_each_penalty_changes_a_repetitive_reply(self, text, penalty):
        chant = [{"role": "user", "content": "Write 'the cat and the dog' ten times."}]
        assert text(chant, max_tokens=24, **penalty) != text(chant, max_tokens=24)

    def test_logprobs_describe_each_token_and_its_rivals(self, ask):
        choice = ask(logprobs=True, top_logprobs=3).json["choices"][0]
        entries = choice["logprobs"]["content"]
        assert "".join(entry["token"] for entry in entries) == choice["message"]["content"]
        for entry in entries:
            rivals = [rival["logprob"] for rival in entry["top_logprobs"]]
            assert len(rivals) == 3
            assert rivals == sorted(rivals, reverse=True)
            assert rivals[0] == pytest.approx(entry["logprob"])
            assert sum(map(math.exp, rivals)) <= 1.001

    def test_concurrent_replies_do_not_disturb_one_another(self, text):
        chats = [STORY, CAPITAL] * 2
        with ThreadPoolExecutor(len(chats)) as pool:
            assert list(pool.map(text, chats)) == [text(STORY), text(CAPITAL)] * 2

    def test_a_short_reply_finishes_while_a_long_one_runs(self, endpoint, text):
        body = {"model": "text", "messages": STORY, "stream": True, "temperature": 0}
        with endpoint.open("/v1/chat/completions", body | {"max_tokens": 2000}) as long:
            long.readline()
            assert "Paris" in text(CAPITAL)
            assert b"[DONE]" not in long.read1()

    def test_replies_fit_openais_schemas(self, ask, conforms):
        conforms(ask().json, "CreateChatCompletionResponse")
        for chunk in ask(stream=True, stream_options={"include_usage": True}).events[:-1]:
            conforms(chunk, "CreateChatCompletionStreamResponse")
