"""Which score a run gets: the user's function, the task's own, or top-1."""

import importlib
import pkgutil
from typing import Any

from quantize_cli.data.sample import Context
from quantize_cli.data.scoring import tasks
from quantize_cli.data.scoring.metrics import choose_metric
from quantize_cli.data.scoring.truth import Scoring
from quantize_cli.data.sources import Pool
from quantize_cli.errors import InputError
from quantize_cli.tasks.task import Task

_WITH_OWN_LABELS = {module.name for module in pkgutil.iter_modules(tasks.__path__)}


def choose_scoring(pool: Pool, context: Context, task: Task[Any] | None) -> Scoring | None:
    labels = context.options.labels
    if labels is not None and not labels.exists():
        raise InputError(f"--labels {labels}: no such file or folder. Check the path.")
    if task is None or task.name not in _WITH_OWN_LABELS or context.options.metric is not None:
        metric_for = choose_metric(pool, context)
        return Scoring(metric_for) if metric_for else None
    module = importlib.import_module(f"{tasks.__name__}.{task.name}")
    scoring: Scoring | None = module.scoring(pool, context, task)
    return scoring


def scoring_from_samples(pool: Pool, context: Context, task: Task[Any] | None) -> Scoring | None:
    """A score that needs no labels, such as perplexity."""
    if task is None or task.name not in _WITH_OWN_LABELS or pool.synthetic:
        return None
    scoring = choose_scoring(pool, context, task)
    return None if scoring is None or scoring.labelled else scoring
