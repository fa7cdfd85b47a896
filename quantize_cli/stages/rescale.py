"""Rescaling channels, and then columns, so that the same model is easier to quantize."""

from collections.abc import Sequence
from dataclasses import replace

from quantize_cli.data.sample import Samples
from quantize_cli.numerics.tensors import Feed
from quantize_cli.plan.draft import Draft
from quantize_cli.recipe.resolve import Recipe
from quantize_cli.rescale.channels import Setup, rescale_channels
from quantize_cli.rescale.columns import even_out_columns
from quantize_cli.rescale.equalization import Gated
from quantize_cli.rescale.profile import enough_of, made_up_text
from quantize_cli.support.lazy import Lazy
from quantize_cli.verify.equivalence import Reference
from quantize_cli.verify.stand_in import costs_for

_SMALL_MODEL = 15e6
"""With fewer parameters than this, three times the samples are still cheap."""


def rescaled(draft: Draft, reference: Reference, samples: Samples, recipe: Recipe) -> Draft:
    effort, driver = recipe.effort, reference.driver
    real: Sequence[Feed] = Lazy(
        len(samples.fit), lambda index: samples.calibration[samples.fit[index]]
    )
    unreal = samples.check if samples.synthetic else ()
    some = real or made_up_text(draft.layers.values(), unreal, recipe.data.seed)
    costs = costs_for(draft.format.target, driver.machine)
    gated: Gated = "after" if draft.format.target.units == "residuals" else "through"
    # The Mul that a gate needs would slow down a model that ends in float compute.
    gated = None if recipe.strategy.float_where_faster else gated
    setup = Setup(draft, effort.strengths, recipe.strategy.per_token, costs, not real, gated)
    if effort.profile_samples and setup.layers and some:
        small = sum(layer.parameters for layer in setup.layers.values()) < _SMALL_MODEL
        some = enough_of(some, effort.profile_samples * (3 if small else 1), setup.layers.values())
        run = driver.tapping(draft.model, some, "profiling", recipe.data.batch_size)
        smooth = rescale_channels(setup, run)
        note = "Smoothing changed the float outputs, so it was left out."
        exact = not smooth.refinements or reference.agrees(smooth.model)
        draft = smooth if exact else replace(draft, notes=(*draft.notes, note))
    if draft.format.target.per_channel_matmul or draft.format.per_tensor:
        return draft
    return even_out_columns(draft)
