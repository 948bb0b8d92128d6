"""What a model reads of files as people really send them, in each of the three protocols."""

import io

import av
import numpy as np
import pytest

from tests.inprocess import serving
from tests.pictures import asking, data_url, encoded, scene
from tests.scripted import scripted_model
from tests.support.offices import deck_file, word_file, workbook_file
from tests.support.pdfs import pdf, placed, scanned, stamped_scan, unmapped_pdf, with_page_spoilt
from tests.tiny import tiny_checkpoint

IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
PATHS = ["/v1/chat/completions", "/v1/responses", "/v1/messages"]
STAMP = (20, 20, "Electronically signed and certified on 2024-05-01, ref. 77")
AMENDED = pdf("Terms", "The fee is 400.", "Signed", stamped_scan(), stamped_scan(STAMP))
PRICES = "Café;3,50 €".encode("cp1252")
TIFF = encoded(scanned("ONE"), "TIFF", save_all=True, append_images=[scanned("TWO")])
PICTURE = encoded(scene(0, (56, 56)))
ILLUSTRATED = word_file("Before", lambda file: file.add_picture(io.BytesIO(PICTURE)), "After")


def statement(x):
    header = [(72, 700, "Date"), (200, 700, "Paid out"), (300, 700, "Paid in")]
    return pdf(placed(*header, (72, 685, "1 May"), (x, 685, "900")))


def with_a_figure(canvas):
    canvas.drawInlineImage(scanned("CHART"), 72, 400, 200, 200)
    canvas.drawString(72, 380, "Sales")


READ = {
    "[Page 1]\n[A picture is here, which you cannot see.]\nSales\n[": pdf(with_a_figure),
    "83,190,556^{2}": pdf(placed((-200, 700, "83,190,556"), (200, 704, "2", 6))),
    "10^{6}": pdf(placed((-200, 700, "10"), (200, 704, "6", 6))),
    "| 1 May | 900 |  |": statement(200),
    "| 1 May |  | 900 |": statement(300),
    "Café;3,50 €": PRICES,
    "From Word": word_file("From Word"),
    "## From PowerPoint": deck_file("From PowerPoint"),
    "| From | Excel |": workbook_file(["From", "Excel"], [1, 2]),
    "]\nFrom **RTF**\n[": rb"{\rtf1\ansi From {\b RTF}\par}",
    "Before\n\n[A picture is here, which you cannot see.]": ILLUSTRATED,
}
REFUSED = {
    "a stamped scan": (pdf(stamped_scan(STAMP)), "is a scan"),
    "an amendment": (AMENDED, "on 2 of its 5 page(s), from number 4"),
    "junk": (unmapped_pdf("The fee is 500 dollars"), "no readable text"),
    "damage": (with_page_spoilt(pdf("One", "Fee 500\n" * 30), 2), "page 2 of the PDF is damaged"),
    "a TIFF": (TIFF, "is a scan"),
    "only a picture": (word_file(lambda file: file.add_picture(io.BytesIO(PICTURE))), "is a scan"),
}


@pytest.fixture(scope="module")
def server():
    source, media = str(tiny_checkpoint("qwen2-vl")), {"max_image_tokens": 64}
    engine_args = {"max_model_len": 4096}
    eyes = scripted_model("eyes", source=source, media=media, engine_args=engine_args)
    with serving({"models": [scripted_model("text"), eyes]}) as endpoint:
        yield endpoint


def document(file, label):
    source = {"type": "base64", "media_type": label, "data": data_url(file).partition(",")[2]}
    return {"type": "document", "source": source}


def send(server, path, file, model="text", label="application/octet-stream", **fields):
    url = data_url(file, label)
    if path == "/v1/responses":
        question = [{"role": "user", "content": [{"type": "input_file", "file_data": url}]}]
        body = {"input": question, "max_output_tokens": 1}
    else:
        chat_part = {"type": "file", "file": {"file_data": url}}
        part = document(file, label) if path == "/v1/messages" else chat_part
        body = {"messages": asking("?", part), "max_tokens": 1}
    return server.send(path, {"model": model, **body, **fields})


def prompt_of(server, answer):
    assert answer.status == 200, answer.text
    tokenizer = server.backend.checkpoint(answer.json["model"]).tokenizer
    return tokenizer.decode(server.backend.generations[-1].token_ids)


