"""A request that offers to change protocol is answered over HTTP/1.1, with its body."""

import http.client
import threading

import pytest
import uvicorn
from fastapi import FastAPI, Request, Response, WebSocket
from uvicorn.config import HTTP_PROTOCOLS
from websockets.sync.client import connect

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


@pytest.fixture(scope="module")
def port():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(HTTP_PROTOCOLS, "auto", HTTP_PROTOCOLS["auto"])
        ignore_upgrade_offers()
        server = uvicorn.Server(uvicorn.Config(app, port=(port := free_port()), log_level="error"))
        thread = threading.Thread(target=server.run, daemon=True)
        thread.start()
        eventually(lambda: server.started)
    yield port
    server.should_exit = True
    thread.join()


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
