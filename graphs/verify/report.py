"""The results, as a table for people or as JSON for programs."""

import json
from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Literal

from graphs.verify.replies import ReceivedReply

ANSWER_WIDTH = 56


@dataclass(frozen=True)
class Result:
    model: str
    check: str
    outcome: Literal["passed", "failed", "skipped"]
    reason: str | None = None
    answer: str | None = None
    first_token_s: float | None = None
    tokens_per_s: float | None = None

    @classmethod
    def passed(cls, model: str, check: str, reply: ReceivedReply) -> "Result":
        calls = "".join(f"{call.name}({call.arguments})" for call in reply.calls)
        answer = calls or reply.text or reply.reasoning
        return cls(model, check, "passed", None, answer, reply.first_token_s, reply.tokens_per_s)


@dataclass
class Report:
    url: str
    serve_mode: str | None = None
    error: str | None = None
    """Why no model could be checked."""
    results: list[Result] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.error and all(result.outcome != "failed" for result in self.results)

    def as_json(self) -> str:
        return json.dumps({"ok": self.ok, **asdict(self)}, indent=2)

    def summarise(self) -> str:
        counts = Counter(result.outcome for result in self.results)
        totals = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
        return f"{totals}." + (
            f" Serve's mode: {make_inert(self.serve_mode)}" if self.serve_mode else ""
        )


class Table:
    """Its widths are fixed at the start, so that each row can be printed as its check ends."""

    def __init__(self, models: list[str]) -> None:
        self._width = max(len(make_inert(name)) for name in ["Model", *models])
        self.heading = self._write_line(
            "Model", "Check", "Result", "First token", "Tokens/s", "Answer"
        )

    def write_row(self, result: Result) -> str:
        answer = make_inert(result.answer or "")
        if len(answer) > ANSWER_WIDTH:
            answer = answer[: ANSWER_WIDTH - 3] + "..."
        return self._write_line(
            make_inert(result.model),
            result.check,
            "FAILED" if result.outcome == "failed" else result.outcome,
            "" if result.first_token_s is None else f"{result.first_token_s * 1000:,.0f} ms",
            "" if result.tokens_per_s is None else f"{result.tokens_per_s:,.1f}",
            make_inert(result.reason) if result.reason else answer,
        )

    def _write_line(
        self, model: str, check: str, outcome: str, first: str, rate: str, text: str
    ) -> str:
        return f"{model:{self._width}}  {check:11}  {outcome:7}  {first:>11}  {rate:>8}  {text}"


def make_inert(text: str) -> str:
    """Puts a server's text on one line, with nothing in it that a terminal would obey."""
    line = " ".join(text.split())
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in line)