@pytest.mark.parametrize("path", PATHS)
class TestEachProtocol:
    @pytest.mark.parametrize("text", READ, ids=range(len(READ)))
    def test_a_text_model_reads_what_the_file_shows(self, server, path, text):
        assert text in prompt_of(server, send(server, path, READ[text]))

    def test_excels_csv_is_read_under_the_label_that_programs_give_it(self, server, path):
        answer = send(server, path, PRICES, label="text/csv;charset=iso-8859-1")
        assert "Café;3,50 €" in prompt_of(server, answer)

    @pytest.mark.parametrize("case", REFUSED)
    def test_a_text_model_refuses_what_it_cannot_read(self, server, path, case):
        file, cause = REFUSED[case]
        answer = send(server, path, file)
        assert answer.status == 400
        assert cause in answer.error["message"]

    def test_a_request_may_accept_unread_pages(self, server, path):
        assert "allow_unread_pages" in send(server, path, AMENDED).error["message"]
        answer = send(server, path, AMENDED, allow_unread_pages=True)
        assert prompt_of(server, answer).count("[This page is a picture") == 2
        assert answer.json["media_edits"]["pages_unread"] == 2

    @pytest.mark.parametrize(
        ("file", "label", "model", "images"),
        [
            (AMENDED, "application/pdf", "eyes", 5),
            (AMENDED, "text/plain", "eyes", 5),
            (pdf(*"a" * 200), "application/pdf", "text", 0),
            (pdf(*"a" * 40), "application/pdf", "eyes", 40),
            (pdf(*"a" * 199, stamped_scan()), "application/pdf", "eyes", 1),
            (TIFF, "image/tiff", "eyes", 2),
            (ILLUSTRATED, "application/msword", "eyes", 1),
        ],
        ids=["scans", "mislabelled", "long", "short", "long with a scan", "tiff", "picture"],
    )
    def test_auto_finds_a_model_that_can_take_it(self, server, path, file, label, model, images):
        answer = send(server, path, file, "auto", label)
        assert (prompt_of(server, answer).count(IMAGE), answer.json["model"]) == (images, model)


def test_a_picture_is_shown_in_its_place(server):
    assert f"Before\n{IMAGE}\n\nAfter" in prompt_of(
        server, send(server, PATHS[0], ILLUSTRATED, "eyes")
    )


def test_a_scan_that_a_tool_read_does_not_end_the_session(server):
    call = {"type": "tool_use", "id": "1", "name": "open", "input": {}}
    scan = document(AMENDED, "application/pdf")
    result = {"type": "tool_result", "tool_use_id": "1", "content": [scan]}
    messages = [*asking("?"), {"role": "assistant", "content": [call]}, *asking("!", result)]
    body = {"model": "text", "messages": messages, "max_tokens": 1}
    assert server.send("/v1/messages", body).json["media_edits"]["pages_unread"] == 2
    assert (
        server.send("/v1/messages", body | {"messages": messages + asking("?", scan)}).status == 400
    )


def test_a_tiff_of_several_pages_does_not_pass_for_one_image(server):
    part = {"type": "image_url", "image_url": {"url": data_url(TIFF, "image/tiff")}}
    answer = server.chat(model="eyes", messages=asking("?", part))
    assert (answer.status, "send it as a file" in answer.error["message"]) == (400, True)


@pytest.mark.parametrize(
    ("format", "codec", "options"),
    [
        ("webm", "libvpx-vp9", {}),
        ("webm", "libvpx", {"auto-alt-ref": "0"}),
        ("matroska", "ffv1", {}),
    ],
)
def test_a_clip_with_transparency_is_seen_on_white(server, format, codec, options):
    pixels = np.zeros((56, 112, 4), np.uint8)
    pixels[:, 56:] = (255, 0, 0, 255)
    with av.open(file := io.BytesIO(), "w", format) as container:
        stream = container.add_stream(codec, 2, options=options)
        stream.width, stream.height, stream.pix_fmt = 112, 56, "yuva420p"
        for _ in range(4):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgba")))
        container.mux(stream.encode())
    part = {"type": "video_url", "video_url": {"url": data_url(file.getvalue(), "video/webm")}}
    assert server.chat(model="eyes", messages=asking("?", part), max_tokens=1).status == 200
    frames = server.backend.generations[-1].media[0].pixels
    assert frames[:, :, 5].min() > 245
    assert np.abs(frames[:, :, -5] - np.array([255, 0, 0])).max() < 15
