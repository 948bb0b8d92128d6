"""Stands in for a model's weights: it writes arbitrary words, and then ends.

Its logits depend only on the tokens and images before them, so a resumed reply goes on the same
way. Where a grammar forbids words it prefers what closes a JSON value, so that those replies end.
"""

import os
import re
import zlib

import numpy as np
from vllm.tokenizers import cached_tokenizer_from_config

CLOSERS = '"}],'
# Logits, from the likeliest down. Any other token's is noise, of at most NOISE.
FIRST_WORD, RIVAL_WORD, END, CLOSER, PLAIN_TEXT, NOISE = 10.0, 9.0, 8.0, 7.0, 2.0, 1.0
RIVALS = 7


class Sequence:
    __slots__ = ("made", "params", "prompt", "read", "seed", "total", "unread", "words")

    def __init__(self, request):
        tokens, lora = request.prefill_token_ids, request.lora_request
        self.params = request.sampling_params or request.pooling_params
        self.prompt, self.made = request.prompt_token_ids, tokens[len(request.prompt_token_ids) :]
        names = [item.identifier for item in request.mm_features] + [lora.lora_name if lora else ""]
        self.seed = zlib.crc32("".join(names).encode())
        self.total = self.seed + sum(tokens)
        self.read = request.num_computed_tokens
        self.unread = len(tokens) - self.read
        self.words = None
        """How many of its last tokens are the writer's words."""


class Writer:
    def __init__(self, model_config):
        tokenizer = cached_tokenizer_from_config(model_config)
        size = model_config.get_vocab_size()
        # After another token, since some tokenizers drop the first one's leading space.
        (lead,) = tokenizer.encode("a", add_special_tokens=False)
        texts = [tokenizer.decode([lead, n])[1:] for n in range(min(len(tokenizer), size))]
        words = [n for n, text in enumerate(texts) if re.fullmatch(" [a-z]{3,8}", text)]
        self._words = words[:4096] or [n for n, text in enumerate(texts) if text.isalpha()]
        self._is_word = set(self._words)
        self._closers = [texts.index(text) for text in CLOSERS]
        self._end = tokenizer.eos_token_id
        self._reply_tokens = int(os.environ.get("SIMGPU_REPLY_TOKENS", 24))
        self._noise = np.random.default_rng(0).random(2 * size, np.float32) * NOISE
        self._base = np.zeros(size, np.float32)
        self._base[[n for n, t in enumerate(texts) if re.fullmatch(" ?[!-~]+", t)]] = PLAIN_TEXT

    def likeliest(self, sequence):
        """The same as the largest of `logits`, at a hundredth of the cost."""
        return self._end if self._is_done(sequence) else self._word(sequence.total, 0)

    def logits(self, sequence):
        return self._logits(sequence.total, self._is_done(sequence))

    def prompt_logits(self, sequence):
        """Each token of the prompt but the first, with the logits before it."""
        total = sequence.seed + sequence.prompt[0]
        for token in sequence.prompt[1:]:
            yield token, self._logits(total, is_done=False)
            total += token

    def append(self, sequence, token):
        sequence.words = sequence.words + 1 if token in self._is_word else 0
        sequence.total += token
        sequence.made.append(token)

    def _is_done(self, sequence):
        if sequence.words is None:
            last = (sequence.prompt[-self._reply_tokens :] + sequence.made)[::-1]
            others = (n for n, token in enumerate(last) if token not in self._is_word)
            sequence.words = next(others, len(last))
        return sequence.words >= self._reply_tokens and not sequence.params.ignore_eos

    def _word(self, total, place):
        return self._words[((hash((total,)) >> 16) + place) % len(self._words)]

    def _logits(self, total, is_done):
        size = len(self._base)
        logits = self._base + self._noise[hash((total,)) % size :][:size]
        logits[[self._word(total, 1 + place) for place in range(RIVALS)]] += RIVAL_WORD - PLAIN_TEXT
        logits[self._word(total, 0)] = FIRST_WORD + NOISE / 2
        lift = FIRST_WORD if is_done else 0
        logits[self._closers] = lift + CLOSER - np.arange(len(CLOSERS))
        logits[self._end] = lift + END
        return logits
