"""What a long session of screenshots costs the store, the other teams and the ingress's memory."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from tests.inprocess import serving
from tests.pictures import data_url, encoded
from tests.scripted import scripted_model
from tests.servers import Endpoint, eventually
from tests.teams import SteeredBackend
from tests.tiny import tiny_checkpoint

TURNS = 20
SAY = {"type": "input_text", "text": "SAY(ok)END"}


def show(number):
    pixels = np.random.default_rng(number).integers(0, 256, (140, 140, 3), np.uint8)
    image = {"type": "input_image", "image_url": data_url(encoded(Image.fromarray(pixels)))}
    return {"role": "user", "content": [image, SAY]}


SESSION_BYTES = TURNS * len(show(0)["content"][0]["image_url"])


@pytest.fixture
def server(tmp_path):
    teams = tmp_path / "teams.yaml"
    teams.write_text("teams: [{name: agent, keys: [agent]}, {name: chat, keys: [chat]}]")
    source = str(tiny_checkpoint("qwen2-vl"))
    args = {
        "models": [scripted_model("m", source=source, media={"image_history": True})],
        "ingress": {"teams_file": teams, "body_memory_bytes": int(4.5 * SESSION_BYTES)},
        "store": {"url": f"sqlite://{tmp_path}/s.db", "max_bytes": 2 * SESSION_BYTES},
    }
    with serving(args, SteeredBackend) as endpoint:
        endpoint.agent, endpoint.other = (Endpoint(endpoint.url, key) for key in ("agent", "chat"))
        yield endpoint


@pytest.mark.parametrize("is_chained", [True, False])
def test_a_session_stores_each_image_once_and_costs_another_team_nothing(server, is_chained):
    theirs = [server.other.client.responses.create(input="SAY(hi)END").id for _ in range(5)]
    own, items = [], []
    for turn in range(TURNS):
        items = [*items * (not is_chained), show(turn)]
        previous = own[-1] if own and is_chained else None
        own.append(
            server.agent.client.responses.create(input=items, previous_response_id=previous).id
        )

    def are_kept(endpoint, ids):
        return [endpoint.send(f"/v1/responses/{each}").status == 200 for each in ids]

    # Whole copies would take five times the store.
    assert all(are_kept(server.agent, own))
    listed = server.agent.client.responses.input_items.list(own[-1], order="asc", limit=100).data
    images = [item.content[0].image_url for item in listed if item.role == "user"]
    assert images == [show(turn)["content"][0]["image_url"] for turn in range(TURNS)]
    for turn in range(TURNS, 4 * TURNS, 10):
        server.agent.client.responses.create(input=[show(turn + n) for n in range(10)], store=True)
    assert not any(are_kept(server.agent, own))
    assert all(are_kept(server.other, theirs))


def test_what_a_request_reads_from_the_store_counts_against_the_memory_for_bodies(server):
    agent = server.agent
    stored = agent.client.responses.create(input=[show(turn) for turn in range(TURNS)]).id
    body = {"input": "SAY(ok)END", "previous_response_id": stored, "store": False}
    server.backend.reset()
    server.backend.held.add("m")
    with ThreadPoolExecutor(3) as pool:
        try:
            held = [pool.submit(agent.send, "/v1/responses", body) for _ in range(3)]
            eventually(lambda: len(server.backend.asked) == 3)
            listing = agent.send(f"/v1/responses/{stored}/input_items")
            assert listing.status == 429
            referring = {"input": [{"id": f"msg_{stored.removeprefix('resp_')}i0"}]}
            for refusal in (listing, *(agent.send("/v1/responses", b) for b in (body, referring))):
                assert refusal.status == 429
                assert "ingress.body_memory_bytes" in refusal.error["message"]
            assert agent.send(f"/v1/responses/{stored}").status == 200
        finally:
            server.backend.held.clear()
    assert [each.result().status for each in held] == [200] * 3
    assert [agent.send("/v1/responses", body).status for _ in range(5)] == [200] * 5
