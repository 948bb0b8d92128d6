"""A model as the ingress knows it: its checkpoint's small files, and the media that it takes."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from beamsplit.capabilities import EngineSpec
from beamsplit.checkpoint import Checkpoint
from beamsplit.errors import InvalidRequest, Unsuitable
from beamsplit.generation import MediaKind, MediaPart
from beamsplit.prompts.passage_template import PassageTemplate, find_template
from beamsplit.prompts.passages import PassageTokenizer
from beamsplit.prompts.prompter import Prompter
from beamsplit.prompts.template import read_template_sources
from beamsplit.settings import AdapterSettings, ModelSettings

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ServedModel:
    name: str
    checkpoint: Checkpoint

    @property
    def deployment(self) -> str:
        """The name that the backend knows: its own or, for an adapter, its base's."""
        return self.checkpoint.settings.name

    @property
    def media_limits(self) -> dict[MediaKind, int]:
        """How many of each kind one request may hold."""
        raise NotImplementedError

    def name_ignored(self) -> Iterator[str]:
        """Gives a sentence for each thing that the model's files or settings ask for and do not
        get."""
        return self.checkpoint.name_ignored()

    def refusal(self, parts: Sequence[MediaPart]) -> InvalidRequest | None:
        """Returns the error that says why this model cannot take these images and clips, or
        None."""
        for kind, limit in self.media_limits.items():
            sent = [part for part in parts if part.kind == kind]
            if len(sent) > limit:
                param = sent[limit].param
                takes = f"at most {limit} {kind}s, got {len(sent)}" if limit else f"no {kind}s"
                return Unsuitable(f"{param}: model {self.name!r} takes {takes}.", param)
        return None

    def find_early_refusal(self, parts: Sequence[MediaPart]) -> InvalidRequest | None:
        """Returns an error if this model cannot take these parts even with older images thinned
        out."""
        if self.checkpoint.task == "generate":
            images = [part for part in parts if part.kind == "image"]
            parts = [*images[:1], *(part for part in parts if part.kind != "image")]
        return self.refusal(parts)


@dataclass(frozen=True)
class Model(ServedModel):
    """A model that generates text."""

    prompter: Prompter
    engine: EngineSpec
    adapter: AdapterSettings | None = None
    """Set if this is one of the checkpoint's LoRA adapters."""

    @classmethod
    def load(cls, settings: ModelSettings, checkpoint: Checkpoint) -> "Model":
        # Read now what would otherwise block the event loop on first use.
        _ = checkpoint.max_model_len, checkpoint.vocab_size, checkpoint.defaults
        return cls(settings.name, checkpoint, Prompter(checkpoint), settings.spec)

    def name_ignored(self) -> Iterator[str]:
        yield from super().name_ignored()
        sources, effort = (
            read_template_sources(self.checkpoint).values(),
            self.prompter.learnt.effort,
        )
        for name, value in self.checkpoint.settings.chat_template_kwargs.items():
            names = effort.translate({name: value})
            if not any(each in source for each in names for source in sources):
                yield f"chat_template_kwargs.{name} is ignored: the chat template never reads it"

    @property
    def media_limits(self) -> dict[MediaKind, int]:
        # Pixels replace token ids, so an engine that reads text takes none.
        if not self.engine.takes_token_ids:
            return {"image": 0, "video": 0}
        family, budget = self.checkpoint.family, self.checkpoint.settings.media
        return {
            "image": budget.max_images if family.images else 0,
            "video": budget.max_videos if family.video else 0,
        }


@dataclass(frozen=True)
class PoolingModel(ServedModel):
    """An embedding model or a reranker."""

    tokenizer: PassageTokenizer | PassageTemplate
    width: int
    """How many numbers it makes of one input."""

    @classmethod
    def load(cls, checkpoint: Checkpoint) -> "PoolingModel":
        # Read now what would otherwise block the event loop on first use.
        _ = checkpoint.max_model_len, checkpoint.vocab_size
        if checkpoint.pooling.answers:
            _ = checkpoint.answer_ids
        tokenizer = find_template(checkpoint) or PassageTokenizer(checkpoint)
        return cls(checkpoint.settings.name, checkpoint, tokenizer, _read_width(checkpoint))

    def name_ignored(self) -> Iterator[str]:
        yield from super().name_ignored()
        settings, pooling = self.checkpoint.settings, self.checkpoint.pooling
        if not isinstance(self.tokenizer, PassageTemplate):
            if settings.chat_template or settings.chat_template_kwargs:
                yield "`chat_template` and its kwargs are ignored: the model uses no template"
        elif any(pooling.prompts.values()) and not self.tokenizer.takes_prompt:
            yield "its prompts are ignored: its chat template leaves out a system message"

    @property
    def media_limits(self) -> dict[MediaKind, int]:
        takes_images = self.checkpoint.family.dual_encoder
        return {"image": self.checkpoint.settings.media.max_images if takes_images else 0}


def load_model(settings: ModelSettings) -> ServedModel:
    checkpoint = Checkpoint(settings)
    generates = checkpoint.task == "generate"
    model = Model.load(settings, checkpoint) if generates else PoolingModel.load(checkpoint)
    for note in model.name_ignored():
        logger.warning("Model %r: %s", settings.name, note)
    return model


def _read_width(checkpoint: Checkpoint) -> int:
    pooling, config = checkpoint.pooling, checkpoint.model_config
    text = config.get_text_config()
    if checkpoint.task == "rerank":
        return 1
    if checkpoint.family.dual_encoder:
        return int(getattr(config, "projection_dim", None) or text.projection_size)
    return (
        pooling.layers[-1].width if pooling.layers else len(pooling.modes) * int(text.hidden_size)
    )
