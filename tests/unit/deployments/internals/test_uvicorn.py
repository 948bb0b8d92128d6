"""A request that offers to change protocol is answered over HTTP/1.1, with its body."""

import asyncio
import http.client
import threading
from unittest import mock

import pytest
import uvicorn
from fastapi import FastAPI, Request, Response, WebSocket
from uvicorn.config import HTTP_PROTOCOLS
from websockets.sync.client import connect

from deployments.internals.uvicorn import ResponseTransport, offer_chunk_writers
from deployments.uvicorn_internals import ignore_upgrade_offers
from tests.servers import eventually, free_port

OFFER = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAEAAEAA"}

app = FastAPI()


@app.post("/echo")
async def echo(request: Request):
    return Response(request.url.query.encode() + await request.body())


@app.websocket("/socket")
async def greet(socket: WebSocket):
    await socket.accept()
    await socket.send_text("hello")


class Chunks(Response):
    """Says, in chunks, when it was given a writer."""

    async def __call__(self, scope, receive, send):
        async def open_writer():
            return scope["open_chunk_writer"]()

        early = await open_writer()
        await send({"type": "http.response.start", "status": 200})
        elsewhere = await asyncio.to_thread(asyncio.run, open_writer())
        write = await open_writer()
        await send({"type": "http.response.body", "body": b"sent, ", "more_body": True})
        write(f"early: {early}, on another thread: {elsewhere}".encode())
        await send({"type": "http.response.body", "body": b"."})
        write(b"This would spoil the next response.")


@app.get("/chunks")
async def write_chunks():
    return Chunks()


@pytest.fixture(scope="module")
def port(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(HTTP_PROTOCOLS, "auto", HTTP_PROTOCOLS["auto"])
        getattr(request, "param", offer_chunk_writers)()
        server = uvicorn.Server(uvicorn.Config(app, port=(port := free_port()), log_level="error"))
        thread = threading.Thread(target=server.run, daemon=True)
        thread.start()
        eventually(lambda: server.started)
    yield port
    server.should_exit = True
    thread.join()


def test_a_chunk_is_written_directly_only_where_that_is_safe(port):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    for _ in range(2):
        connection.request("GET", "/chunks")
        assert connection.getresponse().read() == b"sent, early: None, on another thread: None."
    connection.close()


@pytest.mark.parametrize("port", [ignore_upgrade_offers, offer_chunk_writers], indirect=True)
def test_a_body_arrives_however_it_is_sent_and_the_connection_is_kept(port):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    for body in (b"", b"short", b"long" * 500_000, [b"in ", b"chunks"]):
        connection.request("POST", "/echo?q", body, OFFER)
        sent = body if isinstance(body, bytes) else b"".join(body)
        assert connection.getresponse().read() == b"q" + sent

    # Here the body shares a packet with the headers.
    lines = ["POST /echo HTTP/1.1", "Host: x", "Content-Length: 4", *map(": ".join, OFFER.items())]
    connection.sock.sendall("\r\n".join([*lines, "", "both"]).encode())
    response = http.client.HTTPResponse(connection.sock)
    response.begin()
    assert response.read() == b"both"
    connection.close()


def test_a_websocket_is_still_upgraded(port):
    with connect(f"ws://127.0.0.1:{port}/socket", proxy=None) as socket:
        assert socket.recv() == "hello"


@pytest.mark.parametrize("then", ["body", "nothing", "close"])
async def test_headers_share_a_write_with_the_body_but_never_wait_for_it(then):
    real = mock.Mock(**{"is_closing.return_value": False})
    transport = ResponseTransport(real)
    transport.write(b"head")
    if then == "body":
        transport.write(b"body")
    elif then == "close":
        transport.close()
    await asyncio.sleep(0)
    made = [call for call in real.mock_calls if call != mock.call.is_closing()]
    written = mock.call.writelines((b"head", b"body") if then == "body" else (b"head",))
    assert made == [written, *[mock.call.close()] * (then == "close")]
