"""Steps all running replies together on one thread. They join and leave between any two steps."""

from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import llguidance
import torch

from beamsplit.engines.text import ReplyText
from beamsplit.engines.transformers.batching.prefix_cache import Chain, PrefixCache
from beamsplit.engines.transformers.runners import ModelRunner
from beamsplit.engines.transformers.sampler import Sampler
from beamsplit.engines.transformers.scoring import score_prompt
from beamsplit.engines.transformers.sequence import Chunk, Sequence
from beamsplit.errors import Overloaded
from beamsplit.generation import Delta, Generation, Logprob


@dataclass(eq=False)
class ScheduledReply:
    generation: Generation
    text: ReplyText
    matcher: llguidance.LLMatcher | None
    send: Callable[[Delta | Exception], object]
    """Called on the scheduler's thread."""
    answering: bool = False
    """Whether its first token has been sent."""
    ended: bool = False
    """Any thread may set this, and the next step frees the reply's slot."""


@dataclass
class Running:
    reply: ScheduledReply
    sampler: Sampler
    chain: Chain
    prompt_logprobs: list[Logprob] = field(default_factory=list)


class Scheduler:
    def __init__(
        self, runner: ModelRunner, prefixes: PrefixCache, capacity: int, thread: Executor
    ) -> None:
        """`thread` runs one job at a time, in order, and only it changes the state here."""
        self._runner, self._prefixes = runner, prefixes
        self._capacity, self._thread = capacity, thread
        self._waiting: list[ScheduledReply] = []
        self._running: dict[Sequence, Running] = {}
        self.passes = 0
        """How many forward passes have ended."""

    def add(self, reply: ScheduledReply) -> None:
        self._thread.submit(self._enqueue, reply)

    def _enqueue(self, reply: ScheduledReply) -> None:
        if not self._waiting and not self._running:
            self._thread.submit(self._step)
        self._waiting.append(reply)

    @torch.inference_mode()
    def _step(self) -> None:
        self._drop_ended()
        while self._waiting and len(self._running) < self._capacity:
            self._admit(self._waiting.pop(0))
        for chunks in self._runner.plan(self._list_ready()):
            self._run(chunks)
            self.passes += 1
        self._drop_ended()
        if self._waiting or self._running:
            # As a new job, so that the replies that arrived meanwhile are enqueued first.
            self._thread.submit(self._step)

    def _drop_ended(self) -> None:
        self._waiting = [reply for reply in self._waiting if not reply.ended]
        self._running = {s: run for s, run in self._running.items() if not run.reply.ended}

    def _admit(self, reply: ScheduledReply) -> None:
        with self._isolate_failure(reply):
            sequence = self._runner.start(reply.generation)
            sequence.is_scoring = reply.generation.scores_prompt
            # An adapter changes the keys and values of the same tokens.
            salt = repr((reply.generation.adapter, reply.generation.sampling.cache_salt))
            chain = self._prefixes.chain(sequence, salt)
            sampler = Sampler(reply.generation, sequence.ids, reply.matcher)
            self._running[sequence] = Running(reply, sampler, chain)

    def _list_ready(self) -> list[Sequence]:
        """Lists the sequences that can run now.

        A prompt waits while an earlier one computes its next block, and then copies it."""
        ready: list[Sequence] = []
        coming: set[bytes] = set()
        for sequence, running in self._running.items():
            with self._isolate_failure(running.reply):
                self._prefixes.restore(running.chain)
                blocks = running.chain.list_reusable()
                if blocks and blocks[0].start == sequence.computed and blocks[0].key in coming:
                    continue
                ready.append(sequence)
                coming.update(block.key for block in blocks)
        return ready

    def _run(self, chunks: list[Chunk]) -> None:
        if len(chunks) == 1:
            with self._isolate_failure(self._running[chunks[0].sequence].reply):
                self._deliver(chunks, self._runner.run(chunks))
            return
        try:
            logits = self._runner.run(chunks)
        except Exception:
            logits = None
        if logits is not None:
            self._deliver(chunks, logits)
            return
        # Running each alone shows whose fault it was, and needs less memory.
        for chunk in chunks:
            self._run([chunk])

    def _deliver(self, chunks: list[Chunk], logits: torch.Tensor) -> None:
        for chunk, rows in zip(chunks, logits.split([c.logit_rows for c in chunks]), strict=True):
            sequence, running = chunk.sequence, self._running[chunk.sequence]
            with self._isolate_failure(running.reply):
                if sequence.is_scoring:
                    self._score(running, chunk, rows)
                sequence.advance(chunk.end)
                self._prefixes.save(running.chain)
                if not sequence.remaining:
                    sequence.append(self._pick_next_token(running, rows[-1]))

    def _score(self, running: Running, chunk: Chunk, logits: torch.Tensor) -> None:
        sequence, count = chunk.sequence, running.reply.generation.sampling.prompt_logprobs
        following = sequence.ids[chunk.start + 1 : chunk.end + 1]
        running.prompt_logprobs += score_prompt(logits, following, count or 0)
        sequence.is_scoring = chunk.end < len(sequence.ids)

    def _pick_next_token(self, running: Running, logits: torch.Tensor) -> int:
        reply, chain = running.reply, running.chain
        token_id, logprob = running.sampler.pick(logits)
        delta = reply.text.feed([token_id], [logprob] if logprob else [])
        if not reply.answering:
            reply.answering = True
            # A resumed reply's earlier tokens are not part of the client's prompt.
            prompt_tokens = len(chain.sequence.ids) - len(reply.generation.progress.token_ids)
            cached, scores = min(chain.restored_tokens, prompt_tokens), running.prompt_logprobs
            delta = replace(delta, cached_tokens=cached, prompt_logprobs=tuple(scores))
        if delta.finish_reason:
            reply.ended = True
        reply.send(delta)
        return token_id

    @contextmanager
    def _isolate_failure(self, reply: ScheduledReply) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            self._prefixes.clear()
            reply.ended = True
            reply.send(Overloaded("The model is out of memory; try again, or send less."))
        except Exception as error:
            reply.ended = True
            reply.send(error)
