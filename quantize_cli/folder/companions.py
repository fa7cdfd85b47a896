"""What a loader needs beside the models: all but other copies of them, samples and reports."""

import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from quantize_cli.folder.layouts import is_other_form
from quantize_cli.folder.manifest import MANIFEST
from quantize_cli.graph.external import hub_blobs
from quantize_cli.graph.load import external_files
from quantize_cli.support.files import DEFAULT_FOLDER, list_files, reading
from quantize_cli.support.ownership import is_about_a_run

_OTHER_FRAMEWORKS = re.compile(
    r"(openvino|coreml)/.*|.*\.gguf"
    r"|((pytorch|tf|flax|rust|openvino)_)?model(-\d+-of-\d+|\.fp16)?"
    r"\.(safetensors|bin|pth?|ckpt|h5|msgpack|ot|tflite|xml)(\.index\.json)?"
)
"""The same model again. Weights in a subfolder are a module that loaders need."""


def companions_of(
    folder: Path, models: Collection[Path], data: Collection[Path], unwanted: Collection[Path]
) -> tuple[list[Path], list[Path]]:
    """The files to copy, and the links that are not followed: a folder may be a stranger's."""
    root, files = folder.resolve(), [path.relative_to(folder) for path in list_files(folder)]
    homes, skipped = [root, *hub_blobs(root)], [Path(os.path.realpath(x)) for x in unwanted]
    others = [x for x in files if x not in models and is_other_form(x, models)]
    left_out = {*models, *others, *data, *_data_of(folder, others, files), Path(MANIFEST)}
    copied: list[Path] = []
    strays: list[Path] = []
    for file in files:
        real = Path(os.path.realpath(folder / file))
        is_sample = DEFAULT_FOLDER in file.parts or any(
            real.is_relative_to(x) and not root.is_relative_to(x) for x in skipped
        )
        if file in left_out or is_sample or _OTHER_FRAMEWORKS.fullmatch(file.as_posix()):
            continue
        if not (real.is_file() and any(map(real.is_relative_to, homes))):
            strays.append(file)
            continue
        with reading(real, "a file"):
            copied += [file] * (not is_about_a_run(folder / file))
    return copied, strays


def _data_of(folder: Path, models: Collection[Path], files: Collection[Path]) -> Iterator[Path]:
    named = {path for model in models for path in external_files(folder / model)}
    return (file for file in files if folder / file in named)
