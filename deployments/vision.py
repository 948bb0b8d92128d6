"""The deployments for models that also read images. A replica holds the pixels of past turns."""

from beamsplit.generation import Generation
from beamsplit.settings import ModelSettings
from deployments.text import TextModel
from deployments.transport.pixels import HeldPixels


class VisionModel(TextModel):
    capacity = 32

    async def __init__(self, model: ModelSettings) -> None:  # type: ignore[misc]
        self._pixels = HeldPixels(model.media.cache_bytes)
        await super().__init__(model)

    def _complete(self, generation: Generation) -> Generation:
        return self._pixels.complete(generation)


class Qwen2VLModel(VisionModel):
    """Qwen2-VL and Qwen2.5-VL."""

    # A photo takes about 1,200 tokens, but these models keep few key-value heads.
    capacity = 64


class LlavaModel(VisionModel):
    """LLaVA-1.5, NeXT and OneVision."""

    # A NeXT photo takes up to 2,928 tokens, so a 24 GB GPU's cache holds few.
    capacity = 16
