"""Picks a token from logits as vLLM's sampler does, whose kernels need a GPU."""

from collections import Counter

import numpy as np

from tests.simulator.writer import RIVALS

# Only the writer's words are drawn, so that a hot reply does not end by chance.
CANDIDATES = 1 + RIVALS


def is_plain(params):
    """Whether the likeliest token will do. A request that has no seed is given that one."""
    return not (
        params.seed is not None
        or params.num_logprobs is not None
        or params.logit_bias
        or params.allowed_token_ids
        or params.bad_words_token_ids
        or params.min_tokens
        or params.presence_penalty
        or params.frequency_penalty
        or params.repetition_penalty != 1
    )


def sample(logits, sequence, mask):
    """The token, and its `logprob_row` if the request wants one."""
    params = sequence.params
    if mask is not None:
        allowed = np.unpackbits(mask.view(np.uint8), bitorder="little")[: len(logits)]
        logits[allowed == 0] = -np.inf
    scores = _adjust(logits.copy(), sequence)
    is_greedy = params.seed is None or not params.temperature
    token = int(scores.argmax() if is_greedy else _draw(scores, sequence))
    if params.num_logprobs is None:
        return token, None
    return token, logprob_row(logits, token, params.num_logprobs, params.logprob_token_ids)


def logprob_row(logits, token, count, chosen=None):
    """The ids of the token and its alternatives, their logprobs, and the token's rank."""
    logprobs = logits - np.logaddexp.reduce(logits)
    ids = [token, *(chosen or _largest(logits, count))]
    return ids, logprobs[ids], int((logits >= logits[token]).sum())


def _adjust(scores, sequence):
    params, made = sequence.params, sequence.made
    if params.allowed_token_ids:
        kept = scores[params.allowed_token_ids]
        scores[:], scores[params.allowed_token_ids] = -np.inf, kept
    for token, bias in (params.logit_bias or {}).items():
        scores[token] += bias
    if len(made) < params.min_tokens:
        scores[list(params.all_stop_token_ids)] = -np.inf
    if (penalty := params.repetition_penalty) != 1:
        seen = list({*sequence.prompt, *made})
        scores[seen] *= np.where(scores[seen] > 0, 1 / penalty, penalty)
    for token, count in Counter(made).items():
        scores[token] -= params.frequency_penalty * count + params.presence_penalty
    for *start, last in params.bad_words_token_ids or ():
        if not start or made[-len(start) :] == start:
            scores[last] = -np.inf
    return scores


def _draw(scores, sequence):
    params = sequence.params
    ids = _largest(scores, min(params.top_k, CANDIDATES) if params.top_k > 0 else CANDIDATES)
    weights = np.exp((scores[ids].astype(float) - scores[ids[0]]) / params.temperature)
    weights[weights < params.min_p] = 0
    weights[weights.cumsum() - weights >= params.top_p * weights.sum()] = 0
    random = np.random.default_rng([abs(params.seed), len(sequence.prompt) + len(sequence.made)])
    return random.choice(ids, p=weights / weights.sum())


def _largest(values, count):
    ids = np.argpartition(-values, count)[:count]
    return ids[np.argsort(-values[ids])]
