"""Writes the output folder: first out of sight, to be tried, and then into place."""

import contextlib
import os
import shutil
import stat
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from quantize_cli.errors import InputError
from quantize_cli.folder.loader_configs import REWRITTEN, describe
from quantize_cli.folder.manifest import alias_of, earlier_samples, written_files
from quantize_cli.folder.source import FolderSource, Part
from quantize_cli.folder.update import Earlier, Update
from quantize_cli.graph.parts import parts_of
from quantize_cli.graph.save import DataFiles, write_checked
from quantize_cli.support import atomic
from quantize_cli.support.files import hash_file, read_config
from quantize_cli.support.scratch import ScratchFile

Placing = Callable[[Path], Path]
"""From a file of the source folder to the path of its result in the output."""


@dataclass(frozen=True)
class StagedFolder:
    """The models alone, in the source's layout, which is the one that the driver runs."""

    path: Path
    sizes: dict[str, int]
    """Of each part, external data included."""
    commit: Callable[[], None]
    """Adds them to the draft of the output."""

    @property
    def size(self) -> int:
        return sum(self.sizes.values())


@dataclass(frozen=True)
class OutputFolder:
    source: FolderSource
    draft: Path
    output: Path
    is_current: Callable[[Path], bool]
    for_web: bool

    def refuse_losses(self, placings: Collection[Placing]) -> None:
        """Before any work, as far as it is known what will be written."""
        for file in set(REWRITTEN).intersection(self.source.companions):
            read_config(self.source.path / file)
        update = Update(Earlier.at(self.output, self.is_current))
        for part in self.source.parts.values():
            for place in placings:
                update.write(place(part.file), None)
        for file in self._companions() if self.output.exists() else ():
            if file not in REWRITTEN:
                update.write(file, hash_file(self.source.path / file))
        update.clear()

    @contextlib.contextmanager
    def staged(self, model: ir.Model, place: Placing) -> Iterator[StagedFolder]:
        folder, moves, sizes = self.draft.with_name("models"), dict[Path, Path](), {}
        try:
            with atomic.explaining(self.output):
                for (stem, part), one in zip(
                    self.source.parts.items(), parts_of(model).values(), strict=True
                ):
                    path, target = folder / part.file, self.draft / place(part.file)
                    path.parent.mkdir(parents=True, exist_ok=True)
                    data = write_checked(one, path, self._data_files(part, target.name))
                    moves |= {path: target, **{x: target.with_name(x.name) for x in data}}
                    sizes[stem] = sum(file.stat().st_size for file in (path, *data))
                    for file in (path, *data):
                        _pass_on_permissions(self.source.path / part.file, file)
            yield StagedFolder(folder, sizes, lambda: self._add(moves))
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def commit(self) -> list[str]:
        """Returns notes on what became of earlier files."""
        _refuse_foreign(self.output)  # Again, since the run may have been long.
        earlier = Earlier.at(self.output, self.is_current)
        with atomic.explaining(self.output):
            self._copy_companions()
            files = [x.relative_to(self.draft) for x in self.draft.rglob("*") if x.is_file()]
            models = {x: self.output / x for x in earlier.staying(files)}
            for_web = self.for_web or bool(models)  # Those that stay are variants.
            models |= {x: self.draft / x for x in files if x.suffix == ".onnx"}
            describe(self.draft, self.source, models, for_web)
            update = Update(earlier)
            for file in files:
                update.write(file, hash_file(self.draft / file))
            update.clear()
            return update.apply(self.draft, self._samples())

    def _samples(self) -> set[str]:
        return earlier_samples(self.output).union(map(alias_of, self.source.samples))

    def _companions(self) -> list[Path]:
        samples = self._samples()
        return [file for file in self.source.companions if alias_of(file) not in samples]

    def _data_files(self, part: Part, name: str) -> DataFiles:
        """A lone data file keeps its name, by which loaders and download scripts ask for it."""
        parts = self.source.parts.values()
        readers = Counter(Path(file).name for one in parts for file in one.data_files)
        own = [Path(file).name for file in part.data_files]
        if not self.for_web and len(own) == 1 and readers[own[0]] == 1:
            return DataFiles(own[0], always=True)
        return DataFiles(f"{name}_data", in_chunks=True)

    def _add(self, moves: dict[Path, Path]) -> None:
        with atomic.explaining(self.output):
            for path, target in moves.items():
                target.parent.mkdir(parents=True, exist_ok=True)
                path.rename(target)

    def _copy_companions(self) -> None:
        for file in self._companions():
            path, copy = self.source.path / file, self.draft / file
            if not copy.exists():
                copy.parent.mkdir(parents=True, exist_ok=True)
                with path.open("rb") as old, atomic.durable(copy) as new:
                    shutil.copyfileobj(old, new)
                _pass_on_permissions(path, copy)


@contextlib.contextmanager
def output_folder(
    source: FolderSource, output: Path | None, is_current: Callable[[Path], bool], for_web: bool
) -> Iterator[OutputFolder]:
    """Unless it is committed, nothing outlasts the block."""
    destination = Path(os.path.realpath(output or ScratchFile(".onnx").path))
    with atomic.staging_folder(destination) as hidden:
        (hidden / "folder").mkdir()
        yield OutputFolder(source, hidden / "folder", destination, is_current, for_web)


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


def _pass_on_permissions(source: Path, file: Path) -> None:
    with contextlib.suppress(OSError):  # not every file system has permissions
        file.chmod(source.stat().st_mode & 0o777 | stat.S_IWUSR)


def _refuse_foreign(output: Path) -> None:
    with atomic.explaining(output):
        if output.exists() and not output.is_dir():
            raise InputError(f"{output}: is a file, but a folder's output is a folder.")
        is_used = output.exists() and any(name[0] != "." for name in os.listdir(output))
        if is_used and written_files(output) is None:
            raise InputError(
                f"{output}: is a folder that quantize did not write, so it is not replaced. "
                "Choose another with --output, or remove it."
            )
