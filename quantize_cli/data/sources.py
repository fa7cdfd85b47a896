"""From what --data names to the reader for it."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from quantize_cli.data import objects
from quantize_cli.data.formats.user_code import REFERENCE, load_function
from quantize_cli.data.hidden_tokens import with_read_positions
from quantize_cli.data.preprocess.token_inputs import role_of
from quantize_cli.data.readers import Reader, all_readers, images, reader_for, text
from quantize_cli.data.sample import Context, DataSource, Sample, UnfedInputs
from quantize_cli.data.shaping.batches import fill_batches, side_by_side
from quantize_cli.data.shaping.conform import show_inputs
from quantize_cli.data.shaping.towers import paired, tower_inputs
from quantize_cli.data.unread import TEXT_SUFFIXES, folder_files, named_file
from quantize_cli.drivers.user_function import USERS_LOOP
from quantize_cli.errors import InputError
from quantize_cli.numerics.tensors import TensorSpec
from quantize_cli.recipe.files import stem_of
from quantize_cli.support.files import DEFAULT_FOLDER, list_files
from quantize_cli.support.lazy import chain

_COMPANION = re.compile(
    r"((.*[_-])?(readme|licen[cs]e|notice|copying|credits)|labels?|classes|sources|requirements"
    r"|vocab|merges)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Pool:
    """Everything that the data holds, before any choice among it."""

    origin: str
    samples: Sequence[Sample]
    folders: tuple[Path, ...] = ()
    files: tuple[Path, ...] = ()
    """Those that were named one by one."""
    synthetic: bool = False
    captions: Sequence[Sample] = ()
    """For two towers: each text by itself."""

    def holds(self, labels: Path | None) -> bool:
        """Whether any labels are in the data's own rows."""
        return labels is None or any(labels.samefile(file) for file in self.files)


def as_paths(source: DataSource | None) -> list[str] | None:
    """The paths that `source` names, or None if it is an object in memory."""
    if source is None:
        return []
    items = source if isinstance(source, list | tuple) else [source]
    paths = [os.fspath(item) for item in items if isinstance(item, str | os.PathLike)]
    return paths if len(paths) == len(items) else None


def open_source(source: DataSource, context: Context, label: str) -> Pool:
    paths = as_paths(source)
    if not paths:
        samples = _some(objects.read(source, context, label), label)
        return Pool("memory", _as_fed(samples, context))
    places = [Path(_split_input(path, context)[1]) for path in paths]
    samples, captions = _of_towers(places, context) or (_read_paths(paths, context), ())
    return Pool(
        ", ".join(paths) if len(paths) < 4 else f"{paths[0]} and {len(paths) - 1} more",
        _as_fed(samples, context),
        captions=captions,
        folders=tuple(filter(os.path.isdir, places)),
        files=tuple(filter(os.path.isfile, places)),
    )


def default_folders(models: Sequence[Path]) -> list[Path]:
    roots = [*(model.parent / DEFAULT_FOLDER for model in models), Path(DEFAULT_FOLDER)]
    return list(filter(os.path.isdir, roots))


def open_default(context: Context) -> Pool | None:
    """The model's own folder under calibration_data, or else the loose files there."""
    model = context.named or context.model_path
    roots = default_folders([model] if model else [])
    places = [(root / stem_of(model), True) for root in roots] if model else []
    for folder, nested in places + [(root, False) for root in roots]:
        files = list_files(folder, nested=nested) if os.path.isdir(folder) else []
        if files if context.loop is USERS_LOOP else _by_reader(files, context):
            found = _of_towers([folder], context) or (_read_folder(folder, files, context), ())
            return Pool(str(folder), _as_fed(found[0], context), (folder,), captions=found[1])
    return None


def _as_fed(samples: Sequence[Sample], context: Context) -> Sequence[Sample]:
    return with_read_positions(fill_batches(samples, context), context)


def _of_towers(
    places: Sequence[Path], context: Context
) -> tuple[Sequence[Sample], Sequence[Sample]] | None:
    """The samples and the texts. None unless the data is files of pictures and of texts."""
    if not (context.has_towers and all(map(os.path.exists, places))):
        return None
    sides = [replace(context, inputs=inputs) for inputs in tower_inputs(context.inputs)]

    def files_of(kind: str, some: Sequence[Path]) -> list[Path]:
        own = sides[kind == "text"]
        listed = [x for place in some for x in ([place] if place.is_file() else list_files(place))]
        readers = {x: reader_for(x.suffix, own) for x in listed}
        usable = (x for x, reader in readers.items() if reader and reader.kind == kind)
        return [x for x in usable if x in places or not _is_companion(x, readers[x], own)]

    if not all(files_of("image", [place]) or files_of("text", [place]) for place in places):
        return None
    pictures = files_of("image", places)
    # Among pictures, a table is more often about them than a list of captions.
    texts = files_of("text", [x for x in places if not files_of("image", [x])])
    context.captions[:] = texts = texts or list(context.captions) or files_of("text", places)
    if not (pictures and texts):
        lacking = "texts" if pictures else "pictures"
        raise InputError(
            f"{places[0]}: the model has two towers, so it needs {lacking} too. "
            "Give the option twice, as in --data photos/ --data captions.txt."
        )
    context.files.update(pictures, texts)
    captions = _some(text.read(texts, sides[1]), texts[0])
    context.notes.append(
        f"{places[0]}: {len(pictures):,} pictures go with {len(captions):,} texts."
    )
    return paired(images.read(pictures, sides[0]), captions, sides[1]), captions


