"""Measures the marks on a drawn page, and tells writing from a photograph or a chart."""

from collections.abc import Iterator
from itertools import product

# A page is drawn in grey, this many pixels wide and high.
SIZE = 400
# In pixels. Ink is looked for in squares. Writing is looked for in blocks, of two or three lines.
SQUARE, BLOCK = 4, 16
INK_CONTRAST = 40
# A block of writing has this many strokes in its rows, and this many unlike rows and columns.
STROKES, UNLIKE_LINES = 14, 6
# Blocks of writing count if they lie between two others. Leaves and curves give a few by chance,
# so they must be this share of the inked blocks, or as many as three lines of text give.
WRITTEN_SHARE, FEW_BLOCKS, MANY_BLOCKS = 1 / 8, 4, 24


def measure_ink(pixels: bytes, margin: float) -> float:
    """Measures the share of the page that has sharp edges inside this margin."""
    start, end, inked = round(margin * SIZE), round((1 - margin) * SIZE), 0
    for top in range(start, end, SQUARE):
        rows = [pixels[y * SIZE + start : y * SIZE + end] for y in range(top, top + SQUARE)]
        planes = [row[shift::SQUARE] for row in rows[::2] for shift in range(SQUARE)]
        inked += sum(max(each) - min(each) > INK_CONTRAST for each in zip(*planes, strict=True))
    return inked * SQUARE**2 / SIZE**2


def is_on_paper(pixels: bytes, margin: float) -> bool:
    """Whether most marks lie on a plain, lighter ground. Those of a photograph do not."""
    blocks = [block for _, block in _list_inked_blocks(pixels, margin)]
    if 2 * sum(map(_has_plain_ground, blocks)) >= len(blocks):
        return True
    # A grainy scan has no plain ground, but nearly all of it has one tone when seen from afar.
    tones = sorted(sum(block) / len(block) for block in blocks)
    return tones[len(tones) * 9 // 10] - tones[len(tones) // 10] < INK_CONTRAST / 2


def has_writing(pixels: bytes, margin: float) -> bool:
    """Whether the page has lines of small strokes on a plain ground, light or dark."""
    for drawn in (pixels, pixels.translate(bytes(range(255, -1, -1)))):
        inked = list(_list_inked_blocks(drawn, margin))
        found = {at for at, block in inked if _is_written(block)}
        in_lines = sum(
            {(x - BLOCK, y), (x + BLOCK, y)} <= found or {(x, y - BLOCK), (x, y + BLOCK)} <= found
            for x, y in found
        )
        if in_lines >= min(max(WRITTEN_SHARE * len(inked), FEW_BLOCKS), MANY_BLOCKS):
            return True
    return False


def _list_inked_blocks(pixels: bytes, margin: float) -> Iterator[tuple[tuple[int, int], bytes]]:
    starts = range(round(margin * SIZE), round((1 - margin) * SIZE), BLOCK)
    for x, y in product(starts, starts):
        rows = range(y * SIZE + x, (y + BLOCK) * SIZE, SIZE)
        block = b"".join([pixels[row : row + BLOCK] for row in rows])
        if max(block) - min(block) > INK_CONTRAST:
            yield (x, y), block


def _has_plain_ground(block: bytes) -> bool:
    """Whether the lightest quarter of the block is of one tone, but for a few specks."""
    tones = sorted(block)
    return 8 * (tones[-3] - tones[-len(tones) // 4]) <= tones[-1] - tones[0]


def _is_written(block: bytes) -> bool:
    if not _has_plain_ground(block):
        return False
    lightest_ink = (2 * max(block) + min(block)) // 3
    marks = block.translate(b"\1" * lightest_ink + b"\0" * (256 - lightest_ink))
    rows = [marks[start : start + BLOCK] for start in range(0, len(marks), BLOCK)]
    # A chart's bars and grid repeat the same rows or columns.
    unlike = min(len(set(rows)), len({marks[x::BLOCK] for x in range(BLOCK)}))
    return unlike >= UNLIKE_LINES and sum(row.count(b"\0\1") for row in rows) >= STROKES
