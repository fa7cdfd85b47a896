"""Labels that are text, and the error rate against them."""

from collections.abc import Callable, Sequence
from typing import Any

from rapidfuzz.distance import Levenshtein

from quantize_cli.data.sample import Context, Metric
from quantize_cli.data.scoring import Scoring
from quantize_cli.data.selection import Pick
from quantize_cli.data.sources import Pool
from quantize_cli.errors import InputError
from quantize_cli.numerics.tensors import Feed
from quantize_cli.tasks.labels.find import find_labels
from quantize_cli.tasks.labels.truth import items
from quantize_cli.tasks.task import Task

_COLUMNS = ("text", "transcript", "transcription", "sentence", "words", "label", "target")
_USELESS = 0.5  # A model that knows its task gets far less wrong.


def error_rate_scoring(
    pool: Pool, context: Context, task: Task[Any], unit: str, pieces: Callable[[str], Sequence[str]]
) -> Scoring:
    """Each item of the task has a `text`, which `pieces` cuts into the units that are counted."""
    path, name = context.options.labels, f"{unit} error rate"
    if path is not None and path.is_dir():
        raise InputError(f"--labels {path}: is a folder. Expected a table with rows of file,text.")
    labels = find_labels(pool, context, _COLUMNS)
    assert labels is not None

    def metric(picks: Sequence[Pick]) -> Metric:
        truths = [pieces(text) for pick in picks for text in labels.by_sample[pick.index]]

        def score(answers: Sequence[Feed]) -> float:
            texts = (pieces(item.text) for item in items(task, answers, picks))
            return sum(map(Levenshtein.distance, truths, texts)) / max(sum(map(len, truths)), 1)

        def review(answers: Sequence[Feed]) -> Metric:
            doubt = (
                f"the float model itself gets {(rate := score(answers)):.0%} of the {unit}s in "
                f"{path} wrong. Check {'the alphabet, ' * (unit == 'character')}the preprocessing "
                "and the order of the labels."
            )
            doubts = doubt if rate > _USELESS else None
            return Metric(name, score, False, doubt=doubts, error_rate=True)

        return Metric(name, score, review=review)

    return Scoring(metric)
