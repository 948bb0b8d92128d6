"""The default graph as a newcomer runs it, but with a key and under a route prefix."""

import pytest
import yaml

from tests.scripted import scripted_model
from tests.servers import KEY, ROOT, Endpoint, beamsplit_serve, write_config
from tests.support.downloads import SMOLVLM, downloaded
from tests.tiny import tiny_checkpoint

PREFIX = "/llm"
SCRIPTED = {
    "delay_s": 0.005,
    "max_num_seqs": 64,
    "mm_processor_kwargs": {"do_image_splitting": False},
}


@pytest.fixture(scope="package")
def endpoint(tmp_path_factory):
    (default,) = yaml.safe_load((ROOT / "graphs" / "default.yaml").read_text())["applications"]
    args = default["args"]
    for model in args["models"]:
        downloaded(model["source"])
        model.setdefault("engine_args", {})["threads"] = 1
    video = {"name": "video", "source": str(tiny_checkpoint("qwen2-vl")), "engine": "transformers"}
    args["models"] += [
        {**video, "resources": {"cpus": 0}, "engine_args": {"threads": 1}},
        scripted_model(source=SMOLVLM, engine_args=SCRIPTED),
    ]
    args["media"]["fetch"] = {"enabled": False}
    # Shorter than an image's prefill, so that every client meets keep-alives.
    args["ingress"]["keep_alive_s"] = 0.2
    config = write_config(tmp_path_factory.mktemp("graph"), args, route_prefix=PREFIX)
    with beamsplit_serve("--config", config, BEAMSPLIT_API_KEYS=KEY) as server:
        yield Endpoint(server.url + PREFIX)


@pytest.fixture(scope="module")
def browser():
    from tests.support.browser import chromium

    with chromium() as started:
        yield started


@pytest.fixture
def client_environment(endpoint):
    """What the examples and the playground's snippets read."""
    return {"BEAMSPLIT_URL": f"{endpoint.url}/v1", "BEAMSPLIT_API_KEY": KEY}
