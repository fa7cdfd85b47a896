"""A quick probe of whether a model has so much to spare that pruning is worth a mention."""

from quantize_cli.numerics.surgeon import removal_order, weakest_first
from quantize_cli.prune.cuts import Cuts
from quantize_cli.prune.pruner import Pruner
from quantize_cli.prune.widths import Surgery
from quantize_cli.runtime.session import RunError
from quantize_cli.search.quantizer import Allocation
from quantize_cli.search.runs import Runs
from quantize_cli.support.progress import log

_MOST_USED = 0.4  # Of the harm that the floor allows. If quantization takes more, little is spare.
_WORK = 1e7, 3e10  # Of one call. A smaller model is fast already, and a larger one dear to probe.
_DEEPEST = 4096  # Inputs of a layer. The probe's time grows with their cube.
_DEEPEST_IN_ORDER = 1024  # Up to this, the order that sees redundant units is quick enough.
_MUCH = 0.15  # Of the work.


def spare_notes(chosen: Allocation, runs: Runs) -> tuple[str, ...]:
    """It halves the channels of the later layers, on the rows that rounding has sampled."""
    quantizer, driver, used = chosen.quantizer, runs.trials.driver, runs.excess(chosen)
    rows, model = quantizer.rounder.rows, quantizer.draft.model
    suits = driver.can_resume and _WORK[0] < sum(quantizer.work.values()) < _WORK[1]
    if not (rows and suits and runs.trials.judge.task_steers and used < _MOST_USED):
        return ()
    try:
        pruner = Pruner(model, runs.check.recipe.pruning, driver, runs.trials.samples[0])
        channels = [site for site in pruner.sites.values() if site.unit != "heads"]
        later = channels[(len(channels) - 1) // 2 :]
        sites = {x.name: x for x in later if x.depth <= _DEEPEST and rows.count(x.readers[0].layer)}
        widths = {name: x.widths[len(x.widths) // 2] for name, x in sites.items()}
        if (saved := 1 - pruner.work.share(Cuts(widths))) < _MUCH:
            return ()
        is_small = all(site.depth <= _DEEPEST_IN_ORDER for site in sites.values())
        ordering = removal_order if is_small else weakest_first
        surgery = Surgery(model, sites, {}, rows, driver.machine.threads, ordering)
        excess = runs.goal.excess(runs.measured(surgery.narrowed(widths), how="all"))
    except RunError as error:
        log.debug("the probe for spare width does not run: %s", error)
        return ()
    note = (
        f"A probe held the floor without {saved:.0%} of this model's work. "
        "For more speed on data like yours, try --prune-width auto."
    )
    return (note,) if used + excess <= 1 else ()
