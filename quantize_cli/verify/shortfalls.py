"""Which of smaller, faster and right a result did not achieve, and a warning for each."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from quantize_cli.audit.coverage import Coverage
from quantize_cli.plan.operators import WEIGHTED
from quantize_cli.plan.precisions import PRECISIONS
from quantize_cli.plan.targets import Format
from quantize_cli.recipe.options import Gates
from quantize_cli.recipe.resolve import Recipe
from quantize_cli.result import LayerReport, Result

_SMALLER, _FASTER = 1.2, 1.05
"""Less is not worth a new file, and for speed it is also within the noise between machines."""
_ENOUGH_QUANTIZED = 0.8  # With fewer of its weights in 8 bits, a model is under 2.5x smaller.
_BLOCKED_LAYOUT = "com.microsoft.nchwc"


def with_shortfalls(
    result: Result, coverage: Coverage, doubts: Sequence[str], recipe: Recipe
) -> Result:
    """`doubts` are warnings that the figures may not hold in use."""
    result = replace(result, quantized_share=coverage.share)
    if recipe.format.simulated_bits is not None:  # Such a file is for study, and promises nothing.
        return replace(result, warnings=(*result.warnings, *doubts))
    promises = {
        "smaller": list(_size(result)),
        "faster": list(_speed(result, recipe)),
        "right": [*_accuracy(result, recipe.gates), *doubts],
    }
    others = [*_float_weights(coverage), *_float_kernels(result.layers, recipe.format)]
    warnings = (*result.warnings, *itertools.chain(*promises.values()), *others)
    return replace(result, warnings=warnings, unmet=tuple(filter(promises.get, promises)))


def _size(result: Result) -> Iterator[str]:
    if result.size is not None and result.size.ratio < 1:
        yield f"The result is {1 / result.size.ratio:.2f}x larger than the float model."
    elif result.size is not None and result.size.ratio < _SMALLER:
        yield f"The result is hardly smaller than the float model: {result.size.ratio:.2f}x."


def _float_weights(coverage: Coverage) -> Iterator[str]:
    if coverage.share is None or coverage.share >= _ENOUGH_QUANTIZED:
        return
    ((operator, _),) = coverage.in_float.most_common(1)
    warning = f"{1 - coverage.share:.0%} of the weights stay in float, mostly in {operator} nodes."
    if operator.startswith(_BLOCKED_LAYOUT):
        warning += (
            " onnxruntime laid those out for one processor when it saved this optimized model. "
            "Quantize the original export instead."
        )
    yield warning


def _speed(result: Result, recipe: Recipe) -> Iterator[str]:
    speed, precision = result.speed, recipe.format.precision
    if speed is None or speed.speedup >= _FASTER:
        return
    layers = [layer for layer in result.layers if WEIGHTED[layer.op_type].family != "table"]
    integer = sum(layer.integer_kernel for layer in layers)
    cause = f" {integer} of its {len(layers)} weighted layers compute in integers."
    if integer and precision.static_bits == 8 and not recipe.strategy.tune:
        cause += " --tune keeps integers only where they win."
    cause = cause if any(layer.kernel for layer in result.layers) else ""
    if speed.high < 1 and speed.speedup < 2 - _FASTER:
        yield f"The result is slower than float: {speed.speedup:.2f}x its speed.{cause}"
    elif not precision.stores_only:  # Whoever asks only for storage expects float's speed.
        yield f"The result is no faster than float: {speed.speedup:.2f}x its speed.{cause}"


def _accuracy(result: Result, gates: Gates) -> Iterator[str]:
    if not result.outputs:
        yield "Accuracy was not measured, which needs real samples. Give some with --data."
    for kind in dict.fromkeys(filter(None, (output.no_evidence for output in result.outputs))):
        names = [f"'{output.name}'" for output in result.outputs if output.no_evidence == kind]
        subject = (
            f"Output {names[0]} is" if len(names) == 1 else f"Outputs {', '.join(names[:4])} are"
        )
        yield (
            f"{subject} {kind} on every sample in the float model, so there is no evidence that "
            "the result is right. Check the preprocessing, and give samples on which it responds."
        )
    measured = [output for output in result.outputs if output.sqnr_db < gates.floor_db]
    if not measured or (result.pruning and result.task and gates.min_sqnr is None):
        return  # What pruning loses was asked for, and the task score shows whether it matters.
    worst = min(measured, key=lambda output: output.sqnr_db)
    part = "" if worst.judged_on == "all values" else f" on {worst.judged_on}"
    low = f"Output '{worst.name}' has {worst.sqnr_db:.1f} dB{part}, under {gates.floor_db:g} dB."
    yield low + " Check what pruning costs your task, with --labels or --metric." * bool(
        result.pruning
    )


def _float_kernels(layers: Iterable[LayerReport], fmt: Format) -> Iterator[str]:
    integer = [x for x in layers if PRECISIONS[x.precision].is_integer]
    if fmt.precision.static_bits > 8 and fmt.target.provider is None:
        yield f"On {fmt.target.name}, 16-bit activations compute in float: no faster."
    elif unfused := [x.name for x in integer if x.kernel and not x.integer_kernel]:
        yield f"{len(unfused)} quantized layers run in float kernels, such as {unfused[0]}."
