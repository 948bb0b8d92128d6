"""A model as the ingress knows it: its checkpoint's small files, and the media that it takes."""

from dataclasses import dataclass

from beamsplit.capabilities import EngineSpec
from beamsplit.checkpoint import Checkpoint
from beamsplit.errors import InvalidRequest, Unsuitable
from beamsplit.generation import MediaKind, MediaPart
from beamsplit.prompts.passages import PassageTokenizer
from beamsplit.prompts.prompter import Prompter
from beamsplit.settings import ModelSettings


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

    def refusal(self, parts: list[MediaPart]) -> InvalidRequest | None:
        """Why this model cannot take these images and clips, if it cannot."""
        for kind, limit in self.media_limits.items():
            sent = [part for part in parts if part.kind == kind]
            if len(sent) > limit:
                param = sent[limit].param
                takes = f"at most {limit} {kind}s, got {len(sent)}" if limit else f"no {kind}s"
                return Unsuitable(f"{param}: model {self.name!r} takes {takes}.", param)
        return None


@dataclass(frozen=True)
class Model(ServedModel):
    """A model that generates text."""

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
    def media_limits(self) -> dict[MediaKind, int]:
        # Pixels stand in the places of token ids, so an engine that reads text takes none.
        if not self.engine.takes_token_ids:
            return {"image": 0, "video": 0}
        family, budget = self.checkpoint.family, self.checkpoint.settings.media
        return {
            "image": budget.max_images if family.images else 0,
            "video": budget.max_videos if family.video else 0,
        }


@dataclass(frozen=True)
class PoolingModel(ServedModel):
    """An embedding model or a cross-encoder."""

    tokenizer: PassageTokenizer
    width: int
    """How many numbers it makes of one input."""

    @classmethod
    def load(cls, checkpoint: Checkpoint) -> "PoolingModel":
        # Read now what would otherwise block the event loop on first use.
        _ = checkpoint.max_model_len, checkpoint.vocab_size
        name = checkpoint.settings.name
        return cls(name, checkpoint, PassageTokenizer(checkpoint), _width(checkpoint))

    @property
    def media_limits(self) -> dict[MediaKind, int]:
        takes_images = self.checkpoint.family.dual_encoder
        return {"image": self.checkpoint.settings.media.max_images if takes_images else 0}


def load_model(settings: ModelSettings) -> ServedModel:
    checkpoint = Checkpoint(settings)
    if checkpoint.task == "generate":
        return Model.load(settings, checkpoint)
    return PoolingModel.load(checkpoint)


def _width(checkpoint: Checkpoint) -> int:
    pooling, config = checkpoint.pooling, checkpoint.model_config
    text = config.get_text_config()
    if checkpoint.task == "rerank":
        return 1
    if checkpoint.family.dual_encoder:
        return int(getattr(config, "projection_dim", None) or text.projection_size)
    return pooling.dense[-1].width if pooling.dense else len(pooling.modes) * int(text.hidden_size)
