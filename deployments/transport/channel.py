"""The token channel: one WebSocket from each model replica to each ingress replica that asks it.

A reply is still one Serve call, open until the reply ends, so that routing, queue limits, draining
and autoscaling count it. Only its tokens come this way, those of every reply in one frame.
"""

from dataclasses import dataclass, field

import msgspec

from beamsplit.generation import Delta

SECRET_HEADER = "x-channel-secret"

Frame = list[tuple[int, Delta | None]]
"""Each reply's number, with None once the replica has taken it and then its deltas."""

encode_frame = msgspec.msgpack.Encoder().encode
decode_frame = msgspec.msgpack.Decoder(Frame).decode


@dataclass(frozen=True, slots=True)
class ReplyAddress:
    url: str
    secret: str = field(repr=False)
    """It travels only in the ingress's own calls, so only the graph's replicas can connect."""
    reply: int
