"""Picks one reply's tokens from logits, applying the request's settings in vLLM's order."""

import llguidance
import llguidance.numpy
import numpy as np
import torch

from beamsplit.engines.protocol import TOO_COMPLEX
from beamsplit.engines.transformers.scoring import score_picked
from beamsplit.errors import InvalidRequest
from beamsplit.generation import Generation, Logprob


class Sampler:
    def __init__(
        self, generation: Generation, prompt_ids: list[int], matcher: llguidance.LLMatcher | None
    ) -> None:
        self._sampling = generation.sampling
        self._matcher = matcher
        self._seen = set(prompt_ids)
        self._made = list(generation.progress.token_ids)
        self._random = torch.Generator()
        self._random.seed()

    def pick(self, logits: torch.Tensor) -> tuple[int, Logprob | None]:
        raw = logits.to("cpu", torch.float32)
        scores = raw.clone()
        self._constrain(scores)
        self._penalise(scores)
        token_id = self._draw(scores)
        self._seen.add(token_id)
        self._made.append(token_id)
        if self._matcher is not None and not self._matcher.consume_token(token_id):
            raise InvalidRequest(TOO_COMPLEX)
        return token_id, score_picked(raw, token_id, self._sampling)

    def _constrain(self, scores: torch.Tensor) -> None:
        if self._matcher is not None:
            # The mask is longer than the scores if the tokenizer has tokens that the model lacks.
            mask = np.frombuffer(self._matcher.compute_bitmask(), np.int32)
            llguidance.numpy.apply_token_bitmask_inplace(scores.numpy(), mask)
        if allowed := list(self._sampling.allowed_token_ids):
            kept = scores[allowed]
            scores.fill_(-torch.inf)[allowed] = kept
        if self._sampling.bad_words:
            self._ban_bad_words(scores)
        if bias := self._sampling.logit_bias:
            scores[list(bias)] += torch.tensor(list(bias.values()))
        if len(self._made) < self._sampling.min_tokens:
            scores[list(self._sampling.stop_token_ids)] = -torch.inf

    def _ban_bad_words(self, scores: torch.Tensor) -> None:
        runs, made = self._sampling.bad_words, self._made
        banned = [last for *start, last in runs if not start or made[-len(start) :] == start]
        scores[banned] = -torch.inf
        if scores.max() == -torch.inf:
            raise InvalidRequest("bad_words leaves no token that fits the format.", "bad_words")

    def _penalise(self, scores: torch.Tensor) -> None:
        sampling = self._sampling
        if (penalty := sampling.repetition_penalty) != 1:
            seen = scores[ids := list(self._seen)]
            scores[ids] = torch.where(seen > 0, seen / penalty, seen * penalty)
        if self._made and (sampling.frequency_penalty or sampling.presence_penalty):
            made, counts = torch.tensor(self._made).unique(return_counts=True)
            scores[made] -= sampling.frequency_penalty * counts + sampling.presence_penalty

    def _draw(self, scores: torch.Tensor) -> int:
        sampling = self._sampling
        if sampling.temperature == 0:
            return int(scores.argmax())
        ids = None
        if sampling.top_k or sampling.top_p < 1:
            scores, ids = scores.topk(min(sampling.top_k or len(scores), len(scores)))
        chances = ((scores - scores.max()) / sampling.temperature).softmax(-1)
        if sampling.min_p:
            chances[chances < sampling.min_p * chances.max()] = 0
            chances /= chances.sum()
        if sampling.top_p < 1:
            chances[1:][chances.cumsum(-1)[:-1] >= sampling.top_p] = 0
        # Each token has a seed of its own, so that a resumed reply draws what it would have.
        if (seed := sampling.seed_at(len(self._made))) is not None:
            self._random.manual_seed(seed)
        drawn = torch.multinomial(chances, 1, generator=self._random)
        return int(drawn if ids is None else ids[drawn])
