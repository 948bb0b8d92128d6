"""Launching TGI, through the real Docker SDK and a fake daemon."""

import pytest

from beamsplit.engines.tgi import container as tgi_container
from beamsplit.engines.tgi.container import run_tgi
from beamsplit.errors import ConfigError
from beamsplit.settings import ModelSettings, parse_settings
from tests.servers import eventually
from tests.support.downloads import SMOLLM
from tests.support.fake_docker import ID, fake_docker
from tests.support.fake_tgi import fake_tgi, tgi_model


@pytest.fixture
def tgi(functionary):
    with fake_tgi("2.0.4", source=functionary, healthy=False) as tgi:
        yield tgi


@pytest.fixture(autouse=True)
def docker(monkeypatch, tmp_path, tgi):
    monkeypatch.setattr(tgi_container, "POLL_S", 0.01)
    monkeypatch.setattr(tgi_container, "get_token", lambda: "hf_made_up")
    with fake_docker() as docker:
        for name, value in docker.environment(tmp_path).items():
            monkeypatch.setenv(name, value)
        docker.on_start = lambda: setattr(tgi, "healthy", True)
        yield docker


def launched(tgi, warn=pytest.fail, model=None, **engine_args):
    settings = tgi_model(tgi, **{"launch": True, **engine_args}) | (model or {})
    return run_tgi(ModelSettings(**settings), warn)


def test_a_local_model_is_mounted_alone_read_only_and_served_on_loopback(docker, tgi, monkeypatch):
    monkeypatch.chdir(tgi.source.parent)
    with launched(tgi, model={"source": tgi.source.name}, max_model_len=6000):
        assert docker.removed == []
    (container,) = docker.created
    host, port = container["HostConfig"], tgi.url.rpartition(":")[2]
    assert " ".join(container["Cmd"]) == (
        "--model-id /model --max-total-tokens 6000 --max-input-tokens 5999"
    )
    assert host["PortBindings"] == {"80/tcp": [{"HostIp": "127.0.0.1", "HostPort": port}]}
    assert [(m["Source"], m["ReadOnly"]) for m in host["Mounts"]] == [(str(tgi.source), True)]
    assert host["DeviceRequests"][0]["Capabilities"] == [["gpu"]]
    assert not container.get("Env")
    assert docker.removed == [ID]


def test_a_hub_model_gets_the_cache_and_the_token_and_a_missing_image_is_pulled(
    docker, tgi, tmp_path
):
    docker.has_image = False
    with launched(tgi, model={"source": SMOLLM}, model_cache=str(tmp_path / "data")):
        (container,) = docker.created
    assert ("POST", "/images/create") in docker.calls
    assert container["Cmd"][:2] == ["--model-id", SMOLLM]
    assert container["HostConfig"]["Mounts"][0]["Source"] == str(tmp_path / "data")
    assert "HF_TOKEN=hf_made_up" in container["Env"]


def test_a_healthy_server_is_used_and_left_alone(docker, tgi):
    tgi.healthy = True
    with launched(tgi):
        pass
    assert docker.calls == []


def test_nothing_is_launched_unasked(docker, tgi):
    with pytest.raises(ConfigError, match="pass --launch"), launched(tgi, launch=False):
        pass
    assert docker.calls == []


@pytest.mark.parametrize(
    ("fault", "timeout_s", "message"),
    [
        ({}, 0.05, r"not healthy after 0.05 s(?s:.*)Loading shard"),
        ({"exit_code": 137}, 600, r"exited with status 137(?s:.*)Loading shard"),
        ({"start_error": "could not select device driver"}, 600, "device driver"),
    ],
    ids=["timeout", "crash", "no GPU"],
)
def test_a_failed_start_says_why_and_leaves_no_container(docker, tgi, fault, timeout_s, message):
    vars(docker).update(fault, on_start=lambda: None, log=b"Loading shard 1\n")
    with pytest.raises(ConfigError, match=message), launched(tgi, startup_timeout_s=timeout_s):
        pass
    assert docker.removed == [ID]


def test_a_later_crash_is_reported_and_ctrl_c_removes_the_container(docker, tgi):
    warnings = []
    with pytest.raises(KeyboardInterrupt), launched(tgi, warnings.append):
        docker.exit_code = 1
        eventually(lambda: warnings)
        raise KeyboardInterrupt
    assert "exited with status 1" in warnings[0]
    assert docker.removed == [ID]


@pytest.mark.parametrize(
    ("engine_args", "message"),
    [
        ({"endpoint": "http://tgi.invalid:8080", "launch": True}, "on this machine"),
        ({"endpoint": "127.0.0.1:8080"}, "must be a URL"),
        ({"endpoint": "http://127.0.0.1:port"}, "engine_args.endpoint"),
        ({"end_point": "http://127.0.0.1"}, "did you mean 'endpoint'"),
    ],
)
def test_a_bad_setting_is_named(engine_args, message):
    model = {"name": "text", "source": SMOLLM, "engine": "tgi", "engine_args": engine_args}
    with pytest.raises(ConfigError, match=message):
        parse_settings({"models": [model]})
