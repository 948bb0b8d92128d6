"""What costly requests and floods do to the default graph."""

import argparse
import asyncio
import signal
import statistics
import threading
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np
import psutil

from beamsplit.settings import MIB
from benchmarks import costly, replies, servers, workloads
from benchmarks.clock import ENGINE
from benchmarks.servers import MAIN, NO_CPUS, Server, running
from tests.servers import beamsplit_serve
from tests.support.downloads import SMOLLM, SMOLVLM, downloaded

CHAT, TOKENIZE = "/v1/chat/completions", "/tokenize"
JSON = {"Content-Type": "application/json"}
GZIP_MAGIC = b"\x1f\x8b"
SETTLE_S = 0.5
QUIET_S = 2
# The text model's 8 slots and its queue of 64, ten times over.
FLOOD = 720
STARVED_SLOTS = 64
STARVED_S = 40
COUNTING = "1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12,"

Sending = Callable[["Client"], Coroutine[Any, Any, list[int]]]


@dataclass
class Client:
    server: Server
    session: aiohttp.ClientSession

    async def post(self, body: bytes, path: str = CHAT) -> int:
        headers = {"Content-Encoding": "gzip"} if body.startswith(GZIP_MAGIC) else {}
        headers["Content-Length"] = str(len(body))
        async with self.session.post(path, data=_in_pieces(body), headers=headers) as response:
            await response.read()
            assert response.status != 429 or response.headers["Retry-After"]
            return response.status

    async def abandon(self, size: int) -> int:
        """Sends all of an upload but its end, and hangs up later. 0 stands for no answer."""
        host, port = self.server.url.removeprefix("http://").split(":")
        reader, writer = await asyncio.open_connection(host, port)
        writer.write(f"POST {CHAT} HTTP/1.1\r\nHost: {host}\r\n".encode())
        writer.write(b"Content-Type: application/json\r\nContent-Length: %d\r\n\r\n" % (size + 1))
        try:
            for _ in range(size // 1_000_000):
                writer.write(b" " * 1_000_000)
                await writer.drain()
            return int((await asyncio.wait_for(reader.readline(), 3)).split()[1])
        except TimeoutError:
            return 0
        finally:
            writer.close()


async def _in_pieces(body: bytes) -> AsyncIterator[memoryview]:
    """So that this process, which also times the neighbouring stream, is never busy for long."""
    for start in range(0, len(body), MIB):
        yield memoryview(body)[start : start + MIB]


def together(*bodies: bytes, path: str = CHAT) -> Sending:
    async def send(client: Client) -> list[int]:
        return await asyncio.gather(*(client.post(body, path) for body in bodies))

    return send


def hanging_up(*bodies: bytes) -> Sending:
    async def send(client: Client) -> list[int]:
        with suppress(TimeoutError):
            return await asyncio.wait_for(together(*bodies)(client), 1)
        return [0] * len(bodies)

    return send


async def unfinished_uploads(client: Client) -> list[int]:
    return await asyncio.gather(*(client.abandon(200_000_000) for _ in range(4)))


CASES: dict[str, Callable[[], Sending]] = {
    "An ignored field of ten million empty lists (30 MB)": lambda: together(costly.junk(10**7)),
    "One message of 10 MB of prose": lambda: together(costly.prose(10**7)),
    "One message of 3.9 MB of prose": lambda: together(costly.prose(3_900_000)),
    "20,000 messages with a wrong part type": lambda: together(costly.wrong_parts(20_000)),
    "512 tools of 60 properties": lambda: together(costly.tools(512, 60)),
    "Six regexes like `(a{1000}){1000}`": lambda: together(
        *(costly.regex("(a{1000}){1000}") for _ in range(6))
    ),
    "Six like `([a-a]{1000}){1000}`, abandoned after 1 s": lambda: hanging_up(
        *(costly.regex("([a-a]{1000}){1000}") for _ in range(6))
    ),
    "A flat 10,000 x 10,000 RGBA PNG": lambda: together(costly.flat_pngs(10_000)),
    "The same, on `/tokenize`": lambda: together(costly.flat_pngs(10_000), path=TOKENIZE),
    "For comparison, a 500 x 500 PNG": lambda: together(costly.flat_pngs(500)),
    "Eight RGB ones of 10,000 x 10,000, on `/tokenize`": lambda: together(
        costly.flat_pngs(10_000, "RGB", 8), path=TOKENIZE
    ),
    "Four uploads of 200 MB that never finish": lambda: unfinished_uploads,
    "A gzip body that decodes to 300 MB": lambda: together(costly.bomb(300_000_000)),
    "A body of 250 MB, on `/tokenize`": lambda: together(costly.padded(250_000_000), path=TOKENIZE),
}
# Each goes to /tokenize, which does all that a chat does before the model.
GROWING: dict[str, tuple[Callable[[int], bytes], int]] = {
    "Empty lists in an ignored field": (costly.junk, 19_000),
    "Characters in a message": (costly.prose, 200_000),
    "Messages": (costly.turns, 2000),
    "Messages with a wrong part type": (costly.wrong_parts, 6000),
    "Tools of 10 properties": (lambda count: costly.tools(count, 10), 5),
    "Pixels in a PNG": (lambda pixels: costly.flat_pngs(round(pixels**0.5)), 10**7),
}


def cpu_s(server: Server, roles: tuple[str, ...] = ()) -> float:
    """With each process's children, dead or alive, which is where grammars are compiled."""
    processes = {process for role, process in server.processes() if not roles or role in roles}
    processes |= {child for process in processes if roles for child in process.children()}
    total = 0.0
    for process in processes:
        with suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])
    return total


