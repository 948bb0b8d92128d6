"""Tokenises the texts of an embedding model, and the pairs of a cross-encoder."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from beamsplit.checkpoint import Checkpoint
from beamsplit.generation import PoolingInput

Ids = tuple[int, ...]


@dataclass(frozen=True)
class Frame:
    """The special tokens that a tokenizer puts before, between and after its texts."""

    before: Ids
    between: Ids
    after: Ids
    token_types: Ids = ()
    """The token type of each run: `before`, the first text, `between`, the second text, `after`.

    Empty if the model has no token types."""

    def __len__(self) -> int:
        return len(self.before) + len(self.between) + len(self.after)

    def surrounds(self, ids: Ids) -> bool:
        start, end = ids[: len(self.before)], ids[len(ids) - len(self.after) :]
        return len(ids) >= len(self) and (start, end) == (self.before, self.after)

    def inside(self, ids: Ids) -> Ids:
        return ids[len(self.before) : len(ids) - len(self.after)]


NO_FRAME = Frame((), (), ())


class PassageTokenizer:
    """A client's text never becomes a special token. Thread-safe."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._tokenizer = tokenizer = checkpoint.tokenizer
        self._pooling = pooling = checkpoint.pooling
        self.frame = (_learn_pair_frame if checkpoint.task == "rerank" else _learn_single_frame)(
            tokenizer
        )
        self._padding: Ids = ()
        if checkpoint.family.pads_text:
            positions = checkpoint.model_config.get_text_config().max_position_embeddings
            self._padding = (tokenizer.pad_token_id,) * positions
        special = {i: t.content for i, t in tokenizer.added_tokens_decoder.items() if t.special}
        self._prompts = {
            prompt: tuple(tokenizer.encode(self._apply_case(prompt), add_special_tokens=False))
            for prompt in ("", *pooling.prompts.values())
        }
        self._has_special = {p for p, ids in self._prompts.items() if special.keys() & set(ids)}
        # A Unigram vocabulary can reach a special token without matching it as an added one.
        self._letters = {
            token_id: tokenizer.convert_tokens_to_ids(list(text))
            for token_id, text in special.items()
            if token_id != tokenizer.unk_token_id
        }
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        if self._backend is not None:
            self._backend.no_truncation()
            self._backend.no_padding()
            # transformers sets the first from the second whenever it is called.
            self._backend.encode_special_tokens = tokenizer.split_special_tokens = True

    def encode(self, text: str, prompt: str = "") -> Ids:
        """Encodes a text with no frame. `prompt` is one of the checkpoint's own."""
        if prompt in self._has_special:
            return self._prompts[prompt] + self.encode(text)
        text = self._apply_case(prompt + text)
        if self._backend is None:
            ids = self._tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)
        else:
            # Only the batch calls release the GIL.
            ids = self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
        if self._letters.keys().isdisjoint(ids):
            return tuple(ids)
        return tuple(letter for i in ids for letter in self._letters.get(i, (i,)))

    def prompt_tokens(self, prompt: str) -> int:
        return len(self._prompts[prompt])

    def single(self, ids: Ids, frame: Frame, prompt: str = "") -> PoolingInput:
        framed = frame.before + ids + frame.after
        start = self._find_pooling_start(framed, frame, prompt)
        return PoolingInput(framed + self._padding[len(framed) :], pooled_from=start)

    def pair(self, first: Ids, second: Ids, prompt: str = "") -> PoolingInput:
        frame = self.frame
        runs = (frame.before, first, frame.between, second, frame.after)
        types = (kind for kind, run in zip(frame.token_types, runs, strict=False) for _ in run)
        framed = sum(runs, ())
        return PoolingInput(framed, tuple(types), self._find_pooling_start(framed, frame, prompt))

    def _find_pooling_start(self, framed: Ids, frame: Frame, prompt: str) -> int:
        if not prompt or self._pooling.includes_prompt:
            return 0
        # The prompt's last token may have merged with the whole of a short text.
        return min(len(frame.before) + self.prompt_tokens(prompt), max(0, len(framed) - 1))

    def _apply_case(self, text: str) -> str:
        return text.lower() if self._pooling.lower_case else text


def has_separator(tokenizer: Any) -> bool:
    """Whether it puts a special token between the texts of a pair."""
    encoded = tokenizer("a", "b", return_special_tokens_mask=True)
    return len(_split_runs(encoded["input_ids"], encoded["special_tokens_mask"])) == 5


def _learn_single_frame(tokenizer: Any) -> Frame:
    encoded = tokenizer("a", return_special_tokens_mask=True)
    before, _, after = _split_runs(encoded["input_ids"], encoded["special_tokens_mask"])
    return Frame(before, (), after)


def _learn_pair_frame(tokenizer: Any) -> Frame:
    encoded = tokenizer("a", "b", return_special_tokens_mask=True)
    runs = _split_runs(encoded["input_ids"], encoded["special_tokens_mask"])
    types = _split_runs(encoded.get("token_type_ids", ()), encoded["special_tokens_mask"])
    kinds = tuple(max(run, default=0) for run in types)
    return Frame(runs[0], runs[2], runs[4], kinds if any(kinds) else ())


def _split_runs(values: Sequence[int], is_special: Sequence[int]) -> list[Ids]:
    """Cuts `values` into runs of special tokens and of text. The first and last are special."""
    groups = groupby(zip(values, is_special, strict=False), key=lambda pair: pair[1])
    runs = [tuple(value for value, _ in group) for _, group in groups]
    return [()] * (not is_special[0]) + runs + [()] * (not is_special[-1])
