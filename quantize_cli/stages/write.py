"""Where a run's results go: a folder, or files side by side. Nothing of the user's is replaced."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import onnx_ir as ir

from quantize_cli.emit.provenance import is_made_from, is_own_output
from quantize_cli.errors import InputError
from quantize_cli.folder.save import OutputFolder, StagedFolder, output_folder
from quantize_cli.folder.source import FolderSource
from quantize_cli.graph.load import Source
from quantize_cli.graph.save import Staged, staged
from quantize_cli.recipe.variants import VARIANTS, place_of
from quantize_cli.result import Result
from quantize_cli.support import atomic
from quantize_cli.support.ownership import make_way, ownership_of, refuse_theirs

_REMEDY = "Move it away, or choose another place with --output or --output-dir."


@dataclass(frozen=True)
class FolderDestination:
    folder: OutputFolder
    output: Path | None
    moves_for_web: bool

    def staged(
        self, model: ir.Model, variant: str | None
    ) -> contextlib.AbstractContextManager[StagedFolder]:
        return self.folder.staged(model, partial(self.place, variant=variant))

    def place(self, file: Path, variant: str | None) -> Path:
        return place_of(file, variant) if variant or self.moves_for_web else file

    def named(self, result: Result, variant: str | None) -> Result:
        parts = (
            replace(x, file=self.place(Path(x.file), variant).as_posix()) for x in result.parts
        )
        return replace(result, output=str(self.output) if self.output else None, parts=tuple(parts))

    def keep(self, file: Staged | StagedFolder, variant: str | None) -> None:
        file.commit()

    def finish(self) -> Sequence[str]:
        return self.folder.commit() if self.output else ()


@dataclass(frozen=True)
class FileDestination:
    source: Source
    output: Path | None
    """With variants, the name that theirs are made from."""
    is_named: bool
    """Whether the user named this very file, and so gave it up."""
    notes: list[str] = field(default_factory=list)

    def path(self, variant: str | None) -> Path | None:
        return VARIANTS[variant].path_of(self.output) if variant and self.output else self.output

    def staged(
        self, model: ir.Model, variant: str | None
    ) -> contextlib.AbstractContextManager[Staged]:
        return staged(model, self.path(variant))

    def named(self, result: Result, variant: str | None) -> Result:
        return replace(result, output=str(self.path(variant)) if self.output else None)

    def in_the_way(self, variant: str | None) -> list[Path]:
        """The file itself, and the variants beside it that are of another float model."""
        path = self.path(variant)
        if path is None or (self.is_named and not variant):
            return []
        others = filter(None, map(self.path, VARIANTS.keys() - {variant} if variant else ()))
        stale = (x for x in others if is_own_output(x) and not is_made_from(self.source, x))
        return [path, *sorted(stale)]

    def keep(self, file: Staged | StagedFolder, variant: str | None) -> None:
        paths = self.in_the_way(variant)
        self.notes.extend(filter(None, [make_way(path, _REMEDY) for path in paths]))
        for stale in paths[1:]:
            with atomic.explaining(stale):
                stale.unlink()
            self.notes.append(f"Removed, as out of date: {stale.name}.")
        file.commit()

    def finish(self) -> Sequence[str]:
        return self.notes


Destination = FolderDestination | FileDestination


@contextlib.contextmanager
def destination_for(
    source: Source,
    output: Path | None,
    variants: Sequence[str | None],
    is_named: bool,
    for_web: bool,
) -> Iterator[Destination]:
    """Raises InputError, before any work, if a file that would be replaced is the user's."""
    if not isinstance(source, FolderSource):
        files = FileDestination(source, output, is_named)
        for path in dict.fromkeys(x for variant in variants for x in files.in_the_way(variant)):
            refuse_theirs(path, ownership_of(path), _REMEDY)
        yield files
        return
    names = {part.file.name for part in source.parts.values()}
    if (for_web or any(variants)) and len(names) < len(source.parts):
        raise InputError(
            f"{source.label}: two of its files have one name, and transformers.js wants them all "
            "in onnx/. Leave out --target web and --variants, or use an export in its layout."
        )
    is_current = partial(is_made_from, source)
    with output_folder(source, output, is_current, for_web or any(variants)) as folder:
        destination = FolderDestination(folder, output, for_web)
        folder.refuse_losses([partial(destination.place, variant=name) for name in variants])
        yield destination
