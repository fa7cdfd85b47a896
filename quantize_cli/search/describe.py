"""An allocation's layers, tensors and refinements, as a report gives them."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from quantize_cli.calibrate.ranges import Ranges
from quantize_cli.calibrate.thresholds import describe
from quantize_cli.plan.draft import Draft
from quantize_cli.plan.types import Plan
from quantize_cli.result import FrontierPoint, LayerReport, Result, TensorReport
from quantize_cli.runtime.kernels import Kernel
from quantize_cli.search.quantizer import Allocation, Quantized


def layer_reports(
    allocation: Allocation, quantized: Quantized, kernels: Mapping[str, Kernel]
) -> Iterator[LayerReport]:
    hosts = {name: x.layers[0] for x in quantized.plan.fused.values() for name in x.layers}
    for name, layer in allocation.quantizer.draft.layers.items():
        choice, kernel = quantized.plan.choices[name], kernels.get(hosts.get(name, name))
        rounded = quantized.rounded.get(name)
        yield LayerReport(
            name,
            layer.op_type,
            layer.parameters,
            choice.precision,
            kernel=kernel.op_type if kernel else None,
            integer_kernel=kernel is not None and kernel.integer,
            reason=choice.reason,
            raised=choice.raised,
            sqnr_db=rounded.sqnr_db if rounded else None,
            harm_db=allocation.alone_db.get(name),
        )


def tensor_reports(ranges: Ranges, plan: Plan) -> Iterator[TensorReport]:
    owners = {ranges.owner(name): bits for name, bits in plan.calibrated.items()}
    return (describe(n, ranges.statistics[n], ranges.of(n, bits)) for n, bits in owners.items())


def refinement_counts(draft: Draft, quantized: Quantized) -> dict[str, int]:
    counts = Counter(name for x in quantized.rounded.values() for name in x.refinements)
    counts["tied table"] = sum(x.tie is not None for x in quantized.rounded.values())
    return {**draft.refinements, **+counts}


def frontier_report(points: Sequence[FrontierPoint], result: Result) -> Iterator[FrontierPoint]:
    """Moved so that the chosen point has the figures that were measured."""
    for chosen in (x for x in points if x.chosen and result.size):
        assert result.size is not None
        measured, saved = (
            result.speed.speedup if result.speed else chosen.speedup,
            1 - 1 / chosen.speedup,
        )
        scale = max((1 - 1 / measured) / saved, 0) if saved > 0.05 else 1
        is_sqnr = result.sqnr_db is not None and not result.agreement
        shift = ((result.sqnr_db or 0) - chosen.closeness_db) * is_sqnr
        for point in points:
            time = 1 / measured + scale * (1 / point.speedup - 1 / chosen.speedup)
            size = result.size.quantized_bytes + point.size_bytes - chosen.size_bytes
            yield FrontierPoint(
                point.closeness_db + shift, 1 / max(time, 0.01), max(size, 1), point.chosen
            )
