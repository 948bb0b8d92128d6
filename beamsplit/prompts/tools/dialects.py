"""The record of how a model writes a reply, and the records that are written by hand.

Most records are learnt from a chat template. The grammar and the parser both follow from one.
"""

import re
from collections.abc import Container
from dataclasses import dataclass, replace
from typing import Literal

from beamsplit.prompts.tools.forms import Form, split_pieces
from beamsplit.settings import ToolFormat

CODE_TOOL = "python"
THINK, END_THINK = "<think>", "</think>"
GROUNDING_MARKERS = tuple(
    f"<|{shape}_{edge}|>" for shape in ("object_ref", "box", "quad") for edge in ("start", "end")
)


Thinking = Literal["never", "maybe", "open"]
"""Whether a reply can start with reasoning, or is already inside it."""


@dataclass(frozen=True)
class Markers:
    """The text that opens and closes one part of a reply."""

    open: str = ""
    close: str = ""


@dataclass(frozen=True)
class Dialect:
    name: ToolFormat | Literal["learnt"]
    forms: tuple[Form, ...]
    """The parser and the grammar accept every form. Beamsplit writes the first."""
    stops: tuple[str, ...] = ()
    text_recipient: str | None = None
    """Text is addressed to this name as if it were a call, and the prompt opens the first block."""
    code_marker: str | None = None
    """What opens code for the interpreter, where that is not an ordinary call to `python`."""
    no_calls: str | None = None
    """How the model says that no tool fits."""
    calls_alone: bool = False
    """A reply is text or calls, never both."""
    ordinary_marker: bool = False
    """The opening marker also occurs in prose, so it counts only right before a name."""
    reasoning: Markers | None = None
    """None if the model is not known to reason."""
    answer: Markers = Markers()
    """What the model writes around text for the user, such as gpt-oss's final channel."""
    calls_apart: bool = False
    """Calls are messages of their own, outside `answer`."""
    answer_to_calls: str = ""
    """With `calls_apart`, what leads from text to calls. Empty if calls cannot follow text."""
    padding: str = ""
    """White space that the model writes before its first call."""

    @property
    def form(self) -> Form:
        return self.forms[0]

    @property
    def is_functionary(self) -> bool:
        return self.name.startswith("functionary")

    @property
    def opened(self) -> str:
        """The start of the reply that the prompt already holds."""
        return self.form.open + self.form.before if self.text_recipient else ""

    @property
    def text_header(self) -> str:
        """What must follow `opened` for the reply to be text."""
        return self.text_recipient + self.form.middle if self.text_recipient else ""

    @property
    def reserved_names(self) -> frozenset[str]:
        """Recipients that mean the user or the model itself, and so cannot be tools."""
        start = re.escape(self.form.open + self.form.before)
        headers = (self.thought.open, self.answer.open) if self.calls_apart else ()
        found = (re.match(rf"\s*{start}([\w.-]+)", header) for header in headers)
        return frozenset(filter(None, [self.text_recipient, *(m and m[1] for m in found)]))

    @property
    def thought(self) -> Markers:
        """The reasoning markers to look for. A model may use think tags without announcing it."""
        return self.reasoning or Markers(THINK, END_THINK)

    @property
    def markers(self) -> frozenset[str]:
        """The pieces of text that calls are written with."""
        literals = [text for form in self.forms for text in form.literals]
        found = [
            piece for text in [*literals, self.code_marker or ""] for piece in split_pieces(text)
        ]
        return frozenset([*found, *([CALL_ID] if "[ARGS]" in found else [])])

    @property
    def reply_markers(self) -> frozenset[str]:
        """The text that sets reasoning and the answer apart."""
        thought, answer = self.thought, self.answer
        return frozenset(
            [thought.open, thought.close, answer.open, answer.close, self.answer_to_calls]
        )

    def thinking_after(self, prompt: str) -> Thinking:
        if self.reasoning is None:
            return "never"
        ending = prompt[-256:].rstrip()
        if ending.endswith(self.reasoning.open.strip()):
            return "open"
        # Where each part is a message, reasoning closes with the header that every prompt ends in.
        is_closed = ending.endswith(self.reasoning.close.strip()) and not self.answer.open
        return "never" if is_closed else "maybe"


