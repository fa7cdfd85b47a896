"""Classes for a sample, or for each of its tokens or frames."""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from quantize_cli.data.sample import Context
from quantize_cli.data.scoring import Scoring
from quantize_cli.data.sources import Pool
from quantize_cli.numerics.tensors import Array, Feed
from quantize_cli.result import Panel
from quantize_cli.tasks import decisions, drawing
from quantize_cli.tasks.kinds.tag import Tag
from quantize_cli.tasks.labels.label_sets import label_set_scoring
from quantize_cli.tasks.signal.views import FEATURES
from quantize_cli.tasks.task import Tally, Task, TaskSetup, wrong_outputs

_LEAST = 1e-9  # Keeps the logarithm of a probability that was rounded to 0 finite.
_SMALL_LEAD = 1.5  # In logits. A wider band holds more samples, and is less evenly filled.
_ENOUGH_NEAR_TIES = 5  # Fewer do not tell how common they are.
_SHOWN = 3


class Classify(Task[Array]):
    """An item holds probabilities, as [decisions, classes]."""

    measure = "same top class"
    unit = "decisions"
    floor = 98.0
    _several = False

    def __init__(self, setup: TaskSetup, answer: Feed, feed: Feed) -> None:
        super().__init__(setup, answer, feed)
        expected = "scores as batch x classes, or as batch x tokens x classes"
        self.outputs = (self.first_output(answer, _holds_scores, expected),)
        scores = answer[self.outputs[0]]
        # [batch, n, 1] holds one score for each of n steps, unless the n add up to 1.
        self._stepwise = scores.ndim == 3 and (
            scores.shape[2] > 1 or setup.streams or not _is_distribution(scores[..., 0])
        )
        is_sigmoid = self.outputs[0] in setup.sigmoids
        several = is_sigmoid or setup.config.get("problem_type") == "multi_label_classification"
        self._several = several and not self._stepwise and scores.size > len(scores)
        self._already = is_sigmoid or decisions.are_probabilities(self._by_row(scores))
        if self._several:
            self.detail = "as several labels, each of which is decided by itself"
        if (classes := _timm_classes(setup)) not in (None, scores[0].size):
            raise wrong_outputs("--task classify", f"a score for each of {classes} classes", answer)

    def _by_row(self, values: Array) -> Array:
        """As [batch, decisions, classes]."""
        if self._stepwise:
            return values
        rows = values.reshape(len(values) if values.ndim > 1 else 1, 1, -1)
        return rows.swapaxes(1, 2) if self._several else rows

    @classmethod
    def evidence(cls, setup: TaskSetup) -> str | None:
        count = len(decisions.class_names(setup)) or setup.config.get("num_labels")
        is_number = count == 1 or setup.config.get("problem_type") == "regression"
        if is_number or Tag.evidence(setup):
            return None
        named = setup.architecture("Classification", "ClassificationWithTeacher")
        timm = _timm_classes(setup) and "config.json describes one of timm's classifiers"
        return named or timm or setup.ultralytics("classify")

    def suggestion(self, answer: Feed, feed: Feed) -> str | None:
        _, tokens, classes = self._by_row(answer[self.outputs[0]]).shape
        is_class = self._already if self.setup.streams else tokens == 1 and classes > 1
        likely = is_class and not FEATURES.search(self.outputs[0])
        return "--task classify" if likely else None

    def read(self, answer: Feed, feed: Feed) -> Sequence[Array]:
        scores = decisions.probabilities(self._by_row(answer[self.outputs[0]]), self._already)
        return decisions.real_rows(scores, feed) if self._stepwise else list(scores)

    def tally(self, exact: Array, found: Array) -> Tally:
        tally = decisions.same_decisions(exact, found)
        best = np.argsort(exact, axis=1)[:, -2:]
        before, after = (
            np.diff(np.log(np.take_along_axis(x, best, 1).clip(_LEAST))) for x in (exact, found)
        )
        near_ties = np.count_nonzero(before < _SMALL_LEAD)
        return tally._replace(extra=np.array([near_ties, np.abs(after - before).sum(), 0]))

    def tallies(self, pairs: Iterable[tuple[Array, Array]]) -> list[Tally]:
        """Each also counts where both models give the float model's commonest class."""
        pairs = list(pairs)
        chosen = [(exact.argmax(axis=1), found.argmax(axis=1)) for exact, found in pairs]
        commonest = np.bincount(np.concatenate([exact for exact, _ in chosen])).argmax()
        tallies = super().tallies(pairs)
        for tally, (exact, found) in zip(tallies, chosen, strict=True):
            tally.extra[2] = min(
                np.count_nonzero((exact == commonest) & (found == commonest)), tally.agreed
            )
        return tallies

    def share(self, total: Tally) -> float:
        return _unflattered(total, total.units - total.agreed, total.agreed - total.extra[2])

    def forecast(self, total: Tally) -> Callable[[Tally], float]:
        """Too few samples change class to count. A count that plainly disagrees is believed."""
        changed, expected = total.units - total.agreed, _crossing(total)
        is_coarse = total.extra[1] > total.units * _SMALL_LEAD / 2
        return self.share if is_coarse or changed - 2 * math.sqrt(changed) > expected else _by_leads

    def is_sensitive(self, exact: Tally) -> bool:
        return bool(exact.extra[0] >= _ENOUGH_NEAR_TIES)

    def panel(self, item: Array, other: Array, feed: Feed) -> Panel:
        names, picture = decisions.class_names(self.setup), drawing.shown(feed, self.setup.bgr)
        if self._stepwise and len(item) > 1:
            own, others = ([f"{names.get(c, c)} " for c in x.argmax(1)] for x in (item, other))
            return decisions.differing("", own, others)
        chances, rivals = (x[:, 1] if self._several else x[0] for x in (item, other))
        changed = (chances > 0.5) != (rivals > 0.5)
        if not self._several:
            changed = (np.arange(len(chances)) == chances.argmax()) & (
                rivals.argmax() != chances.argmax()
            )
        shown = dict.fromkeys([*np.argsort(-chances)[:_SHOWN], *np.flatnonzero(changed)])
        lines = (
            (f"{names.get(c, f'class {c}')}: {chances[c]:.1%} ", bool(changed[c])) for c in shown
        )
        return Panel("", drawing.jpeg(picture), tuple(lines))

    def scoring(self, pool: Pool, context: Context) -> Scoring | None:
        if self._several:
            return label_set_scoring(pool, context, self)
        return super().scoring(pool, context)


