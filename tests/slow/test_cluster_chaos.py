"""Mixed streams flow while replicas, nodes and Serve's controller are killed and frozen.

The model is a tiny Qwen2-VL on the transformers engine, with a replica on each of two nodes.
Every stream must equal the one that the same request got before the first fault.
"""

import itertools
import json
import os
import random
import time
from collections import Counter
from contextlib import suppress

import psutil
import pytest
from jsonschema import validate

from tests.cluster import paced
from tests.cluster.clients import CHAT, failures, steady_load
from tests.cluster.hosts import host
from tests.cluster.nodes import local_cluster
from tests.pictures import asking, encoded, scene
from tests.servers import eventually
from tests.suites.resume import CALL, JSON, NOTE, fold
from tests.suites.tools import Forecast
from tests.tiny import tiny_checkpoint

SEED = int(os.environ.get("BEAMSPLIT_CHAOS_SEED", "0"))
STREAMS = 500
CLIENTS = 20
KINDS = {"text": {"max_tokens": 24}, "tool": CALL, "json": JSON, "photo": {"max_tokens": 24}}
CASES = list(itertools.product(KINDS, range(4)))
# Longer than it takes to notice a silent replica, which must not depend on the controller.
CONTROLLER_FROZEN_S = 20


@pytest.fixture(scope="module")
def photos():
    """Each is slow to arrive, so that a media replica always has work to lose."""
    files = [encoded(scene(number, (112, 84))) for number in range(4)]
    with host(lambda path: time.sleep(1) or (200, files[int(path.split("/")[1])])) as url:
        yield url


@pytest.fixture(scope="module")
def cluster():
    model = {"name": "model", "source": str(tiny_checkpoint("qwen2-vl")), "engine": paced.ENGINE}
    with local_cluster(gpus=[1, 1]) as cluster:
        cluster.add_model(model | {"engine_args": {"threads": 1, "max_num_seqs": CLIENTS}}, 2)
        cluster.set_scaling("media", 2)
        cluster.application["args"]["media"]["fetch"] = {"allow": ["127.0.0.1"]}
        cluster.wait_until_serving()
        yield cluster


class Chaos:
    def __init__(self, cluster):
        self.cluster, self.random, self.gone = cluster, random.Random(SEED), set()

    def rounds(self):
        """Each round harms a model replica or its node, and meanwhile something else."""
        first = list(itertools.product(["replica", "node"], ["kill", "freeze"]))
        second = list(itertools.product(["media", "controller"], ["kill", "freeze"]))
        for faults in zip(self.random.sample(first, 4), self.random.sample(second, 4), strict=True):
            harms = [self.aim(*fault) for fault in faults]
            for fault, harm in zip(faults, harms, strict=True):
                time.sleep(self.random.uniform(1, 5))
                print(time.strftime("%X"), *fault, flush=True)
                harm()
            if faults[0][0] == "node":
                self.cluster.add_node(gpus=1)
            self.wait_until_whole()
            yield

    def aim(self, victim, how):
        """Victims are picked while the controller can still name them."""
        if victim == "controller":
            process = next(filter(is_controller, self.cluster.nodes[0].processes()))
            return process.kill if how == "kill" else lambda: pause(process, CONTROLLER_FROZEN_S)
        pids = self.cluster.replicas("media" if victim == "media" else "model")
        self.gone.add(pid := self.random.choice(sorted(pids)))
        if victim == "node":
            return getattr(self.cluster.node_of(pid), how)
        return psutil.Process(pid).kill if how == "kill" else psutil.Process(pid).suspend

    def wait_until_whole(self):
        def is_whole():
            # The dashboard gives errors while the controller is away.
            with suppress(KeyError, ValueError):
                tiers = [self.cluster.replicas(name) - self.gone for name in ("model", "media")]
                return [len(pids) for pids in tiers] == [2, 2]

        try:
            eventually(is_whole, 240, "two replicas of each tier", pause_s=1)
        except AssertionError:
            status = self.cluster.dashboard.send("/api/serve/applications/").text
            print("Harmed:", self.gone, "Serve's status:", status)
            raise


def is_controller(process):
    with suppress(psutil.Error):
        return "ServeController" in "".join(process.cmdline()[:1])


def pause(process, seconds):
    process.suspend()
    time.sleep(seconds)
    process.resume()


def test_no_stream_is_lost_repeated_or_invalid(cluster, photos):
    numbers, chaos = itertools.count(), Chaos(cluster)

    def send():
        kind, variant = case = CASES[(number := next(numbers)) % len(CASES)]
        photo = {"type": "image_url", "image_url": {"url": f"{photos}/{variant}/{number}"}}
        messages = asking(f"Describe day {variant}.", *[photo] * (kind == "photo"))
        body = {"model": "model", "messages": messages, "temperature": 0, "max_tokens": 160}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        return case, cluster.endpoint.send(CHAT, body | KINDS[kind])

    chaos.wait_until_whole()
    with steady_load(send, len(CASES)) as calm:
        eventually(lambda: len(dict(calm)) == len(CASES), 120)
    twins = {case: fold(answer.events) for case, answer in calm}
    for (kind, _), ((choice,), _) in twins.items():
        if kind == "tool":
            Forecast.model_validate_json(choice.text.removeprefix("forecast"))
        elif kind == "json":
            validate(json.loads(choice.text), NOTE)
    ingress = cluster.replicas("ingress")

    def check(answers):
        print(time.strftime("%X"), len(answers), "streams have ended", flush=True)
        assert failures([answer for _, answer in answers]) == []
        assert [case for case, answer in answers if fold(answer.events) != twins[case]] == []

    with steady_load(send, CLIENTS) as answers:
        for _ in chaos.rounds():
            check(list(answers))
        eventually(lambda: len(answers) >= STREAMS, 600)

    check(answers)
    assert cluster.replicas("ingress") == ingress
    moves = cluster.failovers("model")
    print(dict(Counter(kind for (kind, _), _ in answers)), moves, "moves")
    assert moves >= 8
