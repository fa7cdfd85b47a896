"""A model with a tower for pictures and one for texts, in one file or in two."""

import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from quantize_cli.drivers.many_calls import Callees, ManyCalls
from quantize_cli.drivers.single_call import SingleCall
from quantize_cli.graph.edit import name_of, remove_unused
from quantize_cli.graph.load import read_model
from quantize_cli.numerics.tensors import Feed
from quantize_cli.runtime.session import Session
from quantize_cli.runtime.versions import check_versions

_TOWERS = {"pictures": "(image|vision|visual)", "texts": "text"}
_VECTORS = r"(^|/){0}_(embed|feature)|^{0}\w*/(\w*embed|pooler_output)"


def vector_outputs(names: Sequence[str]) -> list[str]:
    """That of the pictures, and then that of the texts. A tower with none is left out."""
    found = (
        sorted(filter(re.compile(_VECTORS.format(word)).search, names), key=lambda x: "pool" in x)
        for word in _TOWERS.values()
    )
    return [name for own in found for name in own[:1]]


@dataclass(frozen=True)
class TowersInOneFile(SingleCall):
    def timed(self, model: ir.Model | Path, sample: Feed) -> Callable[[], Mapping[str, float]]:
        """The file as a whole has the time of both, and of little else."""
        (file,) = self.parts(model).values()
        whole = read_model(file, check_versions).model if isinstance(file, Path) else file
        names = vector_outputs(list(map(name_of, whole.graph.outputs)))
        return _timed([Session(_only(whole, name), self.machine) for name in names], sample)


@dataclass(frozen=True, kw_only=True)
class TowersInTwoFiles(ManyCalls):
    """The first file is that of the pictures."""

    def answer(self, callees: Callees, sample: Feed) -> Feed:
        return {
            f"{stem}/{name}": y
            for stem, callee in callees.items()
            for name, y in callee.run(_own(callee.session, sample)).items()
        }

    def timed(self, model: ir.Model | Path, sample: Feed) -> Callable[[], Mapping[str, float]]:
        return _timed([Session(x, self.machine) for x in self.parts(model).values()], sample)


def _own(session: Session, sample: Feed) -> Feed:
    return {spec.name: sample[spec.name] for spec in session.inputs}


def _only(model: ir.Model, output: str) -> ir.Model:
    tower = model.clone()
    graph = tower.graph
    kept = [value for value in graph.outputs if value.name == output]
    graph.outputs.clear()
    graph.outputs.extend(kept)
    remove_unused(tower)
    return tower


def _timed(towers: Sequence[Session], sample: Feed) -> Callable[[], Mapping[str, float]]:
    def job() -> Mapping[str, float]:
        seconds = {}
        for name, session in zip(_TOWERS, towers, strict=True):
            started = time.perf_counter()
            session.run(_own(session, sample))
            seconds[name] = time.perf_counter() - started
        return seconds

    return job
