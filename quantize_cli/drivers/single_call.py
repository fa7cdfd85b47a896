"""A sample is one feed, and its answer is the model's outputs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import onnx_ir as ir

from quantize_cli.blocks.cut import is_large
from quantize_cli.drivers.answers import as_arrays, kept
from quantize_cli.drivers.driver import OneSession
from quantize_cli.drivers.tapping import Pass
from quantize_cli.graph.draws import with_fixed_draws
from quantize_cli.graph.edit import name_of
from quantize_cli.numerics.tensors import Feed
from quantize_cli.runtime.session import Optimize, Session


@dataclass(frozen=True)
class SingleCall(OneSession):
    buffers: frozenset[str] = frozenset()
    """Outputs with spare room that holds anything, and so no part of an answer."""
    in_blocks: bool = False
    """Whether a large model is run block by block. The final check runs it as a user would."""

    def briefly(self) -> Self:
        return replace(self, in_blocks=True)

    @property
    def can_resume(self) -> bool:
        return True

    def answer(self, session: Session, sample: Feed) -> Feed:
        return {name: y for name, y in session.run(sample).items() if name not in self.buffers}

    def calls(self, model: ir.Model, samples: Sequence[Feed]) -> Sequence[Feed]:
        return samples

    def load(self, model: ir.Model | Path, optimize: Optimize = "all") -> Callable[[Feed], Feed]:
        if self.in_blocks and isinstance(model, ir.Model) and is_large(model):
            return lambda sample: next(self._by_block(model, [sample], optimize))
        return super().load(model, optimize)

    def answers(
        self,
        model: ir.Model | Path,
        samples: Sequence[Feed],
        optimize: Optimize = "all",
        label: str | None = None,
    ) -> Iterator[Feed]:
        if self.in_blocks and isinstance(model, ir.Model) and is_large(model):
            found = self._by_block(with_fixed_draws(model), samples, optimize, label)
            return ({name: y for name, y in x.items() if name not in self.unread} for x in found)
        return super().answers(model, samples, optimize, label)

    def _by_block(
        self, model: ir.Model, samples: Sequence[Feed], optimize: Optimize, label: str | None = None
    ) -> Iterator[Feed]:
        names = {x: x for x in map(name_of, model.graph.outputs) if x not in self.buffers}
        run = Pass(samples, self.machine, label, optimize=optimize)
        pieces = kept(run.through(model, names, lambda _, __, outputs: as_arrays(outputs)))
        for index in range(len(samples)):
            found = {n: y for piece in pieces[index :: len(samples)] for n, y in piece.items()}
            yield {name: found[name] for name in names}
