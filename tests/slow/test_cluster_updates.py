"""Models are added, changed and removed on a running cluster, under steady streams.

The tests share one cluster, and each starts from what the one before it left.
"""

import json
import shutil
import time
from contextlib import ExitStack, contextmanager

import pytest

from beamsplit import hub
from tests.cluster.clients import Stream, counts_upwards, request, scripted, steady_load
from tests.cluster.nodes import local_cluster
from tests.pictures import image_part, scene
from tests.scripted import say
from tests.servers import KEY, eventually
from tests.support.downloads import SMOLLM
from tests.tiny import tiny_checkpoint

WORDS = "the cat sat"
TOKEN_S = 0.05
REPLICA_WAIT_S = 8
LOAD_S = 10
# To each of two models, in each of four changes.
FEWEST_REQUESTS = 125
PICTURE = image_part(scene(1, (56, 56)))


@pytest.fixture(scope="module")
def other_tokenizer(tmp_path_factory):
    """A prompt that is tokenised for one checkpoint and read by the other says "dog" for "cat"."""
    folder = shutil.copytree(
        hub.fetch_small_files(SMOLLM), tmp_path_factory.mktemp("swapped") / "model"
    )
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"]
    ids["Ġcat"], ids["Ġdog"] = ids["Ġdog"], ids["Ġcat"]
    (folder / "tokenizer.json").chmod(0o644)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return str(folder)


