"""Conversations in JSON Lines, as OpenAI's `messages` or ShareGPT's `conversations`."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from quantize_cli.data.formats.text_files import numbered_lines, read_text
from quantize_cli.data.sample import Context
from quantize_cli.errors import InputError

_KEYS = ("messages", "conversations", "conversation", "chat", "prompt")
_ROLES = {"human": "user", "gpt": "assistant"}
_EXAMPLE = '{"messages": [{"role": "user", "content": "..."}]}'


class Chat(NamedTuple):
    line: int
    messages: list[dict[str, str]]


def read_chats(path: Path, context: Context) -> list[Chat]:
    """None unless the first record is a conversation."""
    lines = numbered_lines(read_text(path, context)) if path.suffix.lower() == ".jsonl" else []
    if not (lines and _turns(lines[0][1])):
        return []
    chats = []
    for number, line in lines:
        try:
            messages = list(map(_message, _turns(line)))
        except (LookupError, TypeError, AttributeError, UnicodeError):
            messages = []
        if not messages:
            raise InputError(
                f"{path}, line {number}: is not a chat whose turns each have a role and text. "
                f"Write it as {_EXAMPLE}, or remove it."
            )
        chats.append(Chat(number, messages))
    return chats


def _turns(line: str) -> list[Any]:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return []
    fields = _lower_keys(record) if isinstance(record, dict) else {"messages": record}
    lists = (x for key in _KEYS if isinstance(x := fields.get(key), list))
    return next((x for x in lists if x and isinstance(x[0], dict)), [])


def _message(turn: dict[str, Any]) -> dict[str, str]:
    turn = _lower_keys(turn)
    role = (turn.get("role") or turn["from"]).strip().lower()
    content = turn["content"] if "content" in turn else turn["value"]
    if isinstance(content, list):
        content = "".join(part.get("text", "") for part in content)
    (content or "").encode()  # An escaped half of a surrogate pair is not text.
    return {"role": _ROLES.get(role, role), "content": content or ""}


def _lower_keys(record: dict[str, Any]) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in record.items()}
