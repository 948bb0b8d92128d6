"""Checkpoints with no weights, which is all that the simulated GPU needs.

`python -m tests.simulator.models FOLDER` writes one.
"""

import sys

from transformers import AutoConfig, AutoTokenizer

from tests.support.downloads import SMOLLM
from tests.support.templates import real_templates

CONTEXT = 32768


def save_text_model(folder, tokens_without_logits=0):
    """SmolLM2's config and tokenizer, with Qwen2.5's chat template, which takes tools."""
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM, model_max_length=CONTEXT)
    tokenizer.add_tokens(["<tool_call>", "</tool_call>"])
    sizes = {"max_position_embeddings": CONTEXT, "vocab_size": len(tokenizer)}
    AutoConfig.from_pretrained(SMOLLM, **sizes).save_pretrained(folder)
    tokenizer.add_tokens([f"<unused{n}>" for n in range(tokens_without_logits)], True)
    tokenizer.chat_template = real_templates()["qwen2_5"]
    tokenizer.save_pretrained(folder)
    return str(folder)


if __name__ == "__main__":
    save_text_model(sys.argv[1])
