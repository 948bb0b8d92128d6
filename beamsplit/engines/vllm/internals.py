"""Every use of a part of vLLM that is not its engine API, each with its reason.

A test in tests/simgpu fails when an upgrade of vLLM removes one.
"""

import os
from collections.abc import Iterable, Sequence
from copy import deepcopy
from typing import Any, NoReturn, Protocol

from vllm.config import VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.logger import DEFAULT_LOGGING_CONFIG
from vllm.sampling_params import SamplingParams
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.engine import EngineCoreOutput
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.output_processor import RequestOutputCollector

# vLLM skips the output of a request that it does not know. This keeps the others' positions.
TAKEN = EngineCoreOutput("", [])


class OutputTaker(Protocol):
    takes_ids: bool
    """Whether bare token ids will do, for a step that has nothing else to report."""

    def put(self, output: Any) -> None:
        """Takes a `RequestOutput`, or the exception that ends the request."""

    def put_ids(self, token_ids: list[int]) -> None: ...


def redirect_outputs(llm: AsyncLLM, queue: RequestOutputCollector, taker: OutputTaker) -> None:
    """Has vLLM call `taker` with a request's outputs, where it would wake a task for each."""
    if state := llm.output_processor.request_states.get(queue.request_id):
        state.queue = taker  # type: ignore[assignment]
        # With an interval, vLLM holds some outputs back, and bare ids would overtake them.
        taker.takes_ids &= state.stream_interval == 1
    if (early := queue.get_nowait()) is not None:
        taker.put(early)


def tap_batches(llm: AsyncLLM) -> None:
    """Takes the tokens in the middle of each reply straight from the engine's batch.

    vLLM builds three objects for each, which costs more than all the rest of a replica's work.
    It also records each token's gap, which Ray's agent replays one by one. This keeps one a step:
    the mean."""
    # vLLM yields to the loop after this many outputs, which would split a step into several frames.
    os.environ.setdefault("VLLM_V1_OUTPUT_PROC_CHUNK_SIZE", "1024")
    states, process = llm.output_processor.request_states, llm.output_processor.process_outputs

    def process_outputs(
        outputs: list[EngineCoreOutput], now: float, step: Any = None, **options: Any
    ) -> Any:
        rest, gaps, tokens = [], [], 0
        for output in outputs:
            state: Any = states.get(output.request_id)
            token_ids = output.new_token_ids
            if (
                output.finish_reason is None
                and token_ids
                and not (output.events or output.num_nans_in_logits)
                and state
                and not state.is_prefilling
                and getattr(state.queue, "takes_ids", False)
            ):
                state.queue.put_ids(token_ids)
                if stats := state.stats:
                    tokens += len(token_ids)
                    stats.num_generation_tokens += len(token_ids)
                    gaps.append(now - stats.last_token_ts)
                    stats.last_token_ts = now
                output = TAKEN
            rest.append(output)
        processed = process(rest, now, step, **options)
        if step:
            step.num_generation_tokens += tokens
            if gaps := gaps + step.inter_token_latencies_iter:
                step.inter_token_latencies_iter = [sum(gaps) / len(gaps)]
        return processed

    llm.output_processor.process_outputs = process_outputs  # type: ignore[method-assign,assignment]


def grow_encoder_cache(config: VllmConfig, tokens: int) -> None:
    """Enlarges vLLM's encoder cache.

    vLLM refuses a clip larger than its encoder cache. Its CPU build has no setting for that."""
    scheduler = config.scheduler_config
    scheduler.encoder_cache_size = max(scheduler.encoder_cache_size or 0, tokens)
    scheduler.max_num_encoder_input_tokens = max(scheduler.max_num_encoder_input_tokens, tokens)


def run_headless(args: AsyncEngineArgs, encoder_tokens: int) -> NoReturn:
    """Runs one node's ranks for a leader on another, as `vllm serve --headless` does."""
    # Imported here, because it loads all of vLLM's server.
    from vllm.entrypoints.cli import serve

    parser = FlexibleArgumentParser()
    flags = serve.ServeSubcommand().subparser_init(parser.add_subparsers()).parse_args([])
    vars(flags).update(vars(args), api_server_count=0)
    if encoder_tokens > (args.max_num_batched_tokens or 0):
        flags.encoder_cache_size = encoder_tokens
    serve.run_headless(flags)
    raise RuntimeError("vLLM's ranks stopped")


def ban_token_runs(params: SamplingParams, runs: Iterable[Sequence[int]]) -> None:
    """Bans runs of tokens by their ids.

    Given words, vLLM misses one whose spelling after a space has another number of tokens."""
    params._bad_words_token_ids = list(map(list, runs))


def keeps_logprobs_apart(config: VllmConfig) -> bool:
    """Whether vLLM keeps each request's `logprob_token_ids` to that request.

    On the V1 model runner, one request's `logprob_token_ids` replace the alternatives of all the
    others in its batch. Only the CPU build still has that runner, and says which it uses."""
    return bool(getattr(config, "use_v2_model_runner", True))


def extend_logging_config(handler: dict[str, Any]) -> dict[str, Any]:
    """Returns vLLM's logging config with one more handler. A config file replaces vLLM's own."""
    config = deepcopy(DEFAULT_LOGGING_CONFIG)
    config["handlers"]["beamsplit"] = handler
    config["loggers"]["vllm"]["handlers"].append("beamsplit")
    return config


def build_token_type_arguments(token_types: Sequence[int]) -> dict[str, Any] | None:
    """Encodes a pair's token types as vLLM's extra argument, whose form varies by version."""
    if not token_types:
        return None
    # Imported here, because it loads much of vLLM's server, which no other model needs.
    from vllm.entrypoints.pooling.scoring.utils import compress_token_type_ids

    return {"compressed_token_type_ids": compress_token_type_ids(list(token_types))}
