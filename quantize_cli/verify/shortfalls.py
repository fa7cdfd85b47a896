"""Warnings for what a result did not achieve."""

from collections.abc import Iterable

from quantize_cli.plan.precisions import PRECISIONS
from quantize_cli.plan.targets import Format
from quantize_cli.recipe.options import Gates
from quantize_cli.result import LayerReport, Result


def shortfalls(result: Result, gates: Gates, advice: str = "") -> list[str]:
    """Warnings for a result that is larger, slower, or under a floor that no gate checks."""
    size, speed, found = result.size, result.speed, []
    if size is not None and size.ratio < 1:
        found.append(f"The result is {1 / size.ratio:.2f}x larger than the float model.")
    if speed is not None and speed.high < 1 and speed.speedup < 0.95:
        found.append(f"The result is slower than float: {speed.speedup:.2f}x its speed.{advice}")
    worst = min(result.outputs, key=lambda output: output.sqnr_db, default=None)
    if gates.min_sqnr is not None or worst is None or worst.sqnr_db >= gates.floor_db:
        return found
    low = f"Output '{worst.name}' has {worst.sqnr_db:.1f} dB, under {gates.floor_db:g} dB."
    if result.pruning is None:
        return [*found, low]
    # What pruning loses was asked for, but only a task score shows whether it matters.
    unscored = f"{low} Check what pruning costs your task, with --labels or --metric."
    return found if result.task else [*found, unscored]


def float_kernels(layers: Iterable[LayerReport], fmt: Format) -> list[str]:
    if fmt.precision.static_bits > 8 and fmt.target.provider is None:
        return [f"On {fmt.target.name}, 16-bit activations compute in float: no faster."]
    unfused = [
        x.name
        for x in layers
        if PRECISIONS[x.precision].is_integer and x.kernel and not x.integer_kernel
    ]
    if not unfused:
        return []
    return [f"{len(unfused)} quantized layers run in float kernels, such as {unfused[0]}."]
