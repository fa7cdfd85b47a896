"""What a run on a large model needs of the disk: room, and a place for its finished work."""

import math

import onnx
import onnx_ir as ir

from quantize_cli.blocks.cut import fills_memory, is_large
from quantize_cli.graph import protos
from quantize_cli.graph.load import Source
from quantize_cli.recipe.resolve import Recipe
from quantize_cli.support.checkpoint import Checkpoint
from quantize_cli.support.progress import announce
from quantize_cli.support.scratch import require_room, scratch_folder
from quantize_cli.version import __version__

_FOR_EACH_WEIGHT = 5
"""Bytes: for sampled rows, and for the integers in their trials, the checkpoint and the result."""
_FOR_ANSWERS = 2 << 30
_WIDTHS: dict[int, int] = {ir.DataType.FLOAT: 4, ir.DataType.FLOAT16: 2, ir.DataType.BFLOAT16: 2}


def checkpoint_for(source: Source, recipe: Recipe) -> Checkpoint:
    if not is_large(source.model):
        return Checkpoint()
    return Checkpoint.named(__version__, source.sha256, recipe.data.seed, recipe.data.max_length)


class DiskNeed:
    """Added up over a model's files, before the weights of each are copied."""

    def __init__(self) -> None:
        self._files: dict[str, tuple[int, int]] = {}

    def admit(self, proto: onnx.ModelProto, label: str) -> None:
        floats = (x for x in protos.tensors(proto) if x.data_type in _WIDTHS)
        sizes = [(math.prod(x.dims), _WIDTHS[x.data_type]) for x in floats]
        self._files[label] = sum(n for n, _ in sizes), sum(n * width for n, width in sizes)
        weights, size = map(sum, zip(*self._files.values(), strict=True))
        if fills_memory(4 * weights):
            needed = room_for_a_run(weights, size) - (size - self._files[label][1])
            require_room(label, scratch_folder(), needed, "TMPDIR")
            announce(
                f"{label}: needs about {needed / 1e9:.1f} GB in {scratch_folder()} while it runs."
            )


def room_for_a_run(weights: int, size: int) -> int:
    """Rescaling writes float32 weights a second time. Those of 16 bits change as they are read."""
    return size + 2 * max(size - 2 * weights, 0) + _FOR_EACH_WEIGHT * weights + _FOR_ANSWERS
