"""Both SDKs run a batch on real models, with photos among its lines."""

import anthropic

from tests.pictures import asking, disc, encoded, image_part
from tests.servers import KEY, eventually
from tests.support.batches import get_text, make_line, run_batch

COLOUR = "What colour is the circle?"
FRANCE = [{"role": "user", "content": "What is the capital of France?"}]
FIELDS = {"model": "auto", "temperature": 0, "max_tokens": 12}


def test_openais_sdk_runs_a_batch(endpoint):
    lines = [
        make_line("red", FIELDS | {"messages": asking(COLOUR, image_part(disc("red"), "JPEG"))}),
        make_line("paris", FIELDS | {"messages": FRANCE}),
    ]
    _, output, errors = run_batch(endpoint.client, lines, timeout_s=300)
    assert (len(output), errors) == (2, [])
    assert all(result["custom_id"] in get_text(result).lower() for result in output)


def test_anthropics_sdk_runs_a_batch_that_names_an_uploaded_photo(endpoint):
    claude = anthropic.Anthropic(base_url=endpoint.url, api_key=KEY, max_retries=0)
    photo = claude.files.upload(file=("disc.jpg", encoded(disc("blue"), "JPEG")))
    image = {"type": "image", "source": {"type": "file", "file_id": photo.id}}
    request = {"custom_id": "blue", "params": FIELDS | {"messages": asking(COLOUR, image)}}
    batch = (batches := claude.messages.batches).create(requests=[request])
    eventually(lambda: batches.retrieve(batch.id).processing_status == "ended", 300)
    (answer,) = batches.results(batch.id)
    assert "blue" in answer.result.message.content[0].text.lower()
