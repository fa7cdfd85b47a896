"""How much of the model's error each layer causes, in each precision that it may have."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import onnx_ir as ir

from quantize_cli.blocks.cache import BlockInputs
from quantize_cli.blocks.cut import Block, cut
from quantize_cli.graph.draws import with_fixed_draws
from quantize_cli.graph.edit import input_specs, name_of
from quantize_cli.numerics.affine import noise_of
from quantize_cli.numerics.tensors import Array, Feed
from quantize_cli.plan.types import Choice, Choices
from quantize_cli.search.quantizer import Allocation
from quantize_cli.search.runs import Runs
from quantize_cli.support.progress import track

Offers = Mapping[str, Sequence[Choice]]
"""For each quantized layer: its choice now, and then the finer ones."""
Harms = dict[str, dict[str, float]]
"""By layer and precision. The harms of separate layers roughly add."""
_HEAVY = 0.03  # Of all the harm. Such a layer is measured in every precision, and others in one.
_MOST_IN_A_BLOCK = 24  # With more layers, a run of the block for each costs too much.


def guessed(start: Allocation) -> Harms:
    """With no run, and only as shares: the error that rounding left at each layer's output."""
    done = start.quantizer.rounder.round_all(start.choices, start.quantizer.ranges)
    return {name: {start.choices[name].precision: noise_of(x.sqnr_db)} for name, x in done.items()}


def lifted(start: Allocation, names: Sequence[str]) -> dict[str, Choice]:
    """With these layers as exact as the target lets them be."""
    top = Choice(start.quantizer.draft.format.target.steps[-1])
    liftable = (x for x in names if top.spec.is_float or start.choices[x].spec.static_bits)
    return {**start.choices, **dict.fromkeys(liftable, top)}


