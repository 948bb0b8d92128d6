"""How each family of models writes a tool call. The parser and the grammar both follow from it."""

import json
import re
from collections.abc import Container, Iterable
from dataclasses import dataclass, replace

from beamsplit.conversation import ToolCall
from beamsplit.settings import ToolFormat

CODE_TOOL = "python"
THINK, END_THINK = "<think>", "</think>"
GROUNDING_MARKERS = tuple(
    f"<|{shape}_{edge}|>" for shape in ("object_ref", "box", "quad") for edge in ("start", "end")
)


@dataclass(frozen=True)
class Form:
    """Calls are `open before NAME middle ARGUMENTS (join NAME middle ARGUMENTS)* close`."""

    open: str
    before: str
    middle: str
    join: str
    close: str = ""

    @property
    def is_json(self) -> bool:
        """Whether the name and the arguments are members of one JSON object."""
        return self.middle.startswith(",")

    def spell(self, name: str) -> str:
        return json.dumps(name, ensure_ascii=False) if self.is_json else name

    def write(self, calls: Iterable[ToolCall]) -> str:
        body = self.join.join(self.spell(c.name) + self.middle + c.arguments for c in calls)
        return self.open + self.before + body + self.close if body else ""


@dataclass(frozen=True)
class Dialect:
    name: ToolFormat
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
    def markers(self) -> frozenset[str]:
        literals = [text for f in self.forms for text in (f.open, f.before, f.middle, f.close)]
        found = [piece for text in [*literals, self.code_marker or ""] for piece in pieces(text)]
        return frozenset([*found, *([CALL_ID] if "[ARGS]" in found else [])])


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
MISTRAL_ARRAY = Form("[TOOL_CALLS]", f"[{NAME}", ARGUMENTS, f"}}, {NAME}", "}]")
MISTRAL_V11 = Form("[TOOL_CALLS]", "", "[ARGS]", "[TOOL_CALLS]")
V2_BLOCK = Form(
    "<|from|>",
    "assistant\n<|recipient|>",
    "\n<|content|>",
    join="\n<|from|>assistant\n<|recipient|>",
)

DIALECTS: dict[ToolFormat, Dialect] = {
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
        Dialect(
            "llama3",
            (LLAMA_JSON, replace(LLAMA_JSON, open=PYTHON_TAG, before=NAME)),
            LLAMA_STOPS,
            calls_alone=True,
        ),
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


def pieces(literal: str) -> list[str]:
    """A form's text, cut into markers, JSON punctuation, keys and line breaks."""
    cuts = r'(<[^<>]+>|\[[A-Z_]+\]|"\w+"|[:,;] ?|[{}\[\]\n])'
    return [piece for piece in re.split(cuts, literal) if piece]
