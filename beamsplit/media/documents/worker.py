"""The program that does one task on one PDF. Only it loads PDFium, which a bad file can crash."""

import resource
import sys

from beamsplit.errors import InvalidRequest, TooLarge
from beamsplit.media.documents import pdf
from beamsplit.media.documents.messages import Refusal, Task, receive, send


def main() -> None:
    task: Task = next(receive(sys.stdin.buffer, Task))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A core dump would hold the client's file.
    # The replica enforces the deadline. This ends a worker whose replica has died.
    resource.setrlimit(resource.RLIMIT_CPU, (task.cpu_s, task.cpu_s))
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_AS, (task.memory_bytes, task.memory_bytes))
    try:
        for answer in pdf.draw(task) if task.drawings else pdf.read(task):
            send(sys.stdout.buffer, answer)
    except InvalidRequest as error:
        send(sys.stdout.buffer, Refusal(error.message, isinstance(error, TooLarge)))
    except MemoryError:
        problem = f"it needs more memory than the limit of {task.memory_bytes:,} bytes"
        send(sys.stdout.buffer, Refusal(problem, too_large=True))


if __name__ == "__main__":
    main()
