"""Conversations in JSON Lines, as OpenAI's `messages` or ShareGPT's `conversations`."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from quantize_cli.data.formats.text_files import numbered_lines, read_text
from quantize_cli.data.sample import Context
from quantize_cli.errors import InputError

_KEYS = ("messages", "conversations", "conversation", "chat", "prompt")
_ROLES = {"human": "user", "gpt": "assistant"}
_PICTURE_KEYS = ("image", "path", "url", "image_url")
PICTURE_MARK = "<image>"
_EXAMPLE = '{"messages": [{"role": "user", "content": "..."}]}'


class Chat(NamedTuple):
    line: int
    messages: list[dict[str, str]]
    pictures: Sequence[Sequence[str]] = ()
    """For each turn, as the file names them."""


def read_chats(path: Path, context: Context) -> list[Chat]:
    """None unless the first record is a conversation."""
    lines = numbered_lines(read_text(path, context)) if path.suffix.lower() == ".jsonl" else []
    if not (lines and _turns(lines[0][1])):
        return []
    chats = []
    for number, line in lines:
        try:
            messages, pictures = list(map(_message, _turns(line))), _pictures(line)
        except (LookupError, TypeError, AttributeError, UnicodeError):
            messages = []
        if not messages:
            raise InputError(
                f"{path}, line {number}: is not a chat whose turns each have a role and text. "
                f"Write it as {_EXAMPLE}, or remove it."
            )
        chats.append(Chat(number, messages, pictures))
    return chats


def _turns(line: str) -> list[Any]:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return []
    fields = _lower_keys(record) if isinstance(record, dict) else {"messages": record}
    lists = (x for key in _KEYS if isinstance(x := fields.get(key), list))
    return next((x for x in lists if x and isinstance(x[0], dict)), [])


def _pictures(line: str) -> list[list[str]]:
    """A part of a turn may name its picture. Any others are the record's, in their order."""
    record = json.loads(line)
    fields = _lower_keys(record) if isinstance(record, dict) else {}
    listed = fields.get("images") or fields.get("image") or []
    spare, found = [*listed] if isinstance(listed, list) else [listed], []
    for turn in map(_lower_keys, _turns(line)):
        content = turn.get("content", turn.get("value")) or ""
        parts = (
            content
            if isinstance(content, list)
            else [{"type": "image"}] * content.count(PICTURE_MARK)
        )
        shown = (x for x in parts if str(x.get("type")).lower().startswith("image"))
        named = (next(filter(None, map(part.get, _PICTURE_KEYS)), None) for part in shown)
        found.append([x or spare.pop(0) for x in named if x or spare])
    asking = (n for n, turn in enumerate(_turns(line)) if _message(turn)["role"] == "user")
    found[next(asking, 0)] += spare
    return [[str(x.get("url") if isinstance(x, dict) else x) for x in some] for some in found]


def _message(turn: dict[str, Any]) -> dict[str, str]:
    turn = _lower_keys(turn)
    role = (turn.get("role") or turn["from"]).strip().lower()
    content = turn["content"] if "content" in turn else turn["value"]
    if isinstance(content, list):
        content = "".join(part.get("text") or "" for part in content)
    (content or "").encode()  # An escaped half of a surrogate pair is not text.
    return {"role": _ROLES.get(role, role), "content": content or ""}


def _lower_keys(record: dict[str, Any]) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in record.items()}
