import json
import os
import sys
from pathlib import Path

import jsonschema
import pytest
from hypothesis import settings

from tests.support.downloads import SMOLLM, SMOLVLM, SMOLVLM2, downloaded, go_offline

pytest.register_assert_rewrite("tests.suites", "tests.support.oracle", "tests.support.direct")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure():
    downloaded(SMOLLM)
    downloaded(SMOLVLM)
    downloaded(SMOLVLM2, weights=False)
    go_offline()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Keeps the logs of any cluster under a test that fails."""
    report = yield
    if report.failed and (nodes := sys.modules.get("tests.cluster.nodes")):
        for cluster in nodes.running_clusters:
            report.sections.append(("The cluster's logs", cluster.keep_logs(item.name)))
    return report


@pytest.fixture(scope="session")
def public_data():
    """The folder of public test data, which the repository does not hold."""
    folder = os.environ.get("BEAMSPLIT_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("set BEAMSPLIT_TEST_DATA to the folder of public test data")
    return Path(folder)


@pytest.fixture(scope="session")
def conforms(public_data):
    """Asserts that a value fits one of the schemas in OpenAI's own API description."""
    spec = json.loads((public_data / "specs" / "openai-openapi.json").read_text())
    components = _with_nulls(spec["components"])

    def check(value, name):
        schema = {"$ref": f"#/components/schemas/{name}", "components": components}
        jsonschema.Draft202012Validator(schema).validate(value)

    return check


def _with_nulls(node):
    """The description still uses OpenAPI 3.0's `nullable`, which JSON Schema does not know."""
    if isinstance(node, list):
        return [_with_nulls(item) for item in node]
    if not isinstance(node, dict):
        return node
    plain = {key: _with_nulls(value) for key, value in node.items()}
    return {"anyOf": [plain, {"type": "null"}]} if node.get("nullable") is True else plain
