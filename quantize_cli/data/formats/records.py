"""JSON records as rows of text: a line each, a list of them, or the questions of a SQuAD file."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from quantize_cli.data.formats.text_files import numbered_lines, read_text
from quantize_cli.data.sample import Context, column_key
from quantize_cli.errors import InputError

MAX_JSON_DEPTH = 100
NEXT_ITEM = "\x1f"  # Between the items of a list. Each text of one makes a sample.
TAG_COLUMNS = ("nertags", "tags", "ner", "labels", "label")
_WORDS = ("tokens", "words")
_GRADES = {"positive": 1, "positives": 1, "pos": 1, "negative": 0, "negatives": 0, "neg": 0}


def read_records(path: Path, context: Context) -> list[tuple[int, dict[str, str]]]:
    """Each with the number of its line or, in one JSON document, its own number."""
    text = read_text(path, context)
    lines = numbered_lines(text)
    # Hugging Face's datasets write JSON Lines under the suffix of plain JSON.
    is_whole = path.suffix.lower() == ".json" and not (
        len(lines) > 1 and all(x[0] + x[-1] == "{}" for _, x in lines[:2])
    )
    records, where = [], str(path)
    try:
        for number, value in enumerate(_listed(json.loads(text)), 1) if is_whole else lines:
            where = f"{path}, {'record' if is_whole else 'line'} {number}"
            records += [(number, x) for x in _rows(value if is_whole else json.loads(value))]
    except (ValueError, RecursionError, TypeError, KeyError) as error:
        cause = f"the key {error} is missing" if isinstance(error, KeyError) else error
        raise InputError(
            f"{where}: is not a JSON record ({cause}). Write one object a line, such as "
            f'{{"text": "..."}}, at most {MAX_JSON_DEPTH} levels deep.'
        ) from error
    return records


def _listed(document: Any) -> Iterator[Any]:
    for entry in document.get("data", [document]) if isinstance(document, dict) else document:
        if not (isinstance(entry, dict) and "paragraphs" in entry):
            yield entry
            continue
        for paragraph in entry["paragraphs"]:
            yield from (asked | {"context": paragraph["context"]} for asked in paragraph["qas"])


def _rows(value: Any) -> Iterator[dict[str, str]]:
    """Strings, lists of strings and numbers, with nested objects under dotted names."""
    value = {"text": value} if isinstance(value, str) else value
    if not isinstance(value, dict):
        raise ValueError("it is not an object or a string")
    cells = _flatten(value, "", 0)
    "".join(cells.values()).encode()  # An escaped half of a surrogate pair is not text.
    for name in (x for x in _WORDS if x in cells and isinstance(value[x], list)):
        # A tag goes with each word, so no word may fall in two.
        words = cells.pop(name).split(NEXT_ITEM)
        cells["text"] = " ".join("".join(word.split()) or "_" for word in words)
    graded = {name: cells.pop(name) for name in _GRADES if "query" in cells and name in cells}
    for name, texts in graded.items():
        yield cells | {"document": texts, "relevance": str(_GRADES[name])}
    yield from [cells] * (not graded)


def _flatten(record: dict[str, Any], prefix: str, depth: int) -> dict[str, str]:
    if depth == MAX_JSON_DEPTH:
        raise ValueError("it is nested too deeply")
    cells: dict[str, str] = {}
    for name, value in record.items():
        if isinstance(value, dict):
            cells |= _flatten(value, f"{prefix}{name}.", depth + 1)
        elif isinstance(value, list):
            texts = [x.get("text") if isinstance(x, dict) else x for x in value]
            are_labels = column_key(prefix + name) in (*TAG_COLUMNS, "answers", "answerstext")
            if are_labels or (texts and all(isinstance(text, str) for text in texts)):
                cells[prefix + name] = NEXT_ITEM.join(map(str, texts))
        else:
            cells[prefix + name] = "" if value is None else str(value).strip()
    return cells
