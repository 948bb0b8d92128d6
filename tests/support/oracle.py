"""What transformers' own processor and `generate` make of a chat, greedily and in float32."""

from dataclasses import dataclass
from functools import cache

import pytest
import torch
import transformers
from llguidance.hf import from_tokenizer

TOKENS = 8
BFLOAT16_ERROR = 0.25


@dataclass
class Expected:
    prompt_ids: list
    token_ids: list
    text: str
    logprobs: list
    margins: list
    """By how much each token's logprob beat the next best."""


@cache
def _loaded(source, vision):
    if vision:
        reader, loader = transformers.AutoProcessor, transformers.AutoModelForImageTextToText
    else:
        reader, loader = transformers.AutoTokenizer, transformers.AutoModelForCausalLM
    return reader.from_pretrained(source), loader.from_pretrained(source, dtype="float32")


def greedy(source, messages, vision=True, tokens=TOKENS, **media):
    """`messages` are in the template's own form; `media` goes to the processor."""
    reader, model = _loaded(str(source), vision)
    if vision:
        text = reader.apply_chat_template(messages, add_generation_prompt=True)
        # `apply_chat_template(tokenize=True)` has the same rule against a second BOS.
        has_bos = text.startswith(reader.tokenizer.bos_token or ())
        inputs = reader(text=[text], add_special_tokens=not has_bos, return_tensors="pt", **media)
        inputs = inputs.to(torch.float32)
    else:
        inputs = reader.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt", return_dict=True
        )
    prompt = inputs["input_ids"][0].tolist()
    output = model.generate(
        **inputs,
        do_sample=False,
        max_new_tokens=tokens,
        repetition_penalty=1,
        return_dict_in_generate=True,
        output_logits=True,
    )
    made = output.sequences[0, len(prompt) :].tolist()
    best, second = torch.cat(output.logits).log_softmax(-1).topk(2).values.T
    text = reader.decode(made, skip_special_tokens=True)
    return Expected(prompt, made, text, best.tolist(), (best - second).tolist())


def prompt_logprobs(source, text):
    """The id, the logprob and the rank of each token of a raw prompt but the first."""
    tokenizer, model = _loaded(str(source), False)
    ids = tokenizer.encode(text)
    with torch.inference_mode():
        rows = model(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)
    places = zip(ids[1:], rows, strict=True)
    return [(i, float(row[i]), int((row > row[i]).sum()) + 1) for i, row in places]


def assert_same_reply(endpoint, model, source, messages, expected, bfloat16=False):
    """The server's prompt, greedy tokens and logprobs, read through HTTP, are the expected ones."""
    body = {"model": model, "messages": messages}
    assert endpoint.send("/tokenize", body).json["tokens"] == expected.prompt_ids
    reply = endpoint.client.chat.completions.create(
        **body, temperature=0, max_tokens=TOKENS, logprobs=True
    )
    assert reply.usage.prompt_tokens == len(expected.prompt_ids)
    assert reply.usage.completion_tokens == len(expected.token_ids)
    vocabulary = _vocabulary(str(source))
    made = [bytes(entry.bytes) for entry in reply.choices[0].logprobs.content]
    logprobs = [entry.logprob for entry in reply.choices[0].logprobs.content]
    ended = reply.choices[0].finish_reason == "stop"
    wanted_ids = expected.token_ids[:-1] if ended else expected.token_ids
    wanted = [vocabulary.decode_bytes([token_id]) for token_id in wanted_ids]
    if bfloat16:
        # Rounding may decide a near tie the other way, and nothing after that can be compared.
        same = next((at for at, token in enumerate(made) if token != wanted[at]), len(made))
        print(f"{same} of {len(wanted)} tokens agree")
        assert same == len(wanted) or expected.margins[same] < BFLOAT16_ERROR
        assert logprobs[:same] == pytest.approx(expected.logprobs[:same], abs=BFLOAT16_ERROR)
        return
    assert made == wanted
    # A wrong position or mask can leave the tokens as they are, but not their probabilities.
    assert logprobs == pytest.approx(expected.logprobs[: len(wanted)], abs=0.01)


@cache
def _vocabulary(source):
    return from_tokenizer(transformers.AutoTokenizer.from_pretrained(source))
