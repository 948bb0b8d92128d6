"""Tracing on a cluster, from `tracing_config`, with the image's HAProxy and gRPC transport."""

import pytest

from tests.cluster.nodes import local_cluster
from tests.suites.tracing import TracingContract
from tests.support.collector import collecting
from tests.tiny import tiny_checkpoint


@pytest.fixture(scope="module")
def collector():
    with collecting() as collector:
        yield collector


@pytest.fixture(scope="module")
def endpoint(collector):
    model = {"name": "llava", "source": str(tiny_checkpoint("llava")), "engine": "transformers"}
    with local_cluster([1], **collector.variables) as cluster:
        cluster.config["tracing_config"] = {
            "enabled": True,
            "exporter_import_path": "deployments.tracing:otlp",
            "sampling_ratio": 0,
        }
        cluster.add_model(model | {"resources": {"gpus": 0}}, 1)
        cluster.wait_until_serving()
        yield cluster.endpoint


class TestTracing(TracingContract):
    pass
