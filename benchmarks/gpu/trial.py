"""What a workload is, and what one measurement of it is given."""

import random
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from benchmarks.gpu.contenders import BEAMSPLIT, NAMES, RUST, Contender
from benchmarks.load import CHAT, Run, in_turn

Figures = dict[str, float]


@dataclass
class Trial:
    contender: Contender
    chance: random.Random
    """Seeded alike for every contender, and differently for each workload and repeat."""
    seconds: float
    """How long a fleet of agents works."""
    cpu: Figures = field(default_factory=dict)
    """Milliseconds a request in each kind of process, from `measure`."""

    @property
    def model(self) -> str:
        return self.contender.text_model

    async def send(
        self, bodies: Sequence[bytes], clients: int, path: str = CHAT, model: str = "text"
    ) -> Run:
        return await in_turn(self.contender.url(model), bodies, clients, path)

    async def measure(
        self, bodies: Sequence[bytes], clients: int, path: str = CHAT, model: str = "text"
    ) -> Run:
        """Sends the requests, and records where the CPU went meanwhile."""
        before, own = self.contender.cpu_s(), time.process_time()
        run = await self.send(bodies, clients, path, model)
        own = time.process_time() - own
        spent = self.contender.cpu_s() - before + Counter({"load generator": own})
        self.cpu = {role: 1000 * seconds / len(bodies) for role, seconds in spent.items()}
        return run

    @property
    def serving_cpu_ms(self) -> float:
        """For a request, in every process but vLLM's engine core, which all contenders share."""
        return sum(ms for role, ms in self.cpu.items() if role not in ("engine", "load generator"))


@dataclass(frozen=True)
class Workload:
    name: str
    run: Callable[[Trial], Awaitable[Figures]]
    targets: dict[str, str] = field(default_factory=dict)
    """For a figure, a bound on Beamsplit's over the peer's, such as "≥ 0.97"."""
    peer: str = RUST
    contenders: tuple[str, ...] = NAMES
    model: str = "text"
    replicas: int = 1
    repeats: bool = False
    """It is short, and so noisy enough to run several times."""
    settle_s: float = 0
    """For the requests that it cancels to leave the server."""
    is_gpu_bound: bool = False
    """The contenders run at the same time, each on its own simulated GPU."""

    def takes(self, contender: str) -> bool:
        return (BEAMSPLIT if contender.startswith(BEAMSPLIT) else contender) in self.contenders
