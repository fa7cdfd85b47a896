"""What the division of the samples must know of their score."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeAlias

from quantize_cli.data.sample import Context, Metric, Sample
from quantize_cli.data.selection import Pick
from quantize_cli.data.sources import Pool

MetricFor: TypeAlias = Callable[[Sequence[Pick]], Metric]
"""Gives the metric over a chosen part of the evaluation samples."""


@dataclass(frozen=True)
class Scoring:
    metric_for: MetricFor
    labelled: bool = True
    """Whether every evaluation sample is scored, and not only `--samples` of them."""
    queries: Sequence[Sample] = ()
    """Samples that came with the labels. Their indices follow those of the evaluation samples."""
    corpus: Sequence[Sample] = ()
    """The same for samples that every part of the evaluation needs, such as the classes' texts."""


class ChooseScoring(Protocol):
    def __call__(self, pool: Pool, context: Context, *, evaluates: bool) -> Scoring | None:
        """Unless it `evaluates`, the pool was given only for calibration."""
