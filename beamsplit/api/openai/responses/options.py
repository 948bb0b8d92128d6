"""The objects of settings in a request, and in the items that change them later on."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field

from beamsplit.api.openai.fields.tools import JsonSchemaSpec
from beamsplit.api.openai.responses.toolbox import ToolChange, ToolReference, flatten
from beamsplit.api.openai.responses.tools import ReplayedTool
from beamsplit.api.openai.wire import SHARED_DEFAULT, Effort, Options, Unsupported, Wire, refuse
from beamsplit.settings.sampling import Count

NO_MODES = "a model has one way to reason; send reasoning.effort"
VERBOSITY = {"low": "Keep your answers short.", "high": "Give thorough, detailed answers."}


class TextFormat(JsonSchemaSpec):
    type: Literal["text", "json_object", "json_schema"]
    name: str = "response"
    description: str = ""


class TextOptions(Options):
    format: TextFormat = TextFormat(type="text")
    verbosity: Literal["low", "medium", "high"] = "medium"

    def advice(self) -> list[str]:
        """Words these settings as instructions, since an open model has no other way to take
        them."""
        about = self.format.description and f"About your reply's format: {self.format.description}"
        return [VERBOSITY.get(self.verbosity, ""), about]

    def echo(self) -> dict[str, Any]:
        is_schema = self.format.type == "json_schema"
        fields = vars(self.format) if is_schema else {"type": self.format.type}
        stated = {key.removesuffix("_"): value for key, value in fields.items()}
        return {"format": stated, "verbosity": self.verbosity}


class ReasoningOptions(Options):
    model_config = SHARED_DEFAULT

    effort: Effort | None = None
    summary: Literal["auto", "concise", "detailed", "none"] | None = Field(
        default=None, validation_alias=AliasChoices("summary", "generate_summary")
    )
    context: Literal["auto", "current_turn", "all_turns"] = "auto"
    mode: Annotated[Unsupported, refuse(NO_MODES, unless=("standard",))] = None
    experimental: Annotated[Unsupported, refuse(NO_MODES, unless=({},))] = None

    @property
    def wanted_summary(self) -> str | None:
        return None if self.summary == "none" else self.summary


class CacheOptions(Wire):
    prewarm: bool = False


class ImageOptions(Wire):
    context_compression: Literal["auto", "enabled", "disabled"] = "auto"


class CompactionOptions(Options):
    type: Literal["compaction"]
    compact_threshold: Count | None = None


class EffortUpdate(Wire):
    effort: Effort | None = None


class ToolEntry(Wire):
    definition: ReplayedTool | None = None
    reference: ToolReference | None = None


class ToolUpdate(Wire):
    add: list[ToolEntry] = []
    remove: list[ToolReference] = []
    replace: list[ToolEntry] | None = None

    def change(self, param: str) -> ToolChange:
        entries = self.replace or self.add
        return ToolChange(
            added=list(flatten([e.definition for e in entries if e.definition], param)),
            restored=[entry.reference for entry in entries if entry.reference],
            removed=self.remove,
            replaces_all=self.replace is not None,
        )
