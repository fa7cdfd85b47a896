"""Clean recordings, and the SI-SDR to them."""

from collections.abc import Sequence

import numpy as np

from quantize_cli.data.formats.npy import open_npy
from quantize_cli.data.readers.audio import READER
from quantize_cli.data.sample import Context, Sample
from quantize_cli.data.scoring.truth import Scoring, every_file, items, members
from quantize_cli.data.selection import Pick
from quantize_cli.data.sources import Pool
from quantize_cli.errors import InputError
from quantize_cli.numerics.tensors import Array, Feed
from quantize_cli.tasks.kinds.audio import Audio, si_sdr
from quantize_cli.tasks.task import Metric

_EXPECTED = "a folder of clean recordings or .npy waveforms, each named as its sample is"


def scoring(pool: Pool, context: Context, task: Audio) -> Scoring | None:
    if (folder := context.options.labels) is None:
        return None
    files = every_file(folder, (*READER.suffixes, ".npy"), pool, _EXPECTED)

    def clean(sample: Sample) -> Array:
        path = files[sample.file]
        if path.suffix.lower() == ".npy":
            return open_npy(path)[...].ravel().astype(np.float64)
        if sample.excerpt is None:
            raise InputError(f"{path}: its sample is an array with no rate. Save it as .npy too.")
        return sample.excerpt(path).astype(np.float64)

    def metric(picks: Sequence[Pick]) -> Metric:
        def score(answers: Sequence[Feed]) -> float:
            pairs = zip(items(task, answers, picks), map(clean, members(picks)), strict=True)
            return float(np.mean([si_sdr(a[: len(b)], b[: len(a)]) for a, b in pairs]))

        def review(answers: Sequence[Feed]) -> Metric:
            doubt = (
                f"the float model's sound is unlike that in {folder}. Check that each pair of "
                "files starts at the same moment, and that the model adds no delay."
            )
            return Metric("SI-SDR (dB)", score, doubt=doubt if score(answers) < 0 else None)

        return Metric("SI-SDR (dB)", score, review=review)

    return Scoring(metric)
