"""Inline data in any spelling, and files only where the operator allows."""

import base64
import os
from urllib.parse import quote

import pytest

from beamsplit.errors import InvalidRequest
from beamsplit.generation import MediaPart
from beamsplit.media.routing import make_source_key
from tests.unit.media.inputs import PARAM, data_url, difference, encode, scene

JPEG = encode(scene(), "JPEG")
JPEG += bytes((1 - len(JPEG)) % 3)  # So that its base64 needs padding.
BASE64 = base64.b64encode(JPEG).decode()
SPELLINGS = {
    "wrong label": f"data:image/png;base64,{BASE64}",
    "odd label": f"data:image/jpg;base64,{BASE64}",
    "charset": f"data:image/jpeg;charset=utf-8;base64,{BASE64}",
    "no label, capitals, spaces": f" DATA:;BASE64, {BASE64}\n",
    "line breaks": f"data:image/jpeg;base64,{base64.encodebytes(JPEG).decode()}",
    "no padding": f"data:image/jpeg;base64,{BASE64.rstrip('=')}",
    "URL-safe": f"data:image/jpeg;base64,{base64.urlsafe_b64encode(JPEG).decode()}",
    "escaped base64": f"data:image/jpeg;base64,{quote(BASE64)}",
    "escaped bytes": f"data:image/jpeg,{quote(JPEG)}",
    "bare": BASE64,
    "bare PNG": base64.b64encode(encode(scene())).decode(),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
async def test_the_bytes_decide_however_they_are_spelt(prepare, spelling):
    assert difference((await prepare(SPELLINGS[spelling])).pixels, scene()) < 3


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("", "not a readable image"),
        ("data:image/png;base64", "no comma"),
        ("data:image/png;base64,", "not a readable image"),
        ("data:image/png;base64,!!!!", "not valid base64"),
        ("data:image/png;base64,é\ud800", "not valid base64"),
        pytest.param("data:," + "%00" * 2_000_000, "the limit is 4,000,000", id="escapes"),
        ("data:,%25PDF-1.7", "it is a PDF, not an image"),
        ("a cat, please", "not valid base64"),
        ("ftp://images.test/cat.png", "scheme 'ftp'"),
        ("cat.png", "reads no files"),
        ("file:///photos/cat.png", "reads no files"),
    ],
)
async def test_a_source_that_is_none_of_them_is_refused(prepare, source, message):
    with pytest.raises(InvalidRequest, match=message) as caught:
        await prepare(source)
    assert caught.value.param == PARAM


@pytest.fixture
def shared(tmp_path):
    folder = tmp_path / "shared"
    for path in (folder / "a cat.jpg", tmp_path / "shared-not" / "secret.jpg"):
        path.parent.mkdir()
        path.write_bytes(JPEG)
    (folder / "inside.jpg").symlink_to(folder / "a cat.jpg")
    (folder / "outside.jpg").symlink_to(tmp_path / "shared-not" / "secret.jpg")
    os.mkfifo(folder / "pipe.jpg")
    return folder


@pytest.mark.parametrize(
    "name", ["{}/a cat.jpg", "file://{}/a%20cat.jpg", "file://localhost{}/inside.jpg", "a cat.jpg"]
)
async def test_a_file_in_an_allowed_folder_is_read(service, shared, name):
    media = await service(allowed_folders=[shared])(name.format(shared))
    assert difference(media.pixels, scene()) < 3


@pytest.mark.parametrize(
    "name",
    [
        "{}-not/secret.jpg",
        "{}/../shared-not/secret.jpg",
        "file://{}/%2e%2e/shared-not/secret.jpg",
        "{}/outside.jpg",
        "{}/missing.jpg",
        "{}/pipe.jpg",
        "{}/nul\0.jpg",
        "{}",
    ],
)
async def test_every_other_path_gets_one_answer(service, shared, name):
    with pytest.raises(InvalidRequest, match=r"not a file inside media\.allowed_folders"):
        await service(allowed_folders=[shared])(name.format(shared))


async def test_a_file_is_read_again_once_it_changes(service, shared):
    prepare = service(allowed_folders=[shared])
    await prepare("a cat.jpg")
    assert (await prepare("a cat.jpg")).cached
    (shared / "a cat.jpg").write_bytes(encode(scene(112, 112)))
    assert (await prepare("a cat.jpg")).pixels.shape == (112, 112, 3)


def test_the_routing_key_follows_the_source_alone():
    one, other = data_url(scene()), data_url(scene(84, 56))
    assert make_source_key(MediaPart("image", one)) == make_source_key(
        MediaPart("image", one, "x", "low")
    )
    assert make_source_key(MediaPart("image", one)) != make_source_key(MediaPart("image", other))
    assert make_source_key(MediaPart("video", (one, other))) != make_source_key(
        MediaPart("video", ())
    )
