"""Calibration and evaluation feeds for the hub's models. The two sets never overlap."""

import csv
import io
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
from PIL import Image
from tokenizers import Tokenizer

from quantize_cli.numerics.tensors import Array, Feed

LENGTH = 128
RATE = 16000
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Feeds:
    """The first calibration feed is also the one that speed is measured on."""

    calibration: Iterable[Feed]
    evaluation: Iterable[Feed]
    labels: Sequence[Any] = ()
    files: Mapping[str, bytes] = field(default_factory=dict)  # the calibration data, unprocessed


def read_table(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8", newline="") as file:
        delimiter = "\t" if path.suffix == ".tsv" else ","
        return list(csv.DictReader(file, delimiter=delimiter, quoting=csv.QUOTE_NONE))


def nchw(image: Image.Image, mean: Any = 0.0, std: Any = 1.0, bgr: bool = False) -> Array:
    """(pixel - mean) / std, with pixels from 0 to 255."""
    pixels = np.atleast_3d(np.asarray(image, np.float32))[..., :: -1 if bgr else 1]
    return np.ascontiguousarray(((pixels - mean) / std).transpose(2, 0, 1)[None], np.float32)


def photographs(
    data: Path,
    folder: Path,
    counts: tuple[int, int],
    side: int = 256,
    resample: Image.Resampling = Image.Resampling.BICUBIC,
    normal: tuple[Sequence[float], Sequence[float]] = IMAGENET,
) -> Feeds:
    """Resized to `side`, then cropped to 224. Calibration from the start, the rest from the end."""
    mean, std = 255 * np.array(normal)
    margin = (side - 224) // 2

    def feed(row: dict[str, str]) -> Feed:
        image = Image.open(data / "photos" / row["file"]).convert("RGB")
        image = image.resize((side, side), resample).crop((margin, margin, *[margin + 224] * 2))
        return {"pixel_values": nchw(image, mean, std)}

    calibration, evaluation = _split(read_table(data / "photos/labels.csv"), counts)
    labels = [int(row["label"]) for row in evaluation]
    return Feeds(map(feed, calibration), map(feed, evaluation), labels)


def sentiment(data: Path, folder: Path, counts: tuple[int, int]) -> Feeds:
    training = read_table(data / "text/sst2_train500.tsv")[: counts[0]]
    development = read_table(data / "text/sst2_dev.tsv")[: counts[1]]
    return Feeds(
        encode(folder, [row["sentence"] for row in training], pad=True),
        encode(folder, [row["sentence"] for row in development]),
        [int(row["label"]) for row in development],
    )


def long_sentiment(data: Path, folder: Path, counts: tuple[int, int], length: int = 256) -> Feeds:
    """Long reviews: SST-2 sentences drawn at random, two in three of them with the given label."""
    random = np.random.default_rng(0)

    def reviews(file: str, count: int) -> list[Feed]:
        rows = read_table(data / "text" / file)
        pools = [[row["sentence"] for row in rows if row["label"] == label] for label in "01"]
        texts = [
            " ".join(random.choice(pools[(index + (k % 3 == 1)) % 2]) for k in range(length // 8))
            for index in range(count)
        ]
        return encode(folder, texts, length=length)

    labels = [index % 2 for index in range(counts[1])]
    return Feeds(
        reviews("sst2_train500.tsv", counts[0]), reviews("sst2_dev.tsv", counts[1]), labels
    )


def similarity(data: Path, folder: Path, counts: tuple[int, int], types: bool = True) -> Feeds:
    """Evaluation holds the two sentences of each pair in turn. The file is sorted by genre."""
    rows = read_table(data / "text/stsb_dev.tsv")
    pairs = rows[:: len(rows) // counts[1]][: counts[1]]
    evaluation = [row[key] for row in pairs for key in ("sentence1", "sentence2")]
    seen = set(evaluation)
    others = [row["sentence1"] for row in rows if row["sentence1"] not in seen]
    calibration = others[:: len(others) // counts[0]][: counts[0]]
    return Feeds(
        encode(folder, calibration, pad=True, types=types),
        encode(folder, evaluation, types=types),
        [float(row["score"]) for row in pairs],
        {"sentences.txt": "\n".join(calibration).encode()},
    )


def windows(data: Path, folder: Path, counts: tuple[int, int]) -> Feeds:
    text = (data / "text/wikitext2_test_200k.txt").read_text(encoding="utf-8")
    ids = np.array(_tokenizer(folder).encode(text).ids, np.int64)
    rows = ids[: len(ids) // LENGTH * LENGTH].reshape(-1, 1, LENGTH)
    feeds = [{"input_ids": row, "attention_mask": np.ones_like(row)} for row in rows]
    return Feeds(*_split(feeds[:: len(feeds) // sum(counts)], counts))


def waveforms(data: Path, folder: Path, counts: tuple[int, int]) -> Feeds:
    def feed(clip: Array) -> Feed:
        return {"input_values": ((clip - clip.mean()) / np.sqrt(clip.var() + 1e-7))[None]}

    return _speech(data, counts, feed, seconds=4)


def spectrograms(data: Path, folder: Path, counts: tuple[int, int]) -> Feeds:
    from transformers import WhisperFeatureExtractor

    extract = WhisperFeatureExtractor.from_pretrained(folder)

    def feed(clip: Array) -> Feed:
        return dict(extract(clip, sampling_rate=RATE, return_tensors="np"))

    return _speech(data, counts, feed, seconds=30)


def _speech(
    data: Path, counts: tuple[int, int], feed: Callable[[Array], Feed], seconds: int
) -> Feeds:
    def wav(clip: Array) -> bytes:
        soundfile.write(file := io.BytesIO(), clip, RATE, format="WAV")
        return file.getvalue()

    calibration, evaluation = (
        [soundfile.read(path, seconds * RATE, dtype="float32")[0] for path in paths]
        for paths in _split(speech_files(data), counts)
    )
    files = {f"{index:04}.wav": wav(clip) for index, clip in enumerate(calibration)}
    return Feeds(map(feed, calibration), map(feed, evaluation), files=files)


def speech_files(data: Path) -> list[Path]:
    """Every speaker's first clip, then every speaker's second, and so on."""
    return sorted((data / "speech").glob("*.flac"), key=lambda p: (p.stem[-4:], p.name))


def _split(items: list[Any], counts: tuple[int, int]) -> tuple[list[Any], list[Any]]:
    if len(items) < sum(counts):
        raise ValueError(f"{sum(counts)} samples are needed, but the data folder has {len(items)}")
    return items[: counts[0]], items[-counts[1] :]


def _tokenizer(folder: Path) -> Tokenizer:
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def encode(
    folder: Path, texts: list[str], pad: bool = False, types: bool = False, length: int = LENGTH
) -> list[Feed]:
    tokenizer = _tokenizer(folder)
    tokenizer.enable_truncation(length)
    if pad:
        tokenizer.enable_padding(length=length)
    fields = {"input_ids": "ids", "attention_mask": "attention_mask"}
    if types:
        fields["token_type_ids"] = "type_ids"
    return [
        {name: np.array([getattr(encoding, key)], np.int64) for name, key in fields.items()}
        for encoding in map(tokenizer.encode, texts)
    ]
