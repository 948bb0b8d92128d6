"""A generation's sampling in vLLM's terms, and vLLM's logprobs in ours."""

from collections.abc import Mapping

from vllm.logprobs import Logprob as VllmLogprob
from vllm.outputs import CompletionOutput, RequestOutput
from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

from beamsplit.engines.vllm.internals import ban_token_runs
from beamsplit.generation import Generation, Logprob


def build_sampling_params(generation: Generation) -> SamplingParams:
    sampling, grammar = generation.sampling, generation.grammar
    params = SamplingParams(
        max_tokens=generation.max_tokens_left,
        min_tokens=generation.min_tokens_left,
        temperature=sampling.temperature,
        top_p=sampling.top_p,
        top_k=sampling.top_k,
        min_p=sampling.min_p,
        seed=sampling.seed,
        presence_penalty=sampling.presence_penalty,
        frequency_penalty=sampling.frequency_penalty,
        repetition_penalty=sampling.repetition_penalty,
        logit_bias=dict(sampling.logit_bias) or None,
        allowed_token_ids=list(sampling.allowed_token_ids) or None,
        logprobs=None if sampling.logprob_token_ids else sampling.logprobs,
        logprob_token_ids=list(sampling.logprob_token_ids) or None,
        prompt_logprobs=sampling.prompt_logprobs if generation.scores_prompt else None,
        stop_token_ids=sorted(sampling.stop_token_ids),
        ignore_eos=sampling.ignore_eos,
        structured_outputs=StructuredOutputsParams(grammar=grammar.llguidance) if grammar else None,
        output_kind=RequestOutputKind.DELTA,
        detokenize=False,
        skip_clone=True,
    )
    if sampling.bad_words:
        ban_token_runs(params, sampling.bad_words)
    return params


def read_reply_logprobs(made: CompletionOutput, generation: Generation) -> list[Logprob]:
    if (count := generation.sampling.logprobs) is None or made.logprobs is None:
        return []
    chosen, logprobs = generation.sampling.logprob_token_ids, []
    for token_id, ranked in zip(made.token_ids, made.logprobs, strict=True):
        assert ranked is not None
        alternatives = tuple((i, ranked[i].logprob) for i in chosen) or _list_likeliest(
            ranked, count
        )
        logprobs.append(Logprob(token_id, ranked[token_id].logprob, alternatives))
    return logprobs


def read_prompt_logprobs(output: RequestOutput, generation: Generation) -> tuple[Logprob, ...]:
    count, logprobs = generation.sampling.prompt_logprobs or 0, []
    for token_id, ranked in zip(generation.token_ids, output.prompt_logprobs or (), strict=True):
        # The first token has none.
        if ranked:
            own = ranked[token_id]
            logprobs.append(
                Logprob(token_id, own.logprob, _list_likeliest(ranked, count), own.rank)
            )
    return tuple(logprobs)


def _list_likeliest(ranked: Mapping[int, VllmLogprob], count: int) -> tuple[tuple[int, float], ...]:
    pairs = ((token_id, entry.logprob) for token_id, entry in ranked.items())
    return tuple(sorted(pairs, key=lambda pair: -pair[1])[:count])
