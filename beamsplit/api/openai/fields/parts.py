"""The roles and content parts that Chat Completions and Responses share."""

from dataclasses import replace
from typing import Annotated, Literal

from pydantic import Field

from beamsplit.api.http.foreign import name_stored_file
from beamsplit.api.openai.fields.files import File, FileFields
from beamsplit.api.openai.wire import Wire
from beamsplit.conversation import Role
from beamsplit.errors import InvalidRequest
from beamsplit.generation import Detail, MediaPart, PartKind
from beamsplit.settings.sampling import Count

Fps = Annotated[float, Field(gt=0, le=1000)]
KINDS: dict[str, PartKind] = {"image": "image", "video": "video"}
"""By the start of a field's name."""
ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}


class MediaOptions(Wire):
    """Clients put these beside the URL or beside the part's type; either works."""

    detail: Literal["auto", "low", "high", "original"] | None = None
    min_pixels: Count | None = None
    max_pixels: Count | None = None
    fps: Fps | None = None
    max_frames: Count | None = None


class MediaUrl(MediaOptions):
    url: str


class PartFields(MediaOptions, FileFields):
    """What a part may hold, whichever API's name for its type it has."""

    text: str | None = None
    refusal: str | None = None
    image_url: MediaUrl | str | None = None
    image: str | None = None
    video_url: MediaUrl | str | None = None
    video: Annotated[list[str], Field(min_length=1)] | str | None = Field(
        default=None, description="A clip, or its frames."
    )
    file: File | None = None

    def read(self, name: str, param: str) -> str | MediaPart:
        file, path = (self.file, f"{param}.file") if self.file else (self, param)
        if file.file_id and not (file.file_data or file.file_url or self.image_url or self.text):
            part = self._make_part(KINDS.get(name[:5], "document"), "", param, self)
            part = replace(
                part, detail=_read_detail(file.detail or self.detail), name=file.filename
            )
            return name_stored_file(file.file_id, part, f"{path}.file_id")
        if name == "file_data":
            return self.document(param, _read_detail(self.detail))
        value = getattr(self, name)
        if value is None:
            field = f"{param}.{name}"
            raise InvalidRequest(f"{field} is required in a part of that type.", field)
        if name in ("text", "refusal"):
            return str(value)
        if isinstance(value, File):
            return value.document(param, _read_detail(value.detail or self.detail), ".file")
        inner = value if isinstance(value, MediaUrl) else self
        source = value.url if isinstance(value, MediaUrl) else value
        return self._make_part(KINDS[name[:5]], source, param, inner)

    def _make_part(
        self, kind: PartKind, source: str | list[str], param: str, inner: MediaOptions
    ) -> MediaPart:
        return MediaPart(
            kind,
            source if isinstance(source, str) else tuple(source),
            param,
            _read_detail(inner.detail or self.detail),
            min_pixels=inner.min_pixels or self.min_pixels,
            max_pixels=inner.max_pixels or self.max_pixels,
            fps=inner.fps or self.fps,
            max_frames=inner.max_frames or self.max_frames,
        )


def _read_detail(stated: Literal[Detail, "original"] | None) -> Detail:
    return "high" if stated == "original" else stated or "auto"
