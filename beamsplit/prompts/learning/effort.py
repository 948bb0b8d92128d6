"""Finds the template variables that turn reasoning on and set its effort."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from beamsplit.prompts.learning.probe import Probe

EFFORT, ENABLE = "reasoning_effort", "enable_thinking"
"""The names under which a request's effort arrives."""
LEVELS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
COMMON_LEVELS = ("low", "medium", "high")
SWITCH = re.compile(r"\b(?:(?:enable|use)_)?(?:think|thinking|reasoning)(?:_enabled)?\b")
DIAL = re.compile(r"\b(?:thinking|reasoning)_(?:effort|strength|level)\b")
NONSENSE = "zlevel"


@dataclass(frozen=True)
class EffortControls:
    switches: tuple[str, ...] = ()
    """Variables that take true or false."""
    dial: str | None = None
    """The variable that takes a level."""
    levels: tuple[str, ...] = ()
    """The levels that the template knows."""

    @property
    def thinking_on(self) -> dict[str, Any]:
        return self.translate({EFFORT: "high", ENABLE: True})

    def translate(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the same options, with the effort under the template's names and at a level it
        knows."""
        known = dict.fromkeys(self.switches, options[ENABLE]) if ENABLE in options else {}
        if not (self.dial and options.get(EFFORT) in LEVELS):
            return {**known, **options}
        others = {name: value for name, value in options.items() if name != EFFORT}
        return {**known, self.dial: self._find_nearest(options[EFFORT]), **others}

    def merge(self, *layers: Mapping[str, Any]) -> dict[str, Any]:
        """Translates and joins options. A later layer wins, whatever it calls the switch."""
        merged: dict[str, Any] = {}
        for layer in map(self.translate, filter(None, layers)):
            if switched := [layer[name] for name in (ENABLE, *self.switches) if name in layer]:
                outdated = {ENABLE, *self.switches}
                if self.dial and bool(switched[0]) == (merged.get(self.dial) == "none"):
                    outdated.add(self.dial)
                merged = {name: merged[name] for name in merged.keys() - outdated}
            merged |= layer
        return merged

    def _find_nearest(self, level: str) -> str:
        """Prefers the higher of two equally near levels. Only `none` becomes `none`."""
        choices = [known for known in self.levels if known != "none" or level == "none"] or ["none"]
        return min(reversed(choices), key=lambda c: abs(LEVELS.index(c) - LEVELS.index(level)))


def learn_effort(probe: Probe) -> EffortControls:
    def prompt(name: str, value: Any, **options: Any) -> str:
        return probe.render(is_open=True, **options | {name: value})

    names = dict.fromkeys(SWITCH.findall(probe.source))
    switches = tuple(n for n in names if "" != prompt(n, True) != prompt(n, False) != "")
    on = dict.fromkeys(switches, True)
    for dial in dict.fromkeys(DIAL.findall(probe.source)):
        prompts = {level: text for level in LEVELS if (text := prompt(dial, level, **on))}
        if len(set(prompts.values())) > 1:
            return EffortControls(
                switches, dial, _list_known(prompts, prompt(dial, NONSENSE, **on), probe)
            )
    return EffortControls(switches)


def _list_known(prompts: Mapping[str, str], for_nonsense: str, probe: Probe) -> tuple[str, ...]:
    """Lists the levels of effort that a template knows.

    A template that accepts any word knows only the levels that it names, or the common ones."""
    if not for_nonsense:
        return tuple(prompts)
    named = {level for level in prompts if re.search(f"['\"]{level}['\"]", probe.source)}
    common = COMMON_LEVELS if NONSENSE in for_nonsense.lower() else ()
    return tuple(level for level in prompts if level in named or level in common) or tuple(prompts)
