"""Text as people save it: any Unicode encoding or Windows-1252, and any line ending."""

import codecs
import re
from pathlib import Path

import chardet

from quantize_cli.data.sample import Context
from quantize_cli.errors import InputError
from quantize_cli.support.files import LFS_POINTER, read_limited, reading

MAX_TEXT_BYTES = 128 << 20
MAX_LINES = 2_000_000

_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_OTHER_SCRIPTS = ("cp1251", "cp1253", "cp1255", "cp1256", "cp874", "cp932", "cp949", "gb18030")
"""Refused, because a short file cannot tell them apart. Listed so that none passes for cp1252."""


def read_text(path: Path, context: Context) -> str:
    content, likely = read_limited(path, MAX_TEXT_BYTES), (*_UNICODE, "cp1252", *_OTHER_SCRIPTS)
    found = chardet.detect(content, max_bytes=MAX_TEXT_BYTES, include_encodings=likely)["encoding"]
    encoding = codecs.lookup(found or "utf-8").name
    try:
        text = content.decode("utf-8" if encoding in _OTHER_SCRIPTS else encoding)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}, line {line}: is not valid UTF-8 text. Save the file as UTF-8."
        ) from error
    with reading(path, "text", ValueError):
        if content.startswith(LFS_POINTER) or re.search(r"[\x00-\x08]", text):
            raise ValueError("it holds binary data")
    if encoding == "cp1252":
        context.warnings.append(f"{path} is not UTF-8, and was read as Windows-1252.")
    text = re.sub(r"\r\r?\n|\r", "\n", text).replace("\ufeff", "").removesuffix("\x1a")
    if text.count("\n") > MAX_LINES:
        raise InputError(f"{path}: is over the limit of {MAX_LINES:,} lines. Give a part of it.")
    return text.replace("\xa0", " ")  # Word processors and web pages put these in unasked.


def numbered_lines(text: str) -> list[tuple[int, str]]:
    """The lines that are not blank, trimmed."""
    lines = enumerate(map(str.strip, text.split("\n")), 1)
    return [(number, line) for number, line in lines if line]
