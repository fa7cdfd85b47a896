"""Reports as files, in the format that the suffix names."""

from collections.abc import Sequence
from pathlib import Path

from quantize_cli.errors import InputError
from quantize_cli.report.as_json import render_json
from quantize_cli.report.markdown import render_markdown
from quantize_cli.report.page import render_html
from quantize_cli.result import Result
from quantize_cli.support.atomic import check_writable, write_atomically
from quantize_cli.support.ownership import BLANK, make_way, ownership_of, refuse_theirs, sealed

_OTHER_NAME = "Remove it, or give --report another name."
_RENDERERS = {".json": render_json, ".md": render_markdown, ".html": render_html}


def check_report_path(path: Path) -> None:
    """Refuse, before any work, a path that `write_report` could not write."""
    if path.suffix.lower() not in _RENDERERS:
        raise InputError(
            f"--report {path}: the suffix chooses the format, and this one is not known. "
            f"End the name with one of {', '.join(_RENDERERS)}."
        )
    check_writable(path)
    refuse_theirs(path, ownership_of(path), _OTHER_NAME)


def write_report(path: Path, results: Sequence[Result]) -> None:
    check_report_path(path)
    text = _RENDERERS[path.suffix.lower()](results)
    # JSON has no comments, and holds its checksum under a key.
    is_json = path.suffix.lower() == ".json"
    content = f"{text}\n".encode() if is_json else sealed(f"{text}\n\n<!-- checksum: {BLANK} -->\n")
    make_way(path, _OTHER_NAME)
    write_atomically(path, content)
