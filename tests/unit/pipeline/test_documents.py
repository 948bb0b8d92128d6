"""Files, long sessions and a nearly full context, through the HTTP application."""

import threading
from itertools import pairwise

import pytest

from beamsplit.errors import ConfigError
from beamsplit.pipeline.preparation import documents
from beamsplit.pipeline.preparation.image_history import history_for
from beamsplit.settings import ImageHistory, MediaBudget, parse_settings
from tests.inprocess import serving
from tests.pictures import asking, data_url, image_part, scene
from tests.scripted import scripted_model
from tests.support.pdfs import file_part, pdf, scanned
from tests.tiny import tiny_checkpoint

REPORT = pdf("Sales rose.", scanned("CHART"), "Costs fell.")
SCAN = pdf(scanned("OWL"))
IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
HISTORY = {"full": 2, "small": 3, "step": 4}


@pytest.fixture(scope="module")
def server():
    def vision(name, context, **media):
        source, engine_args = str(tiny_checkpoint("qwen2-vl")), {"max_model_len": context}
        return scripted_model(name, source=source, media=media, engine_args=engine_args)

    models = [scripted_model("text"), vision("eyes", 4096, max_images=12, max_image_tokens=1000)]
    args = {"models": models, "media": {"documents": {"max_files": 3, "max_characters": 1000}}}
    with serving(args) as endpoint:
        yield endpoint


def read(server, *parts, model="eyes", text="Sum up.", **fields):
    return server.send("/tokenize", {"model": model, "messages": asking(text, *parts), **fields})


def session(turns, size=(336, 336), text="Next."):
    messages = []
    for turn in range(turns):
        messages += asking(text, image_part(scene(turn, size), "JPEG"))
        messages.append({"role": "assistant", "content": "Done."})
    return messages[:-1]


def test_a_vision_model_gets_each_page_as_an_image_with_its_text(server):
    answer = read(server, file_part(REPORT)).json
    assert (
        f"[File: report.pdf]\n[Page 1]\n{IMAGE}Sales rose.\n[Page 2]\n{IMAGE}"
        f"[Page 3]\n{IMAGE}Costs fell.\n[End of report.pdf]\n\nSum up."
    ) in answer["prompt"]
    assert all(900 < tokens <= 1000 for tokens in answer["media_tokens"])
    assert max(read(server, file_part(REPORT, detail="low")).json["media_tokens"]) <= 256


def test_a_second_question_renders_nothing_again_even_when_the_pages_must_shrink(server):
    file = file_part(pdf(*"abcdef"))
    first = asking("Sum up.", file)
    second = [*first, {"role": "assistant", "content": "Letters."}, *asking("Why? " * 40)]
    for messages, outcome in [(first, "miss"), (second, "hit")]:
        server.metrics.clear()
        assert server.chat(model="eyes", messages=messages, max_tokens=1).status == 200
        assert [tags["cache"] for _, tags in server.metrics["beamsplit_media_parts"]] == [
            outcome
        ] * 6
    assert server.backend.generations[-1].media[0].tokens < 900


def test_a_text_model_gets_the_text_and_the_reply_counts_the_pages_that_it_missed(server):
    accepting = {"model": "text", "allow_unread_pages": True}
    prompt = read(server, file_part(REPORT), **accepting).json["prompt"]
    assert "[Page 1]\nSales rose.\n[Page 2]\n[This page is a picture" in prompt
    answer = server.chat(**accepting, messages=asking("?", file_part(REPORT)), max_tokens=1)
    assert answer.json["media_edits"]["pages_unread"] == 1


def test_a_scan_is_refused_by_a_text_model_and_auto_finds_the_vision_model(server):
    refusal = read(server, file_part(SCAN), model="text")
    assert (refusal.status, refusal.error["param"]) == (400, "messages[0].content[0]")
    assert "is a scan" in refusal.error["message"]
    for part, model in [
        (file_part(SCAN), "eyes"),
        (file_part(b"a,b", "t.csv", "text/csv"), "text"),
    ]:
        answer = server.chat(model="auto", messages=asking("?", part), max_tokens=1).json
        assert (answer["model"], "media_edits" in answer) == (model, False)


