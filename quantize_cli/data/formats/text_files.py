"""Text as people save it, in any encoding of the web and with any line ending."""

import io
from pathlib import Path

import chardet

from quantize_cli.data.sample import Context
from quantize_cli.errors import InputError
from quantize_cli.support.files import LFS_POINTER, read_limited, reading

MAX_TEXT_BYTES = 128 << 20
MAX_LINES = 2_000_000


def read_text(path: Path, context: Context) -> str:
    content, era = read_limited(path, MAX_TEXT_BYTES), chardet.EncodingEra.MODERN_WEB
    encoding = chardet.detect(content, encoding_era=era, max_bytes=MAX_TEXT_BYTES)["encoding"]
    with reading(path, "text", ValueError):
        if encoding is None or content.startswith(LFS_POINTER):
            raise ValueError("it holds binary data or control characters")
        text = io.TextIOWrapper(io.BytesIO(content), encoding).read()
    if not encoding.lower().startswith(("ascii", "utf")):
        context.warnings.append(f"{path} is not UTF-8, and was read as {encoding}.")
    if text.count("\n") > MAX_LINES:
        raise InputError(f"{path}: is over the limit of {MAX_LINES:,} lines. Give a part of it.")
    return text.replace("\xa0", " ")  # Word processors and web pages put these in unasked.


def numbered_lines(text: str) -> list[tuple[int, str]]:
    """The lines that are not blank, trimmed."""
    lines = enumerate(map(str.strip, text.split("\n")), 1)
    return [(number, line) for number, line in lines if line]
