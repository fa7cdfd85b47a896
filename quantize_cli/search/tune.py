"""`--tune`: integer compute only where timing shows that it is faster."""

from collections.abc import Callable
from functools import partial

import numpy as np

from quantize_cli.drivers.driver import Driver
from quantize_cli.numerics.tensors import Feed
from quantize_cli.plan.choose import stored
from quantize_cli.plan.types import Choices
from quantize_cli.runtime.timing import time_interleaved
from quantize_cli.search.candidates import Candidates
from quantize_cli.support.progress import track

_REGIONS = 8  # More find finer splits, at three timings each.
_SECONDS = 0.25  # For one timing. Shorter is noisier.
_LEAST_GAIN = 1.02  # Anything less is within the noise of such a timing.


def tuned(candidates: Candidates, choices: Choices, sample: Feed, driver: Driver) -> Choices:
    """Time every split into an integer head and float tail, or the reverse; then each region."""
    names = [name for name, c in choices.items() if c.spec.is_integer and not c.pinned]
    regions = [run.tolist() for run in np.array_split(names, min(_REGIONS, len(names)) or 1)]
    everything = range(len(regions))

    def in_float(which: frozenset[int]) -> Choices:
        layers = (name for index in which for name in regions[index])
        return stored(choices, layers, "--tune measured float compute as faster")

    def loaded(which: frozenset[int]) -> Callable[[], Feed]:
        return partial(driver.load(candidates.build(in_float(which)).model), sample)

    best: frozenset[int] = frozenset()
    fastest, tried = loaded(best), {best}

    def attempt(which: frozenset[int]) -> None:
        nonlocal best, fastest
        if which not in tried:
            tried.add(which)
            rival = loaded(which)
            times = time_interleaved([fastest, rival], _SECONDS)
            if np.median(times[:, 0] / times[:, 1]) > _LEAST_GAIN:
                best, fastest = which, rival

    splits = [part for cut in everything for part in (everything[cut:], everything[:cut])]
    for split in track(splits, "tuning"):
        attempt(frozenset(split))
    for region in track(everything, "tuning regions"):
        attempt(best ^ {region})
    return in_float(best)
