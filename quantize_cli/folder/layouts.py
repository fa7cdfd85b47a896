"""Which of a folder's ONNX files its loader runs."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from quantize_cli.drivers.loops import all_loops
from quantize_cli.drivers.loops.vision_language import EMBEDDING, VISION
from quantize_cli.errors import InputError
from quantize_cli.support.files import list_files, read_config

GENAI_CONFIG = "genai_config.json"

_FILE_SETS = [stems for loop in all_loops() for stems in loop.file_sets]
"""The first whose files are all there wins."""
_GENAI_STEMS = {"vision": VISION, "embedding": EMBEDDING}
TOWER_FILES = ("vision_model", "text_model")
"""Beside a file of the whole model, these are other models, and no other form of it."""
_PLACES = ("", "onnx")
_VARIANT = re.compile(
    r"[._-](quant(ized)?|q?u?int(4|8|16)|q[48](f16)?|bnb4|fp16|O[1-4])([._-]|$)", re.IGNORECASE
)
"""How exporters and hubs name the quantized and optimized copies of a file."""
_LISTED = 12


def onnx_files(folder: Path) -> list[Path]:
    """Relative to the folder."""
    return [x.relative_to(folder) for x in list_files(folder) if x.suffix.lower() == ".onnx"]


def known_files(folder: Path, found: Sequence[Path]) -> dict[str, Path]:
    """By stem, the float files of the first layout that fits."""
    if (folder / GENAI_CONFIG).is_file():
        return _genai_files(folder, found)
    for place in _PLACES:
        for stems in (*_FILE_SETS, TOWER_FILES):
            files = {stem: Path(place, f"{stem}.onnx") for stem in stems}
            if set(files.values()) <= set(found):
                return files
    raise no_known_loop(folder, found, "its files are in no layout that quantize knows")


def float_files(folder: Path, found: Sequence[Path]) -> dict[str, Path]:
    """For a user's driver: by stem or, where two files have one stem, by path."""
    plain = [path for path in found if not _VARIANT.search(path.stem)]
    if not plain:
        raise no_known_loop(folder, found, "none of its files is named as a float model")
    counts = Counter(path.stem for path in plain)
    return {x.stem if counts[x.stem] == 1 else x.with_suffix("").as_posix(): x for x in plain}


def is_other_form(file: Path, models: Collection[Path]) -> bool:
    """Whether it is one of these models again: quantized, optimized, or in another layout."""
    if file.suffix.lower() not in (".onnx", ".ort"):
        return False
    own = {*(model.stem for model in models), *(stem for stems in _FILE_SETS for stem in stems)}
    plain = _VARIANT.split(file.stem)[0].partition(".")[0]
    places = {*map(Path, _PLACES), *(model.parent for model in models)}
    return file.parent in places and (plain in own or file.stem in own)


def no_known_loop(folder: Path, found: Sequence[Path], cause: str) -> InputError:
    if not found:
        return InputError(
            f"{folder}: is a folder with no .onnx file. Export the model to ONNX first, as with "
            "`optimum-cli export onnx`."
        )
    if all(_VARIANT.search(path.stem) for path in found):
        return InputError(
            f"{folder}: holds only quantized or optimized copies: {listed(found)}. "
            "Download or export the float files too."
        )
    return InputError(
        f"{folder}: is a folder, and {cause}. It holds {listed(found)}. To quantize them together, "
        "give --driver FILE.py:NAME, a function that runs them on one sample. "
        f"Or pass one .onnx file, such as {folder / found[0]}."
    )


def listed(files: Sequence[Path]) -> str:
    more = f" and {len(files) - _LISTED} more" * (len(files) > _LISTED)
    return ", ".join(path.as_posix() for path in files[:_LISTED]) + more


def _genai_files(folder: Path, found: Sequence[Path]) -> dict[str, Path]:
    model = read_config(folder / GENAI_CONFIG).get("model")
    sections = model.items() if isinstance(model, Mapping) else ()
    named = {k: v["filename"] for k, v in sections if isinstance(v, Mapping) and v.get("filename")}
    if named.keys() not in ({"decoder"}, {"decoder", *_GENAI_STEMS}):
        parts = " and ".join(named) or "no model"
        cause = f"its {GENAI_CONFIG} names {parts}, not a lone decoder or one that reads pictures"
        raise no_known_loop(folder, found, cause)
    files = {section: Path(str(name)) for section, name in named.items()}
    if missing := [file for file in files.values() if file not in found]:
        raise InputError(
            f"{folder}: its {GENAI_CONFIG} names {missing[0]}, which is not in it. "
            "Copy or download it."
        )
    return {_GENAI_STEMS.get(section, file.stem): file for section, file in files.items()}
