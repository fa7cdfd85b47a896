"""What the search aims at: the quality floor, and `--max-drop` if that is set."""

from dataclasses import dataclass, replace

import onnx_ir as ir

from quantize_cli.data.sample import Samples
from quantize_cli.drivers.answers import kept
from quantize_cli.plan.types import Choices
from quantize_cli.recipe.options import Gates
from quantize_cli.search.sensitivity import Sensitivity
from quantize_cli.search.trials import Trials

_MARGIN_DB = 1.5
"""The search sees samples that calibration saw, and others come out a little worse."""
_PEAKS_MARGIN_DB = 2.5
"""Few of a detector's scores are confident, so their error is known less well."""
_DROP_SHARE = 0.5
"""The share of `--max-drop` that the search may use up, since a task score is noisy."""
_UNDER_PRUNING_DB = 6.0
"""Noise this far under what pruning itself loses is not worth any time."""


@dataclass(frozen=True)
class Goal:
    least_db: float
    max_drop: float | None
    scored: Trials
    """On the evaluation samples that the search may use."""
    reason: str

    def is_met(self, sensitivity: Sensitivity, choices: Choices) -> bool:
        if sensitivity.together_db(choices) < self.least_db:
            return False
        if self.max_drop is None:
            return True
        model = sensitivity.candidates.build(choices).model
        score = self.scored.task.score(kept(self.scored.answers(model)))
        return score is None or score.drop_percent <= _DROP_SHARE * self.max_drop


def goal_of(
    gates: Gates, sensitivity: Sensitivity, samples: Samples, unpruned: ir.Model | None
) -> Goal:
    trials, model = sensitivity.trials, sensitivity.candidates.draft.model
    least_db = gates.floor_db + (_PEAKS_MARGIN_DB if trials.task.rests_on_peaks else _MARGIN_DB)
    if unpruned is not None:
        pruning_db = trials.task.closeness_db(trials.answers(unpruned))
        least_db = min(least_db, pruning_db + _UNDER_PRUNING_DB)
    reason = f"to reach {gates.floor_db:g} dB"
    if gates.max_drop is not None:
        reason += f" and a drop under {gates.max_drop:g}%"
    scored = replace(trials, reference=model, samples=samples.search, metric=samples.search_metric)
    return Goal(least_db, None if scored.metric is None else gates.max_drop, scored, reason)