def _some(samples: Sequence[Sample], where: object) -> Sequence[Sample]:
    if not samples:
        raise InputError(
            f"{where}: holds no samples. Give at least one; a hundred or more is best."
        )
    return samples


def _read_paths(paths: Sequence[str], context: Context) -> Sequence[Sample]:
    by_input: dict[str | None, list[str]] = defaultdict(list)
    for given in paths:
        name, path = _split_input(given, context)
        by_input[name].append(path)
    fed = {name: _fed_with(name, by_input, context) for name in by_input if name is not None}
    rest = tuple(spec for spec in context.inputs if not any(spec in x for x in fed.values()))
    if rest and None not in by_input:
        message = f"No data for {show_inputs(rest)}. Add --data {rest[0].name}=PATH."
        raise UnfedInputs(message, (spec.name for spec in rest))
    if not rest and None in by_input:
        raise InputError(
            f"{by_input[None][0]}: every input already has its own data. "
            "Write this one as INPUT=PATH too, or leave it out."
        )
    columns = {}
    for name, group in by_input.items():
        own = replace(context, inputs=rest if name is None else fed[name])
        columns[name or group[0]] = chain([_some(_read_path(p, own), p) for p in group])
    return side_by_side(columns)


def _fed_with(
    name: str, by_input: Mapping[str | None, Sequence[str]], context: Context
) -> tuple[TensorSpec, ...]:
    """The input, and with texts also the masks, types and positions that have no data."""
    roles = {spec.name: role_of(spec) for spec in context.inputs}
    is_text = roles[name] == "ids" and Path(by_input[name][0]).suffix.lower() in TEXT_SUFFIXES
    is_text = is_text and list(roles.values()).count("ids") == 1
    return tuple(
        spec
        for spec in context.inputs
        if spec.name == name or (is_text and roles[spec.name] and spec.name not in by_input)
    )


def _split_input(given: str, context: Context) -> tuple[str | None, str]:
    if "=" not in given or os.path.exists(given):
        return None, given
    for spec in context.inputs:
        if given.startswith(f"{spec.name}="):
            return spec.name, os.path.expanduser(given.removeprefix(f"{spec.name}="))
    if REFERENCE.fullmatch(given):
        return None, given
    raise InputError(
        f"{given}: is not a file, and the model has no input {given.partition('=')[0]}. "
        f"For INPUT=PATH use one of: {show_inputs(context.inputs)}."
    )


def _read_path(given: str, context: Context) -> Sequence[Sample]:
    path = Path(given)
    if REFERENCE.fullmatch(given) or path.suffix == ".py":
        return objects.read(load_function(given), context, given)
    if not given or not os.path.exists(path):
        raise InputError(f"{given or repr(given)}: no such file or folder. Check the path.")
    if path.is_dir():
        return _read_folder(path, list_files(path), context)
    context.files.add(path)
    if context.loop is USERS_LOOP and path.is_file():
        return named_file(path, context)
    reader = reader_for(path.suffix, context, is_named=True)
    if reader is None or not path.is_file():
        raise InputError(f"{path}: is not a kind of file that can be read. {_what_is_read()}")
    return reader.read([path], context)


def _by_reader(files: Sequence[Path], context: Context) -> dict[Reader, list[Path]]:
    reader_of = {suffix: reader_for(suffix, context) for suffix in {path.suffix for path in files}}
    found: dict[Reader | None, list[Path]] = defaultdict(list)
    for path in files:
        if not _is_companion(path, reader_of[path.suffix], context):
            found[reader_of[path.suffix]].append(path)
    return {r: found[r] for r in all_readers() if r in found and r.suits(context)}


def _is_companion(path: Path, reader: Reader | None, context: Context) -> bool:
    """Whether this file is about the samples, and not one of them."""
    labels = context.options.labels
    if reader is None or reader.kind in ("image", "audio"):
        return False
    is_labels = labels and path.name == labels.name and path.resolve() == labels.resolve()
    return bool(is_labels or _COMPANION.fullmatch(path.stem))


def _read_folder(folder: Path, files: Sequence[Path], context: Context) -> Sequence[Sample]:
    if context.loop is USERS_LOOP:
        return folder_files(folder, files, context)
    found = _by_reader(files, context)
    if not found:
        raise InputError(f"{folder}: holds no samples. {_what_is_read()}")
    reader = max(found, key=lambda reader: len(found[reader]))
    used = set(found[reader])
    context.files.update(used)
    if others := [path for path in files if path not in used]:
        context.notes.append(
            f"{folder}: read its {reader.kind} files and passed over {len(others)} other "
            f"file{'s' * (len(others) > 1)}, such as {others[0].name}."
        )
    return _some(reader.read(found[reader], context), folder)


def _what_is_read() -> str:
    each = (f"{r.kind} ({', '.join(r.suffixes[:4])})" for r in all_readers())
    kinds = "; ".join(dict.fromkeys(each))
    return f"Give files of one of these kinds, or FILE.py:function: {kinds}."
