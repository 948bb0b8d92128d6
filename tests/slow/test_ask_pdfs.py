"""The example that indexes PDFs, retrieves, reranks and answers, on its own config."""

import sys

import pytest
import yaml

from tests.servers import ROOT, beamsplit_serve
from tests.slow.clients.programs import output_of
from tests.support.downloads import downloaded
from tests.support.pdfs import pdf, scanned

EXAMPLE = ROOT / "examples" / "ask_pdfs"
FILES = {
    "ferries.pdf": [
        "The morning ferry to the island leaves from pier 4.",
        "Bicycles travel free, but a dog's ticket costs 7 euros.",
    ],
    "handbook.pdf": [
        scanned("STAFF"),
        "The canteen opens at noon and serves soup on Fridays.",
        "Every employee has 28 days of paid holiday a year.",
        "On public holidays the office is closed.",
    ],
    # With these, there are more passages than the reranker is given.
    "garden.pdf": [f"Bed {number} holds tulips and is watered daily." for number in range(25)],
}


@pytest.fixture(scope="module")
def ask(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pdfs")
    for name, pages in FILES.items():
        (folder / name).write_bytes(pdf(*pages))
    (application,) = yaml.safe_load((EXAMPLE / "config.yaml").read_text())["applications"]
    for model in application["args"]["models"]:
        downloaded(model["source"])
    with beamsplit_serve("--config", EXAMPLE / "config.yaml") as server:
        command, variables = (
            [sys.executable, EXAMPLE / "ask.py"],
            {"BEAMSPLIT_URL": f"{server.url}/v1"},
        )
        yield lambda question: output_of([*command, question, *FILES], variables, cwd=folder)


@pytest.mark.parametrize(
    ("question", "fact", "source"),
    [
        ("How much vacation do staff get?", "28", "handbook.pdf, page 3"),
        ("What does it cost to bring a dog on the boat?", "7", "ferries.pdf, page 2"),
    ],
)
def test_it_answers_from_the_right_page(ask, question, fact, source):
    answer, _, cited = ask(question).strip().rpartition("\n")
    print(answer)
    assert fact in answer
    assert cited == f"Source: {source}"
