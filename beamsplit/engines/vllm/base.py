"""Starts vLLM, watches it and stops it, for the engine that generates and the one that pools."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from vllm.config import StructuredOutputsConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.exceptions import GracefulHTTPError, VLLMClientError
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.exceptions import EngineDeadError
from vllm.v1.metrics.ray_wrappers import RayPrometheusStatLogger

from beamsplit.checkpoint import Checkpoint
from beamsplit.engines.protocol import SLOWEST_GPU_TOKENS_PER_S, EngineLoad
from beamsplit.engines.vllm import plugin
from beamsplit.engines.vllm.arguments import (
    build_engine_arguments,
    lock_gpu_start,
    share_compile_caches,
)
from beamsplit.engines.vllm.internals import grow_encoder_cache, run_headless
from beamsplit.engines.vllm.load import LoadMeter
from beamsplit.engines.vllm.root_cause import raise_root_cause
from beamsplit.errors import InvalidRequest, Overloaded, ReplicaLost
from beamsplit.processing import count_encoder_tokens

ENGINE_DIED = "vLLM's engine process died."


class VllmBase:
    def __init__(self, checkpoint: Checkpoint, **defaults: Any) -> None:
        self._checkpoint, self._meter = checkpoint, LoadMeter()
        plugin.enable()
        with raise_root_cause():
            self._llm = _start(checkpoint, self._meter, **defaults)
        config = self._llm.vllm_config
        self._meter.measure_cache(config)
        self.cache_size = self._meter.cache_size
        scheduler, ranks = config.scheduler_config, config.parallel_config.data_parallel_size
        self.capacity = (scheduler.max_num_active_seqs or scheduler.max_num_seqs) * ranks

    @property
    def load(self) -> EngineLoad:
        return self._meter.load

    @property
    def steps(self) -> float | None:
        return self._meter.steps

    def estimate_step_s(self, tokens: int) -> float | None:
        """Only on a GPU is a step known to be short. vLLM cuts a prefill into several."""
        if not current_platform.is_cuda_alike():
            return None
        if self.steps is not None:
            tokens = min(tokens, self._llm.vllm_config.scheduler_config.max_num_batched_tokens)
        return tokens / SLOWEST_GPU_TOKENS_PER_S

    async def check_health(self) -> None:
        if self._llm.errored:
            raise ReplicaLost(ENGINE_DIED)

    async def _render(self, prompt: Any, has_media: bool) -> Any:
        if has_media:
            (rendered,) = await self._llm.renderer.render_cmpl_async([prompt])
        else:
            # Nothing here waits, and the async form would start three tasks.
            (rendered,) = self._llm.renderer.render_cmpl([prompt])
        return rendered

    @contextmanager
    def _track_call(self, tokens: int) -> Iterator[Callable[[], object]]:
        """Counts a call's tokens as queued, until it ends or the yielded function is called.

        It also translates vLLM's exceptions, which cannot be unpickled where vLLM is not
        installed."""
        dequeue = self._meter.enqueue(tokens)
        try:
            yield dequeue
        except EngineDeadError:
            raise ReplicaLost(ENGINE_DIED) from None
        except GracefulHTTPError as error:
            raise Overloaded(str(error)) from None
        except VLLMClientError as error:
            raise InvalidRequest(str(error)) from None
        finally:
            dequeue()

    def shutdown(self) -> None:
        self._llm.shutdown()


def _start(checkpoint: Checkpoint, meter: LoadMeter, **defaults: Any) -> AsyncLLM:
    known = [field.name for field in dataclasses.fields(AsyncEngineArgs)]
    arguments = defaults | build_engine_arguments(checkpoint, known)
    grammars = StructuredOutputsConfig(**arguments.pop("structured_outputs_config"))
    args = AsyncEngineArgs(**arguments, structured_outputs_config=grammars)
    share_compile_caches()
    if args.node_rank:
        run_headless(args, count_encoder_tokens(checkpoint))
    # As a server, vLLM picks batch sizes to suit the GPU.
    config = args.create_engine_config(UsageContext.OPENAI_API_SERVER)
    grow_encoder_cache(config, count_encoder_tokens(checkpoint))
    loggers: list[Any] = [RayPrometheusStatLogger, meter.stat_logger]
    with lock_gpu_start(checkpoint.settings.gpus):
        return AsyncLLM.from_vllm_config(
            config,
            disable_log_stats=args.disable_log_stats,
            stat_loggers=None if args.disable_log_stats else loggers,
        )