NAME = '{"name": '
ARGUMENTS = ', "arguments": '
CALL_ID = "[CALL_ID]"
PYTHON_TAG = "<|python_tag|>"
V25_MARKER = "<|reserved_special_token_249|>"
LLAMA_STOPS = ("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>")

TAGGED = Form(
    "<tool_call>",
    f"\n{NAME}",
    ARGUMENTS,
    join=f"}}\n</tool_call>\n<tool_call>\n{NAME}",
    close="}\n</tool_call>",
)
TAGGED_ARRAY = Form("<tool_call>", f"[{NAME}", ARGUMENTS, f"}}, {NAME}", "}]</tool_call>")
LLAMA_JSON = Form('{"name"', ": ", ', "parameters": ', f"}}; {NAME}", "}")
LLAMA_TYPED = replace(
    LLAMA_JSON,
    open='{"type": "function"',
    before=', "name": ',
    join='}; {"type": "function", "name": ',
)
LLAMA_FORMS = (
    LLAMA_JSON,
    replace(LLAMA_JSON, open=PYTHON_TAG, before=NAME),
    LLAMA_TYPED,
    replace(LLAMA_TYPED, open=PYTHON_TAG, before=LLAMA_TYPED.open + LLAMA_TYPED.before),
)
MISTRAL_ARRAY = Form("[TOOL_CALLS]", f"[{NAME}", ARGUMENTS, f"}}, {NAME}", "}]")
MISTRAL_V11 = Form("[TOOL_CALLS]", "", "[ARGS]", "[TOOL_CALLS]")
V2_BLOCK = Form(
    "<|from|>",
    "assistant\n<|recipient|>",
    "\n<|content|>",
    join="\n<|from|>assistant\n<|recipient|>",
)

DIALECTS: dict[str, Dialect] = {
    dialect.name: dialect
    for dialect in (
        Dialect("functionary-v2", (V2_BLOCK,), ("<|stop|>",), text_recipient="all"),
        Dialect("functionary-v2.5", (Form(V25_MARKER, "", "\n", V25_MARKER),), LLAMA_STOPS),
        Dialect(
            "functionary-v3",
            (Form(">>>", "", "\n", ">>>"),),
            LLAMA_STOPS,
            text_recipient="all",
            ordinary_marker=True,
        ),
        Dialect(
            "functionary-v3.1",
            (Form("<function=", "", ">", "</function><function=", "</function>"),),
            LLAMA_STOPS,
            code_marker=PYTHON_TAG,
        ),
        Dialect("hermes", (TAGGED,), ("<|im_end|>", "<|endoftext|>")),
        Dialect("llama3", LLAMA_FORMS, LLAMA_STOPS, calls_alone=True),
        Dialect("mistral", (MISTRAL_ARRAY, MISTRAL_V11), ("</s>",)),
        Dialect("generic", (TAGGED_ARRAY, TAGGED), no_calls="<tool_call>[]</tool_call>"),
    )
}

FUNCTIONARY_VERSIONS: dict[str, ToolFormat] = {
    "v2": "functionary-v2",
    "v2.llama3": "functionary-v2.5",
    "v3.llama3": "functionary-v3",
    "v3.llava_llama": "functionary-v3",
    "v3-llama3.1": "functionary-v3.1",
}


def dialect_for(name: ToolFormat | None, template: str, added_tokens: Container[str]) -> Dialect:
    dialect = DIALECTS[name or _detect(template, added_tokens)]
    if dialect.name == "mistral" and "[ARGS]" in template:
        return replace(dialect, forms=(MISTRAL_V11, MISTRAL_ARRAY))
    return dialect


def _detect(template: str, added_tokens: Container[str]) -> ToolFormat:
    version = re.search(r"\{#\s*version=(\S+)\s*#\}", template)
    if version and version[1] in FUNCTIONARY_VERSIONS:
        return FUNCTIONARY_VERSIONS[version[1]]
    signs: dict[ToolFormat, bool] = {
        "functionary-v3": ">>>all" in template,
        "functionary-v2.5": V25_MARKER in template,
        "functionary-v3.1": "<function=" in template and PYTHON_TAG in template,
        "functionary-v2": "<|from|>" in added_tokens,
        "hermes": "<tool_call>" in template and "<function=" not in template,
        "mistral": "[TOOL_CALLS]" in template,
        "llama3": PYTHON_TAG in template and '"parameters"' in template,
    }
    return next((name for name, seen in signs.items() if seen), "generic")
