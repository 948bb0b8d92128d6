"""What only the running graph can show."""

import asyncio
import http.client
import json
import re
from pathlib import Path

import aiohttp
import numpy as np
import psutil
import pytest
from PIL import Image

from tests.pictures import asking, data_url, disc, encoded, image_part
from tests.scripted import say
from tests.servers import KEY, eventually

COUNT = {"model": "scripted", "messages": [{"role": "user", "content": "Count"}]}
HEADERS = {"Content-Type": "application/json", "Authorization": f"Bearer {KEY}"}


def logs(endpoint):
    folder = Path(re.search(r"Logs are in (.+)", endpoint.process.output)[1])
    return "".join(path.read_text() for path in folder.glob("*.log")) + endpoint.process.output


def test_a_real_vision_model_reads_a_photo_streamed_and_whole(endpoint):
    def request(colour):
        messages = asking("What colour is the circle?", image_part(disc(colour), "JPEG"))
        return {"model": "auto", "messages": messages, "temperature": 0, "max_tokens": 12}

    whole = endpoint.client.chat.completions.create(**request("red"))
    assert (whole.model, "red" in whole.choices[0].message.content.lower()) == ("vision", True)
    stream = endpoint.client.chat.completions.create(**request("blue"), stream=True)
    assert "blue" in "".join(chunk.choices[0].delta.content or "" for chunk in stream).lower()


@pytest.mark.parametrize("fields", [{"stream": True}, {"stream": False}, {"stream": True, "n": 3}])
def test_a_client_that_hangs_up_stops_its_generation(endpoint, running, fields):
    connection = http.client.HTTPConnection(endpoint.url.removeprefix("http://"))
    connection.request("POST", "/v1/chat/completions", json.dumps(COUNT | fields), HEADERS)
    eventually(lambda: len(list(running.iterdir())) == fields.get("n", 1))
    connection.close()
    # Left alone, it would count for more than a minute.
    eventually(lambda: not any(running.iterdir()), 30)


def test_a_five_megabyte_image_is_answered(endpoint):
    noise = np.random.default_rng(0).integers(0, 256, (1400, 1400, 3), np.uint8)
    part = image_part(Image.fromarray(noise))
    assert len(part["image_url"]["url"]) > 7_000_000
    assert endpoint.chat(model="llava", messages=asking("Hi", part), max_tokens=1).status == 200


