"""Mixed streams flow while replicas, nodes and Serve's controller are killed and frozen, an engine
hangs, and a request crashes every engine that reads it.

The model is a tiny Qwen2-VL on the transformers engine, with a replica on each of three nodes.
Every stream must equal the one that the same request got before the first fault. The seeds run one
after another on one cluster, so each also inherits whatever the earlier ones left behind.
"""

import itertools
import json
import os
import random
import threading
import time
from collections import Counter
from contextlib import suppress

import openai
import psutil
import pytest
from jsonschema import validate

from tests.cluster import paced
from tests.cluster.clients import CHAT, failures, request, steady_load
from tests.cluster.hosts import host
from tests.cluster.nodes import local_cluster
from tests.pictures import asking, encoded, scene
from tests.servers import eventually
from tests.suites.resume import CALL, JSON, NOTE, fold
from tests.suites.tools import Forecast
from tests.tiny import tiny_checkpoint

SEEDS = [int(seed) for seed in os.environ.get("BEAMSPLIT_CHAOS_SEED", "0,1,2,3,4").split(",")]
STREAMS = 500
CLIENTS = 20
REPLICAS = {"model": 3, "media": 2}
KINDS = {"text": {"max_tokens": 24}, "tool": CALL, "json": JSON, "photo": {"max_tokens": 24}}
CASES = list(itertools.product(KINDS, range(4)))
# Longer than it takes to notice a silent replica, which must not depend on the controller.
CONTROLLER_FROZEN_S = 20
NOTICE_S = 13
HANG_S = 20
# With no suspect in any engine for this long, the trials are over.
RECESS_S = 2


@pytest.fixture(scope="module")
def photos():
    """Each is slow to arrive, so that a media replica always has work to lose."""
    files = [encoded(scene(number, (112, 84))) for number in range(4)]
    with host(lambda path: time.sleep(1) or (200, files[int(path.split("/")[1])])) as url:
        yield url


@pytest.fixture(scope="module")
def orders(tmp_path_factory):
    return tmp_path_factory.mktemp("chaos")


@pytest.fixture(scope="module")
def cluster(orders):
    model = {"name": "model", "source": str(tiny_checkpoint("qwen2-vl")), "engine": paced.ENGINE}
    model |= {"hang_timeout_s": HANG_S, "engine_args": {"threads": 1, "max_num_seqs": CLIENTS}}
    with local_cluster([1] * REPLICAS["model"], CHAOS_FOLDER=str(orders)) as cluster:
        cluster.add_model(model, REPLICAS["model"])
        cluster.set_scaling("media", REPLICAS["media"])
        cluster.application["args"]["media"]["fetch"] = {"allow": ["127.0.0.1"]}
        # A long stream can meet two losses in one round, and two more in the next.
        cluster.application["args"]["ingress"] |= {"max_failovers": 4, "replica_wait_s": 240}
        cluster.wait_until_serving()
        Chaos(cluster, orders, 0).wait_until_whole()
        yield cluster


@pytest.fixture(scope="module")
def send(cluster, photos):
    numbers = itertools.count()

    def send_next():
        kind, variant = case = CASES[(number := next(numbers)) % len(CASES)]
        photo = {"type": "image_url", "image_url": {"url": f"{photos}/{variant}/{number}"}}
        messages = asking(f"Describe day {variant}.", *[photo] * (kind == "photo"))
        body = {"model": "model", "messages": messages, "temperature": 0, "max_tokens": 160}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        return case, cluster.endpoint.send(CHAT, body | KINDS[kind])

    return send_next


@pytest.fixture(scope="module")
def twins(send):
    with steady_load(send, len(CASES)) as calm:
        eventually(lambda: len(dict(calm)) == len(CASES), 120)
    undisturbed = {case: fold(answer.events) for case, answer in calm}
    for (kind, _), ((choice,), _) in undisturbed.items():
        if kind == "tool":
            Forecast.model_validate_json(choice.text.removeprefix("forecast"))
        elif kind == "json":
            validate(json.loads(choice.text), NOTE)
    return undisturbed


