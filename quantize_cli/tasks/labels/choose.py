"""Which score a run gets: the user's function, the task's own, or top-1."""

from typing import Any

from quantize_cli.data.sample import Context
from quantize_cli.data.scoring import Scoring
from quantize_cli.data.sources import Pool
from quantize_cli.errors import InputError
from quantize_cli.tasks.labels.metrics import class_scoring, user_scoring
from quantize_cli.tasks.task import Task


def choose_scoring(
    task: Task[Any] | None, pool: Pool, context: Context, *, evaluates: bool
) -> Scoring | None:
    if not evaluates and (task is None or task.needs_labels):
        return None  # A score would leave notes on labels that nobody asked to have scored.
    labels, metric = context.options.labels, context.options.metric
    if labels is not None and not labels.exists():
        raise InputError(f"--labels {labels}: no such file or folder. Check the path.")
    if metric is not None:
        return user_scoring(metric, pool, context)
    return class_scoring(pool, context) if task is None else task.scoring(pool, context)