@pytest.mark.parametrize("count", [1, 2])
def test_pixels_on_either_side_of_grpcs_limit_reach_the_model(endpoint, count):
    messages = asking("Hi", *[image_part(disc("red", (980, 980)))] * count)
    answer = endpoint.chat(model="qwen2-vl", messages=messages, max_tokens=1)
    assert answer.json["usage"]["prompt_tokens"] > count * (980 // 28) ** 2


def test_a_picture_gives_one_reply_whether_it_is_sent_named_or_sent_again(endpoint):
    def reply(colour):
        messages = asking("Hi", image_part(disc(colour, (311, 207))))
        answer = endpoint.chat(model="qwen2-vl", messages=messages, temperature=0, max_tokens=8)
        return answer.json["choices"][0]["message"]["content"]

    sent = reply("red")
    assert reply("red") == sent
    # Counting tokens prepares a picture that the model's replica has never been sent.
    counted = asking("Hi", image_part(disc("green", (311, 207))))
    assert endpoint.send("/tokenize", {"model": "qwen2-vl", "messages": counted}).status == 200
    assert reply("green") == reply("green") != sent


def test_thirty_two_images_are_answered(endpoint):
    parts = [image_part(disc("red", (60 + side, 60))) for side in range(32)]
    assert (
        endpoint.chat(model="qwen2-vl", messages=asking("Hi", *parts), max_tokens=1).status == 200
    )


def test_a_bad_image_is_named_and_the_media_tier_lives_on(endpoint):
    photo = encoded(disc("red"), "JPEG")
    cut = {"type": "image_url", "image_url": {"url": data_url(photo[:900])}}
    good = image_part(disc("red"))
    answer = endpoint.chat(model="qwen2-vl", messages=asking("Hi", good, cut), stream=True)
    assert (answer.status, answer.error["param"]) == (400, "messages[0].content[1]")
    assert endpoint.chat(model="qwen2-vl", messages=asking("Hi", good), max_tokens=1).status == 200


async def test_a_thousand_requests_are_answered_or_shed_while_health_passes(endpoint, running):
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(endpoint.url, headers=HEADERS, connector=connector) as session:

        async def ask():
            async with session.post("/v1/chat/completions", json=COUNT | {"max_tokens": 100}) as r:
                await r.read()
                return r.status, r.headers.get("Retry-After")

        asked = asyncio.gather(*(ask() for _ in range(1000)))
        while not asked.done():
            async with session.get("/health") as health:
                assert health.status == 200
            await asyncio.sleep(0.2)
    assert set(asked.result()) == {(200, None), (429, "1")}
    assert not any(running.iterdir())


def test_logs_hold_the_request_id_but_no_prompt_reply_or_key(endpoint):
    headers = {"x-request-id": "find-me-4711"}
    endpoint.chat(model="qwen2-vl", messages=asking("Hi", {"type": "image", "image": "xyzzy!"}))
    answer = endpoint.send("/v1/chat/completions", COUNT | {"messages": say("xyzzy")}, headers)
    assert answer.headers.get_all("x-request-id") == ["find-me-4711"]
    assert endpoint.send("/v1/nope").headers["x-request-id"]
    eventually(lambda: "find-me-4711" in logs(endpoint))
    assert "xyzzy" not in logs(endpoint)
    assert KEY not in logs(endpoint)


def test_every_replica_could_replace_grpcs_event_reader(endpoint):
    assert "Finished initializing replica" in logs(endpoint)
    assert "event reader could not be replaced" not in logs(endpoint)


def test_the_api_is_on_loopback_and_rays_ports_need_a_token(endpoint):
    port = int(endpoint.url.rpartition(":")[2])
    listeners = [c for c in psutil.net_connections("tcp") if c.status == psutil.CONN_LISTEN]
    assert {c.laddr.ip for c in listeners if c.laddr.port == port} == {"127.0.0.1"}
    (gcs,) = [process for process in endpoint.process.family() if process.name() == "gcs_server"]
    assert gcs.environ()["RAY_AUTH_MODE"] == "token"
    assert len(gcs.environ()["RAY_AUTH_TOKEN"]) == 64


def test_the_printed_request_works_and_every_model_is_ready(endpoint):
    body = json.loads(re.search(r"-d '(.+)'", endpoint.process.output)[1])
    assert "Paris" in endpoint.chat(**body, temperature=0, max_tokens=12).text
    assert {state["state"] for state in endpoint.states().values()} == {"ready"}
    assert f"{endpoint.url}/playground" in endpoint.process.output


def test_a_request_that_offers_an_upgrade_to_h2c_is_answered(endpoint):
    offer = {
        "Connection": "Upgrade, HTTP2-Settings",
        "Upgrade": "h2c",
        "HTTP2-Settings": "AAEAAEAA",
    }
    connection = http.client.HTTPConnection(endpoint.url.removeprefix("http://"), timeout=60)
    body = json.dumps({"model": "scripted", "messages": say("Hello")})
    connection.request("POST", "/v1/chat/completions", body, HEADERS | offer)
    assert json.load(connection.getresponse())["choices"][0]["message"]["content"] == "Hello"
    connection.close()


def test_nothing_listens_on_another_interface(endpoint):
    listening = [
        (process.name(), connection.laddr.ip, connection.laddr.port)
        for process in endpoint.process.family()
        for connection in process.net_connections()
        if connection.status == "LISTEN"
    ]
    assert len(listening) > 10
    assert [each for each in listening if not re.search(r"^::1$|\b127\.", each[1])] == []
