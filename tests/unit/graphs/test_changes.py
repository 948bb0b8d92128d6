"""Which changes restart which deployments, and that `beamsplit check --against` says the same."""

import copy
import os
from unittest import mock

import pytest
import yaml
from ray.serve._private.build_app import build_app

from beamsplit.settings import ModelSettings
from deployments.cluster import versions
from graphs.app import build
from graphs.changes import list_changes
from graphs.cli import main
from graphs.config import parse_config
from tests.servers import free_port

SCALING = {"min_replicas": 1, "max_replicas": 2, "target_ongoing_requests": 5}
OLD = {
    "name": "beamsplit",
    "import_path": "graphs.app:build",
    "args": {"models": [{"name": name, "source": f"org/{name}"} for name in "ab"]},
}


@pytest.fixture(autouse=True)
def no_hub():
    with mock.patch("beamsplit.hub.snapshot_download", side_effect=OSError):
        yield


def edited(model=(), args=(), **application):
    new = copy.deepcopy(OLD) | application
    new["args"]["models"][0].update(model)
    new["args"].update(args)
    return new


def built_versions(application):
    deployments = build_app(build(application["args"]), name="beamsplit").deployments
    return {each.name: each._deployment_config.version for each in deployments}


def effects(new):
    configs = (parse_config({"applications": [each]}) for each in (OLD, new))
    return {change.deployment: change.effect for change in list_changes(*configs)}


@pytest.mark.parametrize(
    ("new", "restarted"),
    [
        (edited(), set()),
        (edited({"engine": "vllm", "engine_args": {}}), set()),
        (edited({"source": "org/c"}), {"ingress", "a"}),
        (edited({"version": 2}), {"ingress", "a"}),
        (edited({"engine_args": {"max_num_seqs": 4}}), {"ingress", "a"}),
        (edited({"resources": {"gpus": 0.5}}), {"ingress", "a"}),
        (edited({"aliases": ["gpt-4o"], "sampling": {"temperature": 0}}), {"ingress"}),
        (edited({"chat_template": "{{ 1 }}", "media": {"image_history": True}}), {"ingress"}),
        (edited(args={"longest_stream_s": 5, "ingress": {"keep_alive_s": 1}}), {"ingress"}),
        (edited(args={"media": {"decode_threads": 1}}), {"ingress", "media"}),
        (edited(args={"models": OLD["args"]["models"][::-1]}), {"ingress"}),
        (edited({"name": "c"}), {"ingress"}),
    ],
)
def test_only_what_changed_restarts_and_check_says_so(new, restarted):
    before, after = built_versions(OLD), built_versions(new)
    assert {name for name in before.keys() & after if before[name] != after[name]} == restarted
    assert {name for name, effect in effects(new).items() if "restart" in effect} == restarted


def test_new_code_or_a_new_runtime_env_restarts_everything(monkeypatch):
    before = built_versions(OLD)
    monkeypatch.setattr(versions, "hash_code", lambda: "new")
    assert not set(before.values()) & set(built_versions(OLD).values())
    assert all(
        "restart" in effect for effect in effects(edited(runtime_env={"pip": ["x"]})).values()
    )


@pytest.mark.parametrize(
    ("change", "is_shared"),
    [
        ({"engine_args": {"max_num_seqs": 4}, "resources": {"gpus": 0.5}}, False),
        ({"aliases": ["c"]}, False),
        ({"engine_args": {"max_model_len": 4}}, True),
        ({"tokenizer": "org/c"}, True),
        ({"revision": "abc"}, True),
        ({"adapters": [{"name": "c", "source": "org/c"}]}, True),
        ({"media": {"max_image_tokens": 64}}, True),
    ],
)
def test_the_interface_holds_what_the_ingress_and_the_model_must_agree_on(change, is_shared):
    model = OLD["args"]["models"][0]
    interfaces = {
        versions.hash_interface(ModelSettings(**each)) for each in (model, model | change)
    }
    assert len(interfaces) == 1 + is_shared


@pytest.fixture
def check(tmp_path, capsys):
    def run(new, against=None, **top):
        for name, application in (("old", OLD), ("new", new)):
            document = {"applications": [application], **(top if name == "new" else {})}
            (tmp_path / name).write_text(yaml.safe_dump(document))
        with mock.patch.dict(os.environ):
            main(
                ["check", "--config", f"{tmp_path}/new", "--against", against or f"{tmp_path}/old"]
            )
        return capsys.readouterr()

    return run


def test_check_names_each_effect_and_its_keys_but_no_value(check):
    models = [{"name": "a", "source": "org/a", "revision": "v2"}, {"name": "c", "source": "org/c"}]
    new = edited(
        args={"models": models, "store": {"url": "redis://secret-host"}},
        deployments=[{"name": "media", "autoscaling_config": SCALING}],
    )
    out, warnings = check(new, http_options={"port": 9})
    assert [" ".join(line.split()) for line in out.splitlines()[-5:]] == [
        "ingress restart, new replicas first models.a, models.b, models.c, store.url",
        "media change in place autoscaling_config",
        "a restart, new replicas first revision",
        "c be added",
        "b drain and be removed",
    ]
    assert "http_options has changed, but Serve reads it only when it starts" in warnings


def test_an_old_config_that_cannot_be_read_is_named(check):
    with pytest.raises(SystemExit, match=r"cannot read gone\.yaml"):
        check(OLD, "gone.yaml")
    with pytest.raises(SystemExit, match="Give the address of Ray's dashboard"):
        check(OLD, f"http://127.0.0.1:{free_port()}")
