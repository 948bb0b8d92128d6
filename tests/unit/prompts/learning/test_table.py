"""Keeps the table in docs/models.md equal to what the tests find. Run this module to rewrite it."""

import re
from collections import defaultdict

from tests.servers import ROOT
from tests.unit.prompts.learning.stand_ins import (
    PING,
    PLAN,
    TEMPLATES,
    own_reply,
    real,
    round_trip,
    with_calls,
)
from tests.unit.prompts.models import user

PAGE = ROOT / "docs" / "models.md"
TABLE = re.compile(r"^\| Templates \|.*?\n(?!\|)", re.MULTILINE | re.DOTALL)
CALL = ("plan", {"port": "Oban", "days": 3})


def code(text):
    return "`` {} ``".format(text.replace("\n", "↵").replace("|", "\\|")) if text else ""


def comes_back(name):
    llm, reply = real(name), own_reply(TEMPLATES[name], calls=[CALL])
    return round_trip(llm, llm.build(user("Tides?"), tools=(PLAN, PING)), reply)[1] == [CALL]


def table():
    rows = defaultdict(list)
    for name in TEMPLATES:
        found = real(name).prompter.summary
        call = "generic" if found.name == "generic" else code(found.call)
        passes = {True: "Yes", False: "No"}[comes_back(name)] if name in with_calls() else ""
        rows[call, code(found.reasoning), ", ".join(found.reasoning_efforts), passes].append(name)
    lines = [["Templates", "A call", "Reasoning", "Efforts", "Round trip"], ["---"] * 5]
    lines += [[", ".join(f"`{name}`" for name in names), *cells] for cells, names in rows.items()]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def test_the_table_of_models_is_current():
    assert TABLE.search(PAGE.read_text())[0] == table(), f"run python -m {__name__}"


if __name__ == "__main__":
    PAGE.write_text(TABLE.sub(lambda _: table(), PAGE.read_text()))
