"""DTLN's first model, in the whole denoiser, on speech with added noise."""

from pathlib import Path

import numpy as np
import soundfile

from benchmarks.hub_feeds import RATE, speech_files
from benchmarks.jobs.job import Job, session
from benchmarks.tasks import sqnr_db
from benchmarks.workspace import Workspace, write_feeds
from quantize_cli.numerics.tensors import Array

BLOCK, SHIFT, SECONDS, CLIPS, NOISE_DB = 512, 128, 5, 24, 5
ZEROS = np.zeros((1, 2, 128, 2), np.float32)


def dtln(space: Workspace, sources: Path) -> Job:
    first, second = (sources / f"DTLN/pretrained_model/model_{n}.onnx" for n in (1, 2))
    files, folder = speech_files(space.data), space.work / "jobs/dtln"
    clean = [soundfile.read(x, SECONDS * RATE)[0] for x in (*files[:CLIPS], *files[-CLIPS:])]
    spectra = [_spectra(_noisy(clip, seed)) for seed, clip in enumerate(clean)]
    sizes = [{"input_2": np.abs(x).astype(np.float32)[:, None, None]} for x in spectra]
    write_feeds(folder / "calibration", sizes[:CLIPS])
    write_feeds(folder / "evaluation", sizes[CLIPS:])

    def score(file: Path) -> dict[str, float]:
        masks, exact = ([_streamed(m, x["input_2"]) for x in sizes[CLIPS:]] for m in (file, first))
        ratios = []
        for mask, spectrum, clip in zip(masks, spectra[CLIPS:], clean[CLIPS:], strict=True):
            blocks = np.fft.irfft(spectrum * mask).astype(np.float32)[:, None, None]
            sound = np.zeros(len(clip))
            for step, block in enumerate(_streamed(second, blocks)):
                sound[step * SHIFT : step * SHIFT + BLOCK] += block
            target = clip * (sound @ clip) / (clip @ clip)
            ratios.append(sqnr_db(target, sound))
        mask_db = sqnr_db(np.concatenate(exact), np.concatenate(masks))
        return {"SI-SDR dB": float(np.mean(ratios)), "mask SQNR dB": mask_db}

    timed = {"input_2": sizes[0]["input_2"][100], "input_3": ZEROS}
    evaluation = ["--eval-data", folder / "evaluation"]
    return Job(first, [], folder / "calibration", evaluation, score, lambda: [timed])


def _noisy(clip: Array, seed: int) -> Array:
    """From white to brown, by the clip."""
    chance = np.random.default_rng(seed)
    spectrum = np.fft.rfft(chance.normal(size=len(clip)))
    noise = np.fft.irfft(spectrum / (np.arange(len(spectrum)) + 200) ** chance.random(), len(clip))
    return clip + noise * clip.std() / noise.std() * 10 ** (-NOISE_DB / 20)


def _spectra(sound: Array) -> Array:
    return np.fft.rfft(np.lib.stride_tricks.sliding_window_view(sound, BLOCK)[::SHIFT])


def _streamed(model: Path, steps: Array) -> Array:
    loaded, state, found = session(model), ZEROS, []
    names = [given.name for given in loaded.get_inputs()]
    for step in steps:
        output, state = loaded.run(None, dict(zip(names, (step, state), strict=True)))
        found.append(output.ravel())
    return np.array(found)
