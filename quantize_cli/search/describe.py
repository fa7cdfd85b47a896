"""A proposal's layers, tensors and refinements, as a report gives them."""

from collections import Counter
from collections.abc import Iterator, Mapping

from quantize_cli.calibrate.ranges import Ranges
from quantize_cli.calibrate.thresholds import describe
from quantize_cli.plan.draft import Draft
from quantize_cli.plan.types import Plan
from quantize_cli.result import LayerReport, TensorReport
from quantize_cli.runtime.kernels import Kernel
from quantize_cli.search.candidates import Candidate, Proposal


def layer_reports(
    proposal: Proposal, candidate: Candidate, kernels: Mapping[str, Kernel]
) -> Iterator[LayerReport]:
    hosts = {name: x.layers[0] for x in candidate.plan.fused.values() for name in x.layers}
    for name, layer in proposal.candidates.draft.layers.items():
        choice, kernel = candidate.plan.choices[name], kernels.get(hosts.get(name, name))
        rounded = candidate.rounded.get(name)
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
            harm_db=proposal.alone_db.get(name),
        )


def tensor_reports(ranges: Ranges, plan: Plan) -> Iterator[TensorReport]:
    owners = {ranges.owner(name): bits for name, bits in plan.calibrated.items()}
    return (describe(n, ranges.statistics[n], ranges.of(n, bits)) for n, bits in owners.items())


def refinement_counts(draft: Draft, candidate: Candidate) -> dict[str, int]:
    counts = Counter(name for x in candidate.rounded.values() for name in x.refinements)
    counts["tied table"] = sum(x.tie is not None for x in candidate.rounded.values())
    return {**draft.refinements, **+counts}
