"""Samples for a user's driver, which reads them itself: paths of files, or lines of text."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from quantize_cli.data.formats.passages import read_passages
from quantize_cli.data.readers import reader_for
from quantize_cli.data.sample import Context, Sample
from quantize_cli.drivers.user_function import SAMPLE
from quantize_cli.numerics.tensors import Feed
from quantize_cli.support.files import hash_file

TEXT_SUFFIXES = (".txt", ".csv", ".tsv", ".jsonl")


def named_file(path: Path, context: Context) -> Sequence[Sample]:
    """A text file or a table gives its texts, and any other file its path."""
    if path.suffix.lower() not in TEXT_SUFFIXES:
        return [_file(path)]
    return [
        Sample(f"{path}, line {line}", partial(_feed, "\t".join(texts)), file=path, cells=cells)
        for line, texts, cells, _ in read_passages(path, context)
    ]


def folder_files(folder: Path, files: Sequence[Path], context: Context) -> Sequence[Sample]:
    """Those of the commonest kind, so that a table of labels or a read-me is not a sample."""
    kinds = {
        path: getattr(reader_for(path.suffix, context), "kind", path.suffix.lower())
        for path in files
    }
    counts = Counter(kinds.values())
    used = [path for path in files if kinds[path] == counts.most_common(1)[0][0]]
    if others := [path for path in files if kinds[path] != kinds[used[0]]]:
        context.notes.append(
            f"{folder}: passed over {len(others)} of its files, such as {others[0].name}."
        )
    context.files.update(used)
    return list(map(_file, used))


def _file(path: Path) -> Sample:
    return Sample(str(path), partial(_feed, str(path)), partial(hash_file, path), path)


def _feed(text: str) -> Feed:
    return {SAMPLE: np.array([text], object)}
