"""serve_config.yaml under `serve run`, with its own resources, on a node that claims three GPUs."""

import json
import os
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from unittest import mock

import pytest

from tests.servers import Endpoint, eventually
from tests.simulator.models import save_text_model
from tests.suites.engine import EngineContract
from tests.suites.fields import FieldsContract
from tests.suites.tools import TOOL, WEATHER, Forecast, ToolContract
from tests.suites.verify import TEXT_CHECKS, passed_checks
from tests.suites.vision import VideoContract, VisionContract
from tests.support.shipped_graph import redeploy, serve_run, small_config

CHAT = "/v1/chat/completions"
MODELS = ("text", "qwen2-vl", "llava")
BLOCK_TOKENS, QWEN_BLOCKS = 128, 80
LLAVA_SLOTS = 4
QUICK, SLOW = "1,0,inf", "100,0,inf"


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    return tmp_path_factory.mktemp("reports")


@pytest.fixture(scope="module")
def timing(tmp_path_factory):
    path = tmp_path_factory.mktemp("simulator") / "timing"
    path.write_text(QUICK)
    return path


@pytest.fixture(scope="module")
def endpoint(tmp_path_factory, reports, timing):
    # As with Gemma 3 1B, the tokenizer is larger than the model's vocab_size.
    source = save_text_model(tmp_path_factory.mktemp("text"), tokens_without_logits=40)
    config, models = small_config(source)
    # Left to vLLM, this parser would hold back every grammar.
    models["text"]["engine_args"] |= {"reasoning_parser": "granite", "max_model_len": "16k"}
    # Memory for fewer tokens than the checkpoint's 16,384.
    memory = {"block_size": BLOCK_TOKENS, "num_gpu_blocks_override": QWEN_BLOCKS}
    models["qwen2-vl"]["engine_args"] = memory
    # A limit that only vLLM reads.
    models["llava"]["engine_args"]["max_num_active_seqs"] = LLAVA_SLOTS
    with mock.patch.dict(os.environ):
        os.environ.pop("OMP_NUM_THREADS", None)
        resources = json.dumps({"CPU": 16, "GPU": 3})
        variables = {"SIMGPU": str(timing), "SIMGPU_REPORTS": str(reports)}
        with serve_run(config, **variables, RAY_OVERRIDE_RESOURCES=resources) as server:
            yield server


@pytest.fixture
def endless(endpoint, timing):
    """Opens a stream that outlasts the test, and reads its first line."""

    def start(model):
        body = {"model": model, "messages": WEATHER, "stream": True, "ignore_eos": True}
        stream = streams.enter_context(endpoint.open(CHAT, body | {"max_tokens": 4000}))
        assert stream.status == 200
        assert stream.readline().startswith(b"data: ")
        return stream

    timing.write_text(SLOW)
    with ExitStack() as streams:
        yield start
        timing.write_text(QUICK)


def report_of(reports, model):
    return json.loads((reports / f"{model}.json").read_text())


def test_beamsplit_verify_passes_with_a_key(endpoint):
    assert passed_checks(endpoint) == {
        "text": TEXT_CHECKS,
        "qwen2-vl": [*TEXT_CHECKS, "photo", "clip"],
        "llava": [*TEXT_CHECKS, "photo"],
    }


@pytest.mark.parametrize("authorization", ["", "Bearer wrong"])
def test_a_request_without_the_key_gets_401(endpoint, authorization):
    body = {"model": "text", "messages": WEATHER}
    assert Endpoint(endpoint.url).send(CHAT, body, {"Authorization": authorization}).status == 401


def test_a_bare_serve_run_is_on_the_fast_path(endpoint):
    assert endpoint.send("/status").json["serve_mode"] == "fast"


@pytest.mark.parametrize("model", MODELS)
def test_vllm_chooses_its_own_memory_slots_and_threads(endpoint, reports, model):
    report = report_of(reports, model)
    assert report["gpu_memory_utilization"] is None
    assert report["max_num_seqs"] == 1024
    assert report["vllm_sets_threads"]


def test_a_tool_is_called_though_the_tokenizer_is_larger_than_the_model(endpoint):
    answer = endpoint.chat(model="text", messages=WEATHER, tools=[TOOL], tool_choice="required")
    assert answer.status == 200, answer.text
    (call,) = answer.json["choices"][0]["message"]["tool_calls"]
    Forecast.model_validate_json(call["function"]["arguments"])


def test_a_length_may_have_a_suffix(endpoint):
    assert endpoint.send("/v1/models/text").json["max_model_len"] == 16_000


