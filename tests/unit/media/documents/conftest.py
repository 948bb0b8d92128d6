from dataclasses import replace

import pytest

from beamsplit.generation import MediaPart
from beamsplit.media.service import MediaService
from beamsplit.settings import MediaSettings
from tests.unit.media.inputs import PARAM, data_url, model


class Reader:
    """A media service, asked about files as the pipeline asks."""

    def __init__(self, settings):
        self.service = MediaService(MediaSettings(**settings))

    def part(self, file, **fields):
        source = file if isinstance(file, str) else data_url(file, "application/octet-stream")
        return MediaPart("document", source, PARAM, **fields)

    async def read(self, file, **fields):
        return await self.service.read(self.part(file, **fields))

    async def text(self, file):
        document = await self.read(file)
        return document.text or "\n".join(page.text for page in document.pages)

    async def render(self, file, kind="qwen2-vl", room=300, pages=None):
        pages = pages or (await self.read(file)).images
        parts = [replace(self.part(file), kind="image", page=page) for page in pages]
        return await self.service.render(parts, model(kind), [room] * len(parts), len(parts))


@pytest.fixture
async def reading():
    readers = []
    yield lambda **settings: readers.append(Reader(settings)) or readers[-1]
    for reader in readers:
        await reader.service.close()


@pytest.fixture
def reader(reading):
    return reading()
