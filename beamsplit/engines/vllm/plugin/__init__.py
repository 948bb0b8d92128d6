"""Beamsplit's vLLM plug-in, which is how its changes to grammars reach vLLM's own processes.

Every vLLM in the environment loads it (see pyproject.toml), so it acts only where it is turned on.
"""

import os

NAME = "beamsplit"
SWITCH = "BEAMSPLIT_VLLM_PLUGIN"


def enable() -> None:
    """Applies the plug-in in this process, and in those that vLLM starts from it."""
    os.environ[SWITCH] = "1"
    # If this is set, vLLM loads only the plug-ins that it lists.
    if (allowed := os.environ.get("VLLM_PLUGINS")) is not None:
        os.environ["VLLM_PLUGINS"] = f"{allowed},{NAME}"
    register()


def register() -> None:
    if os.environ.get(SWITCH):
        from beamsplit.engines.vllm.plugin.guidance import patch_guidance

        patch_guidance()
