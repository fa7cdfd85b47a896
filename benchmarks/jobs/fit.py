"""The agreement at which 1% of the labelled score is lost."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path

import numpy as np

from benchmarks.jobs.job import session
from benchmarks.workspace import Record
from quantize_cli.numerics.tensors import Array, Feed

NEAR = 5  # A file that loses a larger percentage says little about the floor.
DRAWS = 2000


def tallier(
    model: Path, feeds: Sequence[Feed], labels: Sequence[Array], classes: int = 0
) -> Callable[[Path], Array]:
    """For each sample, the overlaps of a file with float, of it with the label, and of float
    with the label. Without `classes`, an overlap is only whether two answers are the same."""

    def overlap(first: Array, second: Array) -> Array:
        if not classes:
            return np.array([[first == second], [True]])
        first, second = (x[second < classes, None] == np.arange(classes) for x in (first, second))
        return np.array([(first & second).sum(0), (first | second).sum(0)])

    @cache
    def answers(file: Path) -> list[Array]:
        run = session(file).run
        return [run(None, feed)[0][0].argmax(0).astype(np.int16) for feed in feeds]

    def tallies(file: Path) -> Array:
        samples = zip(answers(file), answers(model), labels, strict=True)
        return np.array([[overlap(q, f), overlap(q, y), overlap(f, y)] for q, f, y in samples])

    return tallies


def figures(tallies: Array) -> Record:
    shared, either = tallies.sum(0).swapaxes(0, 1)
    same, after, before = (shared / either.clip(1)).mean(1)
    scores = {"float_score": before, "quantized_score": after}
    return {"agreement": 100 * same, **scores, "drop_percent": 100 * (1 - after / before)}


def fitted(rows: Sequence[Record], tallies: Sequence[Array]) -> Iterator[Record]:
    """With tallies, also a 95% interval, from resampling the samples of all files together."""
    near = [place for place, row in enumerate(rows) if row["drop_percent"] < NEAR]
    if not near:
        return
    chosen, interval = [rows[place] for place in near], {}
    if tallies:
        count = len(tallies[0])
        draws = np.random.default_rng(0).integers(count, size=(DRAWS, count))
        found = [_crossing([figures(tallies[place][x]) for place in near]) for x in draws]
        interval = dict(zip(("low", "high"), np.percentile(found, (2.5, 97.5)), strict=True))
    yield {"file": "fitted", "agreement": _crossing(chosen), "drop_percent": 1} | interval
    if "KL" in rows[0]:
        expected = [row | {"drop_percent": 100 * np.expm1(row["KL"])} for row in chosen]
        yield {"file": "fitted to KL", "agreement": _crossing(expected), "drop_percent": 1}


def _crossing(rows: Sequence[Record]) -> float:
    """Fits through the origin, with a variance that grows as the loss does. Noise changes
    tokens in proportion to its size, but raises the perplexity by its square."""
    power = 2 if "KL" in rows[0] else 1
    changed = sum((100 - row["agreement"]) ** power for row in rows)
    lost = sum(row["drop_percent"] for row in rows)
    return float(100 - min(changed / lost, 100**power) ** (1 / power)) if lost > 0 else 0.0
