"""Classes for a sample, or for each of its tokens or frames."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from quantize_cli.numerics.tensors import Array, Feed
from quantize_cli.result import Panel
from quantize_cli.tasks import decisions, drawing
from quantize_cli.tasks.signal.views import FEATURES
from quantize_cli.tasks.task import Tally, Task, TaskSetup

_LEAST = 1e-9  # Keeps the logarithm of a probability that was rounded to 0 finite.
_SMALL_LEAD = 1.5  # In logits. A wider band holds more samples, and is less evenly filled.
_SHOWN = 3


class Classify(Task[Array]):
    """An item holds probabilities, as [decisions, classes]."""

    measure = "same top class"
    unit = "decisions"
    floor = 98.0

    def __init__(self, setup: TaskSetup, answer: Feed, feed: Feed) -> None:
        super().__init__(setup, answer, feed)
        expected = "scores as batch x classes, or as batch x tokens x classes"
        self.outputs = (self.first_output(answer, _holds_scores, expected),)
        scores = answer[self.outputs[0]]
        # [batch, n, 1] holds one score for each of n steps, unless the n add up to 1.
        self._stepwise = scores.ndim == 3 and (
            scores.shape[2] > 1 or setup.streams or not _is_distribution(scores[..., 0])
        )
        self._already = decisions.are_probabilities(self._by_row(scores))

    def _by_row(self, values: Array) -> Array:
        """As [batch, decisions, classes]."""
        if self._stepwise:
            return values
        return values.reshape(len(values) if values.ndim > 1 else 1, 1, -1)

    @classmethod
    def evidence(cls, setup: TaskSetup) -> str | None:
        # With one label such a model predicts a number, and with this type several classes at once.
        kind = setup.config.get("problem_type") or "single_label_classification"
        if kind != "single_label_classification" or len(decisions.class_names(setup)) == 1:
            return None
        return setup.architecture("Classification") or setup.ultralytics("classify")

    def suggestion(self, answer: Feed, feed: Feed) -> str | None:
        _, tokens, classes = self._by_row(answer[self.outputs[0]]).shape
        is_class = self._already if self.setup.streams else tokens == 1 and classes > 1
        likely = is_class and not FEATURES.search(self.outputs[0])
        return "--task classify" if likely else None

    def read(self, answer: Feed, feed: Feed) -> Sequence[Array]:
        scores = decisions.probabilities(self._by_row(answer[self.outputs[0]]), self._already)
        return decisions.real_rows(scores, feed)

    def tally(self, exact: Array, found: Array) -> Tally:
        tally = decisions.same_decisions(exact, found)
        best = np.argsort(exact, axis=1)[:, -2:]
        before, after = (
            np.diff(np.log(np.take_along_axis(x, best, 1).clip(_LEAST))) for x in (exact, found)
        )
        near_ties = np.count_nonzero(before < _SMALL_LEAD)
        return tally._replace(extra=np.array([near_ties, np.abs(after - before).sum()]))

    def forecast(self, total: Tally) -> Callable[[Tally], float]:
        """Too few samples change class to count. A count that plainly disagrees is believed."""
        changed, expected = total.units - total.agreed, total.units * (1 - _by_leads(total))
        is_coarse = total.extra[1] > total.units * _SMALL_LEAD / 2
        return self.share if is_coarse or changed - 2 * math.sqrt(changed) > expected else _by_leads

    def panel(self, item: Array, other: Array, feed: Feed) -> Panel:
        names = decisions.class_names(self.setup)
        if len(item) > 1:
            own, others = ([f"{names.get(c, c)} " for c in x.argmax(1)] for x in (item, other))
            return decisions.differing("", own, others)
        best, changed = np.argsort(-item[0])[:_SHOWN], item.argmax() != other.argmax()
        lines = [f"{names.get(c, f'class {c}')}: {item[0, c]:.1%}" for c in best]
        spans = (lines[0], bool(changed)), ("".join(f"; {line}" for line in lines[1:]), False)
        return Panel("", drawing.jpeg(drawing.shown(feed, self.setup.bgr)), spans)


def _by_leads(total: Tally) -> float:
    """The share of leads that the noise would not pass, if the small ones are evenly spread."""
    near_ties, shift = total.extra / total.units
    return float(1 - near_ties / _SMALL_LEAD * shift / 2)


def _holds_scores(values: Array) -> bool:
    flat = 1 <= values.ndim <= 3 or (values.ndim == 4 and values.shape[2:] == (1, 1))
    return values.dtype.kind == "f" and values.size > 0 and flat


def _is_distribution(values: Array) -> bool:
    return values.shape[1] > 1 and decisions.are_probabilities(values)


TASK = Classify
