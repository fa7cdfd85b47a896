"""Trying the written file, and putting together all that is known of it."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import onnx_ir as ir

from quantize_cli.audit.rules import violations
from quantize_cli.audit.trained import trained_layers
from quantize_cli.errors import InputError, ToolError
from quantize_cli.folder.save import StagedFolder
from quantize_cli.folder.source import FolderSource
from quantize_cli.graph.draws import draws_numbers
from quantize_cli.graph.imitations import IMITATED
from quantize_cli.graph.load import Source
from quantize_cli.graph.save import Staged
from quantize_cli.plan.targets import Format
from quantize_cli.result import PartReport, Result, Size
from quantize_cli.runtime.kernels import kernels_of
from quantize_cli.runtime.session import CPU, RunError
from quantize_cli.search.candidates import Candidate, Proposal
from quantize_cli.search.describe import layer_reports, refinement_counts, tensor_reports
from quantize_cli.stages.prepare import Baseline
from quantize_cli.support.progress import log
from quantize_cli.verify.check import Check
from quantize_cli.verify.idle_inputs import Doubt
from quantize_cli.verify.other_inputs import check_other_inputs


def verified(
    check: Check,
    baseline: Baseline,
    proposal: Proposal,
    candidate: Candidate,
    file: Staged | StagedFolder,
) -> tuple[Result, list[Doubt]]:
    fmt, machine, pruned = check.format, check.driver.machine, baseline.pruned
    _obey_rules(candidate.model, fmt)
    _ = check.judge  # First, since a generation loop follows the model that answers first.
    # The driver can fix the draws of a model in memory. The file itself is then run for its time.
    in_memory = draws_numbers(candidate.model) or check.final_arithmetic in IMITATED
    model = candidate.model if in_memory else file.path
    try:
        answers = check.answers(model, check.final_arithmetic)
        speeds = check.speeds(file.path, *([pruned.model] if pruned else []))
        pruning = check.pruning(pruned, candidate.model, speeds[1:]) if pruned else None
        result = replace(check.result(answers, file.size, speeds), pruning=pruning)
        result = check.with_second_look(result, model, answers)
        # Where the task shows that the answers hold, the kernels have done no harm.
        holds = result.agreement and result.agreement.percent >= result.agreement.floor
        faults = [] if holds else check.kernel_faults(model, answers)
    except RunError as error:
        raise ToolError(
            f"the quantized model does not run, so it was not written: {error} "
            "This is a fault in quantize; --exclude on the node named may avoid it."
        ) from error
    doubts = check_other_inputs(
        check, model, min((x.pooled_sqnr_db for x in result.outputs), default=math.inf)
    )
    log.debug("reading the kernels")
    native = fmt.target.provider is None and machine.provider == CPU
    kernels = kernels_of(candidate.model, machine) if native else {}
    own = tuple(layer_reports(proposal, candidate, kernels))
    trained = trained_layers(baseline.model, kernels) if baseline.keeps_trained_scales else ()
    result = replace(
        result,
        layers=(*own, *trained),
        parts=part_reports(check.source, file.sizes if isinstance(file, StagedFolder) else {}),
        search_runs=proposal.runs,
        tensors=tuple(tensor_reports(proposal.candidates.ranges, candidate.plan)),
        refinements=refinement_counts(proposal.candidates.draft, candidate),
        notes=(*proposal.notes, *_form_notes(proposal, candidate), *result.notes),
        warnings=(
            *proposal.warnings,
            *(pruned.warnings if pruned else ()),
            *faults,
            *result.warnings,
        ),
    )
    return result, doubts


def _form_notes(proposal: Proposal, candidate: Candidate) -> Iterator[str]:
    if count := len(proposal.candidates.integer_attention):
        yield (
            f"In {count} of the attention layers, the scores come from an integer product. "
            "That is faster on long inputs such as these samples, and slower on short ones."
        )
    if count := len(candidate.plan.fused):
        yield f"Attention is fused into {count} of onnxruntime's own QAttention nodes."
    if candidate.padded:
        yield (
            "Channels were padded for the kernels of x86 with VNNI. "
            "Other processors give the same answers, but may take a few percent longer."
        )
    if names := candidate.kept_wide:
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


def nothing_quantized(label: str, proposal: Proposal) -> Result:
    reasons = sorted({choice.reason or "" for choice in proposal.choices.values()})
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
        notes=proposal.notes,
        warnings=proposal.warnings,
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