@contextmanager
def added_memory(
    replicas: list[psutil.Process], list_workers: Callable[[], list[psutil.Process]]
) -> Iterator[list[float]]:
    """Yields a list whose maximum is the most MiB that these processes held above their start."""
    done, samples = threading.Event(), [0.0]

    def resident(children: list[psutil.Process]) -> float:
        total = 0
        for process in [*replicas, *children]:
            with suppress(psutil.Error):
                total += process.memory_info().rss
        return total / MIB

    def watch(start: float) -> None:
        while not done.is_set():
            children = list_workers()
            for _ in range(10):
                samples.append(resident(children) - start)
                time.sleep(0.005)

    thread = threading.Thread(target=watch, args=(resident(list_workers()),))
    thread.start()
    try:
        yield samples
    finally:
        done.set()
        thread.join()


@dataclass
class Neighbour:
    """When each piece of a long stream arrived."""

    arrivals: list[float] = field(default_factory=list)

    async def longest_gap_ms(self, during: Coroutine[Any, Any, Any]) -> float:
        first = len(self.arrivals) - 1
        await during
        await self.next_arrival()
        return 1000 * float(np.diff(self.arrivals[first:]).max())

    async def next_arrival(self) -> None:
        count = len(self.arrivals)
        async with asyncio.timeout(60):
            while len(self.arrivals) == count:  # noqa: ASYNC110
                await asyncio.sleep(0.02)


@asynccontextmanager
async def neighbour(client: Client) -> AsyncIterator[Neighbour]:
    card = await (await client.session.get("/v1/models/text")).json()
    tokens = card["max_model_len"] - len(COUNTING)
    body = {"model": "text", "prompt": COUNTING, "max_tokens": tokens, "stream": True}
    stream = Neighbour()

    async def read() -> None:
        async with client.session.post("/v1/completions", json=body) as response:
            async for data in response.content.iter_any():
                assert b'"error"' not in data, data
                stream.arrivals.append(time.perf_counter())

    reading = asyncio.create_task(read())
    try:
        await stream.next_arrival()
        yield stream
    finally:
        reading.cancel()


