"""Stands where vLLM's GPU worker does, under its own executor, scheduler and prefix cache."""

import json
import math
import os
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.outputs import (
    EMPTY_MODEL_RUNNER_OUTPUT,
    AsyncModelRunnerOutput,
    LogprobsLists,
    LogprobsTensors,
    ModelRunnerOutput,
)
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from tests.simulator.sampler import is_plain, logprob_row, sample
from tests.simulator.writer import Sequence, Writer


class Timing(NamedTuple):
    step_ms: float
    sequence_ms: float
    prefill_rate: float
    context_rate: float = math.inf

    def step_s(self, sequences, tokens, context):
        decode_s = (self.step_ms + self.sequence_ms * sequences) / 1000
        return decode_s + (tokens - sequences) / self.prefill_rate + context / self.context_rate


class Step(AsyncModelRunnerOutput):
    """As on a GPU, a step is launched at once, and only reading its result waits."""

    def __init__(self, output, ready_at):
        self._output, self._ready_at = output, ready_at

    def get_output(self):
        if (early_s := self._ready_at - time.monotonic()) > 0:
            time.sleep(early_s)
        return self._output

    def get_kv_connector_output(self):
        return None


class SimWorker(WorkerBase):
    def load_model(self, **_):
        self._pools = self.model_config.runner_type == "pooling"
        self._writer = None if self._pools else Writer(self.model_config)
        self._sequences = {}
        self._batch = {}
        """The launched step's requests, and whether each has been read to its end."""
        self._busy_until = 0.0
        self._report(is_shut_down=False)

    def shutdown(self):
        self._report(is_shut_down=True)

    def get_supported_tasks(self):
        return ("embed", "classify") if self._pools else ("generate",)

    def get_kv_cache_layer_configs(self):
        return {"layer": FullAttentionManager.layer_config(self._block())}

    def get_supported_kv_cache_layouts(self):
        return ["LBNHC"]

    def determine_available_memory(self):
        tokens = int(os.environ.get("SIMGPU_KV_TOKENS", 500_000))
        return tokens // self.cache_config.block_size * self._block().page_size_bytes

    def compile_or_warm_up_model(self):
        return CompilationTimes(0, 0)

    def add_lora(self, lora_request):
        return True

    def execute_model(self, step):
        sequences = self._sequences
        for name in step.finished_req_ids:
            sequences.pop(name, None)
        if not step.total_num_scheduled_tokens:
            return EMPTY_MODEL_RUNNER_OUTPUT
        if not sequences:
            self._timing = _read_timing()
        # A request that was preempted comes back as a new one.
        for new in step.scheduled_new_reqs:
            sequences[new.req_id] = Sequence(new)
        self._batch, context = {}, 0
        for name, count in step.num_scheduled_tokens.items():
            sequence = sequences[name]
            sequence.unread -= count
            sequence.read += count
            context += sequence.read
            self._batch[name] = sequence.unread <= 0
        step_s = self._timing.step_s(len(self._batch), step.total_num_scheduled_tokens, context)
        self._busy_until = max(self._busy_until, time.monotonic()) + step_s
        return self._pool() if self._pools else None

    def sample_tokens(self, grammars):
        masks = {}
        if grammars:
            # Under speculation a request has a mask for each draft. All drafts are rejected here.
            names, rows = grammars.structured_output_request_ids, grammars.grammar_bitmask
            assert rows.shape[1] == -(-self.vocab_size // 32), "the mask must fit the logits"
            masks = dict(zip(names, rows[:: len(rows) // len(names)], strict=True))
        output, logprobs = ModelRunnerOutput(list(self._batch)), {}
        for index, (name, is_due) in enumerate(self._batch.items()):
            sequence, mask = self._sequences[name], masks.get(name)
            if not is_due:
                output.sampled_token_ids.append([])
                continue
            if sequence.params.prompt_logprobs is not None and not sequence.made:
                output.prompt_logprobs_dict[name] = self._score_prompt(sequence)
            if mask is None and is_plain(sequence.params):
                token = self._writer.likeliest(sequence)
            else:
                token, row = sample(self._writer.logits(sequence), sequence, mask)
                if row:
                    logprobs[index] = row
            self._writer.append(sequence, token)
            output.sampled_token_ids.append([token])
        if logprobs:
            output.logprobs = LogprobsLists(*_stack(logprobs, len(self._batch)))
        return Step(output, self._busy_until)

    def _score_prompt(self, sequence):
        count = sequence.params.prompt_logprobs
        scored = enumerate(self._writer.prompt_logits(sequence))
        rows = {index: logprob_row(logits, token, count) for index, (token, logits) in scored}
        return LogprobsTensors(*map(torch.from_numpy, _stack(rows, len(rows))))

    def _pool(self):
        """Each vector depends only on the input's tokens and images."""
        vectors = []
        for name, is_due in self._batch.items():
            sequence = self._sequences[name]
            width = 1 if sequence.params.task == "classify" else self.model_config.embedding_size
            seeded = torch.Generator().manual_seed(sequence.total)
            vectors.append(torch.randn(width, generator=seeded) if is_due else None)
        return Step(ModelRunnerOutput(list(self._batch), pooler_output=vectors), self._busy_until)

    def _block(self):
        size, dtype = self.cache_config.block_size, self.model_config.dtype
        return AttentionSpec(block_size=size, num_kv_heads=1, head_size=64, dtype=dtype)

    def _report(self, **facts):
        if folder := os.environ.get("SIMGPU_REPORTS"):
            facts |= {
                "gpu_memory_utilization": self.cache_config.gpu_memory_utilization,
                "max_num_seqs": self.scheduler_config.max_num_seqs,
                "vllm_sets_threads": "VLLM_OMP_NUM_THREADS_SET_BY_VLLM" in os.environ,
            }
            name = self.model_config.served_model_name
            Path(folder, f"{name}.json").write_text(json.dumps(facts))

    def _nothing(self, *_, **__):
        pass

    init_device = initialize_from_config = update_max_model_len = take_draft_token_ids = _nothing
    reset_encoder_cache = synchronize_device = probe_forward = _nothing


def _stack(rows, height):
    """Token ids, logprobs and ranks, from the `logprob_row` of each index that has one."""
    width = max(len(ids) for ids, _, _ in rows.values())
    token_ids = np.zeros((height, width), np.int32)
    logprobs = np.full((height, width), -np.inf, np.float32)
    ranks = np.zeros(height, np.int32)
    for index, (ids, values, rank) in rows.items():
        token_ids[index, : len(ids)], logprobs[index, : len(ids)], ranks[index] = ids, values, rank
    return token_ids, logprobs, ranks


def _read_timing():
    text = os.environ["SIMGPU"]
    return Timing(*map(float, (text if "," in text else Path(text).read_text()).split(",")))
