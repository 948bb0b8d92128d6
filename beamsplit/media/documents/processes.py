"""Runs each task on a file in a new process, so that no file can harm a replica or another file."""

import asyncio
import math
import subprocess
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from beamsplit.errors import InvalidRequest, TooLarge
from beamsplit.media.documents.messages import Answer, Drawing, Kind, Refusal, Task, receive, send
from beamsplit.runtime.memory import MemoryPool
from beamsplit.runtime.sandbox import start_worker
from beamsplit.settings import MIB, MediaSettings

T = TypeVar("T")
WORKER = "beamsplit.media.documents.worker"
IDLE_WORKER_BYTES = 32 * MIB


class Workers:
    def __init__(self, settings: MediaSettings, memory: MemoryPool) -> None:
        self._memory = memory
        self._limits, self._max_pixels = settings.documents, settings.max_pixels
        self._permits = asyncio.Semaphore(self._limits.processes)
        self._threads = ThreadPoolExecutor(self._limits.processes, "document")

    async def run(
        self, file: bytes, kind: Kind, drawings: Sequence[Drawing], take: Callable[[int, Any], T]
    ) -> list[T]:
        """Draws these pages or, with none, reads them all. `take` gets each one, in a thread."""
        limits = self._limits
        task = Task(
            file,
            kind,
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
        async with self._permits:
            await self._memory.claim(size)
            try:
                return await self._call_worker(task, take)
            finally:
                self._memory.release(size)

    async def _call_worker(self, task: Task, take: Callable[[int, Any], T]) -> list[T]:
        worker = start_worker(WORKER, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        timeout_s = self._limits.timeout_s
        try:
            async with asyncio.timeout(timeout_s):
                return await asyncio.wrap_future(self._threads.submit(_ask, worker, task, take))
        except TimeoutError:
            problem = f"the file takes longer to read than the limit of {timeout_s:g} s"
            raise TooLarge(problem) from None
        finally:
            worker.kill()

    def close(self) -> None:
        self._threads.shutdown(wait=False)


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
            f"the file stopped its reader after {len(results)} page(s); it is damaged, or needs "
            f"more memory than the limit of {task.memory_bytes:,} bytes"
        )
    if worker.returncode:
        raise RuntimeError(f"The document worker exited with status {worker.returncode}.")
    return results
