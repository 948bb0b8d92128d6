"""What the bodies of embeddings and rerank share."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field
from pydantic_core import PydanticCustomError

from beamsplit.api.openai.wire import Options, Unsupported, refuse
from beamsplit.pipeline.retrieval.request import Truncation
from beamsplit.settings.sampling import Count

MAX_INPUTS = 2048


def _check_count(value: Any) -> Any:
    """Counts the inputs before pydantic reads them all. A list of numbers is one input."""
    if isinstance(value, list) and len(value) > MAX_INPUTS and not isinstance(value[0], int):
        problem = f"it lists {len(value):,} inputs, and the limit is {MAX_INPUTS:,}"
        raise PydanticCustomError("too_long", problem)
    return value


FEW_ENOUGH = BeforeValidator(_check_count)
NO_PADDING = "an input is padded only as its checkpoint asks"
NO_TEMPLATE = "the server's config sets the template"
NO_MEDIA_OPTIONS = "an image is sized as its checkpoint asks"


class PoolingBody(Options):
    model: str = Field(default="auto", description="A name, an alias, a source, or `auto`.")
    truncate: bool | Literal["END", "START", "NONE"] | None = Field(
        default=None,
        validation_alias=AliasChoices("truncate", "truncation"),
        description="Cut an input that is too long. Default: the model's `truncate`.",
    )
    truncate_prompt_tokens: Literal[-1] | Annotated[Count, Field(strict=True)] | None = Field(
        default=None, description="Cut each input to this many tokens. -1 is the model's limit."
    )
    truncation_side: Literal["left", "right"] | None = Field(
        default=None, description="The end that is cut off. Default: the tokenizer's."
    )
    prompt_name: str | None = Field(default=None, description="One of the checkpoint's prompts.")
    chat_template_kwargs: dict[str, Any] = {}

    padding: Annotated[Unsupported, refuse(NO_PADDING)] = None
    chat_template: Annotated[Unsupported, refuse(NO_TEMPLATE)] = None
    mm_processor_kwargs: Annotated[Unsupported, refuse(NO_MEDIA_OPTIONS, unless=({},))] = None
    media_io_kwargs: Annotated[Unsupported, refuse(NO_MEDIA_OPTIONS, unless=({},))] = None

    def truncation(self, by_default: bool = False) -> Truncation:
        stated = self.truncate_prompt_tokens
        most = None if stated == -1 else stated
        # The three words are Cohere's and NVIDIA's.
        allowed = self.truncate != "NONE" if isinstance(self.truncate, str) else self.truncate
        side = "left" if self.truncate == "START" else self.truncation_side
        return Truncation(stated is not None or allowed, most, side, by_default)


class PoolingUsage(BaseModel):
    prompt_tokens: int
    total_tokens: int


def write_usage(tokens: int) -> dict[str, int]:
    return {"prompt_tokens": tokens, "total_tokens": tokens}
