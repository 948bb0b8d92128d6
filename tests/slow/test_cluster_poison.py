"""Requests crash an engine of the user's own, and it hangs, beside streams that must all finish."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.cluster import faulty
from tests.cluster.clients import counts_upwards, request, scripted, start_streams
from tests.cluster.nodes import local_cluster
from tests.servers import eventually


@pytest.fixture(scope="module")
def orders(tmp_path_factory):
    return tmp_path_factory.mktemp("orders")


@pytest.fixture(scope="module")
def cluster(orders):
    own = scripted("own", folder=str(orders), delay_s=0.1) | {"engine": faulty.ENGINE}
    with local_cluster([3]) as cluster:
        cluster.add_model(own | {"hang_timeout_s": 5}, 3)
        cluster.set_scaling("ingress", 2)
        cluster.set_scaling("media", 0)
        cluster.wait_until_serving()
        cluster.wait_for("ingress", 2)
        yield cluster


def finish_counting(streams, tokens):
    for stream in streams:
        text, written = stream.finished()
        assert (counts_upwards(text), written) == (True, tokens)


@pytest.mark.parametrize(("word", "stream"), [("POISON", False), ("SEGFAULT", True)])
def test_a_poison_request_costs_two_replicas_and_no_bystander(cluster, orders, word, stream):
    crashed = {int(file.name.split("-")[1]) for file in orders.glob("crash-*")}
    cluster.wait_for("own", 3, without=crashed)
    bystanders = start_streams(cluster.endpoint, "own", 9, 100)
    client = cluster.endpoint.client.with_options(max_retries=openai.DEFAULT_MAX_RETRIES)

    def send(_):
        with pytest.raises(openai.BadRequestError) as refusal:
            client.chat.completions.create(**request("own", word), stream=stream)
        assert refusal.value.code == "poison_request"
        return refusal.value.request_id

    def has_reached_every_ingress():
        # The proxy prefers the idlest ingress, so only requests that overlap reach both.
        with ThreadPoolExecutor(8) as pool:
            repeats.extend(pool.map(send, range(8)))
        logs = cluster.folder.glob("ray/session_latest/logs/serve/replica_beamsplit_ingress_*")
        return [any(each in log.read_text() for each in repeats) for log in logs] == [True, True]

    first, repeats = send(0), []
    eventually(has_reached_every_ingress)
    finish_counting(bystanders, 100)
    assert len(list(orders.glob("crash-*"))) - len(crashed) == 2
    assert f"{first!r} crashed two replicas" in cluster.logs("ingress")


def test_an_engine_of_ones_own_that_hangs_is_replaced(cluster, orders):
    crashed = {int(file.name.split("-")[1]) for file in orders.glob("crash-*")}
    hung = min(cluster.wait_for("own", 3, without=crashed))
    streams = start_streams(cluster.endpoint, "own", 24, 80)
    (orders / f"hang-{hung}").touch()
    finish_counting(streams, 80)
    eventually(lambda: "hung" in (cluster.endpoint.states()["own"]["last_loss"] or ""))
    cluster.wait_for("own", 3, without={hung})
