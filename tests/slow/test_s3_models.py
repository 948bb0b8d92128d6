"""Models and adapters come from a real S3 server, and adapters change under load."""

import os
from unittest import mock

import pytest
import torch
from huggingface_hub import constants
from obstore.store import from_url

from beamsplit import hub
from beamsplit.checkpoint import Checkpoint
from beamsplit.checkpoints import buckets
from beamsplit.engines.vllm.arguments import build_engine_arguments
from beamsplit.errors import ConfigError
from beamsplit.settings import ModelSettings
from tests.cluster.clients import CHAT, failures, request, steady_load
from tests.cluster.nodes import local_cluster
from tests.servers import eventually
from tests.support.s3 import SECRET, s3_server, upload
from tests.support.tiny_retrieval import write_adapter
from tests.tiny import tiny_checkpoint

MODEL = "s3://bucket/models/tiny"
LAYERS = {f"model.layers.{number}.self_attn.q_proj": (128, 128) for number in range(2)}


@pytest.fixture(scope="module", autouse=True)
def s3(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")):
        upload(tiny_checkpoint("text"), MODEL)
        yield


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(buckets, "PIECE_BYTES", 1_000_000)


def test_a_model_and_its_draft_arrive_whole_and_small_files_come_without_weights(cache):
    assert not list(hub.fetch_small_files(MODEL).glob("*.safetensors"))
    draft = upload(tiny_checkpoint("text"), "s3://bucket/EAGLE3-tiny")
    args = {"speculative_config": {"model": draft, "num_speculative_tokens": 2}}
    checkpoint = Checkpoint(ModelSettings(name="m", source=f"{MODEL}/", engine_args=args))
    checkpoint.download()
    weights = (tiny_checkpoint("text") / "model.safetensors").read_bytes()
    assert len(weights) > 2 * buckets.PIECE_BYTES
    for folder in (checkpoint.weights_folder(), checkpoint.draft_folder()):
        assert (folder / "model.safetensors").read_bytes() == weights
    speculation = build_engine_arguments(checkpoint, list(args))["speculative_config"]
    assert speculation["model"] == str(checkpoint.draft_folder())
    assert "EAGLE3" in speculation["model"]


def test_files_that_change_in_the_bucket_never_mix_with_the_old(cache):
    source = upload(tiny_checkpoint("text"), "s3://bucket/changing")
    revision = hub.resolve_commit(source, None)
    old = hub.fetch_small_files(source, revision)
    from_url(source).put("model.safetensors", bytes(3_000_000))
    with pytest.raises(ConfigError, match="change the model's `version`"):
        hub.fetch_all_files(source, revision)
    assert not list(old.glob("*.safetensors"))
    assert hub.fetch_all_files(source) != old


@pytest.mark.parametrize(
    ("source", "secret"), [("s3://bucket/none", SECRET), ("s3://other/a", SECRET), (MODEL, "wrong")]
)
def test_a_wrong_address_or_secret_is_named_at_once(cache, source, secret):
    with (
        mock.patch.dict(os.environ, AWS_SECRET_ACCESS_KEY=secret),
        pytest.raises(ConfigError, match="Check `source`, and the node's credentials"),
    ):
        hub.fetch_small_files(source)


def test_adapters_come_and_go_under_load_with_no_restart_and_no_failure(tmp_path):
    torch.manual_seed(0)
    write_adapter(tmp_path / "adapter", LAYERS)
    adapter = {"name": "tuned", "source": upload(tmp_path / "adapter", "s3://bucket/adapters/a")}
    with local_cluster([2], HF_HOME=str(tmp_path / "cache")) as cluster:
        cluster.add_model({"name": "base", "source": MODEL, "engine": "transformers"}, 1)
        cluster.set_scaling("media", 0)
        cluster.wait_until_serving()
        first = cluster.wait_for("base", 1)

        def ask(model):
            return cluster.endpoint.send(CHAT, request(model, max_tokens=8, temperature=0))

        def read(answer):
            assert answer.status == 200, answer.text
            return answer.json["choices"][0]["message"]["content"]

        with steady_load(lambda: ask("base"), clients=2, pause_s=0.3) as answers:
            cluster.model("base")["adapters"] = [adapter]
            cluster.set_scaling("base", 2)
            cluster.update()
            both = cluster.wait_for("base", 2)
            with steady_load(lambda: ask("tuned"), clients=4) as tuned:
                eventually(lambda: len(tuned) >= 40, 120, "the adapter's replies")
            assert cluster.endpoint.states()["tuned"]["state"] == "ready"

            cluster.model("base")["adapters"] = []
            cluster.update()
            assert ask("tuned").json["model"] == "base"
        assert failures(answers) == []
        assert first < both == cluster.replicas("base")
        (plain,), (adapted,) = set(map(read, answers)), set(map(read, tuned))
        assert plain != adapted
        logged = [line for line in cluster.logs("ingress").splitlines() if '"tuned"' in line]
        assert len({line.partition('"replicas": ')[2].partition("]")[0] for line in logged}) >= 2
