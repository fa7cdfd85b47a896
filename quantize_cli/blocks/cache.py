"""The inputs of the block in hand."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from quantize_cli.blocks.cut import Block
from quantize_cli.graph.edit import name_of
from quantize_cli.graph.store import stash
from quantize_cli.numerics.tensors import Feed


class BlockInputs:
    """For each call to a model, the activations that have come as far as the next block."""

    def __init__(self, calls: Sequence[Feed]) -> None:
        self.calls = calls
        self._waiting: list[dict[str, ir.TensorProtocol]] = [{} for _ in range(len(calls))]

    def feed(self, block: Block, index: int, call: Feed | None = None) -> Feed:
        """`call` spares reading that call again."""
        waiting, names = self._waiting[index], list(map(name_of, block.model.graph.inputs))
        if call is None:
            call = {} if waiting.keys() >= set(names) else self.calls[index]
        given = {**call, **waiting}
        return {x: np.asarray(given[x]) if x in waiting else call[x] for x in names if x in given}

    def advance(self, block: Block, index: int, outputs: Feed) -> None:
        waiting = self._waiting[index]
        self._waiting[index] = {
            name: waiting[name] if name in waiting else stash(outputs[name])
            for name in block.passes_on
        }