async def requests(client: Client) -> None:
    print("| Request | Status | Seconds | CPU s | Added MiB | Longest gap, ms | Usual gap, ms |")
    processes = list(client.server.processes())
    replicas = [process for role, process in processes if role in ("ingress", "media", "vision")]
    (ingress,) = (process for role, process in processes if role == "ingress")
    for name, make in CASES.items():
        send = make()
        with added_memory(replicas, ingress.children) as memory:
            before, began = cpu_s(client.server), time.perf_counter()
            statuses = await send(client)
            seconds = time.perf_counter() - began
            await asyncio.sleep(SETTLE_S)
            spent = cpu_s(client.server) - before
        send = make()
        async with neighbour(client) as stream:
            usual = await stream.longest_gap_ms(asyncio.sleep(QUIET_S))
            gap = await stream.longest_gap_ms(send(client))
        await asyncio.sleep(SETTLE_S)
        figures = f"{seconds:.2f} | {spent:.2f} | {max(memory):.0f} | {gap:.0f} | {usual:.0f}"
        print(f"| {name} | {dict(Counter(statuses))} | {figures} |", flush=True)


async def growth(client: Client) -> None:
    print("| Input | Smaller | Status | CPU ms | CPU ms for ten times as much | Ratio |")
    for name, (make, size) in GROWING.items():
        costs, statuses = [], set()
        for count, repeats in ((size, 10), (10 * size, 2)):
            bodies = [make(count) for _ in range(repeats)]
            before = cpu_s(client.server, ("ingress", "media"))
            statuses |= {await client.post(body, TOKENIZE) for body in bodies}
            costs.append(1000 * (cpu_s(client.server, ("ingress", "media")) - before) / repeats)
        figures = f"{costs[0]:.0f} | {costs[1]:.0f} | {costs[1] / costs[0]:.1f}"
        print(f"| {name} | {size:,} | {statuses} | {figures} |", flush=True)


