"""Statistics files: gzipped JSON that records the model and the samples that it came from."""

import gzip
import json
import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from quantize_cli.calibrate.statistics import Statistics, exponent_for
from quantize_cli.errors import InputError
from quantize_cli.support.atomic import check_writable, write_atomically
from quantize_cli.support.ownership import STATISTICS_SIGNATURE

FORMAT = 1
_KIND = "quantize-statistics"
_FIGURES: Mapping[str, type] = {
    "count": int,
    "ignored": int,
    "minimum": float,
    "maximum": float,
    "zeros": int,
    "exponent": int,
    "samples": int,
    "peak_sum": int,
    "decayed_peak_sum": float,
}
_T = TypeVar("_T")


@dataclass(frozen=True)
class Calibration:
    model_key: str
    """Names the graph that was run, with every rewrite that changes its tensors."""
    sample_ids: tuple[str, ...]
    tensors: Mapping[str, Statistics]


def reuse_or_collect(
    paths: Sequence[Path],
    model_key: str,
    sample_ids: tuple[str, ...],
    check_ids: Sequence[str],
    tensors: Sequence[str],
    collect: Callable[[], dict[str, Statistics]],
) -> tuple[Mapping[str, Statistics], list[str]]:
    """The statistics for a run, and notes on where they came from.

    One path is a cache, renewed when it is stale. Several are parts to merge, and are only read.
    """
    if not paths:
        return collect(), []
    if len(paths) > 1:
        return _from_parts(paths, model_key, check_ids, tensors)
    (path,) = paths
    note = f"Saved the statistics to {path}."
    if path.exists():
        stored = load(path)
        reason = _why_unfit(stored, model_key, tensors) or _why_other_data(stored, sample_ids)
        if reason is None:
            return stored.tensors, [f"Reused the statistics in {path}."]
        note = f"{path} was stale: it {reason}. Calibrated again and replaced it."
    check_writable(path)
    fresh = collect()
    save(path, Calibration(model_key, sample_ids, fresh))
    return fresh, [note]


def merge(named: Mapping[Path, Calibration]) -> Calibration:
    """What one run over all the samples, in this order, gives for the tensors that all hold."""
    first_path, first = next(iter(named.items()))
    counted_in: dict[str, Path] = {}
    for path, part in named.items():
        if part.model_key != first.model_key:
            raise InputError(
                f"{path}: comes from another model, or other options, than {first_path}. "
                "Make every part with the same model and options."
            )
        if repeated := [sample for sample in part.sample_ids if sample in counted_in]:
            raise InputError(
                f"{path}: shares samples with {counted_in[repeated[0]]}, which would count twice. "
                "Make the parts from data that does not overlap."
            )
        counted_in.update(dict.fromkeys(part.sample_ids, path))
    parts = named.values()
    tensors = {
        name: Statistics() for name in first.tensors if all(name in p.tensors for p in parts)
    }
    for part in parts:
        for name, total in tensors.items():
            total.merge(part.tensors[name])
    return Calibration(first.model_key, tuple(s for p in parts for s in p.sample_ids), tensors)


def save(path: Path, calibration: Calibration) -> None:
    document = {
        "kind": _KIND,
        "format": FORMAT,
        "model": calibration.model_key,
        "samples": calibration.sample_ids,
        "tensors": {name: _encoded(tensor) for name, tensor in sorted(calibration.tensors.items())},
    }
    text = json.dumps(document, separators=(",", ":"))
    write_atomically(path, gzip.compress(text.encode(), compresslevel=4, mtime=0))


