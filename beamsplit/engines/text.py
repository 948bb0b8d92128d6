"""Decodes generated tokens into text that holds whole characters and no stop strings."""

import json
from collections.abc import Sequence
from typing import Any

from tokenizers.decoders import DecodeStream

from beamsplit.engines.repetition import RepetitionFinder
from beamsplit.generation import Delta, FinishReason, Generation, Logprob, Preamble

# This many tokens of the prompt tell the decoder whether the next token starts a word.
PRIMER_TOKENS = 4
# With these decoders, a token between whole characters has the same text wherever it stands,
# except at the very start.
PLAIN_DECODERS = {"ByteLevel", "Metaspace", "Replace", "ByteFallback", "Fuse", "Strip"}


class StopStrings:
    """Holds back text that may be the start of a stop string, and cuts at a whole one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.found: str | None = None

    def feed(self, text: str) -> str:
        if not self._stops:
            return text
        text = self._held + text
        if hits := [(at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]:
            (at, self.found), self._held = min(hits), ""
            return text[:at]
        safe = min(_find_partial_start(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe]

    def finish(self) -> str:
        held, self._held = self._held, ""
        return held


def _find_partial_start(text: str, stop: str) -> int:
    at = text.find(stop[0])
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at


class AnswerFinder:
    """Tells a reply's reasoning and headers from its answer, as the text arrives."""

    def __init__(self, preamble: Preamble) -> None:
        self._preamble = preamble
        self.is_reasoning, self._has_reasoned = preamble.is_open, preamble.is_open
        self._held = ""
        self._recent = ""
        self.found = False

    def feed(self, text: str) -> tuple[str, str]:
        """Returns the text that comes before the answer, and the text that is part of it."""
        text, self._held, at = self._held + text, "", 0
        while not self.found and at < len(text):
            at += (
                self._measure_reasoning(text[at:])
                if self.is_reasoning
                else self._measure_header(text[at:])
            )
        return text[: at - len(self._held)], text[at:]

    def finish(self) -> str:
        held, self._held = self._held, ""
        return held

    def _measure_reasoning(self, text: str) -> int:
        close, seen = self._preamble.reasoning_close, self._recent + text
        _, found, rest = seen.partition(close)
        self.is_reasoning, self._recent = not found, "" if found else seen[-len(close) :]
        return len(text) - len(rest)

    def _measure_header(self, text: str) -> int:
        opener, header = self._preamble.reasoning_open, self._preamble.answer_open
        start = text.lstrip()
        spaces = len(text) - len(start)
        if start.startswith(opener):
            self.is_reasoning = self._has_reasoned = True
            return spaces + len(opener)
        is_header = bool(header) and start.startswith(header)
        if not is_header and (opener.startswith(start) or header.startswith(start)):
            self._held = text
            return len(text)
        self.found = True
        return spaces + len(header) if is_header else spaces * self._has_reasoned


class Detokenizer:
    """One model's vocabulary, ready to decode any number of replies."""

    def __init__(self, tokenizer: Any) -> None:
        self.backend = tokenizer.backend_tokenizer
        added = self.backend.get_added_tokens_decoder()
        self.special_ids = frozenset(id_ for id_, token in added.items() if token.special)
        self.pieces: dict[int, str] = {}
        """The text of each token that has been seen between whole characters."""
        self._kinds = _list_decoders(self.backend)

    def remember(self, token_id: int, piece: str) -> None:
        # A run of byte tokens is decoded as one, so each depends on the others.
        is_byte = "ByteFallback" in self._kinds and self.backend.id_to_token(token_id)[:3] == "<0x"
        if self._kinds <= PLAIN_DECODERS and not is_byte:
            self.pieces[token_id] = piece

    def start(self, generation: Generation) -> "ReplyText":
        return ReplyText(self, generation)


def _list_decoders(backend: Any) -> set[str]:
    try:
        decoder = json.loads(backend.decoder.__getstate__())
    except Exception:
        # There is none, or it is written in Python, for which tokenizers raises an untyped error.
        return {"unknown"}
    steps = decoder.get("decoders", [decoder])
    return {"unknown" if step.get("stop") else step["type"] for step in steps}


