"""What an ingress does while a replica holds a reply: it frees the slot, and looks for another."""

import asyncio
from dataclasses import replace

from beamsplit.admission.reservation import Reservation
from beamsplit.generation import Ask, Delta, Generation, Sink

# By then the replica's own report shows that it is full.
MOVE_AFTER_S = 1.5


class _Moved(Exception):
    pass


def follow_holds(ask: Ask, reservation: Reservation) -> Ask:
    """Wraps one choice's `ask`, and keeps its replica's notices from the sink.

    A reply that has not begun moves to a replica with a vacancy. Its time on hold counts there, as
    it does after a failover."""
    read_clock = asyncio.get_running_loop().time
    held_since: float | None = None

    async def ask_one_replica(generation: Generation, sink: Sink) -> None:
        is_held = has_begun = False
        may_move_at = read_clock() + MOVE_AFTER_S

        def take(delta: Delta) -> None:
            nonlocal is_held, has_begun, held_since
            if is_held != bool(delta.is_held):
                is_held = not is_held
                reservation.count_held(1 if is_held else -1)
            if delta.is_held is None:
                has_begun = True
                sink(delta)
            elif is_held and not has_begun:
                held_since = read_clock() if held_since is None else held_since
                if read_clock() >= may_move_at and reservation.has_vacancy(generation):
                    raise _Moved

        try:
            await ask(generation, take)
        finally:
            if is_held:
                reservation.count_held(-1)

    async def ask_and_move(generation: Generation, sink: Sink) -> None:
        while True:
            if held_since is not None:
                generation = replace(generation, held_s=max(read_clock() - held_since, 1e-3))
            try:
                return await ask_one_replica(generation, sink)
            except _Moved:
                pass

    return ask_and_move