def _unflattered(total: Tally, changed: float, others_kept: float) -> float:
    """Where one class has most of the decisions, this is the F1 of all the others."""
    return float(1 - changed / (min(total.units, 2 * others_kept + changed) or 1))


def _crossing(total: Tally) -> float:
    """How many leads the noise would pass, if the small ones are evenly spread."""
    return float(total.extra[0] / _SMALL_LEAD * total.extra[1] / total.units / 2)


def _by_leads(total: Tally) -> float:
    """Near ties stand for the other classes, where the samples hold too few of those."""
    others = max(total.agreed - total.extra[2], total.extra[0])
    return _unflattered(total, _crossing(total), others)


def _timm_classes(setup: TaskSetup) -> int | None:
    """timm publishes torchvision's classifiers with the same config."""
    count = setup.config.get("num_classes")
    is_timm = "architecture" in setup.config and isinstance(count, int) and count > 1
    return count if is_timm else None


def _holds_scores(values: Array) -> bool:
    flat = 1 <= values.ndim <= 3 or (values.ndim == 4 and values.shape[2:] == (1, 1))
    return values.dtype.kind == "f" and values.size > 0 and flat


def _is_distribution(values: Array) -> bool:
    return values.shape[1] > 1 and decisions.are_probabilities(values)


TASK = Classify
