"""The program that does one task on one file. Only it loads the libraries that a file can crash."""

import gc
import resource
import sys
from collections.abc import Iterator
from importlib import import_module

from beamsplit.errors import InvalidRequest, TooLarge
from beamsplit.media.documents.messages import (
    Answer,
    PageRead,
    Refusal,
    Task,
    TextRead,
    receive,
    send,
)

# Each has `read` and `draw`. A task imports only its own, which is most of a small file's cost.
READERS = {"pdf": "pdf.reader", "office": "office.reader", "tiff": "pictures"}


def main() -> None:
    task: Task = next(receive(sys.stdin.buffer, Task))
    gc.disable()  # Importing makes many objects and no garbage.
    reader = import_module(f"beamsplit.media.documents.{READERS[task.kind]}")
    gc.freeze()
    gc.enable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A core dump would hold the client's file.
    # The replica enforces the deadline. This ends a worker whose replica has died.
    resource.setrlimit(resource.RLIMIT_CPU, (task.cpu_s, task.cpu_s))
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_AS, (task.memory_bytes, task.memory_bytes))
    try:
        for answer in reader.draw(task) if task.drawings else _count(reader.read(task), task):
            send(sys.stdout.buffer, answer)
    except InvalidRequest as error:
        send(sys.stdout.buffer, Refusal(error.message, isinstance(error, TooLarge)))
    except MemoryError:
        problem = f"it needs more memory than the limit of {task.memory_bytes:,} bytes"
        send(sys.stdout.buffer, Refusal(problem, too_large=True))
    except RecursionError:
        send(sys.stdout.buffer, Refusal("its contents are nested too deeply", too_large=True))


def _count(answers: Iterator[TextRead | PageRead], task: Task) -> Iterator[Answer]:
    characters = 0
    for number, answer in enumerate(answers, 1):
        if (characters := characters + len(answer.text)) > task.max_characters:
            location = f" by page {number}" if isinstance(answer, PageRead) else ""
            raise TooLarge(
                f"it has {characters:,} characters{location}; the limit is {task.max_characters:,}"
            )
        yield answer


if __name__ == "__main__":
    main()
