"""A sample is one feed, and its answer is the model's outputs."""

from collections.abc import Sequence

import onnx_ir as ir

from quantize_cli.drivers.driver import OneSession
from quantize_cli.numerics.tensors import Feed
from quantize_cli.runtime.session import Session


class SingleCall(OneSession):
    def answer(self, session: Session, sample: Feed) -> Feed:
        return session.run(sample)

    def calls(self, model: ir.Model, samples: Sequence[Feed]) -> Sequence[Feed]:
        return samples
