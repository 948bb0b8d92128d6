"""An embedding model or a cross-encoder, as the ingress knows it."""

from dataclasses import dataclass

from beamsplit.checkpoint import Checkpoint
from beamsplit.errors import InvalidRequest, Unsuitable
from beamsplit.generation import MediaKind, MediaPart
from beamsplit.prompts.passages import PassageTokenizer

MAX_INPUTS = 2048


@dataclass(frozen=True)
class PoolingModel:
    name: str
    checkpoint: Checkpoint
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

    def refusal(self, parts: list[MediaPart]) -> InvalidRequest | None:
        """Why this model cannot take these images, if it cannot."""
        if len(parts) <= (limit := self.media_limits["image"]):
            return None
        param = parts[limit].param
        takes = f"at most {limit} images, got {len(parts)}" if limit else "no images"
        return Unsuitable(f"{param}: model {self.name!r} takes {takes}.", param)


def _width(checkpoint: Checkpoint) -> int:
    pooling, config = checkpoint.pooling, checkpoint.model_config
    text = config.get_text_config()
    if checkpoint.task == "rerank":
        return 1
    if checkpoint.family.dual_encoder:
        return int(getattr(config, "projection_dim", None) or text.projection_size)
    return pooling.dense[-1].width if pooling.dense else len(pooling.modes) * int(text.hidden_size)
