"""What the bodies of embeddings and rerank share."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field
from pydantic_core import PydanticCustomError

from beamsplit.api.openai.wire import Count, Unsupported, Wire, refuse
from beamsplit.pipeline.retrieval.request import Truncation

MAX_INPUTS = 2048


def _few_enough(value: Any) -> Any:
    """Counted before pydantic reads them all. A list of numbers is one input."""
    if isinstance(value, list) and len(value) > MAX_INPUTS and not isinstance(value[0], int):
        problem = f"it lists {len(value):,} inputs, and the limit is {MAX_INPUTS:,}"
        raise PydanticCustomError("too_long", problem)
    return value


FEW_ENOUGH = BeforeValidator(_few_enough)
NO_PADDING = "an input is padded only as its checkpoint asks"
NO_TEMPLATE = "inputs are not read through a chat template"
NO_MEDIA_OPTIONS = "an image is sized as its checkpoint asks"


class PoolingBody(Wire):
    model: str = Field(default="auto", description="A name, an alias, a source, or `auto`.")
    truncate: bool = Field(
        default=False,
        validation_alias=AliasChoices("truncate", "truncation"),
        description="Cut an input that is too long.",
    )
    truncate_prompt_tokens: Literal[-1] | Annotated[Count, Field(strict=True)] | None = Field(
        default=None, description="Cut each input to this many tokens. -1 is the model's limit."
    )
    truncation_side: Literal["left", "right"] = Field(
        default="right", description="The end that is cut off."
    )

    padding: Annotated[Unsupported, refuse(NO_PADDING)] = None
    chat_template: Annotated[Unsupported, refuse(NO_TEMPLATE)] = None
    chat_template_kwargs: Annotated[Unsupported, refuse(NO_TEMPLATE, unless=({},))] = None
    mm_processor_kwargs: Annotated[Unsupported, refuse(NO_MEDIA_OPTIONS, unless=({},))] = None
    media_io_kwargs: Annotated[Unsupported, refuse(NO_MEDIA_OPTIONS, unless=({},))] = None

    def truncation(self) -> Truncation:
        stated = self.truncate_prompt_tokens
        most = None if stated == -1 else stated
        return Truncation(self.truncate or stated is not None, most, self.truncation_side)


class PoolingUsage(BaseModel):
    prompt_tokens: int
    total_tokens: int


def usage(tokens: int) -> dict[str, int]:
    return {"prompt_tokens": tokens, "total_tokens": tokens}
