"""The float model that will be quantized: folded, and shown to be unchanged."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from quantize_cli.audit.trained import fake_quantized_weights, unsign_saturating_weights
from quantize_cli.data.sample import Samples
from quantize_cli.drivers.driver import Driver
from quantize_cli.errors import ToolError
from quantize_cli.graph.accelerators import shapes_to_pin, soften_masks, with_shapes
from quantize_cli.graph.draws import draws_numbers
from quantize_cli.graph.fusion.attention import with_fused_attention
from quantize_cli.graph.fusion.plain_attention import with_plain_attention
from quantize_cli.graph.fusion.spelled_out import join_spelled_out
from quantize_cli.graph.passes.batched_experts import with_experts_apart
from quantize_cli.graph.passes.opset import lower_opset
from quantize_cli.graph.prepare import prepare
from quantize_cli.numerics.tensors import Feed
from quantize_cli.plan.layers import find_layers
from quantize_cli.plan.overrides import read_overrides
from quantize_cli.plan.targets import Format
from quantize_cli.prune.cuts import Cuts, Pruned
from quantize_cli.prune.first_token import keep_first_token_only
from quantize_cli.recipe.options import Scope
from quantize_cli.rescale.rotate import with_rotated_streams
from quantize_cli.support.lazy import chain
from quantize_cli.support.progress import log
from quantize_cli.verify.equivalence import Reference, reference_for

_WEB_OPSET = 22  # transformers.js 3.8 loads no later one.
_TRAINED = "The model was trained with fake quantization: its own scales were kept."
_SAME_DRAWS = "Both models were checked on the same random numbers. The written one draws its own."


@dataclass(frozen=True)
class Baseline:
    model: ir.Model
    reference: Reference
    notes: tuple[str, ...]
    pruned: Pruned | None = None
    keeps_trained_scales: bool = False
    """Whether float weights behind a QuantizeLinear became the integers that it made of them."""
    rotated: int = 0
    """The layers whose weights are in a rotated basis."""
    added: frozenset[str] = frozenset()
    """The layers that the rotation brought."""

    @property
    def cuts(self) -> Cuts:
        return self.pruned.cuts if self.pruned else Cuts()

    @property
    def doubts(self) -> tuple[str, ...]:
        unstable = (
            f"The float model differs from itself by {self.reference.own_noise_db:.0f} dB when "
            "onnxruntime runs it another way: it amplifies rounding, or has Dropout in training "
            "mode. Its SQNR therefore does not measure quantization, and no search was made."
        )
        return () if self.reference.is_stable else (unstable,)


def prepared(source: ir.Model, samples: Samples, fmt: Format, driver: Driver) -> Baseline:
    log.debug("preparing the graph")
    every = chain([samples.calibration, samples.check])
    baseline = Baseline(source, reference_for(source, every[0], driver.briefly()), samples.notes)
    if fmt.target.static_shapes:
        baseline = _pinned(baseline, driver.calls(source, every), fmt.target.name)
    baseline = _folded(baseline, fmt)
    if fmt.own_operators:
        baseline = _fused(baseline, fmt)
    if fmt.target.for_transformers_js:
        baseline = _for_browsers(baseline)
    trained = fake_quantized_weights(source) > fake_quantized_weights(baseline.model)
    notes = (_TRAINED,) * trained + (_SAME_DRAWS,) * draws_numbers(baseline.model)
    return replace(baseline, notes=(*baseline.notes, *notes), keeps_trained_scales=trained)


def with_less_work(whole: Baseline, pruned: Pruned | None, fmt: Format) -> Baseline:
    """The pruned model if there is one, and in any case no token that the outputs do not read."""
    model, reference, notes = whole.model, whole.reference, whole.notes
    if pruned:
        model = (
            prepare(pruned.model, fmt.opset)
            if pruned.widths and not pruned.tokens
            else pruned.model
        )
        reference = replace(reference, answer=reference.answer_of(model))
    driver = reference.driver
    feed = next(iter(driver.calls(model, [reference.sample])), None)
    shorter = keep_first_token_only(model, feed, driver.machine) if feed else None
    if shorter is not None and reference.agrees(shorter):
        note = "The output reads only the first token, so the last layer computes that one alone."
        model, notes = shorter, (*notes, note)
    if fmt.target.static_shapes and (pruned or shorter):
        model = prepare(model, fmt.opset)
    return replace(
        whole,
        model=model,
        reference=reference,
        notes=notes,
        pruned=pruned and pruned.rewritten(model),
    )


def for_four_bits(start: Baseline, rotates: bool, scope: Scope, saved: Collection[str]) -> Baseline:
    """A layer that the user's options or saved choices name keeps that name."""
    named = *saved, *scope.exclude, *scope.include, *read_overrides(scope.overrides).precision
    apart = with_experts_apart(start.model, named)
    model, count = with_rotated_streams(apart) if rotates and not start.cuts.tokens else (apart, 0)
    if not count and apart is start.model:
        return start
    if not start.reference.agrees(model):
        note = (
            "Rotating the weights or parting the experts changed the outputs, so it was left out."
        )
        return replace(start, notes=(*start.notes, note))
    added = frozenset(find_layers(model).keys() - find_layers(apart).keys())
    return replace(start, model=model, rotated=count, added=added)


