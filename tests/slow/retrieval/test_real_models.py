"""Real checkpoints give what sentence-transformers gives, whatever else is in the batch."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoModel, AutoProcessor

from tests.pictures import data_url, disc, encoded, image_part
from tests.slow.retrieval.engines import ENGINES, SOURCES, served
from tests.support.downloads import downloaded

TOLERANCE = 1e-4
QUERY = "When does the night ferry leave?"
SENTENCES = [
    "The night ferry leaves the harbour at eleven.",
    "query: how long does bread keep?",
    "  Spaces at both ends, and\ta tab.\n",
    "Café naïve, Ærøskøbing, 東京, 🙂",
    "INVOICE 2041: 3 x £19.99",
    "a",
    "",
]
# The longest of these are over every model's limit.
TEXTS = SENTENCES + [" ".join(random.Random(n).choices(SENTENCES, k=n)) for n in (2, 5, 14, 40, 90)]


@pytest.fixture(scope="module", params=ENGINES)
def server(request):
    models = [{"name": name, "source": downloaded(source)} for name, source in SOURCES.items()]
    with served(request.param, models) as endpoint:
        yield endpoint


def embed(server, model, inputs, **fields):
    answer = server.send("/v1/embeddings", {"model": model, "input": inputs, **fields})
    assert answer.status == 200, answer.text
    return np.array([item["embedding"] for item in answer.json["data"]])


def worst_error(ask, expected):
    """Of each text alone, of all in one request, and of all in requests that come at once."""
    runs = [np.concatenate([ask([text]) for text in TEXTS]), ask(TEXTS)]
    with ThreadPoolExecutor(len(TEXTS)) as pool:
        runs.append(np.concatenate(list(pool.map(lambda text: ask([text]), TEXTS))))
    error = max(np.abs(run - expected).max() for run in runs)
    print(f"The largest difference is {error:.1e}.")
    return error


@pytest.mark.parametrize("name", ["minilm", "e5"])
def test_embeddings_equal_sentence_transformers(server, name):
    expected = SentenceTransformer(SOURCES[name], device="cpu").encode(TEXTS)
    assert (
        worst_error(lambda texts: embed(server, name, texts, truncate=True), expected) < TOLERANCE
    )
    assert server.send("/v1/embeddings", {"model": name, "input": TEXTS}).status == 400


def test_scores_equal_sentence_transformers(server):
    def ask(documents):
        body = {"model": "marco", "query": QUERY, "documents": documents, "truncate": True}
        results = sorted(server.send("/v1/rerank", body).json["results"], key=lambda r: r["index"])
        return np.array([result["relevance_score"] for result in results])

    expected = CrossEncoder(SOURCES["marco"], device="cpu").predict([(QUERY, t) for t in TEXTS])
    assert worst_error(ask, expected) < TOLERANCE


def test_siglip_matches_each_picture_to_its_caption(server):
    pictures = [disc("red"), disc("blue", (300, 500))]
    captions = ["A red circle.", "A blue circle.", "A dog on a beach."]
    inputs = [image_part(pictures[0]), *captions, {"image": data_url(encoded(pictures[1]))}]
    vectors = embed(server, "siglip", inputs)
    images, texts = vectors[[0, -1]], vectors[1:-1]
    assert (images @ texts.T).argmax(1).tolist() == [0, 1]

    batch = AutoProcessor.from_pretrained(SOURCES["siglip"])(
        text=captions, images=pictures, padding="max_length", return_tensors="pt"
    )
    with torch.no_grad():
        expected = AutoModel.from_pretrained(SOURCES["siglip"])(**batch)
    np.testing.assert_allclose(texts, expected.text_embeds, atol=TOLERANCE)
    # The media tier scales a picture itself, so its pixels differ a little from the processor's.
    assert (images * expected.image_embeds.numpy()).sum(1).min() > 0.99

    messages = [{"role": "user", "content": [image_part(pictures[0]), {"text": ""}]}]
    np.testing.assert_allclose(
        embed(server, "siglip", None, messages=messages), images[:1], atol=TOLERANCE
    )


def test_siglip_matches_a_photo_to_its_caption(server, public_data):
    photo = data_url((public_data / "exif" / "Landscape_6.jpg").read_bytes(), "image/jpeg")
    captions = ["a waterfall seen from behind", "a plate of pasta", "a city street at night"]
    image, *texts = embed(server, "siglip", [{"image": photo}, *captions])
    assert np.argmax(texts @ image) == 0
