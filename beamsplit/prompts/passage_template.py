"""Tokenises through a chat template, for a model that was trained to embed or rerank that way.

The messages are those that sentence-transformers gives a template: a `query` and a `document`, or
one from the `user`, after a `system` message that holds the prompt.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from beamsplit.checkpoint import Checkpoint
from beamsplit.errors import ConfigError, InvalidRequest, quote
from beamsplit.prompts.grammar import schemas
from beamsplit.prompts.passages import Ids, has_separator
from beamsplit.prompts.prompter import OPTIONS, RESERVED_OPTIONS
from beamsplit.prompts.template import FIRST, SECOND, THIRD, read_template_sources, render_chat
from beamsplit.prompts.tokens import Tokens

# The prompt that the model was trained with, as its card gives it.
QWEN3_RERANKER = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: {{ instruction or "
    "'Given a web search query, retrieve relevant passages that answer the query' }}\n"
    "<Query>: {{ messages[-2].content }}\n<Document>: {{ messages[-1].content }}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>{{ '\\n\\n' }}"
)


@dataclass(frozen=True)
class Renderer:
    source: str
    roles: tuple[str, ...]
    needs_parts: bool
    """Whether it reads a message's content as a list of parts."""
    variables: Mapping[str, Any]

    def render(self, texts: Sequence[str], prompt: str, options: Mapping[str, Any]) -> str:
        turns = [("system", prompt)] * bool(prompt) + list(zip(self.roles, texts, strict=True))
        messages = [
            {
                "role": role,
                "content": [{"type": "text", "text": text}] if self.needs_parts else text,
            }
            for role, text in turns
        ]
        # Templates written for vLLM read the prompt from a variable.
        variables = {**self.variables, **({"instruction": prompt} if prompt else {}), **options}
        opens_reply = bool(variables.pop("add_generation_prompt", False))
        return render_chat(self.source, messages, None, opens_reply, **variables)

    def find_problem(self, prompt: str = "") -> str | None:
        """Says why the texts and this prompt do not all reach the model, if they do not."""
        texts = (FIRST, SECOND)[: len(self.roles)]
        try:
            rendered = self.render(texts, prompt, {})
        except Exception as error:  # a template can fail in any way that Python can
            return f"fails with {quote(str(error), 300)}"
        for role, text in zip((*self.roles, "system"), (*texts, prompt), strict=True):
            if text not in rendered:
                return f"leaves out a message whose role is {role}"
        return None


class PassageTemplate:
    """A client's text never becomes a special token. Thread-safe."""

    def __init__(self, checkpoint: Checkpoint, renderer: Renderer) -> None:
        self._renderer, self._pooling = renderer, checkpoint.pooling
        self._tokens = Tokens(checkpoint.tokenizer, renderer.source)
        self._reserved = {*RESERVED_OPTIONS, *checkpoint.tokenizer.special_tokens_map}
        self.takes_prompt = renderer.find_problem(THIRD) is None

    def encode(self, text: str) -> Ids:
        """Encodes a text by itself, to count its tokens or to cut it."""
        return tuple(self._tokens.encode_shielded(self._shield(text)))

    def decode(self, ids: Ids) -> str:
        # A cut may fall inside a character.
        return self._tokens.decode(ids).strip("\ufffd")

    def read_options(self, options: Mapping[str, Any]) -> Mapping[str, Any]:
        """Reads a request's `chat_template_kwargs`, made ready for `render`."""
        if taken := sorted(self._reserved & options.keys()):
            raise InvalidRequest(f"{OPTIONS} may not set {quote(taken[0])}.", OPTIONS)
        schemas.check_size(options, OPTIONS)
        return dict(self._tokens.shield_json(options))

    def render(self, texts: Sequence[str], prompt: str, options: Mapping[str, Any]) -> Ids:
        if not self.takes_prompt:
            prompt = ""
        elif prompt not in self._pooling.prompts.values():
            prompt = self._shield(prompt)
        try:
            rendered = self._renderer.render(list(map(self._shield, texts)), prompt, options)
        except Exception as error:
            message = f"The model's chat template refused this input: {quote(str(error), 300)}"
            raise InvalidRequest(message, OPTIONS if options else None) from None
        return tuple(self._tokens.encode_shielded(rendered))

    def _shield(self, text: str) -> str:
        return self._tokens.shield(text.lower() if self._pooling.lower_case else text)


def find_template(checkpoint: Checkpoint) -> PassageTemplate | None:
    """Finds the template that frames a model's passages.

    Returns None for a model that reads plain text between its tokenizer's special tokens."""
    settings, pooling, is_pair = (
        checkpoint.settings,
        checkpoint.pooling,
        checkpoint.task == "rerank",
    )
    is_needed = bool(settings.chat_template or pooling.uses_template) or (
        is_pair and (bool(pooling.answers) or not has_separator(checkpoint.tokenizer))
    )
    # sentence-transformers uses any template that a reranker has, unless its modules say not to.
    is_possible = is_needed or (is_pair and pooling.uses_template is None)
    if checkpoint.family.dual_encoder or not is_possible:
        return None

    sources = [source] if (source := read_template_sources(checkpoint).get("default")) else []
    if checkpoint.is_qwen3_reranker and is_pair and not settings.chat_template:
        sources.append(QWEN3_RERANKER)
    roles = ("query", "document") if is_pair else ("user",)
    variables = {
        **checkpoint.tokenizer.special_tokens_map,
        **pooling.template_options,
        **settings.chat_template_kwargs,
    }
    renderers = [Renderer(s, roles, parts, variables) for s in sources for parts in (False, True)]
    if renderer := next((each for each in renderers if not each.find_problem()), None):
        return PassageTemplate(checkpoint, renderer)
    if not is_needed:
        return None
    problem = renderers[0].find_problem() if renderers else "is missing"
    raise ConfigError(
        f"{settings.source} cannot {checkpoint.task}: it reads its inputs through a chat "
        f"template, which {problem}. Set the model's chat_template to the one that it was trained "
        f"with, over messages of the roles {' and '.join(roles)} (docs/retrieval.md has an example)"
    )
