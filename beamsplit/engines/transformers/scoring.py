"""Reads log probabilities out of logits: for a prompt's own tokens, and for those picked."""

from collections.abc import Sequence

import torch

from beamsplit.generation import Logprob, Sampling

# A row holds a number for each token of the vocabulary, so only this many are copied at once.
ROWS_AT_ONCE = 32


def score_picked(logits: torch.Tensor, token_id: int, sampling: Sampling) -> Logprob | None:
    if sampling.logprobs is None:
        return None
    logprobs = logits.log_softmax(-1)
    ids = list(sampling.logprob_token_ids) or logprobs.topk(sampling.logprobs).indices.tolist()
    alternatives = tuple(zip(ids, logprobs[ids].tolist(), strict=True))
    return Logprob(token_id, float(logprobs[token_id]), alternatives)


def score_prompt(logits: torch.Tensor, token_ids: Sequence[int], count: int) -> list[Logprob]:
    """Scores a prompt's tokens. Row `i` of `logits` is the model's guess at `token_ids[i]`."""
    scored = []
    for start in range(0, len(token_ids), ROWS_AT_ONCE):
        ids = token_ids[start : start + ROWS_AT_ONCE]
        logprobs = logits[start : start + len(ids)].float().log_softmax(-1)
        own = logprobs.gather(1, torch.tensor(ids, device=logits.device)[:, None])
        ranks, best = (logprobs > own).sum(-1) + 1, logprobs.topk(count)
        columns = (own[:, 0], ranks, best.indices, best.values)
        rows = zip(ids, *(column.tolist() for column in columns), strict=True)
        for token_id, logprob, rank, rivals, values in rows:
            scored.append(Logprob(token_id, logprob, tuple(zip(rivals, values, strict=True)), rank))
    return scored