class Chaos:
    def __init__(self, cluster, orders, seed):
        self.cluster, self.orders, self.random = cluster, orders, random.Random(seed)
        self.seed, self.gone, self.frozen = seed, set(), []

    def rounds(self):
        """Each round harms a model replica or its node, and meanwhile something else.

        While Serve has yet to replace one that is frozen, the others meet a hang or a poison."""
        first = list(itertools.product(["replica", "node"], ["kill", "freeze"]))
        second = list(itertools.product(["media", "controller"], ["kill", "freeze"]))
        pairs = list(zip(self.random.sample(first, 4), self.random.sample(second, 4), strict=True))
        third = self.random.sample([self.hang, self.poison], 2)
        for faults in pairs:
            harms = [self.aim(*fault) for fault in faults]
            spared = sorted(self.cluster.replicas("model") - self.gone)
            for fault, harm in zip(faults, harms, strict=True):
                time.sleep(self.random.uniform(0.5, 4))
                say(*fault)
                harm()
            harmed_at = time.time()
            if faults[0][0] == "node":
                self.cluster.add_node(gpus=1)
            if faults[0][1] == "freeze":
                time.sleep(max(0, harmed_at + NOTICE_S - time.time()))
                self.wait_for_recess()
                third.pop()(spared)
            self.wait_until_whole()
            self.wait_for_recess()
            # The machine soon gives the numbers of ended processes to new ones.
            self.gone.clear()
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
        self.frozen += [process := psutil.Process(pid)] * (how == "freeze")
        return process.kill if how == "kill" else process.suspend

    def hang(self, pids):
        say("engine", "hang")
        process = psutil.Process(pid := self.random.choice(pids))
        (order := self.orders / f"hang-{pid}").touch()
        eventually(lambda: has_ended(process), 120, "the hung replica to exit")
        order.unlink()
        self.gone.add(pid)

    def poison(self, pids):
        """It is sent as an SDK sends it, with retries, and then once more."""
        say("request", "poison")
        processes = [psutil.Process(pid) for pid in pids]
        client = self.cluster.endpoint.client.with_options(max_retries=2)
        for _ in range(2):
            with pytest.raises(openai.BadRequestError) as refusal:
                client.chat.completions.create(**request("model", f"POISON {self.seed}"))
            assert refusal.value.code == "poison_request"
        self.gone |= {process.pid for process in processes if has_ended(process)}

    def wait_for_recess(self):
        """A replica that is lost during a trial convicts that suspect, whatever the cause."""
        quiet_since = time.monotonic()

        def is_over():
            nonlocal quiet_since
            for marker in self.orders.glob("trial-*"):
                if (pid := int(marker.name.split("-")[1])) in self.gone or not psutil.pid_exists(
                    pid
                ):
                    marker.unlink(missing_ok=True)
                else:
                    quiet_since = time.monotonic()
            return time.monotonic() > quiet_since + RECESS_S

        eventually(is_over, 120, "the trials to end")

    def wait_until_whole(self):
        def is_whole():
            # The dashboard gives errors while the controller is away.
            with suppress(KeyError, ValueError):
                found = {name: len(self.cluster.replicas(name) - self.gone) for name in REPLICAS}
                return found == REPLICAS

        try:
            eventually(is_whole, 240, "every replica of each tier", pause_s=2)
        except AssertionError:
            status = self.cluster.dashboard.send("/api/serve/applications/").text
            print("Harmed:", self.gone, "Serve's status:", status)
            raise


def say(*words):
    print(time.strftime("%X"), *words, flush=True)


def is_controller(process):
    with suppress(psutil.Error):
        return "ServeController" in "".join(process.cmdline()[:1])


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


def pause(process, seconds):
    process.suspend()
    threading.Timer(seconds, process.resume).start()


@pytest.mark.parametrize("seed", SEEDS)
def test_no_stream_is_lost_repeated_or_invalid(cluster, orders, send, twins, seed):
    chaos, ingress = Chaos(cluster, orders, seed), cluster.replicas("ingress")
    moves_before = cluster.failovers("model")

    def check(answers):
        say(len(answers), "streams have ended")
        assert failures([answer for _, answer in answers]) == []
        assert [case for case, answer in answers if fold(answer.events) != twins[case]] == []

    with steady_load(send, CLIENTS) as answers:
        for _ in chaos.rounds():
            check(list(answers))
        eventually(lambda: len(answers) >= STREAMS, 600)

    check(answers)
    assert cluster.replicas("ingress") == ingress
    eventually(lambda: all(map(has_ended, chaos.frozen)), 60, "the frozen replicas to be ended")
    moves = cluster.failovers("model") - moves_before
    say(f"seed {seed}:", dict(Counter(kind for (kind, _), _ in answers)), moves, "moves")
    assert moves >= 8
