"""Shows on one sample that a float-to-float rewrite changed no answer."""

from dataclasses import dataclass

import onnx_ir as ir

from quantize_cli.drivers.answers import as_arrays
from quantize_cli.drivers.driver import Driver, unusable_sample
from quantize_cli.errors import InputError
from quantize_cli.graph.edit import is_op
from quantize_cli.numerics.tensors import Feed
from quantize_cli.runtime.session import RunError
from quantize_cli.support.progress import log
from quantize_cli.tasks.signal import Signal

_SAME_DB = 55.0
"""Folding sums in another order, which stays far above this. A wrong fold falls far below."""
_SAME_IN_FLOAT16_DB = 35.0
"""The same for a float16 source, whose own rounding the float32 rewrite does not repeat."""
_RANDOM = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Multinomial")


@dataclass(frozen=True)
class Witness:
    driver: Driver
    sample: Feed
    answer: Feed | None
    """None if the model draws random numbers, so that no error can be measured."""
    least_db: float

    def answer_of(self, model: ir.Model) -> Feed:
        return as_arrays(self.driver.load(model, "fused")(self.sample))

    def agrees(self, model: ir.Model) -> bool:
        try:
            found = self.answer_of(model)
        except RunError as error:
            log.debug("a rewritten model does not run: %s", error)
            return False
        if self.answer is None:
            return True
        qualities = Signal([self.answer], [self.sample]).qualities([found])
        return all(quality.pooled_sqnr_db >= self.least_db for quality in qualities)


def witness_of(model: ir.Model, sample: Feed, driver: Driver) -> Witness:
    """Raises InputError if the user's model does not load, or fails on the sample."""
    try:
        run = driver.load(model)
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
    varies = any(is_op(node, *_RANDOM, "Bernoulli") for node in model.graph.all_nodes()) and (
        Signal([answer], [sample]).closeness_db([as_arrays(run(sample))]) <= _SAME_DB
    )
    least_db = _SAME_IN_FLOAT16_DB if halved else _SAME_DB
    return Witness(driver, sample, None if varies else answer, least_db)