@pytest.fixture(scope="module")
def cluster():
    quick = {"RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "5"}
    with local_cluster(gpus=[3], BEAMSPLIT_API_KEYS=KEY, **quick) as cluster:
        args = cluster.application["args"]
        args["spare_gpu_wait_s"] = 3
        args["ingress"]["keep_alive_s"] = 1
        cluster.add_model(scripted("steady", delay_s=TOKEN_S), 1)
        cluster.add_model(scripted("changed", delay_s=TOKEN_S), 1)
        removed = scripted("removed", delay_s=TOKEN_S, max_num_seqs=1)
        cluster.add_model(removed | {"resources": {"gpus": 0}}, 1)
        cluster.update()
        eventually(cluster.endpoint.states)
        cluster.answered = 0
        yield cluster


def ask(cluster, model):
    """Returns the streamed reply's text, or else all that came, and how long it took."""
    began = time.monotonic()
    answer = cluster.endpoint.chat(model=model, messages=say(WORDS), stream=True)
    chunks = [event for event in answer.events if "choices" in event]
    text = "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)
    is_whole = answer.status == 200 and '"error"' not in answer.text and "[DONE]" in answer.text
    return text if is_whole else answer.text, time.monotonic() - began, answer.text


@contextmanager
def no_request_fails(cluster, *models):
    with ExitStack() as loads:
        answers = {
            model: loads.enter_context(steady_load(lambda m=model: ask(cluster, m), 2, 0.1))
            for model in models
        }
        yield answers
        wanted = {model: max(len(answers[model]) + 5, FEWEST_REQUESTS) for model in models}
        eventually(lambda: all(len(answers[model]) >= wanted[model] for model in models))
    for model, replies in answers.items():
        assert {text for text, *_ in replies} == {WORDS}, model
        print(f"{model}: {len(replies)} requests, the slowest {max(r[1] for r in replies):.1f} s")
        cluster.answered += len(replies)


@contextmanager
def untouched(cluster, *names):
    before = {name: cluster.replicas(name) for name in names}
    assert all(before.values())
    yield
    assert {name: cluster.replicas(name) for name in names} == before


def test_adding_a_model_restarts_no_other(cluster):
    cluster.add_model(scripted("added", tiny_checkpoint("qwen2-vl")), 1)
    said = cluster.run("beamsplit", "check", "--config", cluster.save(), "--against")
    assert [line.split()[:3] for line in said.splitlines()[-6:]] == [
        ["ingress", "restart,", "new"],
        *([name, "keep", "running"] for name in ("media", "steady", "changed", "removed")),
        ["added", "be", "added"],
    ]
    with (
        untouched(cluster, "media", "steady", "changed", "removed"),
        no_request_fails(cluster, "steady", "changed"),
    ):
        cluster.update()
        assert cluster.endpoint.chat(**request("added", [PICTURE])).status == 200


def test_a_removed_model_finishes_what_is_running_and_what_is_queued(cluster):
    running = Stream(cluster.endpoint, request("removed", max_tokens=600)).wait_until_flowing()
    queued = [Stream(cluster.endpoint, request("removed", max_tokens=5)) for _ in range(3)]
    cluster.remove_model("removed")
    with (
        untouched(cluster, "media", "steady", "changed", "added"),
        no_request_fails(cluster, "steady", "changed"),
    ):
        cluster.deploy()
        eventually(lambda: cluster.replicas("steady") and not cluster.replicas("removed"))
        assert all(stream.is_alive() for stream in (running, *queued))
        cluster.update()
    assert running.finished()[1] == 600
    assert [stream.finished()[1] for stream in queued] == [5] * 3
    assert cluster.endpoint.chat(**request("removed")).status == 404


def test_a_new_tokenizer_with_no_spare_gpu_makes_callers_wait(cluster, other_tokenizer):
    old = cluster.replicas("changed")
    stream = Stream(cluster.endpoint, request("changed", max_tokens=600)).wait_until_flowing()
    cluster.model("changed")["source"] = other_tokenizer
    cluster.model("changed")["engine_args"]["load_s"] = LOAD_S
    cluster.application["args"]["ingress"]["replica_wait_s"] = REPLICA_WAIT_S
    with (
        untouched(cluster, "media", "steady", "added"),
        no_request_fails(cluster, "steady", "changed") as answers,
    ):
        cluster.update()
    assert cluster.replicas("changed").isdisjoint(old)
    assert counts_upwards(stream.finished()[0])
    _, slowest_s, events = max(answers["changed"], key=lambda answer: answer[1])
    assert slowest_s > REPLICA_WAIT_S
    assert events.startswith(": keep-alive")


def test_with_a_spare_gpu_the_old_tokenizer_serves_until_the_new_one_has_loaded(cluster):
    cluster.set_scaling("added", 0, downscale_delay_s=1)
    cluster.deploy()
    cluster.wait_for("added", 0)
    old = cluster.replicas("changed")
    cluster.model("changed")["source"] = cluster.model("steady")["source"]
    cluster.model("steady")["aliases"] = ["gpt-4o"]
    del (
        cluster.application["autoscaling_policy"],
        cluster.application["args"]["ingress"]["replica_wait_s"],
    )
    with (
        untouched(cluster, "media", "steady"),
        no_request_fails(cluster, "steady", "changed") as answers,
    ):
        cluster.update()
    assert cluster.replicas("changed").isdisjoint(old)
    assert max(seconds for _, seconds, _ in answers["changed"]) < LOAD_S
    assert ask(cluster, "gpt-4o")[0] == WORDS


def test_a_thousand_requests_were_made(cluster):
    print(cluster.answered, "requests in all")
    assert cluster.answered >= 1000


def test_a_change_that_cannot_start_leaves_the_old_model_serving(cluster):
    source = cluster.model("changed")["source"]
    with untouched(cluster, "steady", "changed"), no_request_fails(cluster, "changed"):
        cluster.model("changed")["source"] = "/no/such/folder"
        with pytest.raises(AssertionError, match="DEPLOY_FAILED"):
            cluster.update()
        cluster.model("changed")["source"] = source
        cluster.update()


def test_a_model_that_no_change_touched_still_wakes(cluster):
    """With no policy for the application, Serve forgets its autoscaling after each build."""
    assert cluster.endpoint.states()["added"]["state"] == "asleep"
    assert cluster.endpoint.chat(**request("added")).status == 200


def test_a_new_runtime_env_restarts_everything(cluster):
    cluster.wait_for("added", 0)
    old = {name: cluster.replicas(name) for name in ("ingress", "media", "steady", "changed")}
    cluster.application["runtime_env"] = {"env_vars": {"RELEASE": "2"}}
    with no_request_fails(cluster, "steady"):
        cluster.update()
    assert all(cluster.replicas(name).isdisjoint(pids) for name, pids in old.items())
