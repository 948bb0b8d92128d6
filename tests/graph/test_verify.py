from tests.suites.verify import TEXT_CHECKS, passed_checks


def test_beamsplit_verify_passes_on_real_and_random_weights(endpoint):
    assert passed_checks(endpoint, "--model", "text", "--model", "qwen2-vl") == {
        "text": TEXT_CHECKS,
        "qwen2-vl": [*TEXT_CHECKS, "photo", "clip"],
    }
