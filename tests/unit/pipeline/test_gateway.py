"""The pipeline with no HTTP around it, and as protocols plug in to it."""

import subprocess
import sys
from collections import defaultdict

import pytest
from fastapi import APIRouter
from fastapi.testclient import TestClient

from beamsplit.api.app import create_app
from beamsplit.api.http.context import ApiProtocol, Context
from beamsplit.api.openai.protocol import OPENAI
from beamsplit.conversation import Conversation, Message
from beamsplit.pipeline.gateway import Gateway
from beamsplit.pipeline.request import Request
from beamsplit.settings import parse_settings
from tests.inprocess import LocalBackend, recording_metrics
from tests.scripted import scripted_model
from tests.servers import ROOT


@pytest.fixture
def gateway():
    settings = parse_settings({"models": [scripted_model()]})
    return Gateway(settings, LocalBackend(settings), recording_metrics(defaultdict(list)))


def test_importing_the_pipeline_loads_no_http_or_ray():
    program = "import sys, beamsplit.pipeline.gateway; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True).split()
    assert {"fastapi", "starlette", "ray", "beamsplit.api"}.isdisjoint(loaded)


def test_a_new_protocol_gets_replies_and_errors_in_its_own_shapes(gateway):
    router = APIRouter()

    @router.get("/v1/plain")
    async def ask(text: str, limit: int, context: Context):
        conversation = Conversation((Message("user", (text,)),))
        request = Request(conversation, max_tokens=limit, max_tokens_param="limit")
        reply = await context.gateway.answer(request, context.lifetime)
        return (await reply.whole())[0].content

    plain = ApiProtocol([router], "/v1/plain", lambda error: {"wrong": error.param})
    client = TestClient(create_app(gateway, [plain, OPENAI]), "http://localhost")
    assert client.get("/v1/plain?text=SAY(Hi)END&limit=9").json() == "Hi"
    assert client.get("/v1/plain?text=Hi&limit=99999").json() == {"wrong": "limit"}
    assert client.get("/v1/nope").json()["error"]["type"] == "invalid_request_error"
