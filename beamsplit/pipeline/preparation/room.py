"""Shares out, among a prompt's images and clips, the context that its text leaves."""

from collections.abc import Sequence

from beamsplit.generation import Media, MediaPart
from beamsplit.media.plans import LOW_DETAIL_TOKENS
from beamsplit.prompts.prompter import Prompt
from beamsplit.settings import ImageHistory

# A reply of unstated length is left this much of the context, or of what is free if that is less.
REPLY_SHARE = 1 / 8
REPLY_SHARE_OF_FREE = 1 / 4
# Nothing shrinks below these. If it then does not fit, the request gets the context error.
LEGIBLE_TOKENS = {"image": 64, "video": 256, "page": 256}
# Largest first, each about 0.7 of the one before.
STEADY_ROOMS = tuple(round(2 ** (step / 2)) for step in range(36, 11, -1))
# Sizing an image a second time is worth it only if its room grows by this factor.
WORTHWHILE_GROWTH = 1.25


def room_for_media(context: int, prompt: Prompt, max_tokens: int | None) -> int:
    """Returns how many tokens all the images and clips may take together."""
    free = context - len(prompt.token_ids) + len(prompt.media_parts)
    return free - (max_tokens or int(min(context * REPLY_SHARE, free * REPLY_SHARE_OF_FREE)))


def count_legible_tokens(room: int, part: MediaPart) -> int:
    if part.detail == "low":  # An image then takes half of its room, and a clip a quarter.
        return max(room, LEGIBLE_TOKENS[part.kind] * (4 if part.kind == "video" else 2))
    return max(room, LEGIBLE_TOKENS["page" if part.page else part.kind])


def find_steady_share(total: int, parts: Sequence[MediaPart], history: ImageHistory | None) -> int:
    """Finds each image's share of the room, such that it seldom changes as a session grows.

    A change would resize every image. Once `history` has begun to thin images, the share allows for
    the most images that a turn can hold."""
    small = sum(part.detail == "low" and part.kind == "image" for part in parts)
    full = len(parts) - small
    if history:
        full, small = max(full, history.full + history.step - 1), max(small, history.small)

    def fits(room: int) -> bool:
        low = min(max(room // 2, LEGIBLE_TOKENS["image"]), LOW_DETAIL_TOKENS)
        return full * room + small * low <= total

    return next(filter(fits, STEADY_ROOMS), 0)


def find_second_share(total: int, share: int, media: Sequence[Media]) -> tuple[list[int], int]:
    """Finds the items that an equal share may have held back, and the room that the others
    leave."""
    # Some processors' sizes lie so far apart that the largest to fit is a third of the room.
    cramped = [index for index, item in enumerate(media) if item.tokens > share / 3]
    taken = sum(item.tokens for item in media if item.tokens <= share / 3)
    room = (total - taken) // max(1, len(cramped))
    return (cramped if room > share * WORTHWHILE_GROWTH else []), room
