"""The configured models: which one a request means, and each one's tokenizer and template."""

import asyncio
import copy
import logging
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, cast

from beamsplit.capabilities import Task
from beamsplit.errors import ApiError, InvalidRequest, Unavailable
from beamsplit.generation import MediaPart
from beamsplit.pipeline.backend import ModelState
from beamsplit.pipeline.models import Model, PoolingModel, ServedModel, load_model
from beamsplit.pipeline.names import Names
from beamsplit.settings import Settings

logger = logging.getLogger(__name__)

LOAD_WAIT_S = 30
WARM_WAIT_S = 120
RELOAD_AFTER_S = 2
# What a model of each task does, and the route to ask it on.
PURPOSES: dict[Task, tuple[str, str]] = {
    "generate": ("generates text", "/v1/chat/completions"),
    "embed": ("makes embeddings", "/v1/embeddings"),
    "rerank": ("reranks documents", "/v1/rerank"),
}


class Catalogue:
    def __init__(self, settings: Settings) -> None:
        self.settings = {model.name: model for model in settings.models}
        self.adapters = {a.name: a for model in settings.models for a in model.adapters}
        self.bases = {a.name: model.name for model in settings.models for a in model.adapters}
        """The model of each adapter."""
        self.created = int(time.time())
        self.names = Names(settings)
        """The models that the caller may see. The fields above hold them all."""
        self._config = settings
        self._views: dict[tuple[str, ...], Catalogue] = {}
        self.fitted_lengths: dict[str, int] = {}
        """The contexts that engines have reported, by model."""
        self._loads: dict[str, tuple[float, asyncio.Task[ServedModel | Unavailable]]] = {}

    async def warm(self) -> None:
        """Try to load every model's files. A failure is that model's alone, and is tried again."""
        await asyncio.gather(*(self._loaded(name, WARM_WAIT_S) for name in self.settings))

    def limited_to(self, listed: Sequence[str] | None) -> "Catalogue":
        """As a team with these models sees it. It shares the loaded models."""
        if listed is None:
            return self
        if (view := self._views.get(key := tuple(listed))) is None:
            view = self._views[key] = copy.copy(self)
            view.names = Names(self._config, listed)
        return view

    def name_of(self, requested: str) -> str:
        return self.names.name_of(requested)

    async def pick(self, requested: str, parts: list[MediaPart]) -> Model:
        """The named model or, for `auto`, the first that can take the request's content."""
        return cast(Model, await self._pick(requested, "generate", parts))

    async def pick_pooling(
        self, requested: str, task: Literal["embed", "rerank"], parts: list[MediaPart]
    ) -> PoolingModel:
        return cast(PoolingModel, await self._pick(requested, task, parts))

    def max_model_len(self, model: ServedModel) -> int:
        whole = model.checkpoint.max_model_len
        return min(whole, self.fitted_lengths.get(model.checkpoint.settings.name, whole))

    async def peek(self, name: str) -> ServedModel | Unavailable:
        """For routes that describe the server, which should not wait for a load."""
        return await self._loaded(name, wait_s=1)

    async def fault(self, name: str) -> Unavailable | None:
        model = await self.peek(name)
        return model if isinstance(model, Unavailable) else None

    async def completed(self, reported: dict[str, ModelState]) -> dict[str, ModelState]:
        """The replicas' states, with what the models' files say and with the adapters."""
        states = dict(reported)
        for name, state in states.items():
            if state.max_model_len:
                self.fitted_lengths[name] = state.max_model_len
            model = await self.peek(name)
            if isinstance(model, Model):
                length, dialect = self.max_model_len(model), model.prompter.summary
                states[name] = replace(state, max_model_len=length, dialect=dialect)
            elif not isinstance(model, Unavailable):
                states[name] = replace(state, max_model_len=self.max_model_len(model))
            elif model.code == "model_failed":
                states[name] = replace(state, state="failed", detail=model.message)
            else:
                phase = state.phase or "loading"
                states[name] = replace(state, state="starting", phase=phase, detail=model.message)
        return states | {
            adapter: states[base].of_adapter(adapter) for adapter, base in self.bases.items()
        }

    async def _pick(self, requested: str, task: Task, parts: list[MediaPart]) -> ServedModel:
        names = self.names.automatic if requested == "auto" else [self.name_of(requested)]
        faults: list[ApiError] = []
        for name in names:
            model = await self._loaded(name)
            if isinstance(model, Unavailable):
                faults.insert(0, Unavailable(*model.args))
            elif model.checkpoint.task != task:
                continue
            elif refusal := model.refusal(parts):
                faults.append(refusal)
            else:
                return model
        if not faults:
            raise self._wrong_task(requested, task)
        raise faults[0] if isinstance(faults[0], Unavailable) else faults[-1]

    def _wrong_task(self, requested: str, task: Task) -> InvalidRequest:
        automatic = self.names.automatic
        if requested == "auto":
            is_unknown = not automatic
        else:
            # The fallback model stands in only for models of its own task.
            is_unknown = requested not in self.names and len(self.settings) > 1
        if is_unknown:
            return self.names.not_found(requested)
        loaded = (load.result() for _, load in self._loads.values() if load.done())
        tasks = {m.name: m.checkpoint.task for m in loaded if not isinstance(m, Unavailable)}
        tasks |= {adapter: tasks[base] for adapter, base in self.bases.items() if base in tasks}
        name = automatic[0] if requested == "auto" else self.name_of(requested)
        does, route = PURPOSES[tasks[name]]
        able = ", ".join(other for other in automatic if tasks.get(other) == task)
        others = (
            f"For this route, use one of: {able}."
            if able
            else f"No model here {PURPOSES[task][0]}."
        )
        return InvalidRequest(
            f"Model {name!r} {does}; ask it at {route}. {others}", "model", "wrong_task"
        )

    async def _loaded(self, name: str, wait_s: float = LOAD_WAIT_S) -> ServedModel | Unavailable:
        if name in self.bases:
            base = await self._loaded(self.bases[name], wait_s)
            return replace(base, name=name, adapter=name) if isinstance(base, Model) else base
        started, load = self._loads.get(name, (0, None))
        failed = load is not None and load.done() and isinstance(load.result(), Unavailable)
        if load is None or (failed and time.monotonic() > started + RELOAD_AFTER_S):
            load = asyncio.create_task(self._load(name))
            self._loads[name] = time.monotonic(), load
        if not load.done():
            await asyncio.wait([load], timeout=wait_s)
        if not load.done():
            return Unavailable(f"Model {name!r} is still loading its tokenizer.", "model")
        return load.result()

    async def _load(self, name: str) -> ServedModel | Unavailable:
        try:
            return await asyncio.to_thread(load_model, self.settings[name])
        except Exception as error:
            logger.warning("Model %r cannot be loaded: %s", name, error)
            return Unavailable(f"Model {name!r} cannot be loaded: {error}", "model", "model_failed")
