"""vLLM pins an older llguidance than the other tests have, so the schemas are tried on it too."""

from tests.unit.prompts.grammar.test_custom import *  # noqa: F403
from tests.unit.prompts.grammar.test_schemas import *  # noqa: F403