@dataclass(frozen=True)
class HarmMeter:
    start: Allocation
    offers: Offers
    runs: Runs

    def measured(self, most_blocks: int) -> Harms:
        """A layer's error at the end of its block, times what the model makes of that block's.

        With no more layers than blocks, each is measured at the model's own outputs.
        """
        model, found = self.start.quantizer.draft.model, Harms()
        if len(self.offers) <= most_blocks:
            alone, layers = partial(self._harm, model, None), track(self.offers, "ranking layers")
            return {x: self._by_precision(x, alone(self._now([x])), alone) for x in layers}
        load, trials, few = len(self.offers) / most_blocks, self.runs.trials, self.runs.few
        resumes = trials.can_resume
        inputs = BlockInputs(
            trials.driver.recorded(model, trials.samples[: few if resumes else 1 + few // 4])
        )
        for block in track(
            cut(model, lambda node: node.name in self.offers, load), "ranking blocks"
        ):
            own = [name_of(x) for x in block.model.graph.all_nodes() if x.name in self.offers]
            rest = block.rest() if resumes and block.rest else model
            feeds = [inputs.feed(Block(rest), index) for index in range(few * resumes)]
            harm_of = partial(self._harm, rest, feeds)
            error_of = self._local_error(block, inputs, 1 + few // 4 if resumes else None)
            local = error_of if len(own) <= _MOST_IN_A_BLOCK else None
            # A head's 4 bits are its table's too, whose harm does not show in this block.
            tied = [x for x in own if len(self._now([x])) > 1]
            others = [x for x in own if x not in tied]
            for group in (*_groups(others, round(len(own) / load)), *([x] for x in tied)):
                measure = partial(self._of_group, group, harm_of, local)
                key = (
                    [self.offers[name] for name in group],
                    group,
                    self.start.quantizer.ranges.unclipped,
                )
                found |= self.runs.check.checkpoint.once(key, measure)
        return found

    def _of_group(
        self,
        group: Sequence[str],
        harm_of: Callable[[Choices], float],
        error_of: Callable[..., float] | None,
    ) -> Harms:
        errors = {x: error_of(self._now([x])) + 1e-30 if error_of else 1 for x in group}
        gain = harm_of(self._now(group)) / sum(errors.values())
        finer = partial(error_of, gain=gain) if error_of else None
        return {x: self._by_precision(x, gain * errors[x], finer) for x in group}

    def _now(self, names: Sequence[str]) -> Choices:
        mirrors, now = self.start.quantizer.rounder.mirrors, {x: self.offers[x][0] for x in names}
        tables = (mirrors[x] for x in names if x in mirrors and now[x].spec.weight_bits < 8)
        return now | {table: self.start.choices[table] for table in tables}

    def _by_precision(
        self, name: str, harm: float, measure: Callable[[Choices], float] | None
    ) -> dict[str, float]:
        now, *finer = self.offers[name]
        is_heavy = harm > _HEAVY * noise_of(self.runs.standing(self.start).closeness_db)
        worth = (x for x in finer if is_heavy and x.spec.weight_bits <= 8)
        return {now.precision: harm} | {x.precision: measure({name: x}) for x in worth if measure}

    def _built(self, model: ir.Model, changes: Choices) -> ir.Model:
        """A part of the model, with every layer lifted but for these changes."""
        quantizer, names = self.start.quantizer, set(map(name_of, model.graph.all_nodes()))
        layers = {name: x for name, x in quantizer.draft.layers.items() if name in names}
        draft = replace(quantizer.draft, model=model, layers=layers)
        choices = {**lifted(self.start, list(layers)), **changes}
        part = replace(quantizer, draft=draft, integer_attention=frozenset())
        return part.build({name: x for name, x in choices.items() if name in names}).model

    @cached_property
    def _left(self) -> float:
        """With every layer lifted, as where the nodes between them are rounded."""
        draft = self.start.quantizer.draft
        is_exact = not draft.format.half and draft.format.target.units != "all"
        return 0 if is_exact else noise_of(self.runs.closeness_db(self._built(draft.model, {})))

    def _harm(self, model: ir.Model, feeds: Sequence[Feed] | None, changes: Choices) -> float:
        harm = noise_of(self.runs.closeness_db(self._built(model, changes), feeds))
        return max(harm - self._left, harm / 100)

    def _local_error(
        self, block: Block, inputs: BlockInputs, most: int | None
    ) -> Callable[..., float]:
        """On the first so many calls. It also moves all the inputs on, past this block."""
        needed = {spec.name for spec in input_specs(block.model)}
        feeds = {index: inputs.feed(block, index) for index in range(len(inputs.calls))}
        feeds = {index: feed for index, feed in feeds.items() if feed.keys() >= needed}

        def outputs(changes: Choices) -> Iterator[Feed]:
            built = with_fixed_draws(self._built(block.model, changes))
            return map(
                self.runs.trials.driver.open(built, self.runs.check.arithmetic), feeds.values()
            )

        exact = list(outputs({}))
        for index, found in zip(feeds, exact, strict=True):
            inputs.advance(block, index, found)

        def error_of(changes: Choices, gain: float = 1) -> float:
            # No layer reads a cache that the block returns.
            return gain * sum(
                _relative_error(y, found[name])
                for wanted, found in zip(exact[:most], outputs(changes), strict=False)
                for name, y in wanted.items()
                if name in block.passes_on or not name.rpartition("/")[2].startswith("present")
            )

        return error_of


def _relative_error(exact: Array, found: Array) -> float:
    """The mean over tokens or pixels, so that a few huge ones do not hide all others."""
    if not (isinstance(exact, np.ndarray) and exact.dtype.kind == "f" and exact.size):
        return 0.0
    if exact.shape != found.shape:
        return 1.0
    summed = 1 if exact.ndim > 3 else -1 if exact.ndim else None
    with np.errstate(all="ignore"):
        noise, power = (np.square(x).sum(axis=summed) for x in (found - exact, exact))
        return float(np.nan_to_num(noise / (power + 0.1 * np.median(power))).clip(max=1).mean())


def _groups(names: Sequence[str], count: int) -> list[Sequence[str]]:
    """A block with no cut goes by role, since in a stack of like blocks those do like harm."""
    if len(names) <= _MOST_IN_A_BLOCK or count < 2:
        return [names] if names else []
    roles = defaultdict(list)
    for name in names:
        roles[re.sub(r"\d+", "", name)].append(name)
    fits = 2 < len(roles) <= 2 * count
    return list(roles.values() if fits else (x.tolist() for x in np.array_split(names, count)))
