"""Content blocks as they arrive. Each block that a model reads turns itself into parts."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from beamsplit.api.anthropic.tools import MessagesTool, Toolbox, as_json
from beamsplit.conversation import Message, ToolCall
from beamsplit.generation import MediaPart
from beamsplit.pipeline.preparation.documents import framed
from beamsplit.prompts.replay import decoded_reasoning

Parts = list[str | MediaPart]
BY_TYPE = Field(discriminator="type")
FAILED = "The tool reported an error."


class TextBlock(BaseModel):
    type: Literal["text"]
    text: str

    def parts(self, param: str, toolbox: Toolbox) -> Parts:
        return [self.text]


class Base64Source(BaseModel):
    type: Literal["base64"]
    data: str

    @property
    def url(self) -> str:
        """The bytes say what the format is, so `media_type` is not read."""
        return f"data:;base64,{self.data}"


class UrlSource(BaseModel):
    type: Literal["url"]
    url: str


class ImageTransformations(BaseModel):
    oversized_image: Literal["downsize"] = "downsize"


class ImageBlock(BaseModel):
    type: Literal["image"]
    source: Annotated[Base64Source | UrlSource, BY_TYPE]
    transformations: ImageTransformations | None = None

    def parts(self, param: str, toolbox: Toolbox) -> Parts:
        return [MediaPart("image", self.source.url, param)]


class PdfSource(Base64Source):
    media_type: Literal["application/pdf"] = "application/pdf"

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.data}"


class TextSource(BaseModel):
    type: Literal["text"]
    data: str


class ContentSource(BaseModel):
    type: Literal["content"]
    content: str | list[Annotated[TextBlock | ImageBlock, BY_TYPE]]


class DocumentBlock(BaseModel):
    type: Literal["document"]
    source: Annotated[PdfSource | UrlSource | TextSource | ContentSource, BY_TYPE]
    title: str | None = None
    context: str | None = None

    def parts(self, param: str, toolbox: Toolbox) -> Parts:
        source, parts = self.source, list[str | MediaPart]()
        if self.context:
            parts.append(f"{self.context}\n")
        if isinstance(source, PdfSource | UrlSource):
            return [*parts, MediaPart("document", source.url, param, name=self.title)]
        content = source.data if isinstance(source, TextSource) else source.content
        if isinstance(content, str):
            return parts + framed([content], self.title)
        inner: Parts = []
        for index, block in enumerate(content):
            inner += block.parts(f"{param}.source.content[{index}]", toolbox)
        return parts + framed(inner, self.title)


class SearchResultBlock(BaseModel):
    type: Literal["search_result"]
    source: str
    title: str
    content: list[TextBlock]

    def parts(self, param: str, toolbox: Toolbox) -> Parts:
        return ["\n".join([f"{self.title} ({self.source})", *(b.text for b in self.content)])]


class ToolReferenceBlock(BaseModel):
    type: Literal["tool_reference"]
    tool_name: str

    def parts(self, param: str, toolbox: Toolbox) -> Parts:
        return [toolbox.load(self.tool_name, f"{param}.tool_name")]


InputBlock = TextBlock | ImageBlock | DocumentBlock | SearchResultBlock
"""What both a user's message and a tool's result may hold."""


class ToolResultBlock(BaseModel):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | list[Annotated[InputBlock | ToolReferenceBlock, BY_TYPE]] | None = None
    is_error: bool | None = None
    status: Literal["completed", "failed"] | None = None

    def message(self, param: str, toolbox: Toolbox) -> Message:
        # No chat template has a place for the flag.
        parts: Parts = [FAILED] if self.is_error or self.status == "failed" else []
        if isinstance(self.content, list):
            for index, block in enumerate(self.content):
                parts += block.parts(f"{param}.content[{index}]", toolbox)
        elif self.content:
            parts.append(self.content)
        return Message("tool", tuple(parts), call_id=self.tool_use_id, param=param)


class ToolUseBlock(BaseModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]

    def call(self) -> ToolCall:
        return ToolCall(self.id, self.name, as_json(self.input))


class ThinkingBlock(BaseModel):
    """A redacted block holds nothing that a model here can read."""

    type: Literal["thinking", "redacted_thinking"]
    thinking: str | None = None
    signature: str | None = None

    def reasoning(self, param: str) -> str:
        return self.thinking or decoded_reasoning(self.signature or "", f"{param}.signature")


class ToolByName(BaseModel):
    type: Literal["tool_reference"]
    name: str


class ToolByDefinition(BaseModel):
    type: Literal["tool_definition"]
    definition: MessagesTool


class ToolAdditionBlock(BaseModel):
    type: Literal["tool_addition"]
    tool: Annotated[ToolByName | ToolByDefinition, BY_TYPE]

    def parts(self, param: str, toolbox: Toolbox) -> Parts:
        if isinstance(self.tool, ToolByName):
            return [toolbox.load(self.tool.name, f"{param}.tool.name")]
        return [toolbox.define(self.tool.definition, f"{param}.tool.definition")]


class ToolRemovalBlock(BaseModel):
    type: Literal["tool_removal"]
    tool: ToolByName

    def parts(self, param: str, toolbox: Toolbox) -> Parts:
        return [toolbox.withdraw(self.tool.name, f"{param}.tool.name")]


UserBlock = Annotated[InputBlock | ToolResultBlock, BY_TYPE]
AssistantBlock = Annotated[TextBlock | ThinkingBlock | ToolUseBlock, BY_TYPE]
SystemBlock = Annotated[TextBlock | ToolAdditionBlock | ToolRemovalBlock, BY_TYPE]
