"""Runs each task on a PDF in a new process, so that no file can harm a replica or another file."""

import asyncio
import math
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from beamsplit.budget import MemoryBudget
from beamsplit.errors import InvalidRequest, TooLarge
from beamsplit.media.documents.messages import Answer, Drawing, Refusal, Task, receive, send
from beamsplit.settings import MIB, MediaSettings

T = TypeVar("T")
WORKER = (sys.executable, "-m", "beamsplit.media.documents.worker")
IDLE_WORKER_BYTES = 32 * MIB


class PdfProcesses:
    def __init__(self, settings: MediaSettings, memory: MemoryBudget) -> None:
        self._memory = memory
        self._limits, self._max_pixels = settings.documents, settings.max_pixels
        self._slots = asyncio.Semaphore(self._limits.processes)
        self._threads = ThreadPoolExecutor(self._limits.processes, "pdf")

    async def run(
        self, file: bytes, drawings: Sequence[Drawing], take: Callable[[int, Any], T]
    ) -> list[T]:
        """Draws these pages or, with none, reads them all. `take` gets each one, in a thread."""
        limits = self._limits
        task = Task(
            file,
            list(drawings),
            limits.max_pages,
            self._max_pixels,
            limits.max_characters,
            limits.memory_bytes,
            cpu_s=math.ceil(limits.timeout_s) + 1,
        )
        # The file is in both processes and in the pipe's message. The pages stay here.
        pixels = sum(math.prod(drawing.canvas) for drawing in drawings)
        size = IDLE_WORKER_BYTES + 3 * len(file) + 3 * pixels
        async with self._slots:
            await self._memory.claim(size)
            try:
                return await self._in_worker(task, take)
            finally:
                self._memory.release(size)

    async def _in_worker(self, task: Task, take: Callable[[int, Any], T]) -> list[T]:
        worker, timeout_s = _start(), self._limits.timeout_s
        try:
            async with asyncio.timeout(timeout_s):
                return await asyncio.wrap_future(self._threads.submit(_ask, worker, task, take))
        except TimeoutError:
            problem = f"the PDF takes longer to read than the limit of {timeout_s:g} s"
            raise TooLarge(problem) from None
        finally:
            worker.kill()

    def close(self) -> None:
        self._threads.shutdown(wait=False)


def _start() -> subprocess.Popen[bytes]:
    # Ray adds a job's own folders to `sys.path`, and the worker must import the same code.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.Popen(WORKER, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)


def _ask(worker: subprocess.Popen[bytes], task: Task, take: Callable[[int, Any], T]) -> list[T]:
    assert worker.stdin and worker.stdout
    results: list[T] = []
    with suppress(BrokenPipeError), worker:  # Its exit status says why it stopped reading.
        send(worker.stdin, task)
        for answer in receive(worker.stdout, Answer):
            if isinstance(answer, Refusal):
                raise (TooLarge if answer.too_large else InvalidRequest)(answer.problem)
            results.append(take(len(results), answer))
    if worker.returncode < 0:
        raise InvalidRequest(
            f"the PDF stopped its reader after {len(results)} page(s); it is damaged, or needs "
            f"more memory than the limit of {task.memory_bytes:,} bytes"
        )
    if worker.returncode:
        raise RuntimeError(f"The PDF worker exited with status {worker.returncode}.")
    return results
