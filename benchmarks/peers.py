"""The peers that are Serve applications: `python -m benchmarks.peers NAME PORT [LLM_CONFIG]`."""

import asyncio
import json
import signal
import sys
import time
from collections.abc import AsyncIterator

import orjson
import ray
from ray import serve
from starlette.requests import Request
from starlette.responses import StreamingResponse

from benchmarks.clock import TICK_S

ROOMY = {"max_ongoing_requests": 1024, "logging_config": {"enable_access_log": False}}


@serve.deployment(**ROOMY)
class Ticker:
    async def __call__(self, tokens: int) -> AsyncIterator[str]:
        start = time.monotonic()
        for count in range(1, tokens + 1):
            if (early_s := start + count * TICK_S - time.monotonic()) > 0:
                await asyncio.sleep(early_s)
            yield " word"


@serve.deployment(**ROOMY)
class Relay:
    """The plain way to stream through Serve: a message for each token, and no other work."""

    def __init__(self, ticker: serve.handle.DeploymentHandle) -> None:
        self._ticker = ticker.options(stream=True)

    async def __call__(self, request: Request) -> StreamingResponse:
        tokens = (await request.json())["max_tokens"]
        return StreamingResponse(self._events(tokens), media_type="text/event-stream")

    async def _events(self, tokens: int) -> AsyncIterator[bytes]:
        count = 0
        async for text in self._ticker.remote(tokens):
            count += 1
            yield b"data: %b\n\n" % orjson.dumps({"choices": [{"delta": {"content": text}}]})
        yield b"data: %b\n\n" % orjson.dumps({"choices": [], "usage": {"completion_tokens": count}})


def relay() -> serve.Application:
    return Relay.bind(Ticker.bind())


def ray_serve_llm(config: str) -> serve.Application:
    from ray.serve.llm import build_openai_app

    return build_openai_app({"llm_configs": [json.loads(config)]})


def main(name: str, port: str, *arguments: str) -> None:
    # Ray counts CPUs only to place replicas, and the defaults ask for more than a laptop has.
    ray.init(address="local", num_cpus=6, include_dashboard=False, object_store_memory=2**30)
    serve.start(http_options={"host": "127.0.0.1", "port": int(port)})
    serve.run({"relay": relay, "ray_serve_llm": ray_serve_llm}[name](*arguments))
    print(f"Ready at {port}", flush=True)
    signal.pause()


if __name__ == "__main__":
    # By its own name, so that replicas import the classes and do not unpickle a copy.
    from benchmarks import peers

    peers.main(*sys.argv[1:])
