"""Keeps released names importable from the paths that they had. New code uses the new paths."""

import importlib
import inspect
import pkgutil
import sys
from collections.abc import Callable, Sequence
from functools import partial, wraps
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
    "beamsplit.engines.vllm_args": [
        "beamsplit.engines.vllm.arguments",
        "beamsplit.engines.vllm.checks",
    ],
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
    "beamsplit.media.addresses": ["beamsplit.media.sources.addresses"],
    "beamsplit.media.cache": ["Flights=beamsplit.media.cache:SingleFlight"],
    "beamsplit.media.colour": ["beamsplit.media.decode.colour"],
    "beamsplit.media.fetch": ["beamsplit.media.sources.fetch"],
    "beamsplit.media.geometry": ["beamsplit.media.sizing.geometry"],
    "beamsplit.media.images": [
        "beamsplit.media.decode.images",
        "admit=beamsplit.media.decode.images:raise_pillow_limit",
    ],
    "beamsplit.media.limits": ["beamsplit.processing"],
    "beamsplit.media.plans": ["Wish=beamsplit.media.plans:Bounds"],
    "beamsplit.media.probe": [
        "beamsplit.media.sizing.probe",
        "Reading=beamsplit.media.sizing.probe:Measurement",
    ],
    "beamsplit.media.sizing": ["beamsplit.media.sizing.sizer"],
    "beamsplit.media.sources": ["beamsplit.media.sources.kinds"],
    "beamsplit.media.video": ["beamsplit.media.decode.video"],
    # legacy
    "beamsplit.families": ["NAMO=beamsplit.legacy.namo:NAMO"],
    "beamsplit.legacy.formats": ["conversion_for=beamsplit.checkpoint:conversion_for"],
    # api
    # deployments and graphs
    "deployments.model": ["deployments.startup"],
}

# A module, and each argument of its classes' methods that was renamed: {new: old}.
RENAMED_ARGUMENTS = {
    "beamsplit.legacy.namo_geometry": {"bounds": "wish"},
    "beamsplit.media.service": {"image_count": "siblings"},
    "beamsplit.media.sizing.geometry": {"bounds": "wish"},
    "beamsplit.media.sizing.probe": {"bounds": "wish"},
    "beamsplit.media.sizing.sizer": {"image_count": "siblings"},
}


def _with_old_arguments(method: Callable[..., Any], old_names: dict[str, str]) -> Any:
    """The method with its released signature. It takes the new names too."""
    signature = inspect.signature(method)
    if not old_names.keys() & signature.parameters.keys():
        return method
    new_names = {old: new for new, old in old_names.items()}

    @wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        return method(*args, **{new_names.get(name, name): kwargs[name] for name in kwargs})

    released = [p.replace(name=old_names.get(n, n)) for n, p in signature.parameters.items()]
    vars(call)["__signature__"] = signature.replace(parameters=released)
    return call


def _keep_old_arguments(module: ModuleType) -> None:
    for _, owner in inspect.getmembers(module, inspect.isclass):
        if owner.__module__ == module.__name__:
            for name, method in list(vars(owner).items()):
                if inspect.isfunction(method):
                    renamed = RENAMED_ARGUMENTS[module.__name__]
                    setattr(owner, name, _with_old_arguments(method, renamed))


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
        if name not in MOVED and name not in RENAMED_ARGUMENTS:
            return None
        spec = PathFinder.find_spec(name, path) or ModuleSpec(name, None)
        spec.loader_state, spec.loader = spec.loader, self
        return spec

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        if loader := module.__spec__.loader_state:
            module.__loader__ = module.__spec__.loader = loader
            loader.exec_module(module)
        if module.__name__ in MOVED:
            vars(module)["__getattr__"] = partial(_find_name, module.__name__)
        if module.__name__ in RENAMED_ARGUMENTS:
            _keep_old_arguments(module)


def keep_old_paths() -> None:
    sys.meta_path.insert(0, _OldPaths())
