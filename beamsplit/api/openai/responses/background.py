"""`background: true`: a response that outlives its client, its model replica and its ingress."""

import asyncio
import copy
import time
from collections.abc import AsyncIterator
from dataclasses import replace
from functools import partial

import msgspec
import orjson
from starlette.responses import Response

from beamsplit.admission.usage import Caller
from beamsplit.api.http.body import parse_json, validate_body
from beamsplit.api.http.context import RequestContext
from beamsplit.api.http.sse import EventStream, Json, JsonReply, encode_named_event
from beamsplit.api.openai.logprobs import TokenText
from beamsplit.api.openai.responses.history import History
from beamsplit.api.openai.responses.ids import RESPONSE_PREFIX
from beamsplit.api.openai.responses.output import ResponseEvent
from beamsplit.api.openai.responses.request import ResponsesRequest
from beamsplit.api.openai.responses.stored import charge_reads
from beamsplit.api.openai.responses.writer import ResponseWriter, describe_error, describe_failure
from beamsplit.errors import ApiError, Unavailable
from beamsplit.jobs.journal import (
    FOLLOW_S,
    LOG,
    BackgroundReply,
    Journal,
    decode_entry,
    send_journal,
)
from beamsplit.jobs.worker import LEASE_S, JobKind, LeasedJob, race
from beamsplit.pipeline.gateway import Gateway
from beamsplit.pipeline.lifetime import Lifetime
from beamsplit.pipeline.models import Model
from beamsplit.pipeline.reply import make_id
from beamsplit.store.records import Record

ENDPOINT = "POST /v1/responses"
LONGEST_S = 24 * 3600
# How long an ended reply's events are kept, if its response is stored apart or is not to be stored.
EVENTS_KEPT_S = 3600
CANCEL_WAIT_S = 3 * LEASE_S
LOAD_BYTE_S = 2e-8
LOST = Unavailable("The server could not start the response; send the request again.")


class BackgroundWriter(ResponseWriter):
    """Writes the same events each time that it is given the same deltas."""

    def open(self, created_at: float) -> bytes:
        self._response |= {"created_at": int(created_at), "background": True, "status": "queued"}
        events = self._encode_all(map(self._write_milestone, ("created", "queued")))
        self._response["status"] = "in_progress"
        return events

    def take_partial_snapshot(self) -> Json:
        self._leave_unfinished()
        return self._take_snapshot()

    def _announce(self) -> list[ResponseEvent]:
        self._is_announced = True
        return [self._write_milestone("in_progress")]


class BackgroundRun:
    """One ingress's part in a reply: all of it, unless an ingress dies."""

    def __init__(
        self, job: LeasedJob[BackgroundReply], accepted: asyncio.Future[ApiError | None] | None
    ) -> None:
        """`accepted` tells the request that made the job whether it is refused."""
        self._job, self._data, self._accepted = job, job.record.data, accepted
        self._journal = Journal(job)
        self._writer: BackgroundWriter | None = None
        self._fault = job.fault
        self._keeps_response = False

    async def run(self) -> None:
        job, journal = self._job, self._journal
        if self._data.last_entry is None and not job.is_hopeless:
            await journal.load()
            # A reply whose ingress died before it answered has an id that nobody knows.
            if journal.saved_events or self._accepted:
                await race(self._answer(), journal.save_all())
        if not journal.saved_events and self._data.last_entry is None:
            self._tell(self._fault or copy.copy(LOST))
            await job.finish(lambda data: data, ttl_s=0)
            return
        ttl_s = job.gateway.settings.store.ttl_s
        kept_s = ttl_s if self._keeps_response else min(ttl_s, EVENTS_KEPT_S)
        await job.finish(lambda data: data, ttl_s=kept_s)

    async def _answer(self) -> None:
        job, journal, data = self._job, self._journal, self._data
        caller = Caller(data.request_id, data.team, data.owner, data.session)

        def is_final(error: ApiError) -> bool:
            return not journal.saved_events or error.code in ("model_failed", "cannot_resume")

        async def ask() -> None:
            self._fault = await job.ask_patiently(caller, ENDPOINT, self._attempt, is_final)

        if not job.fault:
            await job.run_until_stopped(ask)
        await journal.flush()
        if journal.saved_events and not journal.has_ended:
            await self._write_early_end()
            await journal.flush()

    async def _attempt(self, lifetime: Lifetime) -> None:
        context = RequestContext(self._job.gateway, lifetime, self._job.jobs)
        try:
            await self._write_reply(context)
        except Exception as error:
            raise context.explain(error) from None

    async def _write_reply(self, context: RequestContext) -> None:
        gateway, journal, lifetime = context.gateway, self._journal, context.lifetime
        request = await self._load_request(context)
        self._keeps_response = request.store is not False
        history = History(request, context, self._job.id)
        request, neutral = await history.translate()
        neutral = replace(neutral, stream=True, wrap_ask=journal.ask)
        if begun_by := journal.model if journal.deltas else None:
            neutral = replace(neutral, model=begun_by[0])
        elif gateway.resolver.is_route(request.model, context.caller):
            # For a route, `answer` waits until a model has begun, so accept the request first.
            expected = await gateway.resolver.pick(neutral, lifetime)
            await self._open(BackgroundWriter(request, expected, None, history))
        reply = await gateway.answer(neutral, lifetime)
        self._settle_model(reply.model, begun_by)
        tokens = await TokenText.wanted_by(request, reply.model)
        await self._open(writer := BackgroundWriter(request, reply.model, tokens, history))
        self._writer, journal.is_replayed = writer, not begun_by
        await writer.stream(reply, journal.write)
        journal.end()
        self._keeps_response = False

    async def _load_request(self, context: RequestContext) -> ResponsesRequest:
        file = self._job.record.file
        assert file
        charge_reads(context)(file.size)
        pieces = [piece async for piece in context.gateway.store.files.read(file)]
        context.parse_cost_s = LOAD_BYTE_S * file.size
        request: ResponsesRequest = await context.translate(
            lambda: validate_body(parse_json(b"".join(pieces)), ResponsesRequest)
        )
        return request

    def _settle_model(self, model: Model, begun_by: tuple[str, str] | None) -> None:
        identity = model.name, model.checkpoint.settings.source
        if begun_by and not (model.engine.resumes and begun_by == identity):
            problem = "cannot go on with the reply, which was interrupted; ask again."
            raise Unavailable(problem, code="cannot_resume").about(model.name)
        self._journal.model = identity

    async def _open(self, writer: BackgroundWriter) -> None:
        self._journal.write(writer.open(self._data.created_at))
        await self._journal.flush()
        self._tell(None)

    def _tell(self, refusal: ApiError | None) -> None:
        if self._accepted and not self._accepted.done():
            self._accepted.set_result(refusal)

    async def _write_early_end(self) -> None:
        """Ends a reply that has failed or been cancelled, with what it had written."""
        job, journal = self._job, self._journal
        # A writer that was stopped as it played the journal again lacks some of the text.
        if self._writer and journal.is_replayed:
            response = self._writer.take_partial_snapshot()
        else:
            response = orjson.loads(await _read_response(job.gateway, job.id, 0))
        if job.record.data.is_cancelled:
            # OpenAI's SDKs know no event for this, but they know that this one is the last.
            events = [("response.incomplete", {"response": response | {"status": "cancelled"}})]
        else:
            fault = self._fault or Unavailable(f"The reply did not end in {LONGEST_S:,} s.")
            failed = response | describe_failure(fault)
            events = [("error", describe_error(fault)), ("response.failed", {"response": failed})]
        for number, (kind, fields) in enumerate(events, journal.saved_events):
            journal.write(encode_named_event({"type": kind, "sequence_number": number, **fields}))
        journal.end()


