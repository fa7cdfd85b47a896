"""Several labels for each sample, and the F1 over all of them."""

import re
from collections.abc import Sequence

import numpy as np

from quantize_cli.data.formats.records import NEXT_ITEM
from quantize_cli.data.sample import Context, Metric
from quantize_cli.data.scoring import Scoring
from quantize_cli.data.selection import Pick
from quantize_cli.data.sources import Pool
from quantize_cli.errors import InputError
from quantize_cli.numerics.tensors import Array, Feed
from quantize_cli.tasks.decisions import class_names
from quantize_cli.tasks.labels.find import find_labels
from quantize_cli.tasks.labels.truth import items, reviewed
from quantize_cli.tasks.task import Task

_SEPARATORS = re.compile(rf"[,;|{NEXT_ITEM}]|(?<=\d) +(?=\d)")
_USELESS = 0.1


def label_set_scoring(pool: Pool, context: Context, task: Task[Array]) -> Scoring | None:
    """An item of the task holds each class's probabilities of no and of yes."""
    if (labels := find_labels(pool, context, may_be_empty=True)) is None:
        return None
    named = {name.casefold(): index for index, name in class_names(task.setup).items()}

    def classes(cell: str) -> set[int]:
        listed = {x.strip(" []'\"").casefold() for x in _SEPARATORS.split(cell)} - {""}
        if odd := [x for x in listed if not (x in named or x.isdecimal())]:
            raise InputError(
                f"{labels.origin}: the label {odd[0]!r} is no class of the model's. Use numbers "
                "from 0, or the names in config.json, with commas between them."
            )
        return {named[x] if x in named else int(x) for x in listed}

    truth = [list(map(classes, rows)) for rows in labels.by_sample]

    def metric(picks: Sequence[Pick]) -> Metric:
        wanted = [row for pick in picks for row in truth[pick.index]]

        def score(answers: Sequence[Feed]) -> float:
            found = [set(np.flatnonzero(x.argmax(axis=1))) for x in items(task, answers, picks)]
            right = sum(len(own & row) for own, row in zip(found, wanted, strict=True))
            return 2 * right / (sum(map(len, found)) + sum(map(len, wanted)) or 1)

        return reviewed(Metric("micro F1", score), "that the labels are the model's", _USELESS)

    return Scoring(metric)
