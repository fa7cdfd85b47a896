"""Makes the configs of an output folder describe the files that are really in it."""

import copy
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx

from quantize_cli.drivers.decoder import is_cache
from quantize_cli.folder.layouts import GENAI_CONFIG
from quantize_cli.folder.source import FolderSource
from quantize_cli.graph.load import external_files
from quantize_cli.recipe.variants import VARIANTS, place_of
from quantize_cli.support.files import read_config, reading

_CONFIG, _TOKENIZER_CONFIG = "config.json", "tokenizer_config.json"
REWRITTEN = tuple(map(Path, (_CONFIG, _TOKENIZER_CONFIG, GENAI_CONFIG)))

_SECTION = "transformers.js_config"
_ABOUT_FILES = ("use_external_data_format", "kv_cache_dtype")
_SUFFIXES = {"fp32": "", **{name: row.suffix for name, row in VARIANTS.items()}}


def describe(draft: Path, source: FolderSource, models: Mapping[Path, Path], for_web: bool) -> None:
    """`models` are the ONNX files of the finished folder, and where each can be read now."""
    stems = [part.file.stem for part in source.parts.values()]
    placed = [x for x in models if x == place_of(x, None)] if for_web else models
    names = {x.name: x for x in placed}
    dtypes = [n for n, end in _SUFFIXES.items() if all(f"{x}{end}.onnx" in names for x in stems)]

    def placed_as(dtype: str) -> list[Path]:
        return [models[names[f"{stem}{_SUFFIXES[dtype]}.onnx"]] for stem in stems]

    old = {x: read_config(draft / x) for x in REWRITTEN if (draft / x).is_file()}
    new = {path.name: copy.deepcopy(config) for path, config in old.items()}
    # In a browser, the loader asks for the variant q8 unless it is told otherwise.
    had_q8 = any(
        (source.path / VARIANTS["q8"].path_of(x.file)).exists() for x in source.parts.values()
    )
    if _CONFIG in new and dtypes and (for_web or had_q8 or _SECTION in new[_CONFIG]):
        section = new[_CONFIG].get(_SECTION)
        section = _about_these(section if isinstance(section, dict) else {}, dtypes)
        new[_CONFIG][_SECTION] = (
            {"dtype": dtypes[0]} | section | _facts(models, {x: placed_as(x) for x in dtypes})
        )
    if for_web and _TOKENIZER_CONFIG in new and (template := _template(draft)):
        new[_TOKENIZER_CONFIG]["chat_template"] = template
    if GENAI_CONFIG in new and dtypes:
        for part in new[GENAI_CONFIG].get("model", {}).values():
            file = Path(part.get("filename", "")) if isinstance(part, dict) else Path()
            if file.stem in stems and file not in models:
                part["filename"] = names[f"{file.stem}{_SUFFIXES[dtypes[0]]}.onnx"].as_posix()
        if for_web:  # Only fused attention can write into the cache that it reads.
            new[GENAI_CONFIG].setdefault("search", {})["past_present_share_buffer"] = False
    for path, config in old.items():
        if new[path.name] != config:
            (draft / path).write_text(json.dumps(new[path.name], indent=2) + "\n", "ascii")


def _about_these(section: Mapping[str, Any], dtypes: list[str]) -> dict[str, Any]:
    """Without what is about the source's files. Each device may have settings of its own."""
    kept = {key: value for key, value in section.items() if key not in _ABOUT_FILES}
    if kept.get("dtype") not in dtypes:
        kept.pop("dtype", None)
    if isinstance(devices := kept.get("device_config"), dict):
        own = {name: x for name, x in devices.items() if isinstance(x, dict)}
        kept["device_config"] = {name: _about_these(x, dtypes) for name, x in own.items()}
    return kept


def _facts(models: Mapping[Path, Path], by_dtype: Mapping[str, list[Path]]) -> dict[str, Any]:
    facts: dict[str, Any] = {}
    counts = {
        model.name: len(
            {x.name for x in external_files(path) if x.name.startswith(f"{model.name}_data")}
        )
        for model, path in sorted(models.items())
    }
    if any(counts.values()):
        facts["use_external_data_format"] = {name: n for name, n in counts.items() if n}
    if halved := [dtype for dtype, files in by_dtype.items() if any(map(_has_half_cache, files))]:
        facts["kv_cache_dtype"] = dict.fromkeys(halved, "float16")
    return facts


def _has_half_cache(file: Path) -> bool:
    inputs = onnx.load_model(file, format="protobuf", load_external_data=False).graph.input
    types = (x.type.tensor_type.elem_type for x in inputs if is_cache(x.name))
    return onnx.TensorProto.FLOAT16 in types


def _template(draft: Path) -> Any:
    """From a file of its own, which the chat pipeline of transformers.js does not read."""
    if (path := draft / "chat_template.jinja").is_file():
        with reading(path, "a chat template", ValueError):
            return path.read_text("utf-8")
    path = draft / "chat_template.json"
    return read_config(path).get("chat_template") if path.is_file() else None
