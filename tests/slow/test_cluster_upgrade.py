"""The code on a running cluster's nodes is replaced: first the last release, then this checkout."""

import itertools
import re
import shutil
from contextlib import contextmanager

import pytest

from tests.cluster.clients import failures, request, scripted, steady_load
from tests.cluster.nodes import local_cluster
from tests.pictures import image_part, scene
from tests.servers import KEY, ROOT, Endpoint, eventually
from tests.support.release import FOLDERS, extract_release
from tests.tiny import tiny_checkpoint

TEAM_KEY = "a-key-of-the-only-team"
TEAMS = f"teams: [{{name: only, keys: [{TEAM_KEY}], max_concurrent: 50}}]"
# New code is deployed only when something under `args` changes.
_edits = itertools.count(1)


@pytest.fixture(scope="module")
def code(tmp_path_factory):
    return extract_release(tmp_path_factory.mktemp("code"))


@pytest.fixture(scope="module")
def cluster(code):
    variables = {"RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "5", "PYTHONPATH": str(code)}
    with local_cluster(gpus=[2], BEAMSPLIT_API_KEYS=KEY, **variables) as cluster:
        (teams := cluster.folder / "teams.yaml").write_text(TEAMS)
        cluster.application["args"]["ingress"]["teams_file"] = str(teams)
        cluster.add_model(scripted("m", tiny_checkpoint("qwen2-vl")), 1, target_ongoing_requests=8)
        cluster.update()
        eventually(cluster.endpoint.states)
        yield cluster


def list_actors(cluster):
    return {p.pid for p in cluster.nodes[0].processes() if "SharedObjects" in "".join(p.cmdline())}


@contextmanager
def upgrade(cluster):
    """Deploys, under load, the code that the block leaves on the nodes, and checks the answers."""
    team = Endpoint(cluster.endpoint.url, TEAM_KEY)
    picture = [image_part(scene(1, (56, 56)))]

    def store():
        return team.send("/v1/responses", {"model": "m", "input": "Hi.", "max_output_tokens": 16})

    earlier, old = store(), cluster.replicas("ingress") | cluster.replicas("m")
    assert failures([team.chat(**request("m", picture))]) == []
    yield
    cluster.application["args"]["ingress"]["keep_alive_s"] = next(_edits)
    with (
        steady_load(store, 1, 0.2) as stored,
        steady_load(lambda: team.chat(**request("m", picture)), 1, 0.2) as seen,
    ):
        cluster.update()
    assert old.isdisjoint(cluster.replicas("ingress") | cluster.replicas("m"))
    assert failures([earlier, *stored, store(), *seen]) == []
    for answer in (earlier, *stored):
        assert (
            team.send(f"/v1/responses/{answer.json['id']}").json["output"] == answer.json["output"]
        )
    body = {"model": "m", "input": "Go on.", "previous_response_id": earlier.json["id"]}
    later = team.send("/v1/responses", body | {"max_output_tokens": 16}).json["id"]
    team.client.responses.delete(earlier.json["id"])
    assert team.send(f"/v1/responses/{earlier.json['id']}").status == 404
    first, *_, last = team.client.responses.input_items.list(later, order="asc")
    assert (first.content[0].text, last.content[0].text) == ("Hi.", "Go on.")
    assert "ledger is down (its actor" not in cluster.logs("ingress")


def test_an_upgrade_from_the_release_fails_no_request_and_loses_no_response(cluster, code):
    with upgrade(cluster):
        (released,) = list_actors(cluster)
        for name in FOLDERS:
            shutil.rmtree(code / name)
            shutil.copytree(ROOT / name, code / name)
    assert len(list_actors(cluster) - {released}) == 1 and released in list_actors(cluster)
    log = "".join(
        p.read_text() for p in cluster.folder.glob("ray/session_latest/logs/serve/controller*")
    )
    assert not re.search("ImportError|AttributeError|cannot be shared out", log), log


def test_the_next_upgrade_ends_the_actor_of_the_code_before_it(cluster, code):
    with upgrade(cluster):
        before = list_actors(cluster)
        (code / "graphs" / "newer.py").write_text("NEWER = True\n")
    eventually(lambda: len(list_actors(cluster) & before) == 1, 30)
    assert len(list_actors(cluster)) == 2
