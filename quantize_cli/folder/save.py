"""Writes the output folder: first out of sight, to be tried, and then into place as a whole."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from quantize_cli.errors import InputError
from quantize_cli.folder.manifest import write_manifest, written_files
from quantize_cli.folder.source import FolderSource, Part
from quantize_cli.graph.parts import parts_of
from quantize_cli.graph.save import write_checked
from quantize_cli.support import atomic
from quantize_cli.support.scratch import ScratchFile


@dataclass(frozen=True)
class StagedFolder:
    path: Path
    sizes: dict[str, int]
    """Of each part, external data included."""
    _output: Path | None

    @property
    def size(self) -> int:
        return sum(self.sizes.values())

    def commit(self) -> None:
        if self._output is None:
            return
        output, earlier = self._output, self.path.with_name("earlier")
        _refuse_foreign(output)  # Again, since the run may have been long.
        with atomic.explaining(output):
            try:
                if output.exists():
                    _keep_users_files(output, self.path)
                    output.rename(earlier)
                self.path.rename(output)
            finally:
                if earlier.exists() and not output.exists():
                    earlier.rename(output)


def check_output_folder(output: Path, source: Path) -> None:
    """Refuse now a folder that could not be written later."""
    real, origin = Path(os.path.realpath(output)), source.resolve()
    if real.is_relative_to(origin) or origin.is_relative_to(real):
        relation = "is in" if real.is_relative_to(origin) else "holds"
        relation = "is" if real == origin else relation
        raise InputError(
            f"{output}: {relation} the model's own folder, {source}. Choose a folder beside it."
        )
    if output.suffix.lower() == ".onnx":
        raise InputError(f"{output}: names a file, but a folder's output is a folder.")
    _refuse_foreign(output)
    if not real.parent.is_dir():
        raise InputError(
            f"{output}: there is no folder {output.parent}. Create it, or choose another path."
        )
    with atomic.staging_folder(real):
        pass


@contextlib.contextmanager
def staged_folder(
    model: ir.Model, source: FolderSource, output: Path | None
) -> Iterator[StagedFolder]:
    """Write and check every file. Unless it is committed, nothing outlasts the block."""
    output = output and Path(os.path.realpath(output))
    destination = output or ScratchFile(".onnx").path
    with atomic.staging_folder(destination) as hidden:
        folder = hidden / "folder"
        with atomic.explaining(destination):
            models = zip(source.parts.items(), parts_of(model).values(), strict=True)
            sizes = {stem: _write_part(x, part, folder) for (stem, part), x in models}
            copy_companions(source, folder)
            write_manifest(folder, list(files_in(folder)))
        yield StagedFolder(folder, sizes, output)


def copy_companions(source: FolderSource, folder: Path) -> None:
    for file in source.companions:
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        with (source.path / file).open("rb") as old, atomic.durable(folder / file) as new:
            shutil.copyfileobj(old, new)


def _write_part(model: ir.Model, part: Part, folder: Path) -> int:
    """A lone data file keeps its name, by which loaders and download scripts ask for it."""
    path = folder / part.file
    path.parent.mkdir(parents=True, exist_ok=True)
    data_name = Path(part.data_files[0]).name if len(part.data_files) == 1 else None
    data = write_checked(model, path, data_name)
    return sum(file.stat().st_size for file in (path, data) if file)


def _refuse_foreign(output: Path) -> None:
    with atomic.explaining(output):
        if output.exists() and not output.is_dir():
            raise InputError(f"{output}: is a file, but a folder's output is a folder.")
        if output.exists() and os.listdir(output) and written_files(output) is None:
            raise InputError(
                f"{output}: is a folder that quantize did not write, so it is not replaced. "
                "Choose another with --output, or remove it."
            )


def _keep_users_files(output: Path, fresh: Path) -> None:
    """What was added to an earlier output, such as a report, goes into the new one."""
    ours = written_files(output) or frozenset()
    for file in files_in(output):
        if file not in ours and not (fresh / file).exists():
            (fresh / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(output / file, fresh / file, follow_symlinks=False)


def files_in(folder: Path) -> Iterator[Path]:
    return (x.relative_to(folder) for x in folder.rglob("*") if x.is_symlink() or not x.is_dir())
