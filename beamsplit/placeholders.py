"""Expands a prompt's placeholders into the tokens that the model reads for its images and clips.

A processor does this to the prompt's text. Tokenising that text again would turn a control token
that a client typed into a real one, so here it is done to token ids.
"""

from collections.abc import Sequence
from itertools import chain, pairwise

from beamsplit.checkpoint import Checkpoint
from beamsplit.generation import Media

# How many tokens on each side of a join may be tokenised again.
JOIN_TOKENS = 4


def expand_ids(
    checkpoint: Checkpoint, token_ids: Sequence[int], media: Sequence[Media]
) -> list[int]:
    return list(chain.from_iterable(expand_runs(checkpoint, token_ids, media)))


def expand_runs(
    checkpoint: Checkpoint, token_ids: Sequence[int], media: Sequence[Media]
) -> list[list[int]]:
    """Runs of text, with the `find_marked_span` of one item's tokens between each two."""
    placeholders = {checkpoint.placeholder_id(item.kind) for item in media}
    positions = [at for at, token_id in enumerate(token_ids) if token_id in placeholders]
    edges = pairwise([-1, *positions, len(token_ids)])
    first, *texts = (list(token_ids[start + 1 : end]) for start, end in edges)
    runs = [first]
    for item, position, after in zip(media, positions, texts, strict=True):
        before = runs.pop()
        is_wrapped = item.kind == "video" and before[-1:] + after[:1] == checkpoint.video_wrapper
        if is_wrapped and item.expansion:  # The expansion was made with its wrapper.
            before, after = before[:-1], after[1:]
        ids = list(item.expansion or [token_ids[position]] * item.tokens)
        span = find_marked_span(checkpoint, ids)
        before = _join(checkpoint, before, ids[: span.start])
        runs += [before, ids[span], _join(checkpoint, ids[span.stop :], after)]
    return runs


def find_marked_span(checkpoint: Checkpoint, expansion: Sequence[int]) -> slice:
    """Finds an expansion without the plain text at its ends, such as new lines or a timestamp."""
    markers = checkpoint.marker_ids
    start = next((at for at, i in enumerate(expansion) if i in markers), 0)
    trailing = next((at for at, i in enumerate(reversed(expansion)) if i in markers), 0)
    return slice(start, len(expansion) - trailing)


def _join(checkpoint: Checkpoint, left: list[int], right: list[int]) -> list[int]:
    """Joins two texts' tokens as if they had been tokenised as one.

    Gemma, for example, has one token for three new lines."""
    tokenizer = checkpoint.tokenizer

    def again(ids: list[int]) -> list[int]:
        text = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        return list(tokenizer.encode(text, add_special_tokens=False))

    for width in range(JOIN_TOKENS, 0, -1) if left and right else ():
        tail, head = left[-width:], right[:width]
        joined = again(tail + head)
        # A cut inside a character, or a control token, shows as a change in one of the halves.
        if again(tail) == tail and again(head) == head and checkpoint.marker_ids.isdisjoint(joined):
            return left[:-width] + joined + right[width:]
    return left + right
