"""Jobs in which each call's inputs come from earlier calls, to one file or to several."""

from __future__ import annotations

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np
import onnx_ir as ir

from quantize_cli.drivers.answers import kept
from quantize_cli.drivers.driver import Calls, Driver, Opener
from quantize_cli.drivers.tapping import Outcome, Pass
from quantize_cli.graph.draws import with_fixed_draws
from quantize_cli.graph.edit import name_of
from quantize_cli.graph.parts import is_joined, parts_of
from quantize_cli.numerics.tensors import Array, Feed
from quantize_cli.runtime.session import Optimize, Session
from quantize_cli.runtime.taps import with_taps
from quantize_cli.support.parallel import ordered_map
from quantize_cli.support.progress import track

_FIRST_CALLS = 5


class Loop(NamedTuple):
    """What the other packages need to know of a kind of job."""

    what: str
    task: str | None = None
    """The one that judges it unasked."""
    continues_text: bool = False
    """Whether a sample is running text, each of whose tokens is predicted."""
    samples: int = 128
    """The default of `--samples`."""
    trial_samples: tuple[int, int] = (24, 4)
    """The fewest for a search's verdict, and for its ranking."""


@dataclass(frozen=True)
class Callee:
    """One file of a job. If it is tapped, each call also leaves its inner tensors in `seen`."""

    session: Session
    outputs: Sequence[str]
    taps: Mapping[str, str] = field(default_factory=dict)
    seen: defaultdict[str, list[Array]] = field(default_factory=lambda: defaultdict(list))
    fed: list[Feed] | None = None
    """If it is a list, it gets the first few feeds."""

    def run(self, feed: Feed, names: Sequence[str] | None = None) -> Feed:
        if self.fed is not None and len(self.fed) < _FIRST_CALLS:
            self.fed.append({name: np.array(values) for name, values in feed.items()})
        names = self.outputs if names is None else names
        found = self.session.run(feed, list(dict.fromkeys([*names, *self.taps.values()])))
        for name, output in self.taps.items():
            if found[output].size:
                # The caller may write into an array that it gave or got.
                is_shared = output in feed or output in names
                self.seen[name].append(found[output].copy() if is_shared else found[output])
        return {name: found[name] for name in names}


Callees: TypeAlias = Mapping[str, Callee]
"""By the stem of each file."""


@dataclass(frozen=True, kw_only=True)
class ManyCalls(Driver):
    files: Mapping[str, Path]
    """By stem, where each lies in the folder."""

    @abstractmethod
    def answer(self, callees: Callees, sample: Feed) -> Feed: ...

    def exercise(self, callees: Callees, sample: Feed) -> None:
        """Make the sample's calls, for what they show of the inner tensors."""
        self.answer(callees, sample)

    def answerer(self, model: ir.Model | Path, open_session: Opener) -> Callable[[Feed], Feed]:
        return partial(self.answer, self.callees(model, open_session))

    def callees(self, model: ir.Model | Path, open_session: Opener) -> Callees:
        sessions = {stem: open_session(part) for stem, part in self.parts(model).items()}
        return {stem: Callee(x, x.output_names) for stem, x in sessions.items()}

    def first_calls(self, model: ir.Model, samples: Sequence[Feed]) -> list[Calls]:
        shared = self.callees(model, partial(Session, machine=self.machine, optimize="fused"))

        def calls(sample: Feed) -> Calls:
            callees = {stem: replace(x, fed=[]) for stem, x in shared.items()}
            self.briefly().answer(callees, sample)
            return {stem: x.fed or [] for stem, x in callees.items()}

        return list(map(calls, samples))

    def recorded(self, model: ir.Model, samples: Sequence[Feed]) -> Sequence[Feed]:
        return kept(
            {f"{stem}/" * is_joined(model) + name: values for name, values in feed.items()}
            for calls in self.first_calls(model, samples)
            for stem, feeds in calls.items()
            for feed in feeds
        )

    def tapping(
        self,
        model: ir.Model,
        samples: Sequence[Feed],
        label: str,
        batch_size: int = 1,
        optimize: Optimize = "all",
    ) -> Pass:
        return LivePass(samples, self.machine, label, 1, optimize, driver=self.briefly())

    def tapped(self, model: ir.Model, tensors: Collection[str], optimize: Optimize) -> Callees:
        callees = {}
        for stem, part in self._stems(parts_of(with_fixed_draws(model))).items():
            # In a joined model, a part's inputs and outputs have its stem in front.
            ports = map(name_of, (*part.graph.inputs, *part.graph.outputs))
            inside = {f"{stem}/{name}": name for name in ports}
            wanted = {name: inside.get(name, name) for name in tensors}
            tapped, shown = with_taps(part, dict.fromkeys(wanted.values()), keep_outputs=True)
            taps = {name: shown[own] for name, own in wanted.items() if own in shown}
            outputs = list(map(name_of, part.graph.outputs))
            callees[stem] = Callee(self.opener(optimize)(tapped), outputs, taps)
        return callees

    def parts(self, model: ir.Model | Path) -> Mapping[str, ir.Model | Path]:
        if not isinstance(model, Path):
            return self._stems(parts_of(model))
        return {n: model / file if model.is_dir() else model for n, file in self.files.items()}

    def _stems(self, parts: Mapping[str, ir.Model]) -> dict[str, ir.Model]:
        return {stem or next(iter(self.files)): part for stem, part in parts.items()}


@dataclass(frozen=True, kw_only=True)
class LivePass(Pass):
    """Runs the job itself on the tapped files, so that no call's inputs are ever stored.

    `feeds` are the samples, and each visit shows the tensors of all of one sample's calls.
    """

    driver: ManyCalls

    def taps(
        self, model: ir.Model, tensors: Collection[str], visit: Callable[[int, Feed, Feed], Outcome]
    ) -> Iterator[Outcome]:
        shared = self.driver.tapped(model, tensors, self.optimize)

        def work(index: int) -> Outcome:
            sample = self.feeds[index]
            own = {n: replace(x, seen=defaultdict(list)) for n, x in shared.items()}
            self.driver.exercise(own, sample)
            seen = {name: _merged(x.seen.pop(name, [])) for x in own.values() for name in x.taps}
            return visit(index, sample, seen)

        found = ordered_map(work, range(len(self.feeds)), self.driver.workers)
        yield from track(found, self.label or "", len(self.feeds))


def _merged(calls: Sequence[Array]) -> Array:
    """One tensor with the channels where each call has them, or else a flat one."""
    if len(calls) < 2:
        return calls[0] if calls else np.zeros(0, np.float32)
    if len({x.ndim for x in calls}) == 1 and calls[0].ndim:
        varying = [a for a in range(1, calls[0].ndim) if len({x.shape[a] for x in calls}) > 1]
        if not varying:
            return np.concatenate(calls)
        if len(varying) == 1:
            return np.concatenate([row[None] for x in calls for row in x], varying[0])
    return np.concatenate([x.ravel() for x in calls])
