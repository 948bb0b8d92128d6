"""Models for the cluster tests, and clients that keep requests in flight while things break."""

import http.client
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from beamsplit import hub
from tests.scripted import ENGINE
from tests.servers import Answer, eventually
from tests.support.downloads import SMOLLM

CHAT = "/v1/chat/completions"


def scripted(name, source=None, **engine_args):
    source = source or hub.fetch_small_files(SMOLLM)
    return {"name": name, "source": str(source), "engine": ENGINE, "engine_args": engine_args}


def request(model, content="Count.", max_tokens=4, **fields):
    messages = [{"role": "user", "content": content}]
    return {"model": model, "messages": messages, "max_tokens": max_tokens, **fields}


def serving_pids(running):
    """The replica of each reply that the scripted engine has in progress."""
    return [int(marker.name.partition("-")[0]) for marker in running.iterdir()]


def counts_upwards(text):
    *numbers, _cut_short = text.split()
    return numbers == [str(number) for number in range(len(numbers))]


class Stream(threading.Thread):
    """One streamed reply, read in the background."""

    def __init__(self, endpoint, body):
        super().__init__(daemon=True)
        self.endpoint, self.events, self.keep_alives = endpoint, [], 0
        self.body = body | {"stream": True, "stream_options": {"include_usage": True}}
        self.start()

    def run(self):
        with self.endpoint.open(CHAT, self.body) as response:
            for line in response:
                self.keep_alives += line.startswith(b":")
                refusal = [line.decode()] if response.status != 200 else []
                self.events += refusal or Answer(200, {}, line.decode()).events

    @property
    def text(self):
        chunks = [event for event in self.events if isinstance(event, dict)]
        choices = [choice for chunk in chunks for choice in chunk.get("choices", [])]
        return "".join(choice["delta"].get("content") or "" for choice in choices)

    def wait_until_flowing(self):
        eventually(lambda: self.text or not self.is_alive(), 240, "the first token")
        assert self.text, self.events
        return self

    def finished(self):
        """Its text and token count, once it has ended as one unbroken reply."""
        self.join(600)
        *chunks, done = self.events
        assert done == "[DONE]"
        assert "error" not in chunks[-1]
        assert len({chunk["id"] for chunk in chunks}) == 1
        return self.text, chunks[-1]["usage"]["completion_tokens"]


@contextmanager
def held_open(endpoint, body):
    """Send a request, read nothing, and hang up on the way out."""

    def after_the_headers():
        # A hang-up after a late body is the one that HAProxy can miss.
        time.sleep(0.05)
        yield content

    content = json.dumps(body).encode()
    connection = http.client.HTTPConnection(endpoint.url.removeprefix("http://"))
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {endpoint.key}"}
    try:
        length = {"Content-Length": str(len(content))}
        connection.request("POST", CHAT, after_the_headers(), headers | length)
        yield
    finally:
        connection.close()


@contextmanager
def steady_load(send, clients, pause_s=0):
    """Each client calls `send` again and again. Yields the answers so far."""
    answers, done = [], threading.Event()

    def client():
        while not done.wait(pause_s):
            answers.append(send())

    with ThreadPoolExecutor(clients) as pool:
        jobs = [pool.submit(client) for _ in range(clients)]
        try:
            yield answers
        finally:
            done.set()
    for job in jobs:
        job.result()


def failures(answers):
    assert answers
    return [(answer.status, answer.text) for answer in answers if answer.status != 200]


def start_streams(endpoint, model, count, tokens):
    fields = {"temperature": 0, "ignore_eos": True}
    bodies = [request(model, f"Count {n}.", tokens, **fields) for n in range(count)]
    return [each.wait_until_flowing() for each in [Stream(endpoint, b) for b in bodies]]