async def _take_over(job: LeasedJob[BackgroundReply]) -> None:
    await BackgroundRun(job, None).run()


BACKGROUND = JobKind("background_response", BackgroundReply, _take_over)


async def start_reply(request: ResponsesRequest, context: RequestContext) -> Response:
    """Makes the request a job, and answers once it has passed the checks that any request has."""
    gateway, caller, now = context.gateway, context.caller, time.time()
    # The job is the request that counts.
    context.lifetime.usage.is_counted = False

    async def list_pieces() -> AsyncIterator[bytes]:
        yield context.body

    file = await gateway.uploads.write(caller.owner, list_pieces())
    who = (caller.team, caller.owner, caller.session[:1024], caller.request_id[:256])
    data = BackgroundReply(*who, now, now + LONGEST_S)
    response_id, ttl_s = make_id(RESPONSE_PREFIX), LONGEST_S + EVENTS_KEPT_S
    accepted: asyncio.Future[ApiError | None] = asyncio.get_running_loop().create_future()
    kind = replace(BACKGROUND, run=lambda job: BackgroundRun(job, accepted).run())
    job = await context.jobs.submit(kind, response_id, caller.owner, data, ttl_s, file)
    await race(asyncio.shield(accepted), job.has_left.wait())
    if refusal := accepted.result() if accepted.done() else copy.copy(LOST):
        raise refusal
    if request.stream:
        return stream_reply(response_id, -1, context)
    return Response(await _read_response(gateway, response_id, 0), media_type=JsonReply.media_type)


async def find_reply(response_id: str, context: RequestContext) -> Record[BackgroundReply] | None:
    if not context.gateway.store.is_on:
        return None
    return await BACKGROUND.records(context.gateway).get(response_id, context.caller.owner)


async def describe_reply(record: Record[BackgroundReply], context: RequestContext) -> Response:
    last = record.data.last_entry
    body = await _read_response(context.gateway, record.id, last or 0)
    if last is None and record.data.model:
        body = orjson.dumps(
            orjson.loads(body) | {"status": "in_progress", "model": record.data.model[0]}
        )
    return Response(body, media_type=JsonReply.media_type)


async def cancel_reply(
    record: Record[BackgroundReply], context: RequestContext
) -> Record[BackgroundReply]:
    """Cancels a reply unless it has ended, and waits for its end."""
    records, deadline = BACKGROUND.records(context.gateway), time.monotonic() + CANCEL_WAIT_S
    if record.data.last_entry is None:
        await records.update(record.id, partial(msgspec.structs.replace, is_cancelled=True))
    while record.data.last_entry is None:
        await asyncio.sleep(FOLLOW_S)
        if time.monotonic() > deadline or not (found := await records.get(record.id, None)):
            raise Unavailable("The response is cancelled, but has not stopped yet; ask again.")
        record = found
    return record


def stream_reply(response_id: str, after: int, context: RequestContext) -> Response:
    write_events = partial(send_journal, context.jobs, BACKGROUND, response_id, after)
    # This error is the connection's and not the reply's, so it takes no sequence number.
    return EventStream(
        write_events, lambda error: encode_named_event({"type": "error", **describe_error(error)})
    )


class _Milestone(msgspec.Struct):
    response: msgspec.Raw


async def _read_response(gateway: Gateway, response_id: str, index: int) -> bytes:
    """Reads the response in the last event of the journal's first entry, or of its last."""
    found = await BACKGROUND.records(gateway).read(response_id, LOG, index, 1)
    if index not in found:
        raise gateway.store.responses.not_found("response", response_id, None)
    data = decode_entry(found[index]).events[-1].partition(b"\ndata: ")[2]
    return bytes(msgspec.json.decode(data, type=_Milestone).response)
