"""Text requests whose cost is the server's own CPU."""

from collections import Counter
from collections.abc import Callable
from functools import partial

from beamsplit.settings import MIB
from benchmarks.gpu import requests
from benchmarks.gpu.contenders import BEAMSPLIT, PYTHON, RUST, Contender
from benchmarks.gpu.requests import agent_turns, chats, prose, question, user
from benchmarks.gpu.trial import Figures, Trial, Workload
from benchmarks.load import Json
from benchmarks.workloads import chat
from tests.support.pdfs import file_part, pdf

LONG_PREFIX = 27_000
PDF_LINES, PDF_LINE_WORDS = 40, 12


async def stream(trial: Trial) -> Figures:
    run = await trial.measure(chats(trial.chance, trial.model, 512, 200), 256)
    return {
        "tokens/s": run.tokens_per_s,
        "median gap, ms": run.gap_ms(50),
        "p99 gap, ms": run.gap_ms(99),
        "first token, ms": run.first_token_ms,
        "serving CPU, µs a token": 1000 * trial.serving_cpu_ms * len(run.replies) / run.tokens,
    }


async def reply_briefly(trial: Trial) -> Figures:
    run = await trial.measure(chats(trial.chance, trial.model, 640, 8), 64)
    return {"requests/s": run.requests_per_s, "serving CPU, ms a request": trial.serving_cpu_ms}


async def ask_alone(trial: Trial) -> Figures:
    run = await trial.measure(chats(trial.chance, trial.model, 30, 4), 1)
    return {"first token, ms": run.first_token_ms}


async def take_long_turns(trial: Trial) -> Figures:
    first, *later = agent_turns(trial.chance, trial.model, LONG_PREFIX, 13)
    await trial.send([first], 1)
    return {"first token, ms": (await trial.measure(later, 1)).first_token_ms}


async def stream_calls(trial: Trial) -> Figures:
    tool = {"type": "function", "function": {"name": "note", "parameters": requests.PATH}}
    forced = {"tools": [tool], "tool_choice": {"type": "function", "function": {"name": "note"}}}
    first, *bodies = chats(trial.chance, trial.model, 129, 256, **forced)
    await trial.send([first], 1)
    run = await trial.measure(bodies, 64)
    return {"tokens/s": run.tokens_per_s, "tokens a reply": run.tokens / len(bodies)}


async def use_protocol(
    path: str, write: Callable[[str, list[Json], int], bytes], trial: Trial
) -> Figures:
    """One client, a crowd, and the turns of a long conversation."""
    chance, model = trial.chance, trial.model
    alone = await trial.send([write(model, [question(chance)], 16) for _ in range(10)], 1, path)
    crowd = [write(model, [question(chance)], 100) for _ in range(128)]
    messages, turns = [], []
    for turn in range(100):
        messages += [user(prose(chance, 240))]
        turns += [write(model, messages, 16)] if turn > 92 else []
        messages += [{"role": "assistant", "content": prose(chance, 20)}]
    await trial.send(turns[:1], 1, path)
    return {
        "first token, ms": alone.first_token_ms,
        "first token after 100 turns, ms": (await trial.send(turns[1:], 1, path)).first_token_ms,
        "tokens/s at 64 clients": (await trial.measure(crowd, 64, path)).tokens_per_s,
    }


async def read_pdfs(trial: Trial) -> Figures:
    """Beside the same words sent as text, which take the GPU as long."""

    def write_pages(count: int) -> list[str]:
        lines = range(PDF_LINES)
        return ["\n".join(prose(trial.chance, PDF_LINE_WORDS) for _ in lines) for _ in range(count)]

    figures = {}
    for count in (1, 30):
        as_text = [[user("\n".join(write_pages(count)))] for _ in range(3)]
        as_pdf = [[user([file_part(pdf(*write_pages(count)))])] for _ in range(3)]
        for kind, conversations in (("text", as_text), ("PDF", as_pdf)):
            run = await trial.measure([chat(trial.model, each, 1) for each in conversations], 1)
            figures[f"{count}-page {kind}: first token, ms"] = run.first_token_ms
    return figures


async def watch_memory(trial: Trial) -> Figures:
    """Every prompt is new. The first 1,000 requests are not counted."""
    readings = []
    for count in (1000, 5000, 5000):
        await trial.send(chats(trial.chance, trial.model, count, 8), 64)
        readings.append(_read_resident_mib(trial.contender))
    start, middle, end = readings
    return {
        "resident at the start, MiB": start.total(),
        "growth over the first 5,000 requests, MiB": middle.total() - start.total(),
        "growth over the next 5,000, MiB": end.total() - middle.total(),
        **{f"growth of {role}, MiB": end[role] - start[role] for role in end},
    }


async def report_start(trial: Trial) -> Figures:
    return {"time to ready, s": trial.contender.started_in_s}


def _read_resident_mib(contender: Contender) -> Counter[str]:
    resident = Counter[str]()
    for role, process in contender.processes():
        resident[role] += process.memory_info().rss / MIB
    return resident


BESIDE_PYTHON = {"peer": PYTHON, "contenders": (BEAMSPLIT, PYTHON)}
WORKLOADS = (
    Workload(
        "streams",
        stream,
        {"tokens/s": "≥ 0.97", "median gap, ms": "≤ 1.2", "serving CPU, µs a token": "≤ 2"},
        repeats=True,
    ),
    Workload("short", reply_briefly, {"requests/s": "≥ 0.85"}, repeats=True),
    Workload("first-token", ask_alone, {"first token, ms": "≤ 1.3"}, repeats=True),
    Workload("long-turn", take_long_turns, {"first token, ms": "≤ 0.9"}, repeats=True),
)
OTHER_WORKLOADS = (
    Workload("start-up", report_start),
    # The Python front end refuses a forced call with the grammar backend that all are given.
    Workload("tools", stream_calls, contenders=(BEAMSPLIT, RUST)),
    Workload(
        "responses", partial(use_protocol, "/v1/responses", requests.respond), **BESIDE_PYTHON
    ),
    Workload("messages", partial(use_protocol, "/v1/messages", requests.message), **BESIDE_PYTHON),
    Workload("pdfs", read_pdfs, contenders=(BEAMSPLIT,)),
    Workload("memory", watch_memory, contenders=(BEAMSPLIT,)),
)
