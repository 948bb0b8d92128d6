"""What the graph itself costs, on an engine that makes a token every 10 ms whatever the load."""

import asyncio
from functools import partial

from benchmarks import servers, workloads
from benchmarks.clock import ENGINE, TICK_S
from benchmarks.load import Json, Run, at_intervals, closed_loop, in_turn, timed
from benchmarks.results import Row
from benchmarks.servers import DEFAULTS, MAIN, NO_CPUS, SHIPPED, Server, run_only, running
from tests.servers import Endpoint
from tests.support.downloads import SMOLLM, downloaded

TOKENS = 200
FORCED_CALL = {"tools": [workloads.NOTE], "tool_choice": "required"}
NEIGHBOURED_STREAMS = 16
PHOTOS_PER_S = 4
LONG_PROMPTS_PER_S = 1
LONG_PROMPT = 100_000


def streams(row: Row) -> None:
    """1, 64 and 256 streams, tool calls, and streams beside photos and long prompts."""
    row.versions = servers.versions(MAIN)
    models = [clocked("text", downloaded(SMOLLM)), clocked("llava", servers.tiny(MAIN, "llava"))]
    with running(beamsplit=servers.beamsplit(MAIN, models, SHIPPED)) as up:
        server = up["beamsplit"]
        warm(server, 256)
        closed_loop(server.url, workloads.photos("llava", 2, 4), 1)
        closed_loop(server.url, workloads.texts("text", 2, 40, **FORCED_CALL), 1)
        for order in row.turns(["64 streams", "64 tool-call streams", "256 streams"]):
            _alone(row, server)
            for name in order:
                fields = FORCED_CALL if "tool" in name else {}
                crowd(row, name, server, int(name.split()[0]), row.size(4, 1), **fields)
            _beside_neighbours(row, server)

    def check(name: str, unit: str, target: str) -> None:
        row.check(name, row.samples[name], unit, target)

    check("1 stream: added to the first token", " ms", "≤ 15")
    check("1 stream: tokens in a chunk of their own", "%", "≥ 100")
    check("64 streams: share of the engine's rate", "%", "≥ 90")
    check("256 streams: share of the engine's rate", "%", "≥ 80")
    check("256 streams: p99 gap", " ms", "≤ 250")
    calls = row.ratio("64 tool-call streams: tokens/s", "64 streams: tokens/s")
    row.check("64 tool-call streams: rate over plain text's", calls, "x", "≥ 0.85")
    gaps = row.ratio("beside neighbours: p99 gap", "quiet: p99 gap")
    row.check("Beside photos and long prompts: p99 gap over the quiet one", gaps, "x", "≤ 3")


def relay(row: Row) -> None:
    """64 streams in Serve's default mode, beside a relay that sends a message for each token."""
    row.versions = servers.versions(MAIN)
    ours = servers.beamsplit(MAIN, [clocked("text", downloaded(SMOLLM))], DEFAULTS)
    with running(beamsplit=ours, relay=servers.relay()) as up:
        for server in up.values():
            warm(server, 64)
        for order in row.turns(list(up)):
            for name in order:
                run_only(name, up)
                crowd(row, name, up[name], 64, row.size(2, 1))
    ratio = row.ratio("beamsplit: tokens/s", "relay: tokens/s")
    row.check("Serve's default mode, 64 streams: rate over a plain relay's", ratio, "x", "≥ 3")


def modes(row: Row) -> None:
    """A bare `serve run` of the shipped config, beside the image's flags and beside no flags."""
    row.versions = servers.versions(MAIN)
    models = [clocked("text", downloaded(SMOLLM))]
    with running(
        bare=servers.serve_run(models, {}, flags=True),
        image=servers.serve_run(models, SHIPPED, flags=True),
        none=servers.serve_run(models, {}, flags=False),
    ) as up:
        for server in up.values():
            server.process.wait_until(Endpoint(server.url).states)
            warm(server, 64)
        for order in row.turns(list(up)):
            for name in order:
                run_only(name, up)
                firsts = closed_loop(up[name].url, workloads.texts("text", 40, 5), 1)
                row.add(f"{name}: added to the first token", firsts.first_token_ms - 1000 * TICK_S)
                crowd(row, name, up[name], 64, row.size(3, 1))
    labels = {"bare": "Bare serve run", "image": "With the image's flags", "none": "With no flags"}
    for name, label in labels.items():
        first, rate = f"{name}: added to the first token", f"{name}: share of the engine's rate"
        row.check(f"{label}: added to the first token", row.samples[first], " ms")
        row.check(f"{label}, 64 streams: share of the engine's rate", row.samples[rate], "%")


def clocked(name: str, source: str) -> Json:
    args = {"max_model_len": 131072, "max_num_seqs": 512}
    return {"name": name, "source": source, "engine": ENGINE, "engine_args": args, **NO_CPUS}


def warm(server: Server, clients: int) -> None:
    """At the row's full width, so that no repeat pays for the first touch of its memory."""
    closed_loop(server.url, workloads.texts("text", 2 * clients, TOKENS // 4), clients)


def _alone(row: Row, server: Server) -> None:
    firsts = closed_loop(server.url, workloads.texts("text", 20, 5), 1)
    row.add("1 stream: added to the first token", firsts.first_token_ms - 1000 * TICK_S)
    (reply,) = closed_loop(server.url, workloads.texts("text", 1, TOKENS), 1).replies
    row.add("1 stream: tokens in a chunk of their own", 100 * len(reply.chunks) / reply.tokens)


def crowd(row: Row, name: str, server: Server, clients: int, each: int, **fields: object) -> None:
    bodies = workloads.texts("text", clients * each, TOKENS, **fields)
    run = row.profiled(name, server, partial(closed_loop, server.url, bodies, clients))
    row.add(f"{name}: tokens/s", run.tokens_per_s)
    row.add(f"{name}: share of the engine's rate", 100 * run.tokens_per_s * TICK_S / clients)
    row.add(f"{name}: first token", run.first_token_ms)
    row.add(f"{name}: p99 gap", run.gap_ms(99))


def _beside_neighbours(row: Row, server: Server) -> None:
    each = row.size(3, 1)
    seconds = round(each * TOKENS * TICK_S)
    photos = workloads.photos("llava", PHOTOS_PER_S * seconds, 4)
    prompts = workloads.texts("text", LONG_PROMPTS_PER_S * seconds, 4, words=LONG_PROMPT)

    async def beside(*neighbours: list[bytes]) -> Run:
        bodies = workloads.texts("text", NEIGHBOURED_STREAMS * each, TOKENS)
        run, *_ = await asyncio.gather(
            in_turn(server.url, bodies, NEIGHBOURED_STREAMS),
            *(at_intervals(server.url, others, seconds) for others in neighbours),
        )
        return run

    for name, neighbours in {"quiet": (), "beside neighbours": (photos, prompts)}.items():
        run = row.profiled(name, server, lambda n=neighbours: timed(beside(*n)))
        row.add(f"{name}: p99 gap", run.gap_ms(99))
        row.add(f"{name}: longest gap", run.gap_ms(100))
