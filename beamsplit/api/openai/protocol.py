"""OpenAI's endpoints, as one plug-in for the application."""

from beamsplit.api.http.context import ApiProtocol
from beamsplit.api.http.errors import make_envelope
from beamsplit.api.openai import completions, detokenize, models
from beamsplit.api.openai.chat import handlers as chat
from beamsplit.api.openai.responses import handlers as responses
from beamsplit.api.openai.responses.background import BACKGROUND
from beamsplit.api.openai.retrieval import embeddings, rerank

OPENAI = ApiProtocol(
    [
        chat.router,
        responses.router,
        completions.router,
        detokenize.router,
        embeddings.router,
        rerank.router,
        models.router,
    ],
    "/v1",
    make_envelope,
    ["/tokenize", "/detokenize", "/v1/responses/input_tokens"],
    [BACKGROUND],
)
