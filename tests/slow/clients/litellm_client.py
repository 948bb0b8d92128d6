"""Prints what LiteLLM makes of a stream, and of a prompt that is too long."""

import json
import os
import sys

import litellm

litellm.suppress_debug_info = True
PLACE = {"api_base": os.environ["BEAMSPLIT_URL"], "api_key": os.environ["BEAMSPLIT_API_KEY"]}


def ask(text, **options):
    messages = [{"role": "user", "content": text}]
    return litellm.completion(sys.argv[1], messages, temperature=0, **PLACE, **options)


def refusal(**options):
    try:
        ask("word " * 9000, **options)
    except Exception as error:
        return type(error).__name__


choice = {"structured_outputs": {"choice": ["Oslo", "Paris"]}}
chunks = ask("What is the capital of France?", stream=True, extra_body=choice)
text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
print(json.dumps({"text": text, "overflows": [refusal(), refusal(stream=True)]}))
