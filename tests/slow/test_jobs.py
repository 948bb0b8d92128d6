"""Batches and background replies outlive a model's replica, an ingress and the whole graph."""

import os
import time
from contextlib import contextmanager, suppress

import httpx2
import openai
import psutil
import pytest

from tests.scripted import scripted_model
from tests.servers import BIN, Endpoint, eventually, free_port, started, write_config
from tests.support.batches import (
    ENDED,
    get_text,
    make_sayings,
    read_results,
    start_batch,
    wait_for_batch,
)

LINES = int(os.environ.get("BEAMSPLIT_BATCH_LINES", 50_000))
NO_CPU = {"resources": {"cpus": 0}}


@pytest.fixture
def start_graph(tmp_path):
    """Each graph that this starts has the same port and the same store."""
    models = [
        scripted_model(engine_args={"max_num_seqs": 64}),
        scripted_model("slow", engine_args={"delay_s": 0.02}),
    ]
    config = write_config(tmp_path, {"models": models, "ingress": NO_CPU, "media": NO_CPU})
    server = Endpoint(f"http://127.0.0.1:{(port := free_port())}")
    server.client = server.client.with_options(max_retries=40)

    @contextmanager
    def start():
        command = [BIN / "beamsplit", "serve", "--port", port, "--config", config]
        with started(command, BEAMSPLIT_STORE_FOLDER=str(tmp_path)) as server.process:
            server.process.wait_until(lambda: "Ready at" in server.process.output)
            yield server

    return start


def find_replica(server, deployment):
    def find():
        for process in server.process.family():
            with suppress(psutil.Error):
                if f"ServeReplica:beamsplit:{deployment}" in " ".join(process.cmdline()):
                    return process
        return None

    return eventually(find)


def test_each_line_has_one_result_after_kills_and_a_restart(start_graph):
    def wait_for_share(share):
        def is_ready(batch):
            assert batch.status not in ENDED
            return batch.request_counts.completed >= share * LINES

        reached = wait_for_batch(server.client, batch, is_ready, 600, 0.5)
        print(f"{reached.request_counts} after {time.monotonic() - began:.0f} s", flush=True)

    with start_graph() as server:
        began, batch = time.monotonic(), start_batch(server.client, make_sayings(LINES))
        for share, deployment in ((0.2, "scripted"), (0.4, "ingress")):
            wait_for_share(share)
            find_replica(server, deployment).kill()
        wait_for_share(0.6)
        for process in [*server.process.family(), server.process.popen]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
    with start_graph() as server:
        wait_for_share(0.8)
        ended = wait_for_batch(server.client, batch, timeout_s=600, pause_s=0.5)
        output = read_results(server.client, ended.output_file_id)
    assert ended.request_counts.to_dict() == {"total": LINES, "completed": LINES, "failed": 0}
    assert [(r["custom_id"], get_text(r)) for r in output] == [(f"n{i}",) * 2 for i in range(LINES)]


def test_a_client_rejoins_a_background_stream_whose_replica_and_ingress_were_killed(start_graph):
    ask = {"model": "slow", "input": "Count.", "max_output_tokens": 400}
    with start_graph() as server:
        responses, events = server.client.responses, []
        stream = responses.create(**ask, background=True, stream=True)
        with pytest.raises((httpx2.TransportError, openai.APIConnectionError)):
            for event in stream:
                events.append(event)
                if deployment := {50: "slow", 100: "ingress"}.get(len(events)):
                    find_replica(server, deployment).kill()
        response_id, last = events[0].response.id, events[-1].sequence_number
        events += responses.retrieve(response_id, stream=True, starting_after=last)
        undisturbed = responses.create(**ask).output_text
        assert responses.retrieve(response_id).output_text == undisturbed
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == undisturbed
