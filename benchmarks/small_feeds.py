"""Feeds for the small public models in the data folder."""

from pathlib import Path
from typing import Any

import numpy as np
import soundfile
from PIL import Image, ImageDraw, ImageFont

from benchmarks.hub_feeds import Feeds, nchw, speech_files
from benchmarks.runtimes import load
from quantize_cli.numerics.tensors import Feed

WORDS = """Invoice total amount due Street London receipt thank you for shopping with us Quantity
price Monday January keep dry fragile Exit platform gate boarding Chapter the and of quickly
background Telephone 2024 19.99 No.47 08:15 (net) 350g PAID OPEN WARNING signature delivery
address""".split()  # noqa: SIM905


def deal(items: list[Any], counts: tuple[int, int]) -> tuple[list[Any], list[Any]]:
    """Of every five items, three go to calibration and two to evaluation."""
    calibration = [item for index, item in enumerate(items) if index % 5 < 3]
    evaluation = [item for index, item in enumerate(items) if index % 5 >= 3]
    return calibration[: counts[0]], evaluation[: counts[1]]


def stretched(
    data: Path,
    folder: Path,
    counts: tuple[int, int],
    name: str,
    size: tuple[int, int],
    luma: bool = False,
    **normal: Any,
) -> Feeds:
    def feed(path: Path) -> Feed:
        image = Image.open(path).convert("RGB").resize(size, Image.Resampling.BILINEAR)
        return {name: nchw(image.convert("YCbCr").getchannel("Y") if luma else image, **normal)}

    calibration, evaluation = deal(sorted((data / "photos").glob("*.jpg")), counts)
    files = {path.name: path.read_bytes() for path in calibration}
    return Feeds(map(feed, calibration), map(feed, evaluation), files=files)


def digits(data: Path, folder: Path, counts: tuple[int, int]) -> Feeds:
    """scikit-learn's 8x8 digits, enlarged to MNIST's 20 pixels in a field of 28."""
    from sklearn.datasets import load_digits

    def feed(pixels: Any) -> Feed:
        image = Image.fromarray(np.float32(pixels / 16)).resize((20, 20), Image.Resampling.BILINEAR)
        return {"Input3": np.pad(np.asarray(image), 4)[None, None]}

    calibration, evaluation = deal(list(load_digits().images), counts)
    return Feeds(map(feed, calibration), map(feed, evaluation))


def text_lines(data: Path, folder: Path, counts: tuple[int, int]) -> Feeds:
    """Rendered words; every other line is upside down."""

    def lines(seed: int, count: int) -> list[Feed]:
        random = np.random.default_rng(seed)
        return [_line_feed(_draw_line(random).rotate(180 * (i % 2))) for i in range(count)]

    return Feeds(lines(0, counts[0]), lines(1, counts[1]))


def _draw_line(random: np.random.Generator) -> Image.Image:
    text = " ".join(random.choice(WORDS, random.integers(1, 4)))
    font = ImageFont.load_default(int(random.integers(12, 49)))
    colours = [tuple(random.integers(*span, 3).tolist()) for span in ((170, 256), (0, 90))]
    paper, ink = reversed(colours) if random.random() < 0.25 else colours
    margin = int(random.integers(2, 7))
    left, top, right, bottom = np.add(font.getbbox(text), [-margin, -margin, margin, margin])
    line = Image.new("RGB", (right - left, bottom - top), paper)
    ImageDraw.Draw(line).text((-left, -top), text, ink, font)
    return line


def _line_feed(line: Image.Image) -> Feed:
    width = min(192, -(-48 * line.width // line.height))
    pixels = nchw(line.resize((width, 48), Image.Resampling.BILINEAR), 127.5, 127.5, bgr=True)
    return {"x": np.pad(pixels, [(0, 0)] * 3 + [(0, 192 - width)])}


def speech_chunks(data: Path, folder: Path, counts: tuple[int, int]) -> Feeds:
    """A random chunk of each clip, with the state that the float model had reached by then."""
    run = load(data / "models/silero_vad.onnx", "cpu", threads=1)

    def chunk(path: Path, random: np.random.Generator) -> Feed:
        clip = soundfile.read(path, dtype="float32")[0]
        last = 512 * random.integers(min(len(clip) // 512, 128))
        audio = np.pad(clip, (64, 0))[None]
        feed = {"state": np.zeros((2, 1, 128), np.float32), "sr": np.array(16000, np.int64)}
        for start in range(0, last, 512):
            feed["state"] = run(feed | {"input": audio[:, start : start + 576]})["stateN"]
        return feed | {"input": audio[:, last : last + 576]}

    def chunks(seed: int, paths: list[Path]) -> list[Feed]:
        random = np.random.default_rng(seed)
        return [chunk(path, random) for path in paths]

    calibration, evaluation = deal(speech_files(data), counts)
    return Feeds(chunks(0, calibration), chunks(1, evaluation))
