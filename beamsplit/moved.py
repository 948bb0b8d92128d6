"""Keeps released names importable from the paths that they had. New code uses the new paths."""

import importlib
import pkgutil
import sys
from collections.abc import Sequence
from functools import partial
from importlib.abc import Loader
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

# An old module, and where its names are now: the modules to search, and "old=module:new" for each
# name that was renamed.
MOVED: dict[str, list[str]] = {
    # engines
    "beamsplit.engines.protocol": ["beamsplit.capabilities"],
    "beamsplit.settings": [
        "beamsplit.engines.transformers.spec",
        "beamsplit.engines.tgi.spec",
        "beamsplit.engines.protocol",
    ],
    "beamsplit.legacy.tgi_container": ["beamsplit.engines.tgi.container"],
    "beamsplit.engines.loading": ["beamsplit.engines.transformers.loading"],
    "beamsplit.engines.model_inputs": ["beamsplit.engines.transformers.model_inputs"],
    "beamsplit.engines.sampler": ["beamsplit.engines.transformers.sampler"],
    "beamsplit.engines.tgi": ["beamsplit.engines.tgi.engine"],
    "beamsplit.engines.tgi_request": ["beamsplit.engines.tgi.request"],
    "beamsplit.engines.tgi_server": ["beamsplit.engines.tgi.server"],
    "beamsplit.engines.transformers": ["beamsplit.engines.transformers.engine"],
    "beamsplit.engines.vllm": ["beamsplit.engines.vllm.engine"],
    "beamsplit.engines.vllm_args": ["beamsplit.engines.vllm.arguments"],
    # prompts
    "beamsplit.prompts.constraints": ["beamsplit.prompts.grammar.constraints"],
    "beamsplit.prompts.dialects": ["beamsplit.prompts.tools.dialects"],
    "beamsplit.prompts.events": ["beamsplit.prompts.parsing.events"],
    "beamsplit.prompts.functionary": ["beamsplit.prompts.tools.functionary"],
    "beamsplit.prompts.generic": ["beamsplit.prompts.tools.generic"],
    "beamsplit.prompts.lark": ["beamsplit.prompts.grammar.lark"],
    "beamsplit.prompts.parser": ["beamsplit.prompts.parsing.parser"],
    "beamsplit.prompts.patterns": ["beamsplit.prompts.grammar.patterns"],
    "beamsplit.prompts.scanners": ["beamsplit.prompts.parsing.scanners"],
    "beamsplit.prompts.schemas": ["beamsplit.prompts.grammar.schemas"],
    "beamsplit.prompts.typescript": ["beamsplit.prompts.tools.typescript"],
    # media
    # legacy
    # api
    # deployments and graphs
}


def _find_name(old_module: str, name: str) -> Any:
    places = [] if name.startswith("_") else MOVED[old_module]
    renamed = dict(place.split("=") for place in places if "=" in place)
    if name in renamed:
        return pkgutil.resolve_name(renamed[name])
    # `from package import submodule` asks here first, and must not import the other places.
    folder = getattr(sys.modules[old_module], "__dict__", {}).get("__path__", [])
    if not PathFinder.find_spec(name, folder):
        for module in (importlib.import_module(place) for place in places if "=" not in place):
            if hasattr(module, name):
                return getattr(module, name)
    raise AttributeError(f"module {old_module!r} has no attribute {name!r}")


class _OldPaths(Loader):
    """Loads an old module, or an empty one if its file has gone, and forwards the moved names."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in MOVED:
            return None
        spec = PathFinder.find_spec(name, path) or ModuleSpec(name, None)
        spec.loader_state, spec.loader = spec.loader, self
        return spec

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        if loader := module.__spec__.loader_state:
            module.__loader__ = module.__spec__.loader = loader
            loader.exec_module(module)
        vars(module)["__getattr__"] = partial(_find_name, module.__name__)


def keep_old_paths() -> None:
    sys.meta_path.insert(0, _OldPaths())
