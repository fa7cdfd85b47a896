"""`--tune`: integer compute only where timing shows that it is faster."""

from collections.abc import Callable

import numpy as np

from quantize_cli.drivers.driver import Driver
from quantize_cli.numerics.tensors import Feed
from quantize_cli.plan.choose import stored
from quantize_cli.plan.types import Choice, Choices
from quantize_cli.runtime.timing import time_interleaved
from quantize_cli.search.candidates import Candidates
from quantize_cli.support.progress import track

_SECONDS = 0.25  # For one timing. Shorter is noisier.
_LEAST_GAIN = 1.02  # Anything less is within the noise of such a timing.


def tuned(
    candidates: Candidates, choices: Choices, sample: Feed, driver: Driver, most_regions: int
) -> Choices:
    """Time every split into an integer head and float tail, or the reverse; then each region.

    With `--form ort`, a dense layer's other choice is MatMulNBits, and not float.
    """
    names = [name for name, c in choices.items() if c.spec.is_integer and not c.pinned]
    regions = [run.tolist() for run in np.array_split(names, min(most_regions, len(names)) or 1)]
    everything, draft = range(len(regions)), candidates.draft
    dense = {x for x in names if draft.format.own_operators and draft.layers[x].kind == "dense"}

    def in_float(which: frozenset[int]) -> Choices:
        layers = [name for index in which for name in regions[index]]
        why = "--tune measured MatMulNBits as faster"
        in_blocks = {x: Choice(draft.format.eight_bits, why) for x in layers if x in dense}
        return stored(choices, layers, "--tune measured float compute as faster") | in_blocks

    def loaded(which: frozenset[int]) -> Callable[[], object]:
        return driver.timed(candidates.finished(in_float(which)).model, sample)

    best: frozenset[int] = frozenset()
    fastest, tried = loaded(best), {best}

    def attempt(which: frozenset[int]) -> None:
        nonlocal best, fastest
        if which not in tried:
            tried.add(which)
            other = loaded(which)
            times = time_interleaved([fastest, other], _SECONDS)
            if np.median(times[:, 0] / times[:, 1]) > _LEAST_GAIN:
                best, fastest = which, other

    splits = [part for cut in everything for part in (everything[cut:], everything[:cut])]
    for split in track(splits, "tuning"):
        attempt(frozenset(split))
    for region in track(everything, "tuning regions"):
        attempt(best ^ {region})
    return in_float(best)
