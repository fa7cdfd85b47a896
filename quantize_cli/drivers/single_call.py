"""A sample is one feed, and its answer is the model's outputs."""

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from quantize_cli.drivers.driver import OneSession
from quantize_cli.numerics.tensors import Feed
from quantize_cli.runtime.session import Session


@dataclass(frozen=True)
class SingleCall(OneSession):
    buffers: frozenset[str] = frozenset()
    """Outputs with spare room that holds anything, and so no part of an answer."""

    def answer(self, session: Session, sample: Feed) -> Feed:
        return {name: y for name, y in session.run(sample).items() if name not in self.buffers}

    def calls(self, model: ir.Model, samples: Sequence[Feed]) -> Sequence[Feed]:
        return samples
