"""Sensitivity analysis: how much of the model's error each layer causes."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace

from quantize_cli.numerics.affine import decibels
from quantize_cli.numerics.padding import real_tokens
from quantize_cli.plan.types import Choice, Choices
from quantize_cli.recipe.effort import Effort
from quantize_cli.search.budget import Budget
from quantize_cli.search.candidates import Candidates, Proposal
from quantize_cli.search.trials import Trials
from quantize_cli.support.lazy import evenly
from quantize_cli.support.progress import log, track
from quantize_cli.tasks.judge import Standing

_FIRST_GROUPS = 8  # Fewer leave more trials for narrowing down the worst.
_LEAST_SAMPLES = 6, 2  # For a verdict and for a ranking.
_LEAST_HALF = 0.1  # Of a group's noise. A difference of two measurements cannot show less.
_CALL_WORK = 2e6  # The multiplications that take as long as one call of a stream's loop.


def noise_of(sqnr_db: float) -> float:
    """Noise power over signal power. The noise of separate layers roughly adds."""
    return float(10 ** (-sqnr_db / 10))


def pooled_percent(one: Standing, trials: Collection[Standing]) -> float:
    """Near ties flip in proportion to the size of the noise, at a rate that all trials measure."""
    lost = sum(100 - (trial.percent or 0) for trial in trials)
    sizes = sum(noise_of(trial.closeness_db / 2) for trial in trials)
    return 100 - lost * noise_of(one.closeness_db / 2) / sizes


@dataclass(frozen=True)
class Sensitivity:
    candidates: Candidates
    trials: Trials
    samples: int
    """A ranking needs fewer samples than a verdict does."""
    start: Choices
    budget: Budget
    _known: dict[tuple[str, ...], Standing] = field(default_factory=dict, init=False)

    def together_db(self, choices: Choices) -> float:
        return self.together(choices).closeness_db

    def together(self, choices: Choices) -> Standing:
        """On all of the search's samples."""
        key = tuple(choice.precision for choice in choices.values())
        if key not in self._known:
            self.budget.spend(len(self.trials.samples))
            self._known[key] = self.trials.standing(self.candidates.build(choices).model)
            closeness_db, percent = self._known[key]
            agreement = "" if percent is None else f" and {percent:.2f}% agreement"
            log.debug("%.1f dB%s with %s", closeness_db, agreement, dict(Counter(key)))
        return self._known[key]

    def likely(self, choices: Choices) -> Standing:
        """With the luck taken out of a noisy count, which a search would otherwise select for."""
        found, task = self.together(choices), self.trials.judge.task
        if found.percent is None or task is None or not task.counts_by_chance:
            return found
        return found._replace(percent=pooled_percent(found, self._known.values()))

    def lifted(self, names: Iterable[str]) -> dict[str, Choice]:
        """These layers as exact as the target lets them be."""
        top = Choice(self.candidates.draft.format.target.steps[-1])
        liftable = (n for n in names if top.spec.is_float or self.start[n].spec.static_bits)
        return {**self.start, **dict.fromkeys(liftable, top)}

    def alone_db(self, choices: Choices) -> float:
        """The model's closeness with these layers quantized and all others lifted."""
        self.budget.spend(min(self.samples, len(self.trials.samples)))
        model = self.candidates.build({**self.lifted(self.start), **choices}).model
        return self.trials.standing(model, self.samples).closeness_db

    def by_group(self, choices: Choices, budget: int) -> dict[tuple[str, ...], float]:
        """SQNR for each layer or, with more layers than trials, for runs of the milder ones."""
        names = list(choices)

        def measure(group: Sequence[str]) -> float:
            return self.alone_db({name: choices[name] for name in group})

        size = 1 if len(names) <= budget else -(-len(names) // _FIRST_GROUPS)
        groups = [tuple(names[start : start + size]) for start in range(0, len(names), size)]
        found = {group: measure(group) for group in track(groups, "ranking layers")}
        for _ in track(range((budget - len(groups)) // 2 if size > 1 else 0), "narrowing down"):
            worst = min((group for group in found if len(group) > 1), key=found.__getitem__)
            del found[worst]
            middle = len(worst) // 2
            found |= {half: measure(half) for half in (worst[:middle], worst[middle:])}
        return found

    def by_role(self, choices: Choices, budget: int) -> dict[tuple[str, ...], float]:
        """The same in few trials, for a stack of like blocks: one role's layers are alike too."""
        roles = defaultdict(list)
        for name in choices:
            roles[re.sub(r"\d+", "", name)].append(name)
        if len(choices) <= budget or not 2 < len(roles) <= budget:
            return self.by_group(choices, budget)

        def noise(group: Sequence[str]) -> float:
            return noise_of(self.alone_db({name: choices[name] for name in group}))

        found = {tuple(group): noise(group) for group in track(list(roles.values()), "ranking")}
        for _ in track(range(budget - len(roles)), "narrowing down"):
            worst = max((group for group in found if len(group) > 1), key=found.__getitem__)
            both, middle = found.pop(worst), len(worst) // 2
            found[worst[:middle]] = first = noise(worst[:middle])
            found[worst[middle:]] = max(both - first, _LEAST_HALF * both)
        return {group: decibels(1, share) for group, share in found.items()}


def sensitivity_of(
    proposal: Proposal, trials: Trials, effort: Effort, budget: Budget, has_task: bool
) -> Sensitivity:
    """On as many of the trials' samples as the effort pays for."""
    real = real_tokens(trials.samples[0])
    work = sum(proposal.candidates.work.values()) / (1 if real is None else real.mean())
    if (calls := trials.driver.length(trials.samples[0])) > 1:
        work = calls * (work + _CALL_WORK)
    affordable = int(effort.trial_work / (work + 1))
    least, least_ranking = effort.task_samples if has_task else _LEAST_SAMPLES
    trials = replace(trials, samples=evenly(trials.samples, min(max(affordable, least), 64)))
    ranking_samples = min(max(affordable // 4, least_ranking), 32)
    return Sensitivity(proposal.candidates, trials, ranking_samples, proposal.choices, budget)
