"""The layers in order of harm, and the overrides that raise the worst of them."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from quantize_cli.plan.overrides import overrides_text
from quantize_cli.result import LayerSensitivity
from quantize_cli.search.harm import lifted
from quantize_cli.search.quantizer import Allocation
from quantize_cli.search.runs import Runs
from quantize_cli.support.progress import track

_EACH_OF_THE_FIRST = 12  # These rows are the ones read, so each gets a trial.


def ranked_layers(
    start: Allocation, alone: Mapping[str, float], runs: Runs
) -> Iterator[LayerSensitivity]:
    """Far down a long list, a row repeats the last figure that was measured."""
    layers, work = start.quantizer.draft.layers, start.quantizer.work
    ranked, total = sorted(alone, key=alone.__getitem__), sum(work.values()) or 1
    for place, name in enumerate(track(ranked, "adding up"), start=1):
        if (
            place <= _EACH_OF_THE_FIRST
            or place == len(ranked)
            or place % (1 + len(ranked) // 64) == 0
        ):
            without = replace(start, choices=lifted(start, ranked[:place]))
            closeness_db, expected, _ = runs.standing(without, may_stop=False)
        percent = expected["min-agreement"].value if "min-agreement" in expected else None
        figures = alone[name], closeness_db, work[name] / total, percent
        yield LayerSensitivity(name, layers[name].op_type, *figures)


def proposed_overrides(final: Allocation) -> str:
    start = final.quantizer.draft.overrides
    changed = {name: choice.precision for name, choice in final.choices.items() if choice.raised}
    return overrides_text(
        replace(start, precision={**start.precision, **changed}),
        {name: f"{final.alone_db[name]:.1f} dB alone" for name in changed},
    )
