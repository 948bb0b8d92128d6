import pytest

from beamsplit.generation import MediaPart
from beamsplit.media.service import MediaService
from beamsplit.settings import MediaSettings
from tests.unit.media.inputs import PARAM, model


@pytest.fixture
async def service():
    """Makes a media service from settings, as a function that prepares one source."""
    services = []

    def make(**settings):
        media = MediaService(MediaSettings(**settings))
        services.append(media)

        def prepare(source, checkpoint=None, kind="image", room=16384, image_count=1, **options):
            part = MediaPart(kind, source, **{"param": PARAM} | options)
            return media.prepare(part, checkpoint or model(), room, image_count)

        return prepare

    yield make
    for media in services:
        await media.close()


@pytest.fixture
def prepare(service):
    return service()
