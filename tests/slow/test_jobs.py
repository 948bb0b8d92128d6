"""Batches and background replies outlive a model's replica, an ingress and the whole graph."""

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

LINES = 50_000
NO_CPU = {"resources": {"cpus": 0}}


@pytest.fixture
def start_graph(tmp_path):
    """Each graph that this starts has the same port and the same store."""
    models = [
        scripted_model(engine_args={"max_num_seqs": 64}),
        scripted_model("slow", engine_args={"delay_s": 0.01}),
    ]
    config = write_config(tmp_path, {"models": models, "ingress": NO_CPU, "media": NO_CPU})
    server = Endpoint(f"http://127.0.0.1:{(port := free_port())}")
    server.client = server.client.with_options(max_retries=20)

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


def rejoin_a_background_stream(server):
    """Kills the stream's replica and then its ingress, and reads the rest at the next ingress."""
    ask = {"model": "slow", "input": "Count.", "max_output_tokens": 1000}
    responses, events = server.client.responses, []
    undisturbed = responses.create(**ask | {"model": "scripted"}).output_text
    with pytest.raises((httpx2.TransportError, openai.APIConnectionError)):
        for event in responses.create(**ask, background=True, stream=True):
            events.append(event)
            if deployment := {50: "slow", 200: "ingress"}.get(len(events)):
                find_replica(server, deployment).kill()
    response_id, last = events[0].response.id, events[-1].sequence_number
    events += responses.retrieve(response_id, stream=True, starting_after=last)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == undisturbed
    assert responses.retrieve(response_id).output_text == undisturbed
    print(f"Rejoined after event {last} of {len(events)}.", flush=True)


def test_each_line_has_one_result_and_each_event_comes_once(start_graph):
    def wait_for_share(share):
        def is_ready(batch):
            assert batch.status not in ENDED
            return batch.request_counts.completed >= share * LINES

        counts = wait_for_batch(server.client, batch, is_ready, 600, 0.5).request_counts
        memory = find_replica(server, "ingress").memory_info().rss >> 20
        print(f"{time.monotonic() - began:.0f} s: {counts}, in {memory} MiB", flush=True)

    with start_graph() as server:
        lines = make_sayings(LINES, model="scripted")
        began, batch = time.monotonic(), start_batch(server.client, lines)
        wait_for_share(0.02)
        find_replica(server, "scripted").kill()
        wait_for_share(0.05)
        rejoin_a_background_stream(server)
        wait_for_share(0.1)
        for process in [*server.process.family(), server.process.popen]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
    with start_graph() as server:
        for share in (0.3, 0.6, 0.9):
            wait_for_share(share)
        ended = wait_for_batch(server.client, batch, timeout_s=600, pause_s=0.5)
        output = read_results(server.client, ended.output_file_id)
    assert ended.request_counts.to_dict() == {"total": LINES, "completed": LINES, "failed": 0}
    assert [(r["custom_id"], get_text(r)) for r in output] == [(f"n{i}",) * 2 for i in range(LINES)]
