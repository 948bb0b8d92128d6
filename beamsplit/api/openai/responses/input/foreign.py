"""The messages that stand for items of OpenAI's built-in tools, and of unknown types."""

from typing import Any

from beamsplit.api.http.foreign import as_text, keep_readable, write_note
from beamsplit.api.openai.fields.parts import ROLES
from beamsplit.conversation import Message, Role, ToolCall
from beamsplit.generation import MediaPart

PAIRED_TOOLS = frozenset(
    {
        *("apply_patch", "clock", "computer", "local_shell", "multi_agent", "shell"),
        *("video_metadata", "video_read"),
    }
)
"""The built-in tools whose calls and outputs are separate items, as a function's are."""
ROLE_OF_TYPE: dict[str, Role] = {
    **dict.fromkeys(("current_time_reminder", "reasoning_deadline"), "system"),
    **dict.fromkeys(("mcp_approval_request", "program", "program_output"), "assistant"),
}
BOOKKEEPING = ("compaction_trigger", "mcp_list_tools")
"""Items that say nothing about the conversation."""
SUMMARIES = ("compaction", "compaction_summary", "context_compaction")
SUMMARY_NOTE = "[Earlier messages were replaced here by a summary, which you cannot read.]"


def read_foreign_message(kind: str, fields: dict[str, Any], param: str) -> Message:
    if kind in SUMMARIES:
        return Message("user", (SUMMARY_NOTE,), param=param)
    # The output of a local shell has its call's id as its own.
    call_id = str(fields.get("call_id") or fields.get("id") or "") or None
    tool, _, suffix = kind.rpartition("_call")
    if tool in PAIRED_TOOLS and not suffix:
        call = ToolCall(call_id, tool, as_text(keep_readable(fields)))
        return Message("assistant", (), (call,), param=param)
    if tool in PAIRED_TOOLS and suffix == "_output":
        return Message(
            "tool", (_read_result(fields, param),), call_id=call_id, name=tool, param=param
        )
    role = ROLE_OF_TYPE.get(kind, "assistant" if tool else "user")
    if fields.get("role") in ("system", "developer", "user", "assistant"):
        role = ROLES[fields["role"]]
    return Message(role, (write_note(kind, fields),), param=param)


def _read_result(fields: dict[str, Any], param: str) -> str | MediaPart:
    match fields.get("output"):
        case {"type": "computer_screenshot", "image_url": str(url)}:
            return MediaPart("image", url, f"{param}.output")
    shown = keep_readable(fields)
    return as_text(shown["output"] if shown.keys() == {"output"} else shown)
