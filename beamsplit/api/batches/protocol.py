"""The endpoints of files and batches, as one plug-in for the application."""

from beamsplit.api.batches import anthropic, files, openai
from beamsplit.api.http.context import ApiProtocol
from beamsplit.api.http.errors import make_envelope

FILES_AND_BATCHES = ApiProtocol(
    [files.router, openai.router, anthropic.router],
    "/v1",
    make_envelope,
    ["/v1/files", "/v1/batches", anthropic.PATH],
    [openai.BATCHES, anthropic.MESSAGE_BATCHES],
)
