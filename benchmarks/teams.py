"""Fair shares and token limits, on a real cluster with two ingress replicas.

One team floods a simulated engine while another sends one request at a time. Then a third asks for
more than its tokens a minute. Run it with `python -m benchmarks.teams`."""

import asyncio
import itertools
import json
import random
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import aiohttp

from beamsplit import hub
from benchmarks.clock import ENGINE, TICK_S
from tests.cluster.nodes import Cluster, local_cluster
from tests.servers import KEY
from tests.support.downloads import SMOLLM

SLOTS = 8
REPLY_TOKENS = (50, 150)
CAPACITY_PER_S = SLOTS / (statistics.mean(REPLY_TOKENS) * TICK_S)
TOKEN_LIMIT = 20_000
TEAMS = f"""
teams:
  - {{name: flood, keys: [flood]}}
  - {{name: quiet, keys: [quiet]}}
  - {{name: metered, keys: [metered], tokens_per_minute: {TOKEN_LIMIT}}}
  - {{name: few, keys: [few], max_concurrent: 3}}
"""


@dataclass
class Outcome:
    status: int
    ended: float
    first_token_s: float = 0
    tokens: int = 0


@contextmanager
def two_ingresses(with_fallback: bool = False) -> Iterator[Cluster]:
    with tempfile.TemporaryDirectory() as folder:
        (teams := Path(folder) / "teams.yaml").write_text(TEAMS)
        with local_cluster(gpus=[3], BEAMSPLIT_API_KEYS=KEY) as cluster:
            model = {
                "name": "clock",
                "source": str(hub.fetch_small_files(SMOLLM)),
                "engine": ENGINE,
            }
            cluster.add_model(model | {"engine_args": {"max_num_seqs": SLOTS}}, 1)
            cluster.application["args"]["ingress"]["teams_file"] = str(teams)
            if with_fallback:
                cluster.add_model(model | {"name": "spare"}, 1)
                route = {"name": "safe", "targets": [{"model": "clock"}], "fallbacks": ["spare"]}
                cluster.application["args"]["routes"] = [route]
            cluster.set_scaling("ingress", 2)
            cluster.wait_until_serving()
            cluster.wait_for("ingress", 2)
            cluster.wait_for("clock", 1)
            yield cluster


class Client:
    def __init__(self, url: str) -> None:
        self.session = aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0))
        self._random = random.Random(0)

    async def ask(self, key: str) -> Outcome:
        body = {
            "messages": [{"role": "user", "content": "Go."}],
            "max_tokens": self._random.randint(*REPLY_TOKENS),
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        headers, began = {"Authorization": f"Bearer {key}"}, time.monotonic()
        async with self.session.post("/v1/chat/completions", json=body, headers=headers) as reply:
            if reply.status != 200:
                await reply.read()
                return Outcome(reply.status, time.monotonic())
            while not (await reply.content.readline()).startswith(b"data:"):
                pass
            first_token_s = time.monotonic() - began
            last = json.loads((await reply.read()).split(b"data: ")[-2])
        return Outcome(200, time.monotonic(), first_token_s, last["usage"]["total_tokens"])

    async def flood(self, key: str, per_s: float, outcomes: list[Outcome]) -> None:
        """Sends at a fixed rate, whatever the answers, until it is cancelled."""

        async def one() -> None:
            outcomes.append(await self.ask(key))

        began = time.monotonic()
        async with asyncio.TaskGroup() as requests:
            for count in itertools.count():
                await asyncio.sleep(began + count / per_s - time.monotonic())
                requests.create_task(one())

    async def now_and_then(self, key: str, count: int) -> list[Outcome]:
        outcomes = []
        for _ in range(count):
            await asyncio.sleep(self._random.uniform(0, 0.3))
            outcomes.append(await self.ask(key))
        return outcomes


async def beside_a_flood(url: str, key: str, count: int) -> tuple[list[Outcome], list[Outcome]]:
    """The outcomes of `count` requests with `key`, and of the flood's meanwhile."""
    client, flooded = Client(url), list[Outcome]()
    async with client.session:
        flood = asyncio.create_task(client.flood("flood", 10 * CAPACITY_PER_S, flooded))
        await asyncio.sleep(5)
        flooded.clear()
        outcomes = await client.now_and_then(key, count)
        flood.cancel()
        await asyncio.wait([flood])
    return outcomes, flooded


async def alone(url: str, count: int) -> list[Outcome]:
    client = Client(url)
    async with client.session:
        await asyncio.gather(*(client.ask("quiet") for _ in range(SLOTS)))
        return await client.now_and_then("quiet", count)


async def metered(url: str, seconds: float) -> list[Outcome]:
    """Asks for about three times the limit. Each outcome's end is counted from the start."""
    client, outcomes, began = Client(url), list[Outcome](), time.monotonic()
    async with client.session:
        flood = asyncio.create_task(client.flood("metered", CAPACITY_PER_S, outcomes))
        await asyncio.sleep(seconds)
        flood.cancel()
        await asyncio.wait([flood])
    for outcome in outcomes:
        outcome.ended -= began
    return outcomes


def tokens_in_minute(outcomes: list[Outcome], start_s: float) -> int:
    return sum(each.tokens for each in outcomes if start_s <= each.ended < start_s + 60)


def _first_tokens(outcomes: list[Outcome]) -> str:
    times = sorted(1000 * each.first_token_s for each in outcomes if each.status == 200)
    statuses = dict(Counter(each.status for each in outcomes))
    if not times:
        return f"{statuses}"
    return f"median {statistics.median(times):,.0f} ms, slowest {times[-1]:,.0f} ms, {statuses}"


def main() -> None:
    with two_ingresses() as cluster:
        url = cluster.endpoint.url
        print(f"A slot comes free every {1000 / CAPACITY_PER_S:.0f} ms.")
        print("Quiet team, alone:", _first_tokens(asyncio.run(alone(url, 15))))
        outcomes, flooded = asyncio.run(beside_a_flood(url, "quiet", 40))
        print("Quiet team, beside the flood:", _first_tokens(outcomes))
        print("The flood:", _first_tokens(flooded))
        served = sum(each.status == 200 for each in (*outcomes, *flooded))
        per_s = served / (flooded[-1].ended - flooded[0].ended)
        print(f"The model made {per_s:.2f} replies a second, of a possible {CAPACITY_PER_S:g}.")
        outcomes = asyncio.run(metered(url, 121))
        minutes = [tokens_in_minute(outcomes, start) for start in range(61)]
        print(
            f"Tokens of {TOKEN_LIMIT:,} a minute: {minutes[0]:,} in the first, {minutes[60]:,} in "
            f"the second, and {max(minutes):,} at most in any."
        )


if __name__ == "__main__":
    main()
