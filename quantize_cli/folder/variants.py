"""One folder with several variants of a model, where transformers.js looks for them."""

import contextlib
import json
import os
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir

from quantize_cli.folder.manifest import write_manifest
from quantize_cli.folder.save import StagedFolder, copy_companions, files_in, staged_folder
from quantize_cli.folder.source import FolderSource
from quantize_cli.support import atomic
from quantize_cli.support.files import read_config

PLACE = Path("onnx")
_LOADER = "transformers.js_config"
_ABOUT_OTHER_FILES = ("use_external_data_format", "kv_cache_dtype")
"""Our variants hold their weights inside, and keep the float model's inputs."""


@dataclass(frozen=True)
class VariantFolder:
    source: FolderSource
    output: Path
    draft: Path

    def staged(self, model: ir.Model) -> contextlib.AbstractContextManager[StagedFolder]:
        """In the source's layout, which is the one that the driver runs."""
        parts = {stem: replace(x, data_files=()) for stem, x in self.source.parts.items()}
        return staged_folder(model, replace(self.source, parts=parts, companions=()), None)

    def add(self, staged: StagedFolder, renamed: Callable[[Path], Path]) -> None:
        with atomic.explaining(self.output):
            for file in staged.path.rglob("*.onnx*"):
                name = renamed(file).name if file.suffix == ".onnx" else file.name
                shutil.move(file, self.draft / PLACE / name)

    def commit(self, is_current: Callable[[Path], bool]) -> None:
        """Earlier variants stay unless they are replaced, if `is_current` says so."""
        with atomic.explaining(self.output):
            for file in (self.output / PLACE).glob("*.onnx*"):
                is_wanted = file.suffix != ".onnx" or is_current(file)
                if is_wanted and not (self.draft / PLACE / file.name).exists():
                    shutil.copy2(file, self.draft / PLACE)
            copy_companions(self.source, self.draft)
            _forget_other_files(self.draft / "config.json")
            write_manifest(self.draft, list(files_in(self.draft)))
        StagedFolder(self.draft, {}, self.output).commit()


@contextlib.contextmanager
def variant_folder(source: FolderSource, output: Path) -> Iterator[VariantFolder]:
    output = Path(os.path.realpath(output))
    with atomic.staging_folder(output) as hidden:
        (hidden / "folder" / PLACE).mkdir(parents=True)
        yield VariantFolder(source, output, hidden / "folder")


def _forget_other_files(path: Path) -> None:
    config = read_config(path) if path.is_file() else {}
    loader = config.get(_LOADER)
    if isinstance(loader, dict) and loader.keys() & _ABOUT_OTHER_FILES:
        config[_LOADER] = {key: x for key, x in loader.items() if key not in _ABOUT_OTHER_FILES}
        path.write_text(json.dumps(config, indent=2) + "\n", "ascii")
