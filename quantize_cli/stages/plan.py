"""Finding the layers, and giving each its first precision."""

from collections.abc import Mapping
from dataclasses import replace

from quantize_cli.calibrate.growth import growing
from quantize_cli.plan.choose import first_choices, possible
from quantize_cli.plan.draft import ROTATION, Draft
from quantize_cli.plan.layers import Layer, find_layers
from quantize_cli.plan.overrides import read_overrides
from quantize_cli.plan.precisions import PRECISIONS
from quantize_cli.plan.scope import excluded_nodes
from quantize_cli.plan.spectra import spectral_nodes
from quantize_cli.plan.targets import Format
from quantize_cli.plan.types import Choice, Choices
from quantize_cli.recipe.resolve import Recipe
from quantize_cli.search.saved import Saved, check_layers
from quantize_cli.stages.prepare import Baseline


def planned(baseline: Baseline, recipe: Recipe, saved: Saved | None, retry: bool) -> Draft:
    """With `retry`, a search is to try in integers the layers that a precaution keeps out."""
    model, layers = baseline.model, find_layers(baseline.model)
    scope, fmt = recipe.scope, recipe.format
    if saved:
        check_layers(saved, layers)
    overrides = read_overrides(scope.overrides)
    reasons = excluded_nodes(model, layers, scope.include, scope.exclude, scope.exclude_op)
    spectral = spectral_nodes(model, layers)
    if PRECISIONS[most_exact := fmt.target.steps[-1]].is_float:
        reasons, spectral = spectral | reasons, {}
    choices = first_choices(model, layers, fmt, reasons)
    exact = Choice(fmt.eight_bits, "it rotates the residual stream") if baseline.added else None
    choices |= {name: exact for name in baseline.added if exact and choices[name].spec.blocks}
    included = layers.keys() - reasons
    choices |= {name: Choice(most_exact, why) for name, why in spectral.items() if name in included}
    choices |= _for_any_length(baseline, layers, choices, fmt)
    excluded = frozenset(reasons).union(name for name in overrides.precision if name not in layers)
    precautions = {name: x for name, x in choices.items() if x.precaution and retry}
    choices |= dict.fromkeys(precautions, Choice(fmt.precision.name))
    draft = Draft(
        model, layers, choices, excluded, overrides, fmt, baseline.notes, precautions=precautions
    )
    draft = replace(draft, refinements={ROTATION: baseline.rotated}) if baseline.rotated else draft
    draft.check_overrides()
    return draft


def _for_any_length(
    baseline: Baseline, layers: Mapping[str, Layer], choices: Choices, fmt: Format
) -> dict[str, Choice]:
    """No fixed range holds an input that grows with the length, as a sum over time does."""
    static = {
        name: x for name, x in layers.items() if x.is_product and choices[name].spec.static_bits
    }
    if not static or fmt.target.static_shapes or fmt.simulated_bits is not None:
        return {}
    reference, inputs = baseline.reference, list(dict.fromkeys(x.input for x in static.values()))
    unbounded = set(growing(baseline.model, inputs, reference.sample, reference.driver))
    steps = [name for name in fmt.steps if not PRECISIONS[name].static_bits]
    why = "its input grows with the length, so no fixed range holds it"
    return {
        name: Choice(next(x for x in steps if possible(layer, x, fmt.target)), why, pinned=True)
        for name, layer in static.items()
        if layer.input in unbounded
    }
