import pytest

from deployments.cluster.placement import explain_unmet_need

NODES = [
    {"Resources": {"CPU": 16.0, "memory": 2e9}, "Labels": {"zone": "a"}},
    {"Resources": {"CPU": 4.0, "GPU": 1.0, "accelerator_type:L4": 1.0}, "Labels": {"zone": "b"}},
]


@pytest.mark.parametrize(
    ("actor", "need"),
    [
        ({"num_cpus": 2, "num_gpus": 0.5, "accelerator_type": "L4"}, ""),
        ({"num_cpus": 0, "label_selector": {"zone": "!in(a, c)", "disk": "!hdd"}}, ""),
        ({"num_cpus": 0}, ""),
        ({"num_cpus": 1, "num_gpus": 2}, "GPU: 2"),
        ({"num_gpus": 1, "accelerator_type": "H100"}, "accelerator_type:H100"),
        ({"memory": 3_000_000_000}, "memory: 3000000000"),
        ({"label_selector": {"zone": "in(c,d)"}}, "the label zone: in(c,d)"),
        ({"num_cpus": 8, "num_gpus": 1}, "CPU: 8 and GPU: 1 together"),
    ],
)
def test_what_no_node_offers_is_named(actor, need):
    assert (
        explain_unmet_need(actor, NODES).partition(". Add")[0].removeprefix("No node offers ")
        == need
    )
