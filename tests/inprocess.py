"""The real HTTP application, media service and engines in one process, with no Ray between."""

import asyncio
import threading
from collections import defaultdict
from contextlib import aclosing, contextmanager, suppress

import uvicorn

from beamsplit.admission.states import ModelState
from beamsplit.api.app import create_app
from beamsplit.checkpoint import Checkpoint
from beamsplit.engines.protocol import load_engine
from beamsplit.media.service import MediaService
from beamsplit.metrics import Metrics
from beamsplit.pipeline.gateway import Gateway
from beamsplit.settings import parse_settings
from tests.servers import Endpoint, eventually, free_port


class LocalBackend:
    def __init__(self, settings):
        self.models = {model.name: model for model in settings.models}
        self.media = MediaService(settings.media)
        self.checkpoints, self.engines = {}, {}
        self.generations = []

    def checkpoint(self, model):
        if model not in self.checkpoints:
            self.checkpoints[model] = Checkpoint(self.models[model])
        return self.checkpoints[model]

    async def prepare(self, model, part, room, image_count):
        return await self.media.prepare(part, self.checkpoint(model), room, image_count)

    async def read(self, part):
        return await self.media.read(part)

    async def render(self, model, pages, rooms, image_count):
        return await self.media.render(pages, self.checkpoint(model), rooms, image_count)

    async def write_reply(self, model, generation, sink, **options):
        """Tests override `generate`, since a generator is the shortest way to script a reply."""
        async with aclosing(self.generate(model, generation, **options)) as deltas:
            async for delta in deltas:
                sink(delta)
                if delta.finish_reason:
                    return

    async def generate(self, model, generation, *, stream, affinity, on_taken):
        on_taken("local", None)
        if model not in self.engines:
            self.engines[model] = load_engine(self.checkpoint(model))
        self.generations.append(generation)
        async with aclosing(self.engines[model].generate(generation)) as deltas:
            async for delta in deltas:
                yield delta

    async def pool(self, model, inputs, request_id, on_taken):
        on_taken("local", None)
        if model not in self.engines:
            self.engines[model] = load_engine(self.checkpoint(model))
        return await self.engines[model].pool(inputs)

    async def states(self):
        failed = {n: getattr(self.engines.get(n), "failed_adapters", {}) for n in self.models}
        return {name: ModelState("ready", 1, failed_adapters=failed[name]) for name in failed}


def recording_metrics(records):
    """Metrics that append each (value, tags) to `records[name]`."""

    class Recorder:
        def __init__(self, name, *_, **__):
            self.name = name

        def inc(self, value, tags):
            assert value > 0, "Ray's counters raise"
            self.observe(value, tags)

        def observe(self, value, tags):
            records[self.name].append((value, tags))

    return Metrics(Recorder, Recorder)


def cancelled_on_hang_up(app):
    """Serve cancels a request whose client has gone. Bare uvicorn lets it run."""

    async def wrapped(scope, receive, send):
        if scope["type"] != "http":
            await app(scope, receive, send)
            return
        messages = asyncio.Queue()
        request = asyncio.create_task(app(scope, messages.get, send))

        async def watch():
            while (message := await receive())["type"] != "http.disconnect":
                messages.put_nowait(message)
            request.cancel()

        watching = asyncio.create_task(watch())
        with suppress(asyncio.CancelledError):
            await request
        watching.cancel()

    return wrapped


@contextmanager
def serving(
    args, backend=LocalBackend, hang_ups=False, host="127.0.0.1", takes_over=False, **wiring
):
    """Yields an `Endpoint` that also has `backend`, `metrics` and `settings`, given config `args`.

    `wiring` goes to the gateway, as `shared` and `queue_of` do from an ingress replica.
    `host` is where the application is told that it listens. It really listens on loopback.
    With `takes_over` it looks for jobs that no ingress runs, as an ingress replica does."""
    settings, port = parse_settings(args), free_port()
    endpoint = Endpoint(f"http://127.0.0.1:{port}")
    endpoint.backend, endpoint.metrics = backend(settings), defaultdict(list)
    endpoint.settings = settings
    metrics = recording_metrics(endpoint.metrics)
    gateway = Gateway(settings, endpoint.backend, metrics, **wiring)
    endpoint.app = app = create_app(gateway, host=host)
    app = cancelled_on_hang_up(app) if hang_ups else app
    server = uvicorn.Server(
        uvicorn.Config(app, port=port, log_level="error", timeout_graceful_shutdown=1)
    )

    async def run():
        # As an ingress replica does, or a slow first read would turn a good key away.
        await gateway.teams.load()
        endpoint.loop, running = asyncio.get_running_loop(), asyncio.create_task(server.serve())
        while takes_over and not (await asyncio.wait([running], timeout=0.1))[0]:
            await endpoint.app.state.jobs.take_over()
        await running

    def run_loop():
        with asyncio.Runner(loop_factory=server.config.get_loop_factory()) as runner:
            runner.run(run())

    thread = threading.Thread(target=run_loop, daemon=True)
    thread.start()
    eventually(lambda: server.started)
    try:
        yield endpoint
    finally:
        server.should_exit = True
        thread.join()
