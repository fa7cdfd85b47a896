"""Sound that a model makes or cleans."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from quantize_cli.data.formats.npy import open_npy
from quantize_cli.data.readers.audio import READER
from quantize_cli.data.sample import Context, Metric, Sample
from quantize_cli.data.scoring import Scoring
from quantize_cli.data.selection import Pick
from quantize_cli.data.sources import Pool
from quantize_cli.errors import InputError
from quantize_cli.numerics.affine import decibels
from quantize_cli.numerics.tensors import Array, Feed
from quantize_cli.result import Panel
from quantize_cli.tasks import drawing
from quantize_cli.tasks.labels.truth import every_file, items, members
from quantize_cli.tasks.task import Tally, Task, TaskSetup

_WINDOW, _HOP = 512, 256
_RANGE_DB = 70  # Quieter bins than this, under a clip's peak, count as silence.
_SAME_LEVEL = 1.12  # 1 dB. SI-SDR alone would pass a model that has fallen all but silent.
_SHORTEST = 256  # Fewer values are more likely scores than sound.
_NAMES = ("audio", "wav", "speech", "enhanced")
_EXPECTED = "a folder of clean recordings or .npy waveforms, each named as its sample is"


class Audio(Task[Array]):
    """An item is a waveform, with any channels one after another."""

    measure = "energy shared with the float sound"
    unit = "clips"
    floor = 99.85
    enough = 4
    counted = False
    small_items = False
    fixed_shapes = False

    def __init__(self, setup: TaskSetup, answer: Feed, feed: Feed) -> None:
        super().__init__(setup, answer, feed)
        expected = f"a waveform of {_SHORTEST} steps or more, as batch x steps"
        self.outputs = (self.first_output(answer, _is_sound, expected),)

    @classmethod
    def evidence(cls, setup: TaskSetup) -> str | None:
        return setup.architecture("VitsModel", "HifiGan")

    def suggestion(self, answer: Feed, feed: Feed) -> str | None:
        return "--task audio" if any(x in self.outputs[0].lower() for x in _NAMES) else None

    def read(self, answer: Feed, feed: Feed) -> Sequence[Array]:
        sound = np.nan_to_num(answer[self.outputs[0]].astype(np.float64), posinf=0, neginf=0)
        return list(sound.reshape(len(sound) if sound.ndim > 1 else 1, -1))

    def tally(self, exact: Array, found: Array) -> Tally:
        if not (exact.size and np.ptp(exact)):
            return Tally(0, 0, 0, 0, np.zeros(2))
        length = max(len(exact), len(found))
        exact, found = (np.pad(x, (0, length - len(x))) for x in (exact, found))
        ratio_db, (ours, theirs) = si_sdr(found, exact), _spectrograms(exact, found)
        distance = np.sqrt(np.square(ours - theirs).mean(axis=1)).mean()
        quieter, louder = sorted((exact.std(), found.std()))
        level_error = max(1 - _SAME_LEVEL * quieter / louder, 0)
        lost = max(1 / (1 + 10 ** (ratio_db / 10)), level_error**2)
        return Tally(1, 1 - lost, lost, 1, np.array([ratio_db, distance]))

    def figures(self, total: Tally) -> dict[str, float]:
        ratio_db, distance = map(float, total.extra / total.units)
        return {"SI-SDR (dB)": ratio_db, "spectral distance (dB)": distance}

    def panel(self, item: Array, other: Array, feed: Feed) -> Panel:
        levels = _spectrograms(item, other)[0].T[::-1] / _RANGE_DB + 1
        heat = np.stack([1.6 * levels, 2 * levels - 0.9, np.sin(np.pi * levels) ** 2 / 2], axis=-1)
        picture = Image.fromarray((255 * heat.clip(0, 1)).astype(np.uint8)).resize((520, 200))
        return Panel(f"Spectrogram over {_RANGE_DB} dB, time to the right", drawing.jpeg(picture))

    def scoring(self, pool: Pool, context: Context) -> Scoring | None:
        """The SI-SDR to clean recordings."""
        if (folder := context.options.labels) is None:
            return None
        files = every_file(folder, (*READER.suffixes, ".npy"), pool, _EXPECTED)

        def clean(sample: Sample) -> Array:
            path = files[sample.file]
            if path.suffix.lower() == ".npy":
                return open_npy(path)[...].ravel().astype(np.float64)
            if sample.excerpt is None:
                raise InputError(
                    f"{path}: its sample is an array with no rate. Save it as .npy too."
                )
            return sample.excerpt(path).astype(np.float64)

        def metric(picks: Sequence[Pick]) -> Metric:
            def score(answers: Sequence[Feed]) -> float:
                pairs = zip(items(self, answers, picks), map(clean, members(picks)), strict=True)
                return float(np.mean([si_sdr(a[: len(b)], b[: len(a)]) for a, b in pairs]))

            def review(answers: Sequence[Feed]) -> Metric:
                doubt = (
                    f"the float model's sound is unlike that in {folder}. Check that each pair of "
                    "files starts at the same moment, and that the model adds no delay."
                )
                return Metric("SI-SDR (dB)", score, doubt=doubt if score(answers) < 0 else None)

            return Metric("SI-SDR (dB)", score, review=review)

        return Scoring(metric)


def si_sdr(sound: Array, reference: Array) -> float:
    """The scale-invariant signal-to-distortion ratio of Le Roux et al. (2019), in decibels."""
    sound, reference = sound - sound.mean(), reference - reference.mean()
    target = reference * (sound @ reference) / (reference @ reference or 1)
    return decibels(target @ target, np.square(sound - target).sum()) if target.any() else -200.0


def _spectrograms(first: Array, second: Array) -> list[Array]:
    """Each as [frames, bins], in decibels under the peak of both."""
    powers = []
    for sound in (first, second):
        padded = np.pad(sound, (0, _WINDOW))
        frames = np.lib.stride_tricks.sliding_window_view(padded, _WINDOW)[::_HOP]
        powers.append(np.abs(np.fft.rfft(frames * np.hanning(_WINDOW))) ** 2)
    peak = max(x.max() for x in powers) or 1
    return [10 * np.log10((x / peak).clip(10 ** (-_RANGE_DB / 10))) for x in powers]


def _is_sound(values: Array) -> bool:
    steps = values.size // max(len(values), 1) if values.ndim > 1 else values.size
    flat = sum(size > 1 for size in values.shape[1:]) <= 2
    return values.dtype.kind in "fi" and values.dtype != np.int64 and flat and steps >= _SHORTEST


TASK = Audio
