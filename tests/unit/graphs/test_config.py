"""Config files, through `beamsplit check`."""

import os
import re
import socket
from unittest import mock

import pytest

from graphs.app import build
from graphs.cli import main
from graphs.config import parse_config, read_yaml
from graphs.plan import plan, sum_needs
from graphs.preflight import find_mistakes
from tests.servers import ROOT, free_port, write_config
from tests.support.templates import real_templates, save_byte_model
from tests.tiny import tiny_checkpoint

CONFIG = """\
applications:
  - name: beamsplit
    import_path: graphs.app:build
    args:
      models:
        - name: chat
          source: org/model
          engine_args:
            tensor_parallel_size: 2
            max_num_seqs: 10
    deployments:
      - name: chat
        autoscaling_config:
          min_replicas: 0
          max_replicas: 3
          target_ongoing_requests: 6
"""


@pytest.fixture
def beamsplit(capsys):
    """Runs the command, and returns what it printed or why it failed."""

    def run(*arguments):
        no_hub = mock.patch("beamsplit.hub.snapshot_download", side_effect=OSError)
        with mock.patch.dict(os.environ), no_hub:
            try:
                main([str(argument) for argument in arguments])
            except SystemExit as stop:
                return f"FAILED {stop.code}"
        return capsys.readouterr().out

    return run


@pytest.fixture
def check(beamsplit, tmp_path):
    def run(content):
        path = tmp_path / "config.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return beamsplit("check", "--config", path)

    return run


def test_check_prints_each_deployments_resources_and_range(check):
    rows = [line.split() for line in check(CONFIG).splitlines()]
    assert [row[0] for row in rows[1:4]] == ["ingress", "media", "chat"]
    assert rows[3][1:5] == ["0-3", "4", "2", "6/10"]
    assert rows[4][2:] == ["2-14", "0-6"]


@pytest.mark.parametrize(
    "saved",
    [
        CONFIG.replace("\n", "\r\n"),
        "\ufeff" + CONFIG,
        CONFIG.encode("utf-16"),
        re.sub(r": (\d+)", r': "\1"', CONFIG),
        f"---\n# Café\n{CONFIG}\n\n",
        CONFIG.replace("      models:", "      media:\n      models:"),
    ],
    ids=["crlf", "bom", "utf-16", "quoted numbers", "comments", "an empty block"],
)
def test_a_file_as_people_save_it_gives_the_same_graph(check, saved):
    assert check(saved) == check(CONFIG)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("source:", "sorce:", "args.models[0]: unknown key 'sorce'; did you mean 'source'?"),
        ("engine_args:", "engine: vlm\n          engine_args:", "did you mean 'vllm'?"),
        ("seqs: 10", "seqs: many", "args.models[0].engine_args.max_num_seqs: Input should be"),
        ("engine_args:", "resources: {gpus: 1}\n          engine_args:", "remove resources.gpus"),
        ("name: chat\n          s", "name: media\n          s", "'media' is reserved"),
        ("name: chat\n        a", "name: chats\n        a", "did you mean 'chat'?"),
        ("max_replicas", "max_replica", "did you mean 'max_replicas'?"),
        ("min_replicas: 0", "min_replicas: 9", "max_replicas (3) must be greater"),
        ("          target_ongoing_requests: 6\n", "", "lacks target_ongoing_requests"),
        ("autoscaling_config:", "ray_actor_options: {}\n        autoscaling_config:", "GPUs"),
        ("    deployments:", "    deployment:", "did you mean 'deployments'?"),
        ("applications:", "stray: 1\napplications:", "unknown key 'stray'"),
        ("seqs: 10", "seqs: 10\n            max_num_seqs: 20", "'max_num_seqs' is set twice"),
        ("      models:", "\tmodels:", "line 5"),
        ("graphs.app:build", "other:app", "graphs.app:build"),
        ("tensor_parallel", "tensor_paralel", "did you mean 'tensor_parallel_size'?"),
        ("max_num_seqs: 10", "logprobs_mode: raw_logits", "logprobs_mode is 'raw_logits'"),
        ("max_num_seqs: 10", "skip_tokenizer_init: true", "unable to enforce tool calls"),
        ("max_num_seqs: 10", "max_model_len: longest", "engine_args.max_model_len"),
        ("max_num_seqs: 10", "distributed_executor_backend: ray", "would ask for more GPUs"),
        ("org/model", "/no/such/folder", "source '/no/such/folder' is not a folder"),
        ("org/model", "./modle", "source './modle' is not a folder"),
        ("org/model", "org/model\n          tokenizer: ~/none", "tokenizer '~/none' is not"),
        ("org/model", "org/model\n          chat_template: my.jinja", "'my.jinja' is not a file"),
        ("      models:", "      ingress: {api_keys_file: /no/keys}\n      models:", "/no/keys"),
        (
            "applications:",
            "http_options: {ssl_certfile: c, ssl_keyfile: k}\ncontroller_options:\n"
            "  runtime_env: {env_vars: {RAY_SERVE_ENABLE_HA_PROXY: '1'}}\napplications:",
            "would serve plain HTTP",
        ),
    ],
)
def test_a_mistake_is_named_with_its_fix(check, old, new, words):
    result = check(CONFIG.replace(old, new))
    assert result.startswith("FAILED")
    assert words in result


