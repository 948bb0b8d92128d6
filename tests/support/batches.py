"""Makes batches through OpenAI's SDK, reads their results, and holds their model back."""

import asyncio
import json

from tests.inprocess import LocalBackend
from tests.scripted import say
from tests.servers import eventually

CHAT = "/v1/chat/completions"
ENDED = ("completed", "failed", "expired", "cancelled")


class GatedBackend(LocalBackend):
    """Makes only `allowed` more deltas, and first raises each of `faults`, once."""

    def __init__(self, settings):
        super().__init__(settings)
        self.reset()

    def reset(self):
        self.allowed, self.faults, self.open = float("inf"), [], 0
        self.generations.clear()

    async def generate(self, model, *arguments, **options):
        self.open += 1
        try:
            async for delta in super().generate(model, *arguments, **options):
                while self.allowed <= 0 and not self.faults:  # noqa: ASYNC110 (another thread)
                    await asyncio.sleep(0.005)
                if self.faults:
                    raise self.faults.pop()
                self.allowed -= 1
                yield delta
        finally:
            self.open -= 1


def make_line(custom_id, body, url=CHAT):
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": body}


def make_sayings(count, **fields):
    """Lines to which a scripted model replies with their own `custom_id`."""
    return [make_line(f"n{i}", {"messages": say(f"n{i}"), **fields}) for i in range(count)]


def write_jsonl(lines):
    return "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines).encode()


def start_batch(client, lines, endpoint=CHAT, **options):
    data = lines if isinstance(lines, bytes) else write_jsonl(lines)
    file = client.files.create(file=("lines.jsonl", data), purpose="batch")
    return client.batches.create(
        input_file_id=file.id, endpoint=endpoint, completion_window="24h", **options
    )


def wait_for_batch(
    client, batch, is_ready=lambda batch: batch.status in ENDED, timeout_s=60, pause_s=0.03
):
    def poll():
        return is_ready(current := client.batches.retrieve(batch.id)) and current

    return eventually(poll, timeout_s, "the batch", pause_s)


def read_results(client, file_id):
    data = client.files.content(file_id).content if file_id else b""
    return [json.loads(line) for line in data.splitlines()]


def run_batch(client, lines, endpoint=CHAT, timeout_s=60, **options):
    """Returns the ended batch, its output and its errors."""
    ended = wait_for_batch(
        client, start_batch(client, lines, endpoint, **options), timeout_s=timeout_s
    )
    files = ended.output_file_id, ended.error_file_id
    return ended, *(read_results(client, file_id) for file_id in files)


def get_text(result):
    return result["response"]["body"]["choices"][0]["message"]["content"]
