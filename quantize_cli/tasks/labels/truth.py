"""What the labels of every task have in common."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from quantize_cli.data.preprocess.geometry import Landing
from quantize_cli.data.sample import Context, Metric, Sample
from quantize_cli.data.selection import Pick
from quantize_cli.data.sources import Pool
from quantize_cli.errors import InputError
from quantize_cli.numerics.tensors import Feed
from quantize_cli.support.files import list_files
from quantize_cli.tasks.drawing import frame_of
from quantize_cli.tasks.labels.find import comparable, members_of
from quantize_cli.tasks.task import Task

Entry = TypeVar("Entry")


def members(picks: Sequence[Pick]) -> list[Sample]:
    return [member for pick in picks for member in pick.sample.parts or [pick.sample]]


def items(task: Task[Entry], answers: Sequence[Feed], picks: Sequence[Pick]) -> Iterator[Entry]:
    """What the task reads for each of `members`. A last batch may be filled with repeats."""
    for answer, pick in zip(answers, picks, strict=True):
        yield from task.read(answer, pick.sample.read())[: len(pick.sample.parts) or 1]


def own_labels(pool: Pool, context: Context, columns: Sequence[str], expected: str) -> bool:
    """Whether the texts come with labels. This task takes none from another file."""
    path, first = context.options.labels, next(members_of(pool))
    found = bool(first.texts) and first.cell(columns) is not None
    if path is not None and not (found and pool.holds(path)):
        raise InputError(
            f"--labels {path}: this task's labels lie in the evaluation data itself. Give "
            f"--eval-data {expected}, and leave out --labels."
        )
    return found


def reviewed(metric: Metric, suspects: str, useless: float) -> Metric:
    """With a doubt, if the float model itself scores under `useless`."""
    return best_reading({"": metric}, suspects, useless)


def best_reading(metrics: Mapping[str, Metric], suspects: str, useless: float) -> Metric:
    """Of the ways to read the labels' classes, the one that fits the float model's answers."""
    first = next(iter(metrics))

    def review(answers: Sequence[Feed]) -> Metric:
        scores = {how: metric.score(answers) for how, metric in metrics.items()}
        best = metrics[how := max(scores, key=scores.__getitem__)]
        if not scores[how] >= useless:
            doubt = f"the float model's own {best.name} is only {scores[how]:.3f}."
            return replace(best, doubt=f"{doubt} Check {suspects}.")
        note = f"The labels' classes were read {how}, which fits the float model's answers."
        return best if how == first else replace(best, note=note)

    return replace(metrics[first], review=review)


def by_file(
    entries: Sequence[tuple[str, Entry]], pool: Pool, labels: Path, expected: str
) -> dict[Path | None, Entry]:
    """For each sample's file, the entry of that name with any suffix. Refuses if none has one."""
    by_stem: dict[str, list[tuple[Sequence[str], Entry]]] = defaultdict(list)
    for name, entry in entries:
        by_stem[comparable(name).stem].append((comparable(name).parts[-2::-1], entry))
    found: dict[Path | None, Entry] = {}
    for file in {member.file for member in members_of(pool) if member.file}:
        own = comparable(str(file.absolute()))
        if rivals := by_stem.get(own.stem):
            shared = [len(set(folders) & set(own.parts)) for folders, _ in rivals]
            if shared.count(max(shared)) > 1:
                raise InputError(f"--labels {labels}: has several entries for {file}. Keep one.")
            found[file] = rivals[shared.index(max(shared))][1]
    if not found:
        such = f", such as {entries[0][0]}," if entries else ""
        raise InputError(
            f"--labels {labels}: none of its {len(entries)} entries{such} is for an evaluation "
            f"sample, such as {pool.samples[0].where}. Expected {expected}."
        )
    return found


def landing_of(sample: Sample, picture: tuple[int, int] | None = None) -> Landing:
    """An array is taken to be the whole picture, stretched."""
    if sample.landing is not None:
        return sample.landing()
    frame = frame_of(sample.read())
    if frame is None:
        raise InputError(f"{sample.where}: is not a picture, so the labels cannot be laid on it.")
    return Landing(picture or frame, frame, frame)


def files_in(folder: Path, suffixes: Sequence[str], expected: str) -> list[tuple[str, Path]]:
    if not folder.is_dir():
        raise InputError(f"--labels {folder}: is not a folder. Expected {expected}.")
    files = (path for path in list_files(folder) if path.suffix.lower() in suffixes)
    return [(str(path.relative_to(folder)), path) for path in files]


def every_file(
    folder: Path, suffixes: Sequence[str], pool: Pool, expected: str
) -> dict[Path | None, Path]:
    """A file in the folder for each sample's file."""
    found = by_file(files_in(folder, suffixes, expected), pool, folder, expected)
    if lone := next((x for x in members_of(pool) if x.file not in found), None):
        raise InputError(f"--labels {folder}: has no file for {lone.where}. Add one, or remove it.")
    return found
