"""Runs a batch from wherever it has got to: reads it, runs its lines, and writes its files.

Each result is stored under its line's index, by the holder of the lease alone. So a line may run
twice if its ingress dies, but it has one result."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, closing
from functools import partial
from itertools import groupby
from typing import Literal

from msgspec.structs import replace

from beamsplit.admission.usage import Caller
from beamsplit.errors import ApiError, NotFound, TooLarge
from beamsplit.jobs.batch import Batch, BatchFormat, BatchStatus, Outcome, Unfinished
from beamsplit.jobs.lines import BatchInput, Problem
from beamsplit.jobs.window import Window
from beamsplit.jobs.worker import LeasedJob
from beamsplit.pipeline.lifetime import Lifetime
from beamsplit.pipeline.resolution.files import FILE_PREFIX, UploadedFile
from beamsplit.runtime.offload import offload

Log = Literal["succeeded", "errored"]
LOGS: tuple[Log, ...] = ("succeeded", "errored")

SAVE_S = 0.2
# While this much waits to be stored, no more lines start.
MOST_UNSAVED_BYTES = 16 * 2**20
MODELS_AT_ONCE = 4
READ_BYTE_S = 1e-9
PIECE_LINES = 1000


async def run_batch(format: BatchFormat, job: LeasedJob[Batch]) -> None:
    batch, gateway = job.record.data, job.gateway
    parse = partial(format.parse_line, batch.endpoint, gateway.settings.ingress)
    async with AsyncExitStack() as held:
        turn = job.jobs.windows.batches[batch.team]
        await job.run_until_stopped(lambda: held.enter_async_context(turn))
        lines = held.enter_context(closing(BatchInput(parse, format.most_lines)))
        assert job.record.file
        fault = job.fault if job.is_hopeless else None
        if not fault:
            try:
                await lines.load(gateway.store.files.read(job.record.file))
            except NotFound as loss:
                fault = loss
        if problems := [Problem(fault.any_code, fault.message)] if fault else lines.problems:
            await job.finish(lambda batch: batch.fail(problems), drop_logs=True)
            gateway.metrics.batches.inc(1, {"status": "failed"})
        else:
            await BatchRun(format, job, lines).run()


class BatchRun:
    def __init__(self, format: BatchFormat, job: LeasedJob[Batch], lines: BatchInput) -> None:
        self._format, self._job, self._lines = format, job, lines
        self._batch, self._gateway = job.record.data, job.gateway
        self._saved: dict[Log, set[int]] = {}
        self._unsaved: dict[Log, dict[int, bytes]] = {log: {} for log in LOGS}
        self._unsaved_bytes, self._has_saved = 0, asyncio.Event()
        self._result_bytes = self._batch.result_bytes
        self._tokens = Counter[str]()

    async def run(self) -> None:
        job, entries = self._job, self._lines.entries
        self._saved = {log: set(await job.records.indexes(job.id, log)) for log in LOGS}
        model, *others = {entry.model for entry in entries}
        facts = {"total": len(entries), "model": "" if others else model}
        is_new = self._batch.model is None
        await job.update(lambda b: replace(b.advance("in_progress", "validating"), **facts))
        if is_new:
            self._count_lines("accepted", len(entries))
        await job.run_until_stopped(self._run_lines, self._save_often)
        await self._save()
        await self._finish(
            await job.update(lambda b: self._add_counts(b).advance("finalizing", "in_progress"))
        )

    async def _run_lines(self) -> None:
        """Runs a few models side by side, so that one that is down holds up no other."""
        by_model = groupby(self._lines.order, lambda index: self._lines.entries[index].model)
        groups = (list(indexes) for _, indexes in by_model)
        async with asyncio.TaskGroup() as running:
            for _ in range(MODELS_AT_ONCE):
                running.create_task(self._start_lines(groups, running))

    async def _start_lines(self, groups: Iterator[list[int]], running: asyncio.TaskGroup) -> None:
        windows = self._job.jobs.windows
        for indexes in groups:
            for index in indexes:
                if self._has_result(index):
                    continue
                while self._unsaved_bytes > MOST_UNSAVED_BYTES:
                    self._has_saved.clear()
                    await self._has_saved.wait()
                entry = self._lines.entries[index]
                await (window := windows.get(self._batch.team, entry.model)).enter(entry.size)
                task = running.create_task(self._run_line(index, window))
                task.add_done_callback(partial(window.leave, entry.size))
                # One line starts in each turn of the event loop, so live requests get theirs.
                await asyncio.sleep(0)

    async def _run_line(self, index: int, window: Window) -> None:
        job, batch, lines = self._job, self._batch, self._lines
        data = await offload(READ_BYTE_S * lines.entries[index].size, lines.read, index)
        caller = Caller(self._name_request(index), batch.team, batch.owner, is_batch=True)

        async def ask(lifetime: Lifetime) -> bytes:
            window.latest = lifetime.usage
            return await self._format.answer(batch.endpoint, data, job.jobs, lifetime)

        outcome: Outcome | None = job.fault or self._refuse_if_full()
        if outcome is None:
            outcome = await job.ask_patiently(caller, f"BATCH {batch.endpoint}", ask)
        result = self._write_result(index, outcome)
        self._unsaved["errored" if isinstance(outcome, ApiError) else "succeeded"][index] = result
        self._unsaved_bytes += len(result)
        self._result_bytes += len(result)

    def _refuse_if_full(self) -> TooLarge | None:
        """Refuses a line once the results are too large, since the store never refuses them."""
        if self._result_bytes <= (limit := self._gateway.settings.store.max_bytes):
            return None
        problem = f"The batch's results have passed {limit:,} bytes (store.max_bytes)"
        return TooLarge(f"{problem}. Send this line in another batch.", code="store_full")

    async def _save_often(self) -> None:
        while True:
            await asyncio.sleep(SAVE_S)
            await self._save()

    async def _save(self) -> None:
        """Stores the new results. Each stays in memory until the store has it."""
        for log, unsaved in self._unsaved.items():
            if results := dict(unsaved):
                counts: dict[str, int] = {log: len(self._saved[log]) + len(results)}
                counts["result_bytes"] = self._result_bytes
                await self._job.append(log, results, partial(replace, **counts))
                self._saved[log].update(results)
                self._unsaved_bytes -= sum(len(unsaved.pop(index)) for index in results)
                self._count_lines(log, len(results))
                self._has_saved.set()

    async def _finish(self, batch: Batch) -> None:
        left = batch.total - batch.succeeded - batch.errored
        reason: Unfinished = "cancelled" if batch.status == "cancelling" else "expired"
        status: BatchStatus = reason if left or reason == "cancelled" else "completed"
        output_id = error_id = None
        if batch.succeeded:
            output_id = await self._write_file("output", self._list_successes())
        if batch.errored or left:
            error_id = await self._write_file("error", self._list_failures(reason))
        ended = replace(
            batch.advance(status),
            unfinished=left,
            tokens=dict(self._tokens),
            output_file_id=output_id,
            error_file_id=error_id,
        )
        await self._job.finish(lambda _: ended, drop_logs=True)
        self._count_lines(reason, left)
        self._gateway.metrics.batches.inc(1, {"status": status})

    async def _write_file(self, role: str, results: AsyncIterator[bytes]) -> str:
        """Writes results as a file. Its id comes from the batch's, so it is never made twice."""
        job, batch, store = self._job, self._batch, self._gateway.store
        file_id = f"{FILE_PREFIX}{job.id.rpartition('_')[2]}{role[0]}"
        file = await store.files.write(batch.owner, _join_lines(results), must_fit=False)
        upload = UploadedFile(f"{job.id}_{role}.jsonl", "batch_output", time.time())
        records = store.records(self._format.results_kind, UploadedFile, version=1)
        await records.create(file_id, batch.owner, upload, batch.output_ttl_s, file, must_fit=False)
        return file_id

    async def _list_successes(self) -> AsyncIterator[bytes]:
        async for result in self._read_log("succeeded"):
            self._tokens.update(self._format.count_tokens(result))
            yield result

    async def _list_failures(self, reason: Unfinished) -> AsyncIterator[bytes]:
        errors = self._read_log("errored")
        for index in range(len(self._lines.entries)):
            if index in self._saved["errored"]:
                yield await anext(errors)
            elif index not in self._saved["succeeded"]:
                yield self._write_result(index, reason)

    async def _read_log(self, log: Log) -> AsyncIterator[bytes]:
        start, left = 0, len(self._saved[log])
        while left:
            results = await self._job.records.read(self._job.id, log, start)
            start, left = max(results) + 1, left - len(results)
            for result in results.values():
                yield result

    def _has_result(self, index: int) -> bool:
        return any(index in saved for saved in self._saved.values())

    def _add_counts(self, batch: Batch) -> Batch:
        return replace(batch, **{log: len(saved) for log, saved in self._saved.items()})

    def _name_request(self, index: int) -> str:
        return f"{self._job.id}_{self._lines.entries[index].number}"

    def _write_result(self, index: int, outcome: Outcome) -> bytes:
        entry = self._lines.entries[index]
        return self._format.write_result(entry, self._name_request(index), outcome)

    def _count_lines(self, outcome: str, count: int) -> None:
        if count:
            self._gateway.metrics.batch_lines.inc(
                count, {"team": self._batch.team, "outcome": outcome}
            )


async def _join_lines(lines: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    count = 0
    async for line in lines:
        yield line + b"\n"
        if (count := count + 1) % PIECE_LINES == 0:
            await asyncio.sleep(0)
