"""A turn that its replica holds takes no slot, and no space in the queue, at the ingress."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from beamsplit.admission import ledger, link
from beamsplit.generation import Delta
from tests.inprocess import serving
from tests.scripted import say, scripted_model
from tests.servers import eventually
from tests.teams import QUEUE, SLOTS, SteeredBackend, small_queues, with_key


class HoldingBackend(SteeredBackend):
    """It holds every reply that has a seed, while `is_holding`."""

    is_holding, holds = True, 0

    async def generate(self, model, generation, **options):
        if generation.sampling.seed is not None:
            yield Delta(is_held=True)
            self.holds += 1
            while self.is_holding:  # noqa: ASYNC110 (the test sets it from another thread)
                await asyncio.sleep(0.005)
            yield Delta(is_held=False)
        async for delta in super().generate(model, generation, **options):
            yield delta


@pytest.mark.parametrize("has_teams", [False, True])
def test_held_turns_give_up_their_slots_and_take_them_again(has_teams, tmp_path, monkeypatch):
    monkeypatch.setattr(link, "ANSWER_S", 60)
    monkeypatch.setattr(ledger, "SILENT_S", 60)
    (teams := tmp_path / "teams.yaml").write_text("teams: [{name: t, keys: [k]}]")
    args = {"models": [scripted_model("m")], "ingress": {"teams_file": teams} if has_teams else {}}
    with (
        serving(args, HoldingBackend, queue_of=small_queues([])) as server,
        ThreadPoolExecutor(16) as pool,
    ):
        team, backend, held = with_key(server, "k"), server.backend, []
        for count in range(1, SLOTS + QUEUE + 2):
            held.append(pool.submit(team.chat, messages=say("Hi"), seed=1, stream=count % 2 == 0))
            eventually(lambda n=count: backend.holds == n, pause_s=0.01)
        assert team.chat(messages=say("Hi")).status == 200
        backend.held.add("m")
        backend.is_holding = False
        eventually(lambda: len(backend.asked) == len(held) + 1, pause_s=0.01)
        assert team.chat(messages=say("Hi")).status == 429
        backend.held.clear()
        assert all('"content":"Hi"' in answer.result().text for answer in held)