def _for_browsers(start: Baseline) -> Baseline:
    model, count = with_plain_attention(start.model)
    if (lower_opset(model, _WEB_OPSET) or count) and start.reference.agrees(model):
        note = f"The attention of {count} layers is in plain operators, which are right on WebGPU."
        return replace(start, model=model, notes=(*start.notes, *[note] * bool(count)))
    return start


def _pinned(start: Baseline, feeds: Sequence[Feed], target: str) -> Baseline:
    shapes = shapes_to_pin(start.model, feeds, target)
    if not shapes:
        return start
    listing = ", ".join(f"{name}:{'x'.join(map(str, shape))}" for name, shape in shapes.items())
    note = f"{target} needs static shapes: pinned {listing}, as the samples have them."
    outputs = {name: y.shape for name, y in start.reference.answer_of(start.model).items()}
    model = with_shapes(start.model, shapes | outputs)
    return replace(start, model=model, notes=(*start.notes, note))


def _fused(start: Baseline, fmt: Format) -> Baseline:
    # A branch would stay in float32. For browsers, the fused form is only a step to a leaner one.
    branches = not (fmt.target.for_transformers_js or fmt.half)
    model, count = with_fused_attention(start.model, branches)
    if not count:
        return start
    if not start.reference.agrees(model):
        note = "Fusing the attention changed the float outputs, so it was left as exported."
        return replace(start, notes=(*start.notes, note))
    note = f"The attention of {count} layers is fused, with the same outputs in float."
    said = [note] * (not fmt.target.for_transformers_js)
    return replace(start, model=model, notes=(*start.notes, *said))


def _folded(start: Baseline, fmt: Format) -> Baseline:
    notes, reference = start.notes, start.reference
    for rewrite in (True, False):
        model = prepare(start.model, fmt.opset, rewrite=rewrite)
        if fmt.target.units == "all":
            soften_masks(model)
            join_spelled_out(model)
        if fmt.target.pair_safe and fake_quantized_weights(start.model):
            unsign_saturating_weights(model)
        agrees = reference.agrees(model)
        if rewrite and not agrees:
            reference = reference.allowing_for_noise(start.model)
        if agrees or reference.agrees(model):
            return replace(start, model=model, reference=reference, notes=notes)
        notes = (*notes, "Folding the graph changed its outputs, so it was quantized unfolded.")
    is_raised = start.model.opset_imports.get("", 0) < fmt.opset
    raise ToolError(
        "preparing the model changed its outputs, even with nothing folded. This is a fault in "
        "quantize; please report it."
        + f" Exporting it in opset {fmt.opset} or later may avoid it."
        * is_raised
    )
