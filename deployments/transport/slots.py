"""How many calls a model's replica takes at once, and how many may wait for it.

Serve wants both numbers before a replica starts, but vLLM chooses its own to suit the GPU. So Serve
is given limits that are never reached, and each replica publishes its engine's number.
"""

QUEUED_PER_SLOT = 4
SHORTEST_QUEUE = 64
# Serve's `max_ongoing_requests` for a model whose engine will choose.
ENGINE_CHOOSES = 32_768
# Stands in for the engine's number while the model has no replica. It is vLLM's for a small GPU.
ASSUMED_SLOTS = 256


def choose_queue_length(slots: int) -> int:
    """Returns how many calls may wait at each ingress, if each replica has this many slots."""
    return max(SHORTEST_QUEUE, QUEUED_PER_SLOT * slots)
