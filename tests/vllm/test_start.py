"""How real vLLM starts: the context that fits, the cause when it cannot, and the parts we use."""

import dataclasses
import subprocess
import sys
from types import SimpleNamespace

from vllm.config import SchedulerConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.sampling_params import SamplingParams

from beamsplit.engines.vllm.checks import GUARDED, KNOWN_NAMES, argument_names
from beamsplit.engines.vllm.internals import ban_token_runs, grow_encoder_cache
from tests.servers import VLLM_ON_CPU, eventually, quiet_environment
from tests.tiny import tiny_checkpoint
from tests.unit.test_released_names import check_released

START = """
import sys
from beamsplit.checkpoint import Checkpoint
from beamsplit.engines.protocol import load_engine
from beamsplit.settings import ModelSettings

args = {"enforce_eager": True, "max_model_len": 16384, "num_gpu_blocks_override": 2}
model = ModelSettings(name="m", source=sys.argv[1], engine_args=args, resources={"gpus": 0})
try:
    load_engine(Checkpoint(model))
except Exception as error:
    print("RAISED", error)
"""


def test_a_bare_serve_run_is_on_the_fast_path(endpoint):
    assert endpoint.send("/status").json["serve_mode"] == "fast"


def test_a_context_that_does_not_fit_is_shortened_and_reported_everywhere(endpoint):
    def ask(path, words, **fields):
        messages = [{"role": "user", "content": " a" * words}]
        return endpoint.send(path, {"model": "qwen2-vl", "messages": messages, **fields})

    fitted = endpoint.states()["qwen2-vl"]["max_model_len"]
    assert 8192 < fitted <= 80 * 128
    # The other ingress replica learns it by itself.
    eventually(lambda: {ask("/tokenize", 1).json["max_model_len"] for _ in range(8)} == {fitted})
    assert endpoint.send("/v1/models/qwen2-vl").json["max_model_len"] == fitted
    assert f"holds {fitted} tokens, not its checkpoint's 16384" in endpoint.process.output

    refused = ask("/v1/chat/completions", fitted)
    assert (refused.status, refused.error["code"]) == (400, "context_length_exceeded")
    assert f"maximum context length is {fitted} tokens" in refused.error["message"]
    full = ask("/v1/chat/completions", fitted - 40, ignore_eos=True).json
    assert full["usage"]["total_tokens"] == fitted


def test_a_failed_start_raises_the_cause_that_vllm_only_logs(tmp_path):
    command = [sys.executable, "-c", START, tiny_checkpoint("text")]
    environment = quiet_environment(tmp_path, **VLLM_ON_CPU, TORCHDYNAMO_DISABLE="1")
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    raised = run.stdout.partition("RAISED")[2]
    assert "ValueError: To serve at least one request" in raised, run.stdout + run.stderr
    assert "above" not in raised


def test_the_names_read_from_vllms_source_are_its_arguments():
    fields = {field.name for field in dataclasses.fields(AsyncEngineArgs)}
    assert set(argument_names()) == fields
    assert GUARDED.keys() <= fields <= set(KNOWN_NAMES.read_text().split())


def test_the_scheduler_still_has_the_encoder_fields_that_we_grow():
    scheduler = SchedulerConfig(max_model_len=64, is_encoder_decoder=False)
    before = dict(vars(scheduler))
    grow_encoder_cache(SimpleNamespace(scheduler_config=scheduler), 10**6)
    assert vars(scheduler).keys() == before.keys()
    assert scheduler.encoder_cache_size == scheduler.max_num_encoder_input_tokens == 10**6


def test_sampling_still_reads_the_bad_words_that_we_give_as_tokens():
    ban_token_runs(params := SamplingParams(), [(1, 2)])
    assert params.bad_words_token_ids == [[1, 2]]


def test_the_engine_keeps_its_released_names():
    check_released("beamsplit.engines.vllm")
