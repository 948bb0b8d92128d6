"""GPU sharing, teams and an update, on one cluster with one declared GPU and two ingress replicas.

test_smoke.py has failover, and tests/slow has each of these subjects at length.
"""

import json
import subprocess
from collections import Counter
from contextlib import ExitStack

import pytest

from tests.cluster.clients import (
    CHAT,
    Stream,
    counts_upwards,
    failures,
    request,
    scripted,
    steady_load,
)
from tests.cluster.nodes import local_cluster
from tests.servers import KEY, Endpoint, eventually

TEAM_KEY = "a-key-of-the-small-team"
TEAMS = f"teams: [{{name: small, keys: [{TEAM_KEY}], max_concurrent: 2}}]"


@pytest.fixture(scope="module")
def cluster():
    quick = {"RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "2"}
    with local_cluster(gpus=[1], BEAMSPLIT_API_KEYS=KEY, **quick) as cluster:
        (teams := cluster.folder / "teams.yaml").write_text(TEAMS)
        args = cluster.application["args"]
        args["ingress"] |= {"teams_file": str(teams), "replica_wait_s": 120}
        args["spare_gpu_wait_s"] = 1
        for name in ("a", "b"):
            cluster.add_model(scripted(name, delay_s=0.05), 0, downscale_delay_s=600)
        cluster.set_scaling("ingress", 2)
        cluster.wait_until_serving()
        cluster.wait_for("ingress", 2)
        yield cluster


def test_a_model_gives_its_gpu_to_another_and_finishes_its_stream_first(cluster):
    stream = Stream(cluster.endpoint, request("a", max_tokens=60)).wait_until_flowing()
    assert failures([cluster.endpoint.chat(**request("b"))]) == []
    text, tokens = stream.finished()
    assert (counts_upwards(text), tokens) == (True, 60)
    assert (len(cluster.replicas("a")), len(cluster.replicas("b"))) == (0, 1)


def test_a_teams_limit_holds_over_both_ingress_replicas_and_hang_ups_free_it(cluster):
    def count_statuses():
        return Counter(team.chat(**request("b")).status for _ in range(8))

    team = Endpoint(cluster.endpoint.url, TEAM_KEY)
    # The first request starts the actor, and an ingress counts alone until that is up.
    assert count_statuses() == {200: 8}
    with ExitStack() as streams:
        for _ in range(2):
            streams.enter_context(team.open(CHAT, request("b", max_tokens=4000, stream=True)))
        eventually(lambda: count_statuses() == {429: 8}, 30)
        assert cluster.endpoint.chat(**request("b")).status == 200
    eventually(lambda: count_statuses() == {200: 8}, 30)
    assert cluster.count_ingresses_that_served("small") == 2


def test_an_idle_ingress_runs_at_most_four_kinds_of_loop_and_all_are_supervised(cluster):
    details = cluster.details()["applications"]["beamsplit"]["deployments"]["ingress"]
    actor = details["replicas"][0]["actor_name"]
    command = [cluster.programs / "python", "-m", "tests.cluster.tasks", cluster.address, actor]
    printed = subprocess.check_output(command, env=cluster.environment, cwd=cluster.folder)
    modules = json.loads(printed.splitlines()[-1])
    assert "ClusterView.follow" in modules and len(modules) <= 4, modules
    assert set(modules.values()) == {"beamsplit.runtime.loops"}, modules


def test_an_update_with_no_spare_gpu_fails_no_request_and_loses_no_response(cluster):
    responses = cluster.endpoint.client.responses
    stored = responses.create(model="b", input="Count.", max_output_tokens=16)
    old = {name: cluster.replicas(name) for name in ("ingress", "b", "media")}
    cluster.model("b")["version"] = "2"
    cluster.set_scaling("ingress", 1)
    with steady_load(lambda: cluster.endpoint.chat(**request("b")), 2, 0.1) as answers:
        cluster.update()
    assert failures(answers) == []
    assert cluster.wait_for("ingress", 1, without=old["ingress"])
    assert cluster.wait_for("b", 1, without=old["b"])
    assert cluster.replicas("media") == old["media"]
    assert responses.retrieve(stored.id) == stored
