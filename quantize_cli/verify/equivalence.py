"""Shows on one sample that a float-to-float rewrite changed no answer."""

import math
from dataclasses import dataclass, replace
from typing import Self

import onnx_ir as ir

from quantize_cli.drivers.answers import as_arrays
from quantize_cli.drivers.driver import Driver, unusable_sample
from quantize_cli.errors import InputError
from quantize_cli.graph.draws import with_fixed_draws
from quantize_cli.numerics.tensors import Feed
from quantize_cli.runtime.session import Optimize, RunError
from quantize_cli.support.progress import log
from quantize_cli.tasks.signal import Signal
from quantize_cli.verify.stand_in import reference_arithmetic

_SAME_DB = 55.0
"""Folding sums in another order, which stays far above this. A wrong fold falls far below."""
_SAME_IN_FLOAT16_DB = 35.0
"""The same for a float16 source, whose own rounding the float32 rewrite does not repeat."""
_OWN_NOISE_MARGIN_DB = 10.0  # A rewrite may differ this much more than the source does from itself.
_STABLE_DB = 30.0  # A model that differs from itself by more leaves no room to see 20 dB.


@dataclass(frozen=True)
class Reference:
    driver: Driver
    sample: Feed
    answer: Feed
    least_db: float
    own_noise_db: float = math.inf
    """The source against itself with other kernels, where that had to be measured."""

    @property
    def is_stable(self) -> bool:
        return self.own_noise_db >= _STABLE_DB

    def answer_of(self, model: ir.Model, optimize: Optimize = "all") -> Feed:
        # Packed weights reuse the memory that the last session freed; mapped ones would add to it.
        how = reference_arithmetic(model, optimize)
        return as_arrays(self.driver.load(with_fixed_draws(model), how)(self.sample))

    def agrees(self, model: ir.Model) -> bool:
        try:
            found_db = self._sqnr_db(self.answer_of(model))
        except RunError as error:
            log.debug("a rewritten model does not run: %s", error)
            return False
        least_db = min(self.least_db, self.own_noise_db - _OWN_NOISE_MARGIN_DB)
        return found_db >= least_db or not self.is_stable

    def allowing_for_noise(self, source: ir.Model) -> Self:
        """Some models amplify float rounding, as through a phase, and no rewrite is to blame."""
        others: tuple[Optimize, ...] = ("fused", "none")
        own = min(self._sqnr_db(self.answer_of(source, how)) for how in others)
        return replace(self, own_noise_db=own)

    def _sqnr_db(self, found: Feed) -> float:
        qualities = Signal([self.answer], [self.sample]).qualities([found])
        return min(quality.pooled_sqnr_db for quality in qualities)


def reference_for(model: ir.Model, sample: Feed, driver: Driver) -> Reference:
    """Raises InputError if the user's model does not load, or fails on the sample."""
    try:
        run = driver.load(with_fixed_draws(model), reference_arithmetic(model))
    except RunError as error:
        raise InputError(
            f"onnxruntime cannot load this model: {error} Export it again, or upgrade onnxruntime."
        ) from error
    try:
        answer = as_arrays(run(sample))
    except RunError as error:
        raise unusable_sample(error) from error
    weights = (value for graph in model.graphs() for value in graph.initializers.values())
    halved = any(value.dtype == ir.DataType.FLOAT16 for value in weights)
    return Reference(driver, sample, answer, _SAME_IN_FLOAT16_DB if halved else _SAME_DB)
