"""Changes to vLLM's llguidance backend, which is not part of its engine API.

A test in tests/simgpu fails when an upgrade of vLLM removes a part that is changed here.
"""

from functools import cache
from threading import Lock
from typing import Any

import numpy as np
from cachetools import LRUCache, cached
from torch import Tensor
from vllm.v1.structured_output import backend_guidance
from vllm.v1.structured_output.backend_guidance import GuidanceGrammar

CACHED_GRAMMARS = 16


@cache
def patch_guidance() -> None:
    module: Any = backend_guidance
    # vLLM would compile each grammar on the replica's event loop only to validate it, which can
    # take so long that the replica counts as lost. The ingress has validated it already.
    module.validate_guidance_grammar = lambda *_, **__: None
    _cover_whole_tokenizer(module.GuidanceBackend)
    _cache_grammars(module.GuidanceBackend)


def _cover_whole_tokenizer(backend: Any) -> None:
    """Gives llguidance the tokenizer's whole size.

    vLLM gives llguidance `vocab_size`, which llguidance refuses if the tokenizer is larger."""
    build = backend._build_ll_tokenizer
    backend._build_ll_tokenizer = staticmethod(
        lambda tokenizer, vocab_size: build(tokenizer, max(vocab_size, len(tokenizer)))
    )


def _cache_grammars(backend: Any) -> None:
    """Caches compiled grammars.

    vLLM compiles a grammar for each request, though an agent sends the same one every turn."""
    compiled = cached(
        LRUCache[Any, Any](CACHED_GRAMMARS),
        lambda self, kind, text, **_: (id(self), kind, text),
        Lock(),
    )(backend.compile_grammar)

    def compile_grammar(self: Any, *arguments: Any, **options: Any) -> GuidanceGrammar:
        matcher = compiled(self, *arguments, **options).ll_matcher.deep_copy()
        is_wider = self.ll_tokenizer.vocab_size > self.vocab_size
        kind = _TrimmedGrammar if is_wider else _Grammar
        return kind(matcher, self.ll_tokenizer, self.vocab_size)

    backend.compile_grammar = compile_grammar


class _Grammar(GuidanceGrammar):
    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        """Accepts tokens, including an EOS that the grammar names.

        vLLM samples an EOS that the grammar names, and then refuses it unless it is optional.

        A resumed reply's grammar names it in that way, when the reply may end at once."""
        if super().accept_tokens(request_id, tokens):
            return True
        if tokens[-1] == self.ll_tokenizer.eos_token:
            self.terminated = self.ll_matcher.consume_tokens(tokens)
        return self.terminated


class _TrimmedGrammar(_Grammar):
    """A grammar whose mask leaves out the tokens that the model has no logits for."""

    def fill_bitmask(self, bitmask: Tensor, idx: int) -> None:
        row = bitmask[idx].numpy()
        row[:] = np.frombuffer(self.ll_matcher.compute_bitmask(), np.int32, len(row))
        self.check_error()  # type: ignore[no-untyped-call]
