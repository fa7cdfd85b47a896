"""PP-OCR's recognizer on drawn lines, and wav2vec2 on read speech. Scored by jiwer."""

import itertools
import json
import math
import random
import shutil
from pathlib import Path

import numpy as np
import soundfile
from PIL import Image, ImageDraw, ImageFilter, ImageFont

from benchmarks.hub_feeds import nchw, read_table, speech_files
from benchmarks.jobs.job import Job, session
from benchmarks.subjects import from_hub
from benchmarks.workspace import Workspace
from quantize_cli.numerics.tensors import Array, Feed

LINES = {"calibration": 256, "evaluation": 400}
HEIGHT = 48
CALIBRATION_CLIPS = 40


def ocr(space: Workspace, sources: Path) -> Job:
    model, folder = sources / "rapidocr/models/PP-OCRv6_rec_small.onnx", space.work / "jobs/lines"
    if not (folder / "evaluation.tsv").exists():
        _draw_lines(space.data, folder)

    def feed(path: Path) -> Feed:
        image = Image.open(path)
        size = math.ceil(HEIGHT * image.width / image.height), HEIGHT
        return {"x": nchw(image.resize(size, Image.Resampling.BILINEAR), 127.5, 127.5, bgr=True)}

    def score(file: Path) -> dict[str, float]:
        import jiwer

        loaded, rows = session(file), read_table(folder / "evaluation.tsv")
        alphabet = [
            "",
            *session(model).get_modelmeta().custom_metadata_map["character"].splitlines(),
            " ",
        ]
        outputs = (loaded.run(None, feed(folder / "evaluation" / row["file"]))[0] for row in rows)
        texts = [_collapsed(y[0], alphabet) for y in outputs]
        return {"wrong characters %": 100 * jiwer.cer([row["text"] for row in rows], texts)}

    return Job(
        model,
        ["--resize", "pad", "--mean", 127.5, "--std", 127.5, "--bgr"],
        folder / "calibration",
        ["--eval-data", folder / "evaluation", "--labels", folder / "evaluation.tsv"],
        score,
        lambda: [feed(path) for path in sorted((folder / "calibration").iterdir())[:32]],
    )


def _draw_lines(data: Path, folder: Path) -> None:
    """Small, blurred and noisy enough that the float model makes some mistakes."""
    rows, chance = iter(read_table(data / "text/sst2_dev.tsv")), random.Random(0)
    for part, count in LINES.items():
        (folder / part).mkdir(parents=True, exist_ok=True)
        table = ["file\ttext"]
        for number, row in enumerate(itertools.islice(rows, count)):
            text = " ".join(row["sentence"].split()[: chance.randint(2, 6)]).capitalize()
            font = ImageFont.load_default(size := chance.randint(11, 26))
            paper, ink = ([chance.randint(*x) for _ in "rgb"] for x in ((170, 255), (0, 90)))
            image = Image.new("RGB", (int(font.getlength(text)) + 8, size * 3 // 2), tuple(paper))
            ImageDraw.Draw(image).text((4, size // 8), text, tuple(ink), font)
            image = image.filter(ImageFilter.GaussianBlur(chance.uniform(0, 1)))
            image.save(folder / part / f"{number}.jpg", quality=chance.randint(30, 90))
            table.append(f"{number}.jpg\t{text}")
        (folder / f"{part}.tsv").write_text("\n".join(table), encoding="utf-8")


def wav2vec2(space: Workspace, sources: Path) -> Job:
    model, folder = from_hub(space, "wav2vec2"), space.work / "jobs/speech"
    files = speech_files(space.data)
    parts = {"calibration": files[:CALIBRATION_CLIPS], "evaluation": files[CALIBRATION_CLIPS:]}
    for part, clips in parts.items():
        (folder / part).mkdir(parents=True, exist_ok=True)
        for clip in clips:
            shutil.copyfile(clip, folder / part / clip.name)
    labels = space.data / "speech/transcripts.tsv"

    def feed(path: Path) -> Feed:
        clip = soundfile.read(path, dtype="float32")[0]
        return {"input_values": ((clip - clip.mean()) / np.sqrt(clip.var() + 1e-7))[None]}

    def score(file: Path) -> dict[str, float]:
        import jiwer

        symbols = json.loads((model.parent / "vocab.json").read_text())
        alphabet = [
            "" if "<" in x else x.replace("|", " ") for x in sorted(symbols, key=symbols.get)
        ]
        run, said = session(file).run, {row["file"]: row["text"] for row in read_table(labels)}
        truths = [said[clip.name] for clip in parts["evaluation"]]
        texts = [_collapsed(run(None, feed(x))[0][0], alphabet) for x in parts["evaluation"]]
        rates = {"wrong characters %": jiwer.cer, "wrong words %": jiwer.wer}
        return {name: 100 * rate(truths, texts) for name, rate in rates.items()}

    evaluation = ["--eval-data", folder / "evaluation", "--labels", labels]
    return Job(model, [], folder / "calibration", evaluation, score, lambda: [feed(files[1])])


def _collapsed(scores: Array, alphabet: list[str]) -> str:
    return " ".join("".join(alphabet[k] for k, _ in itertools.groupby(scores.argmax(1))).split())
