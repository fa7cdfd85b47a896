"""A tokenizer.json, behind one interface for the 0.2x and 1.x releases of `tokenizers`."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from quantize_cli.data.formats.text_files import MAX_TEXT_BYTES
from quantize_cli.support.files import import_extra, read_limited, reading


class Tokenizer:
    """Never pads, and cuts only through `cutting_at`, whatever the file asks for."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._library = import_extra("tokenizers", "text", path)
        content = read_limited(path, MAX_TEXT_BYTES)
        with reading(path, "a tokenizer.json", Exception):  # tokenizers raises nothing narrower
            settings = json.loads(content)
            self._plain = json.dumps(settings | {"padding": None, "truncation": None})
            self._whole = self._build()
            bare, framed = self.bare_ids("a"), list(self._whole.encode("a").ids)
            start = next(i for i in range(len(framed) + 1) if framed[i : i + len(bare)] == bare)
        self.opening: list[int] = framed[:start]
        self.closing: list[int] = framed[start + len(bare) :]
        self.max_length: int | None = (settings.get("truncation") or {}).get("max_length")
        self.padding: dict[str, Any] = settings.get("padding") or {}

    def id_of(self, token: str) -> int | None:
        found: int | None = self._whole.token_to_id(token)
        return found

    def bare_ids(self, text: str) -> list[int]:
        """Without the opening and closing special tokens."""
        return list(self._whole.encode(text, add_special_tokens=False).ids)

    def text(self, ids: Sequence[int]) -> str:
        return str(self._whole.decode(list(ids), skip_special_tokens=True))

    def cutting_at(self, length: int) -> Callable[[Sequence[str]], Any]:
        """A function from a text, or a pair, to an encoding with `ids` and `type_ids`."""
        if hasattr(self._library, "CompiledTokenizer"):
            cut = self._library.Truncation(length)
            return lambda texts: self._whole.encode(
                tuple(texts) if len(texts) > 1 else texts[0], truncation=cut
            )
        cutting = self._build()
        cutting.enable_truncation(length)
        return lambda texts: cutting.encode(*texts)

    def _build(self) -> Any:
        tokenizer = self._library.Tokenizer.from_str(self._plain)
        return tokenizer.compile() if hasattr(self._library, "CompiledTokenizer") else tokenizer
