"""OpenAI's routes, as one plug-in for the application."""

from beamsplit.api.http.errors import envelope
from beamsplit.api.http.exchange import ApiProtocol
from beamsplit.api.openai import completions, detokenize, models
from beamsplit.api.openai.chat import routes as chat
from beamsplit.api.openai.responses import routes as responses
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
    envelope,
)
