"""One graph, started with the real `beamsplit serve`, for every test in this folder."""

import pytest

from tests.scripted import scripted_model
from tests.servers import KEY, beamsplit_serve, write_config
from tests.support.collector import collecting
from tests.support.downloads import SMOLLM, SMOLVLM, downloaded
from tests.tiny import tiny_checkpoint

NO_CPU = {"resources": {"cpus": 0}}
# Only a request whose caller asks for it is traced.
TRACING = {
    "RAY_SERVE_TRACING_EXPORTER_IMPORT_PATH": "deployments.tracing:otlp",
    "RAY_SERVE_TRACING_SAMPLING_RATIO": "0",
}


def on_transformers(name, source, **engine_args):
    model = {"name": name, "source": str(source), "engine": "transformers", **NO_CPU}
    return {**model, "engine_args": {"threads": 1, **engine_args}}


@pytest.fixture(scope="session")
def running(tmp_path_factory):
    """Holds one file for each reply that the scripted engine has in progress."""
    return tmp_path_factory.mktemp("running")


@pytest.fixture(scope="session")
def collector():
    with collecting() as collector:
        yield collector


@pytest.fixture(scope="session")
def endpoint(tmp_path_factory, running, collector):
    one_tile = {"do_image_splitting": False, "size": {"longest_edge": 512}}
    models = [
        on_transformers("text", downloaded(SMOLLM)),
        on_transformers("vision", downloaded(SMOLVLM), mm_processor_kwargs=one_tile),
        on_transformers("qwen2-vl", tiny_checkpoint("qwen2-vl")),
        on_transformers("llava", tiny_checkpoint("llava-next")),
        scripted_model(engine_args={"delay_s": 0.01, "running": str(running), "max_num_seqs": 32}),
    ]
    args = {"models": models, "ingress": NO_CPU, "media": NO_CPU}
    config = write_config(tmp_path_factory.mktemp("graph"), args)
    with beamsplit_serve(
        "--config", config, BEAMSPLIT_API_KEYS=KEY, **TRACING, **collector.variables
    ) as server:
        yield server
        assert server.process.interrupt() == [], "Ctrl-C left processes behind"
