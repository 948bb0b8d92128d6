"""The configured models, each with its tokenizer and template once those have loaded."""

import asyncio
import copy
import logging
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from beamsplit.admission.states import ModelState
from beamsplit.capabilities import Task
from beamsplit.errors import Unavailable
from beamsplit.pipeline.models import Model, ServedModel, load_model
from beamsplit.settings import ModelSettings, Settings

logger = logging.getLogger(__name__)

LOAD_WAIT_S = 30
WARM_WAIT_S = 120
RELOAD_AFTER_S = 2

Pin = Callable[[ModelSettings], ModelSettings]
"""Gives a model's settings with the commits that all its replicas read."""


class Catalogue:
    def __init__(self, settings: Settings, pin_revisions: Pin | None = None) -> None:
        self.config = settings
        self.settings = {model.name: model for model in settings.models}
        self.adapters = {a.name: a for model in settings.models for a in model.adapters}
        self.bases = {a.name: model.name for model in settings.models for a in model.adapters}
        """The model of each adapter."""
        self.tasks: dict[str, Task] = dict.fromkeys(self.bases, "generate")
        """Each model's task, once the config or its files have given it."""
        self.tasks |= {model.name: model.task for model in settings.models if model.task}
        self.created = int(time.time())
        self.fitted_lengths: dict[str, int] = {}
        """The contexts that engines have reported, by model."""
        self._pin_revisions = pin_revisions or (lambda model: model)
        self._loads: dict[str, tuple[float, asyncio.Task[ServedModel | Unavailable]]] = {}

    async def warm(self, names: Iterable[str]) -> None:
        """Tries to load these models' files. One that fails is tried again."""
        await asyncio.gather(*(self.peek(name, WARM_WAIT_S) for name in names))

    async def load(self, name: str) -> ServedModel:
        if isinstance(model := await self.peek(name, LOAD_WAIT_S), Unavailable):
            raise copy.copy(model)
        return model

    async def peek(self, name: str, wait_s: float = 1) -> ServedModel | Unavailable:
        """Gives the model, or why it cannot be had. By default it waits only briefly."""
        if name in self.bases:
            base = await self.peek(self.bases[name], wait_s)
            if not isinstance(base, Model):
                return base
            # The checkpoint's copy of the settings names the commit.
            (adapter,) = (each for each in base.checkpoint.settings.adapters if each.name == name)
            return replace(base, name=name, adapter=adapter)
        started, load = self._loads.get(name, (0, None))
        failed = load is not None and load.done() and isinstance(load.result(), Unavailable)
        if load is None or (failed and time.monotonic() > started + RELOAD_AFTER_S):
            load = asyncio.create_task(asyncio.to_thread(self._read, name))
            self._loads[name] = time.monotonic(), load
        if not load.done():
            await asyncio.wait([load], timeout=wait_s)
        if not load.done():
            return Unavailable("is still loading its tokenizer.", "model").about(name)
        return load.result()

    def max_model_len(self, model: ServedModel) -> int:
        whole = model.checkpoint.max_model_len
        return min(whole, self.fitted_lengths.get(model.deployment, whole))

    def learn_contexts(self, states: Mapping[str, ModelState]) -> None:
        """Notes the contexts that engines have fitted to their memory."""
        self.fitted_lengths |= {n: s.max_model_len for n, s in states.items() if s.max_model_len}

    async def add_file_states(
        self, reported: dict[str, ModelState], wait_s: float
    ) -> dict[str, ModelState]:
        """Completes the replicas' states with what the models' files say, and with the adapters."""
        self.learn_contexts(states := dict(reported))
        for name, state in states.items():
            model = await self.peek(name, wait_s)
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

    def _read(self, name: str) -> ServedModel | Unavailable:
        try:
            model = load_model(self._pin_revisions(self.settings[name]))
        except Exception as error:
            logger.warning("Model %r cannot be loaded: %s", name, error)
            return Unavailable("cannot be loaded:", "model", "model_failed").about(name, str(error))
        self.tasks[name] = model.checkpoint.task
        return model
