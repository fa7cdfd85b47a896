"""The text of each class of a model: a CTC alphabet, or a tokenizer's vocabulary."""

import json
from pathlib import Path
from typing import Any

from quantize_cli.data.formats.text_files import MAX_TEXT_BYTES, read_text
from quantize_cli.data.sample import Context
from quantize_cli.errors import InputError
from quantize_cli.support.files import read_limited, reading

_MOST_SYMBOLS = 2_000_000
_SPACES = str.maketrans({"\u2581": " ", "\u0120": " ", "\u010a": " "})
"""How SentencePiece and byte-level BPE write a space and a line break."""


def read_alphabet(path: Path, context: Context) -> list[str]:
    """From a vocab.json, a tokenizer.json, or a text file with one symbol a line."""
    if path.suffix.lower() != ".json":
        return symbols_in(read_text(path, context), path)
    with reading(path, "a vocabulary", ValueError, TypeError, KeyError, RecursionError):
        content = json.loads(read_limited(path, MAX_TEXT_BYTES))
        model = content.get("model") if isinstance(content, dict) else None
        if not isinstance(model, dict):
            return _in_order(content)
        symbols = [symbol.translate(_SPACES) for symbol in _in_order(model["vocab"])]
        if model.get("continuing_subword_prefix") == "##":
            return [x[2:] if x.startswith("##") else f" {x}" for x in symbols]
        return symbols


def symbols_in(text: str, origin: Path | str) -> list[str]:
    """One a line, perhaps followed by its number. A line of one space is a symbol too."""
    lines = [line.strip(" \t") or " " for line in text.split("\n") if line]
    numbered = [line.rpartition("\t" if "\t" in line else " ") for line in lines]
    if lines and all(number.isdecimal() for *_, number in numbered) and numbered[-1][1]:
        with reading(Path(origin), "an alphabet", ValueError):
            return _in_order({symbol or " ": int(number) for symbol, _, number in numbered})
    if not lines:
        raise InputError(f"{origin}: holds no alphabet. Give one symbol a line.")
    return [line.replace("\u2581", " ") for line in lines]


def _in_order(vocabulary: Any) -> list[str]:
    if isinstance(vocabulary, list):  # Of symbols, or of a symbol and its score.
        return [str(entry[0] if isinstance(entry, list) else entry) for entry in vocabulary]
    by_class = {int(index): str(symbol) for symbol, index in dict(vocabulary).items()}
    if not 0 <= min(by_class) <= max(by_class) < _MOST_SYMBOLS:
        raise ValueError(f"its numbers are not from 0 to {_MOST_SYMBOLS:,}")
    return [by_class.get(i, "").replace("\u2581", " ") for i in range(max(by_class) + 1)]
