"""Chat templates that are written in Python: a tokenizer's own, and vLLM's for DeepSeek."""

import importlib
import importlib.util
import inspect
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

from beamsplit.errors import ConfigError

# The module of `vllm.tokenizers` that writes each architecture's prompts.
VLLM_ENCODERS = {
    "DeepseekV32ForCausalLM": "deepseek_v32",
    "DeepseekV4ForCausalLM": "deepseek_v4",
    "DeepseekV4ForConditionalGeneration": "deepseek_v4",
    "DeepseekV41ForCausalLM": "deepseek_v41",
}
REPLY_OPENER = re.compile(r"<｜Assistant｜></?think>\Z")  # noqa: RUF001
# vLLM renders these straight to token ids, with no text that a format could be learnt from.
TOKEN_RENDERED = re.compile(r"Inkling|Ergo")


class CodedTemplate(str):
    """A template that is a function. As text it is that function's source, which names its
    markers and its options just as Jinja's would."""

    render: Callable[..., str]
    """Takes the arguments of a tokenizer's `apply_chat_template`."""

    @classmethod
    def wrap(cls, render: Callable[..., str], *sources: str) -> Self:
        template = cls("\n".join(sources))
        template.render = render
        return template


def find_coded_template(architectures: Sequence[str], tokenizer: Any) -> CodedTemplate | None:
    """Finds the code that writes a model's prompts, where Jinja alone does not."""
    from transformers import PreTrainedTokenizerBase

    if (
        own := type(tokenizer).apply_chat_template
    ) is not PreTrainedTokenizerBase.apply_chat_template:
        render = partial(tokenizer.apply_chat_template, tokenize=False)
        return CodedTemplate.wrap(render, str(tokenizer.chat_template), inspect.getsource(own))
    for name in architectures:
        if name in VLLM_ENCODERS and importlib.util.find_spec("vllm"):
            return _load_vllm_encoder(VLLM_ENCODERS[name], tokenizer)
        if not tokenizer.chat_template and (name in VLLM_ENCODERS or TOKEN_RENDERED.match(name)):
            fix = "install the vllm extra on every node, or " if name in VLLM_ENCODERS else ""
            raise ConfigError(
                f"{name} has no chat template; {fix}set the model's chat_template to a Jinja one"
            )
    return None


def _load_vllm_encoder(name: str, tokenizer: Any) -> CodedTemplate:
    try:
        modules = [importlib.import_module(f"vllm.tokenizers.{name}{s}") for s in ("", "_encoding")]
    except ModuleNotFoundError as error:
        raise ConfigError(f"this vLLM has no encoder for {name} ({error}); upgrade it") from None
    encoder = getattr(modules[0], f"get_{name}_tokenizer")(tokenizer)

    def render(turns: list[dict[str, Any]], add_generation_prompt: bool, **options: Any) -> str:
        # Asked not to open a reply, these either ignore that, or leave out earlier headers too.
        turns = [turn | {"content": _join_parts(turn.get("content"))} for turn in turns]
        text: str = encoder.apply_chat_template(turns, tokenize=False, **options)
        return text if add_generation_prompt else REPLY_OPENER.sub("", text)

    return CodedTemplate.wrap(render, *map(inspect.getsource, modules))


def _join_parts(content: str | list[dict[str, str]] | None) -> str:
    if isinstance(content, list):
        return "\n".join(part["text"] for part in content)
    return content or ""
