"""A few calls to a model of which only one block is open at a time."""

import time
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from quantize_cli.blocks.cache import BlockInputs
from quantize_cli.blocks.cut import Block, cut_for_memory
from quantize_cli.graph.edit import name_of
from quantize_cli.numerics.tensors import Array, Feed
from quantize_cli.runtime.session import Session


def by_blocks(
    model: ir.Model, open_session: Callable[[ir.Model], Session]
) -> Callable[[Feed], Feed]:
    """What one session's `run` is for a smaller model."""
    blocks, outputs = cut_for_memory(model), list(map(name_of, model.graph.outputs))
    if len(blocks) == 1:
        return open_session(model).run

    def run(call: Feed) -> Feed:
        inputs, found = BlockInputs([call]), Feed()
        for block in blocks:
            made = open_session(block.model).run(inputs.feed(block, 0))
            inputs.advance(block, 0, made)
            found |= {name: made[name].copy() for name in outputs if name in made}
        return {name: found[name] for name in outputs}

    return run


def time_by_blocks(
    model: ir.Model, open_session: Callable[[ir.Model], Session], calls: Sequence[Feed], rounds: int
) -> Array:
    """Seconds as [rounds, calls], summed over the blocks. Opening them does not count."""
    inputs = BlockInputs(calls)

    def timed(block: Block) -> Array:
        session, seconds = open_session(block.model), np.zeros((rounds, len(calls)))
        feeds = [inputs.feed(block, index) for index in range(len(calls))]
        for index, feed in enumerate(feeds):
            inputs.advance(block, index, session.run(feed))
        for place in np.ndindex(seconds.shape):
            started = time.perf_counter()
            session.run(feeds[place[1]])
            seconds[place] = time.perf_counter() - started
        return seconds

    return np.asarray(sum(map(timed, cut_for_memory(model))))
