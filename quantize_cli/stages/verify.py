"""Trying the written file, and putting together all that is known of it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir

from quantize_cli.audit.rules import violations
from quantize_cli.audit.trained import trained_layers
from quantize_cli.emit.provenance import CHOICES_KEY, kept_by
from quantize_cli.errors import InputError, ToolError
from quantize_cli.folder.save import StagedFolder
from quantize_cli.folder.source import FolderSource
from quantize_cli.graph.draws import draws_numbers
from quantize_cli.graph.fusion.plain_attention import FUSED
from quantize_cli.graph.imitations import IMITATED
from quantize_cli.graph.load import Source
from quantize_cli.graph.save import Staged
from quantize_cli.plan.targets import Format
from quantize_cli.plan.types import all_float
from quantize_cli.result import PartReport, Result, Size, Speed
from quantize_cli.runtime.kernels import kernels_of
from quantize_cli.runtime.session import CPU, RunError
from quantize_cli.search.cost_table import in_float
from quantize_cli.search.describe import (
    frontier_report,
    layer_reports,
    refinement_counts,
    tensor_reports,
)
from quantize_cli.search.quantizer import Allocation, Quantized
from quantize_cli.search.saved import saved_from
from quantize_cli.stages.prepare import Baseline
from quantize_cli.stages.prune import Decision
from quantize_cli.stages.write import Destination
from quantize_cli.support.progress import log
from quantize_cli.verify.check import Check
from quantize_cli.verify.gates import ON_ACCURACY, excess_of
from quantize_cli.verify.idle_inputs import Doubt
from quantize_cli.verify.other_inputs import check_other_inputs
from quantize_cli.verify.shortfalls import with_verdict

_STILL_FUSED = (
    "Its attention has a form that only onnxruntime's fused kernel takes, which is wrong on some "
    "WebGPU adapters from 32 tokens. Run it with device 'wasm', or quantize Optimum's export."
)
_LEAST_LOSS_MS = 0.05  # Less is lost among the costs of the call itself.


def written(
    decision: Decision,
    less_pruned: Iterator[Decision],
    check: Check,
    record: Mapping[str, str],
    destination: Destination,
    variant: str | None,
) -> Result:
    (baseline, allocation), pruned = decision, decision.baseline.pruned
    if all_float(allocation.choices) and not baseline.keeps_trained_scales:
        return _nothing_quantized(check.source.label, allocation)

    def instead(other: Decision, looks: int = check.looks) -> Result:
        return written(
            other, less_pruned, replace(check, looks=looks), record, destination, variant
        )

    quantized = allocation.quantizer.finished(allocation.choices)
    saved = saved_from(allocation, check.recipe.pruning, baseline.cuts)
    quantized.model.metadata_props.update({**record, CHOICES_KEY: saved.sha256, **kept_by(pruned)})
    _obey_rules(quantized.model, check.format)
    with destination.staged(quantized.model, variant) as file:
        _ = check.trials.judge  # First, so that a bad sample is not blamed on the result.
        try:
            speeds = check.speeds(check.source.model, file.path, *[pruned.model] if pruned else [])
            # The cost table can be wrong, and a default result must not be slower than float.
            floats = in_float(allocation, "integers were timed as slower than float here")
            may_change = check.recipe.strategy.float_where_faster and CHOICES_KEY not in record
            if may_change and _is_slower(speeds) and floats.choices != allocation.choices:
                return instead(Decision(baseline, floats))
            result = _verified(check, baseline, allocation, quantized, file, speeds)
        except RunError as error:
            raise ToolError(
                f"the quantized model does not run, so it was not written: {error} "
                "This is a fault in quantize; --exclude on the node named may avoid it."
            ) from error
        looks = result.data.looks + 1 if result.data else 0
        is_harmed = result.next_step or any(
            x.name in ON_ACCURACY for x in result.gates if not x.passed
        )
        if is_harmed and (other := next(less_pruned, None)):
            return instead(other, looks)
        if allocation.safer and looks and (excess := excess_of(result)) > 1:
            safer = Decision(baseline, allocation.safer(excess))
            if not safer.allocation.is_like(allocation):
                return instead(safer, looks)
        if result.status == "ok":
            destination.keep(file, variant)
            check.shared.setdefault("written cuts", (baseline.cuts, pruned and pruned.room_db))
    result = replace(result, method=check.recipe.ranges.method, choices=saved.as_data())
    named = destination.named(result, variant)
    return named if result.status == "ok" else replace(named, output=None)


def _is_slower(speeds: Sequence[Speed]) -> bool:
    """By a twentieth in most rounds. The interval reaches a tenth further, for drift."""
    return any(x.high < 1.05 and x.quantized_ms > x.float_ms + _LEAST_LOSS_MS for x in speeds[:1])


def _verified(
    check: Check,
    baseline: Baseline,
    allocation: Allocation,
    quantized: Quantized,
    file: Staged | StagedFolder,
    speeds: Sequence[Speed],
) -> Result:
    fmt, machine, pruned = check.format, check.driver.machine, baseline.pruned
    # The driver can fix the draws of a model in memory. The file itself was run for its time.
    in_memory = draws_numbers(quantized.model) or check.final_arithmetic in IMITATED
    model = quantized.model if in_memory else file.path
    result = check.result(model, file.size, speeds)
    usual_db = min((x.pooled_sqnr_db for x in result.outputs), default=math.inf)
    doubts = check_other_inputs(check, model, usual_db)
    log.debug("reading the kernels")
    native = fmt.target.provider is None and machine.provider == CPU
    kernels = kernels_of(quantized.model, machine) if native else {}
    own = tuple(layer_reports(allocation, quantized, kernels))
    trained = trained_layers(baseline.model, kernels) if baseline.keeps_trained_scales else ()
    result = replace(
        result,
        layers=(*own, *trained),
        parts=part_reports(check.source, file.sizes if isinstance(file, StagedFolder) else {}),
        pruning=check.pruning(pruned, quantized.model, speeds[1:]) if pruned else None,
        search_runs=allocation.runs,
        frontier=tuple(frontier_report(allocation.frontier, result)),
        tensors=tuple(tensor_reports(allocation.quantizer.ranges, quantized.plan)),
        refinements=refinement_counts(allocation.quantizer.draft, quantized),
        notes=(*allocation.notes, *_form_notes(allocation, quantized), *result.notes),
        warnings=(
            *allocation.warnings,
            *(pruned.warnings if pruned else ()),
            *result.warnings,
        ),
    )
    doubts += map(Doubt, (*baseline.doubts, *allocation.doubts))
    if fmt.target.for_transformers_js and any(
        x.op_type in FUSED for x in quantized.model.graph.all_nodes()
    ):
        doubts.append(Doubt(_STILL_FUSED))
    return with_verdict(result, quantized.model, doubts, check)


def _form_notes(allocation: Allocation, quantized: Quantized) -> Iterator[str]:
    if count := len(allocation.quantizer.integer_attention):
        yield (
            f"In {count} of the attention layers, the scores come from an integer product. "
            "That is faster on long inputs such as these samples, and slower on short ones."
        )
    if count := len(quantized.plan.fused):
        yield f"Attention is fused into {count} of onnxruntime's own QAttention nodes."
    if quantized.padded:
        yield (
            "Channels were padded for the kernels of x86 with VNNI. "
            "Other processors give the same answers, but may take a few percent longer."
        )
    if names := quantized.kept_wide:
        listed = ", ".join(names[:4]) + f" and {len(names) - 4} more" * (len(names) > 4)
        yield f"Kept in float32, where float16 would overflow or vanish: {listed}."


def part_reports(source: Source, sizes: Mapping[str, int]) -> tuple[PartReport, ...]:
    """For a folder's files, given their new sizes by stem."""
    parts = source.parts if isinstance(source, FolderSource) else {}
    return tuple(
        PartReport(stem, part.file.as_posix(), Size(part.size, sizes[stem]))
        for stem, part in parts.items()
        if stem in sizes
    )


def _nothing_quantized(label: str, allocation: Allocation) -> Result:
    reasons = sorted({choice.reason or "" for choice in allocation.choices.values()})
    cause = f"every weighted layer stays in float ({'; '.join(reasons)})"
    if not reasons:
        cause = (
            "it has no Conv, MatMul, Gemm or other layer with constant float weights. "
            "If it is already quantized, `quantize inspect` shows how"
        )
    return Result(
        status="nothing_quantized",
        model=label,
        error=f"{label}: nothing was quantized: {cause}.",
        notes=allocation.notes,
        warnings=allocation.warnings,
    )


def _obey_rules(model: ir.Model, fmt: Format) -> None:
    if fmt.target.provider is None or fmt.simulated_bits is not None:
        return
    if broken := violations(model, fmt.target.name):
        more = f" (and {len(broken) - 1} more)" if len(broken) > 1 else ""
        raise InputError(
            f"this model cannot meet the rules of --target {fmt.target.name}: {broken[0]}{more}. "
            "Change that part of the model, or use --target cpu."
        )
