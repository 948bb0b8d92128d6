"""`beamsplit batch` writes a result for each line, and rejoins the batch that it started."""

import json
import os
from unittest import mock

import httpx2
import openai
import pytest

from graphs.cli import main
from graphs.clients import batch as command
from tests.servers import eventually, free_port
from tests.support.batches import make_line, make_sayings, write_jsonl


@pytest.fixture
def run(server, tmp_path, monkeypatch):
    monkeypatch.setattr(command, "POLL_S", 0.02)

    def run(*flags):
        with mock.patch.dict(os.environ):
            main(["batch", str(tmp_path / "in.jsonl"), "--url", server.url, *flags])

    return run


def test_it_rejoins_after_an_interrupt_and_writes_results_in_order(server, run, tmp_path, capsys):
    lines = make_sayings(30, max_tokens=1, user=str(tmp_path))
    lines.insert(7, make_line("bad", {}))
    (tmp_path / "in.jsonl").write_text(write_jsonl(lines).decode(), "utf-16")
    server.backend.allowed = 10
    interrupt = mock.patch.object(command, "_outwait", side_effect=KeyboardInterrupt)
    with interrupt, pytest.raises(SystemExit, match="same command to rejoin"):
        run()
    eventually(lambda: server.backend.allowed == 0)
    server.backend.allowed = float("inf")
    with pytest.raises(SystemExit, match="1"):
        run()
    told = capsys.readouterr()
    assert ("Rejoining" in told.err, "30 succeeded and 1 failed" in told.out) == (True, True)
    results = map(json.loads, (tmp_path / "in.results.jsonl").read_text().splitlines())
    assert [result["custom_id"] for result in results] == [line["custom_id"] for line in lines]
    assert len(server.backend.generations) == 30
    with pytest.raises(SystemExit):
        run("--new")
    assert len(server.backend.generations) == 60


def test_it_takes_the_endpoint_from_the_file(run, tmp_path):
    line = make_line("a", {"input": "Hi"}, "/v1/embeddings")
    (tmp_path / "in.jsonl").write_bytes(b"\xef\xbb\xbf\r\n" + write_jsonl([line]))
    run("-o", str(output := tmp_path / "out"))
    assert json.loads(output.read_text())["response"]["body"]["object"] == "list"


def test_it_says_what_is_wrong(run, tmp_path):
    with pytest.raises(SystemExit, match=r"in\.jsonl: No such file"):
        run()
    (file := tmp_path / "in.jsonl").write_bytes(write_jsonl(make_sayings(1)) + b"\x1b[2J")
    for flags, words in [
        ([], r"in\.jsonl:2: The line is not JSON"),
        (["-o", str(file)], "choose another --output"),
        (["--url", f"127.0.0.1:{free_port()}"], "cannot reach"),
    ]:
        with pytest.raises(SystemExit, match=words):
            run(*flags)


def test_it_waits_for_a_restarting_server_but_not_for_a_batch_that_has_gone(monkeypatch):
    monkeypatch.setattr(command, "RETRY_S", 0)
    replies = [
        httpx2.Response(404, text="Path '/v1/batches/a' not found."),  # Serve's proxy
        httpx2.Response(404, json={"error": {"message": "No batch is stored."}}),
    ]
    http = httpx2.Client(transport=httpx2.MockTransport(lambda _: replies.pop(0)))
    client = openai.OpenAI(base_url="http://127.0.0.1/v1", api_key="none", http_client=http)
    with client, pytest.raises(openai.NotFoundError, match="No batch is stored"):
        command._outwait(lambda: client.batches.retrieve("a"))