def print_reply_costs() -> None:
    print("| Reply | N | Streamed | MiB | Longest turn, ms | CPU s | Against N / 10 | Added MiB |")
    with replies.serving_instantly() as server:
        for name, reply in replies.REPLIES.items():
            for stream in (False, True)[: 1 + reply.streams]:
                measure = partial(replies.measure_reply, server, reply, stream=stream)
                tenth = statistics.median(measure(reply.size // 10).cpu_s for _ in range(3))
                with added_memory([psutil.Process()], list) as memory:
                    cost = measure(reply.size)
                figures = f"{cost.size / MIB:.0f} | {1000 * cost.longest_turn_s:.0f}"
                figures += f" | {cost.cpu_s:.2f} | {cost.cpu_s / tenth:.1f} | {max(memory):.0f}"
                print(f"| {name} | {reply.size:,} | {stream} | {figures} |", flush=True)


async def flood(client: Client) -> None:
    bodies = workloads.texts("text", FLOOD, 4)
    await _under_watch(client, f"{FLOOD} at once", together(*bodies)(client))


async def starved(client: Client) -> None:
    """Ten times as many clients as slots, which ask again and again and obey Retry-After."""
    (ingress,) = (process for role, process in client.server.processes() if role == "ingress")

    async def keep_asking(until: float) -> list[int]:
        statuses = []
        while time.monotonic() < until:
            statuses.append(await client.post(*workloads.texts("text", 1, 200)))
            await asyncio.sleep(statuses[-1] == 429)
        return statuses

    async def crowd() -> list[int]:
        until = time.monotonic() + STARVED_S
        with _starving(ingress):
            each = await asyncio.gather(*(keep_asking(until) for _ in range(10 * STARVED_SLOTS)))
        return [status for statuses in each for status in statuses]

    await _under_watch(client, f"{10 * STARVED_SLOTS} clients, starved ingress", crowd())


@contextmanager
def _starving(process: psutil.Process) -> Iterator[None]:
    """Lets it run for a tenth of the time, as a container's CPU quota would."""
    done = threading.Event()

    def throttle() -> None:
        while not done.wait(0.01):
            process.send_signal(signal.SIGSTOP)
            time.sleep(0.09)
            process.send_signal(signal.SIGCONT)

    thread = threading.Thread(target=throttle)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


async def _under_watch(client: Client, name: str, load: Coroutine[Any, Any, list[int]]) -> None:
    def replicas() -> set[int]:
        return {process.pid for role, process in client.server.processes() if role != "other"}

    before, waits = replicas(), []
    async with neighbour(client) as stream, _client(client.server) as prober:
        await (await prober.session.get("/health")).read()
        usual = await stream.longest_gap_ms(asyncio.sleep(QUIET_S))
        loading = asyncio.create_task(load)
        gap = asyncio.create_task(stream.longest_gap_ms(asyncio.wait([loading])))
        while not loading.done():
            began = time.perf_counter()
            async with prober.session.get("/health") as health:
                assert health.status == 200
            waits.append(time.perf_counter() - began)
            await asyncio.sleep(0.5)
        print(f"{name}: {dict(Counter(loading.result()))}")
        print(f"  an admitted stream's longest gap: {await gap:.0f} ms; usually {usual:.0f} ms")
    print(f"  /health: median {statistics.median(waits):.2f} s, longest {max(waits):.2f} s")
    failures = _controllers_log(client.server).count("Didn't receive health check")
    print(f"  failed health checks: {failures}; replicas replaced: {len(before - replicas())}")


def _controllers_log(server: Server) -> str:
    processes = (process for _, process in server.processes())
    (controller,) = (p for p in processes if "ServeController" in " ".join(p.cmdline()[:1]))
    (log,) = {file.path for file in controller.open_files() if "/controller_" in file.path}
    return Path(log).read_text()


@asynccontextmanager
async def _client(server: Server) -> AsyncIterator[Client]:
    connector, timeout = (
        aiohttp.TCPConnector(limit=0, keepalive_timeout=1),
        aiohttp.ClientTimeout(300),
    )
    async with aiohttp.ClientSession(
        server.url, connector=connector, headers=JSON, timeout=timeout
    ) as session:
        yield Client(server, session)


async def _run(server: Server, parts: list[Callable[[Client], Coroutine[Any, Any, None]]]) -> None:
    async with _client(server) as client:
        warming = [costly.chat()]
        if parts != [starved]:
            warming += [costly.regex("a"), costly.flat_pngs(100)]
        assert set(await together(*warming)(client)) == {200}
        for part in parts:
            print(f"\n{part.__name__}", flush=True)
            await part(client)


def main() -> None:
    parts = {part.__name__: part for part in (requests, growth, flood, starved)}
    known = [*parts, "replies"]
    parser = argparse.ArgumentParser("python -m benchmarks.costs", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(known)}")
    names = parser.parse_args().parts or known
    if unknown := set(names) - set(known):
        parser.error(f"there is no part {min(unknown)!r}; use any of: {', '.join(known)}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the servers are stopped.
    if on_default := [parts[name] for name in names if name not in ("starved", "replies")]:
        for source in ("HuggingFaceTB/SmolLM2-360M-Instruct", SMOLVLM):
            downloaded(source)
        with beamsplit_serve() as endpoint:
            asyncio.run(_run(Server(endpoint.url, endpoint.process), on_default))
    if "starved" in names:
        # The default models are too slow to keep an ingress busy.
        model = {"name": "text", "source": downloaded(SMOLLM), "engine": ENGINE, **NO_CPUS}
        model["engine_args"] = {"max_num_seqs": STARVED_SLOTS, "max_model_len": 131072}
        with running(beamsplit=servers.beamsplit(MAIN, [model], {})) as up:
            asyncio.run(_run(up["beamsplit"], [starved]))
    if "replies" in names:
        print_reply_costs()


if __name__ == "__main__":
    main()
