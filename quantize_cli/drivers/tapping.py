"""Many feeds through a tapped model, on all cores, in order and in constant memory."""

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import onnx_ir as ir

from quantize_cli.blocks.cache import BlockInputs
from quantize_cli.blocks.cut import Block, cut_for_memory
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
    label: str | None = "calibrating"
    batch_size: int = 1
    optimize: Optimize = "all"

    def taps(
        self, model: ir.Model, tensors: Collection[str], visit: Callable[[int, Feed, Feed], Outcome]
    ) -> Iterator[Outcome]:
        """`visit(index, feed, tensors)` for each feed, called on worker threads.

        A large model runs block by block, and each visit then shows one block's tensors.
        """
        tapped, outputs = with_taps(with_fixed_draws(model), tensors)
        if outputs:
            yield from self.through(tapped, outputs, visit)

    def through(
        self,
        model: ir.Model,
        outputs: Mapping[str, str],
        visit: Callable[[int, Feed, Feed], Outcome],
    ) -> Iterator[Outcome]:
        """The same for the model's own outputs, each under the name that maps to it."""
        blocks, inputs = cut_for_memory(model), BlockInputs(self.feeds)
        runs = (self._through(block, inputs, outputs, visit) for block in blocks)
        found, total = itertools.chain.from_iterable(runs), len(blocks) * len(self.feeds)
        yield from track(found, self.label, total) if self.label else found

    def _through(
        self,
        block: Block,
        inputs: BlockInputs,
        outputs: Mapping[str, str],
        visit: Callable[[int, Feed, Feed], Outcome],
    ) -> Iterator[Outcome]:
        session, feeds = worker_session(block.model, self.machine, self.optimize), self.feeds
        splits = self.batch_size > 1 and _run_together(session, [inputs.feed(block, 0)] * 3)
        size = self.batch_size if splits else 1

        def work(start: int) -> list[Outcome]:
            calls = {index: feeds[index] for index in range(start, len(feeds))[:size]}
            batch = [inputs.feed(block, *call) for call in calls.items()]
            together = _run_together(session, batch) if len(batch) > 1 else None
            outcomes = []
            for (index, call), y in zip(
                calls.items(), together or map(session.run, batch), strict=True
            ):
                inputs.advance(block, index, y)
                shown = {name: y[output] for name, output in outputs.items() if output in y}
                outcomes.append(visit(index, call, shown))
            return outcomes

        for outcomes in ordered_map(work, range(0, len(feeds), size), self.machine.threads):
            yield from outcomes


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
