"""Content blocks as they arrive. Each block that a model reads turns itself into parts."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from beamsplit.api.anthropic.tools import MessagesTool, ToolTracker
from beamsplit.api.http.foreign import OR_FOREIGN, Foreign, as_text, name_stored_file
from beamsplit.conversation import Message, ToolCall
from beamsplit.generation import MediaPart
from beamsplit.pipeline.preparation.documents import frame_document
from beamsplit.prompts.replay import decode_reasoning

Parts = list[str | MediaPart]
FAILED = "The tool reported an error."
RUNNING = "The tool is still running. Its result so far:"
BOOKKEEPING = ("fallback", "mcp_tool_listing")
"""Blocks that say nothing about the conversation."""


class ForeignBlock(Foreign):
    """Such as the use of a tool that Anthropic's servers run, or its result."""

    def parts(self, param: str, toolbox: ToolTracker) -> Parts:
        return [] if self.type in BOOKKEEPING else [self.as_part(param)]


class ForeignSource(Foreign):
    """An uploaded file, or a kind of source that only another provider knows."""

    def parts(self, part: MediaPart) -> Parts:
        return [name_stored_file(self.fields.get("file_id"), part, f"{part.param}.source")]


class TextBlock(BaseModel):
    type: Literal["text"]
    text: str
    citations: Any = None

    def parts(self, param: str, toolbox: ToolTracker) -> Parts:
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
    oversized_image: Literal["downsize", "error"] = "downsize"


class ImageBlock(BaseModel):
    type: Literal["image"]
    source: Annotated[Base64Source | UrlSource | ForeignSource, OR_FOREIGN]
    transformations: ImageTransformations | None = None

    def parts(self, param: str, toolbox: ToolTracker) -> Parts:
        if isinstance(self.source, ForeignSource):
            return self.source.parts(MediaPart("image", "", param))
        return [MediaPart("image", self.source.url, param)]


class FileSource(Base64Source):
    media_type: str = Field(default="application/pdf", max_length=200, pattern="^[^,]*$")

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.data}"


class TextSource(BaseModel):
    type: Literal["text"]
    data: str


class ContentSource(BaseModel):
    type: Literal["content"]
    content: str | list[Annotated[TextBlock | ImageBlock | ForeignBlock, OR_FOREIGN]]


class DocumentBlock(BaseModel):
    type: Literal["document"]
    source: Annotated[
        FileSource | UrlSource | TextSource | ContentSource | ForeignSource, OR_FOREIGN
    ]
    title: str | None = None
    context: str | None = None

    def parts(self, param: str, toolbox: ToolTracker) -> Parts:
        source, parts = self.source, list[str | MediaPart]()
        if self.context:
            parts.append(f"{self.context}\n")
        if isinstance(source, ForeignSource):
            return parts + source.parts(MediaPart("document", "", param, name=self.title))
        if isinstance(source, FileSource | UrlSource):
            return [*parts, MediaPart("document", source.url, param, name=self.title)]
        content = source.data if isinstance(source, TextSource) else source.content
        if isinstance(content, str):
            return parts + frame_document([content], self.title)
        inner: Parts = []
        for index, block in enumerate(content):
            inner += block.parts(f"{param}.source.content[{index}]", toolbox)
        return parts + frame_document(inner, self.title)


class SearchResultBlock(BaseModel):
    type: Literal["search_result"]
    source: str
    title: str
    content: list[TextBlock]

    def parts(self, param: str, toolbox: ToolTracker) -> Parts:
        return ["\n".join([f"{self.title} ({self.source})", *(b.text for b in self.content)])]


class ToolReferenceBlock(BaseModel):
    type: Literal["tool_reference"]
    tool_name: str

    def parts(self, param: str, toolbox: ToolTracker) -> Parts:
        return [toolbox.load(self.tool_name, f"{param}.tool_name")]


InputBlock = TextBlock | ImageBlock | DocumentBlock | SearchResultBlock
"""What both a user's message and a tool's result may hold."""
ResultBlock = Annotated[InputBlock | ToolReferenceBlock | ForeignBlock, OR_FOREIGN]


class ToolResultBlock(BaseModel):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | list[ResultBlock] | dict[str, Any] | None = None
    is_error: bool | None = None
    status: Literal["running", "completed", "failed"] | None = None

    def message(self, param: str, toolbox: ToolTracker) -> Message:
        # No chat template can show the flag.
        parts: Parts = [FAILED] if self.is_error or self.status == "failed" else []
        if self.status == "running":
            parts.append(RUNNING)
        if isinstance(self.content, list):
            for index, block in enumerate(self.content):
                if isinstance(block, ToolReferenceBlock):
                    toolbox.loading_calls.add(self.tool_use_id)
                parts += block.parts(f"{param}.content[{index}]", toolbox)
        elif self.content:
            parts.append(as_text(self.content))
        return Message("tool", tuple(parts), call_id=self.tool_use_id, param=param)


class ToolUseBlock(BaseModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Any = None

    def call(self) -> ToolCall:
        return ToolCall(self.id, self.name, as_text(self.input or {}))


class ThinkingBlock(BaseModel):
    """A redacted block holds nothing that a model here can read."""

    type: Literal["thinking", "redacted_thinking"]
    thinking: str | None = None
    signature: str | None = None

    def reasoning(self) -> str:
        return self.thinking or decode_reasoning(self.signature or "")


class ToolByName(BaseModel):
    type: Literal["tool_reference"]
    name: str


class ToolByDefinition(BaseModel):
    type: Literal["tool_definition"]
    definition: MessagesTool


class ToolAdditionBlock(BaseModel):
    type: Literal["tool_addition"]
    tool: Annotated[ToolByName | ToolByDefinition | Foreign, OR_FOREIGN]

    def parts(self, param: str, toolbox: ToolTracker) -> Parts:
        if isinstance(self.tool, Foreign):  # An MCP server's tools are never offered here.
            return []
        if isinstance(self.tool, ToolByName):
            return [toolbox.load(self.tool.name, f"{param}.tool.name")]
        return [toolbox.define(self.tool.definition, f"{param}.tool.definition")]


class ToolRemovalBlock(BaseModel):
    type: Literal["tool_removal"]
    tool: Annotated[ToolByName | Foreign, OR_FOREIGN]

    def parts(self, param: str, toolbox: ToolTracker) -> Parts:
        return [] if isinstance(self.tool, Foreign) else [toolbox.withdraw(self.tool.name)]


ToolChange = Annotated[ToolAdditionBlock | ToolRemovalBlock | ForeignBlock, OR_FOREIGN]


class CompactionBlock(BaseModel):
    """A summary that stands for everything before it. Without `content`, summarising failed."""

    type: Literal["compaction"]
    content: str | None = None
    tool_changes: list[ToolChange] | None = None

    def parts(self, param: str, toolbox: ToolTracker) -> Parts:
        if not self.content:
            return []
        parts: Parts = [f"A summary of the conversation so far:\n{self.content}"]
        for index, change in enumerate(self.tool_changes or ()):
            parts += change.parts(f"{param}.tool_changes[{index}]", toolbox)
        return parts


UserBlock = Annotated[InputBlock | ToolResultBlock | CompactionBlock | ForeignBlock, OR_FOREIGN]
AssistantBlock = Annotated[
    TextBlock | ThinkingBlock | ToolUseBlock | CompactionBlock | ForeignBlock, OR_FOREIGN
]
SystemBlock = Annotated[TextBlock | ToolAdditionBlock | ToolRemovalBlock | ForeignBlock, OR_FOREIGN]
