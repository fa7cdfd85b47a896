"""Texts of three kinds, none of which a model wrote."""

import argparse
import heapq
import inspect
import json.decoder
import re
import tarfile
from pathlib import Path

LANGUAGES = ("deu_1996", "fra", "spa", "rus", "cmn_hans")
_SKIPPED = 3000  # Characters: a module begins with prose.


def texts_by_kind(data: Path, udhr: Path) -> dict[str, list[str]]:
    """`udhr` holds the Universal Declaration of Human Rights, an HTML file for each language."""
    prose = (data / "text/wikitext2_test_200k.txt").read_text("utf-8")
    modules = argparse, json.decoder, tarfile, inspect, heapq
    pages = ((udhr / f"{name}.html").read_text("utf-8") for name in LANGUAGES)
    return {
        "prose": [prose[start : start + 4000] for start in range(0, 75_000, 15_000)],
        "code": [
            (x := inspect.getsource(module))[max(len(x) // 2, _SKIPPED) :] for module in modules
        ],
        "other languages": ["\n".join(re.findall("<p>(.*?)</p>", page)) for page in pages],
    }
