"""A sample is a sequence: one call for each step, with the model's own state from the last."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from quantize_cli.drivers.answers import as_arrays, kept
from quantize_cli.drivers.driver import OneSession, unusable_sample
from quantize_cli.drivers.state import State
from quantize_cli.graph.draws import with_fixed_draws
from quantize_cli.numerics.tensors import Array, Feed
from quantize_cli.runtime.session import RunError, Session
from quantize_cli.support.lazy import evenly

_CALIBRATION_CALLS = 4096
"""A call gives a layer as little as one row, and rounding wants thousands. More cost time."""


@dataclass(frozen=True, kw_only=True)
class Streaming(OneSession):
    """Each array of a sample has time as an added first axis."""

    states: Sequence[State]

    def answer(self, session: Session, sample: Feed) -> Feed:
        carried = {state.output for state in self.states}
        steps = [
            as_arrays({name: y for name, y in outputs.items() if name not in carried})
            for _, outputs in self._steps(session, sample)
        ]
        return {name: _joined([step[name] for step in steps]) for name in steps[0]}

    def calls(self, model: ir.Model, samples: Sequence[Feed]) -> Sequence[Feed]:
        each = math.ceil(_CALIBRATION_CALLS / max(len(samples), 16))

        def feeds(session: Session) -> Iterator[Feed]:
            for sample in samples:
                wanted = {0, *evenly(range(self.length(sample)), each)}
                for step, (feed, _) in enumerate(self._steps(session, sample)):
                    if step in wanted:
                        yield {name: np.array(values) for name, values in feed.items()}

        try:
            return kept(feeds(Session(with_fixed_draws(model), replace(self.machine, threads=1))))
        except RunError as error:
            raise unusable_sample(error) from error

    def length(self, sample: Feed) -> int:
        return len(next(iter(sample.values())))

    def _steps(self, session: Session, sample: Feed) -> Iterator[tuple[Feed, Feed]]:
        first = next(iter(sample.values()))
        batch = first.shape[1] if first.ndim > 2 else 1
        carried = {state.input.name: state.zeros(batch) for state in self.states}
        for step in range(self.length(sample)):
            feed = {name: x[step, ...] for name, x in sample.items()} | carried
            outputs = session.run(feed)
            yield feed, outputs
            carried = {state.input.name: outputs[state.output] for state in self.states}


def _joined(steps: Sequence[Array]) -> Array:
    """As one answer of [1, time, width]. Pictures become a batch instead."""
    if steps[0].ndim > 3:
        return np.concatenate(steps)
    return np.concatenate([y.reshape(-1, y.shape[-1] if y.ndim else 1) for y in steps])[None]
