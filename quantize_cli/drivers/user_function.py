"""`--driver`: the user's own function runs the models on one sample."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import onnx_ir as ir

from quantize_cli.drivers.answers import as_arrays, kept
from quantize_cli.drivers.many_calls import Callee, Callees, Loop, ManyCalls
from quantize_cli.errors import InputError
from quantize_cli.numerics.tensors import Array, Feed

USERS_LOOP = Loop("a function of the user's")
SAMPLE = "sample"
"""The one entry of a sample's feed: a file's path, or a line of text."""


class AsInferenceSession:
    """What the function gets for each file."""

    def __init__(self, callee: Callee) -> None:
        self._callee = callee
        self.first_feed: Feed | None = None

    def run(
        self, output_names: Sequence[str] | None, input_feed: Feed, run_options: object = None
    ) -> list[Array]:
        if self.first_feed is None:
            self.first_feed = {name: x.copy() for name, x in input_feed.items()}
        names = output_names or self._callee.outputs
        found = self._callee.run(input_feed, names)
        return [found[name] for name in names]

    def get_outputs(self) -> list[Any]:
        return list(self._callee.session.native.get_outputs()[: len(self._callee.outputs)])

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("get_"):  # Any other way to run would go past the taps.
            raise AttributeError(f"a driver's models have run() and get_*(), but no {name}")
        return getattr(self._callee.session.native, name)


@dataclass(frozen=True, kw_only=True)
class UserFunction(ManyCalls):
    function: Callable[[Mapping[str, AsInferenceSession], str], object]
    label: str
    probes: dict[tuple[str, str], Sequence[Feed]] = field(default_factory=dict)
    """For a sample and a file, the first feed that the float models gave that file."""

    side_by_side: ClassVar[bool] = False  # The function may keep a state of its own.

    def exercise(self, callees: Callees, sample: Feed) -> None:
        self._call(callees, sample)

    def timed(self, model: ir.Model | Path, sample: Feed) -> Callable[[], Mapping[str, float]]:
        callees = self.callees(model, self.opener("all"))

        def job() -> Mapping[str, float]:
            self._call(callees, sample)
            return {}

        return job

    def answer(self, callees: Callees, sample: Feed) -> Feed:
        returned, models = self._call(callees, sample)
        answer = self._as_answer(returned)
        if "text" in answer:
            # Text changes in jumps. One call to each file gives the search a smooth measure too.
            for stem, model in models.items():
                key = str(sample[SAMPLE].item()), stem
                if key not in self.probes:
                    self.probes[key] = kept(filter(None, [model.first_feed]), memory_bytes=0)
                for feed in self.probes[key]:
                    found = callees[stem].run(feed, callees[stem].outputs[:1])
                    answer |= {f"{stem}/{name}": y for name, y in found.items()}
        return answer

    def _call(self, callees: Callees, sample: Feed) -> tuple[object, dict[str, AsInferenceSession]]:
        models = {stem: AsInferenceSession(callee) for stem, callee in callees.items()}
        return self.function(models, str(sample[SAMPLE].item())), models

    def _as_answer(self, returned: object) -> Feed:
        if isinstance(returned, list | tuple) and all(isinstance(x, str) for x in returned):
            returned = "\n".join(returned)
        if isinstance(returned, str):
            return {"text": np.array([returned])}
        if isinstance(returned, tuple):
            returned = {f"answer {place}": part for place, part in enumerate(returned, 1)}
        named: dict[Any, Any] = returned if isinstance(returned, dict) else {"answer": returned}
        answer = as_arrays({str(name): y for name, y in named.items() if y is not None})
        if not answer or any(y.dtype.kind not in "biuf" for y in answer.values()):
            raise InputError(
                f"{self.label}: returned {type(returned).__name__}. Return text, an array of "
                "numbers, or a dict of such arrays."
            )
        # A copy, in case the function reuses its buffer. A lone vector is a batch of one.
        return {name: np.array(y, ndmin=2) for name, y in answer.items()}
