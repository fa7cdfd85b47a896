"""The layers in order of sensitivity, and the overrides that raise the worst of them."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from quantize_cli.plan.overrides import Overrides, overrides_text
from quantize_cli.plan.types import Choices
from quantize_cli.result import LayerSensitivity
from quantize_cli.search.sensitivity import Sensitivity
from quantize_cli.support.progress import track

_EACH_OF_THE_FIRST = 12  # These rows are the ones read, so each gets a trial.


def ranked_layers(
    sensitivity: Sensitivity, alone: Mapping[str, float]
) -> Iterator[LayerSensitivity]:
    layers, work = sensitivity.candidates.draft.layers, sensitivity.candidates.work
    ranked, total = sorted(alone, key=alone.__getitem__), sum(work.values()) or 1
    for place, name in enumerate(track(ranked, "adding up"), start=1):
        if _is_measured(place, len(ranked)):
            cumulative_db, percent = sensitivity.together(sensitivity.lifted(ranked[:place]))
        share = work[name] / total
        yield LayerSensitivity(
            name, layers[name].op_type, alone[name], cumulative_db, share, percent
        )


def proposed_overrides(start: Overrides, final: Choices, alone: Mapping[str, float]) -> str:
    changed = {name: choice.precision for name, choice in final.items() if choice.raised}
    return overrides_text(
        replace(start, precision={**start.precision, **changed}),
        {name: f"{alone[name]:.1f} dB alone" for name in changed},
    )


def _is_measured(place: int, count: int) -> bool:
    """Far down a long list, a row repeats the last figure that was measured."""
    return place <= _EACH_OF_THE_FIRST or place == count or place % (1 + count // 64) == 0
