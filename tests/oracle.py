"""What transformers' own processor and `generate` make of a chat, greedily and in float32."""

from dataclasses import dataclass
from functools import cache

import transformers
from llguidance.hf import from_tokenizer

TOKENS = 8


@dataclass
class Expected:
    prompt_ids: list
    token_ids: list
    text: str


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
        inputs = reader(text=[text], return_tensors="pt", **media)
    else:
        inputs = reader.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt", return_dict=True
        )
    prompt = inputs["input_ids"][0].tolist()
    output = model.generate(**inputs, do_sample=False, max_new_tokens=tokens, repetition_penalty=1)
    made = output[0, len(prompt) :].tolist()
    return Expected(prompt, made, reader.decode(made, skip_special_tokens=True))


def assert_same_reply(endpoint, model, source, messages, expected):
    """The server's prompt and greedy tokens, read through HTTP, are the expected ones."""
    body = {"model": model, "messages": messages}
    assert endpoint.send("/tokenize", body).json["tokens"] == expected.prompt_ids
    reply = endpoint.client.chat.completions.create(
        **body, temperature=0, max_tokens=TOKENS, logprobs=True
    )
    assert reply.usage.prompt_tokens == len(expected.prompt_ids)
    assert reply.usage.completion_tokens == len(expected.token_ids)
    vocabulary = _vocabulary(str(source))
    made = [bytes(entry.bytes) for entry in reply.choices[0].logprobs.content]
    ended = reply.choices[0].finish_reason == "stop"
    wanted = expected.token_ids[:-1] if ended else expected.token_ids
    assert made == [vocabulary.decode_bytes([token_id]) for token_id in wanted]


@cache
def _vocabulary(source):
    return from_tokenizer(transformers.AutoTokenizer.from_pretrained(source))
