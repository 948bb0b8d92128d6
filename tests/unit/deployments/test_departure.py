"""A model's replica whose time is up, with Serve and the head node left out."""

import asyncio
from unittest import mock

from beamsplit.checkpoint import Checkpoint
from beamsplit.errors import HandedOver, Overloaded
from beamsplit.generation import Generation, Retry, Sampling
from beamsplit.settings import ModelSettings
from deployments import text
from deployments.replica import departure, model
from deployments.transport import handles
from tests.scripted import ScriptedEngine, scripted_model


async def test_it_hands_over_open_and_late_replies_and_lives_to_shut_down(monkeypatch, tmp_path):
    settings = ModelSettings(**scripted_model(engine_args={"delay_s": 0.01, "running": tmp_path}))
    stubs = mock.MagicMock(start_engine=lambda *_: ScriptedEngine(Checkpoint(settings)))
    for module, names in {
        model: "start_engine set_up_process keep_grpc_flowing limit_this_replica _exit",
        text: "Outboxes SchedulingMetrics discount_calls",
        departure: (
            "serve start_loop delay_draining drain_until_idle_for call_at_last_moment "
            "limit_this_replica"
        ),
    }.items():
        for name in names.split():
            monkeypatch.setattr(module, name, getattr(stubs, name))
    replica = object.__new__(text.TextModel)
    await replica.__init__(settings)

    async def ask(stream):
        generation = Generation("id", (1, 2), Sampling(max_tokens=1000))
        return [outcome async for outcome in replica.reply(generation, stream, mock.Mock())]

    replies = [asyncio.create_task(ask(stream)) for stream in (True, False)]
    async with asyncio.timeout(30):
        while len(list(tmp_path.iterdir())) < 2:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
    stubs.call_at_last_moment.call_args.args[0]()
    outcomes = await asyncio.gather(*replies, ask(True))
    assert [type(error) for (error,) in outcomes] == [HandedOver] * 3
    assert not list(tmp_path.iterdir())
    stubs._exit.assert_not_called()


async def test_a_reply_that_was_moved_before_its_first_token_waits_out_a_full_queue(monkeypatch):
    monkeypatch.setattr(handles, "QUEUE_RETRY_S", 0)
    backend = mock.Mock(
        _wait_s=30, _call=mock.AsyncMock(side_effect=[Overloaded("Full."), "taken"])
    )
    moved = Generation("id", (1, 2), Sampling(max_tokens=9), retry=Retry(("a replica",)))
    call = handles.RemoteBackend._call_when_queue_allows
    assert await call(backend, "m", moved, True, "") == "taken"
