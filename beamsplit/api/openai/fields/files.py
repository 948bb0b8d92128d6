"""A file in a request: chat's `file` object, and the same fields in Responses' `input_file`."""

from typing import Literal

from pydantic import Field

from beamsplit.api.openai.wire import Wire
from beamsplit.errors import InvalidRequest
from beamsplit.generation import Detail, MediaPart


class FileFields(Wire):
    file_data: str | None = Field(default=None, description="A PDF or a text file, or its URL.")
    file_url: str | None = None
    file_id: str | None = Field(default=None, description="A file from `/v1/files`.")
    filename: str | None = Field(default=None, max_length=1000)

    def document(self, param: str, detail: Detail, prefix: str = "") -> MediaPart:
        """Reads the file as a part. `prefix` is the path from the part to these fields."""
        source = self.file_data or self.file_url
        if not source or (self.file_data and self.file_url):
            field = f"{param}{prefix}.file_data"
            raise InvalidRequest(f"{field} or file_url is required, but not both.", field)
        return MediaPart("document", source, param, detail, name=self.filename)


class File(FileFields):
    detail: Literal["auto", "low", "high"] | None = None