def load(path: Path) -> Calibration:
    try:
        document = json.loads(_read(path))
        if _typed(document["format"], int) > FORMAT:
            raise InputError(
                f"{path}: has statistics format {document['format']}, and this release reads "
                f"format {FORMAT}. Upgrade quantize, or give --stats another path."
            )
        return Calibration(
            _typed(document["model"], str),
            tuple(_typed(sample, str) for sample in _typed(document["samples"], list)),
            {name: _decoded(entry) for name, entry in _typed(document["tensors"], dict).items()},
        )
    except (
        gzip.BadGzipFile,
        zlib.error,
        EOFError,
        LookupError,
        TypeError,
        ValueError,
        OverflowError,
    ) as error:
        raise InputError(
            f"{path}: is damaged, or is not a statistics file. "
            "Delete it to calibrate again, or give --stats another path."
        ) from error
    except OSError as error:
        raise InputError(
            f"{path}: cannot be read ({error.strerror or error}). "
            "Give --stats a file that an earlier run saved."
        ) from error


def _from_parts(
    paths: Sequence[Path], model_key: str, check_ids: Sequence[str], tensors: Sequence[str]
) -> tuple[Mapping[str, Statistics], list[str]]:
    parts: dict[Path, Calibration] = {}
    for path in paths:
        if path in parts:
            raise InputError(f"{path}: is given to --stats twice. Name each part once.")
        parts[path] = load(path)
        if reason := _why_unfit(parts[path], model_key, tensors):
            raise InputError(f"{path}: {reason}. Make it again with this model and these options.")
    merged = merge(parts)
    notes = [
        f"Merged the statistics of {len(merged.sample_ids)} samples from {len(paths)} files; "
        "they set the ranges in place of this run's data."
    ]
    counted = set(merged.sample_ids)
    if seen := sum(sample in counted for sample in check_ids):
        notes.append(
            f"The statistics include {seen} of the {len(check_ids)} check samples, "
            "so the check may flatter the result. Give other samples with --eval-data."
        )
    return merged.tensors, notes


def _why_unfit(stored: Calibration, model_key: str, tensors: Sequence[str]) -> str | None:
    if stored.model_key != model_key:
        return "comes from another model, or from options that change its tensors"
    if missing := [name for name in tensors if name not in stored.tensors]:
        return f"lacks {len(missing)} of the tensors that this run needs, such as {missing[0]!r}"
    return None


def _why_other_data(stored: Calibration, sample_ids: tuple[str, ...]) -> str | None:
    if stored.sample_ids == sample_ids:
        return None
    if sorted(stored.sample_ids) == sorted(sample_ids):
        return "holds the same samples in another order"
    return "comes from other samples or other preprocessing"


def _read(path: Path) -> bytes:
    """Checks the start first, so that somebody else's large archive is not unpacked."""
    if path.exists() and not path.is_file():
        raise OSError("not an ordinary file")
    with gzip.open(path) as file:
        if file.read(len(STATISTICS_SIGNATURE)) != STATISTICS_SIGNATURE:
            raise ValueError("no signature")
        return STATISTICS_SIGNATURE + file.read()


def _encoded(tensor: Statistics) -> dict[str, Any]:
    figures = {name: getattr(tensor, name) for name in _FIGURES}
    return figures | {"bins": tensor.bins[tensor.span].tolist()}


def _decoded(entry: dict[str, Any]) -> Statistics:
    tensor = Statistics(**{name: _typed(entry[name], kind) for name, kind in _FIGURES.items()})
    bins = np.array(entry["bins"], np.int64)
    consistent = (
        all(math.isfinite(entry[name]) for name in _FIGURES)
        and tensor.minimum <= tensor.maximum
        and tensor.exponent == exponent_for(tensor.peak)
        and bins.shape == tensor.bins[tensor.span].shape
        and min(bins.min(), tensor.zeros, tensor.count, tensor.samples) >= 0
        and (tensor.samples > 0) == (tensor.count > 0) == (bins.sum() + tensor.zeros > 0)
    )
    if not consistent:
        raise ValueError("inconsistent figures")
    tensor.bins[tensor.span] = bins
    return tensor


def _typed(value: object, kind: type[_T]) -> _T:
    if not isinstance(value, kind):
        raise TypeError(f"not {kind.__name__}")
    return value