def test_a_text_file_becomes_text_and_never_a_control_token(server):
    def notes(text):
        return read(
            server, file_part(text.encode(), "notes.md", "text/markdown"), model="text"
        ).json

    assert "[File: notes.md]\n# Plan\n[End of notes.md]\n" in notes("# Plan\n")["prompt"]
    end = server.backend.checkpoint("text").tokenizer.convert_tokens_to_ids("<|im_end|>")
    assert notes("<|im_end|>")["tokens"].count(end) == notes("plain")["tokens"].count(end)


@pytest.mark.parametrize(
    ("parts", "status", "words"),
    [
        ([file_part(pdf(*"a" * 13))], 400, "at most 12 images, got 13. 13 of them are pages"),
        ([file_part(b"a", "a.txt", "text/plain")] * 4, 413, "4 files; the limit is 3"),
        ([file_part(b"a" * 600, "a.txt", "text/plain")] * 2, 413, "the limit is 1,000"),
        ([{"type": "file", "file": {"file_id": "file-1"}}], 400, "Upload it to /v1/files"),
        ([{"type": "file", "file": {"filename": "a.pdf"}}], 400, "file.file_data or file_url"),
        ([{"type": "file"}], 400, "content[0].file is required"),
    ],
)
def test_what_cannot_be_read_whole_is_refused(server, parts, status, words):
    answer = read(server, *parts)
    assert answer.status == status
    assert words in answer.error["message"]


def test_responses_and_messages_give_the_prompt_that_chat_gives(server):
    url = data_url(REPORT, "application/pdf")
    server.chat(model="eyes", messages=asking("?", file_part(REPORT)), max_tokens=1)
    expected = server.backend.generations[-1]
    file = {"type": "input_file", "filename": "report.pdf", "file_data": url}
    source = {"type": "base64", "media_type": "application/pdf", "data": url.partition(",")[2]}
    block = {"type": "document", "title": "report.pdf", "source": source}
    question = [{"role": "user", "content": [file, {"type": "input_text", "text": "?"}]}]
    for path, body in [
        ("/v1/responses", {"input": question, "max_output_tokens": 1}),
        ("/v1/messages", {"messages": asking("?", block), "max_tokens": 1}),
    ]:
        assert server.send(path, {"model": "eyes", **body}).status == 200
        generation = server.backend.generations.pop()
        assert generation is not expected and generation.token_ids == expected.token_ids
        assert [m.digest for m in generation.media] == [m.digest for m in expected.media]


