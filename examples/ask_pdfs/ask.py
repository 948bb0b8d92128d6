"""Answer a question from some PDFs: python examples/ask_pdfs/ask.py QUESTION FILE...

One server embeds, reranks and answers: beamsplit serve --config examples/ask_pdfs/config.yaml
"""

import base64
import io
import os
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pypdfium2
from openai import OpenAI

PASSAGE_WORDS, OVERLAP_WORDS = 120, 20
BATCH, CANDIDATES = 256, 20

client = OpenAI(
    base_url=os.environ.get("BEAMSPLIT_URL", "http://127.0.0.1:8000/v1"),
    api_key=os.environ.get("BEAMSPLIT_API_KEY", "unused"),
)


class Passage(NamedTuple):
    path: Path
    page: int
    text: str


def passages_of(path):
    for number, page in enumerate(pypdfium2.PdfDocument(path), 1):
        words = page.get_textpage().get_text_bounded().split()
        if not words:
            print(f"Not indexed: page {number} of {path.name} has no text", file=sys.stderr)
        for start in range(0, len(words), PASSAGE_WORDS - OVERLAP_WORDS):
            yield Passage(path, number, " ".join(words[start : start + PASSAGE_WORDS]))


def embed(texts):
    vectors = []
    for start in range(0, len(texts), BATCH):
        batch = texts[start : start + BATCH]
        reply = client.embeddings.create(model="embed", input=batch, extra_body={"truncate": True})
        vectors += [item.embedding for item in reply.data]
    return np.array(vectors)


def best_of(candidates, question):
    texts = [passage.text for passage in candidates]
    body = {"model": "rerank", "query": question, "documents": texts, "truncate": True}
    ranking = client.post("/rerank", body=body, cast_to=object)
    return candidates[ranking["results"][0]["index"]]


def page_as_file(passage):
    """The model gets the whole page. A vision model would see its charts and tables too."""
    page, content = pypdfium2.PdfDocument.new(), io.BytesIO()
    page.import_pages(pypdfium2.PdfDocument(passage.path), [passage.page - 1])
    page.save(content)
    url = "data:application/pdf;base64," + base64.b64encode(content.getvalue()).decode()
    return {"type": "file", "file": {"filename": passage.path.name, "file_data": url}}


if len(sys.argv) < 3:
    sys.exit(__doc__)
question, *files = sys.argv[1:]

passages = [passage for file in files for passage in passages_of(Path(file))]
if not passages:
    sys.exit("These files have no text to index.")
index = embed([passage.text for passage in passages])

# The vectors are normalised, so their product is the cosine.
nearest = np.argsort(-index @ embed([question])[0])[:CANDIDATES]
best = best_of([passages[row] for row in nearest], question)

parts = [page_as_file(best), {"type": "text", "text": f"Answer from this file. {question}"}]
reply = client.chat.completions.create(
    model="answer", messages=[{"role": "user", "content": parts}], temperature=0, max_tokens=80
)
print(reply.choices[0].message.content.strip())
print(f"Source: {best.path.name}, page {best.page}")
