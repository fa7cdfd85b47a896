"""The models that are measured: where each comes from, what it is fed and how it is scored."""

import inspect
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks import generated, hub_feeds, small_feeds, tasks
from benchmarks.hub_feeds import Feeds
from benchmarks.workspace import ROOT, Record, Workspace, describe_files, digest, write_feeds

QUICK_COUNTS = (4, 6)
SMALL_COUNTS = (48, 32)


def from_hub(space: Workspace, name: str) -> Path:
    model = space.work / name / "model.onnx"
    if not model.exists():  # in its own process, so that torch's memory is given back
        command = [sys.executable, "-W", "ignore", "-m", "benchmarks.hub", str(space.work), name]
        subprocess.run(command, check=True, cwd=ROOT)
    return model


def from_data(space: Workspace, name: str) -> Path:
    return space.data / "models" / f"{name}.onnx"


def from_generator(space: Workspace, name: str, write: Callable[[Path, bool], None]) -> Path:
    model = space.results / name / "model.onnx"
    if not model.exists():
        model.parent.mkdir(parents=True, exist_ok=True)
        write(model, space.quick)
    return model


@dataclass(frozen=True)
class Subject:
    title: str
    feeds: Callable[[Path, Path, tuple[int, int]], Feeds]
    counts: tuple[int, int]  # for calibration and for evaluation
    task: tasks.Task = tasks.OUTPUTS
    transformer: bool = False
    source: Callable[[Workspace, str], Path] = from_hub


def _small(title: str, feeds: Callable[..., Feeds], task: tasks.Task = tasks.OUTPUTS) -> Subject:
    return Subject(title, feeds, SMALL_COUNTS, task, source=from_data)


def _stack(title: str, blocks: int, width: int) -> Subject:
    return _generated(
        title, lambda path, quick: generated.write_stack(path, blocks // (1 + 49 * quick), width)
    )


def _generated(title: str, write: Callable[[Path, bool], None]) -> Subject:
    return Subject(title, generated.noise, (16, 8), source=partial(from_generator, write=write))


_photos, _stretched = hub_feeds.photographs, small_feeds.stretched
_HALVES = (0.5,) * 3, (0.5,) * 3
_vit_photos = partial(_photos, side=224, resample=Image.Resampling.BILINEAR, normal=_HALVES)

SUBJECTS = {
    "resnet18": Subject("ResNet-18", partial(_photos, side=235), (128, 500), tasks.TOP_1),
    "minilm": Subject("MiniLM-L6", hub_feeds.similarity, (128, 500), tasks.SPEARMAN, True),
    "distilbert": Subject("DistilBERT", hub_feeds.sentiment, (128, 872), tasks.TOP_1, True),
    "resnet50": Subject("ResNet-50", _photos, (128, 500), tasks.TOP_1),
    "efficientnet": Subject("EfficientNet-B0", _photos, (300, 700), tasks.TOP_1),
    "mobilenet": Subject("MobileNetV3-large", _photos, (300, 700), tasks.TOP_1),
    "modernbert": Subject(
        "ModernBERT-base",
        partial(hub_feeds.similarity, types=False),
        (300, 500),
        tasks.SPEARMAN,
        True,
    ),
    "distilgpt2": Subject("DistilGPT-2", hub_feeds.windows, (32, 40), tasks.PERPLEXITY, True),
    "vit": Subject("ViT-B/16", _vit_photos, (64, 200), tasks.TOP_1, True),
    "vit-600": Subject(
        "ViT-B/16",
        _vit_photos,
        (64, 600),
        tasks.TOP_1,
        True,
        lambda space, name: from_hub(space, "vit"),
    ),
    "distilbert-long": Subject(
        "DistilBERT, 256 tokens",
        hub_feeds.long_sentiment,
        (16, 100),
        tasks.AGREEMENT,
        True,
        lambda space, name: from_hub(space, "distilbert"),
    ),
    "smollm2": Subject("SmolLM2-135M", hub_feeds.windows, (32, 20), tasks.PERPLEXITY, True),
    "whisper-tiny": Subject("Whisper-tiny encoder", hub_feeds.spectrograms, (16, 8)),
    "wav2vec2": Subject("wav2vec2", hub_feeds.waveforms, (16, 8), tasks.AGREEMENT),
    "mnist_cntk": _small("MNIST", small_feeds.digits, tasks.AGREEMENT),
    "ultraface_rfb320": _small(
        "UltraFace",
        partial(_stretched, name="input", size=(320, 240), mean=127, std=128),
        tasks.ANCHORS,
    ),
    "fastestdet": _small(
        "FastestDet", partial(_stretched, name="input.1", size=(352, 352), std=255, bgr=True)
    ),
    "super_resolution": _small(
        "Super-resolution", partial(_stretched, name="input", size=(224, 224), std=255, luma=True)
    ),
    "ppocr_cls": _small("PP-OCR direction", small_feeds.text_lines, tasks.AGREEMENT),
    "silero_vad": _small("Silero VAD", small_feeds.speech_chunks),
    "nodes-1000": _stack("1,000 nodes", 1000 // generated.NODES_PER_BLOCK, 32),
    "nodes-10000": _stack("10,000 nodes", 10000 // generated.NODES_PER_BLOCK, 32),
    "lstm-512": _generated("LSTM of width 512", lambda path, _: generated.write_lstm(path, 512)),
    "large": _stack("2.5 GB of weights", 150, 2048),
}


@dataclass(frozen=True)
class Prepared:
    """A float model with `calibration/`, `evaluation/`, `files/` and `labels.npy` in `folder`."""

    model: Path
    folder: Path
    bytes: int
    key: tuple[str, str]  # hashes of the model and of the feeds


def prepare(space: Workspace, name: str) -> Prepared:
    subject, folder = SUBJECTS[name], space.results / name
    model = subject.source(space, name)
    files = sorted(model.parent.glob(f"{model.name}*"))
    stamps = [(path, path.stat().st_mtime_ns) for path in files]
    facts = space.stage("model", folder, stamps, lambda: describe_files(files))
    counts = QUICK_COUNTS if space.quick else subject.counts

    def write() -> Record:
        return _write(subject.feeds(space.data, model.parent, counts), folder)

    code = digest(Path(inspect.getfile(module)) for module in (hub_feeds, small_feeds, generated))
    settings = getattr(subject.feeds, "keywords", None)
    feeds = space.stage("feeds", folder, (space.data, counts, code, settings), write)
    return Prepared(model, folder, facts["bytes"], (facts["digest"], feeds["digest"]))


def _write(feeds: Feeds, folder: Path) -> Record:
    write_feeds(folder / "calibration", feeds.calibration)
    write_feeds(folder / "evaluation", feeds.evaluation)
    np.save(folder / "labels.npy", np.array(feeds.labels))
    shutil.rmtree(folder / "files", ignore_errors=True)
    (folder / "files").mkdir()
    for name, content in feeds.files.items():
        (folder / "files" / name).write_bytes(content)
    parts = ("calibration/*", "evaluation/*", "labels.npy")
    return describe_files(path for part in parts for path in folder.glob(part))