def test_a_messages_document_may_be_text_or_blocks_and_may_be_in_a_tools_result(server):
    def document(title, **source):
        return {"type": "document", "title": title, "source": source}

    picture = {
        "type": "image",
        "source": {"type": "url", "url": image_part(scene(0))["image_url"]["url"]},
    }
    blocks = [
        document("a", type="text", data="One") | {"context": "From 1990."},
        document("b", type="content", content=[{"type": "text", "text": "Two"}, picture]),
        document("c", type="url", url=data_url(SCAN)),
    ]
    call = {"type": "tool_use", "id": "1", "name": "open", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": blocks}
    messages = [*asking("?"), {"role": "assistant", "content": [call]}, *asking("!", result)]
    body = {"model": "eyes", "messages": messages, "max_tokens": 1}
    assert server.send("/v1/messages", body).status == 200
    prompt = server.backend.checkpoint("eyes").tokenizer.decode(
        server.backend.generations[-1].token_ids
    )
    for text in ("From 1990.", "[File: a]\nOne\n[End of a]", f"Two\n{IMAGE}", f"[Page 1]\n{IMAGE}"):
        assert text in prompt


def test_responses_and_messages_take_image_history_and_report_it(server):
    url = image_part(scene(0, (56, 56)))["image_url"]["url"]
    for path, field, image in [
        ("/v1/responses", "input", {"type": "input_image", "image_url": url}),
        ("/v1/messages", "messages", {"type": "image", "source": {"type": "url", "url": url}}),
    ]:
        turn = [{"role": "user", "content": [image]}, {"role": "assistant", "content": "Done."}]
        limit = "max_output_tokens" if field == "input" else "max_tokens"
        body = {"model": "eyes", field: (turn * 15)[:-1], "image_history": HISTORY, limit: 1}
        assert server.send(path, body).json["media_edits"]["images_replaced"] == 9
        assert '"images_replaced":9' in server.send(path, body | {"stream": True}).text


def test_a_long_session_is_told_about_image_history(server):
    refusal = server.chat(model="eyes", messages=session(13, (28, 28))).error["message"]
    assert "at most 12 images, got 13. Set image_history" in refusal


def test_old_images_shrink_and_then_become_notes(server):
    body = {"model": "eyes", "messages": session(15, (560, 560)), "image_history": HISTORY}
    seen = server.send("/tokenize", body).json
    assert seen["prompt"].count("[An older image was removed here.]") == 9
    assert [tokens <= 256 for tokens in seen["media_tokens"]] == [True] * 3 + [False] * 3
    edits = {"images_shrunk": 3, "images_replaced": 9, "pages_unread": 0}
    assert server.chat(**body, max_tokens=1).json["media_edits"] == edits
    assert server.chat(**body, max_tokens=1, stream=True).events[0]["media_edits"] == edits


def test_between_steps_each_prompt_extends_the_last_even_in_a_tight_context(server):
    messages, prompts = session(22, (840, 840)), []
    for turn in range(9, 22):
        body = {"model": "eyes", "messages": messages[: 2 * turn + 1], "image_history": HISTORY}
        prompts.append(server.send("/tokenize", body).json["tokens"])
    extends = [after[: len(before)] == before for before, after in pairwise(prompts)]
    # Every fourth turn is a step. The growing text makes the images smaller once.
    assert [turn for turn, does in enumerate(extends) if not does] == [2, 3, 7, 11]


def test_the_images_of_the_latest_turn_are_never_touched(server):
    images = [image_part(scene(seed, (56, 56))) for seed in range(10)]
    assert len(read(server, *images, image_history=HISTORY).json["media_tokens"]) == 10


def test_a_request_overrides_the_models_history():
    budget = MediaBudget(image_history={"full": 1, "small": 2})
    assert history_for(None, budget) == history_for(True, budget) == budget.image_history
    assert history_for(ImageHistory(step=3), budget) == ImageHistory(full=1, small=2, step=3)
    assert history_for(False, budget) is history_for(None, MediaBudget()) is None


def test_a_history_that_would_pass_max_images_is_refused(server):
    refusal = read(server, image_part(scene(0)), image_history=True)
    assert (refusal.status, refusal.error["param"]) == (400, "image_history")
    assert "up to 27 images" in refusal.error["message"]
    for history, words in [(True, "max_images is 8"), ({"ful": 1}, "did you mean 'full'")]:
        media = {"max_images": 8, "image_history": history}
        with pytest.raises(ConfigError, match=words):
            parse_settings({"models": [scripted_model(media=media)]})


def test_a_photo_gets_the_room_that_is_free_or_the_context_error(server):
    photo = image_part(scene(0, (1600, 1200)), "JPEG")
    base = read(server, text="").json["count"]

    def leaving(free):
        return asking(" a" * (4096 - base - free), photo)

    assert server.chat(model="eyes", messages=leaving(470)).status == 200
    assert 300 < server.backend.generations[-1].media[0].tokens < 470
    assert (
        server.chat(model="eyes", messages=leaving(40)).error["code"] == "context_length_exceeded"
    )


def test_a_photo_gets_the_room_that_small_images_leave(server):
    icons = [image_part(scene(seed, (56, 56))) for seed in range(11)]
    answer = read(server, *icons, image_part(scene(0, (1600, 1200)), "JPEG"))
    assert answer.json["media_tokens"][-1] > 900


def test_many_pages_are_put_in_place_off_the_event_loop(server, monkeypatch):
    threads, with_contents = [], documents.insert_contents

    def watched(*arguments):
        threads.append(threading.current_thread())
        return with_contents(*arguments)

    monkeypatch.setattr(documents, "insert_contents", watched)
    read(server, file_part(pdf("a")))
    assert "300 of them are pages" in read(server, file_part(pdf(*"a" * 300))).error["message"]
    assert threads[0] is not threads[1]
