"""A process that compiles grammars. Unlike a thread, it can be given limits, and be stopped."""

import os
import resource
import signal
import sys
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from subprocess import DEVNULL
from traceback import format_exc

import psutil

from beamsplit.conversation import Conversation
from beamsplit.errors import InvalidRequest, Unavailable
from beamsplit.prompts.grammar.constraints import Constrainer, Constraint
from beamsplit.prompts.tools.dialects import Thinking
from beamsplit.runtime.sandbox import start_worker
from beamsplit.settings import GrammarSettings

Job = tuple[Constrainer, Conversation, Thinking]
Outcome = Constraint | InvalidRequest


class Worker:
    """The parent's end. `wait_until_ready` and `compile` block, and `kill` ends their wait."""

    def __init__(self) -> None:
        self._pipe, theirs = Pipe()
        self._is_ready = False
        with theirs:
            end = theirs.fileno()
            self._process = start_worker(__name__, str(end), stdin=DEVNULL, pass_fds=[end])

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def wait_until_ready(self) -> None:
        try:
            self._is_ready = self._is_ready or self._pipe.recv()
        except (EOFError, OSError):
            raise Unavailable("The process that compiles grammars did not start.") from None

    def compile(self, job: Job, limits: GrammarSettings) -> Outcome:
        try:
            self._pipe.send((job, limits))
            outcome: Outcome | RuntimeError = self._pipe.recv()
        except (EOFError, OSError):
            return _explain_overrun(job[1], limits, -self._process.wait())
        if isinstance(outcome, RuntimeError):
            raise outcome
        return outcome

    def kill(self) -> None:
        self._process.kill()


def _explain_overrun(
    conversation: Conversation, limits: GrammarSettings, ending: int
) -> InvalidRequest:
    if ending == signal.SIGPROF:
        limit = f"{limits.cpu_s:g} s of CPU time (ingress.grammar.cpu_s)"
    elif ending in (signal.SIGABRT, signal.SIGSEGV):
        limit = f"{limits.memory_bytes:,} bytes of memory (ingress.grammar.memory_bytes)"
    else:
        raise Unavailable("The process that compiles grammars was stopped; ask again.")
    output = conversation.output
    param = output.param if output and not conversation.tools else "tools"
    return InvalidRequest(
        f"{param}: compiling the grammar takes more than the limit of {limit}; "
        "send fewer or simpler schemas and patterns.",
        param,
    )


def _serve(pipe: Connection) -> None:
    """Compiles one job at a time, until the parent has gone."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(EOFError, OSError):
        pipe.send(True)
        while True:
            pipe.send(_run_within_limits(*pipe.recv()))


def _run_within_limits(job: Job, limits: GrammarSettings) -> Outcome | RuntimeError:
    """Runs a job under limits on CPU time and memory.

    The kernel ends the process at either limit, even in the middle of llguidance's code."""
    constrainer, conversation, thinking = job
    unlimited = resource.getrlimit(resource.RLIMIT_DATA)
    if sys.platform == "linux":
        ceiling = psutil.Process().memory_info().data + limits.memory_bytes
        resource.setrlimit(resource.RLIMIT_DATA, (ceiling, unlimited[1]))
    signal.setitimer(signal.ITIMER_PROF, limits.cpu_s)
    try:
        return constrainer.constrain(conversation, thinking)
    except InvalidRequest as refusal:
        return refusal
    except MemoryError:
        os.abort()  # As llguidance does when it runs out.
    except Exception:
        return RuntimeError(format_exc())
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_DATA, unlimited)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
