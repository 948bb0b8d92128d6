"""The configured models: which one a request means, and each one's tokenizer and template."""

import asyncio
import logging
import time
from dataclasses import dataclass, replace
from typing import Literal, cast

from beamsplit.capabilities import EngineSpec, Task
from beamsplit.checkpoint import Checkpoint
from beamsplit.errors import ApiError, InvalidRequest, NotFound, Unavailable, quoted
from beamsplit.generation import MediaKind, MediaPart
from beamsplit.pipeline.retrieval.model import PoolingModel
from beamsplit.prompts.prompter import Prompter
from beamsplit.settings import ModelSettings, Settings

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


@dataclass(frozen=True)
class Model:
    name: str
    checkpoint: Checkpoint
    prompter: Prompter
    engine: EngineSpec
    adapter: str | None = None
    """Set, to `name`, if this is one of the checkpoint's LoRA adapters."""

    @classmethod
    def load(cls, settings: ModelSettings, checkpoint: Checkpoint | None = None) -> "Model":
        checkpoint = checkpoint or Checkpoint(settings)
        # Read now what would otherwise block the event loop on first use.
        _ = checkpoint.max_model_len, checkpoint.vocab_size, checkpoint.generation_config
        return cls(settings.name, checkpoint, Prompter(checkpoint), settings.spec)

    @property
    def deployment(self) -> str:
        """The name that the backend knows: its own or, for an adapter, its base's."""
        return self.checkpoint.settings.name

    @property
    def media_limits(self) -> dict[MediaKind, int]:
        """How many of each kind one request may hold."""
        family, budget = self.checkpoint.family, self.checkpoint.settings.media
        return {
            "image": budget.max_images if family.images else 0,
            "video": budget.max_videos if family.video else 0,
        }

    def refusal(self, parts: list[MediaPart]) -> InvalidRequest | None:
        """Why this model cannot take these images and clips, if it cannot."""
        for kind, limit in self.media_limits.items():
            sent = [part for part in parts if part.kind == kind]
            if len(sent) > limit:
                param = sent[limit].param
                takes = f"at most {limit} {kind}s, got {len(sent)}" if limit else f"no {kind}s"
                return InvalidRequest(f"{param}: model {self.name!r} takes {takes}.", param)
        return None


AnyModel = Model | PoolingModel


class Catalogue:
    def __init__(self, settings: Settings) -> None:
        self.settings = {model.name: model for model in settings.models}
        self.adapters = {a.name: a for model in settings.models for a in model.adapters}
        self.bases = {a.name: model.name for model in settings.models for a in model.adapters}
        """The model of each adapter."""
        self.created = int(time.time())
        # A later entry wins, so a name beats another model's source.
        self._names = {model.source: model.name for model in reversed(settings.models)}
        self._names |= {key: m.name for m in settings.models for key in (m.name, *m.aliases)}
        self._names |= {name: name for name in self.adapters}
        # Beside adapters, an unknown name is probably one of theirs misspelt.
        only = settings.models[0].name if len(settings.models) == 1 and not self.bases else None
        self._fallback = settings.fallback_model or only
        self.fitted_lengths: dict[str, int] = {}
        """The contexts that engines have reported, by model."""
        self._loads: dict[str, tuple[float, asyncio.Task[AnyModel | Unavailable]]] = {}

    async def warm(self) -> None:
        """Try to load every model's files. A failure is that model's alone, and is tried again."""
        await asyncio.gather(*(self._loaded(name, WARM_WAIT_S) for name in self.settings))

    def name_of(self, requested: str) -> str:
        if name := self._names.get(requested, self._fallback):
            return name
        raise self._not_found(requested)

    async def pick(self, requested: str, parts: list[MediaPart]) -> Model:
        """The named model or, for `auto`, the first that can take the request's content."""
        return cast(Model, await self._pick(requested, "generate", parts))

    async def pick_pooling(
        self, requested: str, task: Literal["embed", "rerank"], parts: list[MediaPart]
    ) -> PoolingModel:
        return cast(PoolingModel, await self._pick(requested, task, parts))

    def max_model_len(self, model: AnyModel) -> int:
        whole = model.checkpoint.max_model_len
        return min(whole, self.fitted_lengths.get(model.checkpoint.settings.name, whole))

    async def peek(self, name: str) -> AnyModel | Unavailable:
        """For routes that describe the server, which should not wait for a load."""
        return await self._loaded(name, wait_s=1)

    async def fault(self, name: str) -> Unavailable | None:
        model = await self.peek(name)
        return model if isinstance(model, Unavailable) else None

    async def _pick(self, requested: str, task: Task, parts: list[MediaPart]) -> AnyModel:
        names = self.settings if requested == "auto" else [self.name_of(requested)]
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

    def _not_found(self, requested: str) -> NotFound:
        return NotFound(
            f"The model {quoted(requested)} does not exist. "
            f"Use one of: {', '.join([*self.settings, *self.adapters])}, or auto.",
            "model",
            "model_not_found",
        )

    def _wrong_task(self, requested: str, task: Task) -> InvalidRequest:
        if requested != "auto" and requested not in self._names and len(self.settings) > 1:
            # The fallback model stands in only for models of its own task.
            return self._not_found(requested)
        loaded = (load.result() for _, load in self._loads.values() if load.done())
        tasks = {m.name: m.checkpoint.task for m in loaded if not isinstance(m, Unavailable)}
        name = next(iter(self.settings)) if requested == "auto" else self.name_of(requested)
        does, route = PURPOSES[tasks[self.bases.get(name, name)]]
        able = ", ".join(other for other, own in tasks.items() if own == task)
        others = (
            f"For this route, use one of: {able}."
            if able
            else f"No model here {PURPOSES[task][0]}."
        )
        return InvalidRequest(
            f"Model {name!r} {does}; ask it at {route}. {others}", "model", "wrong_task"
        )

    async def _loaded(self, name: str, wait_s: float = LOAD_WAIT_S) -> AnyModel | Unavailable:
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

    async def _load(self, name: str) -> AnyModel | Unavailable:
        try:
            return await asyncio.to_thread(_read_files, self.settings[name])
        except Exception as error:
            logger.warning("Model %r cannot be loaded: %s", name, error)
            return Unavailable(f"Model {name!r} cannot be loaded: {error}", "model", "model_failed")


def _read_files(settings: ModelSettings) -> AnyModel:
    checkpoint = Checkpoint(settings)
    if checkpoint.task == "generate":
        return Model.load(settings, checkpoint)
    return PoolingModel.load(checkpoint)
