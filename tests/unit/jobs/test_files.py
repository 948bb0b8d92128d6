"""Files are stored and listed, and an id works wherever a file or an image does."""

import base64
import random

import openai
import pytest
from anthropic.types import FileMetadata
from openai.types import FileObject

from beamsplit.api.http import uploads
from tests.inprocess import serving
from tests.pictures import image_part, scene

PHOTO_URL = image_part(scene(0, (84, 56)))["image_url"]["url"]
PHOTO = base64.b64decode(PHOTO_URL.partition(",")[2])
NOTES = "The café opens at 9.".encode()


def upload(server, name, data, purpose="user_data", **options):
    return server.client.files.create(file=(name, data), purpose=purpose, **options)


def test_a_file_comes_back_whole_until_it_is_deleted(server):
    data, files = random.Random(0).randbytes(9 * 2**20), server.client.files
    file = upload(server, "../résumé <b>.html", data)
    FileObject.model_validate(file.to_dict())
    assert (file.bytes, file.filename, file.expires_at) == (len(data), "résumé <b>.html", None)
    download = files.content(file.id)
    assert (download.content == data, files.retrieve(file.id)) == (True, file)
    assert download.response.headers["content-type"] == "application/octet-stream"
    assert files.delete(file.id).deleted
    for call in (files.retrieve, files.content, files.delete):
        with pytest.raises(openai.NotFoundError):
            call(file.id)


def test_a_file_whose_content_is_lost_gets_an_error_and_not_half_a_reply(text_model, tmp_path):
    with serving({"models": [text_model], "store": {"files_url": str(tmp_path)}}) as server:
        file = upload(server, "a", b"a")
        (piece,) = tmp_path.iterdir()
        piece.unlink()
        with pytest.raises(openai.NotFoundError, match="no longer stored"):
            server.client.files.content(file.id)


def test_files_expire_as_asked_and_are_listed_by_purpose_in_pages(server):
    expiry = {"anchor": "created_at", "seconds": 3600}
    made = [upload(server, "a", b"a", "evals", expires_after=expiry) for _ in range(3)]
    for_batch = upload(server, "b", b"b", "batch")
    assert abs(made[0].expires_at - made[0].created_at - 3600) < 60
    assert abs(for_batch.expires_at - for_batch.created_at - 30 * 86_400) < 60
    assert list(server.client.files.list(purpose="evals", limit=2, order="asc")) == made
    assert server.client.files.list(limit=1).data == [for_batch]


def test_a_bad_upload_is_refused_by_name(server, monkeypatch):
    monkeypatch.setattr(uploads, "MAX_FORM_BYTES", 2**20)
    for data, purpose, words in [
        (b"", "batch", "file is empty"),
        (b"a", "fun", "purpose: Input should be"),
        (bytes(8 * 2**20), "batch", "the limit is 1,048,576"),
    ]:
        with pytest.raises(openai.APIStatusError, match=words):
            upload(server, "a", data, purpose)
    assert server.send("/v1/files", {"file": "a"}).error["param"] == "file"
    for kind in ("multipart/form-data", "multipart/form-data; boundary=b"):
        assert server.send("/v1/files", b"junk", {"Content-Type": kind}).status == 400


def test_a_server_that_stores_nothing_says_so(text_model):
    with serving({"models": [text_model], "store": {"ttl_s": 0}}) as server:
        with pytest.raises(openai.BadRequestError, match=r"store\.ttl_s"):
            upload(server, "a", b"a")
        assert server.client.files.list().data == server.client.batches.list().data == []


def test_an_id_gives_the_prompt_that_the_file_itself_would(server):
    photo, notes = upload(server, "a.png", PHOTO).id, upload(server, "notes.txt", NOTES).id
    inline = {"filename": "notes.txt", "file_data": base64.b64encode(NOTES).decode()}

    def ask(path, field, *parts):
        body = {field: [{"role": "user", "content": parts}], "max_tokens": 1, "model": "vision"}
        answer = server.send(path, body)
        assert answer.status == 200, answer.text
        generation = server.backend.generations[-1]
        return generation.token_ids, [item.digest for item in generation.media]

    chat, source = "/v1/chat/completions", lambda i: {"source": {"type": "file", "file_id": i}}
    image = {"type": "image_url", "image_url": PHOTO_URL}
    expected = ask(chat, "messages", image, {"type": "file", "file": inline})
    assert len(expected[1]) == 1
    for path, field, first, second in [
        (
            chat,
            "messages",
            {"type": "image_url", "file_id": photo},
            {"type": "file", "file": {"file_id": notes}},
        ),
        (
            "/v1/responses",
            "input",
            {"type": "input_image", "file_id": photo},
            {"type": "input_file", "file_id": notes},
        ),
        (
            "/v1/messages",
            "messages",
            {"type": "image", **source(photo)},
            {"type": "document", **source(notes)},
        ),
    ]:
        assert ask(path, field, first, second) == expected


def test_an_embedding_takes_an_id_as_it_takes_an_image(server):
    photo = upload(server, "a.png", PHOTO).id
    by_id, inline = (
        server.send("/v1/embeddings", {"input": item})
        for item in ({"file_id": photo}, {"image": PHOTO_URL})
    )
    assert by_id.json == inline.json
    server.client.files.delete(photo)
    for file_id in (photo, "file-other"):
        assert server.send("/v1/embeddings", {"input": {"file_id": file_id}}).status == 404


def test_a_deleted_file_is_refused_in_a_question_and_noted_in_a_history(server):
    notes = upload(server, "notes.txt", NOTES).id
    question = [{"role": "user", "content": [{"type": "input_file", "file_id": notes}]}]
    first = server.client.responses.create(model="text", input=question, max_output_tokens=1)
    server.client.files.delete(notes)
    refusal = server.send("/v1/responses", {"input": question})
    assert (refusal.status, refusal.error["param"]) == (404, "input[0].content[0]")
    server.client.responses.create(input="SAY(Hi)END", previous_response_id=first.id)
    prompt = server.backend.checkpoint("text").tokenizer.decode(
        server.backend.generations[-1].token_ids
    )
    assert "you cannot open it" in prompt


def test_anthropics_sdk_gets_its_own_shapes(server):
    files = server.claude.files
    made = [files.upload(file=("a.png", PHOTO, "image/png")) for _ in range(3)]
    FileMetadata.model_validate(made[0].to_dict())
    assert (made[0].mime_type, made[0].size_bytes) == ("image/png", len(PHOTO))
    assert list(files.list(limit=2))[:3] == made[::-1]
    # Its earlier releases turn pages with `after_id`.
    assert files.list(limit=1, extra_query={"after_id": made[2].id}).data == [made[1]]
    assert list(files.list(ids=[made[1].id])) == [made[1]]
    assert files.download(made[0].id).read() == PHOTO
    assert files.delete(made[0].id).type == "file_deleted"
