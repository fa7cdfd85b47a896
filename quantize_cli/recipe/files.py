"""Which files a run reads and writes, and that none is both."""

import os
import re
import sys
from collections.abc import Hashable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from quantize_cli.errors import InputError
from quantize_cli.recipe.keywords import flag_name
from quantize_cli.recipe.options import Options

_HUB_NAME = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", re.ASCII)
_FILE_SUFFIXES = (".onnx", ".ort", ".safetensors", ".bin", ".pt", ".pth", ".gguf", ".int8", ".int4")
FILE_SETTINGS = (
    "data",
    "eval_data",
    "labels",
    "metric",
    "preprocess",
    "tokenizer",
    "overrides",
    "decode",
    "alphabet",
    "driver",
)


class Use(NamedTuple):
    path: Path
    role: str
    """As a message would say it: "the model", "a report"."""


class DefaultName(str):
    """An output's path that the tool chose, so that a file which is there is not given up."""


def model_path(typed: str | os.PathLike[str]) -> Path:
    """Only what is typed exactly as a name stays one: not ./a/b, a/b/ or a Path."""
    path = Path(typed)
    return path.absolute() if is_hub_name(path) and typed != path.as_posix() else path


def is_hub_name(model: Path) -> bool:
    """A path that exists wins. So does a folder of the owner's name, where this is a slip."""
    is_named = _HUB_NAME.fullmatch(model.as_posix()) and model.suffix.lower() not in _FILE_SUFFIXES
    return bool(is_named) and not os.path.lexists(model.parent)


def is_folder(model: Path) -> bool:
    return os.path.isdir(model) or is_hub_name(model)


def is_checkpoint(model: Path) -> bool:
    """Whether it is a folder with safetensors, and no ONNX file where a loader would look."""
    exported = (x for place in (model, model / "onnx") for x in place.glob("*.onnx"))
    is_exported = os.path.exists(model / "genai_config.json") or any(exported)
    return os.path.isdir(model) and any(model.glob("*.safetensors")) and not is_exported


def default_output(model: Path, options: Options) -> Path:
    kind = options.weights if options.simulate_bits is None else f"sim{options.simulate_bits}"
    return beside(model, kind if is_folder(model) else f"{kind}.onnx")


def variants_output(model: Path) -> Path:
    """A folder's variants share one folder. A file's are named after it, and lie beside it."""
    return beside(model, "variants") if is_folder(model) else model


def beside(model: Path, ending: str) -> Path:
    """A path named after the model: next to it or, if it is not ONNX yet, in the working folder."""
    place = model.resolve() if model.name in ("", "..") else model
    if is_hub_name(model) or (
        is_checkpoint(model) and not Path.cwd().is_relative_to(model.resolve())
    ):
        place = Path(place.name)
    return place.parent / f"{stem_of(model)}.{ending}"


def stem_of(model: Path) -> str:
    """A folder's name has no suffix, whatever dots are in it."""
    if not is_folder(model):
        return model.stem
    return (model.resolve() if model.name in ("", "..") else model).name


def files_read(settings: Mapping[str, object]) -> list[Use]:
    """The inputs that the settings name, other than models and statistics."""
    return [
        Use(path, f"read by {flag_name(name)}")
        for name in FILE_SETTINGS
        for path in _paths_in(settings.get(name))
    ]


def refuse_overlap(written: Iterable[Use], others: Iterable[Use]) -> None:
    """Refuse to write one file twice, or over one of `others`, under whatever name."""
    taken = {_identity(use.path): use for use in others}
    for use in written:
        other = taken.setdefault(_identity(use.path), use)
        if other is not use:
            raise InputError(
                f"{use.path}: cannot be {use.role}, because it is also {other.role}. "
                "Give each its own path."
            )


def _paths_in(value: object) -> Iterator[Path]:
    if isinstance(value, os.PathLike):
        yield Path(value)
    elif isinstance(value, str):
        # As written, as INPUT=PATH and as FILE.py:function: only those that exist matter.
        spellings = (value, value.partition("=")[2], value.rpartition(":")[0])
        yield from (Path(spelling) for spelling in spellings if os.path.exists(spelling))
    elif isinstance(value, list | tuple):
        for item in value:
            if isinstance(item, str | os.PathLike):
                yield from _paths_in(item)


def _identity(path: Path) -> Hashable:
    try:
        status = path.stat()
    except OSError:
        name = os.path.realpath(path)
        return name.casefold() if sys.platform in ("darwin", "win32") else name
    return status.st_dev, status.st_ino
