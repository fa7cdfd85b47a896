"""The levels of `--effort`: what each may spend. Adding a level adds a row."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self


@dataclass(frozen=True, kw_only=True)
class Effort:
    profile_samples: int = 16
    """The fewest from which SmoothQuant and equalization choose their scales. 0 skips both."""
    strengths: tuple[float, ...] = (0.4, 0.55, 0.7, 0.85)
    """The values of SmoothQuant's alpha to try. Each costs one more estimate for every layer."""
    rounding_rows: int = 3072
    """Input rows of each layer for GPTQ and bias correction. 0 rounds to the nearest."""
    searches: bool = True
    refit_samples: int = 0
    """Samples for choosing the method by the output and for refitting weights. 0 skips both."""
    blocks: int = 12
    """For measuring harm. A model with no more layers than this has each measured by itself."""
    trials: int = 6
    """Runs of the whole job that confirm a point of the frontier, or move along it."""
    trial_work: float = 3e10
    """Multiplications for one trial. Counting work, not time, keeps the result repeatable."""
    task_samples: tuple[int, int] = (64, 3)
    """The fewest for a verdict and for a ranking. A task counts events, and one sample has few."""
    tuned_regions: int = 8
    """For `--tune`. More find finer splits, at a timing each."""

    def for_loop(self, trial_samples: tuple[int, int]) -> Self:
        """Each sample of a generation loop takes many calls."""
        return replace(
            self,
            rounding_rows=self.rounding_rows * 3 // 2,
            task_samples=trial_samples,
            tuned_regions=3,
        )


EFFORTS: Mapping[str, Effort] = {
    "fast": Effort(profile_samples=0, rounding_rows=0, searches=False),
    "balanced": Effort(),
    "max": Effort(
        profile_samples=64,
        strengths=tuple(n / 10 for n in range(2, 11)),
        rounding_rows=8192,
        refit_samples=96,
        blocks=200,
        trials=12,
        trial_work=3e11,
    ),
}