def test_a_context_that_does_not_fit_is_shortened_and_reported_everywhere(endpoint):
    def ask(path, words, **fields):
        messages = [{"role": "user", "content": " a" * words}]
        return endpoint.send(path, {"model": "qwen2-vl", "messages": messages, **fields})

    fitted = endpoint.states()["qwen2-vl"]["max_model_len"]
    assert 8192 < fitted <= QWEN_BLOCKS * BLOCK_TOKENS
    # The other ingress replica learns it by itself.
    eventually(lambda: {ask("/tokenize", 1).json["max_model_len"] for _ in range(8)} == {fitted})
    assert endpoint.send("/v1/models/qwen2-vl").json["max_model_len"] == fitted
    assert f"holds {fitted} tokens, not its checkpoint's 16384" in endpoint.process.output

    refused = ask(CHAT, fitted)
    assert (refused.status, refused.error["code"]) == (400, "context_length_exceeded")
    assert f"maximum context length is {fitted} tokens" in refused.error["message"]
    full = ask(CHAT, fitted - 40, ignore_eos=True).json
    assert full["usage"]["total_tokens"] == fitted


def test_usage_reports_what_the_prefix_cache_saved(endpoint):
    def usage(**fields):
        messages = [{"role": "user", "content": "A prompt that no other test sends. " * 60}]
        return endpoint.chat(model="text", messages=messages, max_tokens=2, **fields).json["usage"]

    assert usage()["prompt_tokens_details"]["cached_tokens"] < 128
    again = usage(n=2)
    assert 256 <= again["prompt_tokens_details"]["cached_tokens"] <= again["prompt_tokens"]


def test_each_token_of_a_prompt_is_scored(endpoint):
    body = {"model": "text", "prompt": "The tide rose and fell.", "max_tokens": 0, "echo": True}
    (choice,) = endpoint.send("/v1/completions", body | {"logprobs": 1}).json["choices"]
    first, *scores = choice["logprobs"]["token_logprobs"]
    assert (first, len(scores)) == (None, 5)
    assert max(scores) < 0


def test_chosen_tokens_are_scored_in_place_of_the_likeliest(endpoint):
    body = {"model": "text", "prompt": "a", "max_tokens": 1, "return_tokens_as_token_ids": True}
    body |= {"logprobs": 1, "logprob_token_ids": [28, 1000]}
    logprobs = endpoint.send("/v1/completions", body).json["choices"][0]["logprobs"]
    assert logprobs["top_logprobs"][0].keys() == {
        "token_id:28",
        "token_id:1000",
        *logprobs["tokens"],
    }


# Each test that is set to None judges real weights, and runs in tests/vllm.
class TestText(EngineContract, ToolContract, FieldsContract):
    test_answers_a_question_and_stops_by_itself = None
    test_greedy_text_and_usage_are_transformers_own = None
    test_greedy_tokens_are_transformers_own_after_a_long_prompt = None
    test_a_stop_token_ends_the_reply_and_is_not_shown = None
    test_each_penalty_changes_a_repetitive_reply = None
    test_a_short_reply_finishes_while_a_long_one_runs = None
    test_a_two_turn_tool_loop = None
    test_a_bad_word_is_never_completed = None
    test_a_prompt_is_scored_as_transformers_scores_it = None
    test_chosen_tokens_are_scored_in_place_of_the_likeliest = None


class WithoutWeights(VisionContract):
    test_prompt_and_greedy_tokens_are_transformers_own = None
    test_a_second_image_later_in_the_chat_is_seen_in_order = None
    test_string_content_reaches_the_model = None
    test_video_gives_transformers_own_tokens = None


class TestQwen2VL(WithoutWeights, VideoContract):
    kind = "qwen2-vl"


class TestLlavaNext(WithoutWeights):
    kind, name = "llava-next", "llava"


def test_a_replica_runs_as_many_replies_as_vllm_chose(endless):
    with ThreadPoolExecutor(16) as pool:
        assert len(list(pool.map(endless, ["text"] * 160))) == 160


def test_the_engines_slots_fill_and_then_a_queue_to_match(endpoint, endless):
    running = [endless("llava") for _ in range(LLAVA_SLOTS)]
    # Each of the two ingress replicas queues 64.
    count, body = 2 * 64 + 12, {"model": "llava", "messages": WEATHER, "max_tokens": 1}
    with ThreadPoolExecutor(count) as pool:
        waiting = as_completed([pool.submit(endpoint.chat, **body) for _ in range(count)], 120)
        try:
            first = [next(waiting).result().status for _ in range(12)]
        finally:
            for stream in running:
                stream.close()
        rest = [answer.result().status for answer in waiting]
    assert first == [429] * 12
    assert rest.count(200) >= 64
    assert set(rest) <= {200, 429}


def test_an_idle_model_is_scaled_down_and_its_engine_shut_down(endpoint, reports):
    """It puts a model to sleep, so it comes last."""
    assert not report_of(reports, "llava")["is_shut_down"]
    (block,) = (
        b for b in endpoint.config["applications"][0]["deployments"] if b["name"] == "llava"
    )
    block["autoscaling_config"] |= {"min_replicas": 0, "downscale_delay_s": 1}
    redeploy(endpoint)
    endpoint.process.wait_until(lambda: report_of(reports, "llava")["is_shut_down"], 180)
