"""Keeps released names importable from the paths that they had. New code uses the new paths."""

import importlib
import inspect
import pkgutil
import sys
from collections.abc import Callable, Sequence
from functools import partial, wraps
from importlib.abc import Loader
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType, SimpleNamespace
from typing import Any

# An old module, and where its names are now: the modules to search, and "old=module:new" for each
# name that was renamed.
MOVED: dict[str, list[str]] = {
    # engines
    "beamsplit.engines.protocol": ["beamsplit.capabilities"],
    "beamsplit.settings": [
        "beamsplit.settings.section",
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
    "beamsplit.engines.transformers": [
        "beamsplit.engines.transformers.engine",
        "beamsplit.engines.transformers.sequence",
    ],
    "beamsplit.engines.vllm": ["beamsplit.engines.vllm.engine", "beamsplit.engines.vllm.base"],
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
    "beamsplit.prompts.parser": [
        "beamsplit.prompts.parsing.parser",
        "beamsplit.prompts.grammar.patterns",
    ],
    "beamsplit.prompts.patterns": ["beamsplit.prompts.grammar.patterns"],
    "beamsplit.prompts.scanners": ["beamsplit.prompts.parsing.scanners"],
    "beamsplit.prompts.schemas": [
        "beamsplit.prompts.grammar.schemas",
        "beamsplit.prompts.grammar.rewriting.references",
        "beamsplit.prompts.grammar.rewriting.keywords",
    ],
    "beamsplit.prompts.turns": [
        "merged=beamsplit.prompts.turns:combined",
        "Glue=beamsplit.prompts.turns:Added",
    ],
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
    "beamsplit.api.auth": ["beamsplit.api.http.keys"],
    "beamsplit.api.backend": ["beamsplit.pipeline.backend"],
    "beamsplit.api.body": [
        "beamsplit.api.http.body",
        "LONG_BODY=beamsplit.moved:UNUSED.LONG_BODY",
        "FEW_VALUES=beamsplit.moved:UNUSED.FEW_VALUES",
    ],
    "beamsplit.api.catalogue": ["beamsplit.pipeline.catalogue"],
    "beamsplit.api.chat": ["beamsplit.api.openai.chat.routes"],
    "beamsplit.api.chat_reply": ["beamsplit.api.openai.chat.writer"],
    "beamsplit.api.chat_request": [
        "beamsplit.api.openai.chat.request",
        "beamsplit.api.openai.formats",
    ],
    "beamsplit.api.completions": ["beamsplit.api.openai.completions"],
    "beamsplit.api.exchange": ["beamsplit.api.http.exchange"],
    "beamsplit.api.failover": ["beamsplit.pipeline.failover"],
    "beamsplit.api.faults": ["beamsplit.api.http.errors"],
    "beamsplit.api.gateway": [
        "beamsplit.pipeline.gateway",
        "beamsplit.pipeline.inputs",
        "beamsplit.pipeline.preparation.room",
        "beamsplit.api.http.exchange",
    ],
    "beamsplit.api.messages": ["beamsplit.api.openai.chat.messages", "beamsplit.api.openai.parts"],
    "beamsplit.api.models": ["beamsplit.api.openai.models"],
    "beamsplit.api.pages": [
        "beamsplit.api.web.pages",
        "STYLE=beamsplit.api.web.pages:PLAYGROUND.style",
        "SCRIPT=beamsplit.api.web.pages:PLAYGROUND.script",
        "PAGE=beamsplit.api.web.pages:PLAYGROUND.page",
        "POLICY=beamsplit.api.web.pages:PLAYGROUND.policy",
    ],
    "beamsplit.api.reply": ["beamsplit.pipeline.reply"],
    "beamsplit.api.responses": ["beamsplit.api.openai.responses.routes"],
    "beamsplit.api.responses_input": [
        "beamsplit.api.openai.responses.input",
        "CallItem=beamsplit.api.openai.responses.input:FunctionCallItem",
        "CallOutputItem=beamsplit.api.openai.responses.input:FunctionCallOutputItem",
    ],
    "beamsplit.api.responses_output": [
        "beamsplit.api.openai.responses.output",
        "CallItem=beamsplit.api.openai.responses.output:OutputCall",
        "MessageItem=beamsplit.api.openai.responses.output:OutputMessage",
        "ReasoningItem=beamsplit.api.openai.responses.output:OutputReasoning",
        "TextItem=beamsplit.api.openai.responses.output:OutputText",
    ],
    "beamsplit.api.responses_reply": ["beamsplit.api.openai.responses.writer"],
    "beamsplit.api.responses_request": [
        "beamsplit.api.openai.responses.request",
        "beamsplit.api.openai.responses.tools",
        "Hostable=beamsplit.api.openai.responses.tools:ToolType",
    ],
    "beamsplit.api.sampling": ["beamsplit.pipeline.sampling"],
    "beamsplit.api.shapes": ["beamsplit.api.openai.shapes", "beamsplit.api.http.answers"],
    "beamsplit.api.sse": ["beamsplit.api.http.sse", "beamsplit.api.openai.chunks"],
    "beamsplit.api.token_text": ["beamsplit.api.openai.logprobs"],
    "beamsplit.api.tools": ["beamsplit.api.openai.tools"],
    "beamsplit.api.turnstile": [
        "TurnstileMiddleware=beamsplit.api.http.admission:AdmissionMiddleware"
    ],
    "beamsplit.api.wire": ["beamsplit.api.openai.wire"],
    "beamsplit.generation": ["merged=beamsplit.generation:merge_deltas"],
    # deployments and graphs
    "deployments.model": [
        "deployments.startup",
        "Message=deployments.model:ReplicaMessage",
        "ACTOR_MESSAGES_PER_S=beamsplit.moved:UNUSED.ACTOR_MESSAGES_PER_S",
    ],
    "deployments.remote": ["deployments.transport.handles"],
    "deployments.router": ["deployments.transport.router"],
    "deployments.status": ["deployments.monitoring.states", "deployments.monitoring.placement"],
    "deployments.wakeups": ["deployments.transport.grpc_internals"],
}

# Released constants that no longer tune anything.
UNUSED = SimpleNamespace(LONG_BODY=256 * 1024, FEW_VALUES=2000, ACTOR_MESSAGES_PER_S=300)

# A module, and each argument of its classes' methods that was renamed: {new: old}.
RENAMED_ARGUMENTS = {
    "beamsplit.legacy.namo_geometry": {"bounds": "wish"},
    "beamsplit.media.service": {"image_count": "siblings"},
    "beamsplit.media.sizing.geometry": {"bounds": "wish"},
    "beamsplit.media.sizing.probe": {"bounds": "wish"},
    "beamsplit.media.sizing.sizer": {"image_count": "siblings"},
    "beamsplit.pipeline.backend": {"image_count": "siblings"},
    "deployments.media": {"image_count": "siblings"},
    "deployments.transport.handles": {"image_count": "siblings"},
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

    @wraps(method)
    async def call_async(*args: Any, **kwargs: Any) -> Any:
        return await call(*args, **kwargs)

    # Serve runs a method that is not a coroutine function in a thread.
    wrapper = call_async if inspect.iscoroutinefunction(method) else call
    released = [p.replace(name=old_names.get(n, n)) for n, p in signature.parameters.items()]
    vars(wrapper)["__signature__"] = signature.replace(parameters=released)
    return wrapper


def _keep_old_arguments(module: ModuleType) -> None:
    for _, owner in inspect.getmembers(module, inspect.isclass):
        if owner.__module__ == module.__name__:
            for name, method in list(vars(owner).items()):
                if inspect.isfunction(method):
                    renamed = RENAMED_ARGUMENTS[module.__name__]
                    setattr(owner, name, _with_old_arguments(method, renamed))


def _public_names(old_module: str) -> list[str]:
    names = list(vars(sys.modules[old_module]))
    for place in MOVED[old_module]:
        old_name, is_renamed, _ = place.partition("=")
        names += [old_name] if is_renamed else vars(importlib.import_module(place))
    return [name for name in names if not name.startswith("_")]


def _find_name(old_module: str, name: str) -> Any:
    if name == "__all__":  # `from old_module import *` asks for this.
        return _public_names(old_module)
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
            vars(module).pop("__all__", None)  # It would lack the moved names.
            vars(module)["__getattr__"] = partial(_find_name, module.__name__)
        if module.__name__ in RENAMED_ARGUMENTS:
            _keep_old_arguments(module)


def keep_old_paths() -> None:
    sys.meta_path.insert(0, _OldPaths())
