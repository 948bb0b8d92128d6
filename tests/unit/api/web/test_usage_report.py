"""`GET /usage` and `beamsplit usage`."""

import asyncio
import csv
import io
import json
import os
from dataclasses import replace
from datetime import date
from unittest import mock

import pytest

from beamsplit.errors import Unavailable
from beamsplit.settings import StoreSettings
from beamsplit.store.shared import SharedObjects
from beamsplit.store.store import Store, StoreIdentity
from beamsplit.store.usage import Amounts, Payer
from graphs.cli import main
from tests.inprocess import serving
from tests.scripted import say, scripted_model
from tests.servers import KEY, eventually
from tests.teams import SteeredBackend, with_key

TEAMS = "teams: [{name: a, keys: [a]}, {name: a b, keys: [b]}]"
MISREAD = [
    "=1+1",
    "+a",
    "-a",
    "@a",
    "\tx",
    "007",
    "1e5",
    "3.10",
    "2024-01",
    "mar-1",
    "1Dec",
    "TRUE",
]
PLAIN = ["7b-chat", "qwen2.5", "march", "e", 'a,"b"', "Zürich"]


class CachingBackend(SteeredBackend):
    async def generate(self, *arguments, **options):
        async for delta in super().generate(*arguments, **options):
            yield replace(delta, cached_tokens=3)


async def write_history(url):
    entries = {
        (date(2020, 1, 31), Payer("a", "m", "default")): Amounts(1, gpu_seconds=0.1),
        (date(2020, 2, 1), Payer("a", "m", "flex")): Amounts(2, gpu_seconds=0.2),
        (date(2020, 2, 1), Payer("", "m", "idle")): Amounts(gpu_seconds=5),
        (date(2020, 2, 29), Payer("a b", "m", "default")): Amounts(4),
        **{(date(2020, 3, 1), Payer(name, name, "flex")): Amounts(8) for name in MISREAD + PLAIN},
    }
    store = Store(StoreSettings(url=url), SharedObjects(), StoreIdentity())
    await store.usage.add("history", entries, [], None)


@pytest.fixture(scope="module")
def args(tmp_path_factory):
    folder = tmp_path_factory.mktemp("usage")
    (folder / "teams.yaml").write_text(TEAMS)
    (folder / "keys").write_text(KEY)
    asyncio.run(write_history(url := f"sqlite://{folder}/s.db"))
    return {
        "models": [scripted_model("m"), scripted_model("broken")],
        "ingress": {"teams_file": folder / "teams.yaml", "api_keys_file": folder / "keys"},
        "store": {"url": url},
    }


@pytest.fixture(scope="module")
def server(args):
    with serving(args, CachingBackend) as endpoint:
        yield endpoint


def test_usage_is_what_the_replies_said_and_reaches_another_ingress_unasked(server, args):
    team = with_key(server, "a")
    server.backend.faults["broken"] = Unavailable("It is down.")
    said = [team.chat(model="m", messages=say("Hi"), n=n).json["usage"] for n in (1, 2)]
    options = {"stream": True, "stream_options": {"include_usage": True}, "service_tier": "flex"}
    flex = team.chat(model="m", messages=say("Hello"), **options).events[-2]["usage"]
    assert team.chat(model="broken", messages=say("Hi")).status == 503
    assert team.send("/tokenize", {"model": "m", "prompt": "Hi"}).status == 200
    assert team.chat(model="unknown", messages=say("Hi")).status == 404

    def row(model, tier, usages, failed=0):
        return {
            **{"team": "a", "model": model, "tier": tier, "gpu_seconds": 0},
            **{"requests": len(usages) + failed, "failed_requests": failed},
            **{k: sum(each[k] for each in usages) for k in ("prompt_tokens", "completion_tokens")},
            "cached_tokens": sum(each["prompt_tokens_details"]["cached_tokens"] for each in usages),
        }

    rows = [row("broken", "default", [], 1), row("m", "default", said), row("m", "flex", [flex])]
    assert rows[1]["cached_tokens"] == 6
    with serving(args) as other:
        path = "/usage?start=2021-01-01&by=team,model,tier"
        eventually(lambda: other.send(path).json["data"] == rows, 30)
    assert team.send(path).json["data"] == rows


def test_a_period_includes_both_its_days_and_a_team_sees_only_its_own(server):
    def read(key, query):
        report = with_key(server, key).send(f"/usage?{query}").json
        return [list(row.values())[:-5] for row in report["data"]], report["total"]["gpu_seconds"]

    rows = [["", "idle", 0], ["a", "flex", 2], ["a b", "default", 4]]
    assert read(KEY, "end=2020-02-29&by=tier,team") == (rows, 5.2)
    days = [["2020-01-31", "a", "m", "default", 1], ["2020-02-01", "a", "m", "flex", 2]]
    assert read("a", "start=2020-01-31&end=2020-03-01") == (days, 0.3)
    assert read("b", "start=0001-01-01&end=2020-12-31&by=") == ([[4]], 0)
    assert read("b", "start=2019-01-01&end=2020-02-28") == ([], 0)
    assert with_key(server, "wrong").send("/usage").status == 401


def test_names_stay_text_in_csv(server):
    answer = server.send("/usage?end=2020-03-01&format=csv")
    assert answer.headers["Content-Type"] == "text/csv; charset=utf-8"
    assert answer.text.startswith("\ufeffday,team,model,tier,requests,")
    rows = list(csv.DictReader(io.StringIO(answer.text)))
    for column in ("team", "model"):
        assert {row[column] for row in rows} == {*PLAIN, *(f"'{name}" for name in MISREAD)}
    assert {row["team"] for row in server.send("/usage?end=2020-03-01").json["data"]} >= {*MISREAD}


@pytest.mark.parametrize(
    "query",
    [
        *("start=2020-02-30", "end=86400", "start=yesterday", "start=2020-02-02&end=2020-02-01"),
        *("by=colour", "format=xml", "from=2020-01-01"),
    ],
)
def test_a_bad_query_names_its_field_and_value(server, query):
    refusal, (field, value) = server.send(f"/usage?{query}"), query.split("&")[0].split("=")
    assert (refusal.status, refusal.error["param"]) == (400, field)
    assert value in refusal.error["message"]


@mock.patch.dict(os.environ)
def test_the_command_prints_csv_or_json_and_explains_a_refusal(server, capsys):
    def run(key, *flags):
        main(["usage", "--url", f"{server.url}/v1", "--key", key, "--end", "2020-02-29", *flags])
        return capsys.readouterr().out

    assert run("a", "--start", "2020-01-01", "--by", "model").splitlines()[1:] == [
        "m,3,0,0,0,0,0.3"
    ]
    assert json.loads(run(KEY, "--format", "json")) == server.send("/usage?end=2020-02-29").json
    with pytest.raises(SystemExit, match="HTTP 401: Send a valid API key"):
        run("wrong")
    with pytest.raises(SystemExit, match=r"HTTP 400: start: .*YYYY-MM-DD"):
        run("a", "--start", "May")
