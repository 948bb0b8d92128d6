"""serve_config.yaml's graph, put on four Ray nodes by the real `serve deploy`, behind HAProxy."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import psutil
import pytest
from PIL import Image

from tests.cluster.clients import (
    CHAT,
    Stream,
    counts_upwards,
    failures,
    held_open,
    request,
    scripted,
    serving_pids,
    steady_load,
)
from tests.cluster.files import dashboard_series
from tests.cluster.hosts import host
from tests.cluster.nodes import local_cluster
from tests.pictures import disc, encoded, image_part
from tests.servers import KEY, Endpoint, eventually
from tests.tiny import tiny_checkpoint

CAPACITY = 8
ENDLESS = 3000


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    return tmp_path_factory.mktemp("running")


@pytest.fixture(scope="module")
def cluster(running):
    engine_args = {"delay_s": 0.05, "running": str(running), "max_num_seqs": CAPACITY}
    model = scripted("model", tiny_checkpoint("qwen2-vl"), max_model_len=4096, **engine_args)
    with local_cluster(gpus=[2, 2], image=False, BEAMSPLIT_API_KEYS=KEY) as cluster:
        cluster.add_model(model, 0, 2, target_ongoing_requests=4)
        cluster.add_model(scripted("absent", "/no/such/folder"), 1)
        cluster.add_model(scripted("unbuilt") | {"engine": "no_such_module:Engine"}, 1)
        picky = {"resources": {"gpus": 0, "cpus": 1, "node_labels": {"disk": "nvme"}}}
        cluster.add_model(scripted("picky") | picky, 1)
        cluster.set_scaling("media", 1, 2, downscale_delay_s=600)
        cluster.application["args"]["media"]["fetch"] = {"allow": ["127.0.0.1"], "timeout_s": 60}
        # Longer than a client waits, so a request that is left to wait it out fails its test.
        cluster.application["args"]["ingress"]["replica_wait_s"] = 600
        cluster.wait_until_serving()
        yield cluster


@pytest.fixture(scope="module")
def pair(cluster):
    """From here on the model has two replicas."""
    return cluster.scale("model", 2)


def picture_at(url):
    return [{"type": "image_url", "image_url": {"url": url}}]


def test_listing_the_models_wakes_none(cluster):
    listed = [model.id for model in cluster.endpoint.client.models.list()]
    assert listed == ["model", "absent", "unbuilt", "picky"]
    time.sleep(3)
    assert cluster.endpoint.states()["model"]["state"] == "asleep"
    assert not cluster.replicas("model", "STARTING")


def test_a_key_is_needed_everywhere_but_at_health(cluster):
    stranger = Endpoint(cluster.endpoint.url, key="wrong")
    assert stranger.send("/health").status == 200
    assert stranger.send("/status").status == 401
    assert stranger.chat(**request("model")).status == 401


@pytest.mark.parametrize(
    ("model", "cause"), [("absent", "/no/such/folder"), ("unbuilt", "no_such_module")]
)
def test_a_broken_model_gets_503_with_the_cause(cluster, model, cause):
    eventually(lambda: cluster.endpoint.states()[model]["state"] == "failed", 180, pause_s=1)
    answer = cluster.endpoint.chat(**request(model))
    assert answer.status == 503
    assert answer.headers["Retry-After"]
    assert cause in answer.error["message"]
    assert cause in cluster.endpoint.states()[model]["detail"]
    assert cause in cluster.endpoint.states()[model]["last_failure"]


def test_the_config_file_alone_turns_the_fast_path_on(cluster):
    assert "RAY_SERVE_THROUGHPUT_OPTIMIZED" not in cluster.environment
    assert cluster.endpoint.send("/status").json["serve_mode"] == "fast"
    assert any(p.name() == "haproxy" for node in cluster.nodes for p in node.processes())


def test_a_model_that_no_node_can_take_names_what_it_waits_for(cluster):
    state = cluster.endpoint.states()["picky"]
    assert (state["state"], state["phase"]) == ("starting", "waiting_for_resources")
    assert "No node offers the label disk: nvme." in state["detail"]


def test_a_model_goes_from_zero_to_two_and_back_and_frees_its_nodes(cluster):
    body = request("model", max_tokens=20)
    with steady_load(lambda: cluster.endpoint.chat(**body), clients=12) as answers:
        eventually(lambda: cluster.endpoint.states()["model"]["phase"] == "loading", 120)
        cluster.wait_for("model", 2)
    assert failures(answers) == []
    cluster.wait_for("model", 0)
    eventually(lambda: cluster.endpoint.states()["model"]["state"] == "asleep")

    def only_the_head_and_the_cpu_node_have_proxies():
        return len(cluster.details()["proxies"]) == 2

    # Each new try of "absent" gives its node a proxy for a while, so this must fall between two.
    eventually(only_the_head_and_the_cpu_node_have_proxies, 180, pause_s=0.5)


def test_a_new_replica_count_applies_without_a_restart(cluster):
    before = cluster.replicas("ingress"), cluster.replicas("media")
    assert cluster.scale("model", 1) < cluster.scale("model", 2)
    assert (cluster.replicas("ingress"), cluster.replicas("media")) == before


def test_a_5_mb_image_is_answered(cluster, pair):
    noise = np.random.default_rng(0).integers(0, 256, (1300, 1300, 3), np.uint8)
    part = image_part(Image.fromarray(noise))
    assert len(part["image_url"]["url"]) > 5_000_000 * 4 / 3
    answer = cluster.endpoint.chat(**request("model", [part]))
    assert answer.status == 200, answer.text
    assert answer.json["usage"]["prompt_tokens"] > 500


def test_media_scales_by_itself_and_stays_off_the_gpu_nodes(cluster, pair):
    picture, numbers = encoded(disc("red", (64, 64))), itertools.count()
    with host(lambda path: time.sleep(1) or (200, picture)) as url:

        def send():
            return cluster.endpoint.chat(**request("model", picture_at(f"{url}/{next(numbers)}")))

        with steady_load(send, clients=8) as answers:
            media = cluster.wait_for("media", 2)
    assert failures(answers) == []
    _head, cpu_node, *gpu_nodes = cluster.nodes
    assert {cluster.node_of(pid) for pid in media | cluster.replicas("ingress")} == {cpu_node}
    assert {cluster.node_of(pid) for pid in pair} <= set(gpu_nodes)


@pytest.mark.parametrize("stream", [True, False])
def test_hanging_up_frees_the_slot(cluster, pair, running, stream):
    with held_open(cluster.endpoint, request("model", max_tokens=ENDLESS, stream=stream)):
        eventually(lambda: serving_pids(running))
    eventually(lambda: not serving_pids(running), 20)


def test_the_request_id_comes_back_and_is_logged(cluster, pair):
    answer = cluster.endpoint.send(CHAT, request("model"), {"x-request-id": "find-me"})
    assert answer.headers.get_all("x-request-id") == ["find-me"]
    eventually(lambda: "find-me" in cluster.logs("ingress"), 20)
    failed = cluster.endpoint.chat(**request("model", "CRASH"))
    assert failed.headers["x-request-id"] in failed.error["message"]
    eventually(lambda: failed.headers["x-request-id"] in cluster.logs("model"), 20)


def test_a_conversation_keeps_to_one_replica(cluster, pair, running):
    def replica_of(topic, turn):
        body = request("model", f"Topic {topic}", ENDLESS)
        more = [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Go on."}]
        body["messages"] += more * turn
        with held_open(cluster.endpoint, body):
            (pid,) = eventually(lambda: serving_pids(running))
        eventually(lambda: not serving_pids(running))
        return pid

    homes = [{replica_of(topic, turn) for turn in range(3)} for topic in range(4)]
    assert [len(home) for home in homes] == [1] * 4


def test_a_busy_conversation_spills_over_before_its_replica_is_full(cluster, pair, running):
    with ExitStack() as stack:
        for _ in range(CAPACITY - 1):
            stack.enter_context(held_open(cluster.endpoint, request("model", max_tokens=ENDLESS)))
            time.sleep(0.2)
        eventually(lambda: len(serving_pids(running)) == CAPACITY - 1)
        assert set(serving_pids(running)) == pair
    eventually(lambda: not serving_pids(running))


def test_media_work_outlives_its_replica(cluster, pair):
    fetches, released = [], threading.Event()

    def slow_picture(path):
        fetches.append(path)
        released.wait(60)
        return 200, encoded(disc("blue", (64, 64)))

    with host(slow_picture) as url, ThreadPoolExecutor() as pool:
        answer = pool.submit(cluster.endpoint.chat, **request("model", picture_at(url)))
        eventually(lambda: fetches)
        for process in map(psutil.Process, cluster.replicas("media")):
            if any(c.raddr and url.endswith(f":{c.raddr.port}") for c in process.net_connections()):
                process.kill()
        released.set()
        assert failures([answer.result()]) == []
    assert len(fetches) == 2


def test_replies_outlive_their_replica(cluster, pair, running):
    body = request("model", max_tokens=250)
    with ThreadPoolExecutor() as pool:
        resumable = Stream(cluster.endpoint, body).wait_until_flowing()
        penalised = Stream(cluster.endpoint, body | {"presence_penalty": 1}).wait_until_flowing()
        whole = pool.submit(cluster.endpoint.chat, **body)
        eventually(lambda: len(serving_pids(running)) == 3)
        for pid in set(serving_pids(running)):
            psutil.Process(pid).kill()

    text, tokens = resumable.finished()
    assert counts_upwards(text)
    assert tokens == 250
    assert whole.result().json["choices"][0]["message"]["content"] == text
    assert penalised.finished() == (text, tokens)


def test_ray_exports_what_the_dashboard_queries(cluster):
    """Ray exports a metric once it has a value, so this follows the tests that give them one."""
    series = {name: labels for name, labels in dashboard_series().items() if "vllm" not in name}
    cluster.wait_until_exported(series)
