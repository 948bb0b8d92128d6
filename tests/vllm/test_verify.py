from tests.suites.verify import TEXT_CHECKS, passed_checks


def test_beamsplit_verify_passes_on_the_shipped_graph(endpoint):
    assert passed_checks(endpoint) == {
        "text": TEXT_CHECKS,
        "qwen2-vl": [*TEXT_CHECKS, "photo", "clip"],
        "llava": [*TEXT_CHECKS, "photo"],
    }
