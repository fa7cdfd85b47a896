"""NumPy files: one sample each, or many stacked."""

from collections.abc import Sequence
from pathlib import Path

from quantize_cli.data.formats.npy import open_npy, open_npz
from quantize_cli.data.readers import Reader
from quantize_cli.data.sample import Context, Sample
from quantize_cli.data.shaping.stacks import UNNAMED, Arrays, split
from quantize_cli.support.lazy import chain


def read(files: Sequence[Path], context: Context) -> Sequence[Sample]:
    alone = len(files) == 1
    return chain([split(_open(p), context, str(p), alone=alone, file=p) for p in files])


def _open(path: Path) -> Arrays:
    return open_npz(path) if path.suffix.lower() == ".npz" else {UNNAMED: open_npy(path)}


READER = Reader("array", (".npy", ".npz"), read)