class TokenDecoder:
    """Decodes one reply's tokens.

    Most are looked up in a table, because `DecodeStream` decodes three times for each token."""

    def __init__(self, vocabulary: Detokenizer, hidden: frozenset[int]) -> None:
        self._vocabulary, self._pieces, self._hidden = vocabulary, vocabulary.pieces, hidden
        self._stream = DecodeStream(skip_special_tokens=False)
        self._is_between_characters = False
        self._skipped: int | None = None
        """The last token, if the stream has not seen it."""

    def decode(self, token_id: int) -> str:
        if token_id in self._hidden:
            return ""
        if self._is_between_characters and (piece := self._pieces.get(token_id)):
            self._skipped = token_id
            return piece
        if self._skipped is not None:
            self._step(self._skipped)
            self._skipped = None
        piece = self._step(token_id)
        if piece and self._is_between_characters:
            self._vocabulary.remember(token_id, piece)
        self._is_between_characters = bool(piece)
        return piece

    def _step(self, token_id: int) -> str:
        try:
            return self._stream.step(self._vocabulary.backend, token_id) or ""
        except Exception:
            # tokenizers gives up, untyped, when stray bytes change text it has already returned.
            self._stream = DecodeStream(skip_special_tokens=False)
            self._is_between_characters = False
            return self._stream.step(self._vocabulary.backend, token_id) or ""


class ReplyText:
    """Turns one reply's tokens into `Delta`s, and decides when the reply has ended."""

    def __init__(self, vocabulary: Detokenizer, generation: Generation) -> None:
        hidden = vocabulary.special_ids - generation.visible_token_ids
        self._decode = TokenDecoder(vocabulary, hidden).decode
        self._sampling = generation.sampling
        self._stops = StopStrings(generation.sampling.stop)
        preamble = generation.preamble if generation.sampling.stop else None
        self._answer = AnswerFinder(preamble) if preamble else None
        rule = generation.sampling.repetition
        self._repetition = RepetitionFinder(rule) if rule else None
        self._count = 0
        if generation.continues_prompt:
            for token_id in generation.token_ids[-PRIMER_TOKENS:]:
                self._decode(token_id)
        # Replaying what a lost replica made restores any half character or half stop string.
        self._unsent = ""
        self._unsent = self.feed(generation.progress.token_ids).text[
            generation.progress.characters :
        ]

    def feed(self, token_ids: Sequence[int], logprobs: Sequence[Logprob] = ()) -> Delta:
        text, self._unsent = self._unsent, ""
        before, loops = self._count, self._repetition
        finish: FinishReason | None = None
        for token_id in token_ids:
            self._count += 1
            if token_id in self._sampling.stop_token_ids:
                finish = "stop"
                if not self._sampling.scores_stop_token:
                    logprobs = logprobs[: self._count - before - 1]
                break
            piece = self._decode(token_id)
            if self._answer:
                before_answer, piece = self._answer.feed(piece)
                text += before_answer
            may_stop = self._sampling.stop and self._count > self._sampling.min_tokens
            text += self._stops.feed(piece) if may_stop else piece
            if self._stops.found or self._count >= self._sampling.max_tokens:
                finish = "stop" if self._stops.found else "length"
                break
            if loops and loops.feed(token_id) and self._count >= self._sampling.min_tokens:
                finish = "repetition"
                break
        used = self._count - before
        if finish:
            text += self._held_text()
        if finish == "stop" and self._sampling.include_stop:
            text += self._stops.found or self._decode(token_ids[used - 1])
        ids, scores = tuple(token_ids[:used]), tuple(logprobs[:used])
        return Delta(text, ids, scores, finish, stop_string=self._stops.found)

    def finish(self, reason: FinishReason) -> Delta:
        """Ends a reply that the engine ended for a reason of its own."""
        return Delta(self._unsent + self._held_text(), finish_reason=reason)

    def _held_text(self) -> str:
        undecided = self._stops.feed(self._answer.finish()) if self._answer else ""
        return undecided + self._stops.finish()