@pytest.mark.parametrize(
    ("resources", "engine", "engine_args", "words"),
    [
        ({"gpus": 2}, "vllm", {}, "set engine_args.tensor_parallel_size to 2"),
        ({"gpus": 0}, "vllm", {"tensor_parallel_size": 2}, "vLLM would need 2"),
        ({"gpus": 1}, "vllm", {"data_parallel_size": 2}, "data_parallel_size is 2"),
        ({"gpus": 0.3}, "vllm", {"gpu_memory_utilization": 0.9}, "reserves only 0.3"),
        ({"gpus": 1}, "transformers", {"device": "cuda:1"}, "sees only the 1"),
        ({"gpus": 1}, "transformers", {"device": "cpu"}, "device is 'cpu'"),
        ({"accelerator_type": "L4"}, "transformers", {}, "reserves no GPU"),
        ({"gpus": 1}, "tgi", {}, "on another server"),
    ],
)
def test_gpu_counts_that_contradict_each_other_are_named(
    beamsplit, tmp_path, resources, engine, engine_args, words
):
    model = {"name": "m", "source": "org/model", "engine": engine}
    model |= {"resources": resources, "engine_args": engine_args}
    result = beamsplit("check", "--config", write_config(tmp_path, {"models": [model]}))
    assert result.startswith("FAILED")
    assert words in result


@pytest.mark.parametrize("engine", ["vllm", "transformers"])
def test_the_context_may_be_auto(beamsplit, engine):
    flags = ["--model", tiny_checkpoint("text"), "--engine", engine, "--max-model-len", "auto"]
    assert "in all" in beamsplit("check", *flags)


@pytest.mark.parametrize(("path", "gpus"), [("serve_config.yaml", 3), ("examples/one_gpu.yaml", 1)])
def test_the_shipped_configs_are_sound(path, gpus):
    config = parse_config(read_yaml(ROOT / path))
    with mock.patch("beamsplit.hub.snapshot_download", side_effect=OSError):
        assert sum_needs(plan(config), "gpus") == pytest.approx(gpus)
    assert [*config.find_traps(), *find_mistakes(config.settings)] == []


def test_the_family_comes_from_config_json_and_never_from_the_name():
    kinds = {"llava": "text", "text": "qwen2.5-vl", "qwen2-vl": "llava-next"}
    models = [{"name": name, "source": str(tiny_checkpoint(kind))} for name, kind in kinds.items()]
    _, _, bound = build({"models": models})._bound_deployment.init_args
    classes = {name: app._bound_deployment.func_or_class.__name__ for name, app in bound.items()}
    assert classes == {"llava": "TextModel", "text": "Qwen2VLModel", "qwen2-vl": "LlavaModel"}


def test_model_says_which_engine_it_took(beamsplit):
    with mock.patch("torch.cuda.device_count", return_value=0):
        printed = beamsplit("check", "--model", tiny_checkpoint("text"))
    assert "Using the transformers engine: no GPU was found." in printed


def test_serve_fails_at_once_when_the_port_is_taken(beamsplit):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"127.0.0.1:{port}: Address already in use" in beamsplit("serve", "--port", port)


def test_check_shows_what_it_learns_from_a_models_template(beamsplit, tmp_path):
    source = save_byte_model(tmp_path, real_templates()["qwen3_6"])
    models = [{"name": "here", "source": source}, {"name": "away", "source": "org/model"}]
    printed = beamsplit("check", "--config", write_config(tmp_path, {"models": models}))
    assert "here: tool format learnt, from its chat template" in printed
    assert "<function=NAME>\\n<parameter=KEY>" in printed
    assert "<think>…</think>" in printed
    assert "away: run `beamsplit download`" in printed


def test_serve_refuses_to_listen_beyond_loopback_with_no_key(beamsplit, monkeypatch):
    monkeypatch.delenv("BEAMSPLIT_API_KEYS", raising=False)
    flags = ["serve", "--host", "0.0.0.0", "--port", free_port()]
    with mock.patch("graphs.local.run_cluster", side_effect=SystemExit("starting Ray")):
        assert re.search("FAILED .* no API key.*--allow-anonymous", beamsplit(*flags))
        assert beamsplit(*flags, "--allow-anonymous") == "FAILED starting Ray"


@pytest.mark.parametrize(
    "url", ["redis://:hunter2@db", "rediss://me:hunter2@db/1", "redis://db?password=hunter2"]
)
def test_a_password_in_the_stores_url_is_refused_and_not_repeated(check, url):
    said = check(CONFIG.replace("      models:", f"      store: {{url: '{url}'}}\n      models:"))
    assert re.search("FAILED .*store.url.*BEAMSPLIT_STORE_PASSWORD", said)
    assert "hunter2" not in said


def test_client_certificates_that_serve_would_not_check_are_refused(check):
    tls = "http_options: {ssl_certfile: c, ssl_keyfile: k, ssl_ca_certs: ca}\n"
    assert "ssl_ca_certs: Serve never asks a client" in check(tls + CONFIG)
