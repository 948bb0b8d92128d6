"""How vLLM starts: the cause when it cannot, its arguments, and the private parts that we use."""

import dataclasses
from types import SimpleNamespace

import pytest
from vllm.config import SchedulerConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.sampling_params import SamplingParams
from vllm.utils.argparse_utils import FlexibleArgumentParser, human_readable_int

from beamsplit.checkpoint import Checkpoint
from beamsplit.engines.protocol import load_engine
from beamsplit.engines.vllm.checks import GUARDED, KNOWN_NAMES, list_argument_names
from beamsplit.engines.vllm.internals import ban_token_runs, grow_encoder_cache
from beamsplit.engines.vllm.root_cause import StartError
from beamsplit.settings import ModelSettings
from beamsplit.settings.models import SIZE_ARGS
from tests.support.field_lists import ignored_in_silence
from tests.tiny import tiny_checkpoint


def test_a_failed_start_raises_the_cause_that_vllm_only_logs():
    args = {"max_model_len": 16384, "num_gpu_blocks_override": 2}
    model = ModelSettings(name="m", source=str(tiny_checkpoint("text")), engine_args=args)
    with pytest.raises(StartError, match="ValueError: To serve at least one request") as raised:
        load_engine(Checkpoint(model))
    assert "above" not in str(raised.value)


def test_no_field_of_the_installed_vllm_is_ignored_in_silence():
    assert ignored_in_silence("vllm") == set()


@pytest.mark.parametrize("size", ["128k", "128K", "25.6k", "2M", "1g", "4G", "1t"])
def test_a_size_with_a_suffix_means_what_it_does_to_vllm(size):
    model = ModelSettings(name="m", source="s", engine_args=dict.fromkeys(SIZE_ARGS, size))
    assert set(model.engine_args.values()) == {human_readable_int(size)}


def test_every_argument_that_takes_a_suffix_in_vllm_does_here():
    options = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())._actions
    names = {each.dest for each in options if "human_readable_int" in repr(each.type)}
    assert {"max_model_len"} < names <= set(SIZE_ARGS)


def test_the_names_read_from_vllms_source_are_its_arguments():
    fields = {field.name for field in dataclasses.fields(AsyncEngineArgs)}
    assert set(list_argument_names()) == fields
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
