"""Shows that a result takes what its source takes, and that a batch does not change an answer.

The samples of a check are single, and about as long as those that calibrated. In use there are
batches, padding, other lengths and second turns, which a rewrite can break unseen.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from quantize_cli.drivers import variations
from quantize_cli.drivers.answers import as_arrays
from quantize_cli.drivers.decoder import is_cache
from quantize_cli.errors import ToolError
from quantize_cli.graph.draws import with_fixed_draws
from quantize_cli.graph.edit import input_specs
from quantize_cli.numerics.masks import HUGE
from quantize_cli.numerics.tensors import Array, Feed
from quantize_cli.runtime.session import RunError
from quantize_cli.support.progress import log
from quantize_cli.verify.check import Check, by_size
from quantize_cli.verify.idle_inputs import Doubt
from quantize_cli.verify.stand_in import reference_arithmetic

_RUINED_DB = 15.0
_FAR_WORSE_DB = 12.0
"""An answer is lost under the first, if it is also this much under those to plain samples."""
_SAME = 1e-4
"""Of an output's peak. Kernels repeat their sums exactly when only another row's values change."""

Run = Callable[[Feed], Feed]


def check_other_inputs(check: Check, result: ir.Model | Path, usual_db: float) -> list[Doubt]:
    """Raises ToolError for a fault of the result's. Another length may just need other ranges."""
    if check.format.target.static_shapes:
        return []
    log.debug("running batches and other lengths")
    driver, source, samples = check.driver, with_fixed_draws(check.source.model), check.samples
    some = by_size(samples.check)
    chosen = some[len(some) // 2], some[len(some) // 2 - 1]
    calls, others = driver.first_calls(source, chosen)
    written = driver.parts(result if isinstance(result, Path) else with_fixed_draws(result))
    doubts: list[Doubt] = []
    for stem, part in driver.parts(source).items():
        assert isinstance(part, ir.Model)
        specs = {spec.name: spec for spec in input_specs(part)}
        if not (calls[stem] and others[stem] and variations.is_free(calls[stem][0], specs)):
            continue
        pair = _Pair(
            driver.open(part, reference_arithmetic(part)),
            driver.open(written[stem], check.arithmetic),
            specs,
            # This operator takes the lengths from the mask, so its padding comes last.
            pads_left=all(x.op_type != "GroupQueryAttention" for x in part.graph.all_nodes()),
            unread=driver.unread,
            usual_db=usual_db,
            judges=not (samples.synthetic or check.setup.selected),
        )
        doubts += pair.check(calls[stem], others[stem])
    return doubts[:1]


@dataclass(frozen=True)
class _Pair:
    source: Run
    result: Run
    specs: variations.Specs
    pads_left: bool
    unread: frozenset[str]
    usual_db: float
    """Of the worst output, on the samples of the check."""
    judges: bool
    """Whether the answers can be compared value by value."""

    def check(self, calls: Sequence[Feed], others: Sequence[Feed]) -> Iterator[Doubt]:
        """From the first calls that two samples make to this file."""
        feed = calls[0]
        if len(calls) == 1 and any(map(is_cache, feed)):  # The logits of a long text are dear.
            calls, others = ([variations.shortened(x[0], self.specs)] for x in (calls, others))
        self._batches("a batch", calls[0], others[0])
        steps, more = (
            [*filter(variations.is_step, some[1:])] or variations.later_steps(some[0], self._exact)
            for some in (calls, others)
        )
        if steps and more:
            self._batches("a batch's next token", steps[0], more[0])
            count = min(len(steps), len(more))
            turns = [variations.second_turn(some[:count]) for some in (steps, more)]
            self._require("a second turn", turns[0], [calls[0], steps[0]])
            self._batches("a batch's second turn", *turns)
        for axes in variations.lengths_of(feed, self.specs):
            name, axis = next(iter(axes.items()))
            length = feed[name].shape[axis]
            for kind, other_length in ("longer", 2 * length), ("shorter", max(length // 2, 1)):
                what = f"a {kind} input ('{name}' of {other_length}, made from {length})"
                changed = variations.resized(feed, axes, other_length)
                if (db := self._loss(what, changed, [feed])) is not None:
                    yield Doubt(
                        f"On {what}, the result has only {db:.1f} dB. Give samples of every "
                        "length that the model will get.",
                        f"{what} has only {db:.1f} dB",
                    )

    def _batches(self, what: str, first: Feed, second: Feed) -> None:
        if _ranks(first) != _ranks(second):
            return
        first, second = variations.cut_alike(first, second)
        if (batch := variations.batched(first, second, self.specs)) is None:
            return
        self._require(what, batch, [first, second])
        doubled = variations.batched(first, first, self.specs) or batch
        if self._depends_on_mate(batch, doubled):
            raise _fault(f"in {what}, its answer to one sample depends on the other samples")
        is_decoder = "position_ids" in batch and self.pads_left
        if masked := variations.padded(batch, on_the_left=is_decoder):
            self._require(f"{what} with padding", masked, [first, second])

    def _require(self, what: str, feed: Feed, origins: Sequence[Feed]) -> None:
        if (db := self._loss(what, feed, origins)) is not None:
            raise _fault(f"it is right on single samples, but has only {db:.1f} dB on {what}")

    def _is_judged(self, output: str) -> bool:
        """A cache may be a buffer, whose spare room holds anything."""
        return self.judges and not (output in self.unread or output.startswith("present"))

    def _exact(self, feed: Feed) -> Feed | None:
        """None where the source refuses the feed."""
        with contextlib.suppress(RunError):
            return as_arrays(self.source(feed))
        return None

    def _outputs(self, what: str, feed: Feed) -> Iterator[tuple[str, Array, Array]]:
        """The values of each float output that count, from the source and from the result."""
        if (exact := self._exact(feed)) is None:
            return
        try:
            found = as_arrays(self.result(feed))
        except RunError as error:
            raise _fault(f"it fails on {what}, which the float model takes: {error}") from error
        mask = feed.get("attention_mask")
        for name, y in exact.items():
            if y.dtype.kind != "f" or y.shape != found[name].shape or not self._is_judged(name):
                continue
            counts = np.abs(y) < np.float64(HUGE)
            if mask is not None and mask.ndim == 2 and not mask.all():
                # Padded places hold anything, and only here is it known where those are.
                if y.ndim == 3 and len(y) == len(mask) and y.shape[1] <= mask.shape[1]:
                    counts &= mask[:, -y.shape[1] :, None] != 0
                elif y.ndim > 2 or y.shape == mask.shape:
                    continue
            if counts.any():
                yield name, y[counts].astype(np.float32), found[name][counts].astype(np.float32)

    def _powers(self, what: str, feed: Feed) -> dict[str, tuple[float, float]]:
        """Of each output's signal and error."""
        powers = {}
        for name, exact, found in self._outputs(what, feed):
            if not np.isfinite(found).all():
                raise _fault(f"on {what}, its output '{name}' is not finite")
            powers[name] = _power(exact), _power(found - exact)
        return powers

    def _loss(self, what: str, feed: Feed, origins: Sequence[Feed]) -> float | None:
        """The SQNR of an output that is ruined on this feed, and not on those it was made from."""
        lost_db = min(_RUINED_DB, self.usual_db - _FAR_WORSE_DB)
        suspects = {n: x for n, x in self._powers(what, feed).items() if _db(*x) < lost_db}
        usual = [self._powers("a sample", origin) for origin in origins if suspects]
        for name, (signal, noise) in suspects.items():
            known = [powers[name] for powers in usual if name in powers]
            # An answer that happens to be near zero is not ruined by the usual error.
            db = _db(max([signal, *(x for x, _ in known)]), noise)
            plain_db = min([self.usual_db, *(_db(*x) for x in known)])
            if known and db < min(_RUINED_DB, plain_db - _FAR_WORSE_DB):
                return db
        return None

    def _depends_on_mate(self, batch: Feed, doubled: Feed) -> bool:
        with contextlib.suppress(RunError):
            before, after = (as_arrays(self.result(feed)) for feed in (batch, doubled))
            answers = (name for name in before if not name.startswith("present"))
            moved = [name for name in answers if not _keeps_first_half(before[name], after[name])]
            exact = [as_arrays(self.source(feed)) for feed in (batch, doubled) if moved]
            return any(_keeps_first_half(exact[0][n], exact[1][n], strictly=True) for n in moved)
        return False


def _ranks(feed: Feed) -> dict[str, int]:
    return {name: values.ndim for name, values in feed.items()}


def _keeps_first_half(one: Array, other: Array, strictly: bool = False) -> bool:
    """Along some axis. `strictly` wants it bit for bit, and the second half changed."""
    if one.dtype.kind != "f" or one.shape != other.shape or not one.size:
        return not strictly
    with np.errstate(invalid="ignore"):
        peak = np.abs(one).max(where=np.abs(one) < np.float64(HUGE), initial=0)
        apart = np.abs(one - other) > (0 if strictly else _SAME * peak)
    halves = (np.split(apart, 2, axis) for axis, size in enumerate(one.shape) if size % 2 == 0)
    kept = (not first.any() and second.any() for first, second in halves)
    return any(itertools.chain([not (strictly or apart.any())], kept))


def _power(values: Array) -> float:
    return float(np.mean(np.square(values, dtype=np.float64)))


def _db(signal: float, noise: float) -> float:
    return float(10 * np.log10((signal + 1e-30) / (noise + 1e-30)))


def _fault(what: str) -> ToolError:
    return ToolError(
        f"the quantized model was not written: {what.rstrip('.')}. This is a fault in quantize; "
        "please report it. --form qdq rewrites less, and may avoid it."
    )
