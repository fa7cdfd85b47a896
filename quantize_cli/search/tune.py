"""`--tune`: measures the cost table for the model at hand."""

from dataclasses import replace

import numpy as np

from quantize_cli.drivers.driver import Driver
from quantize_cli.numerics.tensors import Feed
from quantize_cli.plan.costs import time_of
from quantize_cli.plan.precisions import PRECISIONS
from quantize_cli.runtime.timing import time_interleaved
from quantize_cli.search.cost_table import in_float
from quantize_cli.search.quantizer import Allocation
from quantize_cli.support.progress import track

_SECONDS = 0.3  # For one timing. Shorter is noisier.


def with_measured_times(start: Allocation, sample: Feed, driver: Driver, most: int) -> Allocation:
    """Times the model with each region in float, and with all of them.

    The regions' changes add up to that of all, but for the conversions at their ends.
    """
    quantizer, floats = start.quantizer, in_float(start, "").choices
    names = [name for name, choice in start.choices.items() if choice != floats[name]]
    if not names:
        return start
    regions = [*(run.tolist() for run in np.array_split(names, min(most, len(names)))), names]
    trials = [{**start.choices, **{name: floats[name] for name in x}} for x in regions]
    base, changes = driver.timed(quantizer.finished(start.choices).model, sample), []
    for choices in track(trials, "timing regions"):
        other = driver.timed(quantizer.finished(choices).model, sample)
        seconds = time_interleaved([base, other], _SECONDS)
        changes.append(np.median(seconds[:, 1] / seconds[:, 0]) - 1)

    times = dict(quantizer.times)
    edges = {n: replace(x, by_precision=dict.fromkeys(PRECISIONS, 0)) for n, x in times.items()}
    converted = np.array([time_of(edges, x) - time_of(edges, start.choices) for x in trials])
    measured = time_of(times, start.choices) * np.array(changes)
    gap, assumed = (x[:-1].sum() - x[-1] for x in (measured, converted))
    factor = float(np.clip(gap / assumed, 0.01, 4)) if assumed > 0 else 1.0
    own = measured - factor * converted
    own = own[:-1] + (own[-1] - own[:-1].sum()) / (len(own) - 1)
    for region, change in zip(regions, own, strict=False):
        sizes = np.array([times[name].by_precision["float"] + 1 for name in region])
        for name, share in zip(region, sizes / sizes.sum(), strict=True):
            known = times[name].by_precision
            in_floats = known[start.choices[name].precision] + share * change
            slow = {
                x: in_floats
                for x in known
                if known[x] == known[floats[name].precision] and not PRECISIONS[x].is_integer
            }
            times[name] = replace(times[name], by_precision={**known, **slow})
    times = {
        n: replace(x, entering=factor * x.entering, leaving=factor * x.leaving)
        for n, x in times.items()
    }
    return replace(start, quantizer=replace(quantizer, times=times))
