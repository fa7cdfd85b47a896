"""Many feeds through a tapped model, on all cores, in order and in constant memory."""

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import onnx_ir as ir

from quantize_cli.graph.draws import with_fixed_draws
from quantize_cli.numerics.tensors import Feed
from quantize_cli.runtime.session import Machine, Optimize, RunError, Session, worker_session
from quantize_cli.runtime.taps import with_taps
from quantize_cli.support.parallel import ordered_map
from quantize_cli.support.progress import track

Outcome = TypeVar("Outcome")


@dataclass(frozen=True)
class Pass:
    feeds: Sequence[Feed]
    machine: Machine
    label: str = "calibrating"
    batch_size: int = 1
    optimize: Optimize = "all"

    def taps(
        self, model: ir.Model, tensors: Collection[str], visit: Callable[[int, Feed, Feed], Outcome]
    ) -> Iterator[Outcome]:
        """`visit(index, feed, tensors)` for each feed, called on worker threads."""
        tapped, outputs = with_taps(with_fixed_draws(model), tensors)
        if not outputs:
            return
        session, feeds = worker_session(tapped, self.machine, self.optimize), self.feeds
        splits = self.batch_size > 1 and _run_together(session, [feeds[0]] * 3) is not None
        size = self.batch_size if splits else 1

        def work(start: int) -> list[Outcome]:
            indices = range(start, min(start + size, len(feeds)))
            batch = [feeds[index] for index in indices]
            together = _run_together(session, batch) if len(batch) > 1 else None
            found = together or map(session.run, batch)
            named = ({name: y[output] for name, output in outputs.items()} for y in found)
            return list(map(visit, indices, batch, named))

        batches = ordered_map(work, range(0, len(feeds), size), self.machine.threads)
        yield from track(itertools.chain.from_iterable(batches), self.label, len(feeds))


def _run_together(session: Session, batch: list[Feed]) -> list[Feed] | None:
    """Each sample's outputs, or None unless every output can be split along its first axis."""
    if any(x.shape[:1] != (1,) for feed in batch for x in feed.values()):
        return None
    try:
        outputs = session.run({k: np.concatenate([feed[k] for feed in batch]) for k in batch[0]})
    except (RunError, ValueError):
        return None
    if any(np.shape(y)[:1] != (len(batch),) for y in outputs.values()):
        return None
    return [{name: y[i : i + 1] for name, y in outputs.items()} for i in range(len(batch))]
