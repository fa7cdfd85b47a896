"""Every file that a run may read, so that nothing that it writes can replace one."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from quantize_cli.data.readers import all_readers
from quantize_cli.data.sample import companion_folders
from quantize_cli.data.sources import default_folders
from quantize_cli.graph.load import external_files
from quantize_cli.recipe.files import Use, files_read, refuse_overlap
from quantize_cli.support.files import list_files

_COMPANIONS = (
    "config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "1_Pooling/config.json",
    "modules.json",
    "vocab.json",
    "tokens.txt",
)
_REPORTS = (".html", ".stats")
"""What an earlier run may have left in a model's folder, and no loader reads."""


def refuse_overwriting(
    written: Sequence[Use], models: Sequence[Path], settings: Mapping[str, object], *others: Use
) -> None:
    named = [*(Use(model, "an input model") for model in models), *files_read(settings), *others]
    refuse_overlap(written, named)
    # What is read unnamed takes time to find, and only a file that exists can be lost.
    if existing := [use for use in written if os.path.isfile(use.path)]:
        folders = [use.path for use in named if os.path.isdir(use.path) and use.path not in models]
        refuse_overlap(existing, _beside_models(models, folders))
        if any(use.path.suffix.lower() in r.suffixes for use in existing for r in all_readers()):
            defaults = () if settings.get("data") is not None else default_folders(models)
            samples = (path for folder in (*folders, *defaults) for path in list_files(folder))
            refuse_overlap(existing, (Use(path, "among the samples") for path in samples))


def _beside_models(models: Sequence[Path], folders: Sequence[Path]) -> Iterator[Use]:
    for model in filter(os.path.isdir, models):
        yield from (
            Use(x, f"a file of {model}") for x in list_files(model) if x.suffix not in _REPORTS
        )
    for model in models:
        yield from (Use(path, f"the weights of {model}") for path in external_files(model))
    for folder in (*folders, *(place for model in models for place in companion_folders(model))):
        yield from (Use(folder / name, "a part of the model's settings") for name in _COMPANIONS)
