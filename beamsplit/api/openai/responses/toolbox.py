"""A request's tools as the model knows them, after the changes that its items make."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from beamsplit.api.http.foreign import Foreign
from beamsplit.api.openai.fields.tools import AllowedTools, FunctionSpec, offer_tools
from beamsplit.api.openai.responses.tools import (
    BUILT_IN,
    AllowedFunctions,
    AnyTool,
    BuiltInTool,
    CustomTool,
    FunctionTool,
    NamespaceTool,
    ReplayedTool,
    SearchTool,
    Selection,
    join_paragraphs,
    qualify,
)
from beamsplit.api.openai.wire import Wire
from beamsplit.conversation import Conversation, ToolChoice
from beamsplit.errors import InvalidRequest
from beamsplit.prompts.grammar.constraints import MAX_DECLARED_TOOLS


@dataclass(frozen=True)
class OfferedTool:
    tool: FunctionTool | CustomTool | SearchTool
    namespace: NamespaceTool | None
    param: str

    @property
    def name(self) -> str:
        return qualify(self.namespace.name if self.namespace else None, self.tool.name)


class ToolReference(Wire):
    type: str = "function"
    name: str = ""
    namespace: str | None = None

    @property
    def key(self) -> tuple[str, str]:
        """The same for a function and a custom tool, which share their names."""
        kind = "function" if self.type in ("custom", "tool_search") else self.type
        return kind, qualify(self.namespace, self.name or self.type)


@dataclass(frozen=True)
class ToolChange:
    """What an item does to the tools. One that it adds replaces any earlier one of that name."""

    added: Sequence[OfferedTool]
    restored: Sequence[ToolReference] = ()
    removed: Sequence[ToolReference] = ()
    replaces_all: bool = False


def _apply_changes(tools: Sequence[AnyTool], changes: Sequence[ToolChange]) -> list[OfferedTool]:
    latest = {each.name: each for change in changes for each in change.added}
    offered = [each for each in flatten(tools, "tools") if each.name not in latest]
    # For each tool or namespace, when it was last turned on or off, and which.
    states: dict[tuple[str, str], tuple[int, bool]] = {}
    default = (-1, True)
    for at, change in enumerate(changes):
        if change.replaces_all:
            states, default = {}, (-1, False)
        states |= {("function", each.name): (at, True) for each in change.added}
        states |= {reference.key: (at, True) for reference in change.restored}
        states |= {reference.key: (at, False) for reference in change.removed}

    def is_on(each: OfferedTool) -> bool:
        keys = ("function", each.name), ("namespace", each.namespace.name if each.namespace else "")
        return max(states.get(key, default) for key in keys)[1]

    return list(filter(is_on, [*offered, *latest.values()]))


class Toolbox:
    """A request's tools, under the names that the model knows."""

    def __init__(self, tools: Sequence[AnyTool], changes: Sequence[ToolChange] = ()) -> None:
        self._offered = _apply_changes(tools, changes)
        if (count := len(self._offered)) > MAX_DECLARED_TOOLS:
            message = f"There are {count:,} tools; the limit is {MAX_DECLARED_TOOLS:,}."
            raise InvalidRequest(message, "tools")
        self.by_name = {each.name: each for each in self._offered}
        self._namesakes: defaultdict[str, list[str]] = defaultdict(list)
        self._members: defaultdict[str, list[str]] = defaultdict(list)
        for name, each in self.by_name.items():
            self._namesakes[each.tool.name].append(name)
            if each.namespace:
                self._members[each.namespace.name].append(name)

    def offer(self, conversation: Conversation, choice: ToolChoice | Selection) -> Conversation:
        specs = {
            each.param: each.tool.function().model_copy(update={"name": each.name})
            for each in self._offered
        }
        conversation = offer_tools(conversation, specs, self._resolve(choice), "tool_choice")
        tools, described = [], set[str]()
        for tool in conversation.tools:
            if each := self.by_name.get(tool.name):
                if isinstance(each.tool, CustomTool):
                    tool = replace(tool, grammar=each.tool.grammar)
                # A namespace's description can be long, so only its first tool carries it.
                if (group := each.namespace) and group.description and group.name not in described:
                    described.add(group.name)
                    about = f"About every tool named {qualify(group.name, '*')}: "
                    description = join_paragraphs(tool.description, about + group.description)
                    tool = replace(tool, description=description)
            tools.append(tool)
        return replace(conversation, tools=tuple(tools))

    def _resolve(self, choice: ToolChoice | Selection) -> ToolChoice | FunctionSpec | AllowedTools:
        if isinstance(choice, str):
            return choice
        if isinstance(choice, AllowedFunctions):
            names = dict.fromkeys(self._list_allowed_names(choice))
            specs: list[Any] = [FunctionSpec.model_construct(name=name) for name in names]
            return AllowedTools.model_construct(mode=choice.mode, tools=specs)
        spec = choice if isinstance(choice, FunctionSpec) else FunctionSpec(name=choice.name)
        return spec.model_copy(update={"name": self._name_of(choice.namespace, choice.name)})

    def _list_allowed_names(self, choice: AllowedFunctions) -> Iterator[str]:
        for index, entry in enumerate(choice.tools):
            name = entry.function.name if entry.function else entry.name
            if entry.type.startswith(BUILT_IN):
                continue
            if name is None:
                field = f"tool_choice.tools[{index}].name"
                raise InvalidRequest(f"{field} is required.", field)
            if entry.type == "namespace":
                yield from self._members.get(name, [name])
            else:
                yield self._name_of(entry.namespace, name)

    def _name_of(self, namespace: str | None, name: str) -> str:
        """Returns a chosen tool's full name.

        A choice may leave out the namespace, if only one tool has that name."""
        if namespace or name in self.by_name:
            return qualify(namespace, name)
        names = self._namesakes.get(name, [])
        return names[0] if len(names) == 1 else name


def flatten(
    tools: Sequence[ReplayedTool], param: str, namespace: NamespaceTool | None = None
) -> Iterator[OfferedTool]:
    """Yields the tools that the model can call."""
    for index, tool in enumerate(tools):
        if isinstance(tool, NamespaceTool):
            yield from flatten(tool.tools, f"{param}[{index}].tools", tool)
        elif isinstance(tool, SearchTool) or (
            not isinstance(tool, BuiltInTool | Foreign) and "direct" in tool.allowed_callers
        ):
            yield OfferedTool(tool, namespace, f"{param}[{index}]")
