"""What an output was made from, kept in its metadata.

The record holds no path and no time, so that the same run gives the same bytes anywhere.
"""

import dataclasses
import hashlib
import inspect
import json
from collections.abc import Callable
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from quantize_cli.data.sample import Samples
from quantize_cli.folder.manifest import written_files
from quantize_cli.folder.source import FolderSource
from quantize_cli.graph.load import Source
from quantize_cli.prune.cuts import Pruned
from quantize_cli.recipe.options import Options
from quantize_cli.recipe.resolve import default_form
from quantize_cli.support.files import reading
from quantize_cli.version import __version__

_VERSION_KEY = "quantize.version"
_SOURCE_KEY = "quantize.source_sha256"
_MODELS_KEY = "quantize.models_sha256"
CHOICES_KEY = "quantize.choices_sha256"

# Any other option is recorded, so a new one is safe by default. The gates are absent from
# this list because they steer the search.
_WITHOUT_EFFECT = frozenset({"batch_size", "threads", "stats", "strict", "revision"})


def is_own_output(path: Path) -> bool:
    """Whether any version of this tool wrote the file or folder. False if it cannot be read."""
    if not path.is_file():
        return written_files(path) is not None
    return _VERSION_KEY in record_in(path)


def is_made_from(source: Source, file: Path) -> bool:
    """Whether it is a result of this float model, whatever else in its folder has changed."""
    record = record_in(file)
    is_same = isinstance(source, FolderSource) and record.get(_MODELS_KEY) == source.models_sha256
    return is_same or record.get(_SOURCE_KEY) == source.sha256


def record_in(file: Path) -> dict[str, str]:
    """Empty if the file cannot be read."""
    try:
        model = onnx.load_model(file, format="protobuf", load_external_data=False)
    except (OSError, DecodeError):
        return {}
    return {entry.key: entry.value for entry in model.metadata_props}


def record_of(options: Options, source: Source, samples: Samples, provider: str) -> dict[str, str]:
    """The entries that join the output's metadata. Equal records mean equal models."""
    recorded = {**_effective_options(options), "provider": provider}
    data = samples.fingerprint
    if options.max_drop is not None:  # The search then reads evaluation data too.
        data = hashlib.sha256("".join((data, *samples.check_ids)).encode()).hexdigest()
    return {
        _VERSION_KEY: __version__,
        "quantize.options": json.dumps(recorded, sort_keys=True, separators=(",", ":")),
        _SOURCE_KEY: source.sha256,
        "quantize.data_sha256": data,
    } | ({_MODELS_KEY: source.models_sha256} if isinstance(source, FolderSource) else {})


def kept_by(pruned: Pruned | None) -> dict[str, str]:
    """Entries that say what each layer kept, since the file no longer shows what it had."""
    widths = {x.layer: str(x) for x in (pruned.widths if pruned else ())}
    shares = pruned.tokens.items() if pruned else ()
    tokens = {f"attention {number}": f"{100 * x:g}% of the tokens" for number, x in shares}
    return {f"quantize.kept by {name}": text for name, text in (widths | tokens).items()}


def _effective_options(options: Options) -> dict[str, object]:
    defaults = Options()
    recorded: dict[str, object] = {}
    for field in dataclasses.fields(Options):
        value = getattr(options, field.name)
        unset = not value and value == getattr(defaults, field.name)
        if not unset and field.name not in _WITHOUT_EFFECT:
            recorded[field.name] = _content_hash(value) if isinstance(value, Path) else value
    if options.form == default_form(options):
        del recorded["form"]
    if options.task == defaults.task:
        del recorded["task"]
    if options.preprocess is not None and options.preprocess != "imagenet":
        recorded["preprocess"] = _content_hash(Path(options.preprocess))
    if len(options.stats) > 1:  # One file is only a cache; several stand in for the data.
        recorded["stats"] = [_content_hash(path) for path in options.stats]
    for name in ("metric", "decode", "driver"):
        if (function := getattr(options, name)) is not None:
            recorded[name] = _function_identity(function)
    return {name.replace("_", "-"): value for name, value in recorded.items()}


def _function_identity(metric: str | Callable[..., object]) -> str:
    if isinstance(metric, str):
        file, _, function = metric.rpartition(":")
        return f"{_content_hash(Path(file))}:{function}" if file else function
    name = getattr(metric, "__qualname__", type(metric).__qualname__)
    try:
        source = inspect.getsource(metric)
    except (OSError, TypeError):  # Typed at a prompt, or not a Python function.
        return name
    return f"sha256:{hashlib.sha256(source.encode()).hexdigest()}:{name}"


def _content_hash(path: Path) -> str:
    digest = hashlib.sha256()
    with reading(path, "a file"):
        for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
            if not file.is_dir():
                digest.update(file.read_bytes())
    return f"sha256:{digest.hexdigest()}"
