"""Notices an engine that has work and makes no progress, while its replica still answers pings.

Silence alone proves nothing, since a long prefill and a compile are silent too. So a silent engine
is sent a probe, and the prompts that were ahead of that probe earn it more time.
"""

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psutil

from beamsplit.runtime.loops import Loop

# Time is counted in ticks, so that a pause of the whole replica counts as only one.
TICKS_TO_HANG = 20
# An engine that is silent for this many times `hang_timeout_s` has hung, whatever its work.
MOST_TIMEOUTS = 12
# Assumed of an engine that does not say how long its steps may take.
SLOWEST_TOKENS_PER_S = 10
# An engine with no GPU is computing if it uses this share of a core.
BUSY_SHARE = 0.1


class Watchdog:
    def __init__(
        self,
        engine: Any,
        timeout_s: float,
        has_gpu: bool,
        probe: Callable[[], Awaitable[object]],
        on_hang: Callable[[str], object],
    ) -> None:
        """`probe` gives the engine the smallest piece of work. `on_hang` is told what was seen."""
        self._engine, self._timeout_s, self._has_gpu = engine, timeout_s, has_gpu
        self._probe, self._on_hang = probe, on_hang
        self._tick_s = timeout_s / TICKS_TO_HANG
        self.reports_steps = getattr(engine, "steps", None) is not None
        """If so, the engine's outputs need not be reported."""
        self._outputs = 0
        self._calls: dict[object, int] = {}
        """Each open call's prompt tokens, until its first output."""
        self._before_any_work = self._read_progress()
        self._watching = Loop(self._watch)

    @contextmanager
    def track(self, tokens: int) -> Iterator[Callable[[], None]]:
        """Counts a call as the engine's work. Call the yielded function on each of its outputs."""
        self._calls[call := object()] = tokens
        if not getattr(self._engine, "is_remote", False):
            self._watching.start()

        def record_output() -> None:
            self._calls[call] = 0
            self._outputs += 1

        try:
            yield record_output
        finally:
            del self._calls[call]

    def _read_progress(self) -> float:
        return self._engine.steps if self.reports_steps else self._outputs

    async def _watch(self) -> None:
        while self._calls:
            progress = self._read_progress()
            await asyncio.sleep(self._tick_s)
            if self._calls and self._read_progress() == progress:
                await self._sit_out_silence(progress)

    async def _sit_out_silence(self, progress: float) -> None:
        """Returns when the engine makes progress, or after it has been reported as hung.

        The probe gives the engine work to answer for, even if every client hangs up."""
        prompts = self._count_waiting_tokens()
        longest_s = self._estimate_silence_s(prompts, progress == self._before_any_work)
        processes, probe = EngineProcesses(self._has_gpu), asyncio.create_task(self._send_probe())
        try:
            for tick in itertools.count(2):
                await asyncio.sleep(self._tick_s)
                if self._read_progress() != progress or (probe.done() and not self._calls):
                    return
                if tick < TICKS_TO_HANG / 2:
                    continue
                silent_s = tick * self._tick_s
                is_computing, is_stopped = processes.inspect(self._tick_s)
                if prompts and is_computing:
                    longest_s = max(longest_s, silent_s + self._timeout_s / 2)
                is_overdue = silent_s >= min(longest_s, MOST_TIMEOUTS * self._timeout_s)
                if tick >= TICKS_TO_HANG and (is_stopped or is_overdue):
                    sign = " One of its processes is stopped." if is_stopped else ""
                    self._on_hang(
                        f"The engine hung: it had work, and made no progress for {silent_s:.0f} s."
                        + sign
                    )
                    return
        finally:
            probe.cancel()

    def _count_waiting_tokens(self) -> int:
        load = getattr(self._engine, "load", None)
        return load.queued_tokens if load and self.reports_steps else sum(self._calls.values())

    def _estimate_silence_s(self, tokens: int, is_first: bool) -> float:
        """Returns how long a healthy engine may be silent while these prompt tokens wait."""
        if is_first:
            return MOST_TIMEOUTS * self._timeout_s
        own_s = getattr(self._engine, "estimate_step_s", lambda tokens: None)(tokens)
        return float(tokens / SLOWEST_TOKENS_PER_S if own_s is None else own_s)

    async def _send_probe(self) -> None:
        # An engine may refuse the probe without ever running a step, which shows nothing.
        with suppress(Exception):
            await self._probe()
            self._outputs += 1


class EngineProcesses:
    """The replica's process and its descendants, as seen from the start of a silence."""

    def __init__(self, has_gpu: bool) -> None:
        self._has_gpu, self._began = has_gpu, time.time()
        self._cpu_s = 0.0

    def inspect(self, since_s: float) -> tuple[bool, bool]:
        """Returns whether they computed in the last `since_s`, and whether any is stopped.

        A process that waits for a stuck GPU spins at full speed. So on a GPU only a process that
        has just started, as a kernel compiler has, counts as computing."""
        # The event loop's own thread does not run the model.
        cpu_s, is_compiling, is_stopped = time.process_time() - time.thread_time(), False, False
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                cpu_s += sum(child.cpu_times()[:2])
                is_compiling |= child.create_time() > self._began - 2 * since_s - 1
                is_stopped |= child.status() == psutil.STATUS_STOPPED
        used_s, self._cpu_s = cpu_s - (self._cpu_s or cpu_s), cpu_s
        return is_compiling or (not self._has_gpu and used_s > BUSY_SHARE * since_s), is_stopped
